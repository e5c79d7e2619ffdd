"""Score matching for a function that is linear in a fixed basis."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchmc._core.checks import check_memory
from torchmc.surrogates._cross_validation import Trial, folds
from torchmc.surrogates._points import Sample, spread
from torchmc.surrogates._radial import Radial
from torchmc.surrogates._score_matching import ScoreMatching
from torchmc.surrogates._solvers import solve, solve_path

_MAX_POINTS = 20_000
_BLOCK = 1024


def blocks(sample: Sample) -> Iterator[Sample]:
    """Split a sample, so that memory does not grow with its length."""
    for start in range(0, len(sample.points), _BLOCK):
        yield sample.rows(slice(start, start + _BLOCK))


class Expansion(ScoreMatching):
    """With coefficients `a`, the loss is `a.b + a.C.a / 2`, where b and C are sums over points.

    One pass therefore serves every fold and ridge of a bandwidth. The basis is a tensor with a
    row for each centre or feature.
    """

    _basis: Tensor
    _coefficients: Tensor
    # What to tell a user whose size does not fit in memory.
    _remedy: str

    def _size(self, dim: int, count: int) -> int:
        """The rows of the basis in a fit to `count` points."""
        raise NotImplementedError

    def _width(self, dim: int) -> int:
        """The coefficients for each row of the basis."""
        return 1

    def _block_moments(self, basis: Tensor, block: Sample, radial: Radial) -> tuple[Tensor, Tensor]:
        """Return b and C."""
        raise NotImplementedError

    def _penalty(self, basis: Tensor, radial: Radial, fraction: float = 1.0) -> Tensor:
        """The penalty's matrix, when `basis` stands in for one `1 / fraction` times as large."""
        raise NotImplementedError

    def _choose_basis(self, points: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Return the basis, and the index of the point on which each row sits, or -1."""
        index = spread(len(points), size, points.device)
        return points[index], index

    def _check_size(self, dim: int, device: torch.device, count: int) -> None:
        unknowns = self._size(dim, count) * self._width(dim)
        what = f"{type(self).__name__} with {unknowns:,} coefficients"
        check_memory(what, 6 * 8 * unknowns**2, device, self._remedy)

    def _point_limits(self, dim: int) -> tuple[int, int]:
        return 2000, max(_MAX_POINTS, self._size(dim, 2**62))

    def _moments(self, basis: Tensor, sample: Sample, radial: Radial) -> tuple[Tensor, Tensor]:
        parts = (self._block_moments(basis, block, radial) for block in blocks(sample))
        linear, quadratic = next(parts)
        for b, c in parts:
            linear += b
            quadratic += c
        return linear, quadratic

    def _trial(self, sample: Sample, radial: Radial, count: int) -> Trial:
        dim = sample.points.shape[1]
        size, width = self._size(dim, count), self._width(dim)
        unknowns = min(max(300, size * width // 2), 1000)
        basis, seats = self._choose_basis(sample.points, min(size, max(4, unknowns // width)))
        seats = seats.repeat_interleave(width)
        held_out = folds(len(sample.points))
        parts = [self._moments(basis, sample.rows(fold), radial) for fold in held_out]
        linear, quadratic = (torch.stack(terms).sum(0) for terms in zip(*parts, strict=True))
        penalty = self._penalty(basis, radial, len(basis) / size)
        ridges = self._ridges(quadratic.trace() / penalty.trace(), least=-10)
        losses = []
        for fold, (b, c) in zip(held_out, parts, strict=True):
            # A centre on a held-out point would be rewarded for a spike there.
            kept = ((seats < fold.start) | (seats >= fold.stop)).nonzero()[:, 0]
            grid = kept[:, None], kept
            share = 1 - sample.weights[fold].sum()
            fits = solve_path(
                (quadratic - c)[grid], penalty[grid], share * ridges, (b - linear)[kept]
            )
            losses.append(fits @ b[kept] + 0.5 * (fits @ c[grid] * fits).sum(1))
        return Trial(ridges, torch.stack(losses))

    def _solve(self, sample: Sample, count: int) -> None:
        size = self._size(sample.points.shape[1], count)
        self._basis, _ = self._choose_basis(sample.points, size)
        self._coefficients = self._solve_basis(sample, count)

    def _solve_basis(self, sample: Sample, count: int) -> Tensor:
        assert self.ridge is not None
        linear, quadratic = self._moments(self._basis, sample, self._radial)
        quadratic += self._penalty(self._basis, self._radial) * self.ridge
        return solve(quadratic, -linear)
