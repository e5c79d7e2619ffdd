"""The draws that a check gives, by either route."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._infer.check import Check
from torchmc._infer.estimate import Estimate, Verdict, judge
from torchmc._infer.events import NUM_BINS, Tally
from torchmc._weights import systematic

_RAKING_SWEEPS = 8


class Draws(NamedTuple):
    """Weighted points `[N, D]`, with the region and the log density of each."""

    points: Tensor
    owner: Tensor
    log_density: Tensor
    weights: Tensor


class Answer(NamedTuple):
    """Draws and their error.

    Attributes:
        sources: `[N]`, the row of the verdict's sample that each draw is; -1 for a surrogate's.
    """

    check: Check
    verdict: Verdict
    estimate: Estimate
    draws: Draws
    error: float
    sources: Tensor


def real_answer(check: Check) -> Answer | None:
    """The evaluations themselves, weighted; None if none has any density."""
    verdict = judge(check) if check.num_answered else None
    if verdict is None:
        return None
    draws = _evaluated(verdict)
    sources = torch.arange(len(draws.owner), device=draws.owner.device)
    return Answer(check, verdict, verdict.real, draws, verdict.real.error, sources)


def corrected_answer(check: Check, num_candidates: float, num_draws: int) -> Answer:
    """The surrogate's draws, corrected by the evaluations, of which one must have density."""
    while check.size < num_candidates and not check.is_full:
        check.extend()
    verdict = judge(check)
    assert verdict is not None
    estimate, real = verdict.corrected, _evaluated(verdict)
    pool, log_weights = check.candidates()
    weights = log_weights.where(estimate.emulated[pool.owner], -math.inf).softmax(0)
    rows, copies = systematic(weights, num_draws).unique(return_counts=True)
    pool, kept = pool.take(rows), (~estimate.emulated[real.owner]).nonzero()[:, 0]
    weights = copies.to(weights) * (verdict.shares[estimate.emulated].sum() / num_draws)
    own = Draws(pool.points, pool.owner, pool.log_density, weights)
    draws = Draws(
        *(torch.cat([first, second[kept]]) for first, second in zip(own, real, strict=True))
    )
    draws, excess = _raked(check, estimate, draws)
    sources = torch.cat([torch.full_like(rows, -1), kept])
    return Answer(check, verdict, estimate, draws, min(1.0, estimate.error + excess), sources)


def _evaluated(verdict: Verdict) -> Draws:
    rows = verdict.sample.rows
    weights = verdict.weights.where(rows.log_density.isfinite(), 0.0)
    return Draws(rows.points, verdict.sample.owner, rows.log_density, weights / weights.sum())


def _raked(check: Check, estimate: Estimate, draws: Draws) -> tuple[Draws, float]:
    """`draws`, raked until their marginals are the corrected ones.

    Returns:
        The draws, and by how much their probabilities still miss the estimates.
    """
    weights = draws.weights / draws.weights.sum()
    bins, direct = check.events.bins(draws.points, draws.owner), check.events.num_direct
    empty = Tally.empty(check.events)
    # A bin's estimate may be negative, by chance.
    wanted = estimate.masses.maximum(empty.plus(bins, weights).sums / 4)
    for _ in range(_RAKING_SWEEPS):
        for column, goal in zip(bins[:direct], wanted, strict=False):
            present = weights.new_zeros(NUM_BINS).index_add_(0, column, weights)
            weights = weights * (goal / present).nan_to_num(1.0).clamp(0.5, 2.0)[column]
            weights /= weights.sum()
    misses = (empty.plus(bins, weights).sums - estimate.masses).cumsum(1).abs()
    # A miss within the noise may as well be the estimate's.
    allowed = estimate.spread * 2.5
    allowed[:direct] = estimate.spread[:direct]
    excess = (misses - allowed).max().clamp(min=0).item()
    return draws._replace(weights=weights), excess
