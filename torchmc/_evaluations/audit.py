"""The calls that a run repeats, to refuse another model's evaluations or an undeclared noise."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from torchmc._core.rng import aside
from torchmc._evaluations.call import describe
from torchmc._evaluations.calls import Calls
from torchmc._evaluations.changes import (
    HARMLESS,
    MOST_FAILURES,
    RELATIVE_TOLERANCE,
    Again,
    Change,
    Reading,
    choose,
    difference,
    first_change,
    num_repeats,
)
from torchmc._evaluations.evaluation import LOST, Evaluation
from torchmc._evaluations.reader import Reader
from torchmc._evaluations.regions import CallsNearFailures
from torchmc._evaluations.run_archive import RunArchive
from torchmc._evaluations.spare import Spare

_CPU = torch.device("cpu")
# The points to repeat are chosen among this many rows.
_CANDIDATES = 4096
# Large constant terms are common in a log likelihood, so little is allowed for its size.
_ROUNDING = 1e-9
# A repeat can come within `HARMLESS` by chance. So many all do about once in 5,000 runs, under a
# noise of half a nat.
MOST_TRIES = 4
# Of a run's evaluations, the most that go to repeats, besides one.
_BUDGET_SHARE = 0.1
# Frameworks stand in for -inf with numbers such as -1e30, -1e100 and -1e300.
NO_DENSITY = -1e29

OpenCalls = Callable[[], Calls]


class RandomModelError(ValueError):
    """A model gave two results at one point, and was not declared noisy."""

    @classmethod
    def at(cls, point: str, words: str, *, simulates: bool = False) -> Self:
        what = "simulator is stochastic" if simulates else "target is random"
        proviso = (
            "" if simulates else " if its exponential is an unbiased estimate of the likelihood"
        )
        return cls(
            f"The {what}: called twice at {point}, {words}. Fix its seed, or pass "
            f"noisy=True{proviso}."
        )


class Audit:
    """Decides which calls to repeat, and judges them.

    Attributes:
        driven: Whether a driver makes the calls. A user's own get the cheapest of checks.
        max_evaluations: The run's budget.
        has_time: Whether there is time for another repeat.
        pay: Counts a repeat that nobody had planned, or says that the budget has no room for it.
        num_unplanned: Counts such repeats while there is no `pay`.
        varies: Whether the model has been seen to differ harmlessly between two calls.
        is_seeded: Whether a noisy model takes its random numbers from the generator it is given.
        relies: Whether the answer will rest on stored noisy results, as that of a resume does.
        doubts: The message, if such a model seems to have changed.
    """

    def __init__(self, reader: Reader, archive: RunArchive) -> None:
        self.reader, self.archive = reader, archive
        self.driven = self.varies = self.checked = self.is_seeded = self.relies = False
        self.doubts: list[str] = []
        self.max_evaluations: float = math.inf
        self.has_time: Callable[[], bool] = lambda: True
        self.pay: Callable[[], bool] | None = None
        self.num_unplanned = 0
        self._owes_repeat = False
        self._failures = CallsNearFailures()
        # What this run has already found unchanged.
        self._passed: list[Reading] = []

    def pack(self) -> dict[str, Any]:
        return {**self._failures.pack(), "varies": self.varies}

    def restore(self, saved: Mapping[str, Any], *, has_stored: bool) -> None:
        self._failures.restore(saved)
        self.varies, self.relies = saved.get("varies", False), True
        self.checked = not has_stored and saved.get("written") != 0

    def check(self, open_calls: OpenCalls, *, shared: bool) -> int:
        """See `CostlyTarget._check_archive`."""
        if self.checked or not (shared or self.driven or self.reader.simulates):
            return 0
        database, before = self.archive._database, self.archive.num_written
        if self.reader.noisy:
            database.set_fact("noisy", True)
            if shared and self.relies and self.is_seeded:
                self._check_seeded(open_calls)
        elif not (stored := self._choose_stored() if shared else []):
            self._owes_repeat = self.driven or self.reader.simulates
        else:
            self._check_stored(stored, open_calls)
        self.checked = True
        return self._owes_repeat + self.archive.num_written - before

    def _check_seeded(self, open_calls: OpenCalls) -> None:
        """Repeat a stored call with its seed. Another NumPy may draw otherwise, so only warn."""
        archive = self.archive
        words, stored = archive._database.fact("changed"), archive._latest_seeded()
        if words is None and stored is not None and self._most_repeats(2) > 1:
            then, now = Reading.of(stored), self._again(stored, open_calls)
            if then and now and (found := difference(then, now, HARMLESS, RELATIVE_TOLERANCE)):
                # If the seed does not settle the result, a third call differs from the second.
                later = self._again(stored, open_calls)
                if later and not difference(now, later, 0.0, _ROUNDING):
                    words = f"at {describe(stored.point)} and with the same seed, {found}"
                    archive._database.set_fact("changed", words)
        if words is not None:
            self.doubts = [
                f"The archive {archive.path or 'in memory'} seems to be of another model: {words}. "
                "If the model or its data have changed, this result mixes the two, so start afresh "
                "with another archive and checkpoint. If only its random numbers have, all is well."
            ]

    def _again(self, stored: Evaluation, open_calls: OpenCalls) -> Reading | None:
        found: list[Evaluation] = []
        with aside(0, _CPU), open_calls() as calls:
            calls.repeat(stored, found.append)
        self.archive._write(found)
        return Reading.of(found[0])

    def _choose_stored(self) -> list[Evaluation]:
        archive = self.archive
        added = archive._database.fact("unchecked")
        # Unchecked runs may span a change of the data, which the oldest rows show.
        first = archive._best(added or 0, _CANDIDATES) or archive._best(0, _CANDIDATES)
        stored = [] if first is None else [first]
        if not self.driven:
            return stored
        rows, points, values = archive._latest(_CANDIDATES)
        if self.reader.simulates:
            values = _by_recency(points, np.isfinite(values))
        alive = [math.isfinite(reading.value) for reading in self._passed]
        count = num_repeats(len(archive)) - sum(alive)
        for index in choose(points, values, max(1, count)):
            if count > 1 if np.isfinite(values[index]) else all(alive):
                found = archive._row(rows[index])
                stored += [found] * all(found.key != other.key for other in stored)
        return stored[: self._most_repeats(len(stored))]

    def _most_repeats(self, wanted: int) -> int:
        return int(min(wanted, 1 + _BUDGET_SHARE * self.max_evaluations))

    def _check_stored(self, stored: list[Evaluation], open_calls: OpenCalls) -> None:
        database, path = self.archive._database, self.archive.path
        self.varies |= bool(database.fact("varies"))
        readings: Any = [Reading.of(evaluation) for evaluation in stored]
        found = self._change_at([evaluation.key for evaluation in stored], readings, open_calls)
        added = database.fact("unchecked")
        if found is None:
            database.set_fact("unchecked", None)
        elif added is not None and math.isnan(stored[found.row].seconds):
            raise ValueError(
                f"The evaluations that were added, from row {added} of to_pandas() on, are of "
                f"another model: {found.words}. Check their units, their precision, and that they "
                "leave out the prior. Then add the right rows to a new archive."
            )
        else:
            remedy = "choose another path" if path else "make a new target"
            raise ValueError(
                f"The archive {path or 'in memory'} is of another model: {found.words}. If the "
                f"model or its data have changed, {remedy}; add() takes over the rows that still "
                "hold. If it is down, run this again later. If it is random, pass noisy=True."
            )

    def mended_failure(self, open_calls: OpenCalls) -> str | None:
        """In words, where a region in which the latest calls had no density now has some."""
        keys = self._failures.in_regions()[:MOST_FAILURES]
        found = self._change_at(keys, [Reading(math.nan)] * len(keys), open_calls)
        return None if found is None else found.words

    def _change_at(
        self, keys: list[bytes], stored: Sequence[Reading], open_calls: OpenCalls
    ) -> Change | None:
        def points(rows: list[int]) -> dict[str, np.ndarray]:
            return self.reader.layout.unpack(np.stack([np.frombuffer(keys[row]) for row in rows]))

        def again(rows: list[int]) -> list[Reading | None]:
            pairs = zip(rows, self.call(points(rows), open_calls), strict=True)
            return [Reading.of(now, by_outputs=stored[k].outputs is not None) for k, now in pairs]

        found = self.first_change(stored, again, open_calls, _ROUNDING)
        if found is None:
            return None
        point = self.reader.layout.unpack(np.frombuffer(keys[found.row]))
        return Change(found.row, f"at {describe(point)} {found.words}")

    def call(self, points: Mapping[str, np.ndarray], open_calls: OpenCalls) -> list[Evaluation]:
        """A fresh call at each of `points`, whatever is stored or spare."""
        with open_calls() as calls:
            return calls.map(points, Spare(self.reader))

    def first_change(
        self, stored: Sequence[Reading], again: Again, open_calls: OpenCalls, rounding: float
    ) -> Change | None:
        """As the function of that name. The results of another model never enter the archive."""
        if not stored:
            return None
        with open_calls() as calls:
            options: dict[str, Any] = {"at_once": calls.num_workers, "has_time": self.has_time}
        # Streams that stand as they did for the first call would hide a random function.
        with aside(secrets.randbits(63), _CPU), self.archive.withholding() as made:
            found = first_change(stored, again, rounding=rounding, varies=self.varies, **options)
            if found is not None:
                made.clear()
        self._passed += stored
        return found

    def watch(
        self, calls: Calls, evaluation: Evaluation, lose: Callable[[Evaluation], None]
    ) -> None:
        """Note a call that came back, and repeat it if it is the first of some density."""
        if self.archive.withheld is not None or self.reader.noisy:
            return
        alive = evaluation.status == "ok" and evaluation.value != -math.inf
        self._failures.note(evaluation.key, alive=alive)
        if alive and self._owes_repeat and not evaluation.value < NO_DENSITY:
            self._owes_repeat = False
            calls.repeat(evaluation, partial(self._judge, calls, lose, evaluation, 1))

    def _judge(
        self,
        calls: Calls,
        lose: Callable[[Evaluation], None],
        first: Evaluation,
        tries: int,
        again: Evaluation,
    ) -> None:
        # A failure where a call has succeeded may be an outage's, and is no zero density.
        failed = again.status == "failed"
        self.archive._write([replace(again, status="died", value=math.nan) if failed else again])
        if again.status in LOST:
            return lose(again)
        readings: Any = Reading.of(first), Reading.of(again)
        # The first point may lie so far out that a solver's own small errors are many nats.
        if words := difference(readings[0], readings[1], HARMLESS, RELATIVE_TOLERANCE):
            raise RandomModelError.at(describe(first.point), words, simulates=self.reader.simulates)
        if first.outputs is None:
            same = math.isclose(first.value, again.value, rel_tol=1e-12)
        else:
            same = np.allclose(first.outputs, again.outputs, rtol=1e-12, atol=0, equal_nan=True)  # type: ignore[arg-type]
        if not same:
            self.varies = True
            self.archive._database.set_fact("varies", True)
            if first.outputs is None and tries < self._most_repeats(MOST_TRIES) and self._pay():
                calls.repeat(first, partial(self._judge, calls, lose, first, tries + 1))

    def pay_for_trial(self, num_pending: int) -> bool:
        """Count a call that tests for an outage, if the budget has room beside those pending."""
        is_full = self.archive.num_written + num_pending >= self.max_evaluations
        return (self.pay is not None or not is_full) and self._pay()

    def _pay(self) -> bool:
        if self.pay is not None:
            return self.pay()
        self.num_unplanned += 1
        return True


def _by_recency(points: np.ndarray, alive: np.ndarray) -> np.ndarray:
    """Heights for a simulator's rows, which have none. A run's later half is near its posterior."""
    heights = np.where(alive, -np.finfo(np.float64).max, -math.inf)
    later = np.flatnonzero(alive)[alive.sum() // 2 :]
    if len(later):
        heights[later] = 0.0
        ranks = points[later].argsort(0).argsort(0) - len(later) / 2
        heights[later[np.square(ranks).sum(1).argmin()]] = 1.0
    return heights
