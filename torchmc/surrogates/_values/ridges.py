"""Finding the directions along which a log density departs from a quadratic.

Skew in a rotated frame, and a regression on collinear inputs, are sums of one-dimensional bends. A
kernel needs exponentially many points to see that, and a layer of units that can turn needs few.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad, softplus

from torchmc._stateful import keys
from torchmc.surrogates._emulators.soap import Soap
from torchmc.surrogates._values.least_squares import gram_root
from torchmc.surrogates._values.terms import Bends, Quadratic
from torchmc.surrogates._values.turning import NUM_KNOTS

# Steps from random units, and from those of the last fit with a few new ones.
_FIRST_STEPS, _LATER_STEPS, _NEW_UNITS = 140, 70, 16
# A rate this high shakes units out of directions that only fit chance.
_RATE = 0.5
# Weight decay in units of sqrt(D / N), the size of the slope that chance gives to a unit.
_DECAY = 0.0055
# Old units start with their best gains, which this keeps modest where units nearly agree.
_GAIN_PENALTY = 0.01
# A unit whose slope changes by less than this across its bend is dropped.
_DEAD = 0.01


class Ridges(Bends):
    """Splines along directions that were learned.

    Attributes:
        units: `[1 + D, K]`, the trained units that found those directions, for the next training.
    """

    _keys = keys("units")
    units: Tensor

    def __init__(self, splines: Bends | None = None, units: Tensor | None = None) -> None:
        super().__init__(*(() if splines is None else (splines.directions, splines.offsets)))
        self._keep(units=self.offsets if units is None else units)

    def axes(self) -> Tensor:
        """`[D, K]`, the direction of each spline, with length 1."""
        return normalize(self.directions.chunk(NUM_KNOTS, 1)[0], dim=0)

    def moved(self, matrix: Tensor, shift: Tensor) -> Tensor:
        """Its units for new points, where `points @ matrix + shift` gives the old."""
        offsets, directions = self.units[:1], self.units[1:]
        return torch.cat([offsets + shift @ directions, matrix @ directions])


def find_ridges(points: Tensor, values: Tensor, weights: Tensor, start: Tensor | None) -> Tensor:
    """Softplus units `[1 + D, K]` for what a quadratic in whitened `points` `[N, D]` leaves over.

    The quadratic is projected out at each step. Weight decay leaves only the units that are needed,
    and acts against the residuals' own scale, so that it fades as the fit becomes exact.

    Args:
        start: Units to go on from, as `Ridges.moved` gives them.
    """
    count, dim = points.shape
    inputs, root = pad(points, (1, 0), value=1.0).float(), weights.sqrt().float()
    leftover = _Leftover(points, inputs, weights)
    targets = leftover(root * values.float())
    units = torch.randn(dim + 1, min(2 * dim + 16, 96)).to(inputs) * 0.7 / math.sqrt(dim)
    units[0] = torch.randn_like(units[0]) / 2 - 1
    gains = torch.full_like(units[:1], -0.05)
    steps = _FIRST_STEPS if start is None else _LATER_STEPS
    if start is not None:
        units = torch.cat([start.float(), units[:, start.shape[1] :][:, :_NEW_UNITS]], 1)
        gains, heights = gains[:, : units.shape[1]], softplus(inputs @ start.float())
        design = torch.stack([leftover(root * unit) for unit in heights.T], 1)
        gram = design.T @ design
        gram.diagonal().add_(_GAIN_PENALTY * gram.diagonal().mean() + 1e-12)
        gains[0, : len(gram)] = torch.linalg.solve(gram, targets @ design)
    decay, optimiser = _DECAY * math.sqrt(dim / count), Soap([units])
    mean, square = torch.zeros_like(gains), torch.zeros_like(gains)
    for step in range(steps):
        # Softplus is -log(1 - slope), and has both in half the time.
        slack = (inputs @ -units).sigmoid_().add_(1e-30)
        depths = slack.log()
        misses = leftover(root * (depths @ -gains[0])) - targets
        pull = misses / (misses.square() + 2 * misses.abs().mean().square() + 1e-12).sqrt()
        pull = leftover(pull) * root / root.sum()
        pulls = inputs.T * pull
        slope = (pulls.sum(1, keepdim=True) - pulls @ slack) * gains
        slope[1:] += decay * units[1:]
        rate = _RATE * min(1.0, (step + 1) / 10) * (1 - step / steps)
        optimiser.step([slope], rate)
        # The gains take plain Adam steps, since turning their basis would mix live and dead units.
        slope = decay * gains - pull @ depths
        mean.lerp_(slope, 0.1)
        square.lerp_(slope.square(), 0.02)
        gains -= rate * math.sqrt(1 - 0.98 ** (step + 1)) * mean / (square.sqrt() + 1e-12)
    strength = (gains[0].abs() * units[1:].norm(dim=0)).nan_to_num(0.0)
    return units[:, strength >= strength.max().clamp(max=_DEAD)].nan_to_num(0.0).to(points)


class _Leftover:
    """What a weighted quadratic fit leaves of weighted values, without holding its features."""

    def __init__(self, points: Tensor, inputs: Tensor, weights: Tensor) -> None:
        dim, device = points.shape[1], points.device
        features = Quadratic(torch.triu_indices(dim, dim, device=device)).features(points)
        root = gram_root(features.mul_(weights.sqrt()[:, None]))
        self.inverse = torch.cholesky_inverse(root, upper=True).float()
        self.pairs = tuple(torch.triu_indices(dim + 1, dim + 1, device=device))
        self.inputs, self.weighted = inputs, inputs * weights.sqrt().float()[:, None]

    def __call__(self, values: Tensor) -> Tensor:
        moments = (self.weighted.T * values) @ self.inputs
        form = torch.zeros_like(moments).index_put_(self.pairs, self.inverse @ moments[self.pairs])
        return values - (self.inputs @ form * self.weighted).sum(1)
