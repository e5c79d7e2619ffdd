"""Local minimisation from one start or many."""

from typing import Any

import torch
from torch import Tensor

from torchmc._core.checks import (
    as_float_tensor,
    check_choice,
    check_int,
    check_memory,
    check_positive,
)
from torchmc.optimize._conditions import is_roughly_feasible
from torchmc.optimize._methods import METHODS, solve, solve_by_two_routes
from torchmc.optimize._problem import Constraints, Objective, Problem, largest, refuse_target
from torchmc.optimize._result import MESSAGES, Optimum, select, split_multipliers
from torchmc.optimize._run import Run
from torchmc.optimize._verdict import assess, assess_kinks, is_degenerate

# Newton's method pays one backward pass per coordinate for each step.
_MAX_NEWTON_SIZE = 50
_MAX_SIMPLEX_SIZE = 10
_MAX_DENSE_SIZE = 5000


@torch.no_grad()
def minimize(
    f: Objective,
    init: Any,
    *,
    eq: Constraints = None,
    ineq: Constraints = None,
    bounds: Any = None,
    method: str | None = None,
    tolerance: float | None = None,
    max_iterations: int | None = None,
    autograd: bool = True,
    record_path: bool = False,
) -> Optimum:
    """Find a local minimum of `f` subject to `eq(x) == 0`, `ineq(x) <= 0` and bounds.

    All starts move together as one tensor, each with its own step and its own stopping. The
    verdict does not depend on the method: `converged` is true only where the first-order (KKT)
    conditions hold at the point that is returned.

    Args:
        f: maps points `[..., n]` to values `[...]`. It is called on any number of points at once,
            and never outside the bounds.
        init: one start `[n]`, or many `[starts, n]`. It need not be feasible. A tensor sets the
            dtype and device; anything else becomes float64.
        eq: maps points to `[..., m]`, or is a list of such functions.
        ineq: likewise.
        bounds: `(lower, upper)`, each a number or `[n]`. Infinity or `None` means no bound.
        method: for bounds only, `"newton"`, `"lbfgs"` or `"gradient_descent"`. For any problem,
            `"exact_penalty"`, `"lagrange"`, `"penalty"`, `"barrier"`, `"feasible_direction"` or
            `"direct_search"`. With constraints the default is `"exact_penalty"`; from a start that
            is infeasible or fails it runs `"lagrange"` too, and keeps the better end. Otherwise it
            is `"newton"`, or `"lbfgs"` above 50 coordinates or without autograd, followed up to 10
            coordinates by `"direct_search"` where that stalls.
        tolerance: for the first-order conditions: 1e-6 in float64 and 1e-3 in float32.
        max_iterations: for each start. The default suits the method.
        autograd: if false, use finite differences. These are also used for any function whose
            result autograd cannot trace to its input, such as one written in NumPy.
        record_path: keep the iterates, as `path`.

    Returns:
        An `Optimum` with the leading shape of `init`.

    Example:
        >>> best = minimize(lambda x: x.sum(-1), [3.0, 0.0], ineq=lambda x: (x**2).sum(-1) - 2)
        >>> best.status, best.x.round(decimals=6).tolist()
        ('converged', [-1.0, -1.0])
    """
    return find_minimum(
        f,
        init,
        eq=eq,
        ineq=ineq,
        bounds=bounds,
        method=method,
        tolerance=tolerance,
        max_iterations=max_iterations,
        autograd=autograd,
        record_path=record_path,
    )


def find_minimum(
    f: Objective,
    init: Any,
    *,
    method: str | None,
    tolerance: float | None,
    max_iterations: int | None,
    autograd: bool,
    record_path: bool = False,
    cautious: bool = False,
    **constraints: Any,
) -> Optimum:
    """Do the work of `minimize`. If `cautious`, line searches keep within a trust radius."""
    refuse_target(f)
    init = as_float_tensor("init", init)
    if init.ndim not in (1, 2) or not init.numel():
        raise ValueError(f"init has shape {list(init.shape)}; pass [n], or [starts, n].")
    if method is not None:
        check_choice("method", method, METHODS)
    starts = torch.atleast_2d(init)
    autograd = autograd and method != "direct_search"
    problem = Problem(f, starts, autograd=autograd, **constraints)
    if method is not None or problem.num_constraints:
        _check_fit(problem, method or "exact_penalty", starts)
    run = Run(problem, starts, record=record_path, cautious=cautious)
    automatic = method is None
    if method is None:
        small = problem.size <= _MAX_NEWTON_SIZE and problem.objective.autograd
        method = "exact_penalty" if problem.num_constraints else "newton" if small else "lbfgs"
    run.tolerance = resolve_tolerance(problem, tolerance)
    limit = METHODS[method].max_iterations if max_iterations is None else max_iterations
    run.max_iterations = check_int("max_iterations", limit)
    if automatic and problem.num_constraints:
        result = _conclude(
            run, "exact_penalty+lagrange", *solve_by_two_routes(run, starts.double())
        )
    else:
        outcome = solve(run, method)
        result = _conclude(run, method, *outcome)
        if automatic and "stalled" in result.status and problem.size <= _MAX_SIMPLEX_SIZE:
            # Gradients lead onto a kink but not along it.
            stalled = [i for i, status in enumerate(result.status) if status == "stalled"]
            run.max_iterations = int(max_iterations or limit + 1000 * problem.size)
            METHODS["direct_search"].solve(run, run.usable.new_tensor(stalled))
            result = _conclude(run, f"{method}+direct_search", *outcome)
    return result if init.ndim == 2 else select(result, 0)


