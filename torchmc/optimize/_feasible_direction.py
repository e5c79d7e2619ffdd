"""Gradient descent that keeps every iterate feasible."""

import torch
from torch import Tensor

from torchmc.optimize._conditions import excess, first_order_errors
from torchmc.optimize._directions import secant_rate
from torchmc.optimize._problem import Point, Problem, largest, magnitude
from torchmc.optimize._quadratic import first_guess, local_model, solve_model
from torchmc.optimize._run import Run
from torchmc.optimize._sequential import restore


def feasible_direction(run: Run, rows: Tensor) -> Tensor:
    """Solve `rows`, and return the multipliers of all starts.

    A gradient step is projected onto the linearised constraints, and then pulled back onto the
    true ones. It is shortened until the objective falls there.
    """
    problem = run.problem
    estimates = run.x.new_zeros(len(run.x), problem.num_constraints)
    restore(run, rows[problem.violations(problem.cons(run.x[rows])).any(1)])
    x, feasible = _pull_back(run, run.x[rows], first_guess(problem, run.x[rows]))
    run.x[rows[feasible]] = x[feasible]
    rows = rows[feasible]
    if not len(rows):
        return estimates
    point = problem.linearize(run.x[rows])
    active, idle = first_guess(problem, point.x), torch.zeros_like(rows)
    rate = 0.1 / largest(point.grad / magnitude(point.x)).clamp(min=1e-100)
    going = point.is_finite()
    while True:
        rows, active, rate, idle = (part[going] for part in (rows, active, rate, idle))
        point = point[going]
        if not len(rows):
            return estimates
        step, pull, active = _project(problem, point, rate, active)
        estimates[rows] = y = pull / rate[:, None]
        error = first_order_errors(
            problem, point, y, run.floor[rows] / largest(magnitude(point.x))
        ).worst()
        x, feasible = _pull_back(run, problem.box.clamp(point.x + step), active)
        new = problem.linearize(torch.where(feasible[:, None], x, point.x))
        # The Lagrangian discounts what is left of the violations, which the objective would not.
        rise = (
            new.value - point.value + (y * (new.cons - point.cons) * (point.cons > -run.aim)).sum(1)
        )
        noise = run.noise(rows, point.value)
        good = feasible & new.is_finite() & (rise <= noise + 1e-4 * (point.grad * step).sum(1))
        change = (new.lagrangian_grad(y) - point.lagrangian_grad(y)) * (new.x != point.x)
        rate = torch.where(good, secant_rate(new.x - point.x, change, rate), rate / 4)
        idle = (idle + 1) * ~(good & (rise < -noise))
        unsolved = error > run.tolerance / 100
        good &= unsolved
        point[good] = new[good]
        run.advance(rows[good], new.x[good])
        going = unsolved & (idle < 30) & run.has_budget(rows) & ~run.diverged(rows, point.value)


def _project(
    problem: Problem, point: Point, rate: Tensor, active: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Project the step `-rate * grad` onto the linearised constraints."""
    unit = largest(magnitude(point.x))[:, None]
    model = local_model(problem, point, torch.ones_like(rate), unit.expand_as(point.x))
    model.grad = model.grad * rate[:, None] / unit**2
    penalty = 1e6 * (largest(model.grad) + largest(problem.violations(model.cons))) + 1e-12
    step, pull, active = solve_model(model, problem.is_eq, penalty, active)
    return step * model.step_unit, pull * unit**2 / model.cons_unit, active


def _pull_back(run: Run, x: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
    """Return to the feasible set by Newton's method, and say where that succeeded."""
    problem, x = run.problem, x.clone()
    feasible = torch.zeros(len(x), dtype=torch.bool, device=x.device)
    todo = torch.arange(len(x), device=x.device)
    for _ in range(8):
        point = problem.linearize_constraints(x[todo])
        feasible[todo] = largest(problem.violations(excess(problem, point))) <= run.aim
        going = ~feasible[todo] & point.is_finite()
        todo, point = todo[going], point[going]
        if not len(todo):
            break
        step = _project(problem, point, torch.ones_like(point.value), active[todo])[0]
        x[todo] = problem.box.clamp(point.x + step)
    return x, feasible
