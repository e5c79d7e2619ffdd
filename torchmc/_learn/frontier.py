"""Stepping beyond the outermost typical points, without asking the surrogate.

A fit falls off where its points end, and trajectories turn back there even if the ridge goes on.
"""

import torch
from torch import Tensor

# The trend runs from the mean of the points behind to that of the points in front.
_IN_FRONT, _BEHIND = 5, 25
# A normal density falls by these nats at 2 sds, beyond which chains are sure to go.
_LEAST_FALL = 2.0
FEWEST_POINTS = 4 * (_IN_FRONT + _BEHIND)


def beyond_frontier(points: Tensor, values: Tensor, count: int) -> Tensor:
    """`count` points, each on the trend of the `points` `[N, D]` at one end of one coordinate.

    An end is chosen by how high its `values` still are, so tails that are known get few.
    """
    ranks = torch.cat([points, -points], 1).topk(_IN_FRONT + _BEHIND, dim=0).indices.T
    weights = values[ranks[:, :_IN_FRONT]].amax(1).softmax(0)
    ends = points[ranks[torch.multinomial(weights, count, replacement=True)]]
    front, behind = ends.tensor_split([_IN_FRONT], dim=1)
    stride = 0.5 + 1.5 * torch.rand_like(front[:, 0, :1])
    start = front.mean(1).lerp(front[:, 0], torch.rand_like(stride))
    return start + stride * (front.mean(1) - behind.mean(1))


def has_open_end(points: Tensor, deficits: Tensor, void: Tensor) -> bool:
    """Whether the density has hardly fallen at the outermost `points` `[N, D]` on some side.

    Args:
        deficits: `[N]`, the nats by which each lies below the typical level.
        void: `[M, D]`, points of no density. One beyond an end is taken for a wall there.
    """
    reaches, ranks = torch.cat([points, -points], 1).topk(_IN_FRONT, dim=0)
    walled = (torch.cat([void, -void], 1) > reaches[0]).any(0)
    return bool(((deficits[ranks].mean(0) < _LEAST_FALL) & ~walled).any())