def resolve_tolerance(problem: Problem, tolerance: float | None) -> float:
    """Return the user's tolerance, or the default for the precision of the problem."""
    if tolerance is not None:
        return check_positive("tolerance", tolerance)
    return 1e-6 if problem.eps < 1e-10 else 1e-3


def _check_fit(problem: Problem, name: str, starts: Tensor) -> None:
    """Refuse a method that cannot take this problem."""
    if problem.num_constraints and not METHODS[name].constrained:
        able = [name for name, method in METHODS.items() if method.constrained]
        raise ValueError(f"method={name!r} takes bounds only; with eq or ineq choose from {able}.")
    if METHODS[name].dense:
        size = problem.size + problem.num_constraints
        if size > _MAX_DENSE_SIZE:
            raise ValueError(
                f"method={name!r} uses dense matrices, and takes at most {_MAX_DENSE_SIZE:,} "
                f"coordinates and constraints together, not {size:,}. With bounds only, "
                "use 'lbfgs'."
            )
        need = 64 * len(starts) * size**2
        check_memory(f"method={name!r}", need, starts.device, "Pass fewer starts at a time.")


def _conclude(run: Run, method: str, multipliers: Tensor, infeasible: Tensor) -> Optimum:
    """Judge the end points, rounded as the user will get them."""
    problem, rows, dtype = run.problem, run.usable, run.problem.dtype
    names = list(MESSAGES)
    codes = torch.full_like(run.iterations, names.index("invalid_start"))
    value, violation = run.first_value.clone(), torch.full_like(run.floor, torch.nan)
    multipliers, bound_multipliers = multipliers.clone(), torch.zeros_like(run.x)
    if len(rows):
        point = problem.linearize(run.x[rows].to(dtype).double())
        fit = assess(problem, point, multipliers[rows], run.tolerance)
        spent, diverged = ~run.has_budget(rows), run.diverged(rows, point.value)
        diverged &= is_roughly_feasible(problem, point, run.tolerance)
        stuck = ~fit.optimal & fit.feasible & ~spent & ~diverged & point.is_finite()
        degenerate = torch.zeros_like(stuck)
        if stuck.any():
            fit[stuck] = assess_kinks(problem, point[stuck], run.tolerance)
            if problem.num_constraints:
                # Multipliers that nearly fit mean an inexact point, not a singular one.
                nearly = assess(problem, point[stuck], fit.multipliers[stuck], run.tolerance**0.5)
                degenerate[stuck] = (
                    is_degenerate(problem, point[stuck], run.tolerance) & ~nearly.optimal
                )
        codes[rows] = names.index("stalled")
        for name, holds in (
            ("no_multipliers", degenerate),
            ("max_iterations", spent),
            ("converged", fit.optimal),
            ("unbounded", diverged),
            ("infeasible", infeasible[rows]),
        ):
            codes[rows[holds]] = names.index(name)
        value[rows], violation[rows] = point.value, largest(problem.violations(point.cons))
        multipliers[rows], bound_multipliers[rows] = fit.multipliers, fit.bound_multipliers
    path = run.path()
    return Optimum(
        x=run.x.to(dtype),
        value=value.to(dtype),
        converged=codes == names.index("converged"),
        status=tuple(names[code] for code in codes.tolist()),
        violation=violation.to(dtype),
        multipliers=split_multipliers(
            multipliers.to(dtype), bound_multipliers.to(dtype), problem.num_eq
        ),
        num_iterations=run.iterations,
        num_evaluations=problem.objective.num_evaluations,
        method=method,
        path=None if path is None else path.to(dtype),
    )
