"""Finding a `Chart` from the slopes of a fit, which are steep where a funnel is narrow."""

import math
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._learn.covariance import stiffness, whitened
from torchmc.surrogates._values.chart import Chart, Layer, logged, slopes_before
from torchmc.surrogates._values.least_squares import LeastSquares

_MOST_LAYERS = 3
# A layer must take this much off the stiffness. The noise level of a regression on a few dozen
# observations takes less, and the surrogate fits that as it is.
_WORTH_A_LAYER = 1.5
# One is sought if trends in the slopes promise this much, and a first guess gains as much.
_PROMISING = 0.6
# Trends fall short of the rate where data hold the width. So the first guess is this multiple, and
# the next lie mostly above it, by this factor, which is then halved so many times on a log scale.
_FIRST_RATE, _RATE_FACTOR, _REFINEMENTS = 1.2, 1.5, 2
# A trend counts from so many standard errors, and this share of the clearest. The slopes of
# parameters that have none, as in another funnel, would only add noise.
_BEYOND_CHANCE, _BESIDE_CLEAREST = 2.5, 0.15
# A positive scale is taken as a log, down to this share of its usual size.
_KNEE = 1e-6
# Each pass weighs the points by the widths that the last one found.
_PASSES = 3
# A direction is left alone if the scale sets a smaller share of its usual precision, or has nowhere
# added this much to it. Far down the neck, an error in a share of zero would make a false funnel.
_LEAST_SHARE, _NOTICED = 0.03, 0.5


def better_chart(
    chart: Chart, cloud: Tensor, slopes: Tensor, positive: Tensor, rival: float = math.inf
) -> Chart | None:
    """A chart in which the density is more nearly normal than in `chart`, if one is found.

    Args:
        cloud: `[N, D]`, typical points in the coordinates of `chart`.
        slopes: `[N, D]`, the gradient of the log density there, in the same coordinates.
        positive: `[D]` bool, the parameters that are known to have no mass below 0.
        rival: The stiffness that a shear leaves. A bent ridge has steep slopes at one end too, and
            is better straightened.
    """
    to_beat, points = stiffness(cloud, slopes), chart.outward(cloud)[0]
    slopes = slopes_before(chart.inward, points, slopes) if chart.fitted else slopes
    layers, least = list[Layer](), stiffness(points, slopes)
    while len(layers) < _MOST_LAYERS and (layer := _find_layer(points, slopes, positive)):
        positive = positive & (layer.axis == 0) & ~layer.writes.any(0)
        points, slopes = _evened(layer, points, slopes)
        if not (lower := stiffness(points, slopes)) < least - _WORTH_A_LAYER:
            break
        layers, least = [*layers, layer], lower
    return Chart(*layers) if least < to_beat and least < rival - _WORTH_A_LAYER else None


def missed_slopes(chart: Chart, cloud: Tensor, points: Tensor, residuals: Tensor) -> Tensor:
    """What a fit's slopes at `cloud` lack, to judge by its `residuals` at `points`.

    An error in a chart's centre line grows down the neck, where a fit has too few points to follow
    it. So the residuals are regressed on what such an error would leave.
    """
    centre = cloud.mean(0)

    def features(points: Tensor) -> Tensor:
        columns = []
        for layer in chart.layers():
            lengths, gain = (points - centre) @ layer.reads, layer.strength(points).sqrt()
            drift = gain * pad(
                lengths[:, (layer.shares == 0) & layer.writes.any(1)], (1, 0), value=1.0
            )
            across = torch.cat([lengths[:, layer.shares > 0], drift], 1)
            columns.append((drift[..., None] * across[:, None]).flatten(1))
        return torch.cat(columns, 1)

    level = LeastSquares.of(torch.ones_like(points[:, :1]), residuals, torch.ones_like(residuals))
    solved = level.solve_with(features(points)).coefficients[1:]
    with torch.enable_grad():
        leaf = cloud.detach().requires_grad_()
        return torch.autograd.grad((features(leaf) @ solved).sum(), leaf)[0]


