"""Quadratics whose strength another parameter sets, as a variance does in a hierarchical model.

A normal prior or likelihood with an unknown log scale has exactly this form, so the fit holds far
down a funnel's neck and out in its mouth, where there are too few points for any other.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._space import sum_last
from torchmc._stateful import keys
from torchmc.surrogates._values.terms import Term

_EMPTY = torch.empty(0, dtype=torch.float64)
# Errors grow with the exponential. It is followed until they reach this many nats, but for at least
# and at most so many e-folds past the last point.
_TOLERATED, _FEWEST_FOLDS, _MOST_FOLDS = 0.1, 1.0, 10.0


def strengths(exponents: Tensor) -> Tensor:
    """`exp(exponents)`, continued along a straight line above zero."""
    return exponents.clamp(max=0).exp() + exponents.relu()


class Scaled(Term):
    """`exp(u.w_k + b_k) Q_k(u)`, where no `Q_k` is ever positive, and so makes no false peak.

    The exponents are negative as far as the fit is believed.

    Attributes:
        forms: `[K, 1 + D, 1 + D]`, each `Q_k` as a symmetric matrix.
    """

    _keys = keys("directions offsets forms")
    directions: Tensor
    offsets: Tensor
    forms: Tensor

    def __init__(
        self, directions: Tensor = _EMPTY, offsets: Tensor = _EMPTY, forms: Tensor = _EMPTY
    ) -> None:
        super().__init__(directions=directions, offsets=offsets, forms=forms)

    def size(self) -> int:
        return len(self.offsets)

    def cost(self) -> float:
        return 1.5

    def extend(self, error: float) -> None:
        """Believe a fit with this `error` beyond the points that it was made for."""
        folds = min(max(math.log(_TOLERATED / error), _FEWEST_FOLDS), _MOST_FOLDS)
        self.offsets, self.forms = self.offsets - folds, self.forms * math.exp(folds)

    def features(self, points: Tensor) -> Tensor:
        return strengths(self._exponents(points)) * self._quadratics(points)[0]

    def value(self, points: Tensor) -> Tensor:
        exponents = self._exponents(points)
        heights = (strengths(exponents) * self._quadratics(points)[0]).mv(self.coefficients)
        return heights.sub_(exponents.relu().square().sum(1), alpha=self._stiffness / 2)

    def add_gradient(self, total: Tensor, points: Tensor) -> Tensor:
        exponents, (heights, halves) = self._exponents(points), self._quadratics(points)
        rates, past = exponents.clamp(max=0).exp_(), exponents.relu()
        along = (rates * heights * self.coefficients).sub_(past, alpha=self._stiffness)
        across = ((rates + past) * self.coefficients).t().unsqueeze(2) * halves[..., 1:]
        return total.addmm_(along, self.directions.t()).add_(across.sum(0), alpha=2)

    @property
    def _stiffness(self) -> float:
        """A neck that stops narrowing gains mass. This spring takes back more than it can gain."""
        return 1 + len(self.directions) / 2

    def _exponents(self, points: Tensor) -> Tensor:
        return torch.addmm(self.offsets, points, self.directions)

    def _quadratics(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Their values `[N, K]`, and half their slopes `[K, N, 1 + D]`."""
        padded = pad(points, (1, 0), value=1.0)
        halves = padded @ self.forms
        return sum_last(halves * padded).t(), halves
