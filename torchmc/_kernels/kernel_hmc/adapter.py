"""Warm-up of KernelHMC: when to refit, where to look, and when to stop."""

import math
from contextlib import suppress

import torch
from torch import Tensor

from torchmc._kernels.base import Phase
from torchmc._kernels.kernel_hmc.dynamics import Dynamics
from torchmc._kernels.kernel_hmc.rehearsal import tune_trajectories
from torchmc._kernels.kernel_hmc.scoreboard import FULL, WALK, MixtureInfo, Scoreboard
from torchmc._kernels.walk import WalkAdapter
from torchmc._learn.learner import Learner
from torchmc._learn.stragglers import regroup
from torchmc._state import Evaluate, Info, State, select, shift_ratio
from torchmc._stateful import keys

_SCOUT_SHARE = 0.2
# With a poor surrogate a move is a random walk on its error, and has the same best acceptance.
# It is given as a share of that of short moves, since on a rough target no length reaches it.
_LEAST_ACCEPTANCE = 0.3


class SurrogateAdapter(WalkAdapter[Dynamics]):
    """Runs adaptive Metropolis until a first fit is possible, and then retunes after each fit.

    Attributes:
        bias: What noise takes from the log acceptance ratio.
        followed: The number of steps seen after warm-up.
    """

    _keys = keys("learner scores bias followed")
    bias: float
    followed: int

    def __init__(self, *, noisy: bool) -> None:
        super().__init__(dense=True, noisy=noisy)
        self._keep(bias=0.0, followed=0)

    def setup(self, kernel: Dynamics, state: State) -> None:
        super().setup(kernel, state)
        self.learner = Learner(
            kernel.surrogate, state, len(kernel.mass_root), frozen=kernel._frozen
        )
        self.scores = Scoreboard(state.position.device)

    def step(
        self, kernel: Dynamics, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        self.bias = phase.noise_bias
        if self.searching:
            new, info = super().step(kernel, state, evaluate, phase)
            self.learner.evaluated.append(info.proposed)
            return new, info
        if kernel.num_leaps:
            new, info = self._hamiltonian_step(kernel, state, evaluate, phase)
        else:
            new, info = super().step(kernel, state, evaluate, phase)
        seen, planned = self.learner.seen, phase.num_steps * len(state.position)
        if not self.learner.last_fit:
            if self.learner.can_fit(phase.progress):
                self._retune(kernel, new, final=False)
        elif seen >= self.learner.next_fit and (1 - phase.progress) * planned > 0.12 * seen:
            self.learner.test(new.beta[0])
            enough = self.learner.exact or self._has_learned_enough(seen, planned)
            self.done = enough and seen >= 0.2 * planned
            self._retune(kernel, new, final=self.done)
        return new, info

    def _hamiltonian_step(
        self, kernel: Dynamics, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        scouting = self.learner.calm and self.learner.on_values
        push = self._scouting_push(kernel, len(state.position)) if scouting else None
        new, info = kernel._mixed_step(state, evaluate, push)
        self.update(kernel, state, new, shift_ratio(info, self.bias))
        if phase.progress < 0.7:
            # A large gain is worth keeping even if the surrogate promised a larger one.
            leap = 3 + math.sqrt(state.position.shape[1])
            climbed = info.proposed.log_prob > state.log_prob + leap
            new = regroup(select(climbed, info.proposed, new), self.bias)
        self._track_covariance(kernel, new, phase)
        return new, info

    @property
    def _daring(self) -> float:
        """Exploring the tails is wasted while the fit still misses the bulk."""
        return max(0.2, 1 - self.scores.miss(self.bias))

    def _scouting_push(self, kernel: Dynamics, count: int) -> Tensor:
        """Extra momentum that throws some proposals far into the tail of one coordinate.

        Where the fit is too low no proposal would go otherwise, so it would never be corrected,
        and a chain that did get there would stick.
        """
        root = kernel.mass_root[: kernel.mass_root.shape[1]]
        axes = root[torch.randint(len(root), (count,), device=root.device)]
        chosen, speed, side = torch.rand(3, count, 1, dtype=root.dtype, device=root.device)
        speed = (chosen < _SCOUT_SHARE * self._daring) * (3 + 2 * speed) * (side - 0.5).sign()
        return speed * axes / axes.norm(dim=1, keepdim=True)

    def update(self, kernel: Dynamics, old: State, new: State, info: Info) -> None:
        self.learner.evaluated.append(info.proposed)
        self.learner.visited.append(new)
        if not isinstance(info, MixtureInfo):
            super().update(kernel, old, new, info)
            return
        offset = (info.proposed.position - old.position).T
        offset = torch.linalg.solve_triangular(kernel.scale_tril, offset, upper=False)
        jump = (info.accepted * offset.square().mean(0).clamp(max=4)).nan_to_num(0.0)
        count, accepted, _ = self.scores.add(info.kind, info.accept_prob, jump)
        gain = 1 / max(len(jump), 8) / (1 + self.followed)
        surplus = accepted[WALK] - self.control.target * count[WALK]
        kernel.scale.mul_((min(0.2, 3 * gain) * surplus).exp())
        surplus = accepted[FULL] - _LEAST_ACCEPTANCE * self.scores.short_acceptance * count[FULL]
        kernel.reach.mul_((3 * gain * surplus).exp()).clamp_(1e-3, 1.0)

    def _has_learned_enough(self, seen: int, planned: int) -> bool:
        """Whether the next round of learning would cost more draws than it is likely to save.

        A run is taken to be four times its planned warm-up, and a round to win back a part of the
        moves that are still rejected.
        """
        if min(self.learner.calm, self.learner.settled) < 2:
            return False
        return 0.4 * self.scores.miss(self.bias) < 0.35 * seen / max(4 * planned - seen, 1)

    def _retune(self, kernel: Dynamics, state: State, *, final: bool) -> None:
        self._rehearse(kernel, self.learner.advance(state, self.bias, final=final))
        if not final:
            kernel.reach.mul_(1.5).clamp_(max=1.0)
            kernel._set_shares(
                0.5 if self.scores.walk_is_better else 0.1, 0.05, 0.25 * self._daring
            )
            self.scores.fade()

    def _rehearse(self, kernel: Dynamics, cloud: Tensor | None) -> None:
        """Tune trajectories to a new fit. Where that fails, the last tuning is still valid."""
        moved = cloud is not None and self.learner.spread[: kernel.mass_root.shape[1]].all()
        if cloud is not None and moved and kernel.surrogate.fitted and not kernel.plain:
            with suppress(torch.linalg.LinAlgError):
                tune_trajectories(kernel, cloud)

    def refit(self, kernel: Dynamics, population: State) -> None:
        super().refit(kernel, population)
        self.stage = "walk"
        self.learner.visited.total = 0
        self.learner.visited.append(population)
        cloud = self.learner.fit(population, len(population.position), self.bias, final=True)
        self._rehearse(kernel, cloud)
        kernel.reach.mul_(2).clamp_(max=1.0)
        kernel._set_shares(0.5 if self.scores.walk_is_better else 0.05, 0.02, 0.02)
        self.scores.fade()

    def still_arriving(self, state: State) -> bool:
        if not self.learner.last_fit:
            return False
        level = self.learner.typical_level(state.beta[0], max(len(state.position), 100), self.bias)
        return not self.learner.calm or level - self.learner.level > self.learner.drift

    def finish(self, kernel: Dynamics, state: State) -> None:
        if self.learner.last_fit and self.scores.walk_is_better and kernel.adaptation == "warmup":
            kernel.num_leaps = 0
            return
        if 0 < self.learner.last_fit < self.learner.seen:
            self._retune(kernel, state, final=True)
        self._guard(kernel)

    def _guard(self, kernel: Dynamics) -> None:
        """Share out the moves that rescue a stuck chain, in proportion to the fit's faults."""
        guard = 0.1 if self.learner.exact else min(1.0, 0.1 + 4 * self.scores.miss(self.bias))
        if self.scores.walk_is_better:
            kernel._set_shares(0.9, 0.01, 0.01)
        else:
            kernel._set_shares(0.04 * guard, 0.06 * guard, 0.15 * guard)

    def follow(self, kernel: Dynamics, old: State, new: State, info: Info) -> None:
        self.followed += 1
        self.update(kernel, old, new, shift_ratio(info, self.bias))
        # The chance of a refit falls to zero, which the chain needs to converge, but its sum grows
        # without bound, so learning never ends.
        due = torch.rand(()) < 3 / (self.followed + 100)
        if due and self.learner.seen >= self.learner.last_fit + 100:
            self._retune(kernel, new, final=True)
            self._guard(kernel)
            self.scores.fade()
