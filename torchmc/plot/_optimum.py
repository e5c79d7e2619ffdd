"""An optimiser's path among its constraints."""

from typing import Any

import numpy as np
import torch

from torchmc.optimize._problem import Constraints, Objective, Problem
from torchmc.optimize._result import Optimum
from torchmc.plot._axes import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Axes,
    Dims,
    array,
    check_result,
    label_axes,
    one_axes,
    read_dims,
)

_MAX_PATHS = 30
_GRID = 100


@torch.no_grad()
def optimizer_path(
    result: Optimum,
    f: Objective | None = None,
    *,
    eq: Constraints = None,
    ineq: Constraints = None,
    bounds: Any = None,
    dims: Dims = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """Draw the iterates over the contours of `f`, with the infeasible region shaded.

    Each function given is called on 10,000 points inside the bounds. With more than two
    coordinates, the background is the slice through the best point.

    Args:
        result: From `minimize` or `anneal` with `record_path=True`. Up to 30 starts are shown.
        f: The objective. Like `eq`, `ineq` and `bounds`, it is optional, and as in `minimize`.
        dims: The two coordinates to show.
        ax: Where to draw; a new figure by default.

    Example:
        >>> f = lambda x: (x - 2).square().sum(-1)
        >>> ax = optimizer_path(minimize(f, [0.0, 1.0], record_path=True), f)
    """
    check_result(result, "optimizer_path", Optimum)
    best = result.best().path
    if result.path is None or best is None:
        raise ValueError("This result has no path; run the optimiser with record_path=True.")
    names = [f"x[{i}]" for i in range(best.shape[1])]
    shown = read_dims(dims, names)
    problem = Problem(f or (lambda x: x[..., 0]), best[-1:], eq=eq, ineq=ineq, bounds=bounds)
    paths = array(result.path.reshape(-1, *result.path.shape[-2:])[:_MAX_PATHS, :, shown])
    end = array(best[-1, shown])

    ax = one_axes(ax)
    for number, path in enumerate(paths):
        label = None if number else "iterates"
        ax.plot(*path.T, ".-", color=ORANGE, linewidth=1.2, markersize=5, label=label)
    ax.plot(*paths[:, 0].T, "o", color=ORANGE, markerfacecolor="white", label="start")
    ax.plot(*end, "*", color="black", markersize=12, label="best")
    ax.margins(0.3)
    limits = np.array([ax.get_xlim(), ax.get_ylim()])
    _draw_problem(ax, problem, best[-1].double(), shown, limits, contours=f is not None)
    ax.set(xlim=limits[0], ylim=limits[1])
    label_axes(ax, [names[i] for i in shown])
    ax.legend(loc="best")
    return ax


def _draw_problem(
    ax: Axes,
    problem: Problem,
    anchor: torch.Tensor,
    shown: list[int],
    limits: np.ndarray,
    *,
    contours: bool,
) -> None:
    lower, upper = array(problem.box.lower[shown, None]), array(problem.box.upper[shown, None])
    inside = limits.clip(lower, upper)
    x, y = np.meshgrid(*[np.linspace(low, high, _GRID) for low, high in inside])
    points = anchor.repeat(_GRID**2, 1)
    points[:, shown] = points.new_tensor(np.stack([x.ravel(), y.ravel()], 1))
    if contours:
        values = np.ma.masked_invalid(array(problem.value(points))).reshape(x.shape)
        # Quantiles space the lines evenly on the page, however steeply f grows.
        levels = np.unique(np.quantile(values.compressed(), np.linspace(0.08, 0.98, 14) ** 2))
        ax.contour(x, y, values, levels, colors=BLUE, linewidths=0.6, alpha=0.6, linestyles="-")

    shade: dict[str, Any] = {"color": GREY, "alpha": 0.25, "linewidth": 0}
    constraints = array(problem.cons(points)).T.reshape(-1, *x.shape)
    is_eq = array(problem.is_eq)
    for equality in constraints[is_eq]:
        ax.contour(x, y, equality, [0.0], colors=GREEN, linewidths=2)
    if is_eq.any():
        ax.plot([], [], color=GREEN, linewidth=2, label="eq = 0")
    if not is_eq.all():
        worst = constraints[~is_eq].max(0)
        ax.contourf(x, y, worst, [0.0, np.inf], colors=[GREY], alpha=shade["alpha"])
        ax.contour(x, y, worst, [0.0], colors=GREY, linewidths=1)
    for side in (0, 1):
        ax.fill_betweenx(limits[1], limits[0, side], inside[0, side], **shade)
        ax.fill_between(inside[0], limits[1, side], inside[1, side], **shade)
    if not is_eq.all() or (inside != limits).any():
        ax.fill([], [], label="infeasible", **shade)
