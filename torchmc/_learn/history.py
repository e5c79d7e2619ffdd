"""A bounded record of evaluated points."""

import torch
from torch import Tensor

from torchmc._core.state import CONTEXT, State, temper
from torchmc._core.stateful import Stateful, keys


def joint_position(state: State) -> Tensor:
    """The position in float64, followed by the other blocks' columns inside a Gibbs sweep."""
    if CONTEXT not in state.extras:
        return state.position.double()
    return torch.cat([state.position, state.extras[CONTEXT]], 1).double()


class History(Stateful):
    """The latest `capacity` rows of the states appended to it.

    Prior and likelihood are kept apart, so that the values stay usable as tempering moves on.
    """

    _keys = keys("rows total")
    rows: Tensor
    total: int

    def __init__(self, state: State, capacity: int) -> None:
        super().__init__()
        points = joint_position(state)
        self._keep(rows=points.new_zeros(capacity, points.shape[1] + 2), total=0)

    def __len__(self) -> int:
        return min(self.total, len(self.rows))

    def append(self, state: State) -> None:
        terms = torch.stack([state.log_prior, state.log_likelihood], 1).double()
        new = torch.cat([joint_position(state), terms], 1)[-len(self.rows) :]
        self.rows[self._slots(self.total, self.total + len(new))] = new
        self.total += len(new)

    def latest(self, beta: Tensor, count: int | None = None) -> tuple[Tensor, Tensor]:
        """The last `count` points `[N, D]`, oldest first, and their log densities at `beta`."""
        count = len(self) if count is None else min(count, len(self))
        rows = self.rows[self._slots(self.total - count, self.total)]
        rows = rows[rows[:, :-2].isfinite().all(1)]
        return rows[:, :-2], rows[:, -2] + temper(rows[:, -1], beta)

    def _slots(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.rows.device) % len(self.rows)
