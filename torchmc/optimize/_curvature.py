"""The second-derivative test, and its form on a cone of directions."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from torchmc._core.checks import as_float_tensor
from torchmc.optimize._listed import Listed
from torchmc.optimize._minimize import resolve_tolerance
from torchmc.optimize._problem import Objective, Point, Problem, largest, magnitude

_MAX_SIZE = 5000
# The search of a cone visits each of its faces, and their number doubles with each constraint.
MAX_CONE_CONSTRAINTS = 10

_MEANINGS = {
    "minimum": "a strict local minimum; the Hessian is positive definite",
    "maximum": "a strict local maximum; the Hessian is negative definite",
    "saddle": "the Hessian has eigenvalues of both signs",
    "inconclusive": "the Hessian is singular or undefined, so higher derivatives decide",
    "not_stationary": "the gradient does not vanish, so this is no extremum",
}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SecondDerivativeReport(Listed):
    """The outcome of `second_derivative_test`.

    Attributes:
        kind: `"minimum"`, `"maximum"`, `"saddle"`, `"inconclusive"` or `"not_stationary"`.
        gradient: `[n]`.
        hessian: `[n, n]`.
        eigenvalues: `[n]`, those of the Hessian in ascending order.
    """

    kind: str
    gradient: Tensor
    hessian: Tensor
    eigenvalues: Tensor

    def _listing(self) -> tuple[str, dict[str, Any]]:
        rows = {
            "kind": f"{self.kind}: {_MEANINGS[self.kind]}",
            "gradient": self.gradient,
            "eigenvalues": self.eigenvalues,
        }
        return "Second-derivative test", rows


@torch.no_grad()
def second_derivative_test(
    f: Objective, x: Any, *, tolerance: float | None = None
) -> SecondDerivativeReport:
    """Classify a stationary point of `f` by the signs of its Hessian's eigenvalues.

    The test is local. An eigenvalue counts as zero if rounding, or the distance from `x` to the
    exact stationary point, could explain it.

    Args:
        f: maps points `[..., n]` to values `[...]`.
        x: the point, `[n]`.
        tolerance: the largest gradient that counts as zero: 1e-6 in float64, 1e-3 in float32.

    Example:
        >>> second_derivative_test(lambda x: x[..., 0] * x[..., 1], [0.0, 0.0]).kind
        'saddle'
    """
    problem, point = linearize_at(f, x)
    tolerance = resolve_tolerance(problem, tolerance)
    curvature = Curvature(problem, point, point.cons, torch.eye(problem.size).to(point.x))
    values, vectors = torch.linalg.eigh(curvature.hessian.nan_to_num(0, 0, 0))
    signs = set(curvature.signs(vectors).tolist())
    # In a steep valley, even the nearest point that the dtype can hold has a gradient.
    rounding = 4 * problem.eps * curvature.hessian.nan_to_num(0, 0, 0).abs() @ point.x[0].abs()
    if (point.grad[0].abs() > tolerance + rounding).any():
        kind = "not_stationary"
    elif {-1, 1} <= signs:
        kind = "saddle"
    else:
        kind = "minimum" if signs == {1} else "maximum" if signs == {-1} else "inconclusive"
    return SecondDerivativeReport(
        kind=kind,
        gradient=point.grad[0].to(problem.dtype),
        hessian=curvature.hessian.to(problem.dtype),
        eigenvalues=values.to(problem.dtype),
    )


def linearize_at(f: Objective, x: Any, **constraints: Any) -> tuple[Problem, Point]:
    """Read a user's single point, at which the problem must be differentiable."""
    x = as_float_tensor("x", x)
    if x.ndim != 1 or not 0 < len(x) <= _MAX_SIZE:
        raise ValueError(
            f"x has shape {list(x.shape)}; pass one point, of shape [n] with n <= {_MAX_SIZE:,}."
        )
    problem = Problem(f, x[None], **constraints)
    point = problem.linearize(x[None].double())
    if not point.is_finite():
        raise ValueError(
            f"A value or a gradient is NaN or infinite at x={x.tolist()}; the conditions apply "
            "only where the functions are differentiable."
        )
    return problem, point


class Curvature:
    """The Hessian of the Lagrangian at one point, with what is uncertain about it.

    A point that is only nearly stationary along `basis` `[n, k]` may show curvature that the
    exact one lacks: `x^3` curves upward at 1e-5. So the Hessian is also taken two Newton steps
    away, and a curvature counts only if it stands clear of the change.
    """

    def __init__(self, problem: Problem, point: Point, multipliers: Tensor, basis: Tensor) -> None:
        self.hessian = problem.hessian(point.x, multipliers)[0]
        finite = self.hessian.nan_to_num(0, 0, 0)
        slope = basis.T @ point.lagrangian_grad(multipliers)[0]
        step = basis @ (torch.linalg.pinv(basis.T @ finite @ basis, hermitian=True) @ slope)
        reach = 0.01 * magnitude(point.x)
        beside = problem.box.clamp(point.x - (2 * step).clamp(-reach, reach))
        self.drift = problem.hessian(beside, multipliers)[0] - self.hessian
        self.rounding = 10 * problem.eps * torch.linalg.matrix_norm(finite)
        if multipliers.any():
            # The multipliers' terms may cancel the objective's, and are only as good as the point.
            own = problem.hessian(point.x, torch.zeros_like(multipliers))[0]
            self.rounding += problem.eps**0.5 * largest(largest(own - finite))
        if not all(function.autograd for function in (problem.objective, *problem.constraints)):
            self.rounding += 100 * problem.eps**0.4 * magnitude(point.value[0])

    def along(self, directions: Tensor) -> Tensor:
        """Return `v'Hv` for each unit column v of `directions`."""
        return (directions * (self.hessian @ directions)).sum(0)

    def signs(self, directions: Tensor) -> Tensor:
        """Return the sign of the curvature along each column, and 0 where it is in doubt."""
        values = self.along(directions)
        doubt = self.rounding + 2 * (directions * (self.drift @ directions)).sum(0).abs()
        return (values > doubt).long() - (values < -doubt).long()

    def extreme_directions(self, basis: Tensor, walls: Tensor) -> Tensor:
        """Return unit directions, as columns, among which the curvature is least on a cone.

        The cone holds the v in the span of `basis` with `walls @ v <= 0`. The least curvature is
        met inside one of its faces, where the direction is an eigenvector.
        """
        found = []
        for size in range(len(walls) + 1):
            for touching in combinations(range(len(walls)), size):
                face = basis @ null_space(walls[list(touching)] @ basis)
                reduced = (face.T @ self.hessian @ face).nan_to_num(0, 0, 0)
                vectors = face @ torch.linalg.eigh(reduced).eigenvectors
                vectors = torch.cat([vectors, -vectors], 1)
                found.append(vectors[:, (walls @ vectors <= 1e-9).all(0)])
        return torch.cat(found, 1)


def null_space(normals: Tensor) -> Tensor:
    """Return an orthonormal basis, as columns, of what is orthogonal to the unit rows `normals`."""
    _, values, vectors = torch.linalg.svd(normals)
    return vectors[int((values > 1e-8).sum()) :].T
