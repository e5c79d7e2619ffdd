"""Batches of convex quadratic programs whose constraints are penalised, so always solvable."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchmc.optimize._problem import Point, Problem, Rows, largest, magnitude


@dataclass
class Model(Rows):
    """A problem near B points, in units that bring steps and constraints to about 1.

    Minimise `g'd + d'Hd / 2 + penalty * sum(violations(c + Ad))` over `lower <= d <= upper`.
    """

    hessian: Tensor  # [B, n, n], positive semi-definite
    grad: Tensor  # [B, n]
    jac: Tensor  # [B, m, n]
    cons: Tensor  # [B, m]
    lower: Tensor  # [B, n]
    upper: Tensor  # [B, n]
    step_unit: Tensor  # [B, n]
    cons_unit: Tensor  # [B, m]

    def linear_cons(self, step: Tensor) -> Tensor:
        return self.cons + _times(self.jac, step)


def local_model(
    problem: Problem, point: Point, radius: Tensor, step_unit: Tensor | None = None
) -> Model:
    """Scale the problem at `point`, with steps within `radius` `[B]` and I as the Hessian."""
    box = problem.box
    movable = box.upper > box.lower
    unit = magnitude(point.x) if step_unit is None else step_unit
    jac = point.jac * (unit * movable)[:, None]
    size = torch.maximum(largest(jac), point.cons.abs())
    size = torch.where(size > 1e-150, size, 1)
    # A fixed coordinate is cut loose instead, because the solver needs an interior.
    lower = torch.where(movable, (box.lower - point.x) / unit, -1).maximum(-radius[:, None])
    upper = torch.where(movable, (box.upper - point.x) / unit, 1).minimum(radius[:, None])
    return Model(
        torch.diag_embed(torch.ones_like(unit)),
        point.grad * unit * movable,
        jac / size[..., None],
        point.cons / size,
        lower,
        upper,
        unit * movable,
        size,
    )


def solve_model(
    model: Model, is_eq: Tensor, penalty: Tensor, guess: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the steps `[B, n]`, the multipliers `[B, m]` and the active set `[B, n + m]`.

    The multipliers y lie in `[-penalty, penalty]`, or `[0, penalty]` for inequalities, which makes
    the optimality conditions one complementarity problem in `v = (d, y)` on a box. The active set
    is -1 where v is at its lower limit, 1 at its upper limit and 0 between; `guess` is one too.
    """
    n, m = model.grad.shape[1], model.cons.shape[1]
    unit = torch.maximum(largest(model.grad), 1e-6 * largest(largest(model.hessian)))
    unit = torch.where(unit > 1e-150, unit, 1)[:, None]
    matrix = model.grad.new_zeros(len(unit), n + m, n + m)
    matrix[:, :n, :n] = model.hessian / unit[..., None]
    matrix[:, :n, n:], matrix[:, n:, :n] = model.jac.mT, -model.jac
    cap = (penalty[:, None] / unit).expand(-1, m)
    system = _System(
        matrix,
        torch.cat([model.grad / unit, -model.cons], 1),
        torch.cat([model.lower, -cap * is_eq], 1),
        torch.cat([model.upper, cap], 1),
    )
    v, active, solved = _pivot(system, guess)
    if not solved.all():
        rest = system[~solved]
        inner, near = _interior_point(rest)
        exact, settled, improved = _pivot(rest, near)
        v[~solved] = torch.where(improved[:, None], exact, inner)
        active[~solved] = torch.where(improved[:, None], settled, near)
    return v[:, :n], v[:, n:] * unit, active


@dataclass
class _System(Rows):
    """Find v in a box such that `matrix v + offset` is 0 inside, and points inward at its faces."""

    matrix: Tensor
    offset: Tensor
    lower: Tensor
    upper: Tensor


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector[..., None])[..., 0]


