"""Global search by trying many points: on a grid, or at random."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmc._core.box import CHUNK_SIZE, Box, as_box, call_scalar
from torchmc._core.checks import check_choice, check_int
from torchmc._core.rng import seeded
from torchmc.optimize._methods import METHODS
from torchmc.optimize._minimize import minimize
from torchmc.optimize._problem import Objective, refuse_target
from torchmc.optimize._result import Optimum, split_multipliers

_NUM_POLISHED = 4
_MAX_GRID_POINTS = 10**9


class Search:
    """An objective on a finite box, which remembers the best points that it has been shown."""

    def __init__(self, f: Objective, bounds: Any, polish: bool | str) -> None:
        refuse_target(f)
        if isinstance(polish, str):
            check_choice("polish", polish, METHODS)
        self.f, self.polish = f, polish
        self.box: Box = as_box(bounds, finite=True)
        self.points, self.values = self.box.lower[None][:0], self.box.lower[:0].double()
        self.num_evaluations = 0

    def __call__(self, x: Tensor) -> Tensor:
        """Return `f` `[B]` in float64, with NaN as infinity."""
        values = call_scalar("f", self.f, x.clone()).double()
        values = torch.where(values.isnan(), math.inf, values)
        self.num_evaluations += len(x)
        pool = torch.cat([self.values, values.detach()])
        self.values, order = pool.topk(min(_NUM_POLISHED, len(pool)), largest=False)
        self.points = torch.cat([self.points, x.detach()])[order]
        return values

    def random_points(self, count: int) -> Tensor:
        lower = self.box.lower
        return self.box.from_unit(
            torch.rand(count, len(lower), dtype=lower.dtype, device=lower.device)
        )

    def require_finite(self) -> None:
        if self.values[0] == math.inf:
            raise ValueError(
                f"f is NaN or +inf at all {self.num_evaluations:,} points tried, such as "
                f"{self.points[0].tolist()}; narrow the bounds to where it is defined."
            )

    def result(self, method: str, num_iterations: int, path: Tensor | None = None) -> Optimum:
        """Report the best point, after a local method has started from the best few if asked."""
        self.require_finite()
        x, value = self.points[0], self.values[0].to(self.points)
        best = Optimum(
            x=x,
            value=value,
            converged=torch.zeros_like(value, dtype=torch.bool),
            status="unbounded" if value == -math.inf else "unpolished",
            violation=torch.zeros_like(value),
            multipliers=split_multipliers(x[:0], torch.zeros_like(x), 0),
            num_iterations=torch.tensor(num_iterations, device=x.device),
            num_evaluations=self.num_evaluations,
            method=method,
            path=path,
        )
        if not self.polish or value == -math.inf:
            return best
        local = partial(minimize, self.f, bounds=self.box)
        polished = local(self.points, method=None if self.polish is True else self.polish).best()
        return replace(
            polished,
            num_iterations=num_iterations + polished.num_iterations,
            num_evaluations=self.num_evaluations + polished.num_evaluations,
            method=f"{method}+{polished.method}",
            path=None if path is None else torch.cat([path, polished.x[None]]),
        )


@torch.no_grad()
def grid_search(
    f: Objective,
    *,
    bounds: Any,
    points_per_axis: int | Sequence[int] = 21,
    polish: bool | str = False,
    chunk_size: int = CHUNK_SIZE,
) -> Optimum:
    """Return the lowest point of an even grid, which includes the bounds.

    Args:
        f: maps points `[..., n]` to values `[...]`. NaN counts as infinity.
        bounds: `(lower, upper)`, both finite.
        points_per_axis: one number, or one per coordinate. The grid may hold 1e9 points.
        polish: refine the best points with `minimize`; a string names its method.
        chunk_size: the most points that exist at once.

    Example:
        >>> grid_search(lambda x: (x[..., 0] - 3) ** 2, bounds=(0, 10)).x.tolist()
        [3.0]
    """
    search, chunk_size = Search(f, bounds, polish), check_int("chunk_size", chunk_size)
    lower = search.box.lower
    listed: Any = (
        points_per_axis if hasattr(points_per_axis, "__len__") else [points_per_axis] * len(lower)
    )
    counts = [check_int("points_per_axis", count, minimum=2) for count in listed]
    if len(counts) != len(lower):
        raise ValueError(f"points_per_axis has {len(counts)} entries; pass one, or {len(lower)}.")
    total = math.prod(counts)
    if total > _MAX_GRID_POINTS:
        raise ValueError(
            f"The grid would hold about 1e{math.log10(total):.0f} points, and the limit is 1e9; "
            "lower points_per_axis, or use random_search or anneal."
        )
    last = torch.tensor(counts, dtype=torch.float64, device=lower.device) - 1
    for first in range(0, total, chunk_size):
        flat = torch.arange(first, min(first + chunk_size, total), device=lower.device)
        search(search.box.from_unit(torch.stack(torch.unravel_index(flat, counts), 1) / last))
    return search.result("grid_search", 1)


@torch.no_grad()
def random_search(
    f: Objective,
    *,
    bounds: Any,
    num_points: int = 10_000,
    polish: bool | str = False,
    chunk_size: int = CHUNK_SIZE,
    seed: int | None = None,
) -> Optimum:
    """Return the lowest of `num_points` uniform random points.

    It lies in the best fraction p of the box with probability `1 - (1 - p) ** num_points`.

    Args:
        f: maps points `[..., n]` to values `[...]`. NaN counts as infinity.
        bounds: `(lower, upper)`, both finite.
        num_points: how many to try.
        polish: refine the best points with `minimize`; a string names its method.
        chunk_size: the most points that exist at once.
        seed: makes the search repeatable, and leaves the global random state alone.

    Example:
        >>> best = random_search(lambda x: x.sin().sum(-1), bounds=([0, 0], [6, 6]), polish=True)
        >>> round(best.value.item(), 6)
        -2.0
    """
    search, chunk_size = Search(f, bounds, polish), check_int("chunk_size", chunk_size)
    num_points = check_int("num_points", num_points)
    with seeded(seed, search.box.lower.device):
        for first in range(0, num_points, chunk_size):
            search(search.random_points(min(chunk_size, num_points - first)))
        return search.result("random_search", 1)
