"""A list of scalar priors, as the prior of one vector."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints
from torch.distributions.transforms import identity_transform

from torchmc._core.distributions import tensors_of
from torchmc._core.supports import bijection_onto, support_of, within
from torchmc._priors.elementwise import Elementwise
from torchmc._priors.periodic import Period, period_of
from torchmc._priors.quantiles import cdf, icdf


class _Columns:
    """Applies one function to each group of a vector's entries."""

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        order = [column for group in groups for column in group]
        self.sizes = [len(group) for group in groups]
        self.order = None if order == sorted(order) else order
        self.back = sorted(range(len(order)), key=order.__getitem__)

    def split(self, value: Tensor) -> Sequence[Tensor]:
        return (value if self.order is None else value[..., self.order]).split(self.sizes, -1)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        joined = torch.cat(list(parts), -1)
        return joined if self.order is None else joined[..., self.back]

    def map(self, fn: Callable[..., Tensor], items: Sequence[Any], *values: Tensor) -> Tensor:
        return self.join([fn(*row) for row in zip(items, *map(self.split, values), strict=True)])


class Stacked(Elementwise):
    """Independent entries, each with a prior of its own.

    Args:
        parts: Priors that are scalar or have one entry for each column of their group.
        groups: For each part, the columns that it describes.
    """

    def __init__(self, parts: Sequence[Distribution], groups: Sequence[Sequence[int]]) -> None:
        self.parts, self.columns = list(parts), _Columns(groups)
        floats = [t for t in tensors_of(self.parts) if t.is_floating_point()]
        like = max(floats, key=Tensor.element_size, default=torch.empty(0))
        super().__init__((sum(self.columns.sizes),), like)
        self._support = _Supports(self.parts, self.columns, like)

    @property
    def support(self) -> constraints.Constraint:
        return self._support

    def sample(self, sample_shape: Any = ()) -> Tensor:
        lead = self._extended_shape(sample_shape)[:-1]
        draws = [
            part.sample(lead if part.batch_shape else (*lead, size)).to(self.like)
            for part, size in zip(self.parts, self.columns.sizes, strict=True)
        ]
        return self.columns.join(draws)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.columns.map(
            lambda part, x: part.log_prob(x), self.parts, self._broadcast(value)
        )

    def cdf(self, value: Tensor) -> Tensor:
        return self.columns.map(cdf, self.parts, self._broadcast(value))

    def icdf(self, value: Tensor) -> Tensor:
        return self.columns.map(icdf, self.parts, self._broadcast(value))

    def _bijection(self) -> Transform:
        transforms = [bijection_onto(part) for part in self.parts]
        if all(transform is identity_transform for transform in transforms):
            return identity_transform
        return _Transforms(transforms, self.columns, self._support)

    def _period(self) -> Period | None:
        periods = [period_of(part, part.batch_shape) for part in self.parts]
        if not any(periods):
            return None
        none = (torch.tensor(math.nan, dtype=torch.float64),) * 2
        ends = [
            torch.stack(period or none).reshape(2, -1).expand(2, size)
            for period, size in zip(periods, self.columns.sizes, strict=True)
        ]
        low, high = self.columns.join(ends)
        return low, high

    def __repr__(self) -> str:
        return f"Stacked({self.parts})"


class _Supports(constraints.Constraint):
    """Each entry lies in the support of its own prior."""

    def __init__(self, parts: list[Distribution], columns: _Columns, like: Tensor) -> None:
        self.parts, self.columns, self.like = parts, columns, like.new_empty(0)
        self.is_discrete = support_of(parts[0]).is_discrete
        self._after_cast()

    def _after_cast(self) -> None:
        self.lower_bound = self._bound("lower_bound", -math.inf)
        self.upper_bound = self._bound("upper_bound", math.inf)

    def _bound(self, side: str, default: float) -> Tensor:
        bounds = [getattr(support_of(part), side, default) for part in self.parts]
        like, sizes = self.like, self.columns.sizes
        return self.columns.join(
            [
                torch.as_tensor(bound, dtype=like.dtype, device=like.device).expand(size)
                for bound, size in zip(bounds, sizes, strict=True)
            ]
        )

    @property
    def ranges(self) -> constraints.Constraint:
        """The bounds alone, in a form from which entries can be taken."""
        kind = constraints.integer_interval if self.is_discrete else constraints.interval
        return kind(self.lower_bound, self.upper_bound)

    def check(self, value: Tensor) -> Tensor:
        return self.columns.map(lambda part, x: within(part, x, x.shape), self.parts, value)

    def __repr__(self) -> str:
        return f"from {self.lower_bound.tolist()} to {self.upper_bound.tolist()}"


class _Transforms(Transform):
    """Each entry goes through the bijection of its own prior."""

    domain = constraints.real
    bijective = True

    def __init__(self, parts: list[Transform], columns: _Columns, support: _Supports) -> None:
        super().__init__()
        self.parts, self.columns, self.codomain = parts, columns, support

    def _call(self, x: Tensor) -> Tensor:
        return self.columns.map(lambda part, x: part(x), self.parts, x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.columns.map(lambda part, y: part.inv(y), self.parts, y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.columns.map(
            lambda part, x, y: part.log_abs_det_jacobian(x, y), self.parts, x, y
        )
