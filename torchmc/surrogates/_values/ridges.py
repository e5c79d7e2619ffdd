"""Finding the directions along which a log density departs from a quadratic.

Skew in a rotated frame, and a regression on collinear inputs, are sums of one-dimensional bends. A
kernel needs exponentially many points to see that, and a layer of units that can turn needs few.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad, softplus

from torchmc.surrogates._emulators.soap import Soap
from torchmc.surrogates._values.least_squares import LeastSquares
from torchmc.surrogates._values.terms import Bends, Quadratic

_STEPS, _RATE = 300, 0.1
# Weight decay in units of sqrt(D / N), the size of the slope that chance gives to a unit.
_DECAY = 0.0055
# A unit whose slope changes by less than this across its bend is dropped.
_DEAD = 0.01
_NUM_KNOTS = 4


class Ridges(Bends):
    """Bends along directions that were learned."""

    def with_splines(self, points: Tensor) -> "Ridges":
        """With further knots among `points` along each direction, to refine its profile."""
        more = Bends.along(normalize(self.directions, dim=0), points, _NUM_KNOTS)
        directions = torch.cat([self.directions, more.directions], 1)
        return Ridges(directions, torch.cat([self.offsets, more.offsets]))


def find_ridges(points: Tensor, values: Tensor, weights: Tensor) -> Ridges:
    """Softplus units that explain what a quadratic in whitened `points` `[N, D]` leaves over.

    The quadratic is projected out at each step. Weight decay leaves only the units that are needed,
    and acts against the residuals' own scale, so that it fades as the fit becomes exact.
    """
    count, dim = points.shape
    inputs, root = pad(points, (1, 0), value=1.0).float(), weights.sqrt().float()
    leftover = _Leftover(points, inputs, weights)
    targets = leftover(root * values.float())
    units = torch.randn(dim + 1, min(2 * dim + 16, 96)).to(inputs) * 0.7 / math.sqrt(dim)
    units[0] = torch.randn_like(units[0]) / 2 - 1
    gains = torch.full_like(units[:1], -0.05)
    decay, optimiser = _DECAY * math.sqrt(dim / count), Soap([units])
    mean, square = torch.zeros_like(gains), torch.zeros_like(gains)
    for step in range(_STEPS):
        inner = inputs @ units
        heights = softplus(inner)
        misses = leftover(root * (heights @ gains[0])) - targets
        pull = misses / (misses.square() + 2 * misses.abs().mean().square() + 1e-12).sqrt()
        pull = leftover(pull) * root / root.sum()
        slope = (inputs.T * pull) @ inner.sigmoid_() * gains
        slope[1:] += decay * units[1:]
        rate = _RATE * min(1.0, (step + 1) / 10) * (1 - step / _STEPS)
        optimiser.step([slope], rate)
        # The gains take plain Adam steps, since turning their basis would mix live and dead units.
        slope = pull @ heights + decay * gains
        mean.lerp_(slope, 0.1)
        square.lerp_(slope.square(), 0.02)
        gains -= rate * math.sqrt(1 - 0.98 ** (step + 1)) * mean / (square.sqrt() + 1e-12)
    strength = (gains[0].abs() * units[1:].norm(dim=0)).nan_to_num(0.0)
    units = units[:, strength >= strength.max().clamp(max=_DEAD)].nan_to_num(0.0).to(points)
    return Ridges(units[1:].contiguous(), units[0].clone())


class _Leftover:
    """What a weighted quadratic fit leaves of weighted values, without holding its features."""

    def __init__(self, points: Tensor, inputs: Tensor, weights: Tensor) -> None:
        dim, device = points.shape[1], points.device
        features = Quadratic(torch.triu_indices(dim, dim, device=device)).features(points)
        root = LeastSquares.of(features, weights, weights).to_features
        self.inverse = (root @ root.T).float()
        self.pairs = tuple(torch.triu_indices(dim + 1, dim + 1, device=device))
        self.inputs, self.weighted = inputs, inputs * weights.sqrt().float()[:, None]

    def __call__(self, values: Tensor) -> Tensor:
        moments = (self.weighted.T * values) @ self.inputs
        form = torch.zeros_like(moments).index_put_(self.pairs, self.inverse @ moments[self.pairs])
        return values - (self.inputs @ form * self.weighted).sum(1)
