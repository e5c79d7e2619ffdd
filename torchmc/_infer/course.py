"""Search, learn, check and answer: what to do next, and when to stop."""

import math
import time
from collections.abc import Callable, Generator, Iterator

import torch

from torchmc._infer.answer import Answer, corrected_answer, real_answer
from torchmc._infer.check import Check
from torchmc._infer.estimate import Estimate, Verdict, judge
from torchmc._infer.evaluator import Evaluator
from torchmc._infer.peak import Peak
from torchmc._infer.search import Search
from torchmc._infer.starts import FEWEST_CLIMBS
from torchmc._learn.atlas import Atlas
from torchmc._learn.covariance import cholesky_or
from torchmc._learn.mixture import Mixture
from torchmc._learn.outposts import outposts
from torchmc._learn.patch import Patch

# The share of a budget that the search may take before anything is learned.
_SEARCH_SHARE = 0.55
# Each round adds this share to the rows learned from, so fits cost a constant time per row.
_GROWTH = 0.3
# The share of the tolerance left to the finite number of the surrogate's own draws.
_BLUR = 0.4
_NUM_DRAWS = 10_000
_MAX_REGIONS = 48
# A check that finds this many nats less evidence than the last was drawn in the wrong place.
_SETBACK = 3.0
# Calls in one ticket: enough to batch the free work, and few enough to show progress.
_TICKET = 128
# Later rounds are of full length, so that a run that never settles still ends in linear time.
_MOST_SHORT_ROUNDS = 30
# A valley has few ends, in any number of dimensions.
_MOST_OUTPOSTS = 150
# Climbs after which a mode that was found only once is left at that, with a warning.
_MOST_CLIMBS = 150
# A region that creeps along a valley often pauses. So for this many rounds in which it has grown,
# it must pass one more in which it does not.
_ROUNDS_PER_DOUBT, _MOST_DOUBTS = 5, 3


