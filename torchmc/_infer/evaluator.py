"""Asking for evaluations without waiting for them, within a budget, and keeping the answers."""

import math
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc._engine.derivatives import Derivatives, Gradients, evaluate
from torchmc._engine.evaluated import Evaluated, fingerprints, joined
from torchmc._engine.model import Model
from torchmc._evaluations.changes import Reading, choose, num_repeats
from torchmc._evaluations.layout import Layout
from torchmc._run.recheck import check_same_readings
from torchmc._targets.in_torch import Autograd

# A point that has been through a file, or another processor, comes back within this distance.
_SAME = 1e-8
_MAX_PARTS = 16


class Ticket:
    """A batch of points that have been asked for.

    Attributes:
        answer: The results, once all are in; NaN where a call was lost or never made.
        stored: `[N]`, the row of the table that already holds each point, or -1.
        skipped: The rows that were never evaluated, for want of budget or time.
        remembered: Whether the results go into the table.
    """

    def __init__(self, points: Tensor, stored: Tensor, remembered: bool = True) -> None:
        self.points, self.stored, self.remembered = points, stored, remembered
        self.skipped: list[int] = []
        self.answer: Evaluated | None = None


class Evaluator:
    """Sends points to a torch target, a ticket at a time, and gathers every result in one table.

    Attributes:
        spent: The calls made or under way.
    """

    def __init__(self, model: Model, limit: int) -> None:
        self.model, self.limit, self.spent = model, limit, 0
        model.derivatives = self._derivatives()
        self._parts: list[Evaluated] = []
        self._waiting: deque[Ticket] = deque()
        self._index: tuple[Tensor, Tensor] | None = None
        self._slow = model.slow  # the model's may yet become fewer

    def _derivatives(self) -> Derivatives | None:
        """Those that its calls may bring."""
        target = self.model.density.target
        return None if target.noisy or target._differentiable is False else Gradients(Autograd())

    @property
    def left(self) -> int:
        return max(self.limit - self.spent, 0)

    @property
    def num_workers(self) -> int:
        return 1

    @property
    def num_pending(self) -> int:
        """What has been asked for and not yet collected."""
        return len(self._waiting)

    @property
    def num_finished(self) -> int:
        return self.spent

    @property
    def seconds_per_call(self) -> float:
        return 0.0

    @property
    def is_empty(self) -> bool:
        return not self._parts

    @property
    def has_mass(self) -> bool:
        """Whether any point has had density."""
        return not self.is_empty and bool(self.table.log_density.isfinite().any())

    @property
    def table(self) -> Evaluated:
        """Every answer so far, in the order in which they came. There must be one."""
        if len(self._parts) > 1:
            self._parts = [joined(self._parts)]
        return self._parts[0]

    def begin(self) -> Evaluated | None:
        """Start a fresh run, and return what earlier ones have left."""
        return None

    def request(self, points: Tensor, *, remembered: bool = True) -> Ticket:
        """Ask for `points` `[N, D]`. Those that the budget cannot pay for are skipped."""
        ticket = Ticket(points, self._find(points), remembered)
        self._send(ticket, (ticket.stored < 0).nonzero()[:, 0])
        return ticket

    def answered(self, points: Tensor) -> Generator[None, None, Evaluated]:
        """Ask for `points`, and yield until the answer is in."""
        ticket = self.request(points)
        while ticket.answer is None:
            yield
        return ticket.answer

    def served(self, asking: Generator[Tensor, Evaluated, None]) -> Generator[None, None, bool]:
        """Answer each batch that `asking` yields. False if the budget ends before it does."""
        with suppress(StopIteration):
            ticket = self.request(next(asking))
            while True:
                while ticket.answer is None:
                    yield
                if ticket.skipped:
                    return False
                ticket = self.request(asking.send(ticket.answer))
        return True

    def collect(self, timeout: float) -> None:
        """Take in results until a ticket is complete, or a worker is free, or for a moment."""
        if self._waiting:
            ticket = self._waiting[0]
            rows = (ticket.stored < 0).nonzero()[:, 0]
            rows, ticket.skipped = rows[: self.left], rows[self.left :].tolist()
            self._answer(ticket, rows, self._evaluate(ticket.points[rows]) if len(rows) else None)
            self._waiting.popleft()

    def withdraw(self) -> None:
        """Take back the calls that have not begun."""
        self._waiting.clear()

    def drain(self) -> None:
        """Begin no more calls, and wait for those that are under way."""
        self.withdraw()
        while self.num_pending:
            self.collect(math.inf)

    def require_mass(self) -> None:
        """Refuse to answer if no point has had any density."""
        if not self.has_mass:
            example = self.model.position(
                self.model.draw_prior(1) if self.is_empty else self.table.points
            )
            raise ValueError(
                f"None of {self.spent:,} evaluations had any density: each failed, or gave -inf or "
                f"NaN, as at {self.model.space.describe(example[0])}. Check the model there, pass "
                "a good point as `init`, or raise max_evaluations."
            )

    def _send(self, ticket: Ticket, rows: Tensor) -> None:
        if len(rows):
            self._waiting.append(ticket)
        else:
            self._answer(ticket, rows, None)

    def _evaluate(self, points: Tensor) -> Evaluated:
        model, tally = self.model, self.model.density.tally
        before, autograd = tally.num_evaluations, model.derivatives and model.derivatives.autograd
        call = partial(evaluate, model.density, model.coordinates, points, joint=model.joint)
        found = None
        if autograd and autograd.is_on and self.left >= 2 * len(points):  # a failure costs a call
            found = autograd.attempt(partial(call, grad=True))
            self.spent += 0 if found else len(points)
        values, gradients = found or call(grad=False)
        self.spent += min(len(points), tally.num_evaluations - before)
        model.density.raise_on_infinite()
        return model.scored(points, values[:, None], points[:, :0])._replace(derivatives=gradients)

    def _answer(self, ticket: Ticket, rows: Tensor, fresh: Evaluated | None) -> None:
        """Complete `ticket`, given the `fresh` results of its `rows`."""
        points = ticket.points
        if fresh is not None:
            if ticket.remembered:
                self._remember(fresh)
            if len(rows) == len(points):
                ticket.answer = fresh
                return
        blank = torch.full_like(points[:1, :1], math.nan)
        parts, places = [Evaluated(points[:1], blank[0], blank, blank[:, :0])], [rows]
        if fresh is not None:
            parts.append(fresh)
        if len(known := (ticket.stored >= 0).nonzero()[:, 0]):
            stored = self.table.take(ticket.stored[known])
            if self.model.has_outputs:  # the fast parameters may differ
                again = self.model.scored(points[known], stored.outputs, stored.derived)
                stored = again._replace(derivatives=stored.derivatives)
            parts.append(stored)
            places.append(known)
        order, answered = torch.zeros_like(ticket.stored), torch.cat(places)
        order[answered] = 1 + torch.arange(len(answered), device=order.device)
        ticket.answer = joined(parts).take(order)._replace(points=points)

    def _remember(self, rows: Evaluated) -> None:
        known = ~rows.log_density.isnan()
        if known.any():
            self._parts.append(rows if known.all() else rows.take(known))

    def _index_table(self) -> None:
        """From now on, a point that the table holds at present is not paid for again."""
        if not self.is_empty:
            self._index = fingerprints(self.table.points, self._slow).sort()

    def _find(self, points: Tensor) -> Tensor:
        if self._index is None:
            return torch.full((len(points),), -1, device=points.device)
        (keys, order), slow = self._index, self._slow
        wanted = fingerprints(points, slow)
        above = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
        below = (above - 1).clamp(min=0)
        rows = order[torch.where(keys[above] - wanted < wanted - keys[below], above, below)]
        same = (self._parts[0].points[rows] - points)[:, slow].abs().amax(1) < _SAME
        return rows.where(same, -1)

    def pack(self, *, clean: bool) -> dict[str, Any]:
        """The arguments of `resume`. If `clean`, the run makes no further call."""
        if len(self._parts) > _MAX_PARTS:
            self._parts[1:] = [joined(self._parts[1:])]
        table, derivatives = [part._asdict() for part in self._parts], self.model.derivatives
        saved = {"spent": self.num_finished, "table": table, "archive": None}
        return saved | {"verified": derivatives and derivatives.is_right}

    def resume(
        self,
        path: Path,
        spent: int,
        table: list[dict[str, Tensor]],
        archive: Any,
        verified: bool | None = None,
    ) -> None:
        """Go on from `pack`, or refuse if some repeated points show that the model has changed."""
        if self.model.derivatives and verified is not None:
            self.model.derivatives.settle(verified)
        self._parts = [Evaluated(**part) for part in table]
        if not self.is_empty and not self.model.noisy:
            self._recheck(path, (archive or {}).get("inherited", 0))
        self._index_table()
        spent += self._catch_up(archive)
        # The repeats are paid for out of the budget, if any is left.
        self.spent = max(spent, min(spent + self.spent, self.limit))

    def _recheck(self, path: Path, inherited: int) -> None:
        """Of the table's first rows, which came from an archive, only the best is repeated."""
        model, table = self.model, self.table
        made = torch.arange(len(table.points), device=table.points.device) >= inherited
        made[table.log_density.argmax()] = True
        table = table.take(made & model.log_prior(table.points).isfinite())
        count = num_repeats(len(self.table.points))
        rows = table.take(choose(table.points, table.log_density, count))  # type: ignore[arg-type]
        names = self._derived_layout(rows.derived.shape[1])

        def again(some: list[int]) -> list[Reading | None]:
            return self._readings(self._repeat(rows.take(some)), names)  # type: ignore[arg-type]

        stored: Any = self._readings(rows, names)
        check_same_readings(path, model.density, model.position(rows.points), stored, again)

    def _readings(self, rows: Evaluated, names: Layout) -> list[Reading | None]:
        _, values, outputs, derived = (part.numpy(force=True) for part in rows[:4])
        known = names.unpack(derived) if derived.shape[1] >= names.size else {}
        return [
            None
            if math.isnan(value)
            else Reading(
                value,
                outputs[row] if self.model.has_outputs else None,
                {name: part[row] for name, part in known.items()},
            )
            for row, value in enumerate(values.tolist())
        ]

    def _derived_layout(self, width: int) -> Layout:
        """The names of the table's first `width` derived columns."""
        return Layout()

    def _repeat(self, rows: Evaluated) -> Evaluated:
        return self._evaluate(rows.points)

    def _catch_up(self, archive: Any) -> int:
        """Take in the calls that a killed run made after its last save, and count them."""
        return 0
