"""The posterior under a learned law: its draws, its evidence, and where to simulate next."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._core.weights import effective_size, flatten_to_size, log_mean_exp, systematic
from torchmc._engine.annealing import anneal
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.laws.calibration import (
    marginal_gaps,
    miscalibration,
    strange_outputs,
    widening,
)
from torchmc._engine.laws.contest import Contest
from torchmc._engine.laws.law import FOLDS, Law, Runs
from torchmc._engine.laws.pool import Pool, affordable_rivals
from torchmc._engine.laws.region import RIM, Region, draw_inside
from torchmc._engine.mixture import Mixture, blend, fit_mixture
from torchmc._engine.model import RandomModel
from torchmc._evaluations.layout import BARE, Layout

_BATCH, _MOST_BATCHES, _MOST_REFITS, _PARTING_STEPS = 2000, 25, 6, 6
# The members share their faults, so an error counts as this many times their spread.
_SPREADS = 1.8
# A cheap law gets more particles, as many as compute so many numbers.
_PARTICLE_WORK = 2**21
# A mixture has lost a mode if it is so many nats too low on more than this share of the mass.
_LACKING, _MOST_LOST = 3.0, 0.02
# A proposal is refitted while a smaller share of its draws is effective.
_EFFICIENT = 0.5
# The share of a resample that is to be distinct, and the draws that are kept for each of its own.
_DISTINCT, _SPARE = 0.97, 1.2
# The fewest runs whose ranks tell anything.
_FEWEST_FRESH = 20


class Answer(NamedTuple):
    """Weighted draws `points` `[N, D]`, and what is known of them without fresh runs.

    Attributes:
        labels: `[N]`, the component of a mixture that each belongs to.
        spread: The error of a marginal probability, as the members of the ensemble disagree on it.
        outside: The mass beyond the design's rim, more than its due.
        strange: The columns in which the observed data are unlike the runs, the worst first.
    """

    points: Tensor
    weights: Tensor
    log_density: Tensor
    labels: Tensor
    log_evidence: float
    log_evidence_error: float
    spread: float
    outside: float
    strange: list[int]


class _Sample(NamedTuple):
    """Draws `[N, D]`, their `proposed` log density, and the posterior's in two parts."""

    points: Tensor
    proposed: Tensor
    rest: Tensor
    members: Tensor

    @property
    def weights(self) -> Tensor:
        return (self.rest + self.members.mean(1) - self.proposed).softmax(0)


class LawLearner:
    """Fits the law of the data, and that of whether a run fails."""

    def __init__(self, model: RandomModel) -> None:
        self.model = model
        self._data = Contest(model.layout, model.observed)
        self._failure = Contest(Layout([(BARE, ())]), model.observed.new_zeros(1))

    def fit(
        self, table: Evaluated, design: Mixture | None, error: float, *, thorough: bool
    ) -> "Learned":
        """The likelihood is tempered for the `error` of the fit before, so that it errs wide."""
        region, failed = Region(self.model, design), table.failed
        known = self.model.features(table.points), table.outputs, region.remoteness(table.points)

        def runs(features: Tensor, outputs: Tensor, remoteness: Tensor) -> Runs:
            folds = torch.arange(len(features), device=features.device) % FOLDS
            # A design may hold too few runs that succeeded, and then its nearest stand in.
            least = remoteness.kthvalue(min(6 * FOLDS, len(folds))).values
            return Runs(features, outputs, (remoteness - least).relu(), folds)

        good, failure = runs(*(part[~failed] for part in known)), None
        if failed.any():
            outcomes = runs(known[0], failed[:, None].to(table.points), known[2])
            failure = self._failure.fit(outcomes, region.frame).best
        pool = self._data.fit(good, region.frame, thorough=thorough)
        pool.temper(widening(error))
        return Learned(self.model, region, good, pool, failure)


