"""What a check says: the evidence, and how far probabilities may be off."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._infer.check import Check, Sample
from torchmc._infer.events import Tally

# Beyond this total variation, the surrogate's draws may mislead in ways that no bin shows.
_MAX_DISTANCE = 0.22
_SETTLED = 0.01
_SURPRISE = 2.5
# In mean weights, the size of a residual that a check may have failed to meet.
_UNMET, _UNMET_AT_WALL = 0.5, 3.5


class Estimate(NamedTuple):
    """One route's verdict.

    Attributes:
        exact: Whether it rests on weighted real evaluations alone.
        noise: The part of the error that more evaluations would shrink.
        blur: The part that more candidates would.
        bias: The part that neither would: mass on lost calls, and a surrogate too far off.
        masses: `[columns, NUM_BINS]`, the probability of each bin.
        spread: Of the same shape, the standard error of the probability up to each bin.
    """

    exact: bool
    noise: float
    blur: float
    bias: float
    log_evidence: float
    log_evidence_error: float
    masses: Tensor
    spread: Tensor

    @property
    def error(self) -> float:
        return min(1.0, math.hypot(self.noise, self.blur) + self.bias)


class Verdict(NamedTuple):
    """Both routes, and the share of the mass that lay on calls that never came back."""

    sample: Sample
    weights: Tensor
    real: Estimate
    corrected: Estimate
    distance: float
    lost: float
    surprises: Tensor
    unseen: float
    growth: float

    def shares(self, num_regions: int) -> Tensor:
        """`[G]`, of the mass in each region, by the evaluations alone."""
        return self.weights.new_zeros(num_regions).index_add_(0, self.sample.owner, self.weights)


def judge(check: Check) -> Verdict | None:
    """None if no evaluation so far has any density."""
    sample, events = check.sample(), check.events
    lost, count = sample.real.isnan(), len(sample.real)
    log_total = sample.real[~lost].logsumexp(0).item()
    if not log_total > -math.inf:
        return None
    # Where no answer came, the surrogate's is the best there is.
    log_ratio = log_total - sample.guessed[~lost].logsumexp(0).clamp(min=-1e300).item()
    logs = torch.where(lost, sample.guessed + log_ratio, sample.real)
    real, guessed = logs.softmax(0), sample.guessed.clamp(min=-1e300).softmax(0)
    lost_mass, residuals = real[lost].sum().item(), real - guessed
    distance = residuals.abs().sum().item() / 2
    bins, empty = events.bins(sample.rows.points, sample.owner), Tally.empty(events)

    # No draw can show mass that lies beyond them all. But there is likely to be some if a region
    # has just grown, or if the outermost bins hold more than the surrogate gave them.
    tail = empty.plus(bins, residuals).sums[: events.dim, [0, -1]].max().item()
    growth = check.atlas.growth
    if growth and check.before is not None:  # it counts as far as the evaluations bear it out
        new = check.atlas.new_ground(check.before, sample.rows.points)
        found, claimed = (weights[new].sum().item() + 1 / count for weights in (real, guessed))
        growth *= min(found / claimed, 1.0)
    unseen = max(2 * growth - _SETTLED, 2 * (tail - _SETTLED), 0.0)
    surprising = (real > _SURPRISE * guessed) & (real * count > 2)
    surprises = sample.rows.points[surprising][real[surprising].argsort(descending=True)]

    # Beside a wall an error is all or nothing, so the next draw may be wholly wrong.
    unmet = _UNMET_AT_WALL if (sample.real == -math.inf).any() else _UNMET
    # A mixture that stands in for a surrogate has tails that are no posterior's.
    unlearned = [patch.local is None for patch in check.atlas.patches]
    stand_in = (check.atlas.log_masses.softmax(0) @ real.new_tensor(unlearned)).item()

    def worst(variances: Tensor) -> float:
        return events.multiplier * variances[: events.num_direct].max().sqrt().item()

    def measured(weights: Tensor, masses: Tensor) -> tuple[Tensor, float]:
        """Variances, with the largest weight counted twice: the next may well be as large."""
        extra = weights.square().max().item() + (unmet / count) ** 2
        variances = empty.plus(bins, weights).variances(masses.cumsum(1).clamp(0, 1))
        return variances + extra / 4, weights.square().sum().item() + extra

    masses = empty.plus(bins, real).sums
    variances, total = measured(real, masses)
    own = check.tally.sums[0].sum()
    candidates = check.tally.squares[0].sum().item() / own.item() ** 2 - 1 / check.size
    evidence_error = math.sqrt(max(total - 1 / count, 0.0) + max(candidates, 0.0))
    log_evidence = logs.logsumexp(0).item()
    by_real = Estimate(
        True,
        worst(variances),
        0.0,
        lost_mass + unseen,
        log_evidence,
        evidence_error,
        masses,
        variances.sqrt(),
    )

    masses = check.tally.sums / own + empty.plus(bins, residuals).sums
    variances, total = measured(residuals, masses)
    blur = check.tally.variances(masses.cumsum(1).clamp(0, 1)) / own**2
    corrected = Estimate(
        False,
        worst(variances),
        worst(blur),
        lost_mass + unseen + stand_in + (distance if distance > _MAX_DISTANCE else 0.0),
        check.design.log_scale + math.log(own.item() / check.size) + log_ratio,
        math.sqrt(total + max(candidates, 0.0)),
        masses,
        (variances + blur).sqrt(),
    )
    if corrected.log_evidence_error < evidence_error and distance <= _MAX_DISTANCE:
        by_real = by_real._replace(
            log_evidence=corrected.log_evidence, log_evidence_error=corrected.log_evidence_error
        )
    return Verdict(sample, real, by_real, corrected, distance, lost_mass, surprises, unseen, growth)
