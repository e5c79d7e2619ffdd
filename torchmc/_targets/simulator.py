"""A model in two parts: a costly simulator, and a cheap likelihood of its outputs."""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from multiprocessing.pool import Pool
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._evaluations.archive import Archive
from torchmc._evaluations.evaluation import Evaluation
from torchmc._evaluations.layout import BARE, Layout
from torchmc._space import UNNAMED, Prior, Values, by_name
from torchmc._storage.files import PathLike
from torchmc._targets.costly import CostlyTarget
from torchmc._targets.likelihood import Likelihood
from torchmc._targets.target import Target

# Outputs go through the likelihood in blocks of about this many numbers, to bound its temporaries.
_BLOCK = 2**20


class Simulator(CostlyTarget):
    """A costly simulator, followed by a cheap likelihood of the data given its outputs.

    Outputs are smoother than a log likelihood and there are many of them, so they are learned from
    far fewer calls. Only calls of `simulate` count as evaluations.

    Args:
        simulate: From one point, as NumPy and without the `fast` parameters, to an array or a dict
            of arrays. NaN or infinity in them is a failed run, of zero density. It may return a
            pair: the outputs, and a dict of derived quantities.
        likelihood: From one point's outputs and all its parameters, as tensors, to the
            `Distribution` of `data` (or a dict of them); with no `data`, to log likelihood terms,
            which are summed. It runs under `torch.vmap`, so it cannot branch on values.
        prior: As for any `Target`.
        data: The observations: an array, list, tensor, pandas object, or a dict of them.
        fast: The names of parameters that only `likelihood` needs, such as a noise scale.
        noisy: Whether `simulate` is random. The likelihood is then averaged over its randomness.
        vectorized: Whether `simulate` takes points `[N, ...]` and returns outputs `[N, ...]`.
        executor: As in `BlackBox`.
        reject_on: Exception types that mean a failed run.
        archive: As in `BlackBox`. It holds outputs, so it serves any likelihood and any data.
        timeout: As in `BlackBox`.

    Example:
        >>> model = Simulator(
        ...     lambda p: np.exp(-p["rate"] * times),
        ...     lambda outputs, p: Normal(outputs, p["sd"]),
        ...     {"rate": LogNormal(0.0, 1.0), "sd": HalfNormal(1.0)},
        ...     data=observed,
        ...     fast=["sd"],
        ... )
    """

    _simulates = True

    def __init__(
        self,
        simulate: Callable[..., Any],
        likelihood: Callable[[Any, Any], Any],
        prior: Prior,
        *,
        data: Any = None,
        fast: str | Iterable[str] = (),
        noisy: bool = False,
        vectorized: bool = False,
        executor: Executor | Pool | int | None = None,
        reject_on: type[Exception] | Iterable[type[Exception]] = (),
        archive: PathLike | Archive | None = None,
        timeout: float | None = None,
    ) -> None:
        for name, fn in [("simulate", simulate), ("likelihood", likelihood)]:
            if not callable(fn):
                raise TypeError(
                    f"{name}={fn!r} is not callable; the order is Simulator(simulate, likelihood, "
                    "prior)."
                )
        if prior is None:
            raise TypeError("A Simulator needs a prior, which names its parameters.")
        observations = Likelihood(likelihood, data)
        super().__init__(
            simulate,
            prior,
            noisy=noisy,
            vectorized=vectorized,
            executor=executor,
            reject_on=reject_on,
            archive=archive,
            timeout=timeout,
        )
        # As an attribute, a module follows `.to()`.
        self.likelihood, self._observations = likelihood, observations
        self._output_layout = Layout()
        self._slow, self._fast = _split(self._middle(), fast)
        self._space()

    def _middle(self) -> Values:
        """One point `[1, ...]` inside the prior's support."""
        space = Target._space(self)
        return space.constrain(torch.zeros(1, space.dim, dtype=space.dtype, device=space.device))

    def _unflatten(self, outputs: Any) -> Any:
        """From `[..., M]` to the array or the dict that `simulate` returns."""
        if not self._output_layout.shapes:
            self._output_layout = self._archive._layout("outputs")
        parts = self._output_layout.unpack(outputs)
        return parts.get(BARE, parts)

    def _output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        """For a result that holds outputs, and so must open without the archive."""
        return list(self._archive._layout("outputs").shapes.items())

    def _stored_outputs(self, values: Values) -> Tensor:
        """`[N, M]`, the archive's outputs for draws `[N, ...]`; NaN where it has none."""
        found = self._archive._outputs_at(self._on_host(values))
        return torch.from_numpy(found).to(next(iter(by_name(values).values())).device)

    def _law(self, outputs: Tensor, point: Values) -> Any:
        """What `likelihood` returns for one point, whose `outputs` are `[M]`."""
        return self._observations.law(self._unflatten(outputs), point)

    def _pointwise(self, outputs: Tensor, point: Values) -> dict[str, Tensor]:
        return self._observations.terms(self._unflatten(outputs), point, outputs)

    def _total(self, outputs: Tensor, point: Values) -> Tensor:
        first, *rest = (part.sum() for part in self._pointwise(outputs, point).values())
        return sum(rest, first).to(outputs.dtype)

    def _batched(self, fn: Callable[..., Any], outputs: Tensor, values: Values) -> Any:
        rows = max(1, _BLOCK // outputs.shape[1])
        return torch.vmap(fn, chunk_size=rows if rows < len(outputs) else None)(outputs, values)

    def _log_likelihood(self, outputs: Tensor, values: Values, pointwise: bool = False) -> Any:
        """`[N]`, for `outputs` `[N, M]` and all parameters `[N, ...]`. It costs no evaluation.

        It is differentiable, and `-inf` where the outputs or the result are NaN. With `pointwise`
        it is the terms `[N, ...]`, in a dict if the likelihood returns one.
        """
        if not len(outputs) and not pointwise:
            return outputs.new_zeros(0)
        usable = outputs.detach().sum(1).isfinite()
        # Copies, since the likelihood may change what it is given.
        outputs = torch.where(usable[:, None], outputs, 1.0)
        copies = {name: value.clone() for name, value in by_name(values).items()}
        values = copies if isinstance(values, Mapping) else copies[UNNAMED]

        def masked(terms: Tensor) -> Tensor:
            rows = usable.view(-1, *[1] * (terms.ndim - 1))
            return torch.where(rows & ~terms.isnan(), terms, -math.inf)

        if not pointwise:
            return masked(self._batched(self._total, outputs, values))
        parts = {k: masked(v) for k, v in self._batched(self._pointwise, outputs, values).items()}
        return parts.get(BARE, parts)

    def _score(self, values: Values, evaluations: list[Evaluation]) -> Tensor:
        parts = by_name(values)
        device = next(iter(parts.values())).device
        result = torch.full((len(evaluations),), -math.inf, dtype=torch.float64, device=device)
        found = {row: e.outputs for row, e in enumerate(evaluations) if e.outputs is not None}
        if found:
            outputs = torch.from_numpy(np.stack(list(found.values()))).to(device)
            rows = torch.tensor(list(found), device=device)
            kept = {k: (v.double() if v.is_floating_point() else v)[rows] for k, v in parts.items()}
            # NaN is passed on: from good outputs it is the likelihood's fault, and is reported.
            result[rows] = self._batched(
                self._total, outputs, kept if self._named else kept[UNNAMED]
            )
        return result

    def _first_result(self, evaluation: Evaluation) -> None:
        """Try the likelihood as soon as there are outputs, before more are paid for."""
        middle = {name: value[0] for name, value in by_name(self._middle()).items()}
        parts = {k: torch.from_numpy(v).to(middle[k]) for k, v in evaluation.point.items()}
        parts = {**middle, **parts}
        point = parts if self._named else parts[UNNAMED]
        device = next(iter(parts.values())).device
        outputs = torch.tensor(evaluation.outputs, device=device)
        kept = f"The evaluations so far are kept in the archive ({self._archive.path or 'memory'})."
        try:
            self._total(outputs, point)
            self._observations.check_support(self._unflatten(outputs), point, outputs)
        except Exception as error:
            error.add_note(f"This came from `likelihood`, given the first outputs. {kept}")
            raise
        pair = {name: torch.stack([value, value]) for name, value in parts.items()}
        try:
            self._batched(self._total, outputs.repeat(2, 1), pair if self._named else pair[UNNAMED])
        except Exception as error:
            raise ValueError(
                "The likelihood cannot be batched by torch.vmap. Write it in torch alone: no "
                "NumPy, `math`, float(), .item() or torch.tensor([...]) of parameters, no random "
                "numbers, no validate_args=True, no writing into another tensor, and torch.where "
                f"in place of `if`. {kept} torch said: {error}"
            ) from error


def _split(values: Values, fast: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the slow parameters and of the fast ones, in the prior's order."""
    fast = list(fast) if isinstance(fast, Iterable) and not isinstance(fast, str) else [fast]
    names = list(by_name(values))
    if fast and not isinstance(values, Mapping):
        raise ValueError(f"fast={fast} needs parameters with names; pass the prior as a dict.")
    if unknown := [name for name in fast if name not in names]:
        raise ValueError(f"fast names {unknown}, but the prior's parameters are {names}.")
    if set(fast) == set(names):
        raise ValueError("Every parameter is fast, which leaves none to simulate; use a Target.")
    return tuple(n for n in names if n not in fast), tuple(n for n in names if n in fast)
