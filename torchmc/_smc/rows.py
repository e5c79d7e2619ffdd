"""Evaluated points as one tensor `[N, D + 2]`: position, log prior and log likelihood."""

import torch
from torch import Tensor

from torchmc._core.state import State
from torchmc._learn.searching import as_rows
from torchmc._mcmc.seams import turned_state


def log_density(rows: Tensor, beta: Tensor) -> Tensor:
    """`[N]`, under the power `beta` `[]`, which is above zero."""
    return rows[:, -2] + beta * rows[:, -1]


def turned_rows(rows: Tensor, turn: Tensor) -> Tensor:
    """The same points, after the seams of periodic parameters have moved."""
    state = State(rows[:, :-2], rows[:, -2], rows[:, -1], torch.ones_like(rows[:, -1]))
    return as_rows(turned_state(state, turn))
