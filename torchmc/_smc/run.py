"""A run of sequential Monte Carlo, in a form that can be saved between any two steps."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc._core.checks import check_fraction, check_int, check_memory
from torchmc._core.state import State, map_state, take
from torchmc._core.stateful import restore, save
from torchmc._core.weights import log_mean_exp
from torchmc._kernels.base import Kernel
from torchmc._results.particles import KIND, Particles, make_result
from torchmc._results.warning import nan_warnings, rounding_warnings
from torchmc._run import Job, Status
from torchmc._run.records import (
    check_same_prior,
    pack_state,
    pack_tally,
    prior_fingerprint,
    restore_tally,
    unpack_state,
)
from torchmc._smc.bounds import bound_warnings, rounded_share
from torchmc._smc.population import Population
from torchmc._smc.start import MOST_BATCHES, check_weights, draw_prior
from torchmc._storage.files import snapshot
from torchmc._storage.identity import identify
from torchmc._targets.density import Density

FEWEST_PARTICLES = 10
# The correlation with the start of a stage at which its moves stop.
_MEMORY, _LAST_MEMORY = 0.15, 0.03
# Without a budget, the rounds of the closing check, with its pilot.
_CHECK_ROUNDS = 6
# The run draws on from the prior until this share of the particles has some likelihood.
_ALIVE = 0.2
# Copies of the positions that the moves and their tuning may hold at once.
_COPIES = 40


class Run(Job[Particles]):
    """Starts particles from the prior, and then reweights, resamples and moves them in turn.

    A subclass says how the sequence of targets advances.

    Attributes:
        state: The particles; None until they have been evaluated.
        log_weights: `[C]`, in float64, gathered since the last resampling.
        driver: The public function that makes this kind of run.
        drawn: How many draws from the prior have been evaluated.
        rounded: The `rounded_share` of the first particles.
    """

    kind, replays = KIND, True
    driver: str

    def __init__(
        self,
        density: Density,
        kernel: Kernel | None,
        *,
        num_particles: int,
        num_moves: int | None,
        ess_fraction: float,
    ) -> None:
        space = density.space
        self.count = check_int("num_particles", num_particles, minimum=FEWEST_PARTICLES)
        self.num_moves = None if num_moves is None else check_int("num_moves", num_moves)
        self.ess_fraction = check_fraction("ess_fraction", ess_fraction)
        check_memory(
            f"num_particles={self.count:,} in {space.dim} dimensions",
            8 * _COPIES * self.count * (space.dim + 2),
            space.device,
            "Use fewer particles.",
        )
        self.density, self.population = density, Population(kernel, density, self.count)
        self.state: State | None = None
        self.log_weights = torch.zeros(self.count, dtype=torch.float64, device=space.device)
        self.drawn, self.rounded = 0, 0.0
        self._prior: dict[str, Any] = {}

    def identity(self) -> dict[str, Any]:
        kernel, noisy = self.population.copy, self.density.traits.noisy
        return {
            "driver": self.driver,
            "num_particles": self.count,
            "num_moves": self.num_moves,
            "ess_fraction": self.ess_fraction,
            **identify(self.density.space, kernel, noisy=noisy),
        }

    @property
    def finished(self) -> bool:
        return self._in_last_stage() and not self.population.busy

    @torch.no_grad()
    def step(self) -> None:
        """Do the next piece of work, which evaluates each particle about once at most."""
        population = self.population
        if self.state is None or self._must_draw(self.state):
            self.state = self._draw()
        elif population.moving or (self._in_last_stage() and population.busy):
            closing = population.closing
            if not population.moving and closing is not None and closing.rounds is None:
                closing.plan(self._check_rounds(), population.evidence.estimate)
            else:
                self.state = population.step(self.state)
        else:
            self.state = self._advance(self.state)

    def mark(self) -> dict[str, Any] | None:
        if self.state is None:
            return None
        return {
            "prior": self._prior,
            "state": pack_state(self.state),
            "tally": pack_tally(self.density),
            "log_weights": self.log_weights,
            "drawn": self.drawn,
            "rounded": self.rounded,
            "course": self._course(),
            "population": self.population.pack(),
            "search": self.population.search.pack(),
            "tuning": snapshot(save(self.population)),
        }

    def rewind(self, mark: Mapping[str, Any]) -> None:
        device = self.density.space.device
        self.state = unpack_state(mark["state"], device)
        self._prior, self.drawn, self.rounded = mark["prior"], mark["drawn"], mark["rounded"]
        self.log_weights = mark["log_weights"].to(device)
        restore_tally(self.density, mark["tally"])
        self._follow(mark["course"])
        self.population.search.restore(mark["search"])
        self.population.restore(self.state, mark["population"])
        restore(self.population, mark["tuning"])

    def restore(self, saved: Mapping[str, Any], path: Path) -> None:
        check_same_prior(path, self.density.space, saved["resume"]["prior"])
        self.rewind(saved["resume"])

    def status(self) -> Status:
        share = 1.0 if self.finished else 0.99 * self.share_done()
        detail = f"{self.density.tally.num_evaluations:,} evaluations"
        return Status(self.place(), share, 1.0, None, detail)

    def contents(self) -> dict[str, Any]:
        population = self.population
        estimate = population.verdict().estimate if self.finished else population.evidence.estimate
        result = make_result(
            self.density.space,
            *self._returned(),
            log_evidence=estimate.value + log_mean_exp(self.log_weights).item(),
            variance=estimate.variance,
            num_evaluations=self.density.tally.num_evaluations,
            path=population.path,
        )
        unfinished = (
            f"The run stopped early, at {self.place()}; these particles and their evidence are "
            "not those of the posterior."
        )
        return {"result": {**result, "warnings": [] if self.finished else [unfinished]}}

    def _returned(self) -> tuple[State, Tensor]:
        """The particles of the result, and their log weights."""
        assert self.state is not None
        return self.state, self.log_weights[: len(self.state.beta)]

    def result(self, contents: dict[str, Any]) -> Particles:
        return Particles(contents, self.population.copy)

    def doubts(self, result: Particles) -> Iterator[str]:
        yield from nan_warnings(self.density)
        if self.finished and self.state is not None:
            yield from rounding_warnings(self.state.log_likelihood)
            yield from bound_warnings(self.density.space, self.rounded)
            yield from self.population.doubts()

    def _plan_moves(self) -> tuple[int, int, float]:
        """The least and the most moves of the stage just opened, and the memory to stop at."""
        memory = _LAST_MEMORY if self._in_last_stage() else _MEMORY
        if self.num_moves is not None:
            return self.num_moves, self.num_moves, memory
        return 1, 20 + 5 * self.density.space.dim, memory

    def _check_rounds(self) -> int:
        """How many the closing check is to make, now that the last stage's moves have ended."""
        return _CHECK_ROUNDS

    def _must_draw(self, state: State) -> bool:
        if self.drawn < self.count:
            return True
        if not self._at_prior() or not self._may_draw_on():
            return False
        return bool(state.log_likelihood.isfinite().sum() < _ALIVE * self.count)

    def _may_draw_on(self) -> bool:
        return self.drawn < MOST_BATCHES * self.count

    def _draw(self) -> State:
        """Evaluate draws from the prior, which take the place of any that have no likelihood."""
        space, size = self.density.space, self.count - self.drawn % self.count
        if self.state is None and self.density.target._interruptible:
            size = 1  # a run can be stopped and saved only once it has a particle
        fresh = self._evaluate(draw_prior(space, size))
        self.density.raise_on_infinite()
        self._prior = self._prior or prior_fingerprint(space, fresh.position)
        state = fresh
        if self.state is not None and self.drawn:
            state = map_state(lambda *parts: torch.cat(parts), self.state, fresh)
        if len(state.beta) > self.count:
            alive = state.log_likelihood.isfinite()
            state = take(state, (~alive).argsort(stable=True)[: self.count])
            kept = self.count / max(self.count, int(alive.sum()))
            self.population.evidence.discount(self.count / kept, self.drawn + size)
        self.drawn += size
        if self.drawn == self.count:
            self.rounded = rounded_share(space, state)
        if self.drawn >= self.count and not self._must_draw(state):
            when = f"after {self.drawn:,} draws from the prior"
            check_weights(self.density, state, state.log_likelihood, when)
        return state

    @abstractmethod
    def place(self) -> str:
        """Where the run stands, in a few words."""

    @abstractmethod
    def share_done(self) -> float:
        """Roughly how much of the run lies behind, from 0 to 1."""

    @abstractmethod
    def _course(self) -> dict[str, Any]:
        """How far the sequence of targets has come, to be saved."""

    @abstractmethod
    def _follow(self, course: Mapping[str, Any]) -> None:
        """Go to a saved `_course`."""

    @abstractmethod
    def _in_last_stage(self) -> bool: ...

    @abstractmethod
    def _at_prior(self) -> bool:
        """Whether the particles are still draws from the prior."""

    @abstractmethod
    def _evaluate(self, position: Tensor) -> State:
        """The state of draws from the prior."""

    @abstractmethod
    def _advance(self, state: State) -> State:
        """Reweight towards the posterior, and open a stage if one is due."""
