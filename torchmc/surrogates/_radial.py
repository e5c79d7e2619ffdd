"""Covariance functions of the squared distance, and their derivatives."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Products of anything smaller are subnormal, on which CPUs multiply matrices many times slower.
_LEAST_EXPONENT = -150.0


def square_distances(x: Tensor, y: Tensor) -> Tensor:
    """`[N, M]`, between the rows of `x` `[N, D]` and `y` `[M, D]`, which should be centred."""
    return torch.addmm(x.square().sum(1, keepdim=True) + y.square().sum(1), x, y.T, alpha=-2)


class Radial(NamedTuple):
    """`k(x, y) = g(s)` with `s = |x - y|^2`.

    The Gaussian is `exp(-s / (2 bandwidth^2))`, and with a `shape` a, the rational quadratic is
    `(1 + s / (2 a bandwidth^2))^-a`.
    """

    bandwidth: float
    shape: float | None = None

    def derivative(self, s: Tensor, order: int = 0) -> Tensor:
        """The derivative of `g` of that order."""
        rate = -0.5 / self.bandwidth**2
        if self.shape is None:
            value = (s * rate).clamp(min=_LEAST_EXPONENT).exp()
            return value * rate**order if order else value
        factor = math.prod(rate * (1 + i / self.shape) for i in range(order))
        return factor * torch.exp(-(self.shape + order) * torch.log1p(s * (-rate / self.shape)))

    def laplacian(self, s: Tensor, dim: int, order: int = 0) -> Tensor:
        """The Laplacian of `k` in either argument, differentiated `order` times by `s`."""
        first, second = self.derivative(s, order + 1), self.derivative(s, order + 2)
        return torch.addcmul((2 * dim + 4 * order) * first, s, second, value=4)


def weighted_offsets(weights: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`sum_a weights[i, a] * (x[i] - y[a])`, `[N, D]`, without forming the differences."""
    return torch.addmm(weights.sum(1, keepdim=True) * x, weights, y, alpha=-1)
