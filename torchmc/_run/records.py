"""The saved form of what several drivers hold, and the checks that it is of the same model."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torchmc._space import Space
from torchmc._state import State, map_state, take
from torchmc._targets.density import Density

# A log likelihood may differ by this much between two calls, as a solver's tolerance allows.
_SLACK = 1e-3


def pack_state(state: State) -> dict[str, Any]:
    """A copy of `state`."""
    state = map_state(torch.clone, state)
    return {
        "position": state.position,
        "log_prior": state.log_prior,
        "log_likelihood": state.log_likelihood,
        "beta": state.beta,
        "extras": dict(state.extras),
    }


def unpack_state(saved: Mapping[str, Any], device: torch.device) -> State:
    keys = "position", "log_prior", "log_likelihood", "beta", "extras"
    return map_state(lambda tensor: tensor.to(device), State(*[saved[key] for key in keys]))


def pack_tally(density: Density) -> dict[str, Any]:
    """A copy of the counts of evaluations and faults."""
    return {
        "num_evaluations": density.tally.num_evaluations,
        "fault_counts": density.tally.fault_counts.clone(),
        "fault_points": density.tally.fault_points.clone(),
    }


def restore_tally(density: Density, saved: Mapping[str, Any]) -> None:
    density.tally.num_evaluations = saved["num_evaluations"]
    density.tally.fault_counts.copy_(saved["fault_counts"])
    density.tally.fault_points.copy_(saved["fault_points"])


def prior_fingerprint(space: Space, position: torch.Tensor) -> dict[str, Any]:
    """The likeliest of some points `[C, D]` under the prior, and the log density there."""
    value, row = space.fingerprint(position).nan_to_num(-math.inf, -math.inf, -math.inf).max(0)
    return {"point": position[row][None], "log_density": value.item()}


def check_same_prior(path: Path, space: Space, saved: Mapping[str, Any]) -> None:
    """Refuse to go on if a `prior_fingerprint` has changed by more than rounding."""
    value = prior_fingerprint(space, saved["point"].to(space.device))["log_density"]
    if not math.isclose(saved["log_density"], value, rel_tol=1e-5, abs_tol=1e-5):
        raise ValueError(
            f"{path} was written with a different prior. Resume with that prior, or choose "
            "another path to start afresh."
        )


def check_same_likelihood(path: Path, density: Density, state: State) -> None:
    """Evaluate one saved point again, and refuse to go on if a noise-free target has changed.

    The call is left out of the run's count, so that a resumed run equals an unbroken one.
    """
    rows = (state.log_prior + state.log_likelihood).isfinite().nonzero()[:1, 0]
    if density.traits.noisy or not len(rows):
        return
    old, counts = take(state, rows), pack_tally(density)
    before, now = old.log_likelihood.item(), density(old.position, old.beta).log_likelihood.item()
    restore_tally(density, counts)
    # Sums come out differently in a batch of another size, or on another device.
    rounding = 100 * torch.finfo(old.log_likelihood.dtype).eps
    if not math.isclose(before, now, rel_tol=rounding, abs_tol=_SLACK):
        raise ValueError(
            f"{path} was written with a different likelihood or different data: at "
            f"{density.space.describe(old.position[0])} the log likelihood was {before:.10g} and "
            f"is now {now:.10g}. Resume with the same model, or choose another path to start "
            "afresh. A model whose values vary from call to call needs noisy=True."
        )
