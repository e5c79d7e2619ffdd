"""Stepping out of the crowd of evaluated points, where the density is high and they are few.

It finds an arm that sticks out at the end of no coordinate, or that the points' trend misses.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchmc._learn.covariance import whitened

# Crowding shows only in few dimensions, so it is judged in those that are least Gaussian,
_RANK, _NUM_SLOPES = 2, 300
# over this many sds, and at so many of the points that a Gaussian would explain worst.
_BANDWIDTH, _NUM_PARENTS = 0.4, 250
# Only this share of a Gaussian's fall in the other directions is excused, to favour the crest.
_EXCUSED = 0.8
# The power of the importance weight by which parents are drawn. Above 1, the bulk gets few.
_GREED = 1.5
# A parent's neighbours lie within a number of sds that is drawn from this range.
_REACHES = 0.3, 0.9
# A child goes at most this many times as far from its parent as that lies from its neighbours.
_STRIDE = 2.5
# It keeps this much of its parent's offset in the other directions, and of the neighbours' scatter.
_SCATTER = 0.5


def beyond_crowd(
    points: Tensor, deficits: Tensor, gradient: Callable[[Tensor], Tensor], count: int
) -> Tensor:
    """`count` points, each a step away from the neighbours of a lonely one of `points` `[N, D]`.

    Args:
        deficits: `[N]`, the nats by which each lies below the typical level.
        gradient: That of a fit, which is asked only in which directions it is steep.
    """
    white, root = whitened(points)
    axes = _steepest(gradient(points[-_NUM_SLOPES:]) @ root.T)
    few = white @ axes
    own, whole = few.square().sum(1) / 2, white.square().sum(1) / 2
    heights = _EXCUSED * (whole - own) - deficits
    rows = (heights + own).topk(min(_NUM_PARENTS, len(points))).indices
    nearness = torch.cdist(few[rows].float(), few.float()).square_().mul_(-0.5)
    crowding = (nearness / _BANDWIDTH**2).clamp_(min=-30).exp_().sum(1).log()
    chances = (_GREED * (heights[rows] - crowding)).softmax(0)
    pick = torch.multinomial(chances, count, replacement=True)

    reach, stride = points.new_empty(2, count, 1).uniform_()
    reach = _REACHES[0] + reach * (_REACHES[1] - _REACHES[0])
    weights = nearness[pick] / reach.float() ** 2 - deficits.relu().float()
    weights = weights.scatter(1, rows[pick, None], -torch.inf).softmax(1)
    # In single precision, normal numbers take a fifth of the time.
    mean, luck = weights.to(white) @ white, (weights.sqrt() * torch.randn_like(weights)).to(white)
    scatter = luck @ white - luck.sum(1, keepdim=True) * mean
    offset = white[rows[pick]] - mean
    outward = offset @ axes @ axes.T
    children = mean + (1 + _STRIDE * stride) * outward + _SCATTER * (offset - outward + scatter)
    return points.mean(0) + children @ root


def _steepest(slopes: Tensor) -> Tensor:
    """`[D, rank]`. At whitened points, only a Gaussian's slopes have as little variance as 1."""
    slopes = slopes.nan_to_num(0.0, 0.0, 0.0)
    sizes = slopes.norm(dim=1, keepdim=True)
    slopes = slopes / sizes.maximum(sizes.median()).clamp(min=1e-300)
    return torch.linalg.eigh(slopes.T @ slopes).eigenvectors[:, -_RANK:]
