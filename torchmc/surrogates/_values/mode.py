"""The fit to one mode: a transport map, and a regressor of the log density in its latents."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._core.rng import aside
from torchmc._core.stateful import Stateful, keys
from torchmc._spaces.space import sum_last
from torchmc.surrogates._component import Component
from torchmc.surrogates._values.candidates import Candidate, Contest
from torchmc.surrogates._values.cloud import Cloud
from torchmc.surrogates._values.ridges import Ridges
from torchmc.surrogates._values.tails import Tails
from torchmc.surrogates._values.transport import Frame, Layers
from torchmc.surrogates._values.walls import Walls

# Beyond the points seen, the density falls as |z|^-4 along each latent axis.
_TAIL_POWER = 4.0
# There a map may lead to points that a solver would never return from. So this many times their
# range beyond those points themselves, the density drops by so many nats.
_FENCE, _DROP = 5.0, 60.0
_BUFFERS = "centre unlinear log_volume level middle low high cloud units fence"


class Hints(NamedTuple):
    """See `Surrogate`'s `_noise` and `_span`, and `ValueRegression`'s `max_centers`."""

    noise: float
    span: float
    most_units: int


class ModeFit(Stateful, Component):
    """The best `Candidate`, within a box beyond which it has heavy tails, and within any walls.

    Attributes:
        mapped: Whether the map has `Layers`, or only whitens.
        unlinear: `[D, D]`, the inverse of `linear`, whose log determinant is `log_volume`.
        middle: `[D]`, of the latents seen; `low` and `high` are the ends of their box, from there.
        fence: `[2, D]`, the ends of a far wider box around the points themselves.
        trained_on: As `Contest` has it.
    """

    _keys = keys(
        "error mapped trained_on frame walls tails", _BUFFERS, *Layers._fields, *Ridges._fields
    )
    error: float
    mapped: bool
    trained_on: int
    centre: Tensor
    linear: Tensor
    unlinear: Tensor
    log_volume: Tensor
    middle: Tensor
    low: Tensor
    high: Tensor
    gains: Tensor
    units: Tensor
    fence: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.frame, self.walls, self.tails = Frame(), Walls(), Tails()
        empty = torch.empty(0, dtype=torch.float64)
        self._keep(**dict.fromkeys([*_BUFFERS.split(), *Layers._fields, *Ridges._fields], empty))
        self._keep(error=math.nan, mapped=False, trained_on=0)

    @property
    def _layers(self) -> Layers:
        return Layers(*map(self._buffers.get, Layers._fields))  # type: ignore[arg-type]

    @property
    def _ridges(self) -> Ridges:
        return Ridges(*map(self._buffers.get, Ridges._fields))  # type: ignore[arg-type]

    def latent(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if not self.mapped:
            return (points - self.centre).mm(self.linear[:-1]), self.log_volume.expand(
                points.shape[0]
            )
        framed, first = self.frame.inward(points)
        latents, second = self._layers.forward(framed - self.centre)
        return latents, first + second + self.log_volume

    def real(self, latents: Tensor) -> Tensor:
        if not self.mapped:
            return torch.addmm(self.centre, latents, self.unlinear)
        turned = self._layers.inverse(latents) - self.linear[-1]
        return self.frame.outward(torch.addmm(self.centre, turned, self.unlinear))

    def height(self, latents: Tensor, points: Tensor) -> Tensor:
        offsets = latents - self.middle
        inside = offsets.clamp(self.low, self.high)
        beyond = sum_last((offsets / self.high).maximum(offsets / self.low).clamp(min=1).log())
        total = self.tails.value(self._ridges.value, inside + self.middle).sub(
            beyond, alpha=_TAIL_POWER
        )
        if self.mapped:
            total = total - _DROP * ((points < self.fence[0]) | (points > self.fence[1])).any(1)
        return total + self.walls.value(latents) if self.walls.fitted else total

    def slope(self, latents: Tensor) -> Tensor:
        offsets = latents - self.middle
        inside = offsets.clamp(self.low, self.high)
        total = self.tails.gradient(self._ridges.gradient, inside + self.middle)
        total = total.where(offsets == inside, offsets.reciprocal().mul_(-_TAIL_POWER))
        return self.walls.add_gradient(total, latents) if self.walls.fitted else total

    def cost(self) -> float:
        return 1 + 0.3 * self.walls.fitted + 0.5 * bool(len(self.gains)) + len(self.units) / 30

    def is_wild(self, steps: Tensor) -> Tensor:
        if not self.mapped:
            return super().is_wild(steps)
        return (steps.abs() > self.fence[1] - self.fence[0]).any(1)

    def beyond(self, latents: Tensor) -> Tensor:
        offsets = latents - self.middle
        return ((offsets < self.low) | (offsets > self.high)).any(1)

    def begin(self, centre: Tensor, root: Tensor, height: Tensor) -> None:
        """Be the Gaussian of covariance `root @ root.T` with a peak of `height` at `centre`."""
        dim, eye, none = len(centre), torch.eye(len(centre)).to(centre), centre[:0]
        ridges = Ridges(height.new_tensor(dim / 2), 0 * centre, -eye, eye[:, :0], none, none)
        self._adopt(Candidate(math.nan, centre, torch.cat([root.inverse().T, 0 * eye[:1]]), ridges))
        self.level, reach = height - dim / 2 - self.log_volume, torch.full_like(centre, 4.0)
        self.middle, self.low, self.high = 0 * centre, -reach, reach
        self.cloud = centre.new_empty(10 * dim + 100, dim).normal_()

    def refit(
        self, points: Tensor, values: Tensor, level: float, margin: float, hints: Hints
    ) -> None:
        """See `Surrogate.refit`."""
        cloud, last = Cloud.of(points, values, level, hints.span, hints.noise), None
        if self.mapped or len(self.units):
            parts = (self._layers, None) if self.mapped else (None, self.units)
            last = Candidate(self.error, self.centre, self.linear, self._ridges, *parts)
        points = points[cloud.kept]
        contest = Contest(cloud, points, last, self.trained_on, hints.noise, hints.most_units)
        with aside(len(points), points.device):  # so that a fit is a function of its data alone
            best, self.trained_on = contest.best(self.frame), contest.trained_on
        self._adopt(best)
        latents = self.latent(points)[0]
        typical = best.ridges.value(latents)[cloud.depths <= 1].nanmedian()
        self._keep(constant=best.ridges.constant - typical, level=level + typical - self.log_volume)
        self._enclose(latents, cloud.depths.where(latents.isfinite().all(1), math.inf), margin)
        low, high = points[cloud.depths <= 2].aminmax(dim=0)
        self.fence = torch.stack([low.lerp(high, -_FENCE), high.lerp(low, -_FENCE)])
        if best.axes is not None:
            self.tails.fit(best.axes, self._ridges.value, cloud.within(2), margin)
        if len(cloud.void):
            void = self.latent(cloud.void)[0]
            void = void[self.height(void, cloud.void) > -2 * cloud.unit]
            axes = torch.eye(len(cloud.axes)).to(void) if self.mapped else cloud.axes
            self.walls.fit(latents[cloud.depths <= 3], void, axes)

    def _adopt(self, fit: Candidate) -> None:
        parts = fit.ridges._asdict() | (fit.layers._asdict() if fit.layers else {})
        parts |= {"centre": fit.centre, "linear": fit.linear, "unlinear": fit.linear[:-1].inverse()}
        self._keep(**{name: part.contiguous() for name, part in parts.items()})
        self.log_volume = fit.linear[:-1].slogdet().logabsdet
        self.units = fit.centre[:0] if fit.units is None else fit.units
        self.error, self.mapped = fit.error, fit.layers is not None
        self.walls, self.tails = Walls().to(fit.centre.device), Tails().to(fit.centre.device)

    def _enclose(self, latents: Tensor, depths: Tensor, margin: float) -> None:
        seen, near = latents[depths <= 2], latents[depths <= 1]
        self.cloud = near[-max(min(len(near) // 2, 1500), 10 * near.shape[1] + 20) :].clone()
        self.middle, least = seen.median(0).values, seen.std(0, correction=0) / 2 + 1e-9
        low, high = (seen - self.middle).aminmax(dim=0)
        low, high = low.minimum(-least), high.maximum(least)
        # An accurate fit holds beyond the points, until its error has grown as a quartic's may.
        error = max(self.error, 1e-6)
        margin += min(0.01 / error, 0.5 * error**-0.25)
        self.low, self.high = low - margin * (high - low) / 2, high + margin * (high - low) / 2
