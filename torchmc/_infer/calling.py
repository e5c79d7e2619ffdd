"""Evaluations of a costly target: one call at a time, on its workers, and through its archive."""

import math
import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._engine.derivatives import Derivatives, Jacobians
from torchmc._engine.evaluated import Evaluated, joined
from torchmc._engine.model import Model
from torchmc._evaluations.evaluation import LOST, Evaluation
from torchmc._evaluations.layout import Layout
from torchmc._evaluations.reader import MOST_ARCHIVED, MOST_HELD
from torchmc._infer.evaluator import Evaluator, Ticket
from torchmc._targets.costly import CostlyTarget

# How long `collect` goes on with quick calls, or waits for a slow one.
_COLLECT_SECONDS = 0.1
# The newest evaluations of an archive that are read: so many rows, or numbers if that is less.
_STORED_ROWS, _STORED_NUMBERS = 40_000, 2**25
# A surrogate of this many outputs takes some 2 GB, and minutes. Both grow in proportion.
_MOST_LEARNED = 20_000
# Where a run without a budget gives up. Tempering or nested sampling would do as well by then.
_MOST_EVALUATIONS = 200_000


def open_evaluator(model: Model, budget: int | None, stack: ExitStack) -> Evaluator:
    """The evaluator for `model`. Its workers stay open as long as `stack` does."""
    target, limit = model.density.target, budget or _MOST_EVALUATIONS
    # A subclass with a `forward` of its own must be evaluated through that.
    if isinstance(target, CostlyTarget) and type(target).forward is CostlyTarget.forward:
        return CallingEvaluator(model, limit, target, stack)
    return Evaluator(model, limit)


class _Order:
    """The calls of one ticket.

    Attributes:
        missing: How many have not come back.
        calls: Those that have, by row.
        scored: The same for those whose outputs were too many to hold until the last is in.
    """

    def __init__(self, ticket: Ticket, missing: int) -> None:
        self.ticket, self.missing = ticket, missing
        self.calls: dict[int, Evaluation] = {}
        self.scored: dict[int, Evaluated] = {}


