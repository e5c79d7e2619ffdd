"""The engine's search for modes, for a driver that makes its own calls and saves only their rows.

A row is a position, its log prior and its log likelihood. The search is a generator, which cannot
be saved. But it has random numbers of its own, so after a resume it asks for the same points again.
"""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._core.rng import aside
from torchmc._core.state import State
from torchmc._core.threads import one_thread
from torchmc._engine.coordinates import Coordinates
from torchmc._engine.evaluated import Evaluated, joined
from torchmc._engine.model import Model
from torchmc._engine.optimiser import Asking, barrier
from torchmc._engine.search import Search

# Beyond this, local optimisations by differences cost more than a run has to spare.
MOST_DIM = 64


class Modes(NamedTuple):
    """K Laplace approximations, largest first.

    Attributes:
        centres: `[K, D]`, as positions.
        scales: `[K, D]`, the units in which the `precisions` `[K, D, D]` are given.
        heights: `[K]`, the log densities at the centres.
        log_masses: `[K]`, less `D log(2 pi) / 2`.
        coordinates: Those of the search.
    """

    centres: Tensor
    scales: Tensor
    precisions: Tensor
    heights: Tensor
    log_masses: Tensor
    coordinates: Coordinates

    @property
    def roots(self) -> Tensor:
        """`[K, D, D]`, of the covariances."""
        sizes, turns = torch.linalg.eigh(self.precisions)
        widths = sizes.maximum(1e-15 * sizes[:, -1:]).rsqrt()
        return self.scales[..., None] * turns * widths[:, None]


def as_rows(state: State) -> Tensor:
    """`[C, D + 2]`."""
    return torch.column_stack([state.position, state.log_prior, state.log_likelihood])


class Searching:
    """A `search` under way, on the likelihood to the power `beta`. A subclass says what it does.

    Args:
        model: Gives the parameters only. It is never called.
        bound: As `Search` takes it.

    Attributes:
        asked: `[N, D]`, the positions that it waits for; empty at its end.
        spent: How many it has had.
    """

    def __init__(self, model: Model, seed: int, beta: float, bound: float | None) -> None:
        self.model, self.seed, self.beta, self.spent = model, seed, beta, 0
        self.parts: list[Evaluated] = []
        self.search = Search(model, lambda: joined(self.parts), bound)
        self._asking = self._ask()
        self._send(None)

    def _ask(self) -> Asking:
        raise NotImplementedError

    def tell(self, rows: Tensor) -> None:
        """Answer all of `asked`."""
        self.spent += len(rows)
        self._send(self.entered(rows, self._points))

    def catch_up(self, rows: Tensor) -> Tensor:
        """Take the answers in `rows`, which are all so far, and return those that are still good.

        Another processor rounds differently, and may take another path.
        """
        while len(self.asked):
            known = rows[self.spent :][: len(self.asked)]
            if not torch.allclose(known[:, :-2], self.asked[: len(known)], 1e-9, 0, True):
                return rows[: self.spent]
            if len(known) < len(self.asked):
                break
            self.tell(known)
        return rows

    def _send(self, answer: Evaluated | None) -> None:
        self._points = self.model.coordinates.centre[None][:0]
        stream = aside(self.seed + 1 + self.spent, self.model.space.device)
        with stream, one_thread(), suppress(StopIteration):
            self._points = self._asking.send(answer)  # type: ignore[arg-type]
        self.asked = self.model.position(self._points)

    def entered(self, rows: Tensor, points: Tensor | None = None) -> Evaluated:
        """Add `rows` to the search's table. Their `points` are in its coordinates."""
        coordinates = self.model.coordinates
        if points is None:
            points = coordinates.points(rows[:, :-2].double()).nan_to_num(0.0, 0.0, 0.0)
        values = self.beta * rows[:, -1].double()
        if self.model.joint:
            values = values + rows[:, -2] + coordinates.position(points)[1]
        self.parts.append(self.model.scored(points, values[:, None], points[:, :0]))
        return self.parts[-1]

    def modes(self, most: int | None = None) -> Modes | None:
        """Those found so far, if any."""
        if not (optima := self.search.modes[:most]):
            return None
        points = torch.stack([optimum.point for optimum in optima])
        coordinates, leaf = self.model.coordinates, points.clone().requires_grad_()
        with torch.enable_grad():
            centres, log_jacobian = coordinates.position(leaf)
            (scales,) = torch.autograd.grad(centres.sum(), leaf)
        values, masses = points.new_tensor([(o.value, o.log_mass) for o in optima]).T
        walls, precisions = barrier(self.model, points), torch.stack([o.precision for o in optima])
        heights = values - walls - log_jacobian.detach()
        return Modes(centres.detach(), scales, precisions, heights, masses - walls, coordinates)
