"""Evaluated points as one tensor `[N, D + 2]`: position, log prior and log likelihood."""

import torch
from torch import Tensor

from torchmc._mcmc.seams import turned_state
from torchmc._state import State


def as_rows(state: State) -> Tensor:
    return torch.column_stack([state.position, state.log_prior, state.log_likelihood])


def from_rows(rows: Tensor, beta: Tensor) -> State:
    """The points under the power `beta` `[]`."""
    return State(rows[:, :-2], rows[:, -2], rows[:, -1], beta.expand(len(rows)))


def turned_rows(rows: Tensor, turn: Tensor) -> Tensor:
    """The same points, after the seams of periodic parameters have moved."""
    return as_rows(turned_state(from_rows(rows, rows.new_ones(())), turn))
