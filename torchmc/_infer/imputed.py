"""Outputs and derived quantities at a check's draws: as evaluated, or else learned and tested.

The check sees outputs only through the likelihood, and a forecast is no part of that.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc._core.weights import systematic
from torchmc._engine.check import Check
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.model import Model
from torchmc._engine.modes import Groups
from torchmc._evaluations.layout import Layout
from torchmc.surrogates._emulators.outputs import always_positive, fit_codec
from torchmc.surrogates._emulators.process import fit_process

_MOST_ROWS = 700
# A row lies in the posterior if it is as high as the lowest of this many draws.
_RAREST = 2000
# A value is an outlier at this many times the range of the picks' values from their middle.
_FAR = 3.0
# An rms error, in posterior sds. Scatter of this size changes the width of a band by 4%.
_ALLOWED = 0.3
# An entry that hardly varies is judged by this share of the largest sd under its name.
_INVISIBLE = 0.01
_NORMAL_MEDIAN = 0.6745


class Picks(NamedTuple):
    """The candidates `rows` `[n]` that were evaluated and have density.

    Attributes:
        found: What they gave, and after that the table's other rows that lie in the posterior. A
            rare event may show only in those.
    """

    rows: Tensor
    found: Evaluated


def picks_of(check: Check, weights: Tensor, model: Model, table: Evaluated) -> Picks:
    """Unless every draw is a pick, those far out are left out: their errors tell of no draw."""
    rows, (points, _, heights, *_) = check.real.isfinite().nonzero()[:, 0], check.candidates
    lowest = heights[systematic(weights, _RAREST)].min()
    if weights.index_fill(0, rows, 0.0).any():
        rows = rows[check.real[rows] >= lowest.minimum(check.real[rows].median())]
    places = table.find(points[rows], model.slow)
    inside = table.log_density >= lowest
    others = inside.index_fill(0, places, False).nonzero()[-_MOST_ROWS:, 0]
    found = table.take(torch.cat([places, others]))
    return Picks(rows, found._replace(points=torch.cat([points[rows], table.points[others]])))


def real_draws(result: dict[str, Any], weights: Tensor) -> dict[str, Any]:
    """The entries of `result` for its evaluated draws, which alone have exact `weights` `[N]`."""
    rows = weights.nonzero()[:, 0]
    named = {k: {n: v[rows] for n, v in result.get(k, {}).items()} for k in ("samples", "derived")}
    log_weights = weights[rows].log().log_softmax(0)
    return named | {"log_prob": result["log_prob"][rows], "log_weights": log_weights}


def outlying(real: Tensor, count: int) -> Tensor:
    """`[M]` bool, the columns of `real` in which a row lies far from all of the first `count`."""
    low, high = real[:count].aminmax(dim=0)
    return ((real - (low + high) / 2).abs() > _FAR * (high - low) + 1e-7 * high.abs()).any(0)


def misses(errors: Tensor, real: Tensor, layout: Layout) -> Tensor:
    """`[M]`, the rms of `errors` `[n, M]` in predicting `real`; zero where it is slight.

    It is infinite for a column that is not always finite.
    """
    gaps = ~real.isfinite().all(0)
    size = errors.nan_to_num(0.0, 0.0, 0.0).square().mean(0).sqrt()
    real = real.nan_to_num(0.0, 0.0, 0.0)
    # From the median deviation, which a rare jump does not swell.
    spread = (real - real.median(0).values).abs().median(0).values / _NORMAL_MEDIAN
    for part in layout.unpack(spread).values():
        if part.numel():
            part.clamp_(min=_INVISIBLE * part.max())
    size = size.where(size > _ALLOWED * spread + 1e-7 * real.mean(0).abs(), 0.0)
    return size.masked_fill(gaps, math.inf)


def impute(
    model: Model, groups: Groups, known: Tensor, values: Tensor, points: Tensor
) -> tuple[Tensor, Tensor]:
    """Regress `values` `[n, K]` at `known` `[n, D]`, mode by mode.

    Returns:
        The predictions `[N, K]` at `points`, NaN in a mode with too few rows, and the
        leave-one-out errors `[n, K]`.
    """
    found = values.new_full((len(points), values.shape[1]), math.nan)
    errors, numbers, wanted = torch.zeros_like(values), groups(known), groups(points)
    for number in wanted.unique():
        rows = ((numbers == number) & values.isfinite().all(1)).nonzero()[:, 0]
        rows = rows[:: len(rows) // _MOST_ROWS + 1]
        if len(rows) < 3:
            continue
        features = model.features(known[rows])
        origin = features.mean(0)
        sizes, turn = torch.linalg.eigh((features - origin).T @ (features - origin) / len(rows))
        whitening = turn * sizes.clamp(min=1e-15 * sizes[-1]).rsqrt()
        equal = torch.ones_like(features[:, 0])
        codec = fit_codec(values[rows], equal, always_positive(values[rows]))
        codes = codec.encode(values[rows])
        fit = fit_process((features - origin) @ whitening, codes, 0 * equal, most_rows=300)
        inputs = (model.features(points[wanted == number]) - origin) @ whitening
        found[wanted == number] = codec.decode(fit.process(inputs))
        errors[rows] = codec.decode(codes - fit.residuals) - values[rows]
    return found, errors
