"""One run's account with an archive: what it may reuse, what it has paid for, what it has lost."""

import math
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from torchmc._evaluations.call import describe
from torchmc._evaluations.calls import Calls
from torchmc._evaluations.evaluation import LOST, Evaluation
from torchmc._evaluations.reader import Reader
from torchmc._evaluations.spare import Spare

# The best of this many rows is repeated: near the posterior, no huge term hides a difference.
_CANDIDATES = 4096
# A log likelihood that differs by less changes no probability by more than a thousandth.
_VALUE_TOLERANCE = 1e-3
# Room for a solver on another processor, or for numbers that were printed with six digits.
_RELATIVE_TOLERANCE = 1e-5
# When this many calls are lost and none has returned, going on would only burn the budget.
_HOPELESS = 32


class Ledger:
    """Decides which points need a call, and watches what comes back.

    Attributes:
        num_charged: The calls that `evaluate` has made.
        num_lost: Calls that timed out or killed their process; `loss` describes the first.
        latest: The results of the last `evaluate`.
    """

    def __init__(self, reader: Reader, first_result: Callable[[Evaluation], None]) -> None:
        self.reader, self.archive = reader, reader.archive
        # A cycle would keep the target's processes alive until the garbage collector comes by.
        self._first_result = weakref.WeakMethod(first_result)
        self.start = len(self.archive)
        self.num_charged = self.num_lost = self._num_returned = 0
        self.loss = ""
        self._failure: str | None = None
        self.latest: list[Evaluation] = []
        self._checked = self._owes_repeat = self._seen_result = False
        self._replayed, self._counted = range(0), set[int]()
        self.spare = Spare(reader)

    def pack(self) -> dict[str, Any]:
        spare = self.spare.pack(self.spare.kept.values())
        counts = {"rows": len(self.archive), "num_lost": self.num_lost}
        return {**counts, "loss": self.loss, "spare": spare}

    def catch_up(self, packed: Mapping[str, Any]) -> dict[str, Any]:
        """What `pack` gave at an earlier time, with the calls made since as spare ones."""
        later = self.spare.pack(self.archive._since(packed["rows"]))
        return {**packed, "spare": packed["spare"] + later}

    def restore(self, saved: Mapping[str, Any], *, shared: bool) -> None:
        """Go on from a checkpoint. Rows that came after it are the killed run's last calls.

        Each is charged when it is first reused, so that the run goes as an unbroken one would.
        """
        self.num_lost, self.loss, self._num_returned = saved["num_lost"], saved["loss"], 1
        self._replayed = range(saved.get("rows", self.start), self.start)
        self._checked = not (shared and self.start)
        self.spare.restore(saved.get("spare", ()))

    def check(self, open_calls: Callable[[], Calls], *, shared: bool, always: bool = False) -> int:
        """See `CostlyTarget._check_archive`."""
        database, simulates = self.archive._database, self.reader.simulates
        if self._checked:
            return 0
        if self.reader.noisy:
            self._checked = True
            database.set_fact("noisy", True)
            return 0
        earlier = None
        if shared:
            earlier = self.archive._best(database.fact("unchecked") or 0, _CANDIDATES)
        if earlier is None and (shared or always):
            # Unchecked runs may span a change of the data, which the oldest row shows.
            earlier = self.archive._best(0, _CANDIDATES if shared else 1)
        if earlier is None:
            self._checked, self._owes_repeat = True, simulates
            return int(simulates)
        with open_calls() as calls:
            calls.repeat(earlier, partial(self._judge, earlier, stored=True))
        database.set_fact("unchecked", None)
        self._checked = True
        self._see(earlier)
        return 1

    def _judge(self, earlier: Evaluation, again: Evaluation, *, stored: bool) -> None:
        difference = None if again.status in LOST else _difference(earlier, again)
        if difference is None or not stored:
            self.archive._write([again])
        if again.status in LOST:
            self._lose(again)
        if difference is None:
            return
        found = f"at {describe(earlier.point)} {difference}"
        if stored and (added := self.archive._database.fact("unchecked")) is not None:
            raise ValueError(
                f"The evaluations that were added, from row {added} of to_pandas() on, are of "
                f"another model: {found}. Check their units, their precision, and that they leave "
                "out the prior. Then add the right rows to a new archive."
            )
        if stored:
            remedy = "choose another path" if self.archive.path else "make a new target"
            raise ValueError(
                f"The archive {self.archive.path or 'in memory'} is of another model: {found}. If "
                f"the model or its data have changed, {remedy}. If it is random, pass noisy=True."
            )
        raise ValueError(
            f"The simulator is stochastic: called twice, {found}. Fix its seed, or pass noisy=True."
        )

    def watch(self, calls: Calls, evaluation: Evaluation) -> None:
        if evaluation.status in LOST:
            self._lose(evaluation)
            return
        self._num_returned += 1
        self._failure = self._failure or evaluation.message
        if evaluation.status == "ok":
            self._see(evaluation)
            if self._owes_repeat:
                self._owes_repeat = False
                calls.repeat(evaluation, partial(self._judge, evaluation, stored=False))

    def explain(self, error: BaseException) -> None:
        """If every call has failed, that is the likely cause of `error`, and may be a mere bug."""
        if self._failure and not self._seen_result:
            error.add_note(f"No call has succeeded. The first failed with: {self._failure}")

    def _see(self, evaluation: Evaluation) -> None:
        if not self._seen_result and (first_result := self._first_result()):
            first_result(evaluation)
            self._seen_result = True

    def _lose(self, evaluation: Evaluation) -> None:
        self.num_lost += 1
        if not self.loss:
            how = "died" if evaluation.status == "died" else "timed out"
            detail = f" ({evaluation.message.rstrip('.')})" if evaluation.message else ""
            self.loss = f"The first {how} at {describe(evaluation.point)}{detail}."
        if self.num_lost >= _HOPELESS and not self._num_returned:
            raise RuntimeError(
                f"None of the first {self.num_lost} calls came back. {self.loss} Raise "
                "`timeout`, or try the function on its own at that point."
            )

    def evaluate(
        self, points: Mapping[str, np.ndarray], open_calls: Callable[[], Calls], *, shared: bool
    ) -> list[Evaluation]:
        """The result at each row of `points`. A noise-free point is paid for once."""
        count = len(next(iter(points.values())))
        self.latest = []
        if not count:
            return []
        if shared or self.reader.simulates:
            self.num_charged += self.check(open_calls, shared=shared)
        if self.reader.noisy or not (shared or self.reader.simulates):
            with open_calls() as calls:
                self.latest = calls.map(points, self.spare)
            self.num_charged += count
            return self.latest
        keys = [row.tobytes() for row in self.reader.layout.pack(points, (count,))]
        known = self._known(keys, 0 if shared else self.start)
        rows = list({key: row for row, key in enumerate(keys) if key not in known}.values())
        if rows:
            with open_calls() as calls:
                fresh = calls.map({name: array[rows] for name, array in points.items()}, self.spare)
            known.update((keys[row], found) for row, found in zip(rows, fresh, strict=True))
            self.num_charged += len(rows)
        self.latest = [known[key] for key in keys]
        return self.latest

    def _known(self, keys: list[bytes], start: int) -> dict[bytes, Evaluation]:
        known, wanted = {}, self.reader.derived_shapes.keys()
        for key, (row, found) in self.archive._find(keys, start).items():
            if (key, None) in self.spare.kept:
                continue  # it is charged as a call, when its turn comes
            has_mass = found.status == "ok" and found.value != -math.inf
            if has_mass and row < self.start and not all(_has(found, name) for name in wanted):
                continue
            known[key] = found
            if row in self._replayed and row not in self._counted:
                self._counted.add(row)
                self.num_charged += 1
        return known

    def derived(self) -> dict[str, np.ndarray]:
        """The derived quantities of `latest`, each `[C, ...]`, with NaN where there are none."""
        columns = {}
        for name, shape in self.reader.derived_shapes.items():
            column = columns[name] = np.full((len(self.latest), *shape), math.nan)
            for row, evaluation in enumerate(self.latest):
                column[row] = evaluation.derived.get(name, math.nan)
        return columns


def _has(evaluation: Evaluation, name: str) -> bool:
    return name in evaluation.derived and not np.isnan(evaluation.derived[name]).all()


def _difference(first: Evaluation, second: Evaluation) -> str | None:
    """In words, how two evaluations of one point differ; None if only by rounding."""
    if second.status != "ok":
        return f"it first succeeded, and then failed ({second.message or 'NaN'})"
    if first.outputs is None or second.outputs is None:
        # Large constant terms are common, so far less is allowed for the size of the value.
        if math.isclose(first.value, second.value, rel_tol=1e-9, abs_tol=_VALUE_TOLERANCE):
            return None
        return f"the log likelihood was {first.value!r}, and is now {second.value!r}"
    size = np.abs(first.outputs)
    allowed = _RELATIVE_TOLERANCE * (size + 1e-4 * np.median(size)) + 1e-14 * size.max()
    excess = np.abs(first.outputs - second.outputs) - allowed
    worst = excess.argmax()
    if excess[worst] <= 0:
        return None
    return f"output {worst} was first {first.outputs[worst]:.8g}, then {second.outputs[worst]:.8g}"
