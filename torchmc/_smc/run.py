"""A run of sequential Monte Carlo, in a form that can be saved between any two steps."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc._checks import check_fraction, check_int, check_memory
from torchmc._kernels.base import Kernel
from torchmc._results.particles import make_result
from torchmc._results.warning import nan_warnings, rounding_warnings
from torchmc._smc.bounds import bound_warnings, rounded_share
from torchmc._smc.mixture_move import MixtureMove
from torchmc._smc.population import Population
from torchmc._smc.start import draw_prior
from torchmc._state import State, map_state
from torchmc._stateful import Stateful, restore
from torchmc._storage.files import snapshot
from torchmc._storage.tuning_1 import from_format_1
from torchmc._targets.density import Density
from torchmc._weights import log_mean_exp

FEWEST_PARTICLES = 10
# The correlation with the start of a stage at which its moves stop.
_MEMORY, _LAST_MEMORY = 0.15, 0.03
_BRIDGE_MOVES = 6
# Copies of the positions that the moves and their tuning may hold at once.
_COPIES = 40


class Run(Stateful):
    """Starts particles from the prior, and then reweights, resamples and moves them in turn.

    A subclass says how the sequence of targets advances.

    Attributes:
        state: The particles; None until they have been evaluated.
        log_weights: `[C]`, in float64, gathered since the last resampling.
        driver: The public function that makes this kind of run.
        rounded: The `rounded_share` of the first particles.
    """

    driver: str
    log_weights: Tensor
    rounded: float

    def __init__(
        self,
        density: Density,
        kernel: Kernel | None,
        *,
        num_particles: int,
        num_moves: int | None,
        ess_fraction: float,
    ) -> None:
        super().__init__()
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
        self._keep(log_weights=torch.zeros(self.count, dtype=torch.float64, device=space.device))
        self._keep(rounded=0.0)

    def options(self) -> dict[str, Any]:
        """What a resumed run must agree on."""
        return {
            "driver": self.driver,
            "num_particles": self.count,
            "num_moves": self.num_moves,
            "ess_fraction": self.ess_fraction,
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
        elif self.population.moving:
            self.state = self.population.move(self.state)
        else:
            self.state = self._advance(self.state)

    def copy(self) -> dict[str, Any]:
        """Everything that the next step can change."""
        return {"run": snapshot(self.state_dict()), "state": dict(vars(self.state))}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Go back, or on, to a `copy`."""
        device = self.density.space.device
        self.state = map_state(lambda tensor: tensor.to(device), State(**saved["state"]))
        self.population.restore(self.state, saved["run"]["population._extra_state"])
        restore(self, from_format_1(saved["run"]))

    def result(self) -> dict[str, Any]:
        """The particles as they stand, with what there is to warn of."""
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
        result["warnings"] = list(self._doubts(self.state)) if self.finished else [unfinished]
        return result

    def _doubts(self, state: State) -> Iterator[str]:
        yield from nan_warnings(self.density)
        yield from rounding_warnings(state.log_likelihood)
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

    def place(self) -> str:
        """Where the run stands, in a few words."""
        raise NotImplementedError

    def share_done(self) -> float:
        """Roughly how much of the run lies behind, from 0 to 1."""
        raise NotImplementedError

    def check_resumed(self, path: Path) -> None:
        """Refuse to go on from the state just restored from `path`, if it does not fit."""
        raise NotImplementedError

    def _in_last_stage(self) -> bool:
        raise NotImplementedError

    def _start(self, position: Tensor) -> State:
        raise NotImplementedError

    def _advance(self, state: State) -> State:
        """Reweight towards the posterior, and open a stage if one is due."""
        raise NotImplementedError
