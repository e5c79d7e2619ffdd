"""Merit functions: the objective plus a term for each constraint."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchmc.optimize._problem import Problem, Rows

# From constraint values [B, m] and the starts they belong to, to each term's value, slope and
# curvature. The slopes estimate the Lagrange multipliers.
Terms = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


@dataclass
class Iterate(Rows):
    """A merit function at B points, with what its Hessian needs."""

    x: Tensor
    value: Tensor
    grad: Tensor
    jac: Tensor
    slope: Tensor
    curvature: Tensor


def _no_terms(cons: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return cons, cons, cons


@dataclass(frozen=True)
class Merit:
    """`f(x) + sum_k term_k(c_k(x))`, or the terms alone if `objective` is false."""

    problem: Problem
    terms: Terms = _no_terms
    objective: bool = True

    def value(self, x: Tensor, rows: Tensor) -> Tensor:
        total = self.terms(self.problem.cons(x), rows)[0].sum(1)
        if self.objective:
            total = total + self.problem.value(x)
        return torch.where(total.isnan(), torch.inf, total)

    def at(self, x: Tensor, rows: Tensor) -> Iterate:
        point = self.problem.linearize_constraints(x)
        terms, slope, curvature = self.terms(point.cons, rows)
        value, grad = terms.sum(1), point.lagrangian_grad(slope)
        # Beyond a barrier the objective need not be defined, so it is not called there.
        inside = value.isfinite()
        if self.objective and inside.any():
            chosen = slice(None) if inside.all() else inside
            own_value, own_grad = self.problem.objective.linearize(x[chosen])
            value[chosen] += own_value[:, 0]
            grad[chosen] += own_grad[:, 0]
        return Iterate(point.x, value, grad, point.jac, slope.clone(), curvature.clone())

    def hessian(self, at: Iterate) -> Tensor:
        total = self.problem.hessian(at.x, at.slope, objective=self.objective)
        if self.problem.num_constraints:
            total = total + at.jac.mT @ (at.curvature[..., None] * at.jac)
        return total.nan_to_num(0, 0, 0)
