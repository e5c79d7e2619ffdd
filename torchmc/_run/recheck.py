"""Repeating some of a saved run's evaluations, to refuse a model that has changed since."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc._core.state import DERIVED, State, map_state, take
from torchmc._evaluations.changes import Again, Reading, choose, num_repeats
from torchmc._run.records import pack_tally, restore_tally
from torchmc._targets.costly import CostlyTarget
from torchmc._targets.density import Density
from torchmc._targets.observed import difference
from torchmc._targets.target import Target

# Of a chain's draws, about so many are considered.
_CANDIDATES = 4096


def check_same_data(path: Path, target: Target, observed: dict[str, Any] | None) -> None:
    """No repeated call can show that a noisy target has other data, but their fingerprint can."""
    if target.noisy and observed and target._observed:
        words = difference(observed, target._observed)
        if words is not None:
            raise ValueError(
                f"{path} was written with different data: it and this run have {words}. Resume "
                "with the same data, or choose another path to start afresh."
            )


def check_same_readings(
    path: Path, density: Density, position: Tensor, stored: Sequence[Reading], again: Again
) -> None:
    """Refuse to go on unless `again` gives what was `stored` for each of `position` `[C, D]`."""
    # Sums come out differently in a batch of another size, or on another device.
    rounding = 100 * torch.finfo(density.space.dtype).eps
    if change := density.target._first_change(stored, again, rounding):
        raise _refusal(path, f"at {density.space.describe(position[change.row])} {change.words}")


def check_same_likelihood(
    path: Path, density: Density, state: State, draws: Mapping[str, Tensor] | None = None
) -> None:
    """Refuse to go on if a noise-free target has changed across `state`, or where it failed.

    The calls are left out of the run's count, so that a resumed run equals an unbroken one.

    Args:
        draws: The rows `[chain, draw, ...]` that a run of chains has recorded.
    """
    target, counts = density.target, pack_tally(density)
    if density.traits.noisy:
        target._check_archive()
        return
    known = _candidates(density, state, draws)
    count = num_repeats(counts["num_evaluations"])
    chosen = choose(known.position, known.log_prob, count, by_chance=False)
    known = take(known, known.position.new_tensor(chosen, dtype=torch.long))

    def again(rows: list[int]) -> list[Reading | None]:
        lost = target._account()["num_lost"]
        readings = _readings(density(known.position[rows], known.beta[rows]))
        all_came_back = target._account()["num_lost"] == lost
        return [now if all_came_back or math.isfinite(now.value) else None for now in readings]

    check_same_readings(path, density, known.position, _readings(known), again)
    if words := target._mended_failure():
        raise _refusal(path, words)
    target._check_archive()
    restore_tally(density, counts)


def _candidates(density: Density, state: State, draws: Mapping[str, Tensor] | None) -> State:
    """Points whose whole log density is known, with their derived quantities."""
    values = state.log_prior + state.log_likelihood
    # A costly target keeps its own failures, for a state does not tell them from lost calls.
    costly = isinstance(density.target, CostlyTarget)
    rows = (values if costly else state.log_prior).isfinite()
    parts = [take(_points(state.position, values, state.extras), rows)]
    if draws is not None and (count := draws["log_prob"].numel()):
        step = math.ceil(count / _CANDIDATES)
        flat = {key: part[:, ::step].flatten(0, 1) for key, part in draws.items()}
        recorded = _points(flat["position"], flat["log_prob"], flat)
        parts.append(take(recorded, flat["log_prob"].isfinite()))
    # A position means another point once a circle's seam has moved.
    if density.tally.fault_counts[0] and not density.space.circles:
        parts.append(_points(density.tally.fault_points[:1], values.new_full((1,), -math.inf), {}))
    return map_state(lambda *tensors: torch.cat(tensors), *parts)


def _points(position: Tensor, log_density: Tensor, extras: Mapping[str, Tensor]) -> State:
    derived = {key: part for key, part in extras.items() if key.startswith(DERIVED)}
    zeros = torch.zeros_like(log_density)
    return State(position, zeros, log_density, zeros + 1, derived)


def _readings(state: State) -> list[Reading]:
    derived = {
        key.removeprefix(DERIVED): part.numpy(force=True)
        for key, part in state.extras.items()
        if key.startswith(DERIVED)
    }
    return [
        Reading(value, None, {name: part[row] for name, part in derived.items()})
        for row, value in enumerate(state.log_prob.tolist())
    ]


def _refusal(path: Path, words: str) -> ValueError:
    return ValueError(
        f"{path} was written with another model (a different likelihood or different data): "
        f"{words}. Resume with the same model, or choose another path to start afresh. If the "
        "model is only down, resume later. One whose values vary from call to call needs "
        "noisy=True."
    )
