"""The lite estimator: a sum of bumps on a sub-sample of the points."""

import torch
from torch import Tensor

from torchmc._core.checks import check_choice, check_int, check_memory
from torchmc._core.stateful import keys
from torchmc.surrogates._expansion import Expansion, blocks
from torchmc.surrogates._points import Sample, spread
from torchmc.surrogates._radial import Radial, square_distances
from torchmc.surrogates._solvers import conjugate_gradient

_DEFAULT_CENTERS = 500
_LARGEST_DIRECT_SOLVE = 4000
_PRECONDITIONER_RANK = 500


class Lite(Expansion):
    """Score matching with `f(x) = sum_a alpha_a k(z_a, x)` (Strathmann et al., "KMC lite").

    The centres `z` are a sub-sample of the points. Away from them the gradient fades to zero, so
    that `KernelHMC` falls back to a random walk. With M centres and N points a fit costs
    `O(M^2 N)`, and a gradient `O(M D)`.

    Args:
        num_centers: The most centres; 500 by default.
        bandwidth: The length scale of `k`, in whitened units. Cross-validated by default.
        ridge: The weight of the penalty beside the mean loss. Cross-validated by default.
        covariance: `k`: "gaussian" or "rational_quadratic".
        shape: The exponent of the rational quadratic.
        base: "flat", or "gaussian" to fit `f` as a correction to a standard normal in the
            whitened coordinates, which makes the density proper.
        whiten: Whether to fit where the points have unit covariance, or only to centre them.
            Queries and results are in the caller's coordinates either way.
        penalty: The squared norm of `f` in the "rkhs", that of the "coefficients", or "both".
        solver: "cholesky", or "cg" for conjugate gradients with a low-rank preconditioner, at
            `O(M N D)` an iteration. "auto" takes "cg" above 4,000 centres.

    Attributes:
        bandwidth: The value in use, after a fit.
        ridge: Likewise.

    Example:
        >>> surrogate = Lite().fit(torch.randn(500, 2))
        >>> slope = surrogate.gradient([1.0, 0.0])
    """

    _keys = keys("_basis _coefficients _norms _table")
    _remedy = "Lower num_centers: a few hundred centres still learn from all the points."
    # What every gradient needs: the centres' squared norms, and `2 alpha_a [z_a, 1]`.
    _norms: Tensor
    _table: Tensor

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
        penalty: str = "rkhs",
        solver: str = "auto",
    ) -> None:
        super().__init__(bandwidth, ridge, covariance, shape, base, whiten)
        self.num_centers = None if num_centers is None else check_int("num_centers", num_centers)
        self.penalty = check_choice("penalty", penalty, ("coefficients", "rkhs", "both"))
        self.solver = check_choice("solver", solver, ("auto", "cholesky", "cg"))
        self._declare("_basis", "_coefficients", "_norms", "_table")

    def _size(self, dim: int, count: int) -> int:
        return min(self.num_centers or _DEFAULT_CENTERS, count)

    def _is_iterative(self, size: int) -> bool:
        return self.solver == "cg" or (self.solver == "auto" and size > _LARGEST_DIRECT_SOLVE)

    def _check_size(self, dim: int, device: torch.device, count: int) -> None:
        size = self._size(dim, count)
        if not self._is_iterative(size):
            return super()._check_size(dim, device, count)
        columns = min(count, self._point_limits(dim)[1]) + (self.penalty != "coefficients") * size
        check_memory(f"Lite with {size:,} centres", 1.5 * 8 * size * columns, device, self._remedy)

    def _penalty(self, basis: Tensor, radial: Radial, fraction: float = 1.0) -> Tensor:
        # More centres share the same function between them, with a smaller sum of squares.
        diagonal = basis.new_full((len(basis),), 0.0 if self.penalty == "rkhs" else fraction)
        if self.penalty == "coefficients":
            return diagonal.diag()
        return radial.derivative(square_distances(basis, basis)) + diagonal.diag()

    def _linear(
        self, basis: Tensor, block: Sample, radial: Radial
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return b, the squared distances `[M, N]`, and `2 sqrt(weight) g'` at them."""
        points, weights = block
        square = square_distances(basis, points)
        slopes = radial.derivative(square, 1)
        terms = radial.laplacian(square, points.shape[1])
        if self._gaussian_base:
            terms += 2 * slopes * (basis @ points.T - points.square().sum(1))
        return terms @ weights, square, slopes.mul_(2 * weights.sqrt())

    def _block_moments(self, basis: Tensor, block: Sample, radial: Radial) -> tuple[Tensor, Tensor]:
        linear, square, slopes = self._linear(basis, block, radial)
        # The law of cosines gives (z_a - x).(z_b - x) without a loop over the dimensions.
        cross = (slopes * square) @ slopes.T
        quadratic = (slopes @ slopes.T).mul_(square_distances(basis, basis))
        return linear, quadratic.sub_(cross).sub_(cross.T).mul_(-0.5)

    def _solve_basis(self, sample: Sample, count: int) -> Tensor:
        basis, radial, ridge = self._basis, self._radial, self.ridge
        assert ridge is not None
        if not self._is_iterative(self._size(basis.shape[1], count)):
            return super()._solve_basis(sample, count)
        index = spread(len(basis), _PRECONDITIONER_RANK, basis.device)
        between = square_distances(basis, basis[index])
        linear, columns, parts = basis.new_zeros(len(basis)), torch.zeros_like(between), []
        for block in blocks(sample):
            b, square, slopes = self._linear(basis, block, radial)
            far, few = slopes * square, slopes[index].T
            columns += 0.5 * (far @ few + slopes @ far[index].T - slopes @ few * between)
            linear += b
            parts.append((block.points, slopes))
        gram = None
        if self.penalty != "coefficients":
            rows = [radial.derivative(square_distances(z, basis)) for z in basis.split(1024)]
            gram = torch.cat(rows).mul_(ridge)
            columns += gram[:, index]
        padded = _with_ones(basis)

        def multiply(alpha: Tensor) -> Tensor:
            total = torch.zeros_like(alpha) if gram is None else gram @ alpha
            for points, slopes in parts:
                sums = (padded.T * alpha @ slopes).T
                score = sums[:, -1:] * points - sums[:, :-1]
                back = torch.cat([-score, (score * points).sum(1, keepdim=True)], 1)
                total += (slopes @ back * padded).sum(1)
            return total

        diagonal = 0.0 if self.penalty == "rkhs" else ridge
        return conjugate_gradient(multiply, -linear, diagonal, columns, index)

    def _solve(self, sample: Sample, count: int) -> None:
        super()._solve(sample, count)
        self._norms = self._basis.square().sum(1)
        self._table = 2 * self._coefficients[:, None] * _with_ones(self._basis)

    def _square_distances(self, points: Tensor) -> Tensor:
        partial = torch.addmm(self._norms, points, self._basis.T, alpha=-2)
        return partial + (points * points).sum(1, keepdim=True)

    def _value(self, points: Tensor) -> Tensor:
        return self._radial.derivative(self._square_distances(points)) @ self._coefficients

    def _score(self, points: Tensor) -> Tensor:
        sums = self._radial.derivative(self._square_distances(points), 1) @ self._table
        return sums[:, -1:] * points - sums[:, :-1]


def _with_ones(basis: Tensor) -> Tensor:
    return torch.nn.functional.pad(basis, (0, 1), value=1.0)
