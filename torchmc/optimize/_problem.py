"""An objective with its constraints, evaluated in float64 on batches of points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from torchmc._core.box import Box, as_box, call_on_points, call_scalar
from torchmc._targets.target import Target
from torchmc.optimize._derivatives import Function

Objective = Callable[[Tensor], Any]
Constraints = Objective | Sequence[Objective] | None


@dataclass
class Rows:
    """Tensors that share a leading axis, and are read and written by row together."""

    def __getitem__(self, rows: Tensor) -> Self:
        index = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows
        return type(self)(*(field.index_select(0, index) for field in vars(self).values()))

    def __setitem__(self, rows: Tensor, other: Self) -> None:
        for name, field in vars(self).items():
            field[rows] = getattr(other, name)


@dataclass
class Point(Rows):
    """The first-order picture of a problem at B points. Equalities precede inequalities."""

    x: Tensor  # [B, n]
    value: Tensor  # [B]
    grad: Tensor  # [B, n]
    cons: Tensor  # [B, m]
    jac: Tensor  # [B, m, n]

    def is_finite(self) -> Tensor:
        total = self.value + self.grad.sum(1) + self.cons.sum(1) + self.jac.sum((1, 2))
        return total.isfinite()

    def lagrangian_grad(self, multipliers: Tensor) -> Tensor:
        return self.grad + (multipliers[..., None] * self.jac).sum(1)


class Problem:
    """Minimise `f(x)` subject to `eq(x) == 0`, `ineq(x) <= 0` and bounds.

    `like` holds points `[B, n]` that give the size, dtype and device. Its first finite row is
    evaluated, to count the constraints and learn the precision of the functions.
    """

    def __init__(
        self,
        f: Objective,
        like: Tensor,
        *,
        eq: Constraints = None,
        ineq: Constraints = None,
        bounds: Any = None,
        autograd: bool = True,
    ) -> None:
        box = as_box(bounds, like=like)
        self.box = Box(box.lower.double(), box.upper.double())
        self.dtype, self.size = like.dtype, like.shape[1]
        wrap = partial(Function, box=self.box, dtype=like.dtype, autograd=autograd)
        self.objective = wrap(partial(call_scalar, "f", f))
        usable = like[like.isfinite().all(1)]
        if not len(usable):
            raise ValueError(f"Every point given holds NaN or inf, such as {like[0].tolist()}.")
        probe = self.box.clamp(usable[:1].double())
        if len(like) == self.size > 1:
            # Here alone, a function that reads coordinates as x[0] would return the right shape.
            self.objective(probe)
        self.constraints: list[Function] = []
        self.widths: list[int] = []
        equalities: list[bool] = []
        for name, given in (("eq", eq), ("ineq", ineq)):
            listed = [] if given is None else given if isinstance(given, Sequence) else [given]
            for fn in listed:
                function = wrap(partial(call_on_points, name, fn))
                if width := function(probe).shape[1]:
                    self.constraints.append(function)
                    self.widths.append(width)
                    equalities += [name == "eq"] * width
        self.is_eq = torch.tensor(equalities, dtype=torch.bool, device=like.device)
        self.num_eq, self.num_constraints = sum(equalities), len(equalities)

    @property
    def eps(self) -> float:
        """The coarsest precision met so far in the points or the functions' values."""
        return max(function.eps for function in (self.objective, *self.constraints))

    def value(self, x: Tensor) -> Tensor:
        return self.objective(x)[:, 0]

    def cons(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, :0], *(function(x) for function in self.constraints)], 1)

    def linearize_constraints(self, x: Tensor) -> Point:
        """Linearise the constraints alone, as if the objective were zero."""
        parts = [function.linearize(x) for function in self.constraints]
        cons = torch.cat([x[:, :0], *(part[0] for part in parts)], 1)
        jac = torch.cat([x[:, None][:, :0], *(part[1] for part in parts)], 1)
        return Point(x.clone(), x.new_zeros(len(x)), torch.zeros_like(x), cons, jac)

    def linearize(self, x: Tensor) -> Point:
        point = self.linearize_constraints(x)
        value, grad = self.objective.linearize(x)
        point.value, point.grad = value[:, 0], grad[:, 0]
        return point

    def hessian(self, x: Tensor, multipliers: Tensor, *, objective: bool = True) -> Tensor:
        """Return the Hessian `[B, n, n]` of the Lagrangian, which may hold NaN or inf."""
        if objective:
            total = self.objective.hessian(x, x.new_ones(len(x), 1))
        else:
            total = x.new_zeros(len(x), self.size, self.size)
        if self.constraints:
            for fn, weights in zip(
                self.constraints, multipliers.split(self.widths, 1), strict=True
            ):
                if weights.any():
                    total = total + fn.hessian(x, weights)
        return (total + total.mT) / 2

    def violations(self, cons: Tensor) -> Tensor:
        """Return how far each constraint is from holding, `[B, m]`."""
        return torch.where(self.is_eq, cons.abs(), cons.clamp(min=0))


def refuse_target(f: Any) -> None:
    """Refuse a `Target` as an objective: its likelihood would be minimised, and its prior lost."""
    if isinstance(f, Target):
        raise TypeError(
            "f is a Target, not a function to minimise. For its mode use optimize.find_map, which "
            "needs a target that is not noisy."
        )


def largest(values: Tensor) -> Tensor:
    """Return the largest magnitude along the last axis, or 0 if that axis is empty."""
    return values.abs().amax(-1) if values.shape[-1] else values.sum(-1)


def magnitude(x: Tensor) -> Tensor:
    """Return the unit in which steps are measured: absolute below 1, and relative above."""
    return x.abs().clamp(min=1)
