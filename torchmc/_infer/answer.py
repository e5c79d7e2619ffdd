"""The draws that a check gives, by either route."""

from typing import NamedTuple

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
    """Draws and their error. Those of the exact route are the rows of the verdict's sample."""

    check: Check
    verdict: Verdict
    estimate: Estimate
    draws: Draws
    error: float


def real_answer(check: Check) -> Answer | None:
    """The evaluations themselves, weighted; None if none has any density."""
    verdict = judge(check) if check.num_answered else None
    if verdict is None:
        return None
    rows = verdict.sample.rows
    weights = verdict.weights.where(rows.log_density.isfinite(), 0.0)
    draws = Draws(rows.points, verdict.sample.owner, rows.log_density, weights / weights.sum())
    return Answer(check, verdict, verdict.real, draws, verdict.real.error)


def corrected_answer(check: Check, num_candidates: float, num_draws: int) -> Answer:
    """The surrogate's draws, corrected by the evaluations, of which one must have density."""
    while check.size < num_candidates and not check.is_full:
        check.extend()
    verdict = judge(check)
    assert verdict is not None
    draws, excess = _raked(check, verdict.corrected, num_draws)
    return Answer(
        check, verdict, verdict.corrected, draws, min(1.0, verdict.corrected.error + excess)
    )


def _raked(check: Check, estimate: Estimate, count: int) -> tuple[Draws, float]:
    """Draws of the surrogate, raked until their marginals are the corrected ones.

    Returns:
        The draws, and by how much their probabilities still miss the estimates.
    """
    pool, log_weights = check.candidates()
    rows, copies = systematic(log_weights.softmax(0), count).unique(return_counts=True)
    pool, weights = pool.take(rows), copies.to(log_weights) / count
    bins, direct = check.events.bins(pool.points, pool.owner), check.events.num_direct
    empty = Tally.empty(check.events)
    # A bin's estimate may be negative, by chance.
    wanted = estimate.masses.maximum(empty.plus(bins, weights).sums / 4)
    for _ in range(_RAKING_SWEEPS):
        for column, goal in zip(bins[:direct], wanted, strict=False):
            present = weights.new_zeros(NUM_BINS).index_add_(0, column, weights)
            weights = weights * (goal / present).clamp(0.5, 2.0)[column]
            weights /= weights.sum()
    misses = (empty.plus(bins, weights).sums - estimate.masses).cumsum(1).abs()
    # A miss within the noise may as well be the estimate's.
    allowed = estimate.spread * 2.5
    allowed[:direct] = estimate.spread[:direct]
    excess = (misses - allowed).max().clamp(min=0).item()
    return Draws(pool.points, pool.owner, pool.log_density, weights), excess
