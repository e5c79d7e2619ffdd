"""Coordinates in which the prior has unit width, and a model is likely to be smooth."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._spaces.space import Space, by_name

# The length of a bounded coordinate. A uniform distribution of this length has sd 1.
TURN = math.sqrt(12)
_NORMAL_IQR = 1.349
# How far the quartiles of a bounded prior may lie from those of a flat one for it to count as flat.
_FLAT_QUARTILES = 0.08
_SHAPE_DRAWS = 16
# A position at which a bounded parameter is at its bound.
_FAR = 200.0


class Coordinates(NamedTuple):
    """A map from points to the positions of a `Space`, column by column.

    Whoever gives a flat prior thinks in the parameter or in its log, where a ridge such as
    `a + b = 6` is straight. So flat and periodic columns run from 0 to `TURN` in those terms.
    The others are positions, centred and scaled.

    Attributes:
        centre: `[D]`.
        scale: `[D]`.
        periodic: `[D]` bool.
        flat: `[D]` bool, where the prior is about uniform between two bounds, perhaps in the log.
        spans: `[D]`, in that last case the log of the ratio of the bounds; else zero.
    """

    centre: Tensor
    scale: Tensor
    periodic: Tensor
    flat: Tensor
    spans: Tensor

    @property
    def bounded(self) -> Tensor:
        return self.periodic | self.flat

    def contains(self, points: Tensor) -> Tensor:
        """`[N]` bool."""
        return torch.where(self.bounded, (points > 0) & (points < TURN), points.isfinite()).all(1)

    def position(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The positions of `points` `[N, D]`, and the log Jacobian `[N]`: `-inf` past a bound."""
        bounded, spans = self.bounded, self.spans.clamp(min=1e-30)
        shares = (points / TURN).clamp(1e-15, 1 - 1e-15)
        below, above = (shares * spans).expm1(), ((1 - shares) * spans).expm1()
        logits = (below / above).log() - shares * spans
        stretch = torch.where(bounded, spans / TURN * (1 / below + 1 / above + 1), self.scale)
        position = torch.where(bounded, logits, self.centre + self.scale * points)
        return position, stretch.log().sum(1).where(self.contains(points), -math.inf)

    def points(self, position: Tensor) -> Tensor:
        """Undo `position`."""
        shares = _in_logs(position.sigmoid(), self.spans).clamp(1e-15, 1 - 1e-15)
        return torch.where(self.bounded, TURN * shares, (position - self.centre) / self.scale)

    def wrapped(self, points: Tensor) -> Tensor:
        """The same points, with each periodic column within its turn."""
        return torch.where(self.periodic, points % TURN, points)

    def offsets(self, points: Tensor, origin: Tensor) -> Tensor:
        """From `origin` to `points`, by the shorter way round each circle."""
        offsets = points - origin
        return offsets - self.periodic * TURN * (offsets / TURN).round()

    def features(self, points: Tensor, columns: Tensor) -> Tensor:
        """The `columns` of `points` for a regression. An angle gives its sine and its cosine."""
        plain, periodic = points[:, columns], self.periodic[columns]
        if not periodic.any():
            return plain
        angles = plain * (2 * math.pi / TURN)
        return torch.cat([torch.where(periodic, angles.sin(), plain), angles[:, periodic].cos()], 1)

    def chained(self, points: Tensor, columns: Tensor, slopes: Tensor) -> Tensor:
        """From `slopes` `[N, F, R]` in the `features` to those `[N, S, R]` in the `columns`."""
        periodic, rate = self.periodic[columns], 2 * math.pi / TURN
        if not periodic.any():
            return slopes
        angles = rate * points[:, columns[periodic], None]
        plain, by_cosine = slopes[:, : len(columns)].clone(), slopes[:, len(columns) :]
        plain[:, periodic] = rate * (plain[:, periodic] * angles.cos() - by_cosine * angles.sin())
        return plain

    def unchained(self, points: Tensor, columns: Tensor, slopes: Tensor) -> Tensor:
        """Undo `chained`, for a function that depends on each angle and not on its radius."""
        periodic, rate = self.periodic[columns], 2 * math.pi / TURN
        angles = rate * points[:, columns, None]
        plain = torch.where(periodic[:, None], slopes * angles.cos() / rate, slopes)
        return torch.cat([plain, (-slopes * angles.sin() / rate)[:, periodic]], 1)


def _in_logs(shares: Tensor, spans: Tensor | float) -> Tensor:
    """From shares of an interval to those of its logs, which are `spans` apart; 0 for no change."""
    spans = (torch.zeros_like(shares) + spans).clamp(min=1e-30)
    return (shares * spans.expm1()).log1p() / spans


def fit_coordinates(space: Space, draws: Tensor) -> Coordinates:
    """Coordinates from `draws` `[N, D]` of the prior's positions."""
    draws = draws[draws.isfinite().all(1)]
    levels = draws.new_tensor([0.25, 0.5, 0.75], dtype=torch.float64)
    quartiles = draws.double().quantile(levels, dim=0)
    periodic = torch.zeros(space.dim, dtype=torch.bool, device=space.device)
    for columns, turned in space.circles:
        periodic[columns] = turned.periodic.flatten()
    is_interval, spans = _intervals(space, draws[:_SHAPE_DRAWS].to(space.dtype))
    plain, logged = (
        ((_in_logs(quartiles.sigmoid(), part) - levels[:, None]).abs() < _FLAT_QUARTILES).all(0)
        for part in (0.0, spans)
    )
    scale = (quartiles[2] - quartiles[0]) / _NORMAL_IQR
    if not (scale > 0).all():
        raise ValueError(
            "Most draws from the prior are one and the same number, or lie on a bound of its "
            "support. Take a fixed parameter out of the prior, and make a very vague one narrower."
        )
    flat = is_interval & (plain | logged) & ~periodic
    flat[space.columns(space.parents)] = False  # given its parents, such a prior is not flat
    return Coordinates(quartiles[1], scale, periodic, flat, spans * (flat & ~plain))


def _intervals(space: Space, draws: Tensor) -> tuple[Tensor, Tensor]:
    """`[D]` each: where a position is the logit of a share, and the span of logs there, or zero."""
    is_interval = torch.zeros(space.dim, dtype=torch.bool, device=space.device)
    spans = torch.zeros_like(is_interval, dtype=torch.float64)
    far = torch.full_like(draws[:1], _FAR)
    values = by_name(space.constrain(torch.cat([-far, far, draws])))
    for name, site in space.sites.items():
        if site.shape == site.free_shape:
            low, high, inner = (
                values[name].reshape(len(draws) + 2, -1).double().split([1, 1, len(draws)])
            )
            misses = (inner - low) / (high - low) - draws[:, site.columns].sigmoid()
            is_interval[site.columns] = misses.abs().amax(0) < 1e-3
            spans[site.columns] = (high / low)[0].log().nan_to_num(0.0, 0.0, 0.0).clamp(0, _FAR)
    return is_interval, spans
