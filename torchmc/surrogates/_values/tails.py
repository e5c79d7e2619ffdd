"""Letting a fit fall along a straight line beyond the last points on each of its ridges.

There the splines no longer balance the quadratic, which is left to bend the fit down. The tails of
regressions and of skewed shapes are straight, and a chain that finds one would be held.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchmc._stateful import Stateful, keys

# The curvature is taken back over this many sds, and not further, where nothing is known.
_REACH = 2.5
# The slope at an end is measured over this many sds.
_BEHIND = 0.5
# Directions that nearly agree share their curvature under this penalty.
_PENALTY = 0.1
# This share of the points lie past each end.
_OUTER = 0.001
# A bend that is not found behind each of this many outermost points is a wall, and not the fit's.
_NUM_PROBES = 8
# A fit that is too high only draws more points, so it eases off earlier: by this many sds, times
# the root of its margin.
_HEAD_START = 1.5
# That takes at most this share of the slope at the end, times the margin: half, in a last fit. One
# that levelled off would trap a chain.
_EASING = 3.3


class Tails(Stateful):
    """`curvatures / 2` times the square of how far a point lies past the end of each direction."""

    _keys = keys("directions offsets curvatures back")
    directions: Tensor
    offsets: Tensor
    curvatures: Tensor
    back: Tensor

    def __init__(self) -> None:
        super().__init__()
        empty = torch.empty(0, dtype=torch.float64)
        self._keep(directions=empty, offsets=empty, curvatures=empty, back=empty)

    def fit(
        self, axes: Tensor, height: Callable[[Tensor], Tensor], seen: Tensor, margin: float
    ) -> None:
        """Undo the bend of `height` past the points `seen`, along unit `axes` `[D, K]`.

        Args:
            margin: The larger, the more the fit is to err on the high side.
        """
        directions = torch.cat([axes, -axes], 1)
        places, rank = seen @ directions, math.ceil(_OUTER * len(seen))
        ends, outermost = places.topk(rank, 0).values[-1], places.topk(_NUM_PROBES, 0)
        probes = seen[outermost.indices] + (ends - outermost.values)[..., None] * directions.T
        behind, at, ahead = (
            height((probes + t * directions.T).flatten(0, 1)).view(_NUM_PROBES, -1)
            for t in (-_BEHIND, 0, _REACH)
        )
        falls = (behind - at) / _BEHIND
        bends = (2 * ((at - ahead) / _REACH - falls) / (_BEHIND + _REACH)).amin(0)
        # A side that falls faster than a normal density has no tail to speak of.
        falls = falls.mean(0)
        heavy = falls < ends
        directions, ends, falls, bends = (x[..., heavy] for x in (directions, ends, falls, bends))
        overlaps = (directions.T @ directions).relu().square()
        overlaps.diagonal().add_(_PENALTY)
        self.curvatures = (1 + _PENALTY) * torch.linalg.solve(overlaps, bends).relu()
        early = (_EASING * margin * falls / self.curvatures).nan_to_num(0.0)
        self.offsets = early.clamp(0, _HEAD_START * math.sqrt(margin)) - ends
        self.directions = directions
        self.back = (directions * self.curvatures).T.contiguous()

    def value(self, points: Tensor) -> Tensor:
        past = torch.addmm(self.offsets, points, self.directions)
        near = past.clamp(0, _REACH)
        return (near * past.sub(near, alpha=0.5)) @ self.curvatures

    def add_gradient(self, total: Tensor, points: Tensor) -> Tensor:
        past = torch.addmm(self.offsets, points, self.directions)
        return total.addmm_(past.clamp_(0, _REACH), self.back)
