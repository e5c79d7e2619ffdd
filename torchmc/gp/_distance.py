"""Distances for gpytorch's kernels that are accurate at any length scale."""

from typing import Any

import torch
from torch import Tensor

# Up to this squared norm, |a|^2 + |b|^2 - 2ab loses far less to rounding than the jitter adds.
_MAX_SQUARED_NORM = 1e5


class Distance:
    """Stands in for `Kernel.covar_dist`.

    That method waits for the host to compare its arguments. It also always expands the square,
    which makes the covariance indefinite when a column with ties has a tiny length scale.

    Attributes:
        same_points: Whether the two arguments will be equal.
    """

    same_points = False

    def __call__(
        self,
        x1: Tensor,
        x2: Tensor,
        diag: bool = False,
        last_dim_is_batch: bool = False,
        square_dist: bool = False,
        **_: Any,
    ) -> Tensor:
        if last_dim_is_batch:
            x1, x2 = x1.mT[..., None], x2.mT[..., None]
        squares = (x1 - x2).square().sum(-1) if diag else self._squares(x1, x2)
        return squares if square_dist else squares.sqrt_()

    def _squares(self, x1: Tensor, x2: Tensor) -> Tensor:
        if x1.device.type == "cpu":
            norms1, norms2 = x1.square().sum(-1, keepdim=True), x2.square().sum(-1, keepdim=True)
            if max(norms1.max(), norms2.max()) < _MAX_SQUARED_NORM:
                left = torch.cat([-2 * x1, norms1, torch.ones_like(norms1)], -1)
                right = torch.cat([x2, torch.ones_like(norms2), norms2], -1)
                squares = (left @ right.mT).clamp_min_(0)
                if self.same_points:
                    squares.diagonal(dim1=-2, dim2=-1).zero_()
                return squares
        columns = zip(x1.unbind(-1), x2.unbind(-1), strict=True)
        gaps = (first[..., None] - second[..., None, :] for first, second in columns)
        squares = next(gaps).square_()
        for gap in gaps:
            squares.addcmul_(gap, gap)
        return squares
