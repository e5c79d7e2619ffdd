"""Sparing a black box the absurd points that warm-up tries."""

import math

import torch
from torch import Tensor

from torchmc._core.state import Evaluate, State, where_rows
from torchmc._core.stateful import Stateful, keys
from torchmc._spaces.space import Space


class Leash(Stateful):
    """Rejects, without a call, points that the prior finds far less likely than every chain's.

    A solver can take hours on a rate that is a million times too large. The leash lengthens as
    chains leave the prior's bulk, so data that contradict the prior still get their way. It is not
    a valid move, and is for warm-up only.
    """

    _keys = keys("start")
    start: Tensor

    def __init__(self, space: Space, state: State) -> None:
        super().__init__()
        self.space = space
        self._keep(start=state.log_prior.max())

    def around(self, state: State, evaluate: Evaluate) -> Evaluate:
        lowest = state.log_prior.min()
        floor = lowest - (self.start - lowest).clamp(min=0) - 40 - 3 * math.sqrt(self.space.dim)

        def leashed(position: Tensor, beta: Tensor, *, grad: bool = False) -> State:
            near = self.space.log_prior(position)[1] > floor
            return evaluate(where_rows(near, position, torch.nan * position), beta, grad=grad)

        return leashed
