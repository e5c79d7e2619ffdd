"""Draws of a proposal with a surrogate's density at each, and their tamed weights."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# No weight counts for more than this many times the mean. That limits how far a region moves at
# once, and what a peak that the surrogate has invented can do.
CAP = 40.0
# The widened density keeps this share of its draws' worth for the posterior itself.
_WIDENING = 0.45


class Pool(NamedTuple):
    """Draws of the proposal, of which some may have been dropped as having no density.

    Attributes:
        points: `[N, D]`.
        owner: `[N]`, the region whose surrogate speaks for each.
        log_proposal: `[N]`.
        log_density: `[N]`, by the surrogate.
        size: How many were drawn.
    """

    points: Tensor
    owner: Tensor
    log_proposal: Tensor
    log_density: Tensor
    size: int

    def take(self, rows: Tensor | slice) -> "Pool":
        points, owner, log_proposal, log_density = (part[rows] for part in self[:4])
        return Pool(points, owner, log_proposal, log_density, self.size)


def log_cap(log_weights: Tensor, ratio: float = CAP) -> Tensor:
    """The highest level that is at most `ratio` times the mean of the weights cut off at it."""
    ordered = log_weights[log_weights > -math.inf].sort().values
    if not len(ordered):
        return log_weights.new_tensor(-1e300)
    above = torch.arange(len(ordered) - 1, -1, -1, device=ordered.device).to(ordered)
    sums = torch.logaddexp(ordered.logcumsumexp(0), ordered + above.log())
    allowed = sums + math.log(ratio / len(log_weights))
    fits = (ordered <= allowed).nonzero()[:, 0]
    return allowed[fits[-1]] if len(fits) else ordered[0]


def capped(log_weights: Tensor, ratio: float = CAP) -> Tensor:
    return log_weights.clamp(max=log_cap(log_weights, ratio))


def widening(pool: Pool) -> float:
    """The lowest power of the density whose draws are still of use for the density itself."""
    weights = capped(pool.log_density - pool.log_proposal).softmax(0)
    power = 1.0
    for trial in 0.95, 0.9, 0.83, 0.75, 0.65, 0.55, 0.45, 0.35:
        wide = capped(trial * pool.log_density - pool.log_proposal).softmax(0)
        if not (weights.square() / (wide + 1e-300)).sum() < 1 / _WIDENING:
            break
        power = trial
    return power
