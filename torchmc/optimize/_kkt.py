"""A report on the Karush-Kuhn-Tucker conditions at any point."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmc._core.checks import as_float_tensor
from torchmc.optimize._conditions import first_order_errors, with_bounds
from torchmc.optimize._curvature import MAX_CONE_CONSTRAINTS, Curvature, linearize_at, null_space
from torchmc.optimize._listed import Listed
from torchmc.optimize._minimize import resolve_tolerance
from torchmc.optimize._problem import Constraints, Objective, Point, Problem, largest, magnitude
from torchmc.optimize._result import Multipliers, multiplier_rows
from torchmc.optimize._verdict import active_normals, assess, is_degenerate


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class KKTReport(Listed):
    """The outcome of `kkt_report`. Print it for the conclusion in words.

    Attributes:
        first_order: whether all four first-order conditions hold.
        second_order: `"sufficient"` (a strict local minimum), `"fails"` (no local minimum),
            `"inconclusive"`, or `"untested"` if the first-order conditions fail.
        failed: the conditions that fail, out of `"feasibility"`, `"stationarity"`,
            `"dual_feasibility"` (the multipliers' signs), `"complementarity"` and `"second_order"`.
        errors: how far each first-order condition is from holding, by the same names.
        multipliers: those given, or else the best fit. A negative one for an inequality or a bound
            says that the objective falls on moving off it.
        multipliers_exist: whether any multipliers meet the first-order conditions here.
        regular: whether the active constraints' gradients are linearly independent. If not, a
            minimum need not meet the conditions.
        active: `[m]` booleans, the inequalities that hold with equality or are violated.
        descent_direction: if the second-order condition fails, a unit direction that shows it.
    """

    first_order: bool
    second_order: str
    failed: tuple[str, ...]
    errors: dict[str, float]
    multipliers: Multipliers
    multipliers_exist: bool
    regular: bool
    active: Tensor
    descent_direction: Tensor | None

    def _conclusion(self) -> str:
        if self.first_order:
            return {
                "sufficient": "x is a strict local minimum",
                "fails": "x is stationary, but not a local minimum",
                "inconclusive": "x is stationary; second derivatives cannot tell more",
            }[self.second_order]
        if "feasibility" in self.failed:
            return "x is not feasible"
        if self.multipliers_exist:
            return "the given multipliers do not fit, though others do"
        if self.regular:
            return "x is not a local minimum"
        return "no multipliers exist, but x is not regular, so it may still be a minimum"

    def _listing(self) -> tuple[str, dict[str, Any]]:
        rows: dict[str, Any] = {
            name: f"{'FAILS' if name in self.failed else 'holds'} (error {error:.2g})"
            for name, error in self.errors.items()
        }
        rows["second_order"] = self.second_order.replace("fails", "FAILS")
        kind = "independent" if self.regular else "linearly dependent"
        rows["regular"] = f"{self.regular}: the active constraints' gradients are {kind}"
        if len(self.active):
            rows["active ineq"] = str(self.active.nonzero()[:, 0].tolist())
        rows |= multiplier_rows(self.multipliers)
        if self.descent_direction is not None:
            rows["descent_direction"] = self.descent_direction
        return f"KKT report: {self._conclusion()}", rows


@torch.no_grad()
def kkt_report(
    f: Objective,
    x: Any,
    *,
    eq: Constraints = None,
    ineq: Constraints = None,
    bounds: Any = None,
    multipliers: Any = None,
    tolerance: float | None = None,
) -> KKTReport:
    """Test `x` as a minimum of `f` subject to `g(x) == 0`, `h(x) <= 0` and bounds.

    With the Lagrangian `L = f + a . g + b . h`, and bounds counted among the h:

    ```text
    feasibility       g = 0 and h <= 0
    stationarity      grad L = 0
    dual_feasibility  b >= 0
    complementarity   b_k h_k = 0
    second_order      v' (Hessian of L) v >= 0, or > 0 to be sufficient, for each v that keeps
                      every g, and every active h_k with b_k > 0, and raises no other active h_k
    ```

    Args:
        f: maps points `[..., n]` to values `[...]`.
        x: the point, `[n]`.
        eq: g, as in `minimize`.
        ineq: h, as in `minimize`.
        bounds: as in `minimize`.
        multipliers: `Multipliers` or a pair `(a, b)` to test. By default they are fitted, as those
            of the bounds always are.
        tolerance: for the first-order conditions: 1e-6 in float64 and 1e-3 in float32.

    Example:
        >>> circle = lambda x: (x**2).sum(-1) - 2
        >>> kkt_report(lambda x: x.sum(-1), [1.0, 1.0], ineq=circle).failed
        ('dual_feasibility',)
    """
    problem, point = linearize_at(f, x, eq=eq, ineq=ineq, bounds=bounds)
    tolerance = resolve_tolerance(problem, tolerance)
    m, n = problem.num_constraints, problem.size
    fit = assess(problem, point, torch.zeros_like(point.cons), tolerance)
    normals, active = (part[0] for part in active_normals(problem, point, tolerance))
    regular = not is_degenerate(problem, point, tolerance)
    _, jac, is_eq = with_bounds(problem, point)

    if multipliers is not None or fit.optimal:
        general = (
            fit.multipliers if multipliers is None else _read(problem, multipliers).to(point.x)
        )
        errors = first_order_errors(problem, point, general)
        bound = errors.bound_multipliers[0]
        y = torch.cat([general[0], bound.clamp(min=0), (-bound).clamp(min=0)])
        stationarity, complementarity = errors.stationarity, errors.complementarity
        if multipliers is None:
            y = y * (active | (y * largest(jac[0]) > tolerance))
    else:
        # Leaving the signs free tells a wrong sign from a gradient that nothing can balance.
        errors = first_order_errors(problem, point, fit.multipliers)
        y = _free_fit(problem, point, normals, active, tolerance) / jac[0].norm(dim=1).clamp(
            min=1e-300
        )
        stationarity = largest((point.grad + y @ jac) / magnitude(point.grad))
        complementarity = torch.zeros_like(stationarity)
    pull = y * largest(jac[0])
    wrong_sign = largest(pull.clamp(max=0) * ~is_eq) / magnitude(largest(point.grad))
    measured = {
        "feasibility": float(errors.feasibility),
        "stationarity": float(stationarity),
        "dual_feasibility": float(wrong_sign),
        "complementarity": float(complementarity),
    }
    failed = [name for name, error in measured.items() if not error <= tolerance]
    if not failed and multipliers is None and not fit.optimal:
        # The fit leant on constraints that are only nearly active.
        measured["complementarity"] = float(errors.worst())
        failed = ["complementarity"]

    second_order, direction = "untested", None
    if not failed:
        binding = is_eq | (active & (pull > 10 * tolerance))
        basis = null_space(normals[binding])
        curvature = Curvature(problem, point, y[None, :m], basis)
        second_order, direction = _second_order(curvature, basis, normals[active & ~binding])
        if second_order == "fails" and not regular and active[:m].any():
            # Other multipliers fit too, and would give the Lagrangian another curvature.
            second_order, direction = "inconclusive", None
    return KKTReport(
        first_order=not failed,
        second_order=second_order,
        failed=("second_order",) if second_order == "fails" else tuple(failed),
        errors=measured,
        multipliers=Multipliers(
            *(y + 0.0).to(problem.dtype).split([problem.num_eq, m - problem.num_eq, n, n])
        ),
        multipliers_exist=bool(fit.optimal) or not failed,
        regular=regular,
        active=active[problem.num_eq : m],
        descent_direction=None if direction is None else direction.to(problem.dtype),
    )


def _read(problem: Problem, multipliers: Any) -> Tensor:
    parts = [as_float_tensor("multipliers", part).flatten().cpu() for part in multipliers[:2]]
    sizes = [problem.num_eq, problem.num_constraints - problem.num_eq]
    if [len(part) for part in parts] != sizes:
        raise ValueError(
            f"multipliers has parts of length {[len(part) for part in parts]}; pass a pair with "
            f"{sizes[0]} for eq and {sizes[1]} for ineq."
        )
    return torch.cat(parts)[None]


def _free_fit(
    problem: Problem, point: Point, normals: Tensor, active: Tensor, tolerance: float
) -> Tensor:
    """Balance the gradient with the active unit normals, by weights of either sign."""
    weights = -point.grad[0] @ torch.linalg.pinv(normals * active[:, None], atol=tolerance**0.5)
    # Either bound of a fixed coordinate can take the whole pull, with the right sign.
    fixed = (problem.box.lower == problem.box.upper).repeat(2)
    sides = weights[problem.num_constraints :]
    sides.copy_(torch.where(fixed, 2 * sides.clamp(min=0), sides))
    return weights * active


def _second_order(curvature: Curvature, basis: Tensor, walls: Tensor) -> tuple[str, Tensor | None]:
    """Judge the curvature on the directions in the span of `basis` with `walls @ v <= 0`."""
    if (curvature.signs(curvature.extreme_directions(basis, walls[:0])) > 0).all():
        return "sufficient", None
    if len(walls) > MAX_CONE_CONSTRAINTS:
        return "inconclusive", None
    directions = curvature.extreme_directions(basis, walls)
    signs = curvature.signs(directions)
    if (signs < 0).any():
        down = directions[:, signs < 0]
        return "fails", down[:, curvature.along(down).argmin()]
    return ("sufficient" if (signs > 0).all() else "inconclusive"), None
