"""Stochastic approximation of a proposal's overall scale."""

import torch
from torch import Tensor

from torchmc._core.stateful import Stateful, keys


def optimal_acceptance(dim: int) -> float:
    """The best acceptance rate of a random walk on a Gaussian: from 0.44 in 1-d to 0.234."""
    return 0.234 + 0.206 / dim


class AcceptanceControl(Stateful):
    """Robbins-Monro steps on a log scale, towards a mean acceptance probability of `target`."""

    _keys = keys("count")
    count: int

    def __init__(self, target: float) -> None:
        super().__init__()
        self.target = target
        self._keep(count=0)

    def factor(self, accept_prob: Tensor) -> Tensor:
        """The number by which to multiply the scale after a step with `accept_prob` `[C]`."""
        self.count += 1
        # More chains make the signal less noisy, so the gain can stay high for longer.
        gain = min(2.0, 2.0 * len(accept_prob) ** 0.25 * (self.count + 3) ** -0.6)
        return torch.exp(gain * (accept_prob.mean() - self.target))
