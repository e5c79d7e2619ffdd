"""Warnings about a result that do not depend on the driver."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchmc._core.weights import evenly_spaced
from torchmc._results.border import border_warnings, has_unplaced_nan
from torchmc._spaces.precision import FEWEST_POINTS, NUM_DRAWS, coarse_posterior
from torchmc._spaces.space import Space, by_name
from torchmc._targets.density import Density

_MAX_ROUNDING = 0.1


class SamplingWarning(UserWarning):
    """A run has finished, but its result may mislead. The message says what to do next."""


def nan_warnings(density: Density) -> Iterator[str]:
    """A message with the count and a point, for calls that gave NaN, or no answer at all."""
    tally, account = density.tally, density.target._account()
    if account["num_lost"]:
        yield (
            f"{account['num_lost']:,} of {tally.num_evaluations:,} evaluations never came back. "
            f"{account['loss']} Their density is unknown, and was taken as zero, so the result is "
            "biased if the posterior has mass there. `target.archive` lists them; raise `timeout` "
            "or mend the model."
        )
    if has_unplaced_nan(density):
        count = int(tally.fault_counts[0])
        yield (
            f"The target returned NaN in {count:,} of {tally.num_evaluations:,} evaluations, for "
            f"example at {density.space.describe(tally.fault_points[0])}. These points were "
            "rejected as if their density were zero. If it is, return -inf there; if not, the "
            "draws are biased and the target needs mending."
        )


def rounding_warnings(log_likelihood: Tensor) -> Iterator[str]:
    """A message if typical values `[C]` are too large for their precision."""
    # A float32 result that was converted to float64 later is no more precise for it.
    single = bool((log_likelihood.float() == log_likelihood).all())
    value = log_likelihood.nan_to_num(0.0, 0.0, 0.0).median().item()
    gap = abs(value) * torch.finfo(torch.float32 if single else torch.float64).eps
    if gap > _MAX_ROUNDING:
        yield (
            f"The log density is near {value:.3g}, where {'float32' if single else 'float64'} "
            f"cannot resolve differences below about {gap:.2g}, so the draws may be wrong. "
            + ("Compute the target in float64, or drop" if single else "Drop")
            + " its large constant terms."
        )


def coarse_result(space: Space, result: Any) -> list[str]:
    """A message if float32 has shaped the draws of chains or particles."""
    draws, weights = _pooled(result)
    # Chains that are stuck, or a few heavy particles, have no spread for other reasons.
    if len(weights) < FEWEST_POINTS or (hasattr(result, "accepted") and not result.accepted.any()):
        return []
    rows = evenly_spaced(weights, NUM_DRAWS)
    if len(rows.unique()) < FEWEST_POINTS:
        return []
    return coarse_posterior(space, {name: part[rows] for name, part in draws.items()})


def bordering_failures(density: Density, result: Any) -> Iterator[str]:
    """A message if the model's failures have cut off the draws of chains or particles."""
    return border_warnings(density, *_pooled(result))


def _pooled(result: Any) -> tuple[dict[str, Tensor], Tensor]:
    """The draws along one axis, and their weights."""
    chained = hasattr(result, "accepted")
    weights = torch.ones_like(result.log_prob) if chained else result.weights
    draws = {k: v.flatten(0, int(chained)) for k, v in by_name(result.samples).items()}
    return draws, weights.flatten()
