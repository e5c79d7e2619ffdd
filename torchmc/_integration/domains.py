"""What an integral runs over, as a map from the unit cube to weighted points."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor
from torch import distributions as dist

from torchmc._core.box import as_box
from torchmc._core.checks import warn_caller
from torchmc._core.distributions import cast_distribution, tensors_of
from torchmc._priors import as_distribution
from torchmc._spaces.precision import coarse_priors


class Domain(Protocol):
    """`dim` is that of the unit cube, or None if points can only be drawn at random."""

    dim: int | None
    dtype: torch.dtype
    device: torch.device

    def from_unit(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """Map float64 points `[N, dim]` of the open unit cube to points and weights `[N]`."""

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Return independent points and their weights."""


class Region:
    """A box. Infinite sides are reached by a change of variable with tails like Cauchy's."""

    def __init__(self, bounds: Any) -> None:
        box = as_box(bounds)
        self.lower, self.upper = box.lower.double(), box.upper.double()
        self.dim: int | None = len(self.lower)
        self.dtype, self.device = box.lower.dtype, box.lower.device
        self.width = self.upper - self.lower
        self.finite = bool(self.width.isfinite().all())

    def from_unit(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.addcmul(self.lower, unit, self.width)
        if self.finite:
            return self._rounded(x), self.width.prod().expand(len(x))
        has_lower, has_upper = self.lower.isfinite(), self.upper.isfinite()
        rate = torch.where(has_lower | has_upper, 0.5, 1.0).double() * math.pi
        reach = torch.tan(rate * (unit - 0.5 * ~(has_lower | has_upper)))
        far = torch.where(
            has_lower, self.lower + reach, torch.where(has_upper, self.upper - reach, reach)
        )
        closed = has_lower & has_upper
        slope = torch.where(closed, self.width, rate * (1 + reach**2))
        return self._rounded(torch.where(closed, x, far)), slope.prod(1)

    def _rounded(self, x: Tensor) -> Tensor:
        """Round to the user's dtype, but not onto a bound, where integrands are often singular."""
        lower, upper = self.lower.to(self.dtype), self.upper.to(self.dtype)
        return x.to(self.dtype).clamp(lower.nextafter(upper), upper.nextafter(lower))

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        return self.from_unit(
            torch.rand(count, len(self.lower), dtype=torch.float64, device=self.device)
        )


class Law:
    """A distribution. Its batch and event axes together make up one point."""

    def __init__(self, distribution: Any) -> None:
        distribution = as_distribution("distribution", distribution)
        for message in coarse_priors({"distribution": distribution}):
            warn_caller(message)
        tensors = [t for t in tensors_of(distribution) if t.is_floating_point()]
        like = max(tensors, key=Tensor.element_size, default=torch.empty(0))
        self.dtype, self.device = like.dtype, like.device
        self.distribution = cast_distribution(distribution, self.dtype, self.device)
        self.shape = distribution.batch_shape + distribution.event_shape
        # Quantiles in float32 would be infinite in the outermost cells.
        self.precise = cast_distribution(distribution, torch.float64, self.device)
        self.dim: int | None = self.shape.numel()
        try:
            _quantile(self.precise, like.new_full(self.shape, 0.5, dtype=torch.float64))
        except NotImplementedError:
            self.dim = None

    def from_unit(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        x = _quantile(self.precise, unit.reshape(len(unit), *self.shape))
        return x.to(self.dtype), unit.new_ones(len(unit))

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        x = self.distribution.sample(torch.Size([count]))
        return x, torch.ones(count, dtype=torch.float64, device=x.device)


def _quantile(law: dist.Distribution, unit: Tensor) -> Tensor:
    """Turn uniform numbers, one for each entry of a draw, into draws."""
    if isinstance(law, dist.Independent):
        return _quantile(law.base_dist, unit)
    if isinstance(law, dist.MultivariateNormal):
        return law.loc + (law.scale_tril @ torch.special.ndtri(unit)[..., None])[..., 0]
    if law.event_shape:
        raise NotImplementedError
    return law.icdf(unit)