class CallingEvaluator(Evaluator):
    """Each call is archived as it returns, also while the caller is busy with a fit."""

    def __init__(self, model: Model, limit: int, target: CostlyTarget, stack: ExitStack) -> None:
        super().__init__(model, limit)
        stack.enter_context(target._running())
        self.target, self._calls = target, stack.enter_context(target._calls())
        self._seconds, self._num_timed = 0.0, 0
        self._first_row, self._inherited = len(target.archive), 0
        ledger = target._ledger
        self._archive, self._audit = ledger.archive, ledger.audit
        # Added to the rows that the run has written, this gives the calls that it has finished.
        self._offset = -self._archive.num_written
        self._audit.max_evaluations, self._audit.pay = limit, self._pay
        stack.callback(setattr, self._audit, "pay", None)
        self._most_learned = MOST_HELD
        if model.simulator and model.may_learn_values:
            self._most_learned = _MOST_LEARNED
            ledger.reader.most_outputs = MOST_ARCHIVED
            stack.callback(setattr, ledger.reader, "most_outputs", MOST_HELD)
            self._expect(self._archive._layout("outputs").size)

    def _expect(self, num_outputs: int) -> None:
        """Of too many outputs, the table keeps the log likelihood, and that is what is learned."""
        if num_outputs > self._most_learned and self.model.has_outputs:
            self.model.learn_values()
            self._slow = self.model.slow

    def _derivatives(self) -> Derivatives | None:
        simulator = self.model.simulator
        return Jacobians(simulator) if simulator and simulator._differentiates else None

    def _keyed(self, rows: Evaluated, keys: Iterable[np.ndarray]) -> Evaluated:
        """With the points as the archive holds them, by which it finds their Jacobians."""
        if self.model.derivatives is None:
            return rows
        return rows._replace(derivatives=torch.from_numpy(np.stack(list(keys))).to(rows.points))

    def _pay(self) -> bool:
        """Take a repeated call out of the budget, in place of a queued one if need be."""
        if not self.left:
            self.withdraw(1)
        if paid := self.left > 0:
            self.spent += 1
        return paid

    @property
    def num_workers(self) -> int:
        return self._calls.num_workers

    @property
    def num_pending(self) -> int:
        return self._calls.num_pending

    @property
    def num_finished(self) -> int:
        return min(self.spent, self._archive.num_written + self._offset)

    @property
    def seconds_per_call(self) -> float:
        return self._seconds / max(self._num_timed, 1)

    def begin(self) -> Evaluated | None:
        # With a single evaluation to spend, it is not spent on a check.
        self.spent += self.target._check_archive() if self.limit > 1 else 0
        if not self.target._reuses or (rows := self._read(0)) is None:
            return None
        self._remember(rows)
        self._inherited = len(rows.points)
        # An earlier noisy value is no fresh estimate.
        if not self.model.noisy:
            self._index_table()
        return rows

    def _read(self, start: int) -> Evaluated | None:
        """The archive's rows from `start` on that lie inside the prior and are not in the table."""
        archive, parts = self.target.archive, []
        size = self.model.dim + archive._layout("outputs").size * self.model.has_outputs
        start = max(start, len(archive) - min(_STORED_ROWS, _STORED_NUMBERS // size))
        for columns in archive._chunks(start):
            points = self.model.points_of(columns.points)
            answered = torch.from_numpy(np.isin(columns.status, ("ok", "failed")))
            rows = answered.to(points.device) & points.isfinite().all(1) & (self._find(points) < 0)
            if rows.any():
                results = columns.values[:, None] if columns.outputs is None else columns.outputs
                derived = archive._layout("derived").pack(columns.derived, (len(points),))
                arrays = (torch.from_numpy(part).to(points)[rows] for part in (results, derived))
                keys = archive._layout("points").pack(columns.points, (len(points),))
                found = self._keyed(
                    self.model.scored(points[rows], *arrays), keys[rows.cpu().numpy()]
                )
                parts.append(self.model.with_best_fast(found))
        return joined(parts) if parts else None

    def _send(self, ticket: Ticket, rows: Tensor) -> None:
        arrays = self.target._on_host(self.model.values(ticket.points))
        inside = self.model.log_prior(ticket.points)[rows].isfinite()
        wanted = rows[inside].tolist()
        sent, ticket.skipped = wanted[: self.left], wanted[self.left :]
        order = _Order(ticket, len(sent))
        self.spent += len(sent)
        self._calls.submit({k: v[sent] for k, v in arrays.items()}, [(order, row) for row in sent])
        self._settle(order)

    def collect(self, timeout: float) -> None:
        deadline = time.monotonic() + min(timeout, _COLLECT_SECONDS)
        while self._calls.num_pending:
            settled = False
            for (order, row), evaluation in self._calls.collect(timeout=_COLLECT_SECONDS):
                order.missing -= 1
                if evaluation.outputs is not None and evaluation.outputs.size > self._most_learned:
                    order.scored[row] = self._tabulate(order.ticket.points[[row]], [evaluation])
                else:
                    order.calls[row] = evaluation
                if math.isfinite(evaluation.seconds):
                    self._seconds += evaluation.seconds
                    self._num_timed += 1
                settled |= self._settle(order)
            if settled or self.num_workers > 1 or time.monotonic() >= deadline:
                return

    def withdraw(self, count: int | None = None) -> None:
        for order, row in self._calls.withdraw(count):
            order.ticket.skipped.append(row)
            order.missing -= 1
            self.spent -= 1
            self._settle(order)

    def _settle(self, order: _Order) -> bool:
        """Answer the ticket if its last call is in. A point outside the prior counts as failed."""
        if order.missing:
            return False
        ticket, parts = order.ticket, list(order.scored.values())
        wanted = ticket.stored < 0
        wanted[[*ticket.skipped, *order.scored]] = False
        if rest := wanted.nonzero()[:, 0].tolist():
            parts.append(self._tabulate(ticket.points[rest], [order.calls.get(r) for r in rest]))
        rows, places = ticket.stored.new_tensor([*order.scored, *rest]).sort()
        self._answer(ticket, rows, joined(parts).take(places) if parts else None)
        return True

    def _tabulate(self, points: Tensor, calls: list[Evaluation | None]) -> Evaluated:
        good = {row: call for row, call in enumerate(calls) if call and call.status == "ok"}
        found: Any = [
            call.value if call.outputs is None else call.outputs for call in good.values()
        ]
        results = np.full((len(calls), np.size(found[0]) if found else 1), math.nan)
        results[list(good)] = np.reshape(found, (len(found), results.shape[1]))
        self._expect(results.shape[1])
        derived = np.empty((len(calls), 0))
        if any(call.derived for call in good.values()):
            layout = self.target.archive._layout("derived")
            derived = np.stack([layout.pack(call.derived if call else {}) for call in calls])
        lost = [row for row, call in enumerate(calls) if call and call.status in LOST]
        if not self.target._simulates:
            self._note_faults(
                points, [c.value if c and c.status not in LOST else 0.0 for c in calls]
            )
        rows = self.model.scored(
            points, *(torch.from_numpy(a).to(points) for a in (results, derived))
        )
        if lost:
            rows.log_density[lost] = math.nan
        blank = np.full(self.target._ledger.reader.layout.size, math.nan)
        return self._keyed(rows, (np.frombuffer(call.key) if call else blank for call in calls))

    def _note_faults(self, points: Tensor, values: list[float]) -> None:
        """Count a black box's NaN for the closing warning, and raise on its `+inf`."""
        if not all(value < math.inf for value in values):
            position, density = self.model.position(points), self.model.density
            density.tally.note(position, position.new_tensor(values))
            density.raise_on_infinite()

    def pack(self, *, clean: bool) -> dict[str, Any]:
        rows, written = self._archive.position()
        place = {"first_row": self._first_row, "rows": rows, "inherited": self._inherited}
        return super().pack(clean=clean) | {
            "spent": self.spent if clean else min(self.spent, written + self._offset),
            "archive": {**place, "clean": clean},
        }

    def _derived_layout(self, width: int) -> Layout:
        layout = self._archive._layout("derived")
        if layout.size < width:  # the archive that named them is gone
            return Layout((f"number {column}", ()) for column in range(width))
        return Layout((k, v) for k, v in layout.shapes.items() if layout.columns[k].stop <= width)

    def _repeat(self, rows: Evaluated) -> Evaluated:
        arrays = self.target._on_host(self.model.values(rows.points))
        calls: list[Any] = self._audit.call(arrays, self.target._calls)
        self.spent += len(calls)
        now = self._tabulate(rows.points, calls)
        if not self.model.has_outputs or now.outputs.shape != rows.outputs.shape:
            return now
        # The outputs tell of the simulator, and the old ones scored anew of the likelihood. So a
        # solver's small errors are not magnified into a change of the density.
        rescored = self.model.scored(rows.points, rows.outputs, rows.derived).log_density
        both = now.log_density.isfinite() & rows.log_density.isfinite()
        return now._replace(log_density=rescored.where(both, now.log_density))

    def _catch_up(self, archive: Any) -> int:
        length, self._inherited = self._first_row, archive.get("inherited", 0)
        unsaved = sum(row < length for row in self._archive.own_rows(archive["rows"]))
        self.spent += self.target._check_archive()
        self._first_row = min(archive["first_row"], length)
        if (rows := self._read(self._first_row)) is not None:
            self._remember(rows)
            self._index_table()
        return unsaved

    def resume(self, *args: Any, **saved: Any) -> None:
        super().resume(*args, **saved)
        self._offset = self.spent - self._archive.num_written
