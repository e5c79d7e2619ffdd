"""The Nystrom estimator: the full estimator's basis, on a few of the points."""

from torch import Tensor

import torchmc.surrogates._dipoles as dipoles
from torchmc._core.checks import check_int
from torchmc._core.stateful import keys
from torchmc.surrogates._expansion import Expansion
from torchmc.surrogates._points import Sample
from torchmc.surrogates._radial import Radial, square_distances

_DEFAULT_COEFFICIENTS = 600


class Nystrom(Expansion):
    """Score matching with `f(x) = sum_a beta_a . grad_y k(y_a, x)` (Sutherland et al.).

    The M centres `y` are a sub-sample, every point enters the loss, and the penalty is the
    squared RKHS norm. A fit costs `O(N M^2 D^2 + M^3 D^3)`, and a gradient `O(M D)`.

    Args:
        num_centers: The most centres. By default `600 / D`, and at least 4.
        bandwidth: As for `Lite`, like `ridge`, `covariance`, `shape`, `base` and `whiten`.

    Example:
        >>> surrogate = Nystrom(num_centers=50).fit(torch.randn(500, 2))
    """

    _keys = keys("_basis _coefficients")
    _remedy = "Lower num_centers, or use Lite, whose size does not grow with the dimension."

    def __init__(
        self,
        *,
        num_centers: int | None = None,
        bandwidth: float | None = None,
        ridge: float | None = None,
        covariance: str = "gaussian",
        shape: float = 2.0,
        base: str = "flat",
        whiten: bool = True,
    ) -> None:
        super().__init__(bandwidth, ridge, covariance, shape, base, whiten)
        self._declare("_basis", "_coefficients")
        self.num_centers = None if num_centers is None else check_int("num_centers", num_centers)

    def _size(self, dim: int, count: int) -> int:
        return min(self.num_centers or max(4, _DEFAULT_COEFFICIENTS // dim), count)

    def _width(self, dim: int) -> int:
        return dim

    def _penalty(self, basis: Tensor, radial: Radial, fraction: float = 1.0) -> Tensor:
        return dipoles.gram(basis, basis, radial)

    def _block_moments(self, basis: Tensor, block: Sample, radial: Radial) -> tuple[Tensor, Tensor]:
        points, weights = block
        size, dim = basis.shape
        # Point i and centre a, an offset e apart, give the block u I + v e e^T of a matrix B, and
        # C = B^T B. Multiplying that out term by term is D / 3 times cheaper than forming B.
        square, root = square_distances(points, basis), weights.sqrt()[:, None]
        offsets = points[:, None] - basis
        u = -2 * root * radial.derivative(square, 1)
        ve = (-4 * root * radial.derivative(square, 2))[..., None] * offsets
        flat = ve.flatten(1)
        # Half of each term, since the transpose is added at the end.
        half = ((ve * square[..., None]).flatten(1).T @ flat).view(size, dim, size, dim)
        between = square_distances(basis, basis)[:, None, :, None]
        half.addcmul_((flat.T @ flat).view_as(half), between, value=-0.5).mul_(0.5)
        half += ((u[..., None] * points[:, None]).flatten(1).T @ flat).view_as(half)
        half -= (u.T @ flat).view(size, 1, size, dim) * basis.T[..., None]
        half.diagonal(dim1=1, dim2=3).add_(0.5 * (u.T @ u)[..., None])
        half = half.view(size * dim, size * dim)

        linear = dipoles.laplacian_gradient(basis, points, weights, radial)
        if self._gaussian_base:
            pull = root * points
            linear -= u.T @ pull + (ve * (offsets @ pull[..., None])).sum(0)
        return linear.flatten(), half + half.T

    def _value(self, points: Tensor) -> Tensor:
        basis = self._basis
        return dipoles.value(points, basis, self._coefficients.view_as(basis), self._radial)

    def _score(self, points: Tensor) -> Tensor:
        basis = self._basis
        return dipoles.score(points, basis, self._coefficients.view_as(basis), self._radial)
