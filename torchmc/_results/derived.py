"""What a costly target adds to a result: derived quantities, and counts of bad calls."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmc._core.state import DERIVED
from torchmc._evaluations.table import unused
from torchmc._spaces.space import Values, by_name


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
    return _account(contents).get("num_lost", 0)


def count_failed(contents: Mapping[str, Any]) -> int:
    """The calls that failed. Of a target in torch, which keeps no account, those that gave NaN."""
    tally = (contents["resume"] or {}).get("tally")
    return _account(contents).get("num_failed", int(tally["fault_counts"][0]) if tally else 0)


def _account(contents: Mapping[str, Any]) -> Mapping[str, Any]:
    return (contents["resume"] or {}).get("account", contents["result"])


def doubts_in(kept: Mapping[str, Any], warnings: list[str]) -> list[str]:
    """The `warnings` about a run's computation, without those about the fit of its model."""
    return [text for text in warnings if text not in kept.get("fit", {}).get("warnings", ())]


def cost(result: Any) -> str:
    """For a summary: a result's evaluations, and how many of them came to nothing."""
    counts = {"failed": result.num_failed, "lost": result.num_lost}
    notes = ", ".join(f"{count:,} {how}" for how, count in counts.items() if count)
    return f"{result.num_evaluations:,} evaluations" + f" ({notes})" * bool(notes)
