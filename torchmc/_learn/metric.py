"""Learning the linear map that whitens a target, from draws and their gradients."""

import torch
from torch import Tensor

from torchmc._core.stateful import Stateful, keys

# Where the gradient barely changes, as on a straight slope, the estimate of scale is unbounded.
_MAX_GROWTH = 10.0


def apply(factor: Tensor, rows: Tensor) -> Tensor:
    """`factor @ row` for each of `rows` `[C, D]`. A diagonal `factor` is `[D]`."""
    return rows * factor if factor.ndim == 1 else rows @ factor.T


def apply_transposed(factor: Tensor, rows: Tensor) -> Tensor:
    """`factor.T @ row` for each of `rows` `[C, D]`."""
    return rows * factor if factor.ndim == 1 else rows @ factor


class Metric(Stateful):
    """A factor `F` such that the target is close to a standard normal in `z`, where `x = F z`.

    `F @ F.T` is the geometric mean of the covariance of the draws and the inverse covariance of
    their gradients. For a Gaussian the sampling errors of the two cancel, so a few points give
    the answer, even while the chains are still on their way. Each refit corrects the last one.

    Args:
        factor: The first guess, `[D]` or `[D, D]`; it must be diagonal.
    """

    _keys = keys("factor inverse origin sums products count")
    factor: Tensor
    inverse: Tensor
    origin: Tensor
    sums: Tensor
    products: Tensor
    count: int

    def __init__(self, factor: Tensor) -> None:
        super().__init__()
        self.dense = factor.ndim == 2
        factor = factor.to(torch.float64, copy=True)
        self._keep(
            factor=factor,
            inverse=factor.diag().reciprocal().diag() if self.dense else factor.reciprocal(),
            origin=factor.new_zeros(2, 1, len(factor)),
            sums=factor.new_zeros(2, len(factor)),
            products=factor.new_zeros(2, *factor.shape),
            count=0,
        )

    def whiten(self, position: Tensor) -> Tensor:
        return apply(self.inverse, position.double())

    def add(self, position: Tensor, grad: Tensor | None) -> None:
        """Note draws `[C, D]`. Without gradients the next refit matches their covariance."""
        white = self.whiten(position)
        slope = torch.zeros_like(white)
        if grad is not None:
            slope = apply_transposed(self.factor, grad.double())
        pair = torch.stack([white, slope])
        if self.count == 0:
            self.origin = pair[:, :1]
            self.sums.zero_()
            self.products.zero_()
        pair = pair - self.origin
        self.sums += pair.sum(1)
        self.products += pair.mT @ pair if self.dense else pair.square().sum(1)
        self.count += len(position)

    def refit(self) -> Tensor:
        """Correct the factor by the draws noted since the last refit, and forget them.

        Returns:
            `[D]`, by how much each principal axis was stretched.
        """
        count, self.count = self.count, 0
        mean, moments = self.sums / count, self.products / count
        if self.dense:
            moments = moments - mean[:, :, None] * mean[:, None]
            spread, slope = moments.diagonal(dim1=1, dim2=2)
        else:
            spread, slope = moments - mean.square()
        scale = torch.where(slope > 0, (spread / slope) ** 0.25, spread.sqrt())
        scale = torch.where((scale > 0) & scale.isfinite(), scale.clamp(max=_MAX_GROWTH), 1.0)
        self.factor = self.factor * scale
        self.inverse = self.inverse / (scale[:, None] if self.dense else scale)
        dim = len(scale)
        if not self.dense or count <= dim or not (spread > 0).all():
            return scale
        outer = scale[:, None] * scale
        covariance, precision = moments[0] / outer, moments[1] * outer
        if not moments.isfinite().all():
            return scale
        if (slope > 0).all():
            covariance = _damped(covariance, 0.1 * dim / count)
            root = _power(covariance, 0.5)
            middle = _power(root @ _damped(precision, 0.1 * dim / count) @ root, -0.5)
            covariance = root @ middle @ root
        else:
            covariance = _damped(covariance, (dim / count) ** 2)
        values, vectors = torch.linalg.eigh(covariance)
        stretch = values.clamp(1e-8, _MAX_GROWTH**2).sqrt()
        self.factor = self.factor @ (vectors * stretch) @ vectors.T
        self.inverse = (vectors / stretch) @ vectors.T @ self.inverse
        return stretch * (scale @ vectors.square())


def _damped(matrix: Tensor, weight: float) -> Tensor:
    return matrix.lerp(matrix.diag().diag(), max(weight, 1e-8))


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * values.clamp(min=1e-14 * values[-1]) ** exponent) @ vectors.T
