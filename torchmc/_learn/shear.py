"""Straightening curved ridges, so that trajectories along them can be short."""

from collections.abc import Callable

import numpy as np
import scipy
import torch
from torch import Tensor

from torchmc._learn.covariance import shrunk_covariance
from torchmc._stateful import Stateful, keys

_MAX_SHEARS = 3
_NUM_STARTS = 24


class Shear(Stateful):
    """The map `x = y + (y @ along + offsets)^2 @ across` from straight to real coordinates.

    `across @ along` is zero, so the map keeps volume and its inverse only changes a sign.
    """

    _keys = keys("along offsets across")
    along: Tensor
    offsets: Tensor
    across: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._keep(along=like[:0].T, offsets=like[:0, 0], across=like[:0])

    def bend(self, points: Tensor, sign: int = 1) -> Tensor:
        if not len(self.across):
            return points
        squares = torch.addmm(self.offsets, points, self.along).square()
        return torch.addmm(points, squares, self.across, alpha=sign)

    def straighten(self, points: Tensor) -> Tensor:
        return self.bend(points, -1)

    def gradient(self, real_gradient: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        """The gradient at straight `points` of a function of the real coordinates."""
        if not len(self.across):
            return real_gradient(points)
        lengths = torch.addmm(self.offsets, points, self.along)
        slopes = real_gradient(torch.addmm(points, lengths.square(), self.across))
        return torch.addmm(slopes, slopes.mm(self.across.t()) * lengths, self.along.t(), alpha=2)

    def fit(self, cloud: Tensor, real_gradient: Callable[[Tensor], Tensor]) -> None:
        """Fit afresh, but keep the old map if it does better: the search can miss."""
        old, before = (self.along, self.offsets, self.across), self._stiffness(cloud, real_gradient)
        self._search(cloud, real_gradient)
        if before < self._stiffness(cloud, real_gradient):
            self.along, self.offsets, self.across = old

    def _search(self, cloud: Tensor, real_gradient: Callable[[Tensor], Tensor]) -> None:
        """Add parabolas for as long as each makes the density at `cloud` clearly more Gaussian."""
        self.along, self.offsets, self.across = cloud[:0].T, cloud[:0, 0], cloud[:0]
        count, dim = cloud.shape
        while len(self.across) < min(_MAX_SHEARS, dim // 2) and count > 5 * dim + 20:
            old = self.along, self.offsets, self.across
            found = _find_parabola(self.straighten(cloud), self.along, self.across)
            if found is None:
                return
            before = self._stiffness(cloud, real_gradient)
            along, across = found
            self.along = torch.cat([self.along, along[:, None]], 1)
            self.offsets = -cloud.mean(0) @ self.along
            self.across = torch.cat([self.across, across[None]])
            if not self._stiffness(cloud, real_gradient) < before - 1:
                self.along, self.offsets, self.across = old
                return

    def _stiffness(self, cloud: Tensor, real_gradient: Callable[[Tensor], Tensor]) -> Tensor:
        """Log volume of the points times that of their gradients, which is least for a Gaussian."""
        points = self.straighten(cloud)
        slopes = self.gradient(real_gradient, points)
        return shrunk_covariance(points).logdet() + shrunk_covariance(slopes).logdet()


def _find_parabola(points: Tensor, along: Tensor, across: Tensor) -> tuple[Tensor, Tensor] | None:
    """The direction whose square best predicts the other coordinates, and their coefficients."""
    basis, triangle = torch.linalg.qr(points - points.mean(0))
    white, root = basis * len(points) ** 0.5, triangle / len(points) ** 0.5
    identity = torch.eye(len(root)).to(root)
    # A new parabola must neither read what the old ones move, nor move what they read.
    moved = torch.linalg.qr(torch.linalg.solve_triangular(root.T, across.T, upper=False)).Q
    read = torch.linalg.qr(root @ along).Q
    may_read, may_move = identity - moved @ moved.T, identity - read @ read.T

    def regress(directions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each column: its unit vector, the coefficients, and the variance explained."""
        directions = torch.nn.functional.normalize(may_read @ directions, dim=0)
        lengths = white @ directions
        squares = lengths.square() - 1
        squares = squares - lengths * (squares * lengths).mean(0)
        own = torch.nn.functional.normalize(may_move @ directions, dim=0)
        moments = may_move @ (white.T @ squares) / len(white)
        moments = moments - own * (own * moments).sum(0)
        coefficients = moments / squares.square().mean(0)
        return directions, coefficients, (moments * coefficients).sum(0)

    directions = torch.randn(len(root), _NUM_STARTS).to(root)
    for _ in range(6):  # a damped power iteration on the third moments
        directions, coefficients, _ = regress(directions)
        pull = white.T @ ((white @ coefficients) * (white @ directions))
        directions = directions + torch.nn.functional.normalize(pull, dim=0)
    directions, _, explained = regress(directions)
    if not explained.max() > 0.2:
        return None

    @torch.enable_grad()
    def loss(guess: np.ndarray) -> tuple[float, np.ndarray]:
        leaf = root.new_tensor(guess).requires_grad_()
        value = (1 + 1e-12 - regress(leaf[:, None])[2].sum()).log()
        return value.item(), torch.autograd.grad(value, leaf)[0].cpu().numpy()

    start = directions[:, explained.argmax()].cpu().numpy()
    best = scipy.optimize.minimize(loss, start, jac=True, method="BFGS", options={"maxiter": 30}).x
    direction, coefficients, _ = regress(root.new_tensor(best)[:, None])
    return torch.linalg.solve_triangular(root, direction, upper=True)[:, 0], coefficients[
        :, 0
    ] @ root
