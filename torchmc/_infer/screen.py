"""Telling, for one evaluation, whether a point lies on the slope of a known peak.

On the way to the top of a log-concave mode, the log density rises at first no slower than it does
on average. A point from which it falls towards every known peak belongs to another, or to none. A
climb would show the same for a hundred times the cost, so this can find far smaller basins.
"""

import math
from collections.abc import Generator

import torch
from torch import Tensor

from torchmc._infer.model import Model
from torchmc._infer.peak import Peak
from torchmc._learn.evaluated import Evaluated

# A test goes this many prior sds towards the peak, and at most this share of the way.
_STEP = 0.01
# After one test of each point, there are rounds in which the least explained share get another.
_ROUNDS, _SHARE = 5, 0.1
# Peaks that a point is tested against, at most.
_MOST_TESTS = 4


def allegiances(
    model: Model, rows: Evaluated, known: Tensor, peaks: list[Peak], nearness: Tensor
) -> Generator[Tensor, Evaluated, Tensor]:
    """`[N]`, the first slope over the mean one, towards the peak for which that is largest.

    It asks for at most twice as many evaluations as there are rows.

    Args:
        known: `[N]`, what earlier tests have found; `-inf` where there was none.
        nearness: `[P, N]`. Each row is tested against the peaks in falling order of this.
    """
    tops = torch.stack([peak.point for peak in peaks])
    levels, heights = peak_heights(model, peaks), model.plain_log_density(rows)
    order, found = nearness.argsort(0, descending=True)[:_MOST_TESTS], known.clone()
    num_tests = torch.zeros_like(order[0])
    for _ in range(1 + _ROUNDS):
        if not len(due := found.isinf().nonzero()[:, 0]):
            due = found.argsort()[: math.ceil(_SHARE * len(found))]
            if not len(due := due[num_tests[due] < len(order)]):
                break
        which, points = order[num_tests[due], due], rows.points[due]
        offsets = model.coordinates.offsets(tops[which], points)
        shares = _STEP / offsets.norm(dim=1).clamp(min=1.0)
        beside = yield points + shares[:, None] * offsets
        slopes = (model.plain_log_density(beside) - heights[due]) / shares
        ratios = slopes / (levels[which] - heights[due]).clamp(min=1.0)
        found[due] = found[due].maximum(ratios.nan_to_num(1.0, 1.0, 1.0))  # a failure says nothing
        num_tests[due] += 1
    return found


def peak_heights(model: Model, peaks: list[Peak]) -> Tensor:
    """`[P]`, as `plain_log_density` gives them."""
    points = torch.stack([peak.point for peak in peaks])
    values = points.new_tensor([peak.value for peak in peaks])
    return model.plain_log_density(Evaluated(points, values, points[:, :0], points[:, :0]))
