"""How much too high a likelihood of emulated outputs is, away from the rows that were learned.

Where a process knows little it predicts typical outputs, and near a mode those fit the data well.
The likelihood of the true outputs is lower on average, by half their variance in units of the
noise. That is measured on rows left out in turn, as a power of the distance to the nearest other.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Under this many nats the correction is left out: it is rough, and would only add bumps.
_HARMLESS = 0.3
_POWERS = 2.0, 5.0


class Doubt(NamedTuple):
    """A loss of `exp(log_size) * distance ** power` nats."""

    log_size: float
    power: float

    def __call__(self, nearest: Tensor) -> Tensor:
        """`[N]` nats, given the distances `[N]` to the nearest row."""
        return ((self.log_size + self.power * nearest.log()).exp() - _HARMLESS).relu()


def fit_doubt(anchors: Tensor, losses: Tensor, weights: Tensor) -> Doubt | None:
    """From the `losses` `[N]` in nats that leaving out each of `anchors` `[N, D]` gives."""
    gaps = torch.cdist(anchors, anchors).fill_diagonal_(math.inf).amin(1)
    logs = torch.stack([gaps, losses]).log()
    valid = logs.isfinite().all(0)
    if valid.sum() < 3:
        return None
    # The loneliest rows say most about places where there is none.
    logs, weights = logs[:, valid], weights[valid] * gaps[valid].square()
    weights = weights / weights.sum()
    mean = logs @ weights
    x, y = logs - mean[:, None]
    power = ((weights @ (x * y)) / (weights @ x.square() + 1e-12)).clamp(*_POWERS)
    return Doubt((mean[1] - power * mean[0]).item(), power.item())
