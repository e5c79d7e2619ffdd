"""Turning the directions of ridges by Gauss-Newton steps, under profiles that are free to follow.

Training by gradient descent finds roughly where ridges run, but its units have one shape and decay.
With a spline for each profile, the same directions come out right from half as many points.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from torchmc._core.linalg import cholesky
from torchmc.surrogates._values.cloud import Cloud
from torchmc.surrogates._values.ridges import gram_root, splines

NUM_KNOTS = 6
# Sharper bends would leave ripples, which the directions would be turned to fit.
_SHARPNESS = 0.4
# Units that agree to this cosine lie on one ridge.
_PARALLEL = 0.9
# A ridge that bends by this share of the mean, in squares, has only fitted chance.
_FAINT = 0.05
# Steps go on while each leaves at most this share of the error, up to so many.
_PROGRESS, _MOST_STEPS = 0.85, 4
# The damping of a step, as a share of the mean curvature, and the iterations that solve for it.
_DAMPING, _ITERATIONS = 3e-3, 10
# What single precision may lose in a long sum, relative to its terms.
_ROUNDING = 1e-5
# Sorting more points than this to place the knots would take as long as the step.
_ENOUGH_FOR_KNOTS = 1500


def profiles(axes: Tensor, typical: Tensor) -> tuple[Tensor, Tensor]:
    """The directions and offsets of a spline along each of the unit `axes` `[D, K]`."""
    return splines(axes, typical, NUM_KNOTS, _SHARPNESS)


def distinct_axes(directions: Tensor) -> Tensor:
    """One unit axis for each bundle of nearly parallel `directions` `[D, K]`."""
    sizes, order = directions.norm(dim=0).sort(descending=True)
    axes = normalize(directions[:, order], dim=0)
    cosines = axes.T @ axes
    parallel = cosines.abs() > _PARALLEL
    shares = cosines * parallel * sizes[:, None].square()
    return normalize(axes @ shares[:, ~parallel.triu(1).any(0)], dim=0)


def turned(axes: Tensor, cloud: Cloud, held: Tensor, quadratic: Tensor) -> Tensor:
    """`axes`, turned for as long as that clearly helps at the `held` points, which it never fits.

    Args:
        quadratic: `[N, P]`, columns that span the weighted features of the quadratic.
    """
    # Directions need few digits, and single precision takes less than half the time.
    points, root = cloud.points.float(), cloud.weights.sqrt().float()
    axes, quadratic, targets = axes.float(), quadratic.float(), root * cloud.values.float()
    typical = points[cloud.depths <= 2][-_ENOUGH_FOR_KNOTS:]

    def error(misses: Tensor) -> Tensor:
        return cloud.error(misses / root, held)

    for _ in range(_MOST_STEPS):
        (directions, offsets), places = profiles(axes, typical), points @ axes
        inner = torch.addmm(offsets[:, None], directions.T, points.T)
        inner = inner.view(NUM_KNOTS, -1, len(root)).transpose(0, 1)
        features, mixes = _orthonormal(softplus(inner), places.T[:, None], root)
        fit = HeldOutFit(torch.cat([quadratic.T, features.flatten(0, 1)]).T, held)
        coefficients, misses = fit(targets)
        gains = coefficients[-len(offsets) :].view(-1, 1, NUM_KNOTS) @ mixes
        gains = gains * directions.norm(dim=0).view(NUM_KNOTS, -1).T[:, None]
        slopes = _bent_part((gains @ inner.sigmoid())[:, 0].T, places, root)
        change, left = _step(points, slopes, misses, fit)
        if (share := error(left) / error(misses)) < 1:
            strengths = slopes.square().sum(0)
            alive = strengths >= _FAINT * strengths.mean()
            axes = distinct_axes((normalize(axes + change, dim=0) * strengths.sqrt())[:, alive])
        if not share < _PROGRESS:
            break
    return axes.to(cloud.points)


class HeldOutFit:
    """Least squares on the rows of `design` that are not `held`."""

    def __init__(self, design: Tensor, held: Tensor) -> None:
        self.design, self.used = design, ~held
        root = gram_root(design[self.used].T, _ROUNDING)
        self.inverse = torch.cholesky_inverse(root, upper=True)

    def __call__(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients, and what they leave of `values` in all rows."""
        coefficients = self.inverse @ (values * self.used @ self.design)
        return coefficients, values - self.design @ coefficients


def _orthonormal(curves: Tensor, places: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
    """Weighted mixes of each ridge's `curves` `[K, M, N]` that single precision can tell apart.

    Returns:
        Those, less their parabolas in `places` `[K, 1, N]`, and their recipes `[K, M, M]`.
    """
    columns = torch.cat([torch.ones_like(places), places, places.square(), curves], 1).mul_(root)
    precise = columns.double()
    gram, identity = precise @ precise.mT, torch.eye(columns.shape[1]).to(precise)
    lower = cholesky(gram + _ROUNDING**2 * gram * identity)
    mixes = torch.linalg.solve_triangular(lower, identity, upper=False)[:, 3:].float()
    return mixes @ columns, mixes[..., 3:]


def _bent_part(slopes: Tensor, places: Tensor, root: Tensor) -> Tensor:
    """Weighted `slopes` `[N, K]` less their lines in `places`, which the quadratic takes over."""
    slopes = root[:, None] * slopes
    for column in root[:, None], root[:, None] * places:
        column = normalize(column, dim=0)
        slopes = slopes - column * (column * slopes).sum(0)
    return slopes


def _step(points: Tensor, slopes: Tensor, misses: Tensor, fit: HeldOutFit) -> tuple[Tensor, Tensor]:
    """By conjugate gradients: the best change `[D, K]` of the axes, and the `misses` it leaves."""
    curvatures = slopes.square().sum(0)
    damping = _DAMPING * curvatures.mean()
    change = direction = points.new_zeros(points.shape[1], len(curvatures))
    before = points.new_ones(())
    for _ in range(_ITERATIONS):
        downhill = (points.T * (misses * fit.used)) @ slopes - damping * change
        scaled = downhill / (curvatures + damping)
        size = (downhill * scaled).sum()
        direction, before = scaled + size / before * direction, size
        effect = fit((points @ direction * slopes).sum(1))[1]
        length = size / ((effect * fit.used) @ effect + damping * direction.square().sum())
        change, misses = change + length * direction, misses - length * effect
    return change, misses
