"""Where chains begin."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmc._core.checks import as_float_tensor
from torchmc._core.state import State, map_state, select, take
from torchmc._results.particles import Particles
from torchmc._spaces.space import by_name
from torchmc._targets.density import Density

_PRIOR_TRIES = 50
_JITTER = 1e-3


def stack_dicts(starts: Any) -> Any:
    """Turn a list with one dict per chain into a dict with a chain axis; pass all else through."""
    if not (isinstance(starts, list | tuple) and starts):
        return starts
    if not all(isinstance(start, Mapping) for start in starts):
        return starts
    if any(start.keys() != starts[0].keys() for start in starts):
        raise ValueError(f"Each dict in starts needs the same names as the first, {[*starts[0]]}.")
    return {name: [start[name] for start in starts] for name in starts[0]}


def first_of(starts: Any) -> tuple[Any, int]:
    """Return the first of a user's per-chain `starts`, and their number."""
    numbered = not all(isinstance(label, str) for label in getattr(starts, "columns", ()))
    if numbered or not (hasattr(starts, "keys") and len(starts)):
        return _first_row(starts)
    parts = {name: _first_row(value) for name, value in dict(starts).items()}
    return {name: first for name, (first, _) in parts.items()}, next(iter(parts.values()))[1]


def _first_row(starts: Any) -> tuple[Any, int]:
    points = as_float_tensor("starts", starts)
    if points.ndim == 0 or len(points) == 0:
        raise ValueError(f"starts={starts!r} has no chain axis; pass one point per chain.")
    # A list has no dtype of its own, and must not gain one that overrules the prior's.
    return points[0] if hasattr(starts, "dtype") else points[0].tolist(), len(points)


def one_point(init: Any) -> Any:
    """`init` itself, or if it is a result, its heaviest draw."""
    if not isinstance(init, Particles):
        return init
    row, draws = init.log_weights.argmax(), init.samples
    return {k: part[row] for k, part in draws.items()} if isinstance(draws, Mapping) else draws[row]


def start_among(density: Density, result: Particles, num_chains: int, *, grad: bool) -> State:
    """Start a chain at each mode that `result` names, and the others at its draws."""
    space, rows = density.space, torch.multinomial(result.weights, num_chains, replacement=True)
    draws = {name: part[rows] for name, part in by_name(result.samples).items()}
    modes = [space.read("init", mode.point) for mode in getattr(result, "modes", ())]
    position = torch.cat([*modes, space.read("init", space._pack(draws), num_chains)])[:num_chains]
    state = _evaluate(density, position, grad)
    # A surrogate's draw may lie just past a wall.
    best = take(state, state.log_prob.argmax().expand(num_chains))
    _refuse_zero_density(density, best, "Pass as `init` a result for this target.")
    return select(state.log_prob > -math.inf, state, best)


def start_at(density: Density, position: Tensor, *, grad: bool) -> State:
    """Start each chain exactly at its row of `position`."""
    state = _evaluate(density, position, grad)
    _refuse_zero_density(density, state, "Start where the target is finite.")
    return state


def start_near(density: Density, point: Tensor, num_chains: int, *, grad: bool) -> State:
    """Start the first chain at `point` `[1, D]` and the others just beside it."""
    scale = _JITTER * torch.where(point == 0, 1.0, point.abs())
    for site in density.space.sites.values():
        if site.discrete:
            scale[:, site.columns] = 0
    jitter = torch.randn_like(point.expand(num_chains, -1)) * scale
    jitter[0] = 0
    state = _evaluate(density, point + jitter, grad)
    usable = state.log_prob > -math.inf
    # A noisy estimate can be zero by chance; an exact one must be positive at the user's point.
    best = (
        usable.long().argmax() if density.traits.noisy else usable.new_zeros((), dtype=torch.long)
    )
    anchor = take(state, best.expand(num_chains))
    _refuse_zero_density(density, anchor, "Pass an `init` at which the target is finite.")
    # Even this small a jitter can cross a wall or leave a very narrow peak.
    return select(state.log_prob > anchor.log_prob - 10, state, anchor)


def start_from_prior(
    density: Density, num_chains: int, *, grad: bool, max_evaluations: int | None = None
) -> State:
    """Start from prior draws of positive density; from U(-2, 2) if the prior is improper."""
    space = density.space
    tries = _PRIOR_TRIES
    if max_evaluations is not None:
        tries = max(1, min(tries, max_evaluations // (2 * num_chains)))
    found: list[State] = []
    for _ in range(tries):
        try:
            position = space.sample_prior(num_chains)
        except NotImplementedError:
            shape = (num_chains, space.dim)
            position = 4 * torch.rand(shape, dtype=space.dtype, device=space.device) - 2
        state = _evaluate(density, position, grad)
        found.append(take(state, state.log_prob > -math.inf))
        if sum(len(part.position) for part in found) >= num_chains:
            break
    usable = map_state(lambda *parts: torch.cat(parts), *found)
    if not len(usable.position):
        remedy = f"So has each of {tries * num_chains} draws from the prior; pass an `init`."
        _refuse_zero_density(density, state, remedy)
    return take(usable, torch.arange(num_chains, device=space.device) % len(usable.position))


def _evaluate(density: Density, position: Tensor, grad: bool) -> State:
    # A function of one point can return one value per chain by accident, if a parameter has as
    # many entries as there are chains. In two batches it cannot.
    count = len(position)
    ambiguous = count > 1 and any(count in site.shape for site in density.space.sites.values())
    batches = position.split([1, count - 1] if ambiguous else count)
    try:
        parts = [density(batch, batch.new_ones(len(batch)), grad=grad) for batch in batches]
    except Exception as error:
        if density.space.hint:
            error.add_note(density.space.hint)
        raise
    state = map_state(lambda *rows: torch.cat(rows), *parts)
    density.raise_on_infinite()
    return state


def _refuse_zero_density(density: Density, state: State, remedy: str) -> None:
    dead = state.position[state.log_prob == -math.inf]
    if len(dead):
        cause = "NaN or -inf" if density.tally.fault_counts[0] else "-inf"
        raise ValueError(
            f"The start {density.space.describe(dead[0])} has zero density: the log density is "
            f"{cause} there. {remedy}"
        )
