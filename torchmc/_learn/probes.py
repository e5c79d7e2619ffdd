"""Design points beyond the outermost typical ones, placed without asking the fit's density.

A fit falls off where its points end, and its draws turn back there even if a ridge goes on.
"""

import torch
from torch import Tensor

from torchmc.surrogates._component import Component

# An end is judged by its outermost few points, and its trend by so many, or by this share.
_IN_FRONT, _BEHIND, _BEHIND_SHARE = 5, 60, 0.3
# A probe is at most this many sds past an end, and keeps this much of one point's own offset.
_STRIDE, _SCATTER = 0.6, 0.6
# Points count less with their distance from the end, over a length that is drawn from this range
# of sds. A short one follows a bend, and a long one is not misled by where a fit cut the ridge off.
_REACHES = 0.05, 1.0


def probes(part: Component, points: Tensor, values: Tensor, count: int) -> Tensor | None:
    """`count` points, each on the trend of the `points` `[N, D]` at one end of one coordinate.

    An end is chosen by how high it still is, so tails that are known get few. Half of the trends
    are straight in the latents of `part`, and half in the points: the map may be what is wrong.

    Args:
        values: `[N]`, the log densities of the points, which are typical ones.

    Returns:
        None if the points are too few to tell.
    """
    if len(points) < 2 * _BEHIND:
        return None
    latents, log_volume = part.latent(points)
    heights, dim = (values - log_volume).nan_to_num(-1e9, -1e9, -1e9), points.shape[1]
    fronts = torch.cat([points.topk(_IN_FRONT, 0, side).indices for side in (True, False)], 1)
    ends = torch.multinomial((heights[fronts].amax(0) / 2).softmax(0), count, replacement=True)
    sides = points.T[ends % dim] * (1 - 2 * (ends >= dim))[:, None]
    places, rows = sides.topk(max(_BEHIND, int(_BEHIND_SHARE * len(points))))
    places = (places - places[:, :1]) / sides.std(1, keepdim=True).clamp(min=1e-300)
    stride, reach, luck = torch.rand_like(places[:, :3]).chunk(3, 1)
    reach = _REACHES[0] * (_REACHES[1] / _REACHES[0]) ** reach
    # High points lie on the ridge, and the others to one side of it.
    weights = (places / reach + heights[rows].clamp(max=heights.median())).softmax(1)
    pick, mapped = torch.multinomial(weights, 1), luck < 0.5
    known = torch.where(mapped[..., None], latents[rows], points[rows])
    offsets = places - (weights * places).sum(1, keepdim=True)
    slopes = (weights * offsets)[:, None] @ known
    slopes = slopes[:, 0] / (weights * offsets.square()).sum(1, keepdim=True)
    middle = (weights[:, None] @ known)[:, 0]
    own = known.take_along_dim(pick[..., None], 1)[:, 0] - middle - slopes * offsets.gather(1, pick)
    found = middle + slopes * (offsets[:, :1] + _STRIDE * stride.square()) + _SCATTER * own
    found, (low, high) = torch.where(mapped, part.real(found), found), points.aminmax(dim=0)
    return found.clamp(2 * low - high, 2 * high - low)
