"""The probabilities whose errors are measured, and the bins that they are read from."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_LEVELS = 0.01, 0.05, 0.14, 0.25, 0.38, 0.5, 0.62, 0.75, 0.86, 0.95, 0.99
NUM_BINS = len(_LEVELS) + 1
# Linear combinations of the parameters that are watched beside the parameters themselves.
_NUM_VIEWS = 6


class Events:
    """That a parameter lies below a quantile, or a point in some regions, or a view below one.

    Attributes:
        num_direct: How many columns of `bins` are parameters and regions; the rest are views.
    """

    def __init__(
        self, points: Tensor, owner: Tensor, log_weights: Tensor, num_regions: int
    ) -> None:
        weights, dim = log_weights.softmax(0), points.shape[1]
        offsets = (points - weights @ points) * weights.sqrt()[:, None]
        variances, axes = torch.linalg.eigh(offsets.T @ offsets)
        whitening = axes * variances.clamp(min=1e-15 * variances[-1] + 1e-300).rsqrt()
        self.views = whitening @ torch.randn(
            dim, _NUM_VIEWS, dtype=points.dtype, device=points.device
        )
        ordered, order = torch.cat([points, points @ self.views], 1).T.sort(1)
        levels = points.new_tensor(_LEVELS).expand(len(ordered), -1).contiguous()
        places = torch.searchsorted(weights[order].cumsum(1), levels).clamp(max=len(points) - 1)
        self.edges, self.dim = ordered.gather(1, places), dim
        self.num_direct = dim + (num_regions > 1)

    def bins(self, points: Tensor, owner: Tensor) -> Tensor:
        """`[columns, N]`, the bin of each point in each column."""
        columns = torch.cat([points, points @ self.views], 1).T.contiguous()
        bins = torch.searchsorted(self.edges, columns)
        regions = (owner % NUM_BINS)[None][: self.num_direct - self.dim]
        return torch.cat([bins[: self.dim], regions, bins[self.dim :]])

    @property
    def num_columns(self) -> int:
        return self.num_direct + _NUM_VIEWS

    @property
    def multiplier(self) -> float:
        """Standard errors that the worst event passes in 3% of runs, by Kolmogorov's bound."""
        return math.sqrt(math.log(2 * self.num_direct / 0.03) * 2)


class Tally(NamedTuple):
    """Sums `[columns, NUM_BINS]` of weights and of their squares."""

    sums: Tensor
    squares: Tensor

    @classmethod
    def empty(cls, events: Events, num_parts: int = 1) -> "Tally":
        """With `NUM_BINS` bins for each of `num_parts`, side by side."""
        zeros = events.edges.new_zeros(events.num_columns, num_parts * NUM_BINS)
        return cls(zeros, zeros)

    def plus(self, bins: Tensor, weights: Tensor) -> "Tally":
        weights = weights.expand(bins.shape)
        return Tally(
            self.sums.scatter_add(1, bins, weights),
            self.squares.scatter_add(1, bins, weights.square()),
        )

    def merged(self, parts: Tensor) -> "Tally":
        """The sum of the parts in the mask `parts`."""
        return Tally(*(parts.to(whole) @ whole.unflatten(1, (-1, NUM_BINS)) for whole in self))

    def variances(self, below: Tensor) -> Tensor:
        """Of the estimates of the probabilities `below`, for weights that sum to about one."""
        under = self.squares.cumsum(1)
        return under * (1 - below).square() + (under[:, -1:] - under) * below.square()
