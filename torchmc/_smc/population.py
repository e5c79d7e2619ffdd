"""Resample and move: what tempering and SMC² share."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchmc._core.state import State, shift_ratio, take
from torchmc._core.stateful import Stateful, keys
from torchmc._core.weights import effective_size, merge_copies, systematic
from torchmc._kernels.base import Adapter, Kernel
from torchmc._kernels.metropolis import Move, metropolis
from torchmc._learn.noise import NoiseGauge
from torchmc._mcmc.seams import Seams, turned_state
from torchmc._smc.check import Verdict, judge
from torchmc._smc.closing import Closing
from torchmc._smc.evidence import EvidenceTracker
from torchmc._smc.halves import halves_of
from torchmc._smc.mixing import MixingGauge
from torchmc._smc.moves import bind_move
from torchmc._smc.search import ModeSearch
from torchmc._targets.density import Density

_NOISE_PROBES = 32
_MUCH_NOISE = 2.0


class Population(Stateful):
    """Takes particles through stages, each one resampling followed by moves.

    As a module it holds the tuning of the moves; `pack` gives all else.

    Attributes:
        default: Whether the move is the default, which then also makes the closing check.
        search: Its modes guide the default move and the check.
        copy: The part of `kernel` that is a copy of the user's.
        closing: From the first stage on, unless the parameters do not suit it.
        path: One row of numbers for each stage.
        moving: Whether the current stage needs another move.
        plan: The least and most moves of this stage, and the memory at which they may stop.
        fewest: The least effective size of any stage's weights, with copies counted as one.
        stuck: How many stages ended with the log likelihoods much as they began.
        memory: The sum over stages of the correlation that their moves left.
    """

    _keys = keys("kernel adapter noise closing seams")
    copy: Kernel

    def __init__(self, kernel: Kernel | None, density: Density, count: int) -> None:
        super().__init__()
        self.density, self.count, self.default = density, count, kernel is None
        self._blank = functools.partial(bind_move, kernel, density.traits, count)
        space = density.space
        zero = torch.zeros(1, space.dim, dtype=space.dtype, device=space.device).expand(count, -1)
        blank = State(zero, zero[:, 0], zero[:, 0], zero[:, 0])
        self.seams = Seams(space, blank) if space.circles else None
        self.search = ModeSearch(density)
        self.clear()

    def clear(self) -> None:
        """Forget every stage, but not the evaluations that they cost."""
        # As a submodule, the copy would be saved twice.
        self.kernel, vars(self)["copy"] = self._blank()
        self.evidence = EvidenceTracker(self.count, self.density.space.device)
        self.adapter: Adapter | None = None
        self.noise: NoiseGauge | None = None
        self.closing: Closing | None = None
        self.mixing = MixingGauge()
        self.path: list[dict[str, float]] = []
        self.plan: list[float] = []
        self.moving, self.fewest, self.stuck, self.memory = False, float(self.count), 0, 0.0

    @property
    def busy(self) -> bool:
        """Whether the current stage, if it is the last, has work left."""
        return self.moving or (self.closing is not None and self.closing.rounds != 0)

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
            "memory": self.memory,
            "evidence": self.evidence.pack(),
            "mixing": self.mixing.pack(),
            "closing": self.closing and self.closing.pack(),
        }

    def restore(self, state: State, saved: Mapping[str, Any]) -> None:
        """Go to what `pack` gave, and build the parts into which the tuning can then be loaded."""
        self.clear()
        self.path, self.plan = [dict(row) for row in saved["path"]], list(saved["plan"])
        self.moving, self.fewest, self.stuck = saved["moving"], saved["fewest"], saved["stuck"]
        self.memory = saved["memory"]
        self.evidence.restore(saved["evidence"])
        if self.path:
            self._allocate(state)
            self.mixing.restore(saved["mixing"], state.position.device)
        if self.closing is not None:
            self.closing.restore(saved["closing"], state.position.device)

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
        if Closing.suits(self.density.space):
            own = (self.kernel, self.adapter) if self.default else None
            self.closing = Closing(state, own)
            self.closing.move.modes = self.search.modes

    def look_for_modes(self, state: State, allowance: int, left: float) -> None:
        """A step of the search, which may take `allowance` in all, and `left` at most."""
        search, closing = self.search, self.closing
        assert closing is not None
        if search.begun:
            search.step(left)
            closing.move.modes = search.modes
        else:
            closing.reset()
            search.begin(state, closing.adapter.stored, closing.outline(state), allowance)

    def turn_seams(self, state: State) -> State:
        """Move the seam of each periodic parameter out of the particles' way."""
        turn = None if self.seams is None else self.seams.move(state, 0, 0.0, now=True)
        if turn is None:
            return state
        state = turned_state(state, turn)
        self.search.turn(turn)
        self.kernel.setup(state)
        self.forget_values(state)
        return state

    def resample(self, state: State, log_weights: Tensor, **labels: float) -> State:
        """Open a stage: count `log_weights` into the evidence, and resample whole states."""
        ancestors = systematic(log_weights.softmax(0), self.count)
        self.evidence.absorb(log_weights, ancestors)
        self.fewest = min(self.fewest, self._distinct_size(state, log_weights))
        state = take(state, ancestors)
        self.search.reset()
        if not self.path:
            self._allocate(state)
        elif self.closing is not None:
            self.closing.reset()
            self.closing.move.modes = None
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

    def probe_noise(self, state: State) -> float:
        """Estimate the likelihood again at a few particles, and return the sd of its noise."""
        assert self.noise is not None
        probes = self.probe_cost // 2
        rows = torch.linspace(0, self.count - 1, probes, device=state.beta.device).long()
        old = take(state, rows.repeat(2))
        new = self.density(old.position, old.beta)
        for kept, fresh in zip(halves_of(old), halves_of(new), strict=True):
            self.noise.update(metropolis(kept, Move(fresh))[1])
        return self.noise.sd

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

    def step(self, state: State) -> State:
        """Make a move, or after the last a round of the closing check."""
        if self.moving or self.closing is None:
            return self._move(state)
        evaluate = functools.partial(self.density, grad=self.kernel.needs_grad)
        state = self.closing.step(state, evaluate)
        self.density.raise_on_infinite()
        return state

    def _move(self, state: State) -> State:
        new, info = self.kernel.step(state, self.density)
        self.density.raise_on_infinite()
        if self.adapter is not None:
            bias = 0.0 if self.noise is None else self.noise.bias
            self.adapter.update(self.kernel, state, new, shift_ratio(info, bias))
        if self.closing is not None:
            self.closing.watch(new)
        row, rate = self.path[-1], info.accepted.double().mean().item()
        earlier = row["acceptance"] * row["num_moves"] if row["num_moves"] else 0.0
        moves = row["num_moves"] = row["num_moves"] + 1
        row["acceptance"] = (earlier + rate) / moves
        row["num_evaluations"] = self.density.tally.num_evaluations
        least, most, enough = self.plan
        if moves >= least:
            of_likelihood, of_position = self.mixing.memory(new)
            memory = max(of_likelihood, of_position)
            mixed = memory < enough + self.count**-0.5
            self.moving = moves < most and not mixed
            if not self.moving:
                self.stuck += of_likelihood > 0.8
                self.memory += memory
        return new

    def verdict(self) -> Verdict:
        """The evidence of a finished run."""
        unmoved = sum(not row["num_moves"] for row in self.path[:-1])
        memory = (self.memory + unmoved) / len(self.path)
        pilot, check = (
            ([], []) if self.closing is None else (self.closing.pilot, self.closing.check)
        )
        return judge(self.evidence.estimate, pilot, check, memory, self.search.num_modes)

    def doubts(self) -> Iterator[str]:
        """A message for each reason to doubt a finished run."""
        verdict = self.verdict()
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
        elif self.stuck > len(self.path) / 4 and not verdict.checked:
            yield (
                f"In {self.stuck} of {len(self.path)} stages the moves left the particles almost "
                "where they were, so the result may be wrong by more than its stated error. Raise "
                "num_moves or max_evaluations, or try another kernel."
            )
        elif verdict.doubt:
            yield verdict.doubt
        elif self.search.num_modes > 1 and not self.search.complete:
            yield (
                f"The search for modes found {self.search.num_modes}, and was cut short, so there "
                "may be more, and the evidence too low. Raise max_evaluations, or num_particles if "
                "there is no limit."
            )
