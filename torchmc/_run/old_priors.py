"""Recognising the prior of a file whose fingerprint is one log density, and no values.

Such a file holds the same draws twice, as positions and as values, and the prior links the two.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torchmc._results.chains import SAMPLES
from torchmc._run.records import (
    another_prior,
    check_same_densities,
    check_same_prior,
    check_same_values,
    flat_values,
    prior_fingerprint,
)
from torchmc._spaces.cube import CubeSpace
from torchmc._spaces.space import Space

_MOST_ROWS = 256
# In nats, for a log prior that has been through the values and back.
_SLACK = 1e-3


def strengthened(path: Path, space: Space, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A file's fingerprint in full. An old one is completed, unless the prior has changed."""
    resume, result = saved["resume"], saved["result"]
    if "probes" in resume["prior"]:
        return resume["prior"]
    check_same_prior(path, space, resume["prior"])
    ends = {name: torch.stack(list(period)) for name, period in result.get("periods", {}).items()}
    if set(ends) != set(space.periods):
        raise another_prior(path)
    now = {name: torch.stack(list(period)) for name, period in space.periods.items()}
    check_same_values(path, flat_values(ends), flat_values(now))
    if "rows" in saved:
        rows = {key: part[:, -_MOST_ROWS:].flatten(0, 1) for key, part in saved["rows"].items()}
        samples = {name: rows[SAMPLES + name] for name in space.sites}
        _check_map(path, space, rows["position"], samples)
        _check_state(path, space, resume["state"])
    elif saved["kind"] == "particles":
        state = resume.get("state") or resume["generations"]["drawn"][-1]["state"]
        _check_map(path, space, state["position"], result["samples"])
        _check_state(path, space, state)
    elif result.get("log_likelihood") is not None and not isinstance(space, CubeSpace):
        _check_weighted(path, space, result)  # a cube's fingerprint always had its values
    return prior_fingerprint(space, resume["prior"]["point"].to(space.device))


def _check_map(
    path: Path, space: Space, position: torch.Tensor, samples: Mapping[str, torch.Tensor]
) -> None:
    rows = position.isfinite().all(1).nonzero()[:_MOST_ROWS, 0]
    # The position of a periodic parameter is counted from a seam, which the run has moved.
    before = {name: part[rows] for name, part in samples.items() if name not in space.periods}
    if len(rows):
        now = space.constrain(position[rows].to(space.device))
        check_same_values(path, flat_values(before), flat_values(now))


def _check_state(path: Path, space: Space, state: Mapping[str, Any]) -> None:
    now = space.free_log_prior(state["position"][:_MOST_ROWS].to(space.device))
    if now is not None and not space.circles:
        check_same_densities(path, state["log_prior"][:_MOST_ROWS], now)


def _check_weighted(path: Path, space: Space, result: Mapping[str, Any]) -> None:
    """The draws of `infer` have no positions, but they have the log prior of those."""
    before = result["log_prob"] - result["log_likelihood"]
    rows = before.isfinite().nonzero()[:_MOST_ROWS, 0]
    values = {name: part[rows].to(space.device) for name, part in result["samples"].items()}
    if (
        len(rows)
        and (now := space.free_log_prior(space.unconstrain(space._pack(values)))) is not None
    ):
        rounding = 100 * torch.finfo(before.dtype).eps * result["log_prob"][rows].abs()
        # Most must agree. A draw that is pressed against a bound has lost its position's digits.
        if ((now.cpu() - before[rows]).abs() <= _SLACK + rounding).double().mean() < 0.5:
            raise another_prior(path)
