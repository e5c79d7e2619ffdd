"""Checking that a model means the same when its discrete sites are summed out.

Summing out hands the model all values of a site at once, on an axis of their own, and takes the
entries of a plate to be independent. A model that reduces over that axis, or mixes the entries,
runs without error to a wrong density. So the two ways to score one assignment are compared.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from torchmc._pyro.enumeration import sum_out
from torchmc._pyro.run import Layout, Run, replay
from torchmc._pyro.sites import Message

Terms = list[tuple[Message, Tensor]]
# From the number of entries of a site and the number of its values, to the value of each entry.
Pattern = Callable[[int, int], Tensor]

_PATTERNS: list[Pattern] = [
    lambda size, count: torch.full((size,), count - 1),
    lambda size, count: torch.arange(size) % count,
    lambda size, count: torch.randint(count, (size,), generator=torch.Generator().manual_seed(0)),
]


def check_enumeration(
    model: Callable[[], object], layout: Layout, free: Mapping[str, Tensor]
) -> int:
    """Refuse a model that cannot be summed out as written. Returns the number of runs made."""
    summed = Run(layout, replay(free), batched=True).execute(model).terms
    for pattern in _PATTERNS:
        fixed = _Assigned(layout, free, pattern)
        fixed.execute(model)
        pins = [
            (site, _pin(site, fixed.chosen[site["name"]])) for site in _discrete(summed, layout)
        ]
        if not _agree(pins, summed, fixed.terms, layout):
            raise _refusal(pins, summed, fixed.terms, layout)
    return 1 + len(_PATTERNS)


class _Assigned(Run):
    """A run in which each discrete site has one value."""

    def __init__(self, layout: Layout, free: Mapping[str, Tensor], pattern: Pattern) -> None:
        super().__init__(replace(layout, discrete=[]), replay(free), batched=True)
        self.discrete, self.pattern = layout.discrete, pattern
        self.chosen: dict[str, Tensor] = {}

    def _supply(self, site: Message) -> None:
        if site["name"] not in self.discrete:
            return super()._supply(site)
        fn = site["fn"]
        options = fn.enumerate_support(expand=False).reshape(-1, *fn.event_shape)
        with torch.device("cpu"):
            index = self.pattern(fn.batch_shape.numel(), len(options))
        index = self.chosen[site["name"]] = index.view(fn.batch_shape).to(options.device)
        site["value"] = options[index]
        self._add_prior(site, self._score(site, check=False))


def _discrete(terms: Terms, layout: Layout) -> list[Message]:
    return list(
        {site["name"]: site for site, _ in terms if site["name"] in layout.discrete}.values()
    )


def _pin(site: Message, index: Tensor) -> Tensor:
    """A factor that leaves only the value `index` of each entry of an enumerated site."""
    value = site["value"]
    shape = value.shape[: value.ndim - len(site["fn"].event_shape)]
    every = torch.arange(shape.numel(), device=index.device).view(shape)
    return torch.where(every == index, 0.0, -math.inf).double()


def _agree(pins: Terms, summed: Terms, fixed: Terms, layout: Layout) -> bool:
    def finite(term: Tensor) -> Tensor:
        return term.double().nan_to_num(0.0, 0.0, 0.0)

    got = sum_out(pins + [(site, finite(term)) for site, term in summed], layout.plate_depth)
    wanted = sum(finite(term).sum() for _, term in fixed)
    rounding = sum(torch.finfo(t.dtype).eps * (1 + finite(t).abs().sum()) for _, t in fixed)
    return bool((got - wanted).abs() <= 1e-6 + 100 * rounding)


def _refusal(pins: Terms, summed: Terms, fixed: Terms, layout: Layout) -> ValueError:
    def agrees(name: str) -> bool:
        ours = [[pair for pair in terms if pair[0]["name"] == name] for terms in (summed, fixed)]
        return _agree(pins, ours[0], ours[1], layout)

    names = [site["name"] for site, _ in fixed]
    culprit = next((name for name in names if not agrees(name)), names[-1])
    return ValueError(
        f"The discrete sites {layout.discrete} cannot be summed out, because of how the site "
        f"{culprit!r} uses them. The model sees all their values at once, on an extra axis, so it "
        "must not reduce over them, as .sum() does, mix the entries of a plate, or use those "
        "outside it. Give each entry a site of its own, in a Python loop; or, if the model draws "
        "random numbers, pass noisy=True."
    )