class Learned:
    """The product of the prior, the chance that a run succeeds and the pooled law of the data."""

    def __init__(
        self,
        model: RandomModel,
        region: Region,
        runs: Runs,
        pool: Pool,
        failure: Law | None,
    ) -> None:
        self.model, self._region, self._runs, self._pool = model, region, runs, pool
        self._failure, self._succeeded = failure, failure and failure.read(runs.outputs[:1, :1] * 0)
        least = 400 + 60 * min(model.dim, 20)
        self._num_particles = min(max(_PARTICLE_WORK // pool.width, least), 3 * least)

    def _log_success(self, features: Tensor) -> Tensor:
        if self._failure is None:
            return torch.zeros_like(features[:, 0])
        return self._failure.members(features, self._succeeded).mean(0)

    def _log_rest(self, points: Tensor) -> Tensor:
        """All but the data's law. Far from the design that is a guess, and is not followed."""
        unseen = (self._region.remoteness(points) - self._region.reach).relu()
        known = self.model.log_prior(points) + self._log_success(self.model.features(points))
        return (known - 2 * unseen).nan_to_num(-math.inf, -math.inf, -math.inf)

    def log_density(self, points: Tensor, *, given_success: bool = False) -> Tensor:
        """`[N]`. Runs that have succeeded are already in proportion to the chance of that."""
        features = self.model.features(points)
        found = self._log_rest(points) + self._pool(features).mean(0)
        return found - self._log_success(features) if given_success else found

    def design(self, beta: float) -> Mixture:
        """A fit to the posterior at the power `beta`, by whichever member favours a point more."""

        def log_target(points: Tensor) -> Tensor:
            members = self._pool(self.model.features(points), 2)
            return self._log_rest(points) + log_mean_exp(beta * members.T)

        return self._annealed(self._region.start, log_target, self._num_particles)

    def _annealed(self, start: Mixture, target: Callable[[Tensor], Tensor], count: int) -> Mixture:
        """A mixture for `target`. A mode that the particles lose is taken back from `start`."""
        if (found := anneal(start, target, count)) is None:
            return start
        points = draw_inside(self.model, start, 3 * count)[0]
        logs, own = target(points), target(found.points) - found.mixture.log_prob(found.points)
        weights = (logs - start.log_prob(points)).softmax(0)
        weights *= logs - found.mixture.log_prob(points) > own.median() + _LACKING
        if not (lost := weights.sum().item()) > _MOST_LOST:
            return found.mixture
        missing = fit_mixture(start, points, weights.sqrt(), split=False)
        return blend([(max(1 - lost, 0.5), found.mixture), (lost, missing)])

    def sketch(self, hot: Mixture) -> tuple[Answer, Mixture]:
        """A cheap answer from the design `hot`, and a mixture that is fitted to it."""
        cold = self._refined(hot, 2, _BATCH)
        return self._answer(self._weigh(blend([(0.7, cold), (0.3, hot)]), _BATCH), cold), cold

    def answer(self, count: int) -> Answer:
        """One of which a resample of `count` is all but distinct."""
        start = self._region.start
        cold = self._annealed(start, self.log_density, 2 * self._num_particles)
        cold = self._refined(blend([(0.9, cold), (0.1, start)]), _MOST_REFITS, 2 * _BATCH)
        proposal, parts = blend([(0.9, cold), (0.1, start)]), []
        for _ in range(_MOST_BATCHES):
            parts.append(self._weigh(proposal, 2 * _BATCH))
            sample = _Sample(*map(torch.cat, zip(*parts, strict=True)))
            if is_enough := (count * sample.weights).clamp(max=1).sum() >= _DISTINCT * count:
                break
        answer, count = self._answer(sample, proposal), int(_SPARE * count)
        if is_enough:  # light draws are thinned, and those that stay take over their weight
            rows = (torch.rand_like(answer.weights) < count * answer.weights).nonzero()[:, 0]
            points, heights = answer.points[rows], answer.log_density[rows]
            weights = answer.weights[rows].clamp(min=1 / count)
        else:
            rows = systematic(answer.weights, count)
            points, heights = self._parted(answer.points[rows], answer.log_density[rows])
            weights = torch.ones_like(heights)
        noise = effective_size(sample.weights.log()) ** -0.5
        return answer._replace(
            spread=math.hypot(answer.spread, noise),
            points=points,
            weights=weights / weights.sum(),
            log_density=heights,
            labels=answer.labels[rows],
        )

    def _weigh(self, proposal: Mixture, count: int) -> _Sample:
        points, share = draw_inside(self.model, proposal, count)
        features = self.model.features(points)
        members = self._pool.inflated(features)
        if self._failure is not None:  # its mean is in the rest
            chances = self._failure.inflated(features, self._succeeded)
            members += chances - chances.mean(0)
        return _Sample(
            points, proposal.log_prob(points) - math.log(share), self._log_rest(points), members.T
        )

    def _refined(self, mixture: Mixture, num_rounds: int, count: int) -> Mixture:
        """Refitted to importance samples of the posterior, until it serves them well."""
        start = mixture
        for _ in range(num_rounds):
            sample = self._weigh(blend([(0.9, mixture), (0.1, start)]), count)
            logs = sample.weights.log()
            if effective_size(logs) > _EFFICIENT * len(logs):
                break
            weights = (flatten_to_size(logs, len(logs) / 8) * logs).softmax(0)
            mixture = fit_mixture(mixture, sample.points, weights, split=True)
        return mixture

    def _parted(self, points: Tensor, heights: Tensor) -> tuple[Tensor, Tensor]:
        """Part a resample's copies, by Metropolis steps along differences (ter Braak, 2006)."""
        for _ in range(_PARTING_STEPS):
            pairs = torch.randint(len(points), (2, len(points)), device=points.device)
            sizes = (-5 * torch.rand_like(points[:, :1])).exp() / points.shape[1] ** 0.5
            moved = points + sizes * points[pairs].diff(dim=0)[0]
            found = self.log_density(moved)
            taken = found - heights > torch.rand_like(found).log()
            points, heights = moved.where(taken[:, None], points), found.where(taken, heights)
        return points, heights

    def _answer(self, sample: _Sample, mixture: Mixture) -> Answer:
        (points, proposed, rest, members), weights = sample, sample.weights
        gaps = marginal_gaps(points, weights, ((rest - proposed)[:, None] + members).softmax(0))
        some = slice(4 * _BATCH)
        evidence = self._evidence(points[some], (rest - proposed)[some] - math.log(len(rest[some])))
        typical = self.model.features(points[systematic(weights, 50)])
        return Answer(
            points,
            weights,
            rest + members.mean(1),
            mixture.log_joint(points).argmax(0),
            *evidence,
            _SPREADS * gaps.square().mean().sqrt().item(),
            max((weights @ (self._region.remoteness(points) > 0).to(weights)).item() - RIM, 0.0),
            strange_outputs(self._pool.best, self._runs, typical, self.model.observed),
        )

    def _evidence(self, points: Tensor, log_weights: Tensor) -> tuple[float, float]:
        """Under the best single law, since a tempered pool is no density of the data."""
        law, features = self._pool.best, self.model.features(points)
        members = law.members(features, law.read(self.model.observed[None]))
        logs = log_weights + members.mean(0)
        spread = law.inflation * (log_weights + members).logsumexp(1).std(correction=0).item()
        return logs.logsumexp(0).item(), math.hypot(_SPREADS * spread, effective_size(logs) ** -0.5)

    def test(self, fresh: Evaluated, design: Mixture) -> float | None:
        """How far off a probability is, by unseen runs from `design`; None if they are too few."""
        pool = self._pool
        fresh = fresh.take(slice(5 * affordable_rivals(pool.width)))
        if (~fresh.failed).sum() < _FEWEST_FRESH:
            return None
        size, tables = 2 * affordable_rivals(pool.width), []
        for rows in torch.arange(len(fresh.points), device=fresh.points.device).split(size):
            part = fresh.take(rows)
            others = draw_inside(self.model, design, size)[0][len(rows) :]
            points = torch.cat([part.points, others])
            if len(good := (~part.failed).nonzero()[:, 0]):
                features, data = self.model.features(points), pool.read(part.outputs[good])
                logs = [pool.log_prob(k, features, data, len(good)) for k in range(2)]
                tables.append((points, good, sum(logs) / 2 + self._log_success(features)))
        return miscalibration(tables)
