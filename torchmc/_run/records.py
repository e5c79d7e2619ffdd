"""The saved form of what several drivers hold, and the check that it is of the same prior."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc._core.rng import aside
from torchmc._core.state import State, map_state
from torchmc._spaces.space import Space, by_name
from torchmc._targets.density import Density

# A prior is recognised at this many of its draws, or at fewer if that is too many numbers.
_MOST_PROBES, _FEWEST_PROBES, _PROBE_NUMBERS = 64, 4, 2**10
# Room for another machine's or another version's quantile function.
_TOLERANCE = 1e-5


class AnotherPriorError(ValueError):
    """A file was written with another prior than that of the run which is to resume it."""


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


def prior_fingerprint(space: Space, position: Tensor) -> dict[str, Any]:
    """What the prior makes of a run's first points `[C, D]`, and of some draws from it.

    All uniform priors have one density in unconstrained space, so the values are kept as well.
    """
    value, row = _finite(space.fingerprint(position)).max(0)
    count = min(_MOST_PROBES, max(_FEWEST_PROBES, _PROBE_NUMBERS // space.dim))
    probes = position[row][None]
    if space.free_log_prior(probes) is not None:  # or each would cost a run of the model
        with suppress(NotImplementedError), aside(0, space.device):
            probes = torch.cat([probes, space.sample_prior(count).to(probes)])
    probes = probes[probes.isfinite().all(1)]
    found = {"probes": probes, "values": flat_values(space.constrain(probes))}
    found["densities"] = space.free_log_prior(probes)
    return {"point": position[row][None], "log_density": value.item(), **found}


def check_same_prior(path: Path, space: Space, saved: Mapping[str, Any]) -> None:
    """Refuse to go on if a `prior_fingerprint` has changed by more than rounding."""
    if "probes" in saved and len(probes := saved["probes"].to(space.device)):
        check_same_values(path, saved["values"], flat_values(space.constrain(probes)))
        if saved["densities"] is not None and (now := space.free_log_prior(probes)) is not None:
            check_same_densities(path, saved["densities"], now)
    before = torch.tensor([saved["log_density"]], dtype=torch.float64)
    check_same_densities(path, before, space.fingerprint(saved["point"].to(space.device)))


def flat_values(values: Any) -> dict[str, Tensor]:
    """Each parameter of some points as `[C, K]`."""
    return {k: v.detach().reshape(len(v), v.shape[1:].numel()) for k, v in by_name(values).items()}


def check_same_values(path: Path, before: Mapping[str, Tensor], now: Mapping[str, Tensor]) -> None:
    """Refuse if the same positions stand for other `flat_values` than they did."""
    for name, old in before.items():
        eps = torch.finfo(old.dtype).eps if old.is_floating_point() else 0.0
        old, new = old.cpu().double(), now[name].cpu().double()
        # A narrow prior may lie far from zero, so differences are measured against its width.
        offsets = (old - old.nanmedian(0).values).abs()
        allowed = _TOLERANCE * (offsets + offsets.nanmedian(0).values) + 100 * eps * old.abs()
        if (old.isfinite() & ~((old - new).abs() <= allowed)).any():
            raise another_prior(path, f" for {name!r}")


def check_same_densities(path: Path, before: Tensor, now: Tensor) -> None:
    rounding = max(_TOLERANCE, 100 * torch.finfo(now.dtype).eps)
    old, new = (_finite(part.detach().cpu().double()) for part in (before, now))
    if not torch.isclose(old, new, rtol=rounding, atol=rounding).all():
        raise another_prior(path)


def another_prior(path: Path, detail: str = "") -> AnotherPriorError:
    return AnotherPriorError(
        f"{path} was written with a different prior{detail}. Resume with that prior, or choose "
        "another path to start afresh; an archive of evaluations serves any prior."
    )


def _finite(log_density: Tensor) -> Tensor:
    return log_density.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
