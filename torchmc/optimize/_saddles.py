"""A way down from constrained saddle points, which convex models cannot see."""

import torch
from torch import Tensor

from torchmc.optimize._exact_penalty import exact_penalty
from torchmc.optimize._problem import Point, largest, magnitude
from torchmc.optimize._run import Run
from torchmc.optimize._verdict import Assessment, active_normals, assess


def exact_penalty_past_saddles(run: Run, rows: Tensor) -> Tensor:
    """Run the exact penalty, and restart it beside any saddle point at which it stops.

    A start on an axis of symmetry, such as the origin, leads straight to one.
    """
    problem, multipliers = run.problem, exact_penalty(run, rows)
    for _ in range(3):
        if not len(rows):
            break
        point = problem.linearize(run.x[rows])
        fit = assess(problem, point, multipliers[rows], run.tolerance)
        settled = fit.optimal & run.has_budget(rows)
        if not settled.any():
            break
        rows, point, fit = rows[settled], point[settled], fit[settled]
        saddle, down = _negative_curvature(run, rows, point, fit)
        if not saddle.any():
            break
        rows, point = rows[saddle], point[saddle]
        run.advance(rows, _more_feasible(run, point.x + down[saddle], point.x - down[saddle]))
        second = exact_penalty(run, rows)[rows]
        end = problem.linearize(run.x[rows])
        fit = assess(problem, end, second, run.tolerance)
        lower = end.value < point.value - run.tolerance * run.floor[rows]
        better = lower & (fit.optimal | (fit.feasible & run.diverged(rows, end.value)))
        run.advance(rows[~better], point.x[~better])
        rows = rows[better]
        multipliers[rows] = second[better]
    return multipliers


def _negative_curvature(
    run: Run, rows: Tensor, point: Point, fit: Assessment
) -> tuple[Tensor, Tensor]:
    """Say where the Lagrangian curves down along the binding constraints, and give that step."""
    problem, unit = run.problem, magnitude(point.x)
    pulls = [fit.multipliers * largest(point.jac), fit.bound_multipliers, -fit.bound_multipliers]
    binding = torch.cat(pulls, 1) > run.tolerance * run.floor[rows, None]
    binding[:, : problem.num_eq] = True
    binding[:, -problem.size :] |= problem.box.lower == problem.box.upper
    normals = active_normals(problem, point, run.tolerance)[0] * binding[..., None] * unit[:, None]
    along = torch.eye(problem.size).to(unit) - torch.linalg.pinv(normals, rtol=1e-8) @ normals
    hessian = problem.hessian(point.x, fit.multipliers).nan_to_num(0, 0, 0)
    hessian = hessian * unit[:, None] * unit[..., None]
    values, vectors = torch.linalg.eigh(along @ hessian @ along)
    saddle = values[:, 0] < -run.tolerance * largest(largest(hessian))
    return saddle, 0.1 * vectors[..., 0] * unit


def _more_feasible(run: Run, ahead: Tensor, behind: Tensor) -> Tensor:
    problem = run.problem

    def violation(x: Tensor) -> Tensor:
        inside = problem.box.clamp(x)
        return problem.violations(problem.cons(inside)).sum(1) + 1e3 * largest(x - inside)

    choice = (violation(ahead) <= violation(behind))[:, None]
    return problem.box.clamp(torch.where(choice, ahead, behind))
