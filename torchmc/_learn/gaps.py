"""Finding a gap between two groups of draws, each of which is easier to learn alone."""

import torch
from torch import Tensor

# A gap holds this share of the mass, and each side at least this share.
_INSIDE, _SMALLER_SIDE = 0.04, 0.08
_NUM_PLACES = 43


def widest_gap(points: Tensor, weights: Tensor) -> tuple[int, float] | None:
    """The column of `points` `[N, K]` and the place in it; None if no gap is wide.

    A wide gap exceeds the interquartile ranges of its two sides, on average, as no tail does.
    """
    if not points.shape[1]:
        return None
    low = torch.linspace(_SMALLER_SIDE, 1 - _SMALLER_SIDE - _INSIDE, _NUM_PLACES).to(points)
    high = low + _INSIDE
    levels = torch.cat([low / 4, 3 * low / 4, low, high, (1 + 3 * high) / 4, (3 + high) / 4])
    ordered, order = points.T.sort(1)
    wanted = levels.expand(len(order), -1).contiguous()
    places = torch.searchsorted(weights[order].cumsum(1), wanted).clamp(max=len(points) - 1)
    first, third, start, end, next_first, next_third = ordered.gather(1, places).chunk(6, 1)
    ratios = (2 * (end - start) / (third - first + next_third - next_first)).nan_to_num(0.0, 0.0)
    best = int(ratios.argmax())
    if ratios.max() < 1:
        return None
    return best // _NUM_PLACES, (start + end).flatten()[best].item() / 2
