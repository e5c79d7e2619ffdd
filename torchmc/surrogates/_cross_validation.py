"""Choosing a bandwidth and a ridge by held-out score-matching loss."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.surrogates._points import typical_distances

NUM_FOLDS = 4
# Multiples of the median distance. The lower end is a guard: held-out points that lie beside
# training points, as a chain's do, reward ever narrower spikes.
_LADDER = (4.0, 2.0, 1.0, 1 / 2, 1 / 4, 1 / 8, 1 / 16)


class Trial(NamedTuple):
    """For one bandwidth: `ridges` `[R]` and each fold's share of the held-out loss `[F, R]`."""

    ridges: Tensor
    losses: Tensor


def folds(count: int) -> list[slice]:
    """Contiguous folds, so that a held-out state's neighbours in time are held out with it."""
    return [slice(*ends) for ends in pairwise(count * i // NUM_FOLDS for i in range(NUM_FOLDS + 1))]


def search(
    trial: Callable[[float], Trial], points: Tensor, bandwidth: float | None
) -> tuple[float, float]:
    """Return the best bandwidth and ridge; only the ridge is sought if `bandwidth` is given."""
    results: dict[float, tuple[float, float]] = {}

    def best_after(widths: list[float]) -> float:
        for width in widths:
            ridges, losses = trial(width)
            loss, index = _cautious(losses).min(0)
            results[width] = loss.item(), ridges[index].item()
        return min(results, key=results.__getitem__)

    if bandwidth is not None:
        return best_after([bandwidth]), results[bandwidth][1]
    median, nearest = typical_distances(points)
    ladder = [median * step for step in _LADDER if median * step >= nearest / 2]
    best = best_after(ladder)
    between = [best * math.sqrt(2), best / math.sqrt(2)]
    best = best_after([width for width in between if ladder[-1] < width < ladder[0]])
    return best, results[best][1]


def _cautious(losses: Tensor) -> Tensor:
    """The total loss plus its standard error.

    The loss of a wild fit is so noisy that, among many candidates, one would win by luck.
    """
    total = losses.sum(0) + losses.std(0) * math.sqrt(len(losses))
    return torch.where(total.isfinite(), total, math.inf)
