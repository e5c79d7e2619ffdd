"""Draws and their weights, from any result or as users pass them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._core.checks import as_float_tensor
from torchmc._results.chains import Chains
from torchmc._spaces.space import Values, by_name


def read_weighted(draws: Any, log_weights: Any = None) -> tuple[Values, Tensor]:
    """Return draws with one leading axis, and float64 weights that sum to 1 and carry any signs."""
    signs, chained = None, isinstance(draws, Chains)
    if hasattr(draws, "samples") and not hasattr(draws, "columns"):
        signs = getattr(draws, "signs", None)
        log_weights = getattr(draws, "log_weights", None) if log_weights is None else log_weights
        draws = draws.samples

    def read(part: Any) -> Tensor:
        tensor = part.detach() if isinstance(part, Tensor) else as_float_tensor("draws", part)
        return tensor.flatten(0, 1) if chained else torch.atleast_1d(tensor)

    named = isinstance(draws, Mapping) or hasattr(draws, "columns")
    values = {name: read(draws[name]) for name in draws} if named else read(draws)
    parts = list(by_name(values).values())
    lengths = sorted({len(part) for part in parts})
    if log_weights is None and parts:
        log_weights = torch.zeros(lengths[0])
    if len(lengths) != 1 or not lengths[0] or np.shape(log_weights) != (lengths[0],):
        raise ValueError(
            f"draws have the lengths {lengths} and log_weights the shape "
            f"{list(np.shape(log_weights))}; all must have one length, of at least 1."
        )
    weights = (
        as_float_tensor("log_weights", log_weights).to(parts[0].device, torch.float64).softmax(0)
    )
    if signs is not None:
        weights = weights * signs.flatten() / (weights * signs.flatten()).sum()
    # A particle of zero weight may lie where the utility is not defined.
    kept = weights != 0
    if weights.isnan().any() or any(part[kept].isnan().any() for part in parts):
        raise ValueError("draws or their weights hold NaN; drop those draws.")
    if isinstance(values, dict):
        return {name: part[kept] for name, part in values.items()}, weights[kept]
    return values[kept], weights[kept]
