"""Resample and move: what tempering and SMC² share."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchmc._kernels.base import Kernel
from torchmc._kernels.metropolis import Move, metropolis
from torchmc._learn.noise import NoiseGauge
from torchmc._smc.evidence import Estimate, EvidenceTracker, bridge, combine
from torchmc._smc.halves import halves_of
from torchmc._smc.mixing import MixingGauge
from torchmc._smc.mixture_move import MixtureAdapter
from torchmc._smc.moves import bind_move
from torchmc._state import State, shift_ratio, take
from torchmc._stateful import Stateful
from torchmc._targets.density import Density
from torchmc._weights import effective_size, merge_copies, systematic

_NOISE_PROBES = 32
_MUCH_NOISE = 2.0


class Population(Stateful):
    """Takes particles through stages, each one resampling followed by moves.

    As a module it holds the tuning of the moves; `pack` gives all else.

    Attributes:
        path: One row of numbers for each stage.
        moving: Whether the current stage needs another move.
        plan: The least and most moves of this stage, and the memory at which they may stop.
        fewest: The least effective size of any stage's weights, with copies counted as one.
        stuck: How many stages ended with the log likelihoods much as they began.
    """

    def __init__(self, kernel: Kernel | None, density: Density, count: int) -> None:
        super().__init__()
        self.density, self.count = density, count
        self._blank = functools.partial(bind_move, kernel, density.traits, count)
        self.clear()

    def clear(self) -> None:
        """Forget every stage, but not the evaluations that they cost."""
        self.kernel = self._blank()
        self.evidence = EvidenceTracker(self.count, self.density.space.device)
        self.adapter: Any = None
        self.noise: Any = None
        self.mixing = MixingGauge()
        self.path: list[dict[str, float]] = []
        self.plan: list[float] = []
        self.moving, self.fewest, self.stuck = False, float(self.count), 0

    @property
    def move_cost(self) -> int:
        """The most evaluations that one move can make."""
        return self.count * self.kernel._cost()

    @property
    def probe_cost(self) -> int:
        """The evaluations that `probe_noise` makes."""
        return 2 * min(_NOISE_PROBES, math.ceil(self.count / 8)) * self.density.traits.noisy

    def pack(self) -> dict[str, Any]:
        return {
            "path": [dict(row) for row in self.path],
            "moving": self.moving,
            "plan": list(self.plan),
            "fewest": self.fewest,
            "stuck": self.stuck,
            "evidence": self.evidence.pack(),
            "mixing": self.mixing.pack(),
        }

    def restore(self, state: State, saved: Mapping[str, Any]) -> None:
        """Go to what `pack` gave, and build the parts into which the tuning can then be loaded."""
        self.clear()
        self.path, self.plan = [dict(row) for row in saved["path"]], list(saved["plan"])
        self.moving, self.fewest, self.stuck = saved["moving"], saved["fewest"], saved["stuck"]
        self.evidence.restore(saved["evidence"])
        if self.path:
            self._allocate(state)
            self.mixing.restore(saved["mixing"], state.position.device)

    def _allocate(self, state: State) -> None:
        self.kernel.setup(state)
        self.mixing.restart(state)
        self.noise = NoiseGauge(state.log_likelihood) if self.density.traits.noisy else None
        self.forget_values(state)

    def forget_values(self, state: State) -> None:
        """Start a new adapter, since one may keep values of a likelihood that has changed."""
        self.adapter = self.kernel._adapter()
        if self.adapter is not None:
            self.adapter.setup(self.kernel, state)

    def resample(self, state: State, log_weights: Tensor, **labels: float) -> State:
        """Open a stage: count `log_weights` into the evidence, and resample whole states."""
        ancestors = systematic(log_weights.softmax(0), self.count)
        self.evidence.absorb(log_weights, ancestors)
        self.fewest = min(self.fewest, self._distinct_size(state, log_weights))
        state = take(state, ancestors)
        if not self.path:
            self._allocate(state)
        self.path.append(
            {
                **labels,
                "ess": effective_size(log_weights),
                "log_evidence": self.evidence.value,
                "num_moves": 0,
                "acceptance": math.nan,
                "num_evaluations": self.density.tally.num_evaluations,
            }
        )
        return state

    def _distinct_size(self, state: State, log_weights: Tensor) -> float:
        if all(site.discrete for site in self.density.space.sites.values()):
            return effective_size(log_weights)  # equal points need not be copies
        return effective_size(merge_copies(state.position, log_weights.softmax(0))[1].log())

    def probe_noise(self, state: State) -> None:
        """Estimate the likelihood again at a few particles, to measure its noise only."""
        probes = self.probe_cost // 2
        rows = torch.linspace(0, self.count - 1, probes, device=state.beta.device).long()
        old = take(state, rows.repeat(2))
        new = self.density(old.position, old.beta)
        for kept, fresh in zip(halves_of(old), halves_of(new), strict=True):
            self.noise.update(metropolis(kept, Move(fresh))[1])

    def begin_moves(self, state: State, least: int, most: int, memory: float) -> None:
        """Retune the kernel, and plan between `least` and `most` moves."""
        self.plan, self.moving = [least, most, memory], most > 0
        if self.moving:
            self.mixing.restart(state)
            if self.adapter is not None:
                self.adapter.refit(self.kernel, state)

    def prolong_moves(self, state: State, further: int) -> None:
        """Have the current stage, finished or not, make `further` moves from here."""
        done = self.path[-1]["num_moves"]
        if not done and not self.moving:
            self.begin_moves(state, further, further, self.plan[2])
        elif further > 0:
            self.plan, self.moving = [done + further, done + further, self.plan[2]], True

    def limit_moves(self, further: float) -> None:
        """Let the current stage make no more than `further` moves from here."""
        if self.moving:
            most = min(self.plan[1], self.path[-1]["num_moves"] + further)
            self.plan, self.moving = [min(self.plan[0], most), most, self.plan[2]], further > 0

    def move(self, state: State) -> State:
        """Move every particle once."""
        new, info = self.kernel.step(state, self.density)
        self.density.raise_on_infinite()
        if self.adapter is not None:
            bias = 0.0 if self.noise is None else self.noise.bias
            self.adapter.update(self.kernel, state, new, shift_ratio(info, bias))
        row, rate = self.path[-1], info.accepted.double().mean().item()
        earlier = row["acceptance"] * row["num_moves"] if row["num_moves"] else 0.0
        moves = row["num_moves"] = row["num_moves"] + 1
        row["acceptance"] = (earlier + rate) / moves
        row["num_evaluations"] = self.density.tally.num_evaluations
        least, most, enough = self.plan
        if moves >= least:
            of_likelihood, of_position = self.mixing.memory(new)
            mixed = max(of_likelihood, of_position) < enough + self.count**-0.5
            self.moving = moves < most and not mixed
            self.stuck += not self.moving and of_likelihood > 0.8
        return new

    def log_evidence(self) -> Estimate:
        """The product of the mean weights, sharpened by the last stage's fresh draws if any."""
        if not isinstance(self.adapter, MixtureAdapter) or not self.path[-1]["num_moves"]:
            return self.evidence.estimate
        return combine(self.evidence.estimate, bridge(self.adapter.ratios, self.evidence.family))

    def doubts(self) -> Iterator[str]:
        """A message for each reason to doubt a finished run."""
        if self.fewest < min(20, 0.25 * self.count):
            yield (
                f"At one stage the weights had an effective size of {self.fewest:.1f}, so the "
                "particles descend from very few and the evidence is unreliable. Raise "
                "num_particles, or max_evaluations if you set it."
            )
        if self.noise is not None and self.noise.sd > _MUCH_NOISE:
            yield (
                f"The log likelihood estimate has a standard deviation near {self.noise.sd:.1f}. "
                "Particles stick at lucky estimates, and the evidence tends to come out too low. "
                "Spend more on each estimate, aiming at 1 or less."
            )
        elif self.stuck > len(self.path) / 4:
            yield (
                f"In {self.stuck} of {len(self.path)} stages the moves left the particles almost "
                "where they were, so the result may be wrong by more than its stated error. Raise "
                "num_moves or max_evaluations, or try another kernel."
            )
