"""Sequential quadratic programming on the exact penalty `f + penalty * sum(violations)`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchmc._core.linalg import try_cholesky
from torchmc.optimize._conditions import first_order_errors
from torchmc.optimize._problem import Point, Problem, Rows, largest, magnitude
from torchmc.optimize._quadratic import Model, first_guess, local_model, solve_model
from torchmc.optimize._run import Run

_PATIENCE = 12


@dataclass
class _Memory(Rows):
    """What each start carries from one iteration to the next."""

    multipliers: Tensor
    active: Tensor
    penalty: Tensor
    radius: Tensor
    records: Tensor  # [B, 3]: the lowest violation, error and value so far
    idle: Tensor  # iterations since a record
    blocked: Tensor  # iterations in a row in which the violation could not be lowered


def exact_penalty(run: Run, rows: Tensor) -> Tensor:
    """Solve `rows`, and return the multipliers of all starts.

    Each step minimises a quadratic model of the penalty function in a trust region. That model
    has a solution even where the linearised constraints contradict each other.
    """
    problem = run.problem
    estimates = run.x.new_zeros(len(run.x), problem.num_constraints)
    if not len(rows):
        return estimates
    point = problem.linearize(run.x[rows])
    memory = _Memory(
        estimates[rows],
        first_guess(problem, point.x),
        torch.zeros_like(point.value),
        torch.full_like(point.value, 0.5),
        point.x.new_full((len(rows), 3), torch.inf),
        torch.zeros_like(rows),
        torch.zeros_like(rows),
    )
    going = point.is_finite()
    while True:
        estimates[rows] = memory.multipliers
        going &= _is_unfinished(run, rows, point, memory)
        rows, point, memory = rows[going], point[going], memory[going]
        if not len(rows):
            return estimates
        model = local_model(problem, point, memory.radius)
        stiffening = _add_curvature(problem, point, model, memory)
        slope = torch.maximum(largest(model.grad), 1e-9 * run.floor[rows])
        memory.penalty = torch.maximum(memory.penalty / 4, slope)
        step, multipliers = _steer(problem, model, memory)
        length = _line_search(run, rows, point, model, memory, step)

        # The stiffening leaves the step alone, but not the multipliers.
        multipliers = multipliers + stiffening * (model.linear_cons(step) - model.cons)
        multipliers = torch.where(problem.is_eq, multipliers, multipliers.clamp(min=0))
        memory.multipliers = multipliers / model.cons_unit
        taken = length * largest(step)
        grown = torch.maximum(memory.radius, 2 * taken).clamp(max=10)
        memory.radius = torch.where(length == 1, grown, (2 * taken).clamp(min=memory.radius / 10))
        # A start that could not move tries again, with its new multipliers and a smaller region.
        memory.idle += 3 * (length == 0)
        run.advance(rows, point.x)
        going = point.value.isfinite()


def _is_unfinished(run: Run, rows: Tensor, point: Point, memory: _Memory) -> Tensor:
    floor = run.floor[rows] / largest(magnitude(point.x))
    errors = first_order_errors(run.problem, point, memory.multipliers, floor)
    error = errors.worst()
    violation = torch.where(errors.feasibility > run.aim, errors.feasibility, torch.inf)
    scores = torch.stack([violation, error, point.value], 1)
    margins = torch.stack([violation / 100, error / 10, 100 * run.noise(rows, point.value)], 1)
    memory.idle = (memory.idle + 1) * ~(scores + margins < memory.records).any(1)
    # A value bought with violation is no record for later, more feasible points to beat.
    memory.records = torch.minimum(memory.records, scores)
    memory.records[:, 2] = torch.where(memory.idle == 0, point.value, memory.records[:, 2])
    unfinished = (error > run.aim) & (memory.idle < _PATIENCE) & (memory.blocked < 3)
    return unfinished & run.has_budget(rows) & ~run.diverged(rows, point.value)


def _add_curvature(problem: Problem, point: Point, model: Model, memory: _Memory) -> Tensor:
    """Give `model` a convex version of the Lagrangian's Hessian.

    At a solution that Hessian need be positive only along the active constraints. Stiffening it
    across them makes it convex and keeps Newton's step; eigenvalues are flipped only if that
    fails. Returns the stiffening of each constraint, `[B, m]`.
    """
    n, unit = problem.size, model.step_unit
    hessian = problem.hessian(point.x, memory.multipliers).nan_to_num(0, 0, 0)
    hessian = hessian * unit[:, None] * unit[..., None]
    on_bound = (memory.active[:, :n] != 0) & ((model.lower == 0) | (model.upper == 0))
    binding = memory.active[:, n:] == 0
    across = model.jac.mT @ (binding[..., None] * model.jac) + torch.diag_embed(on_bound.double())
    # Damping by the residual keeps early steps near the start, and fades at the solution.
    residual = largest(point.lagrangian_grad(memory.multipliers) * unit * ~on_bound)
    size = largest(largest(hessian))
    ridge = 0.1 * residual / memory.radius.clamp(min=1) + 1e-14 * size + 1e-100
    eye = torch.eye(n).to(hessian)
    hessian = hessian + ridge[:, None, None] * eye

    weight = torch.zeros_like(size)
    for factor in (0.03, 1.0, 30.0, 1000.0, 1.0):
        failed = try_cholesky(hessian + weight[:, None, None] * across)[1]
        if not failed.any():
            break
        weight = torch.where(failed, factor * size, weight)
    model.hessian = hessian + weight[:, None, None] * across
    if failed.any():
        values, vectors = torch.linalg.eigh(model.hessian[failed].nan_to_num(0, 0, 0))
        values = values.abs() + ridge[failed, None]
        model.hessian[failed] = vectors @ (values[..., None] * vectors.mT)
    return weight[:, None] * binding


def _steer(problem: Problem, model: Model, memory: _Memory) -> tuple[Tensor, Tensor]:
    """Solve the model, raising the penalty until the step does its share for feasibility."""

    def left(part: Model, step: Tensor) -> Tensor:
        return problem.violations(part.linear_cons(step)).sum(1)

    is_eq, now = problem.is_eq, problem.violations(model.cons).sum(1)
    # A step that is the same under a far larger penalty meets the constraints as well as any can.
    high = 1e4 * torch.maximum(memory.penalty, now * largest(largest(model.hessian)))
    step, multipliers, memory.active = solve_model(model, is_eq, high, memory.active)
    least = left(model, step)
    memory.blocked = (memory.blocked + 1) * ((least > 0.9999 * now) & (now > 1e-6))
    consistent = largest(multipliers) < 0.1 * high
    needed = torch.where(consistent, 2 * largest(multipliers), 0)
    memory.penalty = torch.maximum(memory.penalty, needed)
    todo = (~consistent).nonzero()[:, 0]
    for _ in range(8):
        if not len(todo):
            break
        part = model[todo]
        solution = solve_model(part, is_eq, memory.penalty[todo], memory.active[todo])
        step[todo], multipliers[todo], memory.active[todo] = solution
        enough = now[todo] - left(part, step[todo]) >= 0.5 * (now - least)[todo] - 1e-15
        todo = todo[~enough]
        memory.penalty[todo] *= 10
    return step, multipliers


def _line_search(
    run: Run, rows: Tensor, point: Point, model: Model, memory: _Memory, step: Tensor
) -> Tensor:
    """Backtrack on the penalty function, move `point` in place, and return the step lengths."""
    problem = run.problem
    weights = memory.penalty[:, None] / model.cons_unit
    violations = problem.violations(point.cons)
    merit = point.value + (weights * violations).sum(1)
    linear = problem.violations(model.linear_cons(step) * model.cons_unit)
    gain = ((weights * (violations - linear)).sum(1) - (model.grad * step).sum(1)).clamp(min=0)
    noise = run.noise(rows, merit.abs() + memory.penalty)
    origin, length = point.x.clone(), torch.ones_like(merit)
    bend = torch.zeros_like(step)
    todo = torch.arange(len(rows), device=rows.device)
    for attempt in range(25):
        t = length[todo, None]
        x = problem.box.clamp(
            origin[todo] + (t * step[todo] + t**2 * bend[todo]) * model.step_unit[todo]
        )
        value, cons = problem.value(x), problem.cons(x)
        rise = value + (weights[todo] * problem.violations(cons)).sum(1) - merit[todo]
        good = rise <= noise[todo] - 1e-4 * length[todo] * gain[todo]
        if good.any():
            trial = problem.linearize(x[good])
            usable = trial.is_finite() | trial.value.isneginf()
            good[good.clone()] = usable
            point[todo[good]] = trial[usable]
        todo, cons = todo[~good], cons[~good]
        if not len(todo):
            return length
        if attempt == 0:
            # Curved constraints can spoil a good step (the Maratos effect), so bend it back.
            part = model[todo]
            seen = (cons / part.cons_unit).nan_to_num(0, 0, 0)
            part = replace(part, cons=seen - part.linear_cons(step[todo]) + part.cons)
            second = solve_model(part, problem.is_eq, memory.penalty[todo], memory.active[todo])[0]
            change = second - step[todo]
            bend[todo] = change * (largest(change) <= largest(step[todo]))[:, None]
        else:
            length[todo] *= 0.5 if attempt < 4 else 0.25
    length[todo] = 0
    return length
