"""The last stage's look beyond the particles: scouts before its moves, and fresh draws."""

from typing import cast

import torch
from torch import Tensor

from torchmc._kernels.base import Adapter, Kernel
from torchmc._smc.check import Check
from torchmc._smc.mixture_move import MixtureAdapter, MixtureMove
from torchmc._smc.rows import as_rows, turned_rows
from torchmc._smc.scouts import Scouts
from torchmc._space import Space
from torchmc._state import State
from torchmc._stateful import Stateful, keys
from torchmc._targets.density import Density

# Beyond this no mixture that the particles can fit gives weights of any use.
_MOST_DIM = 200


class Closing(Stateful):
    """Gathers the weights that `Check` judges.

    The default move proposes from a mixture, so its last stage yields them at no cost. For any
    other kernel a mixture is fitted here, and its draws are weighed but never moved to.

    Args:
        default: The default move and its adapter, if they are what moves the particles.

    Attributes:
        open: Whether the current stage is the last.
        rounds: How many batches of draws are still to be made here.
        levels: `[K, 2]`, the mean and sd of the log likelihood after each move of the last stage.
    """

    _keys = keys("scouts probe open rounds levels")
    levels: Tensor
    open: bool
    rounds: int

    def __init__(
        self, density: Density, state: State, default: tuple[Kernel, Adapter | None] | None
    ) -> None:
        super().__init__()
        self.density, self.scouts = density, Scouts(density, state)
        self._guide = cast(tuple[MixtureMove, MixtureAdapter], default)
        self.probe: torch.nn.ModuleList | None = None
        if default is None:
            move, adapter = self._guide = MixtureMove(), MixtureAdapter()
            move.setup(state)
            adapter.setup(move, state)
            self.probe = torch.nn.ModuleList(self._guide)
        self._keep(open=False, rounds=0, levels=state.beta.new_zeros(0, 2, dtype=torch.float64))

    @staticmethod
    def suits(space: Space) -> bool:
        return space.dim <= _MOST_DIM and not any(site.discrete for site in space.sites.values())

    @property
    def busy(self) -> bool:
        return self.scouts.busy or self.rounds > 0

    def learn_from(self, stored: State) -> None:
        """Take an archive's evaluations as data for the mixtures, and as leads."""
        self._guide[1].stored = as_rows(stored)
        self.scouts.note(stored, every=True)

    def inherit(self, earlier: "Closing", turn: Tensor) -> None:
        """Take over the points that `earlier` knew, whose seams have since moved by `turn`."""
        self._guide[1].stored = turned_rows(earlier._guide[1].stored, turn)
        self.scouts.trail = turned_rows(earlier.scouts.trail, turn)

    def begin(self, state: State, *, rounds: int, allowance: float, looks: int = 0) -> None:
        """Open the last stage. `allowance` and `looks` are for the scouts."""
        move, adapter = self._guide
        self.open, self.levels = True, self.levels[:0]
        if self.probe is not None:
            self.rounds, adapter.history, adapter.beta = rounds, adapter.history[:0], state.beta[0]
            adapter.refit(move, state)
        self.scouts.begin(state, move.mixtures[0], allowance, looks)

    def scout(self, state: State, log_evidence: float) -> None:
        move, adapter = self._guide
        self.scouts.step(state, move.mixtures[0])
        if not self.scouts.busy:
            adapter.add_peaks(move, self.scouts.peaks(log_evidence))

    def watch(self, state: State) -> None:
        """See the particles after a move."""
        if not self.open:
            return
        values = state.log_likelihood.double()
        self.levels = torch.cat([self.levels, torch.stack([values.mean(), values.std()])[None]])
        if self.probe is not None:
            self._guide[1].remember(state)

    def draw(self, state: State) -> None:
        """Weigh one fresh draw for each particle."""
        move, adapter = self._guide
        if not len(adapter.ratios) and len(adapter.history):
            adapter.fit(move, state.beta[0])
        move.sizes = torch.ones_like(move.sizes)
        adapter.weigh(move, state, move.step(state, self.density)[1].proposed)
        self.rounds -= 1

    def check(self) -> Check | None:
        ratios = self._guide[1].ratios
        if self.probe is not None:
            # The particles stand still meanwhile, and resampling has left many of them related.
            return Check.of(ratios, self.levels, ratios.shape[2] / 2)
        # The default move's first draws meet a mixture that is still to be refitted.
        return Check.of(ratios[len(ratios) // 4 :], self.levels, ratios.shape[2])
