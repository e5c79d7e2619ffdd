"""The regressor: a quadratic plus ridge functions, each a softplus along one direction."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from torchmc._core.linalg import cholesky
from torchmc._spaces.space import sum_last
from torchmc.surrogates._values.cloud import GOOD_ENOUGH, Cloud

# Only half of a Gram matrix is worked out, down to blocks of this size, below which that is slower.
_BLOCK = 160
_MOST_KNOTS = 8


class Ridges(NamedTuple):
    """`constant + z.tilt + z.hessian.z / 2 + softplus(z.directions + offsets).gains`."""

    constant: Tensor
    tilt: Tensor
    hessian: Tensor
    directions: Tensor
    offsets: Tensor
    gains: Tensor

    def value(self, points: Tensor) -> Tensor:
        mean_slope = torch.addmm(self.tilt, points, self.hessian, alpha=0.5)
        total = sum_last(mean_slope * points) + self.constant
        if not self.gains.shape[0]:
            return total
        units = softplus(torch.addmm(self.offsets, points, self.directions), threshold=40)
        return total.addmv(units, self.gains)

    def gradient(self, points: Tensor) -> Tensor:
        total = torch.addmm(self.tilt, points, self.hessian)
        if not self.gains.shape[0]:
            return total
        pulls = torch.addmm(self.offsets, points, self.directions).sigmoid_().mul_(self.gains)
        return total.addmm_(pulls, self.directions.t())


def gram(rows: Tensor) -> Tensor:
    """`rows @ rows.T`."""
    if len(rows) <= _BLOCK:
        return rows @ rows.T
    upper, lower = rows.chunk(2)
    corner = upper @ lower.T
    return torch.cat([torch.cat([gram(upper), corner], 1), torch.cat([corner.T, gram(lower)], 1)])


class LeastSquares:
    """The weighted fit of a quadratic to a `cloud`, to which ridge functions can be added.

    Attributes:
        basis: `[N, P]`, orthonormal columns that span the quadratic's weighted features.
    """

    def __init__(self, cloud: Cloud) -> None:
        self.cloud, self._roots, dim = cloud, cloud.weights.sqrt(), len(cloud.axes)
        pairs = torch.triu_indices(dim + 1, dim + 1, device=cloud.axes.device)
        self._pairs = pairs if cloud.dense else pairs[:, (pairs[0] == pairs[1]) | (pairs[1] == dim)]
        # Whole columns are quick to copy, and are the layout that LAPACK wants.
        columns, (first, second) = pad(cloud.points, (0, 1), value=1.0).T.contiguous(), self._pairs
        design = (
            (columns * self._roots).index_select(0, first).mul_(columns.index_select(0, second))
        )
        self._upper = gram_root(design, 1e-11)
        self.basis = torch.linalg.solve_triangular(self._upper, design.T, upper=True, left=False)
        self._projection = self.basis.T @ (self._roots * cloud.values)
        self._residuals = self._roots * cloud.values - self.basis @ self._projection
        self._leverage = torch.linalg.vector_norm(self.basis, dim=1).square()

    def best(self, most_units: int) -> tuple[Ridges, Tensor]:
        """`solve`, with splines along the user's own axes if those lower the error by a tenth."""
        cloud = self.cloud
        plain, spare = (
            self.solve(cloud.axes[:, :0], self._roots[:0]),
            int(self._roots.sum()) - len(self._upper),
        )
        num_knots = min(_MOST_KNOTS, min(spare // 4, most_units) // len(cloud.axes))
        if cloud.error(plain[1]) < GOOD_ENOUGH or num_knots < 1:
            return plain
        bent = self.solve(*splines(cloud.axes, cloud.within(2), num_knots))
        return bent if cloud.error(bent[1]) < 0.9 * cloud.error(plain[1]) else plain

    def solve(self, directions: Tensor, offsets: Tensor) -> tuple[Ridges, Tensor]:
        """The fit with these units, and its leave-one-out residuals `[N]`."""
        cloud, dim, projection, gains = self.cloud, len(directions), self._projection, offsets
        misses = self._residuals / (self._roots * (1 - self._leverage).clamp(min=1e-9))
        if len(offsets):
            units = softplus(torch.addmm(offsets, cloud.points, directions), threshold=40)
            overlap = self.basis.T @ units.mul_(self._roots[:, None])
            gains, misses = _ridge(
                cloud, units - self.basis @ overlap, self._residuals, self._leverage
            )
            projection = projection - overlap @ gains
        form = projection.new_zeros(dim + 1, dim + 1)
        form[*self._pairs] = torch.linalg.solve_triangular(
            self._upper, projection[:, None], upper=True
        )[:, 0]
        hessian = form[:dim, :dim] + form[:dim, :dim].T
        return Ridges(form[dim, dim], form[:dim, dim], hessian, directions, offsets, gains), misses


def gram_root(rows: Tensor, ridge: float) -> Tensor:
    """The upper Cholesky factor of `gram(rows)`, just kept from being singular."""
    square = gram(rows)
    square.diagonal().add_(ridge * square.diagonal().mean())
    return cholesky(square.T).T


def splines(
    axes: Tensor, points: Tensor, num_knots: int, sharpness: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The directions and offsets of units with knots at quantiles of `points` along each axis."""
    levels = torch.special.ndtr(torch.linspace(-2.7, 2.7, num_knots + 2).to(axes))
    knots = (points @ axes).quantile(levels, dim=0)
    rates = 4 * sharpness / (knots[2:] - knots[:-2]).clamp(min=1e-2)
    return (axes[:, None] * rates).flatten(1), -(knots[1:-1] * rates).flatten()


def _ridge(
    cloud: Cloud, design: Tensor, targets: Tensor, leverage: Tensor
) -> tuple[Tensor, Tensor]:
    """Ridge regression of what the quadratic left, with the penalty that predicts best."""
    sizes, turn = torch.linalg.eigh(design.T @ design)
    sizes, turned = sizes.clamp(min=0), design @ turn
    penalties = (sizes[-1] + 1e-100) * torch.logspace(-12, 1, 27).to(sizes)
    shrunk = 1 / (sizes[:, None] + penalties)
    gains = (targets @ turned)[:, None] * shrunk
    left = (1 - leverage[:, None] - turned.square() @ shrunk).clamp(min=1e-9)
    misses = ((targets[:, None] - turned @ gains) / left).T / cloud.weights.sqrt()
    errors = cloud.error(misses)
    # Among penalties that predict about equally well, the largest extrapolates most tamely.
    best = int((errors <= 1.01 * errors.min()).cumsum(0).argmax())
    return turn @ gains[:, best], misses[best]
