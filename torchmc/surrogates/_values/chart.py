"""Coordinates in which a funnel is equally wide all along: a non-centred form, found from data."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._stateful import Stateful, keys

# Beyond this log precision, float64 could no longer tell the points across a neck apart.
_MOST_FOLDS = 50.0


class Layer(NamedTuple):
    """Rescales `M` directions around a centre line, by as much as one parameter asks for.

    With a strength `s`, the lengths `x @ reads` are taken to have the precisions
    `1 - shares + shares * s`, and a mean that moves from `mouth` to `neck` as the second part takes
    over. The map evens out both, and leaves them as they are where `s` is 1.

    Attributes:
        axis: `[D]`, 1 for the parameter that sets the scale, and 0 for the others.
        knee: If not 0, that parameter becomes `asinh(x / knee)`: its log, but for all numbers.
        growth: `[2]`, from 1 and what that parameter has become to the log of `s`.
        writes: `[M, D]`, the inverse of `reads` `[D, M]`. Neither involves that parameter.
    """

    axis: Tensor
    knee: Tensor
    growth: Tensor
    reads: Tensor
    writes: Tensor
    shares: Tensor
    mouth: Tensor
    neck: Tensor

    def strength(self, even: Tensor) -> Tensor:
        """`s` at points on the even side, `[N, 1]`."""
        exponent = self.growth[0] + self.growth[1] * (even @ self.axis)
        return exponent.clamp(-_MOST_FOLDS, _MOST_FOLDS).exp()[:, None]

    def precisions(self, even: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the lengths, `[N, M]`, and the share of each that the scale sets there."""
        varying = self.shares * self.strength(even)
        precisions = varying + (1.0 - self.shares)
        return precisions, varying / precisions

    def inward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        points, first = logged(points, self.axis, self.knee, inward=True)
        points, second = self._rescaled(points, inward=True)
        return points, first + second

    def outward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        points, first = self._rescaled(points, inward=False)
        points, second = logged(points, self.axis, self.knee, inward=False)
        return points, first + second

    def padded(self) -> "Layer":
        """The same map with `M = D`, so that layers can be stacked."""
        extra = len(self.axis) - len(self.shares)
        reads, *rest = (
            pad(x, (0, extra)) for x in (self.reads, self.shares, self.mouth, self.neck)
        )
        return Layer(*self[:3], reads, pad(self.writes, (0, 0, 0, extra)), *rest)

    def _rescaled(self, points: Tensor, *, inward: bool) -> tuple[Tensor, Tensor]:
        precisions, lead = self.precisions(points)
        mean, usual = (self.mouth.lerp(self.neck, x) for x in (lead, self.shares))
        lengths, factors = points @ self.reads, precisions.sqrt() if inward else precisions.rsqrt()
        before, after = (mean, usual) if inward else (usual, mean)
        change = after.addcmul(lengths - before, factors) - lengths
        return points.addmm(change, self.writes), factors.log().sum(1)


def logged(points: Tensor, axis: Tensor, knee: Tensor, *, inward: bool) -> tuple[Tensor, Tensor]:
    """The part of a `Layer`'s map that changes the scale itself, and its log Jacobian."""
    active = knee > 0
    scale, knee = (points @ axis) * active, knee.where(active, 1.0)
    new = (scale / knee).asinh() if inward else knee * scale.sinh()
    log_slope = torch.hypot(scale if inward else new, knee).log()
    return new[:, None].where(active & (axis > 0), points), -log_slope if inward else log_slope


class Chart(Stateful):
    """A stack of `Layer`s, from real coordinates to even ones. With none it is the identity."""

    _keys = keys("axis knee growth reads writes shares mouth neck")
    axis: Tensor
    knee: Tensor

    def __init__(self, *layers: Layer) -> None:
        super().__init__()
        parts = [torch.stack(part) for part in zip(*map(Layer.padded, layers), strict=True)]
        parts = parts or [torch.empty(0, dtype=torch.float64)] * len(Layer._fields)
        self._keep(**dict(zip(Layer._fields, parts, strict=True)))

    @property
    def fitted(self) -> bool:
        return self.axis.shape[0] > 0

    def layers(self) -> list[Layer]:
        return [*map(Layer, *[getattr(self, name).unbind() for name in Layer._fields])]

    def inward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The even coordinates of real `points` `[N, D]`, and the log Jacobian of that map."""
        return self._through(points, inward=True)

    def outward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The reverse of `inward`."""
        return self._through(points, inward=False)

    def _through(self, points: Tensor, *, inward: bool) -> tuple[Tensor, Tensor]:
        total = points.new_zeros(len(points))
        for layer in self.layers()[:: 1 if inward else -1]:
            points, log_volume = layer.inward(points) if inward else layer.outward(points)
            total = total + log_volume
        return points, total


def slopes_before(
    mapping: Callable[[Tensor], tuple[Tensor, Tensor]], points: Tensor, slopes: Tensor
) -> Tensor:
    """A log density's gradient at `points`, from its `slopes` where `mapping` takes them."""
    with torch.enable_grad():
        leaf = points.detach().requires_grad_()
        mapped, log_volume = mapping(leaf)
        return torch.autograd.grad((mapped * slopes).sum() + log_volume.sum(), leaf)[0]
