"""Priors on a circle."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints

from torchmc._core.checks import as_float_tensor
from torchmc._core.supports import base_constraint, is_angle, unwrapped
from torchmc._priors.elementwise import Elementwise

# The two ends, as float64 CPU tensors of the parameter's shape; NaN in entries that have none.
Period = tuple[Tensor, Tensor]


def wrap(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Move `value` by whole turns into `[low, high)`."""
    wrapped = value - (high - low) * ((value - low) / (high - low)).floor().detach()
    return wrapped.where(~((wrapped < low) | (wrapped >= high)), low)


class Periodic(Elementwise):
    """A uniform prior whose two ends are one point: an angle, a phase, a time of day.

    The model gets values in `[low, high)`. Chains cross from one end to the other, and summaries
    and diagnostics are circular.

    Args:
        low: Where a turn begins: a number, or one for each entry.
        high: Where it ends.

    Example:
        >>> prior = {"phase": Periodic(0, 2 * math.pi), "hour": Periodic(0, 24)}
    """

    def __init__(self, low: Any, high: Any) -> None:
        ends = as_float_tensor("low", low), as_float_tensor("high", high)
        lower, upper = torch.broadcast_tensors(*(end.double().cpu() for end in ends))
        if not ((lower < upper) & (upper - lower).isfinite()).all():
            raise ValueError(f"Periodic({low!r}, {high!r}) needs finite ends with low < high.")
        # Python's numbers choose no dtype, as in torch, but keep their digits for a float64 run.
        typed = [
            end for end, given in zip(ends, (low, high), strict=True) if hasattr(given, "dtype")
        ]
        super().__init__(lower.shape, typed[0] if typed else torch.empty(0))
        self._ends = lower.numpy().copy(), upper.numpy().copy()
        self._after_cast()

    def _after_cast(self) -> None:
        self.low, self.high = (self.like.new_tensor(end) for end in self._ends)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.half_open_interval(self.low, self.high)

    def log_prob(self, value: Tensor) -> Tensor:
        inside = self.support.check(self._broadcast(value))
        return torch.where(inside, -(self.high - self.low).log(), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._broadcast(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return wrap(self.low + self._broadcast(value) * (self.high - self.low), self.low, self.high)

    def __call__(self, sample_shape: Any = ()) -> Tensor:
        """Draw, as `pyro.sample` does."""
        return self.sample(sample_shape)

    def _period(self) -> Period:
        return torch.from_numpy(self._ends[0]), torch.from_numpy(self._ends[1])

    def __repr__(self) -> str:
        return f"Periodic({self._ends[0].tolist()}, {self._ends[1].tolist()})"


def period_of(prior: Distribution, shape: torch.Size) -> Period | None:
    """The ends of a prior's circle, broadcast to `shape`; None if no entry lies on one."""
    base = unwrapped(prior)
    if is_angle(base):
        base = Periodic(-math.pi, math.pi)
    period = base._period() if hasattr(base, "_period") else None
    if period is None:
        return None
    return period[0].expand(shape).clone(), period[1].expand(shape).clone()


class Turned(Transform):
    """A map onto an interval whose ends are one point, followed by a turn of that circle.

    `base` is a logistic map, which no chain can take past its ends: the seam. Turning the circle
    moves the seam to where the posterior has no mass.

    Attributes:
        offset: For each entry, how far the seam lies past `low`, in turns. It is changed in place.
        periodic: Which entries lie on a circle.
    """

    domain = constraints.real
    bijective = True

    def __init__(
        self, base: Transform, period: Period, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self.base, self.codomain = base, base_constraint(base.codomain)
        low, high = (end.to(device, dtype) for end in period)
        self.periodic, self.low, self.high = ~low.isnan(), low.nan_to_num(0.0), high.nan_to_num(1.0)
        self.offset = torch.zeros_like(low)
        self.nudge = (self.low.nextafter(self.high) - self.low).clamp_min(torch.finfo(dtype).tiny)

    def _turn(self, value: Tensor, turns: Tensor) -> Tensor:
        turned = wrap(value + turns * (self.high - self.low), self.low, self.high)
        return torch.where(self.periodic, turned, value).to(value.dtype)

    def _call(self, x: Tensor) -> Tensor:
        value = self._turn(self.base(x), self.offset)
        # A value on a bound counts as out of the support, but `low` is a point like any other.
        return value + (self.periodic & (value == self.low)) * self.nudge.to(value.dtype)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.base.inv(self._turn(y, -self.offset))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        # A logistic map does not look at its result, and no other entry is turned.
        return self.base.log_abs_det_jacobian(x, y)


def off_the_seam(value: Tensor, period: Period) -> Tensor:
    """A user's angles moved into their interval, and off its ends, which no position reaches."""
    low, high = (end.to(value) for end in period)
    margin = 1e-5 * (high - low)
    return wrap(value, low, high).clamp(low + margin, high - margin).where(~low.isnan(), value)
