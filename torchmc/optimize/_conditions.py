"""The first-order (Karush-Kuhn-Tucker) conditions, and multipliers that best meet them."""

from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor

from torchmc.optimize._problem import Point, Problem, Rows, largest, magnitude


@dataclass
class Errors(Rows):
    """How far B points, with given multipliers, are from each first-order condition."""

    feasibility: Tensor
    stationarity: Tensor
    complementarity: Tensor
    bound_multipliers: Tensor  # [B, n]: positive at a lower bound, negative at an upper one

    def worst(self) -> Tensor:
        errors = torch.stack([self.feasibility, self.stationarity, self.complementarity])
        return errors.amax(0).nan_to_num(torch.inf, torch.inf)


def excess(problem: Problem, point: Point) -> Tensor:
    """Return the constraints' values `[B, m]`, less what the rounding of x could explain."""
    rounding = 4 * problem.eps * (point.jac * point.x[:, None]).abs().sum(2).nan_to_num(0, 0, 0)
    return point.cons.sign() * (point.cons.abs() - rounding).clamp(min=0)


def is_roughly_feasible(problem: Problem, point: Point, tolerance: float) -> Tensor:
    """Judge violations relative to the size of x, as suits a point on its way to infinity."""
    size = (point.jac * point.x[:, None]).abs().sum(2).nan_to_num(0, 0, 0)
    return largest(problem.violations(point.cons) / magnitude(size)) <= tolerance**0.5


def first_order_errors(
    problem: Problem, point: Point, multipliers: Tensor, floor: Tensor | float = 1.0
) -> Errors:
    """Measure the conditions, relative to the objective's gradient where that exceeds `floor`.

    Each coordinate has its own scale, so that a steep one cannot hide a slope in another.
    """
    box, cons = problem.box, excess(problem, point)
    scale = point.grad.abs().clamp(min=torch.as_tensor(floor).to(point.x).reshape(-1, 1))
    outside = largest(point.x - box.clamp(point.x))
    residual = point.lagrangian_grad(multipliers)
    room = torch.where(residual > 0, point.x - box.lower, box.upper - point.x).clamp(min=0)
    held = room < 1e-3 * (box.upper - box.lower).clamp(min=1e-300, max=1)
    gaps = (
        multipliers * cons / _normal_scale(point.jac, scale),
        held * residual * room.clamp(max=1) / scale,
    )
    return Errors(
        torch.maximum(largest(problem.violations(cons)), outside),
        largest(~held * residual / scale),
        largest(torch.cat(gaps, 1)),
        held * residual,
    )


def _normal_scale(jac: Tensor, scale: Tensor) -> Tensor:
    """Return the size of the objective's gradient across each constraint, `[B, m]`."""
    across = largest(jac * scale[:, None]) / largest(jac).clamp(min=1e-300)
    return torch.maximum(across, scale.amin(1, keepdim=True))


def are_bounded(point: Point, multipliers: Tensor, tolerance: float) -> Tensor:
    """Say where the multipliers balance the gradient without vast terms that cancel each other.

    Towards a cusp the conditions can be met ever more closely by multipliers that grow without
    limit, though none exist at the cusp itself.
    """
    pull = largest(multipliers * largest(point.jac))
    return pull <= magnitude(largest(point.grad)) / min(tolerance, 1e-4)


def is_vanishing(problem: Problem, point: Point, binding: Tensor) -> Tensor:
    """Say which `binding` constraints `[B, m]` lose their gradient where they hold exactly.

    Near the root of `x^2 = 0` a large multiplier balances any gradient, yet none does at the root.
    Two Newton steps towards such a root change the gradient by as much as it is.
    """
    if not binding.any():
        return binding
    length = point.jac.norm(dim=2)
    share = torch.where(binding, point.cons / length**2, 0).nan_to_num(0, 0, 0)
    beside = problem.box.clamp(point.x - 2 * (share[..., None] * point.jac).sum(1))
    change = (problem.linearize_constraints(beside).jac - point.jac).norm(dim=2)
    return binding & (change > length / 4)


def with_bounds(problem: Problem, point: Point) -> tuple[Tensor, Tensor, Tensor]:
    """Append the lower, then the upper bounds as inequalities: values, Jacobian, is-equality."""
    eye = torch.eye(problem.size).to(point.x).expand(len(point.x), -1, -1)
    cons = torch.cat([point.cons, problem.box.lower - point.x, point.x - problem.box.upper], 1)
    is_eq = torch.cat([problem.is_eq, problem.is_eq.new_zeros(2 * problem.size)])
    return cons, torch.cat([point.jac, -eye, eye], 1), is_eq


def fit_multipliers(
    problem: Problem, point: Point, gradients: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Fit multipliers `[B, m]` of the right signs by least squares.

    The residuals are those of stationarity and complementarity, so no guess at the active set is
    needed. With `gradients` `[B, k, n]`, the objective's gradient may be any convex combination of
    them; the one that is used comes back too.
    """
    gradients = point.grad[:, None] if gradients is None else gradients
    cons, jac, is_eq = with_bounds(problem, point)
    m = problem.num_constraints
    cons[:, :m] = excess(problem, point)
    scale = magnitude(gradients.abs().amax(1))
    gaps = cons / _normal_scale(jac, scale)
    finite = cons[0].isfinite().nonzero()[:, 0]
    # An equality's multiplier is the difference of two non-negative ones.
    columns = torch.cat([finite, is_eq.nonzero()[:, 0]])
    signs = torch.cat([torch.ones_like(finite), -torch.ones_like(columns[len(finite) :])])
    normals = (jac[:, columns] * signs[:, None] / scale[:, None]).cpu().numpy()
    slopes = (gradients / scale[:, None]).cpu().numpy()
    fits = map(_fit_one, slopes, normals, gaps[:, columns].cpu().numpy())
    weights, shares = (
        torch.from_numpy(np.stack(part)).to(cons) for part in zip(*fits, strict=True)
    )
    multipliers = torch.zeros_like(cons).index_add_(1, columns, weights * signs)
    return multipliers[:, :m], (shares[..., None] * gradients).sum(1)


def _fit_one(slopes: np.ndarray, normals: np.ndarray, gaps: np.ndarray) -> tuple[np.ndarray, ...]:
    (k, n), count = slopes.shape, len(gaps)
    matrix = np.zeros((n + count + 1, k + count))
    matrix[:n] = np.concatenate([slopes, normals]).T
    matrix[n:-1, k:] = np.diag(gaps)
    # The residual is homogeneous, so any positive sum of shares can be rescaled to 1 afterwards.
    matrix[-1, :k] = 1
    norms = np.linalg.norm(matrix, axis=0).clip(min=1e-150)
    target = np.zeros(len(matrix))
    target[-1] = 1
    solution = scipy.optimize.nnls(matrix / norms, target, maxiter=30 * (k + count))[0] / norms
    solution /= solution[:k].sum()
    return solution[k:], solution[:k]
