"""Telling whether a checkpoint belongs to the run that wants to resume it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from torchmc._spaces.space import Space
from torchmc._storage.options import describe


def identify(space: Space, kernel: nn.Module | None, *, noisy: bool) -> dict[str, Any]:
    """Describe a run without calling its likelihood. Take `kernel` before it is set up."""
    shapes = {name: list(site.shape) for name, site in space.sites.items()}
    identity = {
        "parameters": str(shapes if space.named else next(iter(shapes.values()))),
        "priors": [type(s.prior).__name__ for s in space.sites.values() if s.prior is not None],
        "dtype": str(space.dtype),
        "noisy": noisy,
    }
    return {**identity, **dict(describe("kernel", kernel))}


def check_same_run(path: Path, saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse to go on if the two disagree. Entries that only one release knows are passed over."""
    for key, value in current.items():
        if key in saved and not _same(saved[key], value):
            raise ValueError(
                f"{path} was written with {key}={saved[key]}, and this run has {key}={value}. "
                "Resume with the same target and settings, or choose another path to start afresh."
            )


def _same(first: Any, second: Any) -> bool:
    """Equal, but for the rounding of numbers that were computed on another device."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6) or str(first) == str(second)
    return first == second or str(first) == str(second)
