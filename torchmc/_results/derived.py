"""What a costly target adds to a result: derived quantities, and the count of lost calls."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmc._evaluations.table import unused
from torchmc._space import Values, by_name
from torchmc._state import DERIVED


def derived_in(entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The derived quantities among a state's extras or a file's rows, by their own names."""
    return {k.removeprefix(DERIVED): v for k, v in entries.items() if k.startswith(DERIVED)}


def beside(
    samples: Values, derived: Mapping[str, Tensor], weights: Tensor | None = None
) -> dict[str, Tensor]:
    """Parameters and derived quantities in one dict. A name that is taken gains an underscore.

    Args:
        weights: `[N]`. Draws without weight have NaN, which would spoil sums, and get zeros.
    """
    merged = dict(by_name(samples))
    taken = set(merged)
    for name, value in derived.items():
        if weights is not None:
            value = torch.where(weights != 0, value.movedim(0, -1), 0.0).movedim(-1, 0)
        merged[unused(name, taken)] = value
    return merged


def count_lost(contents: Mapping[str, Any]) -> int:
    """The calls that never came back, from the contents of a file."""
    account = (contents["resume"] or {}).get("account", contents["result"])
    return account.get("num_lost", 0)
