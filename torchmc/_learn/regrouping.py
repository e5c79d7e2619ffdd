"""Dividing, merging and dropping regions."""

from dataclasses import replace

import torch

from torchmc._learn.atlas import AGREEMENT, NEGLIGIBLE, Atlas
from torchmc._learn.evaluated import Evaluated
from torchmc._learn.gaps import widest_gap
from torchmc._learn.mixture import Mixture
from torchmc._learn.moving import moved
from torchmc._learn.patch import Patch
from torchmc._learn.pool import Pool, capped
from torchmc._weights import systematic

# The largest few of the negligible regions have some rounds in which to grow.
_GRACE, _MOST_SPARED = 3, 4
# Two regions are one if the smaller has this share of its mass where the larger could have drawn
# it, and their surrogates agree at so many points there. Otherwise each is easier to learn alone.
_OVERLAP, _COMPARED = 0.25, 100
# A region is divided at a gap if it has this share of the mass, and its surrogate this distance.
_WORTH_DIVIDING, _HARD = 0.03, 0.25


def regrouped(atlas: Atlas, drawn_from: Atlas, pool: Pool, table: Evaluated) -> Atlas:
    """`atlas`, whose regions have just been moved by a `pool` of the atlas `drawn_from`."""
    pairs = _overlaps(drawn_from, pool)
    atlas = _divided(atlas, pool, table, {index for pair in pairs for index in pair})
    return _pruned(_merged(atlas, pairs, table))


def _divided(atlas: Atlas, pool: Pool, table: Evaluated, spared: set[int]) -> Atlas:
    """Make two of each hard region that has spread over separate places. New ones come last."""
    patches, changed = list(atlas.patches), []
    for index, share in enumerate(atlas.log_masses.softmax(0).tolist()):
        patch = patches[index]
        hard = patch.age > 1 and patch.distance > _HARD and share > _WORTH_DIVIDING
        if hard and index not in spared and (halves := _halves(atlas, index, pool)):
            changed += [index, len(patches)]
            patches[index] = halves[0]
            patches.append(halves[1])
    if changed:
        claims = Atlas(atlas.model, patches).log_joint(table.points)
        for index in changed:
            foreign = claims.amax(0) - claims[index]
            patches[index] = patches[index].refitted(atlas.model, table, foreign)
    return Atlas(atlas.model, patches)


def _halves(atlas: Atlas, index: int, pool: Pool) -> list[Patch]:
    patch, slow, pool = atlas.patches[index], atlas.model.slow, pool.take(pool.owner == index)
    columns = slow[~atlas.model.coordinates.periodic[slow]]
    weights = capped(pool.log_density - pool.log_proposal).softmax(0)
    if not len(weights) or (gap := widest_gap(pool.points[:, columns], weights)) is None:
        return []
    column, halves = columns[gap[0]], []
    for side in torch.lt, torch.ge:
        part = pool.take(side(pool.points[:, column], gap[1]))
        kept = side(patch.mixture.centres[:, column], gap[1])
        if not kept.any():
            return []
        shares, centres, factors = (whole[kept] for whole in patch.mixture)
        mixture = Mixture(shares / shares.sum(), centres, factors)
        half = replace(patch, mixture=mixture, local=None, age=1)
        halves.append(moved(atlas, half, part, torch.zeros_like(part.log_density), True))
    return halves


def _overlaps(atlas: Atlas, pool: Pool) -> list[tuple[int, int]]:
    if len(atlas.patches) == 1:
        return []
    claims, pairs = atlas.log_joint(pool.points).softmax(0), []
    for index in range(len(atlas.patches)):
        if (rows := pool.owner == index).any():
            weights = capped((pool.log_density - pool.log_proposal)[rows]).softmax(0)
            others = (claims[:, rows] @ weights > _OVERLAP).nonzero()[:, 0].tolist()
            typical = pool.take(rows).take(systematic(weights, _COMPARED))
            pairs += [(index, other) for other in others if _knows(atlas, other, index, typical)]
    return pairs


def _knows(atlas: Atlas, other: int, index: int, typical: Pool) -> bool:
    """Whether a larger region's surrogate agrees with this one's at its `typical` points."""
    patch = atlas.patches[other]
    if other == index or patch.log_mass < atlas.patches[index].log_mass:
        return False
    gaps = patch.log_density(atlas.model, typical.points) - typical.log_density
    return bool(gaps.abs().median() < AGREEMENT)


def _merged(atlas: Atlas, pairs: list[tuple[int, int]], table: Evaluated) -> Atlas:
    groups = [{index} for index in range(len(atlas.patches))]
    for first, second in pairs:
        union = groups[first] | groups[second]
        for index in union:
            groups[index] = union
    patches = []
    for group in (sorted(g) for i, g in enumerate(groups) if i == min(g)):
        if len(group) == 1:
            patches.append(atlas.patches[group[0]])
            continue
        members = [atlas.patches[index] for index in group]
        leader = max(members, key=lambda patch: patch.log_mass)
        parts = zip(atlas.efforts[group] / atlas.efforts[group].sum(), members, strict=True)
        centres = torch.cat([patch.mixture.centres for patch in members])
        mixture = Mixture(
            torch.cat([share * patch.mixture.shares for share, patch in parts]),
            atlas.model.coordinates.near(centres, leader.origin),
            torch.cat([patch.mixture.factors for patch in members]),
        )
        log_mass = atlas.log_masses[group].logsumexp(0).item()
        peaks = [number for patch in members for number in patch.peaks]
        union_patch = replace(leader, mixture=mixture, log_mass=log_mass, peaks=peaks)
        patches.append(union_patch.refitted(atlas.model, table))
    return Atlas(atlas.model, patches)


def _pruned(atlas: Atlas) -> Atlas:
    least = atlas.log_masses.logsumexp(0).item() - NEGLIGIBLE
    young = [
        patch.log_mass
        for patch in atlas.patches
        if 0 < least - patch.log_mass <= NEGLIGIBLE * (_GRACE - patch.age) / 2
    ]
    spared = sorted(young)[-_MOST_SPARED:]
    kept = [p for p in atlas.patches if p.log_mass >= least or p.log_mass in spared]
    return Atlas(atlas.model, kept)
