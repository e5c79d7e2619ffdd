"""SMC²: sequential Monte Carlo over parameters, each of which carries a particle filter."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc._core.state import State
from torchmc._core.weights import effective_size
from torchmc._kernels.base import Kernel
from torchmc._results.particles import KIND, Particles
from torchmc._run import Loop
from torchmc._smc.run import Run
from torchmc._smc.start import check_weights, prior_space
from torchmc._spaces.space import Values
from torchmc._storage.files import PathLike
from torchmc._targets.density import Density
from torchmc._targets.particle_filter import Filtered, ParticleFilter
from torchmc._targets.target import Target

_STATES = "filter_states"
# The standard deviation of the log likelihood at which the filters grow.
_MOST_NOISE = 1.3
# The factor by which they may do so at once, and in all.
_MOST_GROWTH, _TOTAL_GROWTH = 4, 32


def smc2(
    target: ParticleFilter,
    kernel: Kernel | None = None,
    *,
    num_particles: int = 500,
    num_moves: int | None = None,
    ess_fraction: float = 0.5,
    grow_filters: bool = True,
    max_seconds: float | None = None,
    seed: int | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 60.0,
    resume: bool = False,
    progress: bool = True,
) -> Particles:
    """Fit a state-space model one observation at a time (Chopin, Jacob and Papaspiliopoulos).

    Each parameter particle owns a filter, and is weighted by its estimate of
    `p(y[t] | y[:t], theta)`. When the weights grow uneven the particles are resampled with their
    filters and moved; a proposal runs a new filter over the data so far. All filters advance in
    one tensor. The result is exact for any size of filter.

    Args:
        target: The model. Its `num_particles` is the size of each filter.
        kernel: The move, as in `smc`.
        num_particles: How many parameter particles.
        num_moves: Moves after each resampling. By default, until the particles have forgotten
            where they were.
        ess_fraction: Resample when the effective sample size falls below this share.
        grow_filters: Start over with larger filters, of up to 32 times the size, when their
            estimates get too noisy.
        max_seconds: Stop after this long, with a warning and a result that can be resumed.
        seed: Makes the run repeatable, and leaves the caller's random state as it was.
        checkpoint: A file in which the run is saved as it goes, when it fails, and at its end.
        checkpoint_every: Seconds between saves; 0 saves after every move.
        resume: Go on from `checkpoint` if it exists. The target may have further observations at
            its end, which extend a finished run.
        progress: Whether to show a progress bar.

    Returns:
        Equally weighted particles. Each filter that is started counts as one evaluation. After an
        exception the latest particles are in its attribute `particles`.

    Example:
        >>> target = ParticleFilter(returns, prior, initial=..., transition=..., emission=...)
        >>> particles = smc2(target, seed=0)
    """
    if not isinstance(target, ParticleFilter):
        raise TypeError(
            f"smc2 needs a state-space model, and got a {type(target).__name__}; pass a "
            "ParticleFilter, or use smc."
        )
    density = Density(_Prefix(target), prior_space(target))
    run = Assimilation(
        density,
        kernel,
        num_particles=num_particles,
        num_moves=num_moves,
        ess_fraction=ess_fraction,
        grow_filters=bool(grow_filters),
    )
    with Loop(
        KIND,
        max_seconds=max_seconds,
        seed=seed,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        resume=resume,
        progress=progress,
    ) as loop:
        return loop.drive(run)


class _Prefix(Target):
    """The posterior given the first `length` observations, with each filter's states as extras."""

    _differentiable = False

    def __init__(self, model: ParticleFilter) -> None:
        super().__init__(None, model.prior, noisy=True)
        self.model, self.length, self.size = model, 1, model.num_particles

    def forward(self, values: Values) -> Any:
        return self.model._filter(values, self.size, range(self.length))

    def _likelihood(self, *args: Any) -> tuple[Tensor, Mapping[str, Tensor], int]:
        filtered: Any
        filtered, _, count = super()._likelihood(*args)
        return filtered.log_likelihood, {_STATES: filtered.states}, count


