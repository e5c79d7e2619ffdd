"""Preparing a chain's history for a fit: repeats, sub-samples and whitening."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.surrogates._radial import square_distances

_GOLDEN = (math.sqrt(5) - 1) / 2


class Sample(NamedTuple):
    """Distinct `points` `[N, D]` in order of first appearance, and their shares `[N]`."""

    points: Tensor
    weights: Tensor

    def rows(self, index: Tensor | slice) -> "Sample":
        """Part of the sample. Its weights are not rescaled."""
        return Sample(self.points[index], self.weights[index])


def spread(count: int, size: int, device: torch.device) -> Tensor:
    """At most `size` rising indices, spread evenly over `range(count)`.

    A fixed stride could pick a single chain out of interleaved ones; golden-ratio gaps cannot.
    """
    keys = torch.arange(count, dtype=torch.float64, device=device).mul(_GOLDEN).frac()
    return keys.topk(min(size, count), largest=False).indices.sort().values


def distinct(points: Tensor, limit: int) -> Sample:
    """Merge repeated rows into weights, thinning first if more than `limit` would remain."""
    # Sorting rows is slow, so a very long history is thinned before it is looked at.
    for size in (10 * limit, limit):
        kept = points[spread(len(points), size, points.device)]
        _, group, counts = kept.unique(dim=0, return_inverse=True, return_counts=True)
        if len(counts) <= limit:
            break
    rows = torch.arange(len(kept), device=points.device)
    first = counts.scatter_reduce(0, group, rows, "amin", include_self=False)
    first, order = first.sort()
    return Sample(kept[first], counts[order].to(points) / len(kept))


def whitening(points: Tensor) -> Tensor:
    """`[D, D]`, such that `(points - mean) @ result` has about unit covariance."""
    dim = points.shape[1]
    constant = points.amax(0) == points.amin(0)
    sd = torch.where(constant, 1.0, points.std(0, correction=0))
    standard = (points - points.mean(0)) / sd
    correlation = standard.T @ standard / len(points)
    # Few distinct states span few directions, and say little about the rest.
    moves = 1 + int((points[1:] != points[:-1]).any(1).sum())
    damping = min(1.0, (dim / moves) ** 2) if moves < 10 * dim else 1e-12
    correlation *= 1 - damping
    correlation.diagonal().fill_(1.0)
    values, vectors = torch.linalg.eigh(correlation)
    return vectors * values.clamp(min=1e-12).rsqrt() / sd[:, None]


def typical_distances(points: Tensor) -> tuple[float, float]:
    """The median distance between distinct `points`, and the median to the nearest neighbour."""
    points = points[spread(len(points), 500, points.device)]
    if len(points) < 2:
        return 1.0, 1.0
    points = points - points.mean(0)
    square = square_distances(points, points).clamp(min=0).fill_diagonal_(math.nan)
    nearest = square.nan_to_num(math.inf).amin(1).median().sqrt().item()
    return square.nanmedian().sqrt().item() or 1.0, nearest
