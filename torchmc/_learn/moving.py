"""Moving one region to where its surrogate has mass."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchmc._learn.atlas import NEGLIGIBLE, NEW_GROUND, Atlas
from torchmc._learn.coordinates import TURN
from torchmc._learn.cover import fit_cover, remoteness
from torchmc._learn.mixture import make_cloud
from torchmc._learn.patch import Patch
from torchmc._learn.pool import CAP, Pool, capped, widening

# Components of a region with all the mass, and with next to none.
_MAX_COMPONENTS, _FEWEST_COMPONENTS = 40, 4


def moved(atlas: Atlas, patch: Patch, pool: Pool, novelty: Tensor, afresh: bool) -> Patch:
    """With a mixture that covers the region's own draws `pool`.

    Args:
        novelty: `[N]`, by how many nats the proposal has just risen at each.
        afresh: Whether to try a mixture from nothing, too.
    """
    dim, finite = len(patch.origin), int(pool.log_density.isfinite().sum())
    if finite < 4 * dim + 8:  # others have taken its ground
        return replace(patch, log_mass=atlas.log_masses.max().item() - 2 * NEGLIGIBLE)
    log_weights = pool.log_density - pool.log_proposal
    log_mass = capped(log_weights).logsumexp(0).item() - math.log(pool.size)
    ratio = min(CAP, max(2.0, len(log_weights) / (40 * dim)))
    wide = capped(widening(pool) * pool.log_density - pool.log_proposal, ratio).log_softmax(0)
    # The third part is the frontier: mass that the proposal lacks now, or lacked before.
    plain = capped(log_weights, ratio).log_softmax(0)
    lack = (plain + math.log(len(plain)) + novelty).clamp(0, 2 * NEW_GROUND)
    frontier = capped(plain + lack, 2 * ratio).log_softmax(0)
    angles = pool.points * (2 * math.pi / TURN)
    mean = plain.exp().to(torch.complex128) @ torch.polar(torch.ones_like(angles), angles)
    origin = torch.where(mean.abs() > 0.2, mean.angle() * (TURN / (2 * math.pi)), patch.origin)
    points = atlas.model.coordinates.near(pool.points, origin)
    ends = capped(plain + remoteness(points, plain.exp()), 2 * ratio).log_softmax(0)
    target = torch.stack([plain, wide + 0.5, frontier, ends]).logsumexp(0)
    ordered, order = pool.log_density.sort()
    floor = ordered[(wide[order].exp().cumsum(0) > 0.03).byte().argmax()].item()
    levels, cut = target + pool.log_proposal, 2 * len(points) // 3
    clouds = [
        make_cloud(points[rows], target[rows], levels[rows])
        for rows in (slice(cut), slice(cut, None))
    ]
    share = math.exp(min(log_mass - atlas.log_masses.logsumexp(0).item(), 0.0))
    limit = max(_FEWEST_COMPONENTS, int(_MAX_COMPONENTS * math.sqrt(share)))
    last = patch.mixture._replace(
        centres=atlas.model.coordinates.near(patch.mixture.centres, origin)
    )
    afresh &= limit > _FEWEST_COMPONENTS
    mixture = fit_cover(last, clouds[0], clouds[1], limit, afresh=afresh)
    return replace(patch, mixture=mixture, origin=origin, log_mass=log_mass, floor=floor)
