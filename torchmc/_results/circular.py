"""Statistics of parameters that lie on a circle."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from torchmc._priors import Period, wrap
from torchmc._results.summary import flatten, weighted_mean
from torchmc._spaces.space import UNNAMED, Values, by_name

Periods = Mapping[str, Period]


def _means(samples: Values, weights: Tensor, periods: Periods) -> dict[str, Tensor]:
    """The circular mean of each periodic parameter; NaN in entries that are not periodic.

    Args:
        weights: With the shape of the leading axes of `samples`.
    """
    found = {}
    for name, period in periods.items():
        value = by_name(samples)[name].flatten(0, weights.ndim - 1).double()
        low, high = (end.to(value) for end in period)
        angle = ((value - low) / (high - low) * math.tau).movedim(0, -1)
        shares = weights.flatten().to(value)
        direction = torch.atan2(angle.sin() @ shares, angle.cos() @ shares)
        found[name] = wrap(low + direction / math.tau * (high - low), low, high)
    return found


def unroll(samples: Values, weights: Tensor, periods: Periods) -> Values:
    """Move periodic values to within half a turn of their mean, where plain statistics apply."""
    values = dict(by_name(samples))
    for name, centre in _means(samples, weights, periods).items():
        value, (low, high) = values[name], periods[name]
        turn = (high - low).to(value)
        values[name] = value - (turn * ((value - centre.to(value)) / turn).round()).nan_to_num(0.0)
    return values if isinstance(samples, dict) else values[UNNAMED]


def circular_mean(samples: Values, weights: Tensor, periods: Periods) -> Values:
    """The mean of every parameter, circular where it is periodic."""
    pooled = {k: v.flatten(0, weights.ndim - 1) for k, v in by_name(samples).items()}
    found = by_name(weighted_mean(pooled, weights.flatten()))
    for name, angle in _means(samples, weights, periods).items():
        found[name] = torch.where(angle.isnan(), found[name], angle.to(found[name]))
    return found if isinstance(samples, dict) else found[UNNAMED]


def mean_column(samples: Values, weights: Tensor, periods: Periods) -> dict[str, Tensor]:
    """What replaces a summary's column of plain means, if anything."""
    return {"mean": flatten(circular_mean(samples, weights, periods), 0)[1]} if periods else {}
