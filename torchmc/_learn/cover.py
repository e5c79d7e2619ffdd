"""The mixture that covers a region: where it should put its draws, and its fit."""

import torch
from torch import Tensor

from torchmc._learn.mixture import Cloud, Mixture, fit_mixture, refit_mixture, score_mixture

# A fresh mixture has fewer components, and is taken if it is at most these nats a parameter worse.
_SIMPLER = 0.008
# Many components leave holes between them, in many dimensions. So a single one is added, with this
# share and widening, unless it is these nats a parameter worse.
_GUARD_SHARE, _GUARD_WIDTH, _GUARD_LOSS = 0.45, 1.05, 0.08
_THINNEST_TAIL = 2e-3


def remoteness(points: Tensor, weights: Tensor) -> Tensor:
    """`[N]`, log weights that spread the draws evenly over the log of each tail probability.

    A surrogate's valley ends where its rows do. Only evaluations at that end show if it goes on.
    """
    order = points.argsort(0)
    below = torch.empty_like(points).scatter_(0, order, weights[order].cumsum(0))
    tails = torch.minimum(below, 1 - below + weights[:, None]).clamp(min=_THINNEST_TAIL)
    return tails.pow(-2).sum(1).log() / 2


def fit_cover(last: Mixture, train: Cloud, test: Cloud, limit: int, *, afresh: bool) -> Mixture:
    """Go on from `last` with about `limit` components at most, and try from nothing if `afresh`."""
    dim, mixture = last.centres.shape[1], refit_mixture(last, train, test, limit)
    if afresh:
        fresh = fit_mixture(train, test, last.factors[0], limit)
        if score_mixture(fresh, test) > score_mixture(mixture, test) - _SIMPLER * dim:
            mixture = fresh
    single = fit_mixture(train, test, last.factors[0], 1)
    if score_mixture(single, test) < score_mixture(mixture, test) - _GUARD_LOSS * dim:
        return mixture
    return Mixture(
        torch.cat([(1 - _GUARD_SHARE) * mixture.shares, _GUARD_SHARE * single.shares]),
        torch.cat([mixture.centres, single.centres]),
        torch.cat([mixture.factors, _GUARD_WIDTH * single.factors]),
    )
