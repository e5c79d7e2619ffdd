"""Measuring the noise of an estimated likelihood during warm-up."""

import math

import torch
from torch import Tensor

from torchmc._core.state import Info
from torchmc._core.stateful import Stateful, keys

_MEMORY = 64


class NoiseGauge(Stateful):
    """Learns from pairs of warm-up steps that propose the current point again.

    Such a step is an ordinary Metropolis-Hastings move, with a step of length zero. The two fresh
    estimates give the noise; their shortfall against the kept one is what noise costs a proposal.

    Attributes:
        sd: The standard deviation of the log estimate; NaN until measured.
        bias: The typical shortfall in the log acceptance ratio.
    """

    _keys = keys("sd bias first differences levels shortfalls")
    sd: float
    bias: float
    first: Tensor
    differences: Tensor
    levels: Tensor
    shortfalls: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.period = 30
        empty = like.new_zeros(0)
        self._keep(sd=math.nan, bias=0.0)
        self._keep(first=empty, differences=empty, levels=empty, shortfalls=empty)

    def is_due(self, step: int) -> bool:
        return step % self.period in (10, 11)

    def update(self, info: Info) -> None:
        estimate = info.proposed.log_likelihood
        if len(self.first):
            # The mean of a pair says where it was taken, and nothing about its difference.
            levels = info.proposed.log_prior + (estimate + self.first) / 2
            pairs = torch.stack([estimate - self.first, levels], 1)
            self._add(pairs[pairs.isfinite().all(1)], info.proposed.position.shape[1])
        self.first = estimate[:0] if len(self.first) else estimate
        self.shortfalls = _recent(self.shortfalls, -info.log_ratio[info.log_ratio.isfinite()])
        if len(self.shortfalls):
            self.bias = max(0.0, self.shortfalls.median().item())

    def _add(self, pairs: Tensor, dim: int) -> None:
        """Keep the pairs that lie about as high as the latest: far out, noise is often larger."""
        if not len(pairs):
            return
        differences, levels = pairs.T
        typical = levels.quantile(0.5)
        floor = typical - 3 - math.sqrt(dim) - 2 * differences.abs().quantile(0.5)
        # Files of format 1 hold no levels.
        known = torch.cat([typical.expand(len(self.differences) - len(self.levels)), self.levels])
        near, still_near = levels > floor, known > floor
        if not still_near.all():
            self.shortfalls = self.shortfalls[-2 * int(still_near.sum()) - len(self.first) :]
        self.differences = _recent(self.differences[still_near], differences[near])
        self.levels = _recent(known[still_near], levels[near])
        self.sd = (self.differences.square().mean() / 2).sqrt().item()


def _recent(old: Tensor, new: Tensor) -> Tensor:
    return torch.cat([old, new])[-max(_MEMORY, len(new)) :]
