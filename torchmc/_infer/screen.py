"""Telling, for one evaluation, whether a point lies on the slope of a known peak.

On the way to the top of a Gaussian, the log density rises at first twice as fast as on average.
Other shapes have other ratios. A point with an unusual ratio towards every known peak, or from
which the density even falls, belongs to another. A climb would show the same for a hundred times
the cost, so this can find far smaller basins.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchmc._infer.evaluator import Evaluator
from torchmc._infer.model import Model
from torchmc._infer.peak import Peak
from torchmc._learn.evaluated import Evaluated

# A test goes this many prior sds towards the peak, and at most this share of the way.
_STEP = 0.01
# After one test of each point, there are rounds in which the least explained share get another.
_ROUNDS, _SHARE = 5, 0.1
# Peaks that a point is tested against, at most.
_MOST_TESTS = 4
# A smaller usual ratio is that of a plateau, and no unit to measure by.
_LEAST_USUAL = 0.2


class Screen:
    """The tests of a growing table of points.

    Attributes:
        doubts: `[N]`, for its first rows: 0 for the usual ratio, over 1 where the density falls.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.model = evaluator, evaluator.model
        self.doubts = self.model.coordinates.centre[:0]
        self._usual: Tensor | None = None

    def waive(self, count: int) -> None:
        """Take the first `count` rows for explained, without a test."""
        self.doubts = self.doubts.new_zeros(count)

    def run(self, rows: Evaluated, peaks: list[Peak], nearness: Tensor) -> Iterator[None]:
        """Test the new ones of `rows`, and the most doubtful again.

        Args:
            nearness: `[P, N]`. Each row is tested against the peaks in falling order of this.
        """
        model, tops = self.model, torch.stack([peak.point for peak in peaks])
        levels, heights = peak_heights(model, peaks), model.plain_log_density(rows)
        order = nearness.argsort(0, descending=True)[:_MOST_TESTS]
        doubts = torch.cat([self.doubts, torch.full_like(heights[len(self.doubts) :], math.inf)])
        num_tests = torch.zeros_like(order[0])
        for _ in range(1 + _ROUNDS):
            if not len(due := doubts.isinf().nonzero()[:, 0]):
                due = doubts.topk(math.ceil(_SHARE * len(doubts))).indices
                if not len(due := due[(num_tests[due] < len(order)) & (doubts[due] > 0)]):
                    break
            which, points = order[num_tests[due], due], rows.points[due]
            offsets = model.coordinates.offsets(tops[which], points)
            shares = _STEP / offsets.norm(dim=1).clamp(min=1.0)
            beside = yield from self.evaluator.answered(points + shares[:, None] * offsets)
            slopes = (model.plain_log_density(beside) - heights[due]) / shares
            ratios = slopes / (levels[which] - heights[due]).clamp(min=1.0)
            doubts[due] = doubts[due].minimum(self._unusual(ratios))
            num_tests[due] += 1
        self.doubts = doubts

    def _unusual(self, ratios: Tensor) -> Tensor:
        if self._usual is None:
            self._usual = ratios.nanmedian().clamp(min=_LEAST_USUAL)
        doubts = (ratios - self._usual).abs() / ratios.maximum(self._usual)
        return doubts.nan_to_num(0.0, 0.0)  # a test that failed says nothing


def peak_heights(model: Model, peaks: list[Peak]) -> Tensor:
    """`[P]`, as `plain_log_density` gives them."""
    points = torch.stack([peak.point for peak in peaks])
    values = points.new_tensor([peak.value for peak in peaks])
    return model.plain_log_density(Evaluated(points, values, points[:, :0], points[:, :0]))
