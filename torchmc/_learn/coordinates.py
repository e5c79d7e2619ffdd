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


class Coordinates(NamedTuple):
    """An affine map of a space's positions, but for periodic ones, which go round a circle.

    Attributes:
        centre: `[D]`.
        scale: `[D]`.
        periodic: `[D]` bool. Such a position is the logit of the share of a turn.
        flat: `[D]` bool, where the prior is about uniform between two bounds.
    """

    centre: Tensor
    scale: Tensor
    periodic: Tensor
    flat: Tensor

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
        shares, share = ((self.centre + self.scale * part).sigmoid() for part in (points, origin))
        straight = (shares - share) / (self.scale * share * (1 - share)).clamp(min=1e-12)
        return torch.where(self.flat, straight, self.near(points, origin) - origin)

    def features(self, points: Tensor, columns: Tensor) -> Tensor:
        """The `columns` of `points` as a model is likely to be smooth in them.

        Whoever gives a flat prior thinks in the parameter itself and not in its logit. An angle
        becomes its sine, and its cosine is appended.
        """
        points, angles = points[:, columns], points[:, columns] * (2 * math.pi / TURN)
        share = (self.centre[columns] + self.scale[columns] * points).sigmoid()
        plain = torch.where(self.flat[columns], TURN * share, points)
        periodic = self.periodic[columns]
        return torch.cat([torch.where(periodic, angles.sin(), plain), angles[:, periodic].cos()], 1)


def fit_coordinates(space: Space, draws: Tensor) -> Coordinates:
    """Coordinates from `draws` `[N, D]` of the prior's positions."""
    draws = draws[draws.isfinite().all(1)]
    levels = draws.new_tensor([0.25, 0.5, 0.75], dtype=torch.float64)
    quartiles = draws.double().quantile(levels, dim=0)
    periodic = torch.zeros(space.dim, dtype=torch.bool, device=space.device)
    flat = ((quartiles.sigmoid() - levels[:, None]).abs() < _FLAT_QUARTILES).all(0)
    for columns, turned in space.circles:
        periodic[columns] = turned.periodic.flatten()
    values = by_name(space.constrain(draws[:_SHAPE_DRAWS].to(space.dtype)))
    for name, site in space.sites.items():
        if site.shape != site.free_shape:
            flat[site.columns] = False
            continue
        pair = (
            draws[:_SHAPE_DRAWS, site.columns].sigmoid(),
            values[name].flatten().view(-1, site.shape.numel()),
        )
        first, second = ((part - part.mean(0)) / part.std(0) for part in pair)
        flat[site.columns] &= (first - second).abs().amax(0) < 1e-3
    scale = (quartiles[2] - quartiles[0]) / _NORMAL_IQR
    if not (scale > 0).all():
        raise ValueError(
            "Most draws from the prior are one and the same number, or lie on a bound of its "
            "support. Take a fixed parameter out of the prior, and make a very vague one narrower."
        )
    return Coordinates(quartiles[1], scale, periodic, flat & ~periodic)
