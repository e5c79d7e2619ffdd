"""Stepping beyond the outermost typical points, without asking the surrogate.

A fit falls off where its points end, and trajectories turn back there even if the ridge goes on.
"""

import torch
from torch import Tensor

# An end is judged by its outermost few points, and its trend by so many, or by this share.
_IN_FRONT, _BEHIND, _BEHIND_SHARE = 5, 60, 0.3
# A step past an end is at most this many sds long, and keeps this much of a point's own offset.
_STRIDE, _SCATTER = 0.6, 0.5
# Points count less with their distance from the end, over a length that is drawn from this range
# of sds. A short one follows a bend, and a long one is not misled by where a fit cut the ridge off.
_REACHES = 0.2, 1.5
# A normal density falls by these nats at 2.2 sds, beyond which chains are sure to go.
_LEAST_FALL = 2.5
# In many dimensions chance hides that fall, so an end this many sds out needs none.
_FAR = 2.8
FEWEST_FOR_ENDS = 2 * _BEHIND


def trend(places: Tensor, points: Tensor, weights: Tensor, wanted: Tensor, degree: int) -> Tensor:
    """`[..., K, D]`: a weighted polynomial through `points` `[..., N, D]`, at `wanted` `[..., K]`.

    The `places` `[..., N]` of the points are in the same units as `wanted`, about their sd.
    """
    known, wanted = (torch.linalg.vander(part, N=degree + 1) for part in (places, wanted))
    root = weights.sqrt()[..., None]
    return wanted @ (torch.linalg.pinv(known * root, rtol=1e-8) @ (points * root))


def beyond_frontier(points: Tensor, deficits: Tensor, count: int) -> Tensor:
    """`count` points, each on the trend of the `points` `[N, D]` at one end of one coordinate.

    An end is chosen by how high it still is, so tails that are known get few.

    Args:
        deficits: `[N]`, the nats by which each lies below the typical level.
    """
    fronts = torch.cat([points.topk(_IN_FRONT, 0, side).indices for side in (True, False)], 1)
    chances = (-deficits[fronts]).amax(0).softmax(0)
    ends, dim = torch.multinomial(chances, count, replacement=True), points.shape[1]
    sides = points.T[ends % dim] * (1 - 2 * (ends >= dim))[:, None]
    places, ranks = sides.topk(max(_BEHIND, int(_BEHIND_SHARE * len(points))))
    places = (places - places[:, :1]) / sides.std(1, keepdim=True).clamp(min=1e-300)
    # High points lie on the ridge, and the others to one side of it.
    stride, reach = torch.rand_like(places[:, :2]).chunk(2, 1)
    reach = _REACHES[0] + reach * (_REACHES[1] - _REACHES[0])
    weights = (places / reach - deficits[ranks].relu()).softmax(1)
    pick = torch.multinomial(weights, 1)
    wanted = torch.cat([_STRIDE * stride, places.gather(1, pick)], 1)
    ahead, beside = trend(places, points[ranks], weights, wanted, 1).unbind(1)
    return ahead + _SCATTER * (points[ranks.gather(1, pick)[:, 0]] - beside)


def has_open_end(points: Tensor, deficits: Tensor, void: Tensor) -> bool:
    """Whether the density has hardly fallen at the outermost `points` `[N, D]` on some side.

    Args:
        deficits: `[N]`, the nats by which each lies below the typical level.
        void: `[M, D]`, points of no density. One beyond an end is taken for a wall there.
    """
    sides = torch.cat([points, -points], 1)
    reaches, ranks = sides.topk(_IN_FRONT, dim=0)
    near = reaches[0] < sides.mean(0) + _FAR * sides.std(0)
    walled = (torch.cat([void, -void], 1) > reaches[0]).any(0)
    return bool(((deficits[ranks].mean(0) < _LEAST_FALL) & near & ~walled).any())
