"""Coordinates in which the prior is centred, of unit width, and unbounded or on a circle."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._space import Space, by_name

# A whole turn of a periodic coordinate. A uniform distribution of this length has sd 1.
TURN = math.sqrt(12)
_NORMAL_IQR = 1.349
# How far the quartiles of a bounded prior may lie from those of a flat one for it to count as flat.
_FLAT_QUARTILES = 0.08
_SHAPE_DRAWS = 16
# Positions at which a bounded parameter is at its bound, and a small change of one.
_FAR, _STEP = 200.0, 1e-4


class Coordinates(NamedTuple):
    """An affine map of a space's positions, but for periodic ones, which go round a circle.

    Attributes:
        centre: `[D]`.
        scale: `[D]`.
        periodic: `[D]` bool. Such a position is the logit of the share of a turn.
        flat: `[D]` bool, where the prior is about uniform between two bounds, perhaps in the log.
        spans: `[D]`, in that last case the log of the ratio of the bounds; else zero.
    """

    centre: Tensor
    scale: Tensor
    periodic: Tensor
    flat: Tensor
    spans: Tensor | float = 0.0

    def position(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The positions of `points` `[N, D]`, and the log Jacobian `[N]` of that map."""
        turns = (points / TURN % 1).clamp(1e-12, 1 - 1e-12)
        position = torch.where(self.periodic, turns.logit(), self.centre + self.scale * points)
        stretch = torch.where(self.periodic, 1 / (TURN * turns * (1 - turns)), self.scale)
        return position, stretch.log().sum(1)

    def points(self, position: Tensor) -> Tensor:
        """Undo `position`."""
        return torch.where(
            self.periodic, TURN * position.sigmoid(), (position - self.centre) / self.scale
        )

    def near(self, points: Tensor, origin: Tensor) -> Tensor:
        """The same points, moved by whole turns to within half a turn of `origin`."""
        return points - self.periodic * TURN * ((points - origin) / TURN).round()

    def offsets(self, points: Tensor, origin: Tensor) -> Tensor:
        """From `origin` to `points`, along lines that are straight where the prior is flat."""
        step = _STEP / self.scale
        shares, share, beside = (self._shares(part) for part in (points, origin, origin + step))
        straight = (shares - share) * step / (beside - share).clamp(min=1e-12 * _STEP)
        return torch.where(self.flat, straight, self.near(points, origin) - origin)

    def features(self, points: Tensor, columns: Tensor) -> Tensor:
        """The `columns` of `points` as a model is likely to be smooth in them.

        Whoever gives a flat prior thinks in the parameter, or its log, and not in a logit. An angle
        becomes its sine, and its cosine is appended.
        """
        plain = torch.where(self.flat, TURN * self._shares(points), points)[:, columns]
        angles = points[:, columns] * (2 * math.pi / TURN)
        periodic = self.periodic[columns]
        return torch.cat([torch.where(periodic, angles.sin(), plain), angles[:, periodic].cos()], 1)

    def _shares(self, points: Tensor) -> Tensor:
        """The mass of a flat prior below each coordinate."""
        return _in_logs((self.centre + self.scale * points).sigmoid(), self.spans)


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
