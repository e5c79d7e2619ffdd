"""Covariance estimates, pooled over chains and kept in float64."""

import torch
from torch import Tensor

from torchmc._core.linalg import try_cholesky
from torchmc._core.stateful import Stateful, keys


def cholesky_or(covariance: Tensor, fallback: Tensor) -> Tensor:
    """The Cholesky factor of `covariance`, or `fallback` if there is none. No host sync."""
    # Jitter in proportion to the diagonal treats parameters of every scale alike.
    factor, failed = try_cholesky(covariance + 1e-12 * covariance.diag().diag())
    return torch.where(failed, fallback, factor.to(fallback))


def shrunk_covariance(points: Tensor) -> Tensor:
    """The covariance of `points` `[N, D]`, with correlations damped when N is small beside D."""
    count, dim = points.shape
    covariance = points.double().T.cov(correction=0).view(dim, dim)
    weight = min(1.0, (dim / count) ** 2) if count < 10 * dim else 0.0
    return covariance.lerp(covariance.diag().diag(), weight)


class RunningMoments(Stateful):
    """A mean and covariance that forget their past at a rate the caller sets."""

    _keys = keys("mean covariance")
    mean: Tensor
    covariance: Tensor

    def __init__(self, position: Tensor, factor: Tensor) -> None:
        super().__init__()
        self.restart(position, factor)

    def restart(self, position: Tensor, factor: Tensor) -> None:
        """Start at the mean of `position` `[C, D]`, with covariance `factor @ factor.T`."""
        factor = factor.double()
        self._keep(mean=position.double().mean(0), covariance=factor @ factor.T)

    def update(self, position: Tensor, gain: float) -> None:
        deviation = position.double() - self.mean
        self.mean.add_(deviation.mean(0), alpha=gain)
        self.covariance.addmm_(deviation.T, deviation, beta=1 - gain, alpha=gain / len(position))
