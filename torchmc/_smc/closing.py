"""The end of a run: rounds of the default move, whose fresh proposals are an importance sample."""

import math
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from torchmc._core.state import Evaluate, State
from torchmc._core.stateful import Stateful, keys
from torchmc._engine.mixture import Mixture, blend
from torchmc._kernels.base import Adapter, Kernel
from torchmc._smc.check import earns_trust
from torchmc._smc.evidence import Estimate
from torchmc._smc.mixture_move import MixtureAdapter, MixtureMove
from torchmc._spaces.space import Space

# Beyond this no mixture that the particles can fit gives weights of any use.
_MOST_DIM = 200
_PILOT_SHARE = 0.25


class Closing(Stateful):
    """A pilot, which decides whether the check is to give the evidence, and then the check.

    The number of rounds is fixed before the first, so that no run goes on until it is lucky. Each
    draw is weighed by the mixture that it came from, which may therefore go on learning.

    Args:
        default: The default move and its adapter, if they are what moves the particles.

    Attributes:
        rounds: How many are still to come; None until they are planned.
        ratios: For each so far `[2, C]`, `log p / q` at the particles and at their proposals. NaN
            where a proposal was a local step, as only the pilot's can be.
        num_pilot: How many of them are the pilot.
    """

    _keys = keys("own")

    def __init__(self, state: State, default: tuple[Kernel, Adapter | None] | None) -> None:
        super().__init__()
        self._pair = cast(tuple[MixtureMove, MixtureAdapter], default)
        self.own: torch.nn.ModuleList | None = None
        if default is None:
            move, adapter = self._pair = MixtureMove(), MixtureAdapter()
            move.setup(state)
            adapter.setup(move, state)
            self.own = torch.nn.ModuleList(self._pair)
        self.reset()

    @staticmethod
    def suits(space: Space) -> bool:
        return space.dim <= _MOST_DIM and not any(site.discrete for site in space.sites.values())

    @property
    def move(self) -> MixtureMove:
        return self._pair[0]

    @property
    def adapter(self) -> MixtureAdapter:
        return self._pair[1]

    def reset(self) -> None:
        """Open a stage."""
        self.rounds: int | None = None
        self.ratios: list[Tensor] = []
        self.num_pilot = 0
        if self.own is not None:
            self.adapter.forget()

    def watch(self, state: State) -> None:
        """See the particles after another kernel's move."""
        if self.own is not None:
            self.adapter.remember(state)

    def outline(self, state: State) -> Mixture:
        """A mixture that fits the particles."""
        if self.own is not None:
            self.adapter.restart(self.move, state)
        return blend([(1, mixture) for mixture in self.move.mixtures])

    @property
    def pilot(self) -> list[Tensor]:
        return self.ratios[: self.num_pilot]

    @property
    def check(self) -> list[Tensor]:
        return self.ratios[self.num_pilot :]

    def plan(self, rounds: int, stages: Estimate) -> None:
        """Make `rounds` from here. They add to a trusted check, or else have a new pilot."""
        self.rounds = rounds
        if rounds and not earns_trust(self.pilot, self.check, stages):
            self.ratios, self.num_pilot = [], math.ceil(_PILOT_SHARE * rounds)

    def step(self, state: State, evaluate: Evaluate) -> State:
        """One round. The particles accept its proposals too, and so reach every mode."""
        assert self.rounds
        move, adapter = self._pair
        if len(self.ratios) in (0, self.num_pilot):
            adapter.restart(move, state)
        if len(self.ratios) >= self.num_pilot:
            move.sizes = torch.ones_like(move.sizes)
        new, info = move.step(state, evaluate)
        logs = [part.log_prob - move.log_guide(part.position) for part in (state, info.proposed)]
        ratios = torch.stack(logs).nan_to_num(-math.inf, -math.inf, -math.inf)
        self.ratios.append(ratios.where(move.sizes >= 1, math.nan))
        self.rounds -= 1
        if self.rounds:
            adapter.update(move, state, new, info)
        return new

    def pack(self) -> dict[str, Any]:
        return {"rounds": self.rounds, "num_pilot": self.num_pilot, "ratios": list(self.ratios)}

    def restore(self, saved: Mapping[str, Any], device: torch.device) -> None:
        self.rounds, self.num_pilot = saved["rounds"], saved["num_pilot"]
        self.ratios = [ratios.to(device) for ratios in saved["ratios"]]
