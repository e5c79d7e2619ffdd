"""The derivatives that come with a model's calls: a gradient, or Jacobians in the archive."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from torchmc._core.checks import rows_at_once
from torchmc._core.state import LIKELIHOOD_GRAD, PRIOR_GRAD
from torchmc._engine.coordinates import TURN, Coordinates
from torchmc._engine.evaluated import Evaluated
from torchmc._targets.density import Density
from torchmc._targets.in_torch import Autograd
from torchmc._targets.simulator import Simulator

# The maps from points to a user's parameters are free and smooth, and are differenced at this step.
_MAP_STEP = 1e-5
# Autograd keeps every intermediate result of a batch, so it gets no more points at once.
_BATCH = 128

# From points `[N, D]` to the parameters as the user states them.
ValuesOf = Callable[[Tensor], Mapping[str, Tensor]]


class Derivatives(ABC):
    """Reads the column of that name in a table.

    Attributes:
        tolerance: The share by which they may differ from a difference.
        autograd: If they are its doing, and not the user's.
        is_right: None until they have been verified.
    """

    tolerance: ClassVar[float]

    def __init__(self, autograd: Autograd | None) -> None:
        self.autograd = autograd
        self.is_right: bool | None = None

    @property
    def are_used(self) -> bool:
        return bool(self.is_right) and (self.autograd is None or self.autograd.is_on)

    def settle(self, is_right: bool) -> None:
        self.is_right = is_right
        if self.autograd:
            self.autograd.is_on = is_right

    @abstractmethod
    def along(
        self, rows: Evaluated, directions: Tensor, coordinates: Coordinates, values_of: ValuesOf
    ) -> Tensor:
        """`[N, K, M]`, the slopes of the results along `directions` `[K, D]`; NaN if unknown."""


class Gradients(Derivatives):
    """Of a target in torch. The table holds them, in its own coordinates."""

    # A part that autograd misses may be slight far from the posterior, and decide it nearby.
    tolerance = 1e-3
    autograd: Autograd

    def along(
        self, rows: Evaluated, directions: Tensor, coordinates: Coordinates, values_of: ValuesOf
    ) -> Tensor:
        if rows.derivatives is None:
            return rows.points.new_full((len(rows.points), len(directions), 1), math.nan)
        return directions @ rows.derivatives[..., None]


def evaluate(
    density: Density, coordinates: Coordinates, points: Tensor, *, joint: bool, grad: bool
) -> tuple[Tensor, Tensor | None]:
    """The log likelihood `[N]`, or if `joint` the log density; and if `grad`, its gradient."""
    with torch.set_grad_enabled(grad):
        leaf = points.detach().requires_grad_(grad)
        position, log_jacobian = coordinates.position(leaf)
    values, pulls = [], []
    for part in position.detach().to(density.space.dtype).split(_BATCH if grad else len(points)):
        state = density(part, part.new_ones(len(part)), grad=grad)
        values.append(state.log_likelihood.double())
        if joint:
            values[-1] = values[-1] + state.log_prior
        if grad:
            pulls.append(state.extras[LIKELIHOOD_GRAD] + joint * state.extras[PRIOR_GRAD])
    value = torch.cat(values) + log_jacobian.detach() if joint else torch.cat(values)
    if not grad:
        return value, None
    seeds = torch.cat(pulls).double(), torch.full_like(log_jacobian, joint)
    return value, torch.autograd.grad((position, log_jacobian), leaf, seeds)[0]


class Jacobians(Derivatives):
    """Of a simulator. They are too large for the table, which holds their keys in the archive."""

    # A solver's sensitivities are seldom more exact than its steps.
    tolerance = 0.05

    def __init__(self, simulator: Simulator) -> None:
        super().__init__(simulator._autograd)
        if self.autograd:
            self.autograd.is_on = True
        self.archive = simulator.archive
        self.layout = self.archive._layout("points")

    def stated(self, rows: Evaluated) -> Tensor:
        """`[N, M, P]`, in the parameters as `flat` orders them."""
        shape = len(rows.points), self.archive._layout("outputs").size, self.layout.size
        found = np.full(shape, math.nan)
        if rows.derivatives is not None:
            for block, key in zip(found, rows.derivatives.numpy(force=True), strict=True):
                if (jacobian := self.archive._jacobian_at(key.tobytes())) is not None:
                    block[:] = jacobian
        # A run with some density has gaps only in outputs that its likelihood does not read.
        gaps = ~rows.outputs.isfinite() & ~rows.failed[:, None]
        return torch.from_numpy(found).to(rows.points).masked_fill(gaps[..., None], 0.0)

    def flat(self, values: Mapping[str, Tensor]) -> Tensor:
        """`[N, P]`, the parameters that the simulator gets."""
        parts = [values[name] for name in self.layout.shapes]
        return torch.cat([part.reshape(len(part), -1) for part in parts], 1)

    def along(
        self, rows: Evaluated, directions: Tensor, coordinates: Coordinates, values_of: ValuesOf
    ) -> Tensor:
        found, size = [], rows_at_once(self.layout.size * (rows.outputs.shape[1] + len(directions)))
        for first in range(0, len(rows.points), size):
            some = rows.take(slice(first, first + size))
            points = some.points[:, None]
            room = torch.where(coordinates.bounded, points.minimum(TURN - points), math.inf)
            steps = (room / directions.abs() / 100).amin(2, keepdim=True).clamp(max=_MAP_STEP)
            up, down = (
                self.flat(values_of((points + sign * steps * directions).flatten(0, 1)))
                for sign in (1, -1)
            )
            rates = (up - down).unflatten(0, steps.shape[:2]) / (2 * steps)
            found.append(rates @ self.stated(some).mT)
        return torch.cat(found)
