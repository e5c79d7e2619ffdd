"""The local methods by name, and the second attempts that may follow them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torchmc.optimize._conditions import excess, is_roughly_feasible
from torchmc.optimize._descent import descend
from torchmc.optimize._directions import Newton, Secant
from torchmc.optimize._feasible_direction import feasible_direction
from torchmc.optimize._merit import Merit
from torchmc.optimize._problem import largest
from torchmc.optimize._run import Run
from torchmc.optimize._saddles import exact_penalty_past_saddles
from torchmc.optimize._sequential import restore, solve_in_stages
from torchmc.optimize._simplex import simplex_search
from torchmc.optimize._verdict import assess


@dataclass(frozen=True)
class Method:
    """A local method. `solve` moves the given rows, and returns multipliers for all starts."""

    solve: Callable[[Run, Tensor], Tensor]
    max_iterations: int
    constrained: bool = True
    dense: bool = True  # whether it holds an n x n matrix per start


def _line_search_method(run: Run, rows: Tensor, *, memory: int | None) -> Tensor:
    merit = Merit(run.problem)
    descend(run, rows, merit, Newton(merit) if memory is None else Secant(run.x, memory))
    return run.x[:, :0]


def _direct_search(run: Run, rows: Tensor) -> Tensor:
    if run.problem.num_constraints:
        return solve_in_stages(run, rows, direct=True)
    simplex_search(run, rows, Merit(run.problem))
    return run.x[:, :0]


METHODS = {
    "gradient_descent": Method(partial(_line_search_method, memory=0), 20_000, False, False),
    "lbfgs": Method(partial(_line_search_method, memory=10), 10_000, False, False),
    "newton": Method(partial(_line_search_method, memory=None), 1000, False),
    "direct_search": Method(_direct_search, 50_000),
    "exact_penalty": Method(exact_penalty_past_saddles, 1000),
    "lagrange": Method(solve_in_stages, 2000),
    "penalty": Method(partial(solve_in_stages, shift=False), 2000),
    "barrier": Method(partial(solve_in_stages, barrier=True), 2000),
    "feasible_direction": Method(feasible_direction, 5000),
}


def solve(run: Run, name: str) -> tuple[Tensor, Tensor]:
    """Run a method. Return the multipliers, and which starts found no feasible point.

    A start that ends outside the feasible set drops the objective and seeks that set alone. Only
    if that fails too is it called infeasible; otherwise the method gets a second attempt.
    """
    problem, rows = run.problem, run.usable

    multipliers = METHODS[name].solve(run, rows)
    infeasible = torch.zeros_like(run.iterations, dtype=torch.bool)
    if not (len(rows) and problem.num_constraints):
        return multipliers, infeasible
    direct = name == "direct_search"

    astray = run.diverged(rows, problem.value(run.x[rows]))
    rows, astray = rows[~astray], rows[astray]
    rows = rows[_is_outside(run, rows) & run.has_budget(rows)]
    rows = torch.cat([rows, _recall(run, astray, direct)])
    restore(run, rows, direct=direct)
    failed = _is_outside(run, rows)
    infeasible[rows] = failed & run.has_budget(rows)
    rows = rows[~failed]
    if len(rows):
        multipliers[rows] = METHODS[name].solve(run, rows)[rows]
    return multipliers, infeasible


def _recall(run: Run, rows: Tensor, direct: bool) -> Tensor:
    """Of starts that ran off to infinity, bring back and return those that left the constraints."""
    if not len(rows):
        return rows
    problem = run.problem

    def keeps_constraints() -> Tensor:
        point = problem.linearize_constraints(run.x[rows])
        return is_roughly_feasible(problem, point, run.tolerance)

    # Long steps cut the corners of a curved constraint; the fall is real if it survives a return.
    fall = run.first_value[rows] - problem.value(run.x[rows])
    restore(run, rows[~keeps_constraints()], direct=direct)
    real = keeps_constraints() & (run.first_value[rows] - problem.value(run.x[rows]) >= fall / 100)
    # Far out, rounding hides any violation, so a feasible point must exist near the start too.
    twin = run.restarted()
    restore(twin, rows, direct=direct)
    real &= ~_is_outside(twin, rows)
    run.unbounded[rows[real]] = True
    run.adopt(twin, rows[~real])
    return rows[~real]


def _is_outside(run: Run, rows: Tensor) -> Tensor:
    if not len(rows):
        return torch.zeros_like(rows, dtype=torch.bool)
    cons = excess(run.problem, run.problem.linearize_constraints(run.x[rows]))
    return ~(largest(run.problem.violations(cons)) <= run.tolerance)


def solve_by_two_routes(run: Run, init: Tensor) -> tuple[Tensor, Tensor]:
    """Run the exact penalty, and also Lagrange's method from starts where that may do better.

    From an infeasible start, the route decides which part of the feasible set is reached. The
    exact penalty makes for feasibility first, while Lagrange's method lets the objective lead. The
    second route is also tried where the first fails, and the better end is kept.
    """
    problem, rows = run.problem, run.usable
    multipliers, infeasible = solve(run, "exact_penalty")
    if not len(rows):
        return multipliers, infeasible
    first = problem.linearize(run.x[rows])
    fit = assess(problem, first, multipliers[rows], run.tolerance)
    short = fit.feasible & ~fit.optimal & run.has_budget(rows)
    short = rows[short & assess(problem, first, fit.multipliers, run.tolerance**0.5).optimal]
    if len(short):
        # Where the minima are not isolated, stale multipliers can hold a start just short of them.
        multipliers[short] = exact_penalty_past_saddles(run, short)[short]
        first = problem.linearize(run.x[rows])
        fit = assess(problem, first, multipliers[rows], run.tolerance)
    outside = largest(problem.violations(problem.cons(run.start[rows])))
    outside = outside + largest(problem.box.clamp(init[rows]) - init[rows])
    doubt = (outside > run.tolerance) | ~fit.optimal
    doubt &= ~run.diverged(rows, first.value) | ~is_roughly_feasible(problem, first, run.tolerance)
    rows, value, fit = rows[doubt], first.value[doubt], fit[doubt]
    if not len(rows):
        return multipliers, infeasible

    twin = run.restarted()
    # Lagrange's method only has to pick the basin; the exact penalty finishes faster.
    twin.tolerance, twin.max_iterations = run.tolerance**0.25, run.max_iterations // 10
    solve_in_stages(twin, rows)
    twin.tolerance, twin.max_iterations = run.tolerance, run.max_iterations
    others = exact_penalty_past_saddles(twin, rows)[rows]
    second = problem.linearize(twin.x[rows])
    rival = assess(problem, second, others, run.tolerance)
    margin = run.tolerance * torch.maximum(value.abs(), run.floor[rows])
    lower = second.value < value + torch.where(fit.optimal, -margin, margin)
    better = (rival.optimal & lower) | (rival.feasible & ~fit.feasible)
    better &= ~twin.diverged(rows, second.value)
    run.adopt(twin, rows[better])
    multipliers[rows[better]], infeasible[rows[better]] = others[better], False
    return multipliers, infeasible
