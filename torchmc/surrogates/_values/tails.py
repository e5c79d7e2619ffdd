"""Letting a fit fall along a straight line beyond the last points on each of its ridges.

There the splines no longer balance the quadratic, which is left to bend the fit down. The tails of
regressions and of skewed shapes are straight, and a chain that finds one would be held.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchmc._core.stateful import Stateful, keys

# This share of the points lie past each end.
_OUTER = 0.001
# A fit that is too high only draws more points, so the line begins earlier: by this many sds, times
# the root of the fit's margin.
_HEAD_START = 1.5
# Its slope is measured over this many sds, behind so many of the outermost points.
_BEHIND, _NUM_PROBES = 0.5, 8
# It falls by only this share of that, to err on the high side, but by at least these nats per sd:
# a line that is nearly level would trap a chain.
_SHARE_OF_FALL, _LEAST_FALL = 0.75, 0.5
# Directions that agree to a larger cosine would both pull a point back, too far; the first stays.
_MOST_OVERLAP = 0.6


class Tails(Stateful):
    """Pulls points back to the end of each of `directions`, and charges `falls` for the way."""

    _keys = keys("directions offsets falls")
    directions: Tensor
    offsets: Tensor
    falls: Tensor

    def __init__(self) -> None:
        super().__init__()
        empty = torch.empty(0, dtype=torch.float64)
        self._keep(directions=empty, offsets=empty, falls=empty)

    def fit(
        self, axes: Tensor, height: Callable[[Tensor], Tensor], seen: Tensor, margin: float
    ) -> None:
        """Continue `height` past the points `seen`, both ways along unit `axes` `[D, K]`.

        Args:
            margin: The larger, the more the fit is to err on the high side.
        """
        directions = torch.cat([axes, -axes], 1)
        places, rank = seen @ directions, math.ceil(_OUTER * len(seen))
        edges = places.topk(rank, 0).values[-1]
        ends = edges - _HEAD_START * math.sqrt(margin)
        outermost = places.topk(_NUM_PROBES, 0)
        probes = seen[outermost.indices] + (ends - outermost.values)[..., None] * directions.T
        behind, at = (height(x.flatten(0, 1)) for x in (probes - _BEHIND * directions.T, probes))
        falls = (behind - at).view(_NUM_PROBES, -1).mean(0) / _BEHIND
        # A side that falls faster than a normal density has no tail to speak of.
        heavy = falls < edges
        overlaps = directions.T @ directions * heavy[:, None]
        heavy &= overlaps.triu(1).amax(0) < _MOST_OVERLAP
        self.directions, self.offsets = directions[:, heavy], -ends[heavy]
        self.falls = (_SHARE_OF_FALL * falls[heavy]).clamp(min=_LEAST_FALL)

    def _pulled(self, points: Tensor) -> tuple[Tensor, Tensor]:
        past = torch.addmm(self.offsets, points, self.directions).relu()
        return points.addmm(past, self.directions.t(), alpha=-1), past

    def value(self, height: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        if not self.falls.shape[0]:
            return height(points)
        pulled, past = self._pulled(points)
        return height(pulled).addmv(past, self.falls, alpha=-1)

    def gradient(self, slope: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        if not self.falls.shape[0]:
            return slope(points)
        pulled, past = self._pulled(points)
        total, directions = slope(pulled), self.directions
        change = torch.addmm(self.falls, total, directions).mul_(past.sign())
        return total.addmm_(change, directions.t(), alpha=-1)
