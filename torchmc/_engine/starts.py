"""Starts for a search: how they are spread over the prior, and which of them stand out.

As in multi-level single linkage (Rinnooy Kan and Timmer, 1987), a start is taken to lead to a known
optimum unless it is isolated from better points, or higher than anything known would make it.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from torchmc._engine.model import Model
from torchmc._engine.optimiser import Optimum, barrier
from torchmc.surrogates._emulators.process import fit_process

# Quantiles of the prior are read off so many draws for each start.
_DRAWS_PER_START = 16
# The most starts in one regression, whose cost is cubic, and the most on which it is tuned.
_MOST_ROWS, _TUNING_ROWS = 1800, 300
# A law about an optimum may lie above this share of the starts.
_OVERSHOOT = 0.005


def spread(model: Model, count: int, first: int) -> Tensor:
    """Draws from the prior, whose independent columns go on with a scrambled Sobol sequence.

    Such points leave fewer gaps than independent ones, above all along a single parameter.
    """
    if not len(columns := model.independent_slow):
        return model.draw_prior(count)
    # The coordinates are random and are saved, so a resumed run goes on with the same sequence.
    seed = int(model.coordinates.scale.numpy(force=True).view(np.uint32).sum())
    with torch.device("cpu"):
        sobol = SobolEngine(len(columns), scramble=True, seed=seed)
        shares = sobol.fast_forward(first).draw(count, dtype=torch.float64)
    draws = model.draw_prior(_DRAWS_PER_START * count)
    ranks = (len(draws) * shares).long().clamp(max=len(draws) - 1).to(draws.device)
    points = draws[:count].clone()
    points[:, columns] = draws[:, columns].sort(0).values.gather(0, ranks)
    return points


def isolation(model: Model, points: Tensor, others: Tensor) -> Tensor:
    """`[N]`, from each of `points` to the nearest of `others` and of those before it."""
    features = model.features(torch.cat([others, points]))
    gaps = torch.cdist(features[len(others) :], features)
    later = torch.ones_like(gaps, dtype=torch.bool).triu(len(others))
    return gaps.masked_fill(later, math.inf).amin(1)


def above_regression(
    model: Model, points: Tensor, heights: Tensor, optima: Sequence[Optimum]
) -> Tensor:
    """`[N]`, how far each start lies above a Gaussian process on the others, in log depth."""
    found, count = [], math.ceil(len(points) / _MOST_ROWS)
    peaks = points.new_tensor([optimum.value for optimum in optima])
    for part, levels in zip(points.tensor_split(count), heights.tensor_split(count), strict=True):
        features = model.features(torch.cat([part, *(optimum.point[None] for optimum in optima)]))
        inputs, levels = (features - features.mean(0)).clamp(-10, 10), torch.cat([levels, peaks])
        targets = -(levels.max() - levels + model.dim).log()[:, None]
        fit = fit_process(inputs, targets - targets.mean(), 0 * levels, most_rows=_TUNING_ROWS)
        found.append(fit.residuals[: len(part), 0])
    return torch.cat(found)


def above_optima(
    model: Model, points: Tensor, heights: Tensor, optima: Sequence[Optimum]
) -> Tensor:
    """`[N]`, how far each start's likelihood lies above those about the `optima`, in log depth.

    Each is a t law with the optimum's curvature, and the heaviest tails that keep it below the
    starts. That resolves basins which are far too narrow for a regression.
    """
    slow, centres = model.slow, torch.stack([optimum.point for optimum in optima])
    peaks = points.new_tensor([optimum.value for optimum in optima]) - barrier(model, centres)
    peaks, heights = peaks - model.log_prior(centres), heights - model.log_prior(points)
    covariances = torch.linalg.inv(torch.stack([optimum.precision for optimum in optima]))
    precisions = torch.linalg.inv_ex(covariances[:, slow][:, :, slow]).inverse
    offsets = (model.coordinates.offsets(points, centre)[:, slow] for centre in centres)
    squares = torch.stack([(x @ p * x).sum(1) for x, p in zip(offsets, precisions, strict=True)])

    def laws(freedom: Tensor) -> Tensor:
        return peaks[:, None] - freedom / 2 * (squares / freedom).log1p()

    freedom, factor = torch.full_like(peaks[:, None], 2.0**8), 2.0**8
    while (factor := factor**0.5) > 1.01:  # bisection
        heavy = (laws(freedom) > heights).double().mean(1, keepdim=True) > _OVERSHOOT
        freedom = freedom * torch.where(heavy, factor, 1 / factor)
    expected = laws(freedom).nan_to_num(-math.inf).logsumexp(0)
    top = torch.cat([heights, expected, peaks]).max() + model.dim
    return ((top - expected) / (top - heights)).log()
