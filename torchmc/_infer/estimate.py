"""What a check says: the evidence, and how far probabilities may be off."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._infer.check import Check, Sample
from torchmc._infer.events import Tally

# Beyond this total variation, the surrogate's draws may mislead in ways that no bin shows.
_MAX_DISTANCE = 0.22
# Beyond this one in a region of its own, evaluations may take the place of the surrogate there.
_MAX_IN_A_REGION = 0.3
_SETTLED = 0.01
_SURPRISE = 2.5
# In mean weights, the size of a residual that a check may have failed to meet.
_UNMET, _UNMET_AT_WALL = 0.5, 3.5


class Estimate(NamedTuple):
    """One route's verdict.

    Attributes:
        emulated: `[G]` bool, the regions in which it uses the surrogate.
        noise: The part of the error that more evaluations would shrink.
        blur: The part that more candidates would.
        bias: The part that neither would: mass on lost calls, and a surrogate too far off.
        masses: `[columns, NUM_BINS]`, the probability of each bin.
        spread: Of the same shape, the standard error of the probability up to each bin.
    """

    emulated: Tensor
    noise: float
    blur: float
    bias: float
    log_evidence: float
    log_evidence_error: float
    masses: Tensor
    spread: Tensor

    @property
    def exact(self) -> bool:
        """Whether it rests on weighted real evaluations alone."""
        return not self.emulated.any()

    @property
    def error(self) -> float:
        return min(1.0, math.hypot(self.noise, self.blur) + self.bias)


class Verdict(NamedTuple):
    """Both routes, and what else the check has shown.

    Attributes:
        weights: `[N]`, of the sample's rows. They sum to one.
        distance: The total variation between the surrogate and the model.
        distances: `[G]`, the same within each region; NaN in one with no evaluation of any weight.
        shares: `[G]`, of the mass in each region, by the evaluations alone.
        lost: The share of the mass that lay on calls that never came back.
        surprises: `[N, D]`, the points with far more mass than was thought, the worst first.
        unseen: The share of the mass that may lie beyond all the draws.
        growth: The share that was found on new ground.
    """

    sample: Sample
    weights: Tensor
    real: Estimate
    corrected: Estimate
    distance: float
    distances: Tensor
    shares: Tensor
    lost: float
    surprises: Tensor
    unseen: float
    growth: float


def judge(check: Check) -> Verdict | None:
    """None if no evaluation so far has any density."""
    sample = check.sample()
    lost, count = sample.real.isnan(), len(sample.real)
    log_total = sample.real[~lost].logsumexp(0).item()
    if not log_total > -math.inf:
        return None
    # Where no answer came, the surrogate's is the best there is.
    log_ratio = log_total - sample.guessed[~lost].logsumexp(0).clamp(min=-1e300).item()
    logs = torch.where(lost, sample.guessed + log_ratio, sample.real)
    routes = _Routes(check, sample._replace(real=logs, guessed=sample.guessed.clamp(min=-1e300)))
    real, guessed = routes.real, routes.guessed
    lost_mass, distance = real[lost].sum().item(), (real - guessed).abs().sum().item() / 2
    unseen, growth = routes.unseen()
    surprising = (real > _SURPRISE * guessed) & (real * count > 2)
    surprises = sample.rows.points[surprising][real[surprising].argsort(descending=True)]

    shares, distances = routes.by_region(real), routes.distances()
    everywhere, trusted = torch.ones_like(shares).bool(), ~(distances > _MAX_IN_A_REGION)
    by_real = routes.by_evaluations(lost_mass + unseen)
    corrected = routes.by_surrogate(everywhere, lost_mass + unseen)
    if not trusted.all() and shares[trusted].sum() > 0:
        mixed = routes.by_surrogate(trusted, lost_mass + unseen)
        corrected = min(corrected, mixed, key=lambda route: route.noise + route.bias)
    is_near = distance <= _MAX_DISTANCE or not corrected.emulated.all()
    if is_near and corrected.log_evidence_error < by_real.log_evidence_error:
        by_real = by_real._replace(
            log_evidence=corrected.log_evidence, log_evidence_error=corrected.log_evidence_error
        )
    found = distance, distances, shares, lost_mass, surprises, unseen, growth
    return Verdict(sample, real, by_real, corrected, *found)


class _Routes:
    """The estimates from one `sample`, in which lost calls have been filled in."""

    def __init__(self, check: Check, sample: Sample) -> None:
        self.check, self.sample, self.count = check, sample, len(sample.real)
        self.real, self.guessed = sample.real.softmax(0), sample.guessed.softmax(0)
        self.bins = check.events.bins(sample.rows.points, sample.owner)

    def by_region(self, weights: Tensor) -> Tensor:
        zeros = weights.new_zeros(len(self.check.atlas.patches))
        return zeros.index_add_(0, self.sample.owner, weights)

    def distances(self) -> Tensor:
        # Mass that is invented in one region must not count against the others.
        found, claimed = self.by_region(self.real), self.by_region(self.guessed)
        guessed = self.guessed * (found / claimed.clamp(min=1e-300))[found.argmax()]
        return self.by_region((self.real - guessed).abs()) / self.by_region(self.real + guessed)

    def unseen(self) -> tuple[float, float]:
        """The share of the mass that may lie beyond the draws, and the share on new ground.

        No draw can show the first. But there is likely to be some if a region has just grown, or
        if the outermost bins hold more than the surrogate gave them.
        """
        check, growth = self.check, self.check.atlas.growth
        tail = self._tally(self.real - self.guessed).sums[: check.events.dim, [0, -1]].max().item()
        if growth and check.before is not None:  # it counts as far as the evaluations bear it out
            new = check.atlas.new_ground(check.before, self.sample.rows.points)
            found, claimed = (
                w[new].sum().item() + 1 / self.count for w in (self.real, self.guessed)
            )
            growth *= min(found / claimed, 1.0)
        return max(2 * growth - _SETTLED, 2 * (tail - _SETTLED), check.cut_off), growth

    def by_evaluations(self, bias: float) -> Estimate:
        """Importance sampling."""
        everywhere = torch.ones_like(self.check.atlas.log_masses).bool()
        masses = self._tally(self.real).sums
        variances, total = self._variances(self.real, masses)
        return Estimate(
            ~everywhere,
            self._worst(variances),
            0.0,
            bias,
            self.sample.real.logsumexp(0).item(),
            math.sqrt(max(total - 1 / self.count, 0.0) + self._unsampled(everywhere)),
            masses,
            variances.sqrt(),
        )

    def by_surrogate(self, emulated: Tensor, bias: float) -> Estimate:
        """The surrogate's integrals, corrected, in the regions `emulated`; elsewhere as above."""
        check, sample, tally = self.check, self.sample, self.check.tally.merged(emulated)
        inside, own = emulated[sample.owner], tally.sums[0].sum()
        real, guessed = (logs.where(inside, -math.inf) for logs in (sample.real, sample.guessed))
        log_part = check.design.log_scale + (own / check.size).log()
        log_part = log_part + real.logsumexp(0) - guessed.logsumexp(0)
        outside = sample.real.where(~inside, -math.inf)
        log_evidence = log_part.logaddexp(outside.logsumexp(0))
        share = (log_part - log_evidence).exp()
        residuals = share * (real.softmax(0) - guessed.softmax(0))
        distance = residuals.abs().sum().item() / 2
        residuals = residuals + (outside - log_evidence).exp()

        masses = tally.sums * (share / own) + self._tally(residuals).sums
        variances, total = self._variances(residuals, masses)
        blur = tally.variances(masses.cumsum(1).clamp(0, 1)) * (share / own) ** 2
        # A mixture that stands in for a surrogate has tails that are no posterior's.
        unlearned = emulated & emulated.new_tensor([p.local is None for p in check.atlas.patches])
        stand_in = check.atlas.log_masses.softmax(0)[unlearned].sum().item()
        return Estimate(
            emulated,
            self._worst(variances),
            self._worst(blur),
            bias + stand_in + (distance if distance > _MAX_DISTANCE else 0.0),
            log_evidence.item(),
            math.sqrt(total + self._unsampled(emulated)),
            masses,
            (variances + blur).sqrt(),
        )

    def _tally(self, weights: Tensor) -> Tally:
        return Tally.empty(self.check.events).plus(self.bins, weights)

    def _worst(self, variances: Tensor) -> float:
        events = self.check.events
        return events.multiplier * variances[: events.num_direct].max().sqrt().item()

    def _variances(self, weights: Tensor, masses: Tensor) -> tuple[Tensor, float]:
        """Of the bins and the total. The largest weight counts twice: the next may be as large."""
        # Beside a wall an error is all or nothing, so the next draw may be wholly wrong.
        unmet = _UNMET_AT_WALL if (self.sample.rows.log_density == -math.inf).any() else _UNMET
        extra = weights.square().max().item() + (unmet / self.count) ** 2
        variances = self._tally(weights).variances(masses.cumsum(1).clamp(0, 1))
        return variances + extra / 4, weights.square().sum().item() + extra

    def _unsampled(self, regions: Tensor) -> float:
        """The relative variance that the finite number of candidates gives to an integral."""
        sums, squares = (part[0].sum().item() for part in self.check.tally.merged(regions))
        return max(squares / max(sums**2, 1e-300) - 1 / self.check.size, 0.0)
