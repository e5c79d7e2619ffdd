"""Letting a fit fall along a straight line beyond the last points on each of its ridges.

Splines go on straight there, so the quadratic that they balanced is left to bend the fit down. The
tails of regressions and of skewed shapes are straight, and a chain that finds one would be held.
"""

import math

import torch
from torch import Tensor

from torchmc._stateful import Stateful, keys

# The curvature is taken back over this many sds, and not further, where nothing is known.
_REACH = 2.5
# Directions that nearly agree share their curvature under this penalty.
_PENALTY = 0.1
# This share of the points lie past each end. A fit that is too high there only draws more points.
_OUTER = 0.003


class Tails(Stateful):
    """`curvatures / 2` times the square of how far a point lies past either end of a direction."""

    _keys = keys("directions low high curvatures")
    directions: Tensor
    low: Tensor
    high: Tensor
    curvatures: Tensor

    def __init__(self) -> None:
        super().__init__()
        empty = torch.empty(0, dtype=torch.float64)
        self._keep(directions=empty, low=empty, high=empty, curvatures=empty)

    def fit(self, directions: Tensor, hessian: Tensor, seen: Tensor) -> None:
        """Share `hessian` among unit `directions` `[D, K]`, to undo it past the points `seen`."""
        overlaps = (directions.T @ directions).square()
        overlaps.diagonal().add_(_PENALTY)
        shares = torch.linalg.solve(overlaps, -(directions * (hessian @ directions)).sum(0))
        self.directions, self.curvatures = directions, shares.relu()
        places, rank = seen @ directions, math.ceil(_OUTER * len(seen))
        self.low, self.high = (places.topk(rank, 0, side).values[-1] for side in (False, True))

    def _past(self, points: Tensor) -> Tensor:
        places = points.mm(self.directions)
        return places - places.clamp(self.low, self.high)

    def value(self, points: Tensor) -> Tensor:
        past = self._past(points)
        near = past.clamp(-_REACH, _REACH)
        return (near * (past - near / 2)) @ self.curvatures

    def add_gradient(self, total: Tensor, points: Tensor) -> Tensor:
        near = self._past(points).clamp_(-_REACH, _REACH)
        return total.addmm_(near.mul_(self.curvatures), self.directions.t())
