"""Search directions for line-search descent."""

from typing import Protocol

import torch
from torch import Tensor

from torchmc._core.linalg import try_cholesky
from torchmc.optimize._merit import Iterate, Merit
from torchmc.optimize._problem import largest, magnitude


class Direction(Protocol):
    def propose(self, at: Iterate, free: Tensor, rows: Tensor) -> Tensor:
        """Return steps `[B, n]`, in which coordinates that are not `free` follow the gradient."""

    def escape(self, at: Iterate, free: Tensor) -> Tensor:
        """Return a step downhill from stationary points, or zero where none is known."""

    def learn(self, old: Iterate, new: Iterate, rows: Tensor) -> None:
        """Take note of accepted steps."""


class Newton:
    """Solve `H d = -g`, with the signs of negative eigenvalues flipped so that `d` descends."""

    def __init__(self, merit: Merit) -> None:
        self.merit = merit

    def _balanced_hessian(self, at: Iterate, free: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Hessian in units that bring its diagonal near 1, and those units."""
        hessian = self.merit.hessian(at)
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        if not free.all():
            coupled = free[:, None] & free[..., None]
            hessian = torch.where(coupled, hessian, torch.diag_embed(diagonal.abs()))
        # Where curvature vanishes, the gradient sets the unit.
        size = torch.maximum(diagonal.abs(), 1e-8 * largest(hessian))
        size = torch.maximum(size, 1e-4 * at.grad.abs() / magnitude(at.x))
        unit = torch.where(size > 1e-300, size, 1).rsqrt()
        return hessian * unit[:, None] * unit[..., None], unit

    def propose(self, at: Iterate, free: Tensor, rows: Tensor) -> Tensor:
        hessian, unit = self._balanced_hessian(at, free)
        grad = (at.grad * unit)[..., None]
        hessian.diagonal(dim1=1, dim2=2).add_(1e-14)
        factor, indefinite = try_cholesky(hessian)
        step = torch.cholesky_solve(grad, factor)
        if indefinite.any():
            values, vectors = torch.linalg.eigh(hessian[indefinite])
            values = values.abs().clamp(min=1e-10)[..., None]
            step[indefinite] = vectors @ (vectors.mT @ grad[indefinite] / values)
        return -step[..., 0] * unit

    def escape(self, at: Iterate, free: Tensor) -> Tensor:
        hessian, unit = self._balanced_hessian(at, free)
        hessian.diagonal(dim1=1, dim2=2).add_(self.merit.problem.eps**0.4)
        factor, saddle = try_cholesky(hessian)
        step = torch.zeros_like(at.x)
        if not self.merit.problem.num_constraints:
            # A long Newton step from a flat point means fading curvature, as at the inflection of
            # x^3, beyond which the descent may go on.
            newton = (
                -torch.cholesky_solve((at.grad * free * unit)[..., None], factor)[..., 0] * unit
            )
            size = largest(newton / magnitude(at.x))[:, None]
            step = torch.where(size > 10 * self.merit.problem.eps**0.5, 0.5 * newton / size, 0)
        if saddle.any():
            box, x = self.merit.problem.box, at.x[saddle]
            down = torch.linalg.eigh(hessian[saddle]).eigenvectors[..., 0] * unit[saddle]
            down = 0.5 * down / largest(down / magnitude(x))[:, None]
            ahead, behind = box.clamp(x + down) - x, box.clamp(x - down) - x
            roomier = ahead.norm(dim=1, keepdim=True) >= behind.norm(dim=1, keepdim=True)
            step[saddle] = torch.where(roomier, ahead, behind)
        return step

    def learn(self, old: Iterate, new: Iterate, rows: Tensor) -> None:
        pass


class Secant:
    """L-BFGS with `memory` pairs. With none, it is gradient descent with Barzilai-Borwein steps."""

    def __init__(self, x: Tensor, memory: int) -> None:
        self.steps = x.new_zeros(len(x), memory, x.shape[1])
        self.changes = torch.zeros_like(self.steps)
        self.rate = x.new_zeros(len(x))

    def propose(self, at: Iterate, free: Tensor, rows: Tensor) -> Tensor:
        first = 0.1 / largest(at.grad / magnitude(at.x))
        rate = self.rate[rows] = torch.where(self.rate[rows] > 0, self.rate[rows], first)
        steps, changes = self.steps[rows] * free[:, None], self.changes[rows] * free[:, None]
        curvature = (steps * changes).sum(2, keepdim=True)
        weights = torch.where(_is_convex(steps, changes)[..., None], 1 / curvature, 0)
        pairs = list(zip(steps.unbind(1), changes.unbind(1), weights.unbind(1), strict=True))
        direction, shares = at.grad, []
        for step, change, weight in pairs:
            shares.append(weight * (step * direction).sum(1, keepdim=True))
            direction = direction - shares[-1] * change
        direction = rate[:, None] * direction
        for (step, change, weight), share in zip(pairs[::-1], shares[::-1], strict=True):
            direction = direction + step * (share - weight * (change * direction).sum(1, True))
        return -direction

    def escape(self, at: Iterate, free: Tensor) -> Tensor:
        return torch.zeros_like(at.x)

    def learn(self, old: Iterate, new: Iterate, rows: Tensor) -> None:
        step = new.x - old.x
        change = (new.grad - old.grad) * (step != 0)
        self.rate[rows] = secant_rate(step, change, self.rate[rows])
        # Old pairs would keep the steps short in a region that curves downward.
        keep = _is_convex(step, change)[:, None, None]
        for history, newest in ((self.steps, step), (self.changes, change)):
            history[rows] = torch.cat([newest[:, None], history[rows]], 1)[:, :-1] * keep


def secant_rate(step: Tensor, change: Tensor, rate: Tensor) -> Tensor:
    """Return the inverse curvature along `step`, or a larger `rate` where there is none."""
    estimate = (step * change).sum(1) / change.square().sum(1)
    return torch.where(_is_convex(step, change), estimate, 4 * rate)


def _is_convex(step: Tensor, change: Tensor) -> Tensor:
    return (step * change).sum(-1) > 1e-12 * step.norm(dim=-1) * change.norm(dim=-1)
