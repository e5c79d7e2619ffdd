"""A subset of the parameters, shown to a kernel as if it were the whole target."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints
from torch.distributions.transforms import identity_transform

from torchmc._core.distributions import map_tensors
from torchmc._core.state import CONTEXT, LIKELIHOOD_GRAD, PRIOR_GRAD, Evaluate, State
from torchmc._core.supports import base_constraint, support_of
from torchmc._spaces.space import UNNAMED, Site, Space
from torchmc._targets.density import gradient_of

_GRADIENTS = (PRIOR_GRAD, LIKELIHOOD_GRAD)


class Block:
    """Splits states into a block's columns and the rest, and joins them again.

    The log density of a block's state stays the joint one, so it is valid for every block and a
    noisy estimate is never redrawn.

    Args:
        key: One or several names; or, if there is one parameter, positions in its flattened value.
        whole: The target's space.
    """

    def __init__(self, key: Any, whole: Space) -> None:
        self.key, self.whole = key, whole
        several = isinstance(key, Iterable) and not isinstance(key, str)
        items = list(key) if several else [key]
        if items and all(isinstance(item, str) for item in items):
            self.columns, self.space = _by_name(items, whole, several=several)
        else:
            self.columns, self.space = _by_index(key, items, whole)
        if len(set(self.columns)) < len(self.columns):
            raise ValueError(f"The block {key!r} lists a parameter twice.")
        rest = sorted(set(range(whole.dim)) - set(self.columns))
        self._own = torch.tensor(self.columns, dtype=torch.long, device=whole.device)
        self._rest = torch.tensor(rest, dtype=torch.long, device=whole.device)
        self._order = torch.cat([self._own, self._rest]).argsort()

    def join(self, position: Tensor, context: Tensor) -> Tensor:
        """The full position `[C, D]`."""
        return torch.cat([position, context], 1).index_select(1, self._order)

    def own(self, full: Tensor) -> Tensor:
        """The block's columns of `full` `[C, D]`."""
        return full.index_select(1, self._own)

    def narrow(self, state: State) -> State:
        extras = {k: self.own(v) if k in _GRADIENTS else v for k, v in state.extras.items()}
        extras[CONTEXT] = state.position.index_select(1, self._rest)
        return replace(state, position=self.own(state.position), extras=extras)

    def widen(self, state: State) -> State:
        """Undo `narrow`. Gradients are dropped: the next block would make them stale."""
        extras = {k: v for k, v in state.extras.items() if k not in (CONTEXT, *_GRADIENTS)}
        position = self.join(state.position, state.extras[CONTEXT])
        return replace(state, position=position, extras=extras)


@dataclass(frozen=True)
class BlockEvaluate:
    """The `evaluate` of a block's kernel: it fills in the other columns."""

    block: Block
    evaluate: Evaluate
    context: Tensor

    def __call__(self, position: Tensor, beta: Tensor, *, grad: bool = False) -> State:
        full = self.block.join(position, self.context)
        return self.block.narrow(self.evaluate(full, beta, grad=grad))

    def gradient(self, position: Tensor, beta: Tensor) -> Tensor:
        full = self.block.join(position, self.context)
        return self.block.own(gradient_of(self.evaluate, full, beta))


def _by_name(names: list[str], whole: Space, *, several: bool) -> tuple[list[int], Space]:
    for name in names:
        if name not in whole.sites:
            raise ValueError(
                f"The block {name!r} is not among the parameters {list(whole.sites)}. If it is a "
                "discrete site of a Pyro model, it is summed out and needs no block."
            )
    sites = {name: whole.sites[name] for name in names}
    shapes = {name: site.free_shape for name, site in sites.items()}
    space = Space(shapes, named=several, dtype=whole.dtype, device=whole.device)
    space.sites = {k: replace(site, columns=space.sites[k].columns) for k, site in sites.items()}
    return [i for name in names for i in range(whole.dim)[sites[name].columns]], space


def _by_index(key: Any, items: list[Any], whole: Space) -> tuple[list[int], Space]:
    site, *others = whole.sites.values()
    support = constraints.real if site.prior is None else base_constraint(support_of(site.prior))
    if others or support.event_dim:
        raise ValueError(
            f"The block {key!r} must name parameters among {list(whole.sites)}. Positions work "
            "only for a single parameter whose entries are not tied by a constraint."
        )
    try:
        every = range(whole.dim)
        columns = list(every[key]) if isinstance(key, slice) else [every[i] for i in items]
    except (IndexError, TypeError):
        columns = []
    if not columns:
        raise ValueError(
            f"The block {key!r} is not a name, or a position from 0 to {whole.dim - 1}, or several."
        )
    index: Any = columns[0] if isinstance(key, Integral) else columns
    support = getattr(support, "ranges", support)  # of a list of priors
    support = map_tensors(support, lambda bound: bound.expand(site.shape).flatten()[index])
    part = _Support(support, torch.Size([] if isinstance(key, Integral) else [len(columns)]))
    space = Space({UNNAMED: part.batch_shape}, named=False, dtype=whole.dtype, device=whole.device)
    own = site.transform is identity_transform
    transform = site.transform if own else _Entries(site, index, part.batch_shape)
    entries = replace(space.sites[UNNAMED], transform=transform, prior=part, discrete=site.discrete)
    if site.period is not None:
        low, high = (end.flatten()[index] for end in site.period)
        entries = replace(entries, period=(low, high))
    space.sites[UNNAMED] = entries
    return columns, space


class _Entries(Transform):
    """A site's map, which acts entry by entry, on some of its entries."""

    def __init__(self, site: Site, index: int | list[int], shape: torch.Size) -> None:
        super().__init__()
        self.site, self.index, self.ndim = site, index, len(shape)

    def _apply(self, fn: Callable[..., Tensor], *values: Tensor) -> Tensor:
        lead = values[0].shape[: values[0].ndim - self.ndim]
        wholes = [value.new_zeros(*lead, self.site.shape.numel()) for value in values]
        for whole, value in zip(wholes, values, strict=True):
            whole[..., self.index] = value
        result = fn(*(whole.view(*lead, *self.site.shape) for whole in wholes))
        return result.reshape(*lead, -1)[..., self.index]

    def _call(self, x: Tensor) -> Tensor:
        return self._apply(self.site.transform, x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._apply(self.site.transform.inv, y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._apply(self.site.transform.log_abs_det_jacobian, x, y)


class _Support(Distribution):
    """Tells a `Space` the shape and support of some entries, which have no prior of their own."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]
    support: Any = None

    def __init__(self, support: constraints.Constraint, shape: torch.Size) -> None:
        self.support = support
        super().__init__(shape, validate_args=False)
