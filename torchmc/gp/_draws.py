"""Hyperparameter values as users pass them, flattened to one leading axis."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmc._checks import as_float_tensor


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
    values = read_values("draws", getattr(draws, "samples", draws), priors, device)
    first = next(iter(values.values()))
    weights = getattr(draws, "log_weights", first.new_zeros(len(first))).to(first).softmax(0)
    if len(weights) <= limit:
        return values, weights
    # Systematic resampling with a fixed offset; for equal weights it is plain thinning.
    levels = (torch.arange(limit).to(first) + 0.5) / limit
    rows, counts = torch.searchsorted(weights.cumsum(0), levels).unique(return_counts=True)
    return {name: value[rows] for name, value in values.items()}, counts.to(first) / limit
