"""Importance weights: their effective size, their tail, and resampling."""

import math

import numpy as np
import scipy
import torch
from torch import Tensor


def log_mean_exp(log_weights: Tensor) -> Tensor:
    """The log of the mean weight, over the last axis."""
    return log_weights.logsumexp(-1) - math.log(log_weights.shape[-1])


def effective_size(log_weights: Tensor) -> float:
    """Kish's effective sample size, `(sum w)^2 / sum w^2`."""
    return 1 / log_weights.double().softmax(0).square().sum().item()


def systematic(weights: Tensor, count: int) -> Tensor:
    """Resample systematically: sorted indices `[..., count]` from normalised `weights` `[..., N]`.

    It takes linear time and makes no host sync. A weight of zero is never chosen.
    """
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    last = cumulative[..., -1:]
    # Entry i is how many of the evenly spaced points fall to particles 0..i.
    filled = torch.addcmul(torch.rand_like(last), cumulative / last, last.new_full((), count))
    filled = filled[..., :-1].long().clamp_(0, count)
    starts = filled.new_zeros(*weights.shape[:-1], count + 1)
    starts.scatter_add_(-1, filled, filled.new_ones(()).expand_as(filled))
    return starts[..., :-1].cumsum(-1)


def evenly_spaced(weights: Tensor, count: int) -> Tensor:
    """The indices `[count]` at evenly spaced shares of `weights` `[N]`. Nothing is random."""
    weights = weights.double()
    levels = (torch.arange(count).to(weights) + 0.5) / count * weights.sum()
    return torch.searchsorted(weights.cumsum(0), levels).clamp_max(len(weights) - 1)


def merge_copies(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Index the distinct rows of `points` `[N, D]` that have weight, and pool their `weights`."""
    rows = weights.nonzero()[:, 0]
    wide = points[rows].double()
    # One number per row is much quicker to sort than the rows themselves.
    spread = (wide.amax(0) - wide.amin(0)).clamp(min=1e-300)
    mix = torch.arange(2, points.shape[1] + 2, dtype=wide.dtype, device=wide.device).log()
    keys, group = ((wide - wide[0]) / spread * mix).sum(1).unique(return_inverse=True)
    members = rows.new_zeros(len(keys)).scatter_reduce_(0, group, rows, "amax")
    return members, weights.new_zeros(len(keys)).index_add_(0, group, weights[rows])


def flatten_to_size(log_weights: Tensor, size: float, most: float = 1.0) -> float:
    """The largest power up to `most` at which the weights keep an effective size of `size`."""
    finite = log_weights[log_weights > -math.inf].double().cpu()
    finite = finite - finite.max()

    def surplus(log_power: float) -> float:
        return effective_size(math.exp(log_power) * finite) - size

    if surplus(math.log(most)) >= 0:
        return most
    # Searching the logarithm copes with log likelihoods of any size.
    flat = math.log(1e-4) - math.log(-finite.min().item() or 1.0)
    if surplus(flat) <= 0:
        return min(most, math.exp(flat))
    return math.exp(scipy.optimize.brentq(surplus, flat, math.log(most), xtol=1e-3))


def pareto_k(log_weights: Tensor) -> float:
    """The shape of a generalised Pareto fit to the largest weights.

    It is NaN if they are too few, and -1, the shape of a uniform distribution, if they are level.
    """
    from arviz_stats.base import array_stats

    weights = log_weights.double().softmax(0).cpu()
    weights = weights[weights > 0]
    if len(weights) < 25:
        return math.nan
    tail = weights.topk(int(min(len(weights) / 5, 3 * math.sqrt(len(weights))))).values
    if tail[0] < 1.001 * tail[len(tail) * 3 // 4]:  # the fit would see only rounding
        return -1.0
    with np.errstate(all="ignore"):  # ties, as from discrete parameters, give NaN
        return float(array_stats.pareto_khat(weights.numpy()[None], r_eff=1.0, tail="right"))
