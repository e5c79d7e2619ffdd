"""Choosing a mixture for weighted particles, by the likelihood of others that it has not seen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._core.threads import one_thread
from torchmc._core.weights import merge_copies, systematic
from torchmc._engine.mixture import Mixture, blend, fit_mixture, gaussians

# More points than this, or than 100 for each dimension, slow a fit more than they improve it.
_MOST_POINTS = 2000
# How far correlations are damped, where the points are too few to measure them all.
_DAMPINGS = 1e-4, 0.1, 0.4, 1.0
# The nats for each point by which more components must fit better.
_LEAST_GAIN = 0.01
# A point where the target exceeds a mixture by this many nats more than usual gets a component,
# with this share. A mode that holds few particles now may be a large one at the next temperature.
_GAP, _NEW_SHARE, _MOST_NEW = 3.0, 0.02, 6


class Cloud(NamedTuple):
    """Distinct `points` `[N, D]` in float64, and `weights` `[N]` that sum to one."""

    points: Tensor
    weights: Tensor

    def resample(self, count: int) -> Tensor:
        """`[count, D]` equally weighted points."""
        return self.points[systematic(self.weights, count)]


def make_cloud(points: Tensor, weights: Tensor) -> Cloud:
    """Pool copies, and thin a large population to a size that is quick to fit."""
    rows, weights = merge_copies(points, weights.double() / weights.sum())
    limit = max(_MOST_POINTS, 100 * points.shape[1])
    if len(rows) > limit:
        index, counts = systematic(weights, limit).unique(return_counts=True)
        rows, weights = rows[index], counts.double() / limit
    return Cloud(points[rows].double(), weights)


def widths_of(points: Tensor) -> Tensor:
    """`[D]`, about the sds of `points` `[N, D]`, whatever their tails; 1 where all are equal."""
    offsets = (points - points.median(0).values).abs().double()
    return 1.5 * offsets.where(offsets > 0, torch.nan).nanmedian(0).values.nan_to_num(1 / 1.5)


def round_fit(points: Tensor) -> Mixture:
    """One component along the axes, as wide as the bulk of `points` `[N, D]`."""
    centre = points.double().median(0).values
    return _straight(centre, widths_of(points), torch.eye(len(centre)).to(centre))


@one_thread()
def choose_mixture(train: Cloud, test: Cloud, starts: Sequence[Mixture], unit: Tensor) -> Mixture:
    """Of `starts` and fits to `train`, the best on `test`, split for as long as that improves it.

    Args:
        unit: `[D]`, the prior's widths. A component bends along the axes that are widest in these.
    """

    def refitted(start: Mixture) -> Mixture:
        points = train.points / unit
        return fit_mixture(start.scaled(1 / unit), points, train.weights, split=False).scaled(unit)

    def scored(mixture: Mixture) -> tuple[float, Mixture]:
        return (mixture.log_prob(test.points) @ test.weights).nan_to_num(-math.inf).item(), mixture

    straight = [fit for damping in _DAMPINGS if (fit := _straight_fit(train, damping))]
    fits = [*starts, *straight, *map(refitted, [*starts, *straight[:1]])]
    score, best = max(map(scored, fits), key=lambda pair: pair[0])
    finer, misses = best, 0
    # Among many modes, a first cut may gain nothing.
    while misses < 2 and (cut := _cut(finer, train)) is not None:
        higher, finer = scored(refitted(refitted(cut)))
        misses = 0 if higher > score + _LEAST_GAIN else misses + 1
        score, best = (score, best) if misses else (higher, finer)
    return best


def _cut(mixture: Mixture, cloud: Cloud) -> Mixture | None:
    """Halve each component whose points are plainly not normal; None if there is none to halve.

    The cut is across the coordinate or latent with the largest statistic of Jarque and Bera (1980).
    """
    (members, latents), dim = mixture.locate(cloud.points), cloud.points.shape[1]
    parts: list[tuple[float, Mixture | None]] = []
    for index in members.unique().tolist():
        rows = (members == index).nonzero()[:, 0]
        mass, one = cloud.weights[rows].sum(), Mixture(*(part[index, None] for part in mixture))
        weights, views = cloud.weights[rows] / mass, torch.cat([cloud.points, latents], 1)[rows]
        views = views - weights @ views
        views, count = views / (weights @ views.square()).sqrt(), 1 / weights.square().sum()
        skew, kurtosis = weights @ views**3, weights @ views**4 - 3
        statistic, column = (count * (skew**2 / 6 + kurtosis**2 / 24)).nan_to_num(0.0).max(0)
        # It is chi-squared with two degrees of freedom, and the largest of 2 D is taken.
        if count < 4 * dim + 12 or statistic < 6 + 2 * math.log(dim):
            parts.append((mass.item(), one._replace(log_shares=0 * one.log_shares)))
            continue
        for side in views[:, column] > 0, views[:, column] <= 0:
            half = Cloud(cloud.points[rows[side]], weights[side] / weights[side].sum())
            parts.append((mass.item() / 2, _straight_fit(half, _DAMPINGS[0])))
    grown = sum(fit is not None for _, fit in parts) > len(members.unique())
    return blend(parts) if grown else None


@one_thread()
def covering(mixture: Mixture, points: Tensor, log_density: Tensor) -> Mixture:
    """`mixture`, with components at the `points` that it neglects, which are too few for a fit."""
    log_joint = mixture.log_joint(points)
    excess, parts = log_density - log_joint.logsumexp(0), [(1.0, mixture)]
    usual = excess.median()
    while len(parts) <= _MOST_NEW and excess[row := excess.argmax()] > usual + _GAP:
        near = Mixture(*(part[log_joint[:, row].argmax()][None] for part in mixture))
        new = Mixture(
            0 * near.log_shares, points[row][None], near.linears, near.axes, 0 * near.bends
        )
        # A point that is higher than the whole of that shape could explain is in a narrower mode.
        surplus = (log_density[row] - usual - new.log_prob(points[row][None])).clamp(min=0)
        new = new.widened(math.exp(-surplus.clamp(max=100).item() / points.shape[1]))
        parts.append((_NEW_SHARE, new))
        excess = excess.minimum(log_density - new.log_prob(points) - math.log(_NEW_SHARE))
        excess[row] = -math.inf
    return blend(parts)


def _straight_fit(cloud: Cloud, damping: float) -> Mixture | None:
    """One component that does not bend; None if the weight is all but on one point."""
    centre, count = cloud.weights @ cloud.points, 1 / cloud.weights.square().sum()
    offsets = cloud.points - centre
    widths = (cloud.weights @ offsets.square()).sqrt()
    correlation = (offsets / widths).T * cloud.weights @ (offsets / widths)
    if count < 1.5 or not correlation.isfinite().all():
        return None
    eye = torch.eye(len(centre)).to(centre)
    return _straight(centre, widths, correlation.lerp(eye, damping))


def _straight(centre: Tensor, widths: Tensor, correlation: Tensor) -> Mixture:
    return gaussians((centre / widths)[None], torch.linalg.inv(correlation)[None]).scaled(widths)
