"""One round of learning: new surrogates, and regions that follow them."""

from dataclasses import replace

import torch
from torch import Tensor

from torchmc._learn.atlas import AGREEMENT, NEW_GROUND, PAST_THE_EDGE, Atlas
from torchmc._learn.evaluated import Evaluated
from torchmc._learn.moving import moved
from torchmc._learn.pool import CAP, Pool, capped, log_cap
from torchmc._learn.regrouping import regrouped

# Mass on new ground counts for this much less if the last surrogate knew of it.
_KNOWN = 0.75
# Regions move up to so many times a fit, while this share of the mass lies beyond their proposal.
_MAX_MOVES, _UNCOVERED = 4, 0.005
# A wide region is hard to learn, and its surrogate invents mass. So it may claim this many times
# what was measured, plus this share of the largest region's.
_CREDIT, _BENEFIT = 3.0, 0.015
# A region with under this share of the mass gets few new rows, and is fitted once in some rounds.
_MINOR, _MINOR_ROUNDS = 0.01, 3
# With more regions than this, high points that none reaches are the peaks of dropped ones.
_FEW_REGIONS = 2


def refitted(last: Atlas, table: Evaluated, surprises: Tensor, measured: Tensor | None) -> Atlas:
    """Learn from `table`, and move the regions to where the new surrogates have their mass.

    Args:
        surprises: `[N, D]`, points that had far more mass than was thought, the worst first.
        measured: `[G]`, the share of the mass that evaluations have found in each region.
    """
    scouted = _scouting(_scouting(last, surprises), _forgotten(last, table)).patches
    claims = last.log_joint(table.points)
    shares = last.log_masses.softmax(0)
    shares = shares if measured is None else shares.maximum(measured)
    due = [
        share >= _MINOR or patch.age % _MINOR_ROUNDS == 0 or patch.age == 1
        for patch, share in zip(scouted, shares.tolist(), strict=True)
    ]
    patches = [
        patch.refitted(last.model, table, foreign) if is_due else patch.rested()
        for patch, foreign, is_due in zip(scouted, claims.amax(0) - claims, due, strict=True)
    ]
    atlas = Atlas(last.model, patches)
    for move in range(_MAX_MOVES):
        atlas, pool = _curbed(atlas, atlas.draw(atlas.pilot_size), measured)
        novelty = pool.log_proposal - last.log_joint(pool.points).logsumexp(0)
        log_weights = pool.log_density - pool.log_proposal
        weights = capped(log_weights).softmax(0)
        uncovered = weights * (log_weights >= log_cap(log_weights, CAP / 4))
        new = novelty > NEW_GROUND
        growth = _news(last, pool.take(new), weights[new])
        patches = list(atlas.patches)
        for index, (old, patch) in enumerate(zip(scouted, atlas.patches, strict=True)):
            rows = (pool.owner == index).nonzero()[:, 0]
            if due[index] if move == 0 else uncovered[rows].sum() > _UNCOVERED / 5:
                rows = rows[old.is_within_reach(last.model, pool.points[rows])]
                patches[index] = moved(atlas, patch, pool.take(rows), novelty[rows], move == 0)
        drawn_from, atlas = atlas, Atlas(last.model, patches)
        if not (uncovered.sum() > _UNCOVERED and (move == 0 or weights[new].sum() > 0.002)):
            break
    return replace(_scouting(regrouped(atlas, drawn_from, pool, table), surprises), growth=growth)


def _curbed(atlas: Atlas, pool: Pool, measured: Tensor | None) -> tuple[Atlas, Pool]:
    """With no region claiming far more mass, beside the largest, than was `measured` there."""
    if measured is None or len(measured) == 1:
        return atlas, pool
    log_weights, leader = pool.log_density - pool.log_proposal, measured.argmax()
    parts = [capped(log_weights[pool.owner == index]) for index in range(len(measured))]
    claimed = torch.stack([part.logsumexp(0) for part in parts])
    allowed = (_CREDIT * measured / measured[leader] + _BENEFIT).log() + claimed[leader]
    cuts = (allowed - claimed).clamp(max=0).nan_to_num(0.0, 0.0, 0.0)
    # The first check of a region is of a Gaussian, which may have missed most of it.
    cuts *= cuts.new_tensor([p.age > 1 and p.local is not None for p in atlas.patches])
    pairs = zip(atlas.patches, cuts.tolist(), strict=True)
    curbed = Atlas(atlas.model, [replace(p, offset=p.offset + cut) for p, cut in pairs])
    return curbed, pool._replace(log_density=pool.log_density + cuts[pool.owner])


def _news(atlas: Atlas, pool: Pool, weights: Tensor) -> float:
    """The mass on new ground, less most of what was known to be there but not covered."""
    if not len(weights):
        return 0.0
    before = atlas.log_density(pool.points, atlas.log_joint(pool.points).argmax(0))
    known = (pool.log_density - before).abs() < AGREEMENT
    return (weights.sum() - _KNOWN * weights[known].sum()).item()


def _forgotten(atlas: Atlas, table: Evaluated) -> Tensor:
    """In random order, the points with a high density that the proposal does not reach."""
    if len(atlas.patches) > _FEW_REGIONS:
        return table.points[:0]
    log_joint = atlas.log_joint(table.points)
    floors = table.points.new_tensor([patch.floor for patch in atlas.patches])
    excess = table.log_density - log_joint.logsumexp(0) - atlas.log_masses.logsumexp(0)
    high = table.log_density > floors[log_joint.argmax(0)]
    points = table.points[high & (excess > PAST_THE_EDGE[0]) & (excess < PAST_THE_EDGE[1])]
    return points[torch.randperm(len(points), device=points.device)]


def _scouting(atlas: Atlas, points: Tensor) -> Atlas:
    owner, model = atlas.log_joint(points).argmax(0), atlas.model
    return Atlas(
        model, [p.scouting(model, points[owner == i]) for i, p in enumerate(atlas.patches)]
    )
