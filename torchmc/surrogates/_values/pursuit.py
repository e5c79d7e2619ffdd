"""Projection pursuit (Friedman and Stuetzle, 1981), for more dimensions than suit a full map.

Skew in a rotated frame, and a regression on collinear inputs, are sums of one-dimensional bends. A
layer of units that can turn finds those from few points, and gradient descent trains it cheaply.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad, softplus

from torchmc.surrogates._emulators.soap import Soap
from torchmc.surrogates._values.cloud import Cloud
from torchmc.surrogates._values.ridges import gram_root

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
# Units that agree to this cosine lie on one ridge.
_PARALLEL = 0.9


def pursue(cloud: Cloud, held: Tensor, quadratic: Tensor, start: Tensor | None) -> Tensor:
    """Softplus units `[1 + D, K]` for what a quadratic leaves at the points that are not `held`.

    Weight decay leaves only the units that are needed, and acts against the residuals' own scale,
    so that it fades as the fit becomes exact.

    Args:
        quadratic: `[N, P]`, columns that span the weighted features of the quadratic.
        start: Units to go on from.
    """
    design = quadratic.float() * ~held[:, None]
    inverse = torch.cholesky_inverse(gram_root(design.T, 1e-5), upper=True)

    def leftover(values: Tensor) -> Tensor:
        return (values - design @ (inverse @ (values @ design))) * ~held

    (count, dim), root = cloud.points.shape, (cloud.weights.sqrt() * ~held).float()
    inputs, targets = (
        pad(cloud.points, (1, 0), value=1.0).float(),
        leftover(root * cloud.values.float()),
    )
    units = torch.randn(dim + 1, min(2 * dim + 16, 96)).to(inputs) * 0.7 / math.sqrt(dim)
    units[0] = torch.randn_like(units[0]) / 2 - 1
    gains = torch.full_like(units[:1], -0.05)
    steps = _FIRST_STEPS if start is None else _LATER_STEPS
    if start is not None:
        units = torch.cat([start.float(), units[:, start.shape[1] :][:, :_NEW_UNITS]], 1)
        gains, heights = gains[:, : units.shape[1]], softplus(inputs @ start.float())
        own = torch.stack([leftover(root * unit) for unit in heights.T], 1)
        gram = own.T @ own
        gram.diagonal().add_(_GAIN_PENALTY * gram.diagonal().mean() + 1e-12)
        gains[0, : len(gram)] = torch.linalg.solve(gram, targets @ own)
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
    return units[:, strength >= strength.max().clamp(max=_DEAD)].nan_to_num(0.0).to(cloud.points)


def distinct_axes(directions: Tensor) -> Tensor:
    """One unit axis for each bundle of nearly parallel `directions` `[D, K]`."""
    sizes, order = directions.norm(dim=0).sort(descending=True)
    axes = normalize(directions[:, order], dim=0)
    cosines = axes.T @ axes
    parallel = cosines.abs() > _PARALLEL
    shares = cosines * parallel * sizes[:, None].square()
    return normalize(axes @ shares[:, ~parallel.triu(1).any(0)], dim=0)