def _pivot(system: _System, active: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Solve exactly on a guessed active set, correcting it a few times. Say where that worked."""
    eye = torch.eye(active.shape[1]).to(system.matrix)
    for _ in range(4):
        free = active == 0
        limit = torch.where(active < 0, system.lower, system.upper)
        matrix = torch.where(free[..., None], system.matrix, eye)
        v = torch.linalg.solve_ex(matrix, torch.where(free, -system.offset, limit)).result
        v = torch.where(free, v, limit)
        force = _times(system.matrix, v) + system.offset
        rounding = 1e-14 * (_times(system.matrix.abs(), v.abs()) + system.offset.abs()) + 1e-30
        below, above = v < system.lower - 1e-15, v > system.upper + 1e-15
        release = active * force > rounding
        wrong = (
            below
            | above
            | release
            | ~v.isfinite()
            | (free & (force.abs() > 1e3 * rounding + 1e-15))
        )
        solved = ~wrong.any(1)
        if solved.all():
            break
        active = torch.where(release, 0, active) + above.long() - below.long()
    return v.clamp(system.lower, system.upper), active, solved


def _interior_point(system: _System) -> tuple[Tensor, Tensor]:
    """Solve by Mehrotra's predictor-corrector method, which copes with degenerate programs."""
    margin = ((system.upper - system.lower) / 2).clamp(max=1)
    v = torch.zeros_like(margin).clamp(system.lower + margin, system.upper - margin)
    # Axis 1 holds the lower and the upper face.
    side = v.new_tensor([[1.0], [-1.0]])
    gaps = torch.stack([v - system.lower, system.upper - v], 1).clamp(min=margin[:, None])
    force = _times(system.matrix, v) + system.offset
    duals = magnitude(largest(force * margin))[:, None, None] / gaps

    def reach(gap_step: Tensor, dual_step: Tensor) -> Tensor:
        shrink = torch.maximum(-gap_step / gaps, -dual_step / duals).amax((1, 2), keepdim=True)
        return (0.995 / shrink.clamp(min=1e-9)).clamp(max=1)

    def direction(target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rhs = (side * target / gaps).sum(1) - force
        step = torch.linalg.lu_solve(factor, pivots, rhs[..., None])[..., 0]
        gap_step = side * step[:, None]
        return step, gap_step, (target - duals * gap_step) / gaps - duals

    going = torch.ones_like(v[:, 0], dtype=torch.bool)
    for _ in range(60):
        mean = (gaps * duals).mean((1, 2), keepdim=True)
        going &= mean[:, 0, 0] > 1e-17
        if not going.any():
            break
        force = _times(system.matrix, v) + system.offset
        stiffness = torch.diag_embed((duals / gaps).sum(1) + 1e-15)
        factor, pivots, _ = torch.linalg.lu_factor_ex(system.matrix + stiffness)
        _, gap_step, dual_step = direction(torch.zeros_like(gaps))
        length = reach(gap_step, dual_step)
        hoped = ((gaps + length * gap_step) * (duals + length * dual_step)).mean((1, 2), True)
        target = mean * (hoped / mean) ** 3 - length * gap_step * dual_step
        step, gap_step, dual_step = direction(target)
        length = reach(gap_step, dual_step)
        going &= (step.sum(1) + length[:, 0, 0]).isfinite()
        moving = going[:, None, None]
        v = torch.where(moving[:, 0], v + length[:, 0] * step, v)
        gaps = torch.where(moving, gaps + length * gap_step, gaps)
        duals = torch.where(moving, duals + length * dual_step, duals)
    touching = (duals > gaps) & (gaps < 1e-3 * margin[:, None])
    return v.clamp(system.lower, system.upper), touching[:, 1].long() - touching[:, 0].long()


def first_guess(problem: Problem, x: Tensor) -> Tensor:
    """Return the active set in which the equalities bind and nothing else does."""
    guess = torch.cat([problem.is_eq.new_zeros(problem.size), ~problem.is_eq])
    return -guess.long().repeat(len(x), 1)
