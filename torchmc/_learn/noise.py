"""Measuring the noise of an estimated likelihood during warm-up."""

import math

import torch
from torch import Tensor

from torchmc._state import Info
from torchmc._stateful import Stateful, keys

_MEMORY = 64


class NoiseGauge(Stateful):
    """Learns from pairs of warm-up steps that propose the current point again.

    Such a step is an ordinary Metropolis-Hastings move, with a step of length zero. The two fresh
    estimates give the noise; their shortfall against the kept one is what noise costs a proposal.

    Attributes:
        sd: The standard deviation of the log estimate; NaN until measured.
        bias: The typical shortfall in the log acceptance ratio.
    """

    _keys = keys("sd bias first differences shortfalls")
    sd: float
    bias: float
    first: Tensor
    differences: Tensor
    shortfalls: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.period = 30
        empty = like.new_zeros(0)
        self._keep(sd=math.nan, bias=0.0, first=empty, differences=empty, shortfalls=empty)

    def is_due(self, step: int) -> bool:
        return step % self.period in (10, 11)

    def update(self, info: Info) -> None:
        estimate = info.proposed.log_likelihood
        self.shortfalls = _recent(self.shortfalls, -info.log_ratio)
        if len(self.shortfalls):
            self.bias = max(0.0, self.shortfalls.median().item())
        if not len(self.first):
            self.first = estimate
            return
        self.differences = _recent(self.differences, estimate - self.first)
        self.first = estimate[:0]
        if len(self.differences):
            self.sd = (self.differences.square().mean() / 2).sqrt().item()


def _recent(old: Tensor, new: Tensor) -> Tensor:
    return torch.cat([old, new[new.isfinite()]])[-max(_MEMORY, len(new)) :]
