"""The highest mode of a posterior: the search, and then a last climb that goes all the way."""

import itertools
import math
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor

from torchmc._infer.calling import open_evaluator
from torchmc._infer.climbers import Climber, new_climber
from torchmc._infer.evaluator import Evaluator
from torchmc._infer.model import Model
from torchmc._infer.search import Search
from torchmc._learn.evaluated import Evaluated
from torchmc._run import Budget
from torchmc._targets.density import Density

# The share of the budget that the search may take.
_SEARCH_SHARE = 0.7
# Peaks are climbed to the top if they are within this many nats, and one for each parameter, of
# the best. They were found with the Jacobian, which shifts them.
_RIVAL = 3.0
_MAX_RIVALS = 4


class Summit(NamedTuple):
    """The best point `[D]` as a position, its log density, and how the climb to it went."""

    position: Tensor
    value: float
    converged: bool
    num_steps: int
    num_evaluations: int


class _Plain(Model):
    """With the density of the parameters as the user states them."""

    def log_density(self, points: Tensor, outputs: Tensor) -> Tensor:
        value = super().log_density(points, outputs)
        return self.plain_log_density(Evaluated(points, value, outputs, outputs))


def find_summit(density: Density, init: Tensor | None, budget: Budget, tolerance: float) -> Summit:
    """Keep to `budget`, and stop when under `tolerance` nats are left to gain."""
    model = Model.of(density)
    with ExitStack() as calls:
        evaluator = open_evaluator(model, budget.max_evaluations, calls)
        search = Search(evaluator)
        search.open(init)
        limit = math.ceil(_SEARCH_SHARE * evaluator.limit)
        for _ in itertools.chain(search.draw(limit), search.run(limit)):
            evaluator.collect(budget.seconds_left())
            if not budget.seconds_left() and evaluator.num_finished:
                break
        evaluator.drain()
        evaluator.require_mass()
        rivals, ends = _rivals(search), []
        plain = evaluator.model = _Plain(model.density, model.coordinates)
        for row, factor in rivals:
            start = row._replace(log_density=model.plain_log_density(row))
            climber, num_steps = new_climber(plain, start, evaluator.table), 0
            climber.finish(factor, tolerance)
            while climber.promise > tolerance and _step(climber, evaluator, budget):
                num_steps += 1
            position = model.position(climber.point[None])[0]
            ends.append((position, climber.value, climber.promise <= tolerance, num_steps))
        evaluator.drain()
    return Summit(*max(ends, key=lambda end: end[1]), evaluator.spent)


def _step(climber: Climber, evaluator: Evaluator, budget: Budget) -> bool:
    """Advance once; False if the budget ends first."""
    waits = evaluator.served(climber.advance())
    while budget.seconds_left():
        try:
            next(waits)
        except StopIteration as stop:
            return stop.value
        evaluator.collect(budget.seconds_left())
    return False


def _rivals(search: Search) -> list[tuple[Evaluated, Tensor | None]]:
    """The evaluations at the peaks that may be the highest, best first, with their factors."""
    model, table = search.model, search.evaluator.table
    found: list[tuple[Evaluated, Tensor | None]] = []
    for peak in search.peaks:
        row = table.take((table.points - peak.point)[:, model.slow].norm(dim=1).argmin()[None])
        value = row.log_density.new_tensor([peak.value])
        found.append((row._replace(points=peak.point[None], log_density=value), peak.factor))
    best = table.take(model.plain_log_density(table).argmax()[None])
    heights = [model.plain_log_density(row).item() for row, _ in found]
    top = model.plain_log_density(best).item()
    order = sorted(range(len(found)), key=lambda i: -heights[i])[:_MAX_RIVALS]
    close = [found[i] for i in order if heights[i] > max(top, *heights) - _RIVAL - model.dim]
    return close or [(best, None)]
