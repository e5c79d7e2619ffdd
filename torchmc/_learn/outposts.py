"""Points that may well have mass, and that lie far from every evaluation that had."""

import math

import torch
from torch import Tensor

from torchmc._learn.atlas import Atlas
from torchmc._learn.evaluated import Evaluated

# A surrogate falls too fast beyond its rows, so it may put a point this many nats below the floor.
_BENEFIT = 8.0
_POOLS, _MAX_KNOWN, _SHORTLIST = 2, 2000, 8


def outposts(atlas: Atlas, table: Evaluated, count: int) -> Tensor:
    """At most `count` points, spread over the ground where the surrogates know least.

    A check draws in proportion to mass, and so seldom tries the end of a long valley.
    """
    model, pool = atlas.model, atlas.draw(_POOLS * atlas.pilot_size)
    owner, chosen = atlas.log_joint(table.points).argmax(0), [table.points[:0]]
    for index, (patch, effort) in enumerate(zip(atlas.patches, atlas.efforts, strict=True)):
        points = pool.points[(pool.owner == index) & (pool.log_density > patch.floor - _BENEFIT)]
        known = table.points[(owner == index) & (table.log_density > patch.floor - _BENEFIT)]
        wanted = min(int(count * effort), len(points))
        if patch.local is None or not wanted or not len(known):
            continue
        free, taken = (
            model.coordinates.features(part, model.slow) @ patch.local.whitening
            for part in (points, known[-_MAX_KNOWN:])
        )
        gaps = torch.cat([torch.cdist(part, taken).amin(1) for part in free.split(512)])
        gaps, rows = gaps.topk(min(_SHORTLIST * wanted, len(gaps)))
        between = torch.cdist(free[rows], free[rows]).fill_diagonal_(-math.inf)
        for _ in range(wanted):
            best = gaps.argmax()
            chosen.append(points[rows[best]][None])
            gaps = gaps.minimum(between[best])
    return torch.cat(chosen)
