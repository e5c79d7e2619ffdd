"""The basis of the full and Nystrom estimators: `psi_a(x)`, the gradient of `k(y_a, x)` in y_a.

Coefficients `beta` are `[M, D]`, and matrices order their columns as `beta.flatten()` does.
"""

import torch
from torch import Tensor

from torchmc.surrogates._radial import Radial, square_distances, weighted_offsets


def _along(points: Tensor, centers: Tensor, beta: Tensor) -> Tensor:
    """`beta[a] . (points[i] - centers[a])`, `[N, M]`."""
    return torch.addmm((beta * centers).sum(1), points, beta.T, beta=-1)


def value(points: Tensor, centers: Tensor, beta: Tensor, radial: Radial) -> Tensor:
    """`sum_a beta_a . psi_a` at `points`, `[N]`."""
    slopes = radial.derivative(square_distances(points, centers), 1)
    return -2 * (slopes * _along(points, centers, beta)).sum(1)


def score(points: Tensor, centers: Tensor, beta: Tensor, radial: Radial) -> Tensor:
    """The gradient of `value`, `[N, D]`."""
    square = square_distances(points, centers)
    bends = radial.derivative(square, 2) * _along(points, centers, beta)
    offsets = weighted_offsets(bends, points, centers)
    return torch.addmm(offsets, radial.derivative(square, 1), beta, beta=-4, alpha=-2)


def gram(points: Tensor, centers: Tensor, radial: Radial) -> Tensor:
    """The matrix `[N D, M D]` of `score`. Between the centres, it gives the RKHS norm."""
    offsets = points[:, None] - centers
    square = offsets.square().sum(2)
    scaled = (-4 * radial.derivative(square, 2)[..., None] * offsets).mT.contiguous()
    blocks = scaled[..., None] * offsets[:, None]
    blocks.diagonal(dim1=1, dim2=3).sub_(2 * radial.derivative(square, 1)[..., None])
    return blocks.reshape(points.numel(), centers.numel())


def laplacian_gradient(points: Tensor, sources: Tensor, weights: Tensor, radial: Radial) -> Tensor:
    """The gradient `[N, D]` of `xi = sum_i weights[i] laplacian k(sources[i], .)` at `points`.

    Row a is also the weighted sum over the sources of the Laplacian of a dipole at `points[a]`.
    """
    slopes = radial.laplacian(square_distances(points, sources), points.shape[1], 1)
    return weighted_offsets(slopes * (2 * weights), points, sources)
