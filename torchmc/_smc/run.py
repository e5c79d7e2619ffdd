"""A run of sequential Monte Carlo, in a form that can be saved between any two steps."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc._checks import check_fraction, check_int, check_memory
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
from torchmc._smc.mixture_move import MixtureMove
from torchmc._smc.moves import user_kernel
from torchmc._smc.population import Population
from torchmc._smc.start import draw_prior
from torchmc._state import State
from torchmc._stateful import restore, save
from torchmc._storage.files import snapshot
from torchmc._storage.identity import identify
from torchmc._targets.density import Density
from torchmc._weights import log_mean_exp

FEWEST_PARTICLES = 10
# The correlation with the start of a stage at which its moves stop.
_MEMORY, _LAST_MEMORY = 0.15, 0.03
_BRIDGE_MOVES = 6
# Copies of the positions that the moves and their tuning may hold at once.
_COPIES = 40


class Run(Job[Particles]):
    """Starts particles from the prior, and then reweights, resamples and moves them in turn.

    A subclass says how the sequence of targets advances.

    Attributes:
        state: The particles; None until they have been evaluated.
        log_weights: `[C]`, in float64, gathered since the last resampling.
        driver: The public function that makes this kind of run.
        rounded: The `rounded_share` of the first particles.
    """

    kind = KIND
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
        self.rounded = 0.0
        self._prior: dict[str, Any] = {}

    def identity(self) -> dict[str, Any]:
        kernel, noisy = user_kernel(self.population.kernel), self.density.traits.noisy
        return {
            "driver": self.driver,
            "num_particles": self.count,
            "num_moves": self.num_moves,
            "ess_fraction": self.ess_fraction,
            **identify(self.density.space, kernel, noisy=noisy),
        }

    @property
    def finished(self) -> bool:
        return self._in_last_stage() and not self.population.moving

    @torch.no_grad()
    def step(self) -> None:
        """Do the next piece of work, which evaluates each particle about once at most."""
        if self.state is None:
            self.state = self._start(draw_prior(self.density.space, self.count))
            self.rounded = rounded_share(self.density.space, self.state)
            self._prior = prior_fingerprint(self.density.space, self.state.position)
        elif self.population.moving:
            self.state = self.population.move(self.state)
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
            "rounded": self.rounded,
            "course": self._course(),
            "population": self.population.pack(),
            "tuning": snapshot(save(self.population)),
        }

    def rewind(self, mark: Mapping[str, Any]) -> None:
        device = self.density.space.device
        self.state = unpack_state(mark["state"], device)
        self._prior, self.rounded = mark["prior"], mark["rounded"]
        self.log_weights = mark["log_weights"].to(device)
        restore_tally(self.density, mark["tally"])
        self._follow(mark["course"])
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
        assert self.state is not None
        population = self.population
        estimate = population.log_evidence() if self.finished else population.evidence.estimate
        result = make_result(
            self.density.space,
            self.state,
            self.log_weights,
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

    def result(self, contents: dict[str, Any]) -> Particles:
        return Particles(contents, user_kernel(self.population.kernel))

    def doubts(self, result: Particles) -> Iterator[str]:
        yield from nan_warnings(self.density)
        if self.finished and self.state is not None:
            yield from rounding_warnings(self.state.log_likelihood)
            yield from bound_warnings(self.density.space, self.rounded)
            yield from self.population.doubts()

    def _plan_moves(self) -> tuple[int, int, float]:
        """The least and the most moves of the stage just opened, and the memory to stop at."""
        last = self._in_last_stage()
        memory = _LAST_MEMORY if last else _MEMORY
        if self.num_moves is not None:
            return self.num_moves, self.num_moves, memory
        bridging = last and isinstance(self.population.kernel, MixtureMove)
        return _BRIDGE_MOVES if bridging else 1, 20 + 5 * self.density.space.dim, memory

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
    def _start(self, position: Tensor) -> State: ...

    @abstractmethod
    def _advance(self, state: State) -> State:
        """Reweight towards the posterior, and open a stage if one is due."""
