"""How long the rounds of learning are, and when one should end."""

import math

from torchmc._infer.check import Check
from torchmc._infer.estimate import Verdict
from torchmc._infer.evaluator import Evaluator
from torchmc._learn.atlas import Atlas

# Each round adds this share to the rows learned from, so fits cost a constant time per row.
_GROWTH = 0.3
# Later rounds are of full length, so that a run that never settles still ends in linear time.
_MOST_SHORT_ROUNDS = 30
# A region that creeps along a valley often pauses. So for this many rounds in which it has grown,
# it must pass one more in which it does not.
_ROUNDS_PER_DOUBT, _MOST_DOUBTS = 5, 3
# A long round ends after this many evaluations if its distance is this multiple of the last, plus
# this much.
_GLANCE, _RELAPSE = 150, (1.5, 0.05)


class Pace:
    """What the rounds so far say of the next.

    Attributes:
        learned: How many evaluations have gone into the last fit.
        num_grown: How many rounds have found mass on new ground.
        restless: How many rounds must still pass without such signs.
        distances: For each round, its `learned` and the total variation that was measured.
        fit_seconds: How long the last fit took.
    """

    def __init__(self, evaluator: Evaluator, tolerance: float, exact: bool) -> None:
        self.evaluator, self.tolerance, self.exact = evaluator, tolerance, exact
        self.learned = self.num_grown = self.restless = 0
        self.distances: list[tuple[int, float]] = []
        self.fit_seconds = 1.0

    @property
    def is_creeping(self) -> bool:
        return self.restless >= 1

    def end_round(self, verdict: Verdict | None) -> None:
        if verdict is not None and verdict.unseen > self.tolerance / 2:
            self.num_grown += verdict.growth > self.tolerance / 3
            self.restless = min(self.num_grown // _ROUNDS_PER_DOUBT, _MOST_DOUBTS)
        else:
            self.restless -= 1

    def least_batch(self, atlas: Atlas) -> int:
        model = self.evaluator.model
        slow = len(model.slow)
        least = 5 * (slow + 1) if model.has_outputs else (slow + 4) * (slow + 9) // 2 + 10
        return int(least * len(atlas.patches) ** 0.8)

    def batch(self, atlas: Atlas) -> int:
        """A region grows by the round and not by the row, so its rounds are short meanwhile."""
        growing = self.is_creeping or atlas.growth > self.tolerance / 2
        growing &= len(self.distances) < _MOST_SHORT_ROUNDS
        batch = int(_GROWTH * max(self.evaluator.spent / 4, 0 if growing else self.learned))
        workers = self.evaluator.num_workers
        if workers > 1 and self.evaluator.seconds_per_call > self.fit_seconds / 4:
            batch = min(batch, 2 * workers)  # a fit costs less than the wait for a long round
        return max(self.least_batch(atlas), batch)

    def glance(self, atlas: Atlas) -> int:
        """How many evaluations show a fit that has gone wrong."""
        return max(self.least_batch(atlas), _GLANCE)

    def has_relapsed(self, verdict: Verdict) -> bool:
        """Whether a fit is far worse than the last. One that sees its own misses seldom is."""
        factor, margin = _RELAPSE
        return any(verdict.distance > factor * far + margin for _, far in self.distances[-1:])

    def calls_during_fit(self, atlas: Atlas) -> int:
        """How many keep the workers busy."""
        evaluator, workers = self.evaluator, self.evaluator.num_workers
        if workers == 1:
            return 0
        rounds = 1 + 3 * self.fit_seconds / max(evaluator.seconds_per_call, 1e-9)
        return int(min(workers * rounds, 4 * workers + self.batch(atlas), evaluator.left / 4))

    def refit_pays(self, check: Check, verdict: Verdict, needed: float) -> bool:
        """Whether a better surrogate would repay beginning the check afresh."""
        left, count = self.evaluator.left, check.num_answered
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
            least = (check.events.multiplier / 2 / self.tolerance) ** 2 * 1.2
        after = max(least + max(needed - least, 0.0) * gain, self.batch(check.atlas))
        if needed <= left + count:
            return after < needed - count
        return left > count / 2 and after / left < needed / (left + count)
