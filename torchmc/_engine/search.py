"""The search for modes: multistart, with a bound on the basins that it may have missed.

Every draw from the prior is a start, but only those that stand out are followed.
"""

import math
from collections.abc import Callable, Generator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._engine.crossover import crossed
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.model import Model
from torchmc._engine.optimiser import Asking, Optimiser, Optimum, Runs, barrier
from torchmc._engine.probing import probe
from torchmc._engine.starts import above_optima, above_regression, isolation, spread
from torchmc._engine.structure import Structure
from torchmc._engine.verifying import FIRST_DRAWS, verify

# A mode matters if Laplace's method gives it no less than this many nats below the largest mass.
_NEGLIGIBLE = 8.0
# Within this many, it holds enough to move a probability, and is reason to look for more.
_SIZEABLE = 3.5
# The starts that bound a missed basin at 5% of the prior, and at 0.2%.
_LEAST_STARTS, _MANY_STARTS = 60, 1500
# The fewest and the most runs in a row that must find no sizeable mode. Short runs get up to twice
# the most, as far as they take no more than this many iterations.
_PATIENCE, _PATIENT_ITERATIONS = (4, 25), 220
# The fewest where the outputs fall into blocks. Runs are then cheap, and crossed starts are alike.
_BLOCK_PATIENCE = 16
# A run stops when an iteration gains less than this many nats, or this share of what it lacks.
_PRECISION, _HOPELESS = 0.1, 0.02
_MOST_ITERATIONS, _MOST_AT_ONCE = 30, 16
# An optimum whose curvature is under this in every slow direction has only the prior's.
_PLATEAU, _PLATEAU_WORTH = 1.2, 4
# No more starts are drawn when there are fewer calls than this for each.
CALLS_PER_START = 3
_MISS_RATE = 0.05