class Course:
    """The whole algorithm, as a generator that yields whenever it waits for evaluations.

    Attributes:
        doing: A few words for the progress bar.
        learned: How many evaluations have gone into the last fit.
        path: For each look at a check, the evaluations spent, the error and the log evidence.
        num_searched: How many rows of the table the first search left.
        num_examined: How many regions were known when the search last looked again.
        num_grown: How many rounds have found mass on new ground.
        restless: How many rounds must still pass without such signs.
        distances: For each round, its `learned` and the total variation that was measured.
    """

    def __init__(self, evaluator: Evaluator, tolerance: float, exact: bool) -> None:
        self.evaluator, self.model, self.tolerance = evaluator, evaluator.model, tolerance
        self.exact = exact or self.model.noisy
        self.search = Search(evaluator)
        self.atlas: Atlas | None = None
        self.check: Check | None = None
        self.previous: Check | None = None
        self.answer: Answer | None = None
        self.doing, self.learned = "drawing from the prior", 0
        self.path: list[tuple[int, float, float]] = []
        self.distances: list[tuple[int, float]] = []
        self.num_mapped, self.level = 0, -math.inf
        self.num_searched = self.num_examined = self.num_grown = self.restless = 0
        self._fit_seconds = 1.0

    def flow(self) -> Iterator[None]:
        evaluator, search = self.evaluator, self.search
        if self.atlas is None:
            share = math.ceil(_SEARCH_SHARE * evaluator.limit)
            yield from search.draw(share)
            if not search.starts:
                return
            self.doing = "searching"
            yield from search.run(share)
        while True:
            self._map_new_peaks()
            if self.answer is None:
                yield from self._learn()
            if self.answer is None or evaluator.left < search.climb_cost:
                return
            self.doing, before = "searching", search.num_climbs
            limit = evaluator.spent + 0.8 * evaluator.left
            if not search.starts:  # as in a resumed run
                yield from search.draw(int(limit))
            if not self.missing_share():
                if not (shapes := self._unexamined(self.answer)):
                    return
                yield from search.look_again(shapes, limit)
                self.num_examined = len(shapes)
                continue
            yield from search.run(limit, more=2)
            if search.num_climbs == before or search.num_climbs > _MOST_CLIMBS + 12 * len(
                search.major
            ):
                self._map_new_peaks()
                if self.answer is not None:
                    return

    def _unexamined(self, answer: Answer) -> list[Peak]:
        """The regions as Gaussians, if no search has yet looked for what they leave unexplained."""
        model, draws, shapes = self.model, answer.draws, []
        for index, patch in enumerate(answer.check.atlas.patches):
            weights = draws.weights * (draws.owner == index)
            if weights.sum() > self.tolerance:
                points = model.coordinates.near(draws.points, patch.origin)
                centre = weights @ points / weights.sum()
                covariance = torch.atleast_2d(points.T.cov(correction=0, aweights=weights))
                factor = cholesky_or(covariance, patch.mixture.factors[0])
                mean = weights @ draws.log_density.nan_to_num(0.0, 0.0, 0.0) / weights.sum()
                shapes.append(Peak(centre, mean.item() + model.dim / 2, factor))
        return shapes if len(shapes) > self.num_examined and not model.noisy else []

    def _map_new_peaks(self) -> None:
        """Give a region to each peak that may matter and has none."""
        model, peaks = self.model, self.search.peaks
        patches = list(self.atlas.patches) if self.atlas else []
        known = self.atlas.log_masses.logsumexp(0).item() if self.atlas else -math.inf
        masses = [peak.log_mass + model.dim / 2 * math.log(2 * math.pi) for peak in peaks]
        top = max([known, *masses])
        for index in sorted(range(self.num_mapped, len(peaks)), key=lambda i: -masses[i]):
            peak = peaks[index]
            matters = masses[index] > top - 8 - model.dim / 2 and len(patches) < _MAX_REGIONS
            if matters and self._region_of(peak) is None:
                mixture = Mixture(
                    peak.point.new_ones(1),
                    peak.point[None],
                    torch.linalg.cholesky(_covariance(peak))[None],
                )
                floor = peak.value - model.dim - 8
                patches.append(Patch(mixture, peak.point, masses[index], floor, [index]))
        self.num_mapped = len(peaks)
        if not patches:  # with no peak to begin at, the region shrinks from the prior
            zero = torch.zeros_like(model.coordinates.centre)
            mixture = Mixture(zero.new_ones(1), zero[None], torch.ones_like(zero).diag()[None])
            levels = self.evaluator.table.log_density
            patches = [Patch(mixture, zero, 0.0, levels[levels.isfinite()].median().item(), [])]
        if self.atlas is None:
            self.num_searched = len(self.evaluator.table.points)
        if self.atlas is None or len(patches) > len(self.atlas.patches):
            self.atlas = Atlas(model, patches)
            self.check = self.previous = self.answer = None

    def _region_of(self, peak: Peak) -> int | None:
        """The region whose surrogate already knows of `peak`."""
        if self.atlas is None:
            return None
        index = int(self.atlas.log_joint(peak.point[None]).argmax())
        patch, point = self.atlas.patches[index], peak.point[None]
        near = patch.radii(self.model, point).item() < math.sqrt(len(self.model.slow)) + 2
        known = abs(patch.log_density(self.model, point) - peak.value) < 3
        return index if known and near else None

    def missing_share(self) -> float:
        """How much mass may lie in modes that were not found: Good and Turing's estimate."""
        if self.model.noisy or self.atlas is None:
            return 0.0
        # A search that the budget cut short says little, even if its few climbs agree.
        if self.search.num_climbs < FEWEST_CLIMBS * (2 if self.search.shortfall() > 0 else 1):
            return 2 / (2 + self.search.num_climbs)
        hits, shares = [0] * len(self.atlas.patches), self.atlas.log_masses.softmax(0).tolist()
        for number, peak in enumerate(self.search.peaks):
            owner = int(self.atlas.log_joint(peak.point[None]).argmax())
            for index, patch in enumerate(self.atlas.patches):
                if number in patch.peaks or (index == owner and peak.value > patch.floor):
                    hits[index] += peak.hits
        lonely = sum(share for share, count in zip(shares, hits, strict=True) if count < 2)
        return lonely if lonely > self.tolerance / 2 else 0.0

    def _learn(self) -> Iterator[None]:
        evaluator = self.evaluator
        while evaluator.left:
            assert self.atlas is not None
            if self.check is None:
                self.check = Check(self.atlas)
                self.check.before = self.previous.atlas if self.previous else None
                evaluator.withdraw()
            verdict = yield from self._measure(self.check)
            if self.answer is not None or not evaluator.left:
                return
            self.doing = "learning"
            yield from self._explore()
            self._feed(self.check)
            yield
            self.learned += self.check.asked
            if verdict is not None and verdict.unseen > self.tolerance / 2:
                self.num_grown += verdict.growth > self.tolerance / 3
                self.restless = min(self.num_grown // _ROUNDS_PER_DOUBT, _MOST_DOUBTS)
            else:
                self.restless -= 1
            # A surrogate that has invented a peak draws its region away from the real mass.
            level = -math.inf if verdict is None else verdict.real.log_evidence
            surprises, measured = evaluator.table.points[:0], None
            if self.previous is None or level > self.level - _SETBACK:
                self.previous, self.level = self.check, level
                if verdict is not None:
                    surprises, measured = verdict.surprises, verdict.shares
                    self.atlas = self.atlas.judged(verdict.distances)
            else:
                self.level -= _SETBACK
                self.atlas = self.previous.atlas
            began = time.monotonic()
            table = self.atlas.without_spikes(evaluator.table, self.num_searched)
            self.atlas, self.check = self.atlas.refitted(table, surprises, measured), None
            self._fit_seconds = time.monotonic() - began

    def _explore(self) -> Iterator[None]:
        """If the regions are creeping, evaluate points at their far ends."""
        assert self.atlas is not None
        evaluator, count = (
            self.evaluator,
            min(self._least_batch(), self.evaluator.left // 8, _MOST_OUTPOSTS),
        )
        if self.restless >= 1 and len(points := outposts(self.atlas, evaluator.table, count)):
            ticket = evaluator.request(points)
            while ticket.answer is None:
                yield
            self.learned += len(points)

    def _feed(self, check: Check) -> None:
        """Queue enough points to keep the workers busy during a fit. The next one uses them."""
        evaluator = self.evaluator
        if evaluator.num_workers > 1:
            rounds = 1 + 3 * self._fit_seconds / max(evaluator.seconds_per_call, 1e-9)
            count = min(evaluator.num_workers * rounds, 4 * evaluator.num_workers + self._batch())
            if (count := int(min(count, evaluator.left / 4))) > 0:
                check.ask(evaluator, count)

    def _least_batch(self) -> int:
        assert self.atlas is not None
        slow = len(self.model.slow)
        least = 5 * (slow + 1) if self.model.has_outputs else (slow + 4) * (slow + 9) // 2 + 10
        return int(least * len(self.atlas.patches) ** 0.8)

    def _batch(self) -> int:
        """A region grows by the round and not by the row, so its rounds are short meanwhile."""
        assert self.atlas is not None
        growing = self.restless >= 1 or self.atlas.growth > self.tolerance / 2
        growing &= len(self.distances) < _MOST_SHORT_ROUNDS
        batch = int(_GROWTH * max(self.evaluator.spent / 4, 0 if growing else self.learned))
        workers = self.evaluator.num_workers
        if workers > 1 and self.evaluator.seconds_per_call > self._fit_seconds / 4:
            batch = min(batch, 2 * workers)  # a fit costs less than the wait for a long round
        return max(self._least_batch(), batch)

    def _measure(self, check: Check) -> Generator[None, None, Verdict | None]:
        """Evaluate fresh points until the check passes, or a new fit promises to pass sooner."""
        evaluator, goal = self.evaluator, max(self._batch(), check.asked)
        self.doing = "checking"
        while True:
            goal = int(min(goal, check.asked + evaluator.left))
            while check.num_answered < goal and (check.asked < goal or evaluator.num_pending):
                workers = evaluator.num_workers
                while evaluator.left and evaluator.num_pending < workers + workers // 4:
                    size = min(_TICKET, goal - check.asked) if workers == 1 else 1 + workers // 8
                    if size < 1:
                        break
                    check.ask(evaluator, int(min(size, evaluator.left)))
                if not evaluator.left:
                    goal = min(goal, check.asked)
                yield
            count = check.num_answered
            verdict = judge(check) if count else None
            if verdict is None:
                return None
            estimate = min(self._routes(verdict), key=lambda route: self._needed(route, count))
            needed = self._needed(estimate, count)
            self.path.append((evaluator.spent, estimate.error, estimate.log_evidence))
            if self.restless >= 1 and evaluator.left > 2 * max(count, min(needed, self.learned)):
                self.distances.append((self.learned, verdict.distance))
                return verdict
            if needed <= count:
                answer = self.conclude(check)
                if answer is not None and answer.error <= self.tolerance:
                    self.answer = answer
                    return verdict
                needed = 1.5 * count
            if not evaluator.left or self._refit_pays(verdict, needed, count):
                self.distances.append((self.learned, verdict.distance))
                return verdict
            goal = count + min(max(math.ceil(1.05 * needed) - count, count // 8 + 4), 2 * count)

    def _routes(self, verdict: Verdict) -> list[Estimate]:
        return [verdict.real] if self.exact else [verdict.real, verdict.corrected]

    def _needed(self, estimate: Estimate, count: int) -> float:
        """How many evaluations of this check would meet the tolerance."""
        room = max(self.tolerance - estimate.bias, 0.0) ** 2
        room -= min(estimate.blur, _BLUR * self.tolerance) ** 2
        return count * estimate.noise**2 / room if room > 0 else 1e12

    def _refit_pays(self, verdict: Verdict, needed: float, count: int) -> bool:
        """Whether a better surrogate would repay beginning the check afresh."""
        assert self.check is not None
        left = self.evaluator.left
        if not self.learned or verdict.unseen > self.tolerance / 2:
            return needed > 2 * count and left > count / 2
        # The squared error is taken to fall as a power of the rows, at the rate last seen.
        rate = 1.5
        earlier = [(rows, far) for rows, far in self.distances[-2:] if 0 < rows < self.learned]
        if earlier and 0 < verdict.distance < 0.6:
            rows, far = earlier[0]
            rate = 2 * math.log((far + 1e-9) / verdict.distance) / math.log(self.learned / rows)
        gain = (self.learned / (self.learned + count)) ** min(max(rate, 0.4), 3.0)
        least = 0.0
        if self.exact:
            least = (self.check.events.multiplier / 2 / self.tolerance) ** 2 * 1.2
        after = max(least + max(needed - least, 0.0) * gain, self._batch())
        if needed <= left + count:
            return after < needed - count
        return after / left < needed / (left + count) and left > count / 2

    def settle(self) -> None:
        """With no more evaluations to come, take the better answer of the last two checks."""
        if self.answer is None:
            self.answer = self.best_so_far(self.conclude)

    def best_so_far(self, answer_of: Callable[[Check], Answer | None]) -> Answer | None:
        answers = [answer_of(check) for check in (self.check, self.previous) if check is not None]
        return min(filter(None, answers), key=lambda answer: answer.error, default=None)

    def conclude(self, check: Check) -> Answer | None:
        """The better answer of the two routes, with its error as it now stands."""
        real = real_answer(check)
        if real is None or self.exact or real.error <= self.tolerance:
            return real
        corrected = real.verdict.corrected
        if real.error < min(corrected.noise + corrected.bias, 1):
            return real
        goal = _BLUR * max(self.tolerance, corrected.noise)
        count = int(_NUM_DRAWS * min(max(0.04 / self.tolerance, 1.0), 4.0) ** 2)
        answer = corrected_answer(check, check.size * (corrected.blur / goal) ** 2, count)
        return answer if answer.error <= real.error else real


def _covariance(peak: Peak) -> torch.Tensor:
    covariance = peak.factor @ peak.factor.T
    return covariance + 1e-13 * covariance.trace() * torch.eye(len(covariance)).to(covariance)
