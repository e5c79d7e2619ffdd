"""Hyperparameter values as users pass them, flattened to one leading axis."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmc._core.checks import as_float_tensor
from torchmc._results.draws import read_weighted


def read_values(
    argument: str, values: Any, priors: Mapping[str, Distribution], device: torch.device
) -> dict[str, Tensor]:
    """Return float64 values `[C, ...]`, after checking their names and shapes."""
    if not isinstance(values, Mapping) or set(values) != set(priors):
        found = sorted(values) if isinstance(values, Mapping) else f"a {type(values).__name__}"
        raise ValueError(f"{argument} must be a dict with the names {list(priors)}; got {found}.")
    flat = {}
    for name, prior in priors.items():
        value, shape = as_float_tensor(f"{argument}[{name!r}]", values[name]), prior.event_shape
        if not value.numel() or (shape.numel() > 1 and value.shape[-len(shape) :] != shape):
            raise ValueError(
                f"{argument}[{name!r}] has shape {list(value.shape)}; expected one or more values "
                f"of shape {list(shape)}."
            )
        flat[name] = value.to(device, torch.float64).reshape(-1, *shape)
    counts = {name: len(value) for name, value in flat.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"{argument} must have equally many values for each name; got {counts}.")
    return flat


def read_draws(
    draws: Any, priors: Mapping[str, Distribution], limit: int, device: torch.device
) -> tuple[dict[str, Tensor], Tensor]:
    """Return at most `limit` values from chains, particles or a dict, and weights that sum to 1."""
    if not hasattr(draws, "samples"):
        draws = read_values("draws", draws, priors, device)
    pooled, weights = read_weighted(draws)
    values, weights = read_values("draws", pooled, priors, device), weights.to(device)
    if len(weights) <= limit:
        return values, weights
    # Systematic resampling with a fixed offset; for equal weights it is plain thinning.
    sizes = weights.abs().cumsum(0)
    levels = (torch.arange(limit).to(sizes) + 0.5) / limit * sizes[-1]
    rows, counts = torch.searchsorted(sizes, levels).unique(return_counts=True)
    shares = counts * weights[rows].sign()
    if shares.sum() <= 0:
        raise ValueError(f"The signs of {limit:,} of the draws cancel out; raise max_draws.")
    return {name: value[rows] for name, value in values.items()}, shares / shares.sum()
