"""Constrained methods that solve a sequence of problems with bounds only."""

import torch
from torch import Tensor

from torchmc.optimize._conditions import first_order_errors
from torchmc.optimize._descent import descend
from torchmc.optimize._directions import Newton
from torchmc.optimize._merit import Merit
from torchmc.optimize._problem import largest, magnitude
from torchmc.optimize._run import Run
from torchmc.optimize._simplex import simplex_search

_MAX_STAGES = 40


class Penalties:
    """The term of each constraint c, given a multiplier y and a weight r for it.

    An equality adds `y c + r c^2 / 2`. An inequality is the equality `c + s^2 = 0` with the slack
    variable s minimised out, which replaces c by `max(c, -y / r)`. With `barrier` `[B]`, an
    inequality adds `-barrier * log(-c)` instead.
    """

    def __init__(self, run: Run) -> None:
        self.is_eq = run.problem.is_eq
        self.multipliers = run.x.new_zeros(len(run.x), run.problem.num_constraints)
        self.weights = torch.ones_like(self.multipliers)
        self.barrier: Tensor | None = None

    def __call__(self, cons: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y, r = self.multipliers[rows], self.weights[rows]
        slack = ~self.is_eq & (cons < -y / r)
        c = torch.where(slack, -y / r, cons)
        value, slope, curvature = c * (y + r * c / 2), ~slack * (y + r * c), ~slack * r
        if self.barrier is not None:
            height = self.barrier[rows, None]
            wall = torch.where(cons < 0, -height * torch.log(-cons), torch.inf)
            value = torch.where(self.is_eq, value, wall)
            slope = torch.where(self.is_eq, slope, -height / cons)
            curvature = torch.where(self.is_eq, curvature, height / cons**2)
        return value, slope, curvature


def restore(run: Run, rows: Tensor, *, margin: float = 0.0, direct: bool = False) -> None:
    """Minimise the sum of squared violations, with inequalities tightened by a relative margin."""
    if not len(rows):
        return
    problem, terms = run.problem, Penalties(run)
    point = problem.linearize_constraints(run.x[rows])
    size = torch.maximum(largest(point.jac * magnitude(point.x)[:, None]), point.cons.abs())
    size = torch.where(size > 0, size, 1)
    # Small weights would let the violations sink into what passes for rounding noise.
    terms.weights[rows] = (size * run.tolerance) ** -2
    terms.multipliers[rows] = ~problem.is_eq * margin * size * terms.weights[rows]
    merit = Merit(problem, terms, objective=False)
    if direct:
        simplex_search(run, rows, merit)
    else:
        descend(run, rows, merit, Newton(merit), torch.full_like(run.floor, 1e-5 / run.tolerance))


def solve_in_stages(
    run: Run, rows: Tensor, *, shift: bool = True, barrier: bool = False, direct: bool = False
) -> Tensor:
    """Minimise a merit function, tighten it, and repeat. Return the multipliers of all starts.

    Args:
        run: the starts.
        rows: which of them to solve.
        shift: carry the multipliers over between stages, so that the weights can stay finite.
        barrier: keep strictly inside the inequalities, after first finding such a point.
        direct: solve each stage by direct search instead of Newton's method.
    """
    problem, terms = run.problem, Penalties(run)
    merit, estimates = Merit(problem, terms), torch.zeros_like(terms.multipliers)
    if barrier:
        rows = _enter_interior(run, rows)
    if not len(rows):
        return estimates
    point = problem.linearize(run.x[rows])
    scale = magnitude(point.x)
    slope = torch.maximum(largest(point.grad * scale), run.floor[rows]).nan_to_num(1, 1)
    size = torch.maximum(largest(point.jac * scale[:, None]), point.cons.abs())
    terms.weights[rows] = 10 * slope[:, None] / torch.where(size > 0, size, 1) ** 2
    if barrier:
        terms.barrier = torch.zeros_like(run.floor).index_put((rows,), slope / 100)
    last_gap = torch.full_like(run.floor, torch.inf)
    growth = torch.zeros_like(run.iterations)
    edge, aim = torch.full_like(run.floor, 0.1), run.tolerance / 100
    for stage in range(_MAX_STAGES):
        origin = run.x[rows]
        if direct:
            simplex_search(run, rows, merit, edge)
            travelled = largest((run.x[rows] - origin) / magnitude(origin))
            edge[rows] = torch.maximum(travelled, edge[rows] / 30).clamp(problem.eps**0.45, 0.1)
        else:
            loose = torch.where(last_gap <= aim, 0, 0.1 ** (stage + 2))
            descend(run, rows, merit, Newton(merit), run.floor * loose.clamp(min=run.aim))
        point = problem.linearize(run.x[rows])
        estimates[rows] = y = terms(point.cons, rows)[1]
        errors = first_order_errors(problem, point, y, run.floor[rows])
        gap = torch.maximum(errors.feasibility, errors.complementarity)
        diverged = run.diverged(rows, point.value)
        # A weak penalty can let the objective fall without limit outside the feasible set.
        escaped = diverged & ~(errors.feasibility <= run.tolerance)
        run.advance(rows[escaped], origin[escaped])
        tighten = escaped | (gap > 0.1 * last_gap[rows]) & (gap > aim) | (not shift)
        terms.weights[rows[tighten]] *= 10
        growth[rows] += tighten
        if shift:
            terms.multipliers[rows[~escaped]] = y[~escaped]
        if terms.barrier is not None:
            terms.barrier[rows] *= torch.where(gap > aim, 0.08, 1.0)
        solved_finely = (last_gap[rows] <= aim) & ((edge[rows] <= problem.eps**0.4) | (not direct))
        settled = (gap <= aim) & ((errors.stationarity <= aim) | solved_finely)
        last_gap[rows] = gap.nan_to_num(1, 1)
        going = escaped | ~(settled | diverged)
        rows = rows[going & run.has_budget(rows) & (growth[rows] < 16)]
        if not len(rows):
            break
    return estimates


def _enter_interior(run: Run, rows: Tensor) -> Tensor:
    """Move `rows` strictly inside the inequalities, and return those that got there."""

    def inside() -> Tensor:
        return ((run.problem.cons(run.x[rows]) < 0) | run.problem.is_eq).all(1)

    for margin in (1e-2, 1e-4, 1e-7):
        restore(run, rows[~inside()], margin=margin)
    return rows[inside()]
