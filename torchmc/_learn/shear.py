"""Straightening curved ridges, so that trajectories along them can be short."""

from collections.abc import Callable

import numpy as np
import scipy
import torch
from torch import Tensor

from torchmc._learn.covariance import stiffness, whitened
from torchmc._stateful import Stateful, keys, restore, save

_MAX_SHEARS = 3
_NUM_STARTS = 24
# The hyperbolas that are tried, in standard deviations: where the knee is, and half its width.
_KNEES, _WIDTHS = (-1.0, -0.5, -0.25, 0.0, 0.25, 0.5, 1.0), (0.4, 0.6, 1.0, 1.6, 2.5)
# One costs more per leapfrog step than a parabola, so it must leave at most this share of the
# variance that the parabola leaves.
_CLEARLY = 0.9


class Shear(Stateful):
    """The map `x = y + arc(y @ along + offsets) @ across` from straight to real coordinates.

    `across @ along` is zero, so the map keeps volume and its inverse only changes a sign.

    Attributes:
        easing: For each arc, as in `_arc`; empty if all are parabolas.
    """

    _keys = keys("along offsets across easing")
    along: Tensor
    offsets: Tensor
    across: Tensor
    easing: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._keep(along=like[:0].T, offsets=like[:0, 0], across=like[:0], easing=like[:0, 0])

    def bend(self, points: Tensor, sign: int = 1) -> Tensor:
        if not len(self.across):
            return points
        arcs = _arc(torch.addmm(self.offsets, points, self.along), self.easing)[0]
        return torch.addmm(points, arcs, self.across, alpha=sign)

    def straighten(self, points: Tensor) -> Tensor:
        return self.bend(points, -1)

    def gradient(self, real_gradient: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        """The gradient at straight `points` of a function of the real coordinates."""
        if not len(self.across):
            return real_gradient(points)
        arcs, halves = _arc(torch.addmm(self.offsets, points, self.along), self.easing)
        slopes = real_gradient(torch.addmm(points, arcs, self.across))
        return torch.addmm(slopes, slopes.mm(self.across.t()) * halves, self.along.t(), alpha=2)

    def fit(self, cloud: Tensor, real_gradient: Callable[[Tensor], Tensor]) -> None:
        """Fit afresh, but keep the old map if it does better: the search can miss."""
        old, before = save(self), self.stiffness(cloud, real_gradient)
        self._search(cloud, real_gradient)
        if before < self.stiffness(cloud, real_gradient):
            restore(self, old)

    def _search(self, cloud: Tensor, real_gradient: Callable[[Tensor], Tensor]) -> None:
        """Add arcs for as long as each makes the density at `cloud` clearly more Gaussian."""
        restore(self, save(Shear(cloud)))
        (count, dim), easings = cloud.shape, cloud[:0, 0]
        while len(self.across) < min(_MAX_SHEARS, dim // 2) and count > 5 * dim + 20:
            old = save(self)
            found = _find_arc(self.straighten(cloud), self.along, self.across)
            if found is None:
                return
            before = self.stiffness(cloud, real_gradient)
            along, across, knee, easing = found
            self.along = torch.cat([self.along, along[:, None]], 1)
            self.offsets = torch.cat([self.offsets, (-cloud.mean(0) @ along - knee)[None]])
            self.across = torch.cat([self.across, across[None]])
            easings = torch.cat([easings, easing[None]])
            self.easing = easings if easings.any() else easings[:0]
            if not self.stiffness(cloud, real_gradient) < before - 1:
                restore(self, old)
                return

    def stiffness(self, cloud: Tensor, real_gradient: Callable[[Tensor], Tensor]) -> Tensor:
        """That of the straightened `cloud`."""
        points = self.straighten(cloud)
        return stiffness(points, self.gradient(real_gradient, points))


def _arc(lengths: Tensor, easing: Tensor) -> tuple[Tensor, Tensor]:
    """The square of `lengths` that eases into a line beyond `easing ** -0.5`, and half its slope.

    A ridge on which first one parameter matters and then another has such straight arms.
    """
    squares = lengths.square()
    if not len(easing):
        return squares, lengths
    roots = (1 + easing * squares).sqrt()
    return 2 * squares / (1 + roots), lengths / roots


def _find_arc(points: Tensor, along: Tensor, across: Tensor) -> tuple[Tensor, ...] | None:
    """The arc that best predicts the other coordinates: direction, coefficients, knee, easing."""
    white, root = whitened(points)
    identity = torch.eye(len(root)).to(root)
    # A new arc must neither read what the old ones move, nor move what they read.
    moved = torch.linalg.qr(torch.linalg.solve_triangular(root.T, across.T, upper=False)).Q
    read = torch.linalg.qr(root @ along).Q
    may_read, may_move = identity - moved @ moved.T, identity - read @ read.T

    def regress(
        directions: Tensor, arc: Callable[[Tensor], Tensor] = torch.square
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each column: its unit vector, the coefficients, and the variance explained."""
        directions = torch.nn.functional.normalize(may_read @ directions, dim=0)
        lengths = white @ directions
        arcs = arc(lengths)
        arcs = arcs - arcs.mean(0) - lengths * (arcs * lengths).mean(0)
        own = torch.nn.functional.normalize(may_move @ directions, dim=0)
        moments = may_move @ (white.T @ arcs) / len(white)
        moments = moments - own * (own * moments).sum(0)
        coefficients = moments / arcs.square().mean(0)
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
    # The loss is a logarithm, so that a slope this small leaves next to nothing to gain.
    options = {"maxiter": 30, "gtol": 0.03}
    best = scipy.optimize.minimize(loss, start, jac=True, method="BFGS", options=options).x
    shapes = [(0.0, 0.0)] + [(knee, width**-2) for knee in _KNEES for width in _WIDTHS]
    knees, easings = root.new_tensor(shapes).T
    direction, coefficients, explained = regress(
        root.new_tensor(best)[:, None], lambda lengths: _arc(lengths - knees, easings)[0]
    )
    left = 1 - explained
    left[0] *= _CLEARLY
    chosen = left.argmin()
    direction = torch.linalg.solve_triangular(root, direction, upper=True)[:, 0]
    return direction, coefficients[:, chosen] @ root, knees[chosen], easings[chosen]
