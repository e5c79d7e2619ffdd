"""What every local method shares: the starts' positions, budgets and paths."""

import copy

import torch
from torch import Tensor

from torchmc.optimize._problem import Problem, largest, magnitude


class Run:
    """The progress of B starts. Methods move them by `advance`, and pass no judgement.

    Attributes:
        usable: the rows at whose start the problem is defined.
        unbounded: `[B]`, the starts already shown to fall without limit.
        floor: `[B]`, the size of gradient that counts as 1. It is smaller for an objective on a
            tiny scale, which would otherwise look solved at its start.
        radius: `[B, n]`, the longest step that a line search may try in each coordinate. It grows
            to twice the longest step accepted so far. None means no such limit.
        tolerance: of the verdict. Its default depends on what the first evaluation shows, so the
            caller sets it, and `max_iterations`, after construction.
    """

    tolerance: float
    max_iterations: int

    def __init__(self, problem: Problem, init: Tensor, *, record: bool, cautious: bool) -> None:
        self.problem = problem
        self.x = problem.box.clamp(init.double())
        self.iterations = torch.zeros(len(init), dtype=torch.long, device=init.device)
        self.floor = self.x.new_ones(len(init))
        self.unbounded = torch.zeros_like(self.iterations, dtype=torch.bool)
        self.first_value = torch.full_like(self.floor, torch.nan)

        rows = init.isfinite().all(1).nonzero()[:, 0]
        point = problem.linearize(self.x[rows])
        singular = ~point.is_finite()
        if singular.any():
            # Norms, roots and logarithms have no derivative at just the round numbers and bounds
            # that people start from.
            beside = problem.linearize(self._beside(point.x[singular]))
            defined = (point.value + point.cons.sum(1)).isfinite() | self._on_bound(point.x)
            rescued = beside.is_finite() & defined[singular]
            point[singular.nonzero()[rescued, 0]] = beside[rescued]
        self.x[rows], self.first_value[rows] = point.x, point.value
        slope = largest(point.grad * magnitude(point.x))
        self.floor[rows] = torch.maximum(slope, point.value.abs()).clamp(max=1)
        self.floor[~(self.floor > 0)] = 1
        self.usable = rows[point.is_finite()]
        self.start = self.x.clone()
        self.radius = magnitude(self.x / 10) if cautious else None
        self._moves: list[tuple[Tensor, Tensor, Tensor]] | None = [] if record else None

    @property
    def aim(self) -> float:
        """The error at which methods stop: a gradient just within tolerance can leave x far off."""
        return self.tolerance / 1000

    def _on_bound(self, x: Tensor) -> Tensor:
        return ((x == self.problem.box.lower) | (x == self.problem.box.upper)).any(1)

    def _beside(self, x: Tensor) -> Tensor:
        box = self.problem.box
        uneven = torch.linspace(0.5, 1, x.shape[1]).to(x)
        step = 1e-4 * uneven * torch.minimum(magnitude(x), box.upper - box.lower)
        return torch.where(x + step < box.upper, x + step, x - step)

    def advance(self, rows: Tensor, x: Tensor) -> None:
        """Move `rows` to `x`, which counts as one iteration of each."""
        if self.radius is not None:
            self.radius[rows] = torch.maximum(self.radius[rows], 2 * (x - self.x[rows]).abs())
        self.x[rows] = x
        self.iterations[rows] += 1
        if self._moves is not None:
            self._moves.append((rows, self.iterations[rows], x.clone()))

    def restarted(self) -> "Run":
        """Return a separate run from the same starts."""
        twin = copy.copy(self)
        twin.x, twin.iterations = self.start.clone(), torch.zeros_like(self.iterations)
        twin._moves = None if self._moves is None else []
        return twin

    def adopt(self, twin: "Run", rows: Tensor) -> None:
        """Replace the course of `rows` by the one they took in `twin`."""
        self.x[rows], self.iterations[rows] = twin.x[rows], twin.iterations[rows]
        if self._moves is not None and twin._moves is not None:
            self._moves = [
                (moved[keep], steps[keep], x[keep])
                for moves, invert in ((self._moves, True), (twin._moves, False))
                for moved, steps, x in moves
                if (keep := torch.isin(moved, rows, invert=invert)).any()
            ]

    def has_budget(self, rows: Tensor) -> Tensor:
        return self.iterations[rows] < self.max_iterations

    def diverged(self, rows: Tensor, value: Tensor) -> Tensor:
        """Say where the value, or the point while the value fell, has run off to infinity."""
        first = self.first_value[rows]
        far = largest(self.x[rows]) > 1e15 * largest(magnitude(self.start[rows]))
        return (value < -1e25 * magnitude(first)) | (far & (value < first)) | self.unbounded[rows]

    def noise(self, rows: Tensor, value: Tensor) -> Tensor:
        """Return the change in `value` that rounding alone could explain."""
        return 20 * self.problem.eps * torch.maximum(value.abs(), self.floor[rows])

    def path(self) -> Tensor | None:
        """Return `[B, steps + 1, n]`, in which a start that ends early repeats its last point."""
        if self._moves is None:
            return None
        path = self.x[:, None].repeat(1, int(self.iterations.max()) + 1, 1)
        path[:, 0] = self.start
        for rows, steps, x in self._moves:
            path[rows, steps] = x
        return path
