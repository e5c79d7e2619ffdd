"""A proposal on the real line, wound round the circle of a periodic parameter."""

import itertools
import math

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmc._core.supports import unwrapped, within
from torchmc._priors.periodic import Period, wrap

# Draws are taken from this many turns, so that their density is a finite sum.
_TURNS = (-1.0, 0.0, 1.0)
# With an event shape, that sum is over every combination of the entries' turns.
_MAX_JOINT_ENTRIES = 8


def fold(value: Tensor, period: Period) -> Tensor:
    """Move draws into their interval. Those that are more than a turn away become NaN."""
    low, high = (end.to(value) for end in period)
    near = (value >= 2 * low - high) & (value < 2 * high - low)
    return wrap(value, low, high).where(near, math.nan).where(~low.isnan(), value)


def folded_log_prob(law: Distribution, value: Tensor, period: Period) -> Tensor:
    """The log density of `fold(law.sample())`, summed over the axes of the parameter."""
    law, width = unwrapped(law), period[1] - period[0]
    lead = value.shape[: value.ndim - width.ndim]
    if law.event_shape:
        shifts = _combinations(width)
    else:
        shifts = torch.stack([turn * width if turn else torch.zeros_like(width) for turn in _TURNS])
    # An entry that is not periodic is NaN in other turns, and so outside the support.
    points = value + shifts.to(value).view(len(shifts), *[1] * len(lead), *width.shape)
    each = law.log_prob(points.nan_to_num(0.0))
    each = each.where(within(law, points, each.shape), -math.inf)
    if law.event_shape:
        return each.reshape(len(shifts), *lead, -1).sum(-1).logsumexp(0)
    return each.logsumexp(0).reshape(*lead, -1).sum(-1)


def _combinations(width: Tensor) -> Tensor:
    periodic = ~width.isnan()
    if (count := int(periodic.sum())) > _MAX_JOINT_ENTRIES:
        raise ValueError(
            f"A joint proposal can cover at most {_MAX_JOINT_ENTRIES} periodic entries, not "
            f"{count}; use one whose entries are independent."
        )
    turns = width.new_tensor(list(itertools.product(_TURNS, repeat=count)))
    shifts = width.new_zeros(len(turns), *width.shape)
    shifts[:, periodic] = turns * width[periodic]
    return shifts