class Assimilation(Run):
    """Adds the observations one by one.

    Attributes:
        length: How many observations have been added.
        size: The present number of particles in each filter.
        checksum: Of those observations, to recognise them on resuming.
    """

    driver = "smc2"

    def __init__(self, density: Density, *args: Any, grow_filters: bool, **options: Any) -> None:
        super().__init__(density, *args, **options)
        model: Any = density.target.model
        self.total, self.first_size = len(model.observations), model.num_particles
        self.largest_size = self.first_size * (_TOTAL_GROWTH if grow_filters else 1)
        model._check_memory(self.count, self.first_size)
        self.length, self.size, self.checksum = 0, self.first_size, 0.0

    @property
    def _prefix(self) -> Any:
        return self.density.target

    def identity(self) -> dict[str, Any]:
        grows = self.largest_size > self.first_size
        return {**super().identity(), "filter size": self.first_size, "grow_filters": grows}

    def place(self) -> str:
        return f"observation {self.length} of {self.total}"

    def share_done(self) -> float:
        return self.length / self.total

    def _course(self) -> dict[str, Any]:
        return {"length": self.length, "size": self.size, "checksum": self.checksum}

    def _follow(self, course: Mapping[str, Any]) -> None:
        self.length, self.size, self.checksum = course["length"], course["size"], course["checksum"]

    def restore(self, saved: Mapping[str, Any], path: Path) -> None:
        super().restore(saved, path)
        if self.length > self.total or not math.isclose(
            self.checksum, self._checksum(), rel_tol=1e-9
        ):
            raise ValueError(
                f"{path} was written with other observations. Resume with the same first "
                f"{self.length}, or choose another path to start afresh."
            )
        self._go_to(self.length, self.size)

    def _checksum(self) -> float:
        data = self._prefix.model.observations[: self.length].flatten().double().nan_to_num(0.0)
        return (data * torch.arange(2, len(data) + 2).to(data).log()).sum().item()

    def _go_to(self, length: int, size: int) -> None:
        self.length, self._prefix.length = length, max(1, length)
        self.size = self._prefix.size = size
        self.checksum = self._checksum()

    def _in_last_stage(self) -> bool:
        path = self.population.path
        return bool(path) and path[-1]["num_observations"] == self.total

    def _at_prior(self) -> bool:
        return not self.length

    def _evaluate(self, position: Tensor) -> State:
        return self.density(position, position.new_ones(len(position)))

    def _advance(self, state: State) -> State:
        if not self.length:
            self._go_to(1, self.size)
            self._reweight(state, state.log_likelihood.double())
            return state
        if self._stage_is_due():
            return self._rejuvenate(state)
        return self._add(state)

    def _stage_is_due(self) -> bool:
        uneven = effective_size(self.log_weights) < self.ess_fraction * self.count
        return uneven or self.length == self.total

    def _add(self, state: State) -> State:
        """Take every filter through one more observation."""
        # A particle without weight may lie outside the support, and takes a neighbour's values.
        alive = (self.log_weights > -math.inf)[:, None]
        position = torch.where(alive, state.position, state.position[self.log_weights.argmax()])
        start = Filtered(torch.zeros_like(self.log_weights), state.extras[_STATES])
        times = range(self.length, self.length + 1)
        gain, states = self._prefix.model._filter(
            self.density.space.constrain(position), self.size, times, start
        )
        self.density.tally.note(position, gain)
        gain = gain.nan_to_num(-math.inf, -math.inf, -math.inf)
        total = (state.log_likelihood + gain).to(state.log_likelihood)
        state = replace(state, log_likelihood=total, extras={**state.extras, _STATES: states})
        self._go_to(self.length + 1, self.size)
        self._reweight(state, gain)
        return state

    def _reweight(self, state: State, gain: Tensor) -> None:
        self.log_weights = self.log_weights + gain
        check_weights(self.density, state, self.log_weights, f"at {self.place()}")

    def _rejuvenate(self, state: State) -> State:
        population = self.population
        labels = {"num_observations": self.length, "num_filter_particles": self.size}
        state = population.resample(state, self.log_weights, **labels)
        self.log_weights = torch.zeros_like(self.log_weights)
        state = population.turn_seams(state)
        noise = population.probe_noise(state)
        if noise > _MOST_NOISE and self.size < self.largest_size:
            return self._start_over(noise**2)
        population.forget_values(state)
        population.begin_moves(state, *self._plan_moves())
        return state

    def _start_over(self, variance: float) -> State:
        """Begin again with filters large enough to bring `variance` down to 1.

        Exchanging the filters in place would weight each particle by a ratio of two noisy
        estimates, which leaves only a handful. As the size at least doubles, all the abandoned
        attempts together cost less than the last one.
        """
        growth = min(2 ** math.ceil(math.log2(variance)), _MOST_GROWTH)
        self._go_to(0, min(growth * self.size, self.largest_size))
        self.population.clear()
        self.drawn = 0
        return self._draw()