class Search:
    """Asks for points through its generators, which the caller may drop at any batch.

    Args:
        table: Gives every evaluation so far.
        bound: The `unsearched` to reach; None to choose it by what is found, and 1 for no search.

    Attributes:
        starts: `[N, D]`, evaluated points that may begin a run.
        heights: `[N]`, their log densities; `-inf` once they have begun one.
        urgent: `[N]` bool, the starts that go first.
        num_drawn: The starts that were drawn from the prior, unselected.
        num_quiet: The runs since the last that found a mode that matters.
    """

    def __init__(self, model: Model, table: Callable[[], Evaluated], bound: float | None) -> None:
        self.model, self._table, self._bound = model, table, bound
        empty = model.coordinates.centre[None][:0]
        self.starts, self.heights, self.urgent = empty, empty[:, 0], empty[:, 0].bool()
        self.optima: list[Optimum] = []
        self.num_drawn = self.num_runs = self.num_iterations = self.num_quiet = 0
        self._num_asked, self._residuals = 0, empty[:, 0]

    @property
    def modes(self) -> list[Optimum]:
        """The optima that may hold mass, largest first."""
        return self._within(_NEGLIGIBLE)

    def _within(self, nats: float) -> list[Optimum]:
        masses = [optimum.log_mass for optimum in self.optima]
        order = sorted(range(len(masses)), key=lambda i: -masses[i])
        return [self.optima[i] for i in order if masses[i] > masses[order[0]] - nats]

    @property
    def unsearched(self) -> float:
        """The largest share of the prior that all starts could have missed, at 95%."""
        return 1 - _MISS_RATE ** (1 / self.num_drawn) if self.is_settled and self._looks else 1.0

    @property
    def is_settled(self) -> bool:
        """Whether the least was done that an answer needs, where the budget allows no more."""
        if self.model.noisy or self._bound == 1:
            return True
        confirmed = self._is_confirmed and self.num_quiet >= _PATIENCE[1] // 2
        asked = _LEAST_STARTS if self._bound is None else self._starts_wanted
        return (
            bool(self.optima)
            and self.num_drawn >= asked
            and (confirmed or not (self._runs_wanted and self.heights.isfinite().any()))
        )

    @property
    def _looks(self) -> bool:
        return self._bound != 1 and not self.model.noisy

    @property
    def _ruggedness(self) -> float:
        """The number of optima. One on a plateau says nothing of the rest, and counts for more."""
        slow = self.model.slow
        curvatures = [
            torch.linalg.eigvalsh(o.precision[slow][:, slow])[-1] for o in self.optima[:1]
        ]
        # The optima of independent blocks multiply, and every start is one for each block.
        count = max(len(self.optima), 1) ** (
            1 / (self.model.blocks.num_blocks if self.model.blocks else 1)
        )
        return count + _PLATEAU_WORTH * any(c < _PLATEAU for c in curvatures)

    @property
    def _starts_wanted(self) -> int:
        least = self.model.usual_starts
        if self._bound == 1:
            return self.model.least_design
        asked = math.log(_MISS_RATE) / math.log1p(-self._bound) if self._bound else 0
        # A second optimum, even a low one, makes a third likely.
        count = self._ruggedness
        usual = min(least * count**1.3, _MANY_STARTS + 75 * min(count, 25))
        # Stored evaluations serve as starts, though they add nothing to the bound.
        return math.ceil(
            max(asked, usual - max(len(self.starts) - self.num_drawn, 0), _LEAST_STARTS)
        )

    @property
    def _runs_wanted(self) -> int:
        if self.model.noisy:
            return 0
        # Long runs show a model that is far from linear, where starts are hard to tell apart.
        length = self.num_iterations / max(self.num_runs, 1)
        # Starts are of use only as far as they are followed, so runs get as many calls as they did.
        # Idle workers' surplus does not count: longer waits would bring more of it, and so on.
        paid = min(self.num_drawn, self._starts_wanted)
        matching = paid / (max(length, 1) * (len(self.model.slow) + 2))
        length /= 1 if self.model.has_outputs else len(self.model.slow)
        most = min(max(_PATIENT_ITERATIONS / max(length, 1), _PATIENCE[1]), 2 * _PATIENCE[1])
        least = _BLOCK_PATIENCE if self.model.blocks else _PATIENCE[0]
        patience = round(min(max(least, length) + 3 * (self._ruggedness - 1), most))
        patience = max(patience, round(min(matching, 2 * _PATIENCE[1])) * bool(self.num_runs))
        # A mode that was reached only once hints at others that were not reached (Good, 1953).
        patience *= self._looks * (1 if self._is_confirmed else 3)
        return max(patience - self.num_quiet, int(self.urgent.sum()), not self.optima)

    @property
    def _is_confirmed(self) -> bool:
        return all(mode.hits > 1 for mode in self._within(_SIZEABLE))

    def offer(self, rows: Evaluated, *, urgent: bool = False, drawn: bool = False) -> None:
        """Take `rows` as starts. Those `drawn` from the prior count towards the bound."""
        self.num_drawn += drawn * int((~rows.log_density.isnan()).sum())
        if len(rows.points) > _MANY_STARTS and not drawn:
            rows = rows.take(rows.log_density.nan_to_num(-math.inf).topk(_MANY_STARTS).indices)
        rows = self.model.with_best_fast(rows)
        rows = rows.take(rows.log_density.isfinite())
        self.starts = torch.cat([self.starts, rows.points])
        self.heights = torch.cat([self.heights, rows.log_density])
        self.urgent = torch.cat([self.urgent, torch.full_like(rows.log_density, urgent).bool()])

    def notice(self, rows: Evaluated) -> bool:
        """Whether the best of `rows` is higher than every optimum. If so, it is the next start."""
        if not self.optima or self.urgent.any():
            return bool(self.urgent.any())
        value, row = (rows.log_density + barrier(self.model, rows.points)).max(0)
        if higher := value.item() > max(optimum.value for optimum in self.optima) + 2:
            self.offer(rows.take(row[None]), urgent=True)
        return higher

    def draw(self, count: int) -> Asking:
        """Evaluate `count` more starts from the prior."""
        self.offer((yield spread(self.model, count, self._num_asked)), drawn=True)
        self._num_asked += count

    def run(self, room: Callable[[], float], width: int = 1) -> Asking:
        """Draw and optimise until nothing new turns up.

        Args:
            room: How many more calls may be begun.
            width: How many calls can run at once.
        """
        runs: Runs | None = None
        while True:
            busy = 0 if runs is None else len(runs.points)
            if room() >= 1 and len(self.starts):
                yield from verify(self.model, self._table)
            if room() >= 1 and (count := self._draws_wanted(room(), busy)):
                if self.model.derivatives and not self.num_drawn:  # they are verified early
                    count = min(count, max(FIRST_DRAWS, width))
                yield from self.draw(count)
                continue
            if len(self.starts):
                yield from probe(self.model, self._table)
            # Runs go in step, which shares their own work, but each learns from those before it.
            most = min(max(1, self.num_runs, width // len(self.model.slow)), _MOST_AT_ONCE + width)
            count = min(min(self._runs_wanted, most) - busy, int(self.heights.isfinite().sum()))
            if room() >= 1 and count > 0:
                rows, table = self._choose(count), self._table()
                if not busy:
                    optimiser = Optimiser(self.model, table.outputs, _PRECISION)
                starts = self._rows(table, rows)
                if self.model.blocks:
                    starts = yield from crossed(self.model, starts, self._rows(table, slice(None)))
                runs = optimiser.begin(starts.points, starts, runs)
                self.heights[rows], self.urgent[rows] = -math.inf, False
            if runs is None:
                return
            runs = yield from self._advance(optimiser, runs, room)

    def _rows(self, table: Evaluated, some: Tensor | slice) -> Evaluated:
        """Those of `some` starts, with the fast parameters that suit them."""
        rows = table.take(table.find(self.starts[some], self.model.slow))
        return rows._replace(points=self.starts[some], log_density=self.heights[some])

    def _draws_wanted(self, room: float, busy: int) -> int:
        count = self._starts_wanted - self.num_drawn
        if not (busy or self.optima or self.heights.isfinite().any()):  # nothing has had density
            count = max(count, self.num_drawn // 2, 1)
        elif self._bound is None:
            # Further starts are of no use without the calls to follow some of them.
            count = min(count, int(room - 2 * self.num_drawn) // CALLS_PER_START)
            count = max(count * (count > self.num_drawn // 4), _LEAST_STARTS - self.num_drawn)
        return int(min(max(count, 0), room))

    def _choose(self, count: int) -> Tensor:
        """The rows of `count` starts: the urgent, then two surprising for each isolated."""
        open_rows = self.heights.isfinite().nonzero()[:, 0]
        chosen = self.urgent.nonzero()[:, 0].tolist()
        rankings = [self._isolated(open_rows).tolist()]
        if self.optima and len(chosen) < count:
            rankings.append(self._surprising(open_rows).tolist())
        for turn in range(self.num_runs + len(chosen), self.num_runs + count):
            ranking = rankings[-1 if turn % 3 else 0] + open_rows.tolist()
            chosen.append(next(row for row in ranking if row not in chosen))
        return open_rows.new_tensor(chosen[:count])

    def _isolated(self, rows: Tensor) -> Tensor:
        """The best tenth of `rows`, by their distance to a better start or an optimum."""
        rows = rows[self.heights[rows].argsort(descending=True)[: len(rows) // 10 + 1]]
        ends = [optimum.point[None] for optimum in self.optima]
        others = torch.cat([*ends, self.starts[~self.heights.isfinite()]])
        gaps = isolation(self.model, self.starts[rows], others)
        # The best start of all stands out, however near it is to another.
        gaps[0] += math.inf if self.num_runs % 6 == 0 else 0
        return rows[gaps.argsort(descending=True)]

    def _surprising(self, rows: Tensor) -> Tensor:
        """`rows`, by how far they lie above what the optima and the other starts predict."""
        known = self.model, self.starts[rows], self.heights[rows], self.optima
        if len(self._residuals) < len(self.starts) * 0.8:
            self._residuals = torch.zeros_like(self.heights).index_put_(
                (rows,), above_regression(*known)
            )
        residuals = pad(self._residuals, (0, len(self.starts) - len(self._residuals)))[rows]
        excess = above_optima(*known)
        # Where the optima explain less than the regression does, a start must stand out from both.
        if not (excess - excess.median()).abs().mean() < residuals.abs().mean():
            excess = excess.minimum(residuals)
        return rows[excess.nan_to_num(0.0).argsort(descending=True)]

    def _advance(
        self, optimiser: Optimiser, runs: Runs, room: Callable[[], float]
    ) -> Generator[Tensor, Evaluated, Runs | None]:
        """One iteration. Returns the runs that go on."""
        model, before, gained = self.model, runs.points.clone(), runs.gains.clone()
        yield from optimiser.advance(runs)
        best = max([runs.values.max().item(), *(optimum.value for optimum in self.optima)])
        lack = best - runs.values
        slow = runs.gains.maximum(gained) < _PRECISION + _HOPELESS * lack
        spent = (runs.ages > _MOST_ITERATIONS + 3 * model.dim) | (room() < 1)
        stopped = slow | (runs.gains < _PRECISION / 10) | spent
        going = torch.ones_like(stopped)
        for row in going.nonzero()[:, 0]:
            if (index := self._known(before[row], runs, row)) is None:
                if not stopped[row]:
                    continue
                index = yield from self._linked(runs, row)
                unsure = not (model.has_outputs or runs.measured[row] or spent[row])
                if index is None and unsure and lack[row] < _NEGLIGIBLE + 2 * model.dim:
                    yield from optimiser.measure(part := runs.take(row[None]))
                    runs.put(row[None], part)
                    continue
            self._record(runs, row, index)
            going[row] = False
        return runs.take(going) if going.any() else None

    def _distances(self, point: Tensor) -> Tensor:
        """`[W]`, the squared Mahalanobis distance from each optimum."""
        centres = torch.stack([optimum.point for optimum in self.optima])
        offsets = self.model.coordinates.offsets(point, centres)[:, None]
        return (offsets @ torch.stack([o.precision for o in self.optima]) @ offsets.mT).flatten()

    def _known(self, before: Tensor, runs: Runs, row: Any) -> int | None:
        """The optimum that a run is at, or is closing in on as its Gaussian predicts."""
        if not self.optima:
            return None
        then, now = self._distances(before), self._distances(runs.points[row])
        depths = now.new_tensor([optimum.value for optimum in self.optima]) - runs.values[row]
        closing = (now < then / 4) & (depths > now / 4) & (depths < now)
        reached = closing | ((now < self.model.dim) & (depths > -_PRECISION))
        return int(now.masked_fill(~reached, math.inf).argmin()) if reached.any() else None

    def _linked(self, runs: Runs, row: Any) -> Generator[Tensor, Evaluated, int | None]:
        """The nearest optimum, if no valley lies on the way (the test of Ursem, 1999)."""
        if not self.optima:
            return None
        point, coordinates = runs.points[row], self.model.coordinates
        offsets = coordinates.offsets(torch.stack([o.point for o in self.optima]), point)
        own = (offsets @ runs.precisions[row] * offsets).sum(1)
        index = int((self._distances(point) + own).argmin())
        if abs(self.optima[index].value - runs.values[row]) > _NEGLIGIBLE:
            return None
        shares = point.new_tensor([[0.2], [0.5], [0.8]])
        between = point + shares * offsets[index]
        ends = coordinates.wrapped(between)
        lowest = min(runs.values[row].item(), self.optima[index].value)
        rows = self.model.with_best_fast((yield ends))
        return index if (rows.log_density > lowest - 1).all() else None

    def _record(self, runs: Runs, row: Any, index: int | None) -> None:
        point = self.model.coordinates.wrapped(runs.points[row])
        found = Optimum(point, runs.values[row].item(), runs.precisions[row].clone(), 1)
        if index is None:
            self.optima.append(found)
        else:
            old = self.optima[index]
            higher = found.value > old.value + 1
            self.optima[index] = (found if higher else old)._replace(hits=old.hits + 1)
        self.num_iterations += int(runs.ages[row])
        news = index is None and any(mode is found for mode in self._within(_SIZEABLE))
        self.num_runs, self.num_quiet = self.num_runs + 1, 0 if news else self.num_quiet + 1

    def pack(self) -> dict[str, Any]:
        counts = {
            key: getattr(self, key)
            for key in ("num_drawn", "num_runs", "num_iterations", "num_quiet", "_num_asked")
        }
        starts = {key: getattr(self, key).clone() for key in ("starts", "heights", "urgent")}
        optima, structure = [optimum._asdict() for optimum in self.optima], self.model.structure
        return {
            **counts,
            **starts,
            "optima": optima,
            "structure": structure and structure._asdict(),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        vars(self).update(saved, optima=[Optimum(**optimum) for optimum in saved["optima"]])
        if structure := vars(self).pop("structure", None):
            self.model.adopt(Structure(**structure))
