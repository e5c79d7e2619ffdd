"""The full estimator: the exact minimiser over the whole RKHS."""

import torch
from torch import Tensor

import torchmc.surrogates._dipoles as dipoles
from torchmc._core.checks import check_int, check_memory
from torchmc._core.stateful import keys
from torchmc.surrogates._cross_validation import Trial, folds
from torchmc.surrogates._points import Sample
from torchmc.surrogates._radial import Radial, square_distances
from torchmc.surrogates._score_matching import ScoreMatching
from torchmc.surrogates._solvers import solve, solve_path

_DEFAULT_COEFFICIENTS = 2000
_LEAST_POINTS = 8


class Full(ScoreMatching):
    """Score matching over the whole RKHS, penalised by its norm (Sriperumbudur et al.).

    `f(x) = sum_i beta_i . grad k(x_i, x) - mean_i laplacian k(x_i, x) / ridge`. A fit to N points
    takes `O(N^3 D^3)` time and `O(N^2 D^2)` memory, so this is a reference for small problems;
    `Nystrom` and `Lite` can learn from many more points.

    Args:
        num_points: The most points to use; more are thinned. By default `2000 / D`.
        bandwidth: As for `Lite`, like `ridge`, `covariance`, `shape`, `base` and `whiten`.

    Example:
        >>> surrogate = Full().fit(torch.randn(200, 2))
    """

    _keys = keys("_points _beta _alpha")
    _points: Tensor
    _beta: Tensor
    # The coefficient of each point's Laplacian term.
    _alpha: Tensor

    def __init__(
        self,
        *,
        num_points: int | None = None,
        bandwidth: float | None = None,
        ridge: float | None = None,
        covariance: str = "gaussian",
        shape: float = 2.0,
        base: str = "flat",
        whiten: bool = True,
    ) -> None:
        super().__init__(bandwidth, ridge, covariance, shape, base, whiten)
        self.num_points = None if num_points is None else check_int("num_points", num_points)
        self._declare("_points", "_beta", "_alpha")

    def _point_limits(self, dim: int) -> tuple[int, int]:
        limit = self.num_points or max(_LEAST_POINTS, _DEFAULT_COEFFICIENTS // dim)
        return min(limit, max(_LEAST_POINTS, min(300, 700 // dim))), limit

    def _check_size(self, dim: int, device: torch.device, count: int) -> None:
        count = min(count, self._point_limits(dim)[1])
        check_memory(
            f"Full with {count:,} points in {dim} dimensions",
            8 * count**2 * (2 * dim * dim + 2 * dim + 4),
            device,
            "Lower num_points, or use Nystrom or Lite, which are far cheaper.",
        )

    def _right_sides(self, sample: Sample, radial: Radial, ridges: Tensor) -> Tensor:
        """`[R, N D]`, for the systems `(G + ridge / weight) beta = grad xi / ridge - grad base`."""
        points, weights = sample
        pull = dipoles.laplacian_gradient(points, points, weights, radial).flatten()
        sides = pull / ridges[:, None]
        return sides + points.flatten() if self._gaussian_base else sides

    def _solve(self, sample: Sample, count: int) -> None:
        points, weights = sample
        ridge = points.new_tensor([self.ridge])
        system = dipoles.gram(points, points, self._radial)
        system.diagonal().add_((ridge / weights).repeat_interleave(points.shape[1]))
        beta = solve(system, self._right_sides(sample, self._radial, ridge)[0])
        self._points, self._beta, self._alpha = points, beta.view_as(points), -weights / ridge

    def _trial(self, sample: Sample, radial: Radial, count: int) -> Trial:
        size, dim = sample.points.shape
        ridges = self._ridges(sample.points.new_tensor(0.1 / radial.bandwidth**2), least=-6)
        rows = torch.arange(size, device=ridges.device)
        losses = []
        for fold in folds(size):
            points, weights = sample.rows((rows < fold.start) | (rows >= fold.stop))
            train = Sample(points, weights / weights.sum())
            betas = solve_path(
                dipoles.gram(points, points, radial),
                train.weights.reciprocal().repeat_interleave(dim).diag(),
                ridges,
                self._right_sides(train, radial, ridges),
            )
            losses.append(self._loss(sample.rows(fold), train, radial, ridges, betas))
        return Trial(ridges, torch.stack(losses))

    def _loss(
        self, test: Sample, train: Sample, radial: Radial, ridges: Tensor, betas: Tensor
    ) -> Tensor:
        """The weighted sum `[R]` of the loss over `test`, for each fit to `train`."""
        dim = test.points.shape[1]
        square = square_distances(test.points, train.points)
        twice = 2 * dim * radial.laplacian(square, dim, 1)
        twice += 4 * square * radial.laplacian(square, dim, 2)
        laplacian = betas @ dipoles.laplacian_gradient(train.points, *test, radial).flatten()
        laplacian -= test.weights @ twice @ train.weights / ridges
        scores = (betas @ dipoles.gram(train.points, test.points, radial)).unflatten(1, (-1, dim))
        scores -= dipoles.laplacian_gradient(test.points, *train, radial) / ridges[:, None, None]
        factor = 0.5 * scores - test.points if self._gaussian_base else 0.5 * scores
        return laplacian + (scores * factor).sum(2) @ test.weights

    def _value(self, points: Tensor) -> Tensor:
        sources, radial = self._points, self._radial
        xi = radial.laplacian(square_distances(points, sources), points.shape[1]) @ self._alpha
        return xi + dipoles.value(points, sources, self._beta, radial)

    def _score(self, points: Tensor) -> Tensor:
        sources, radial = self._points, self._radial
        xi = dipoles.laplacian_gradient(points, sources, self._alpha, radial)
        return xi + dipoles.score(points, sources, self._beta, radial)