def _evened(layer: Layer, points: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    points = layer.inward(points)[0]
    return points, slopes_before(layer.outward, points, slopes)


def _trends(points: Tensor, slopes: Tensor) -> Tensor:
    """`[D, D]`, what one sd of each parameter clearly adds to each other's log squared slope."""
    steepness = slopes.square().clamp(min=1e-300).log()
    trends = ((points - points.mean(0)) / points.std(0)).T @ steepness / len(points)
    sizes = trends.fill_diagonal_(0).abs()
    clear = sizes > _BEYOND_CHANCE * steepness.std(0) / len(points) ** 0.5
    return trends.where(clear & (sizes > _BESIDE_CLEAREST * sizes.amax(1, keepdim=True)), 0.0)


def _find_layer(points: Tensor, slopes: Tensor, positive: Tensor) -> Layer | None:
    """The best layer for the parameter with which the others' slopes grow most, if one does."""
    axes, all_trends = torch.eye(points.shape[1]).to(points), _trends(points, slopes)
    promise, column = all_trends.square().sum(1).max(0)
    if not promise > _PROMISING:
        return None
    axis, trends = axes[column], all_trends[column]
    knee = _KNEE * (points @ axis).median().abs() * positive[column]
    points = logged(points, axis, knee, inward=True)[0]
    slopes = slopes_before(partial(logged, axis=axis, knee=knee, inward=False), points, slopes)

    def trial(rate: Tensor) -> tuple[float, Layer]:
        layer = _fit_layer(points, slopes, axis, axes[trends != 0], rate)
        return stiffness(*_evened(layer, points, slopes)).nan_to_num(torch.inf).item(), layer

    guess = trends @ trends.abs() / trends.abs().sum() / (points @ axis).std()
    best, factor = trial(_FIRST_RATE * guess), _RATE_FACTOR
    if not best[0] < stiffness(points, slopes) - _PROMISING:  # as on one arm of a banana
        return None
    others = [trial(_FIRST_RATE * factor**power * guess) for power in (-1, 1, 2)]
    best = min(best, *others, key=itemgetter(0))
    for _ in range(_REFINEMENTS):
        rate, factor = best[1].growth[1], factor**0.5
        best = min(best, trial(rate / factor), trial(rate * factor), key=itemgetter(0))
    return best[1]._replace(knee=knee)


def _fit_layer(points: Tensor, slopes: Tensor, axis: Tensor, scaled: Tensor, rate: Tensor) -> Layer:
    """The layer whose log strength grows at `rate` along `axis`, from 0 at the median.

    Args:
        scaled: `[M, D]`, the axes of the parameters that it may change.
    """
    centre, root = points.median(0).values, whitened(points @ scaled.T)[1]
    reads, half = scaled.T @ torch.linalg.inv(root), torch.full_like(root[0], 0.5)
    growth = torch.stack([-rate * (centre @ axis), rate])
    layer = Layer(axis, axis.new_zeros(()), growth, reads, root @ scaled, half, half, half)
    for _ in range(_PASSES):
        layer = _turned(layer, points, centre, slopes)
    shares = layer.shares
    noticed = (shares > _LEAST_SHARE) & (shares * layer.strength(points).max() > _NOTICED)
    return _centred(layer._replace(shares=shares * noticed), points, slopes)


def _turned(layer: Layer, points: Tensor, centre: Tensor, slopes: Tensor) -> Layer:
    """Regress the slopes on the points, for the fixed precision and the varying one.

    The new directions make both diagonal, and their sum the identity.
    """
    shares, design = layer.shares, pad((points - centre) @ layer.reads, (1, 0), value=1.0)
    design = torch.cat([design, layer.strength(points) * design], 1)
    # A slope's error is as large as the root of its precision.
    weighted = design.T / layer.precisions(points)[0].T[:, None]
    gram, moments = weighted @ design, weighted @ (layer.writes @ slopes.T)[..., None]
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-12)
    parts = torch.linalg.solve(gram, moments).view(len(shares), 2, -1).transpose(0, 1)[..., 1:]
    # Each entry is found twice. A direction that narrows shows a tilt far better than one along it.
    say = shares + 1e-3
    parts = -parts * say[:, None] / (say[:, None] + say)
    fixed, varying = parts + parts.mT
    spectrum, axes = torch.linalg.eigh(fixed + varying)
    roots = spectrum.abs().clamp(min=1e-4 * spectrum.abs().median()).sqrt()
    shares, turn = torch.linalg.eigh((axes / roots).T @ varying @ (axes / roots))
    reads, writes = layer.reads @ (axes * roots @ turn), (axes / roots @ turn).T @ layer.writes
    return layer._replace(reads=reads, writes=writes, shares=shares.clamp(0, 1))


def _centred(layer: Layer, points: Tensor, slopes: Tensor) -> Layer:
    """Fit the centre line to where a Newton step would take each point."""
    precisions, lead = layer.precisions(points)
    means = points @ layer.reads + slopes @ layer.writes.T / precisions
    usual, middle = ((precisions * x).sum(0) / precisions.sum(0) for x in (means, lead))
    scatter = precisions * (lead - middle)
    # The 1 is a prior that the line shifts by about its width, where the points cannot tell.
    shift = (scatter * (means - usual)).sum(0) / ((scatter * (lead - middle)).sum(0) + 1)
    return layer._replace(mouth=usual - shift * middle, neck=usual + shift * (1 - middle))
