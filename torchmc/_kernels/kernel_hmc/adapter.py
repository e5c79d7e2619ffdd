"""Warm-up of KernelHMC, in stages: a random walk, rounds of learning, and a last fit's trial."""

import math
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from torchmc._core.state import Evaluate, Info, State, select, shift_ratio, take, where_rows
from torchmc._core.stateful import keys
from torchmc._core.threads import threads_for
from torchmc._kernels.base import Phase
from torchmc._kernels.kernel_hmc.choice import HELD
from torchmc._kernels.kernel_hmc.dynamics import Dynamics
from torchmc._kernels.kernel_hmc.scoreboard import FULL, HOT, WALK, MixtureInfo, Scoreboard
from torchmc._kernels.kernel_hmc.tuning import tune
from torchmc._kernels.walk import WalkAdapter
from torchmc._learn.covariance import shrunk_covariance
from torchmc._learn.emulated import MAX_SLOW, OUTPUTS, EmulatedPosterior, slow_columns
from torchmc._learn.learner import Learner
from torchmc._learn.modes import Modes
from torchmc._learn.recall import recall
from torchmc._learn.stragglers import regroup
from torchmc._spaces.space import Space
from torchmc._targets.costly import CostlyTarget
from torchmc._targets.density import Density
from torchmc._targets.simulator import Simulator

# While learning, this share of the moves see a tempered surrogate: the design for the next fit.
_HOT_SHARE = 0.45
# So many go beyond the outermost points.
_PROBE_SHARE = 0.15
# Hot moves raise the temperature by up to these over the root of D, while learning and after,
# but by no more than the last.
_LEARNING_HEAT, _FINAL_HEAT, _MOST_HEAT = 7.0, 3.0, 2.5
# With a poor surrogate a move is a random walk on its error, and has the same best acceptance.
# It is given as a share of that of short moves, since on a rough target no length reaches it.
_LEAST_ACCEPTANCE = 0.3
# The number of evaluations by which a fit is judged, if that is a small part of warm-up.
_TRIAL = 128
# Losing the first share of the moves, an emulator needs one more fit at most. Losing the second,
# a fit that is still improving earns a longer warm-up than was planned.
_NEGLIGIBLE_MISS, _COSTLY_MISS = 0.05, 0.2
# In fewer evaluations, the faults in the tails of a fit may not have shown.
_FEWEST_TO_TRUST = 1200
# Hot moves seek out the places where chains would stick, so a larger count is not believed.
_MAX_STICKINESS = 0.2
# The support is still growing if this share of the surrogate's draws lie past where it is trusted.
_BEYOND = 0.01
# Above the first stickiness the design is finding unknown mass. A refit mends most of that, so only
# the second is worth a warning.
_EXPLORING, _ALARMING = 1.0, 10.0
# Lucky estimates hold chains in the tails too. Proposing those more often shortens such stays, and
# costs little where noise rejects many moves anyway. The best rise in temperature is this over D.
_WARMTH, _FEWEST_TO_WARM = 0.9, 4


class SurrogateAdapter(WalkAdapter[Dynamics]):
    """Runs adaptive Metropolis until a first fit is possible, and then retunes after each fit.

    Attributes:
        bias: What noise takes from the log acceptance ratio.
        followed: The number of steps seen after warm-up.
        started: Whether the archive has been consulted.
        on_trial: Whether the fit is meant to be the last, and is being tried on the real target.
        growing: Whether the surrogate has mass beyond the points that it was fitted to.
    """

    _keys = keys("learner scores bias followed started on_trial growing")
    bias: float
    followed: int
    started: bool
    on_trial: bool
    growing: bool
    emulator: EmulatedPosterior | None = None
    archived: tuple[CostlyTarget, Space] | None = None

    def __init__(self, *, noisy: bool) -> None:
        super().__init__(dense=True, noisy=noisy)
        self._keep(bias=0.0, followed=0, started=False, on_trial=False, growing=False)

    def connect(self, kernel: Dynamics, density: Density) -> None:
        target, space = density.target, density.space
        if isinstance(target, CostlyTarget) and target._reuses:
            self.archived = target, space
        if not (isinstance(target, Simulator) and kernel._may_emulate):
            return
        if len(slow_columns(target, space)) <= MAX_SLOW:
            kernel.surrogate = vars(self)["emulator"] = EmulatedPosterior(target, space)
            self.climbs = False  # trajectories on the emulator get there in fewer simulations

    def setup(self, kernel: Dynamics, state: State) -> None:
        super().setup(kernel, state)
        dim = kernel.mass_roots.shape[1]
        self.learner = Learner(kernel.surrogate, state, dim, frozen=kernel._frozen)
        self.scores = Scoreboard(state.position.device)

    def begin_at(self, kernel: Dynamics, state: State, modes: Modes) -> None:
        kernel.surrogate._begin(*modes)
        if self.learner.has_modes:  # their Gaussians are the first fit
            self.stage, self.growing = "walk", True
            self.learner.visited.append(state)
            self.learner.plan()
            self._tune(kernel, state.position.double())
            self._share_out(kernel, state, final=False)

    def step(
        self, kernel: Dynamics, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        self.bias, self.learner.noise = phase.noise_bias, phase.noise
        if not self.started and (recalled := self._recall(kernel, state, evaluate)):
            return recalled
        if self.emulator is not None:
            evaluate = self.emulator.recording(evaluate)
        if self.stage == "retreat":  # beside the heights of a funnel's neck, no other would count
            self.learner.forget()
        if self.searching:
            new, info = super().step(kernel, state, evaluate, phase)
            self.learner.evaluated.append(info.proposed)
            return new, info
        if kernel.num_leaps:
            new, info = self._hamiltonian_step(kernel, state, evaluate, phase)
        else:
            new, info = super().step(kernel, state, evaluate, phase)
        self._review(kernel, new, phase)
        return new, info

    def _recall(
        self, kernel: Dynamics, state: State, evaluate: Evaluate
    ) -> tuple[State, Info] | None:
        """Begin where earlier runs got to: with their best points, and if they suffice, a fit."""
        learner, self.started = self.learner, True
        if self.archived is None or not learner.on_values:
            return None
        leader = take(state, state.log_prob.argmax()[None])
        known = recall(*self.archived, leader, 2 * len(learner.evaluated.rows) // 3)
        if known is None:
            return None
        if self.emulator is not None and OUTPUTS in known.extras:
            self.emulator.add(known.position, known.extras[OUTPUTS])
        typical = learner.take_over(known, noisy=self.noisy)
        count = len(typical.position)
        starts = take(typical, torch.arange(len(state.beta), device=state.beta.device) % count)
        proposed = evaluate(starts.position, state.beta)
        gain = proposed.log_prob - state.log_prob
        new = select(gain > 0, proposed, state)
        highest = typical.log_prob.max() > state.log_prob.max() - learner.drift
        # A simulator's rows say nothing about the spread of its fast parameters.
        if highest and count >= 5 * learner.dim + 10 and not self.archived[0]._fast:
            self.stage = "walk"
            self._set_shape(kernel, shrunk_covariance(typical.position))
            self.moments.restart(typical.position, kernel.scale_tril)
            learner.visited.append(typical)
            self._retune(kernel, new, final=False)
            learner.calm, learner.next_fit = 2, learner.seen + _TRIAL // 2
        return new, Info(gain > 0, gain, proposed)

    def _hamiltonian_step(
        self, kernel: Dynamics, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        new, info = self._probing_step(kernel, state, evaluate)
        self.update(kernel, state, new, shift_ratio(info, self.bias))
        if phase.progress < 0.7 and not self.learner.has_modes:
            # In a funnel the higher place is not the better one, but the higher latent is.
            offsets = [
                kernel.surrogate._offsets(kernel._points(s)).to(s.beta)
                for s in (new, info.proposed)
            ]
            gain = info.proposed.log_prob - new.log_prob - (offsets[1] - offsets[0]).relu()
            # A large gain is worth keeping even if the surrogate promised a larger one.
            climbed = gain > 3 + math.sqrt(state.position.shape[1])
            new = regroup(
                select(climbed, info.proposed, new),
                self.bias,
                offsets[1].where(climbed, offsets[0]),
            )
        self._track_covariance(kernel, new, phase)
        return new, info

    def _probing_step(
        self, kernel: Dynamics, state: State, evaluate: Evaluate
    ) -> tuple[State, Info]:
        """A step in which some chains stay, and lend their evaluations to probes."""
        learner, probes = self.learner, None
        sent = torch.rand_like(state.beta) < _PROBE_SHARE
        single = kernel._is_whole and not (learner.has_modes or learner.has_true_form)
        if single and learner.on_values and learner.calm and sent.any():
            probes = learner.probes(state.beta[0], int(sent.sum()))
        if probes is None:
            return kernel._mixed_step(state, evaluate)
        probes = state.position.masked_scatter(sent[:, None], probes.to(state.position))
        sent &= probes.isfinite().all(1)

        def probing(position: Tensor, beta: Tensor, *, grad: bool = False) -> State:
            return evaluate(where_rows(sent, probes, position), beta)

        new, info = kernel._mixed_step(state, probing)
        info = replace(info, accepted=info.accepted & ~sent, kind=info.kind.masked_fill(sent, HOT))
        return select(sent, state, new), info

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

    def _review(self, kernel: Dynamics, state: State, phase: Phase) -> None:
        """Refit if it is time, and end warm-up once a fit has passed its trial."""
        learner, planned = self.learner, phase.num_steps * len(state.position)
        left, trial = (
            (1 - phase.progress) * planned,
            max(len(state.position), min(_TRIAL, planned // 16)),
        )
        if not learner.last_fit:
            if self.emulator is not None or learner.can_fit(phase.progress):
                self._retune(kernel, state, final=False)
        elif self.on_trial:
            if learner.fresh >= trial:
                self.on_trial = False
                learner.test(state.beta[0], self.bias)
                self.done = not (self._fails_trial(kernel, state) or self._wants_overtime)
                self._share_out(kernel, state, final=False)
        elif left <= 2 * trial:
            if learner.fresh > 2 * trial:
                learner.test(state.beta[0], self.bias)
                self._retune(kernel, state, final=True)
        elif learner.seen >= learner.next_fit and left > 0.12 * learner.spent + 2 * trial:
            learner.test(state.beta[0], self.bias)
            if learner.exact and learner.has_true_form and not self.growing:
                self.done = True
                learner.plan()
                self._tune(
                    kernel, learner.visited.latest(state.beta[0], _TRIAL)[0][:, : learner.dim]
                )
            else:
                enough = self._has_learned_enough(planned // (1 + phase.doubled))
                self._retune(kernel, state, final=enough and learner.useful >= 0.2 * planned)

    def _fails_trial(self, kernel: Dynamics, state: State) -> bool:
        """Whether moves have got worse, or a chain has gone where the fit would hold it."""
        if self.scores.got_worse or kernel.held.isinf():
            return self.scores.got_worse
        shortfalls = state.log_prob - kernel.surrogate._log_density(kernel._points(state))
        return bool((shortfalls > kernel.held).any())

    @property
    def _lost(self) -> float:
        """The share of moves that are rejected, or would be by a chain that stuck."""
        return self.scores.miss(self.bias, latest=True) + min(
            self.learner.stickiness, _MAX_STICKINESS
        )

    @property
    def _is_exploring(self) -> bool:
        return self.growing or self.learner.stickiness > _EXPLORING

    @property
    def _wants_overtime(self) -> bool:
        improving = self.learner.surrogate._learns_fast and self._lost > _COSTLY_MISS
        return self._is_exploring or improving or not self.learner.calm

    def _has_learned_enough(self, planned: int) -> bool:
        """Whether the next round of learning would cost more draws than it is likely to save.

        A run is taken to be four times its first plan for warm-up, and a round to win back a part
        of the moves that are lost.
        """
        learner, seen = self.learner, self.learner.useful
        if self.emulator is not None and learner.calm and self._lost < _NEGLIGIBLE_MISS:
            return True
        # Noise hides such faults, so that much of it takes all the plan.
        fewest = max(min(_FEWEST_TO_TRUST, planned / 2), min(self.bias, 1.0) * planned)
        if self._is_exploring or learner.calm < 2 or seen < fewest:
            return False
        part = 0.8 if learner.surrogate._learns_fast else 0.4
        return part * self._lost < 0.35 * seen / max(4 * planned - seen, 1)

    def _retune(self, kernel: Dynamics, state: State, *, final: bool) -> None:
        self._tune(kernel, self.learner.advance(state, self.bias, final=final))
        self.on_trial = final
        self._share_out(kernel, state, final=final)
        if final:
            self.scores.begin_trial()
        else:
            kernel.reach.mul_(1.5).clamp_(max=1.0)
            self.scores.fade()

    def _tune(self, kernel: Dynamics, cloud: Tensor | None) -> None:
        """Tune trajectories to a new fit. Where that fails, the last tuning is still valid."""
        if cloud is None or kernel.plain or not kernel.surrogate.fitted:
            return
        if (cloud != cloud[0]).any(0)[: kernel.mass_roots.shape[2]].all() or self.learner.has_modes:
            with suppress(torch.linalg.LinAlgError), threads_for(cloud.numel()):
                beyond = tune(
                    kernel, cloud, 0.0 if self.learner.exact else self.scores.miss(self.bias)
                )
                self.growing = self.learner.on_values and beyond > _BEYOND

    def _share_out(self, kernel: Dynamics, state: State, *, final: bool) -> None:
        """Set the chances of the kinds of move: to learn, or in the end to rescue stuck chains."""
        noise, walking = math.sqrt(self.bias), self.scores.walk_is_better
        # No walk frees a chain that a lucky estimate holds, so those are left alone.
        kernel.held.fill_(self.learner.large_shortfall(state.beta[0]) + HELD + 2 * noise)
        kernel.warmth.fill_(_WARMTH / max(self.learner.dim, _FEWEST_TO_WARM) * min(1.0, 2 * noise))
        heat = (_FINAL_HEAT if final else _LEARNING_HEAT) / math.sqrt(state.position.shape[1] + 1)
        kernel.heat.fill_(min(heat, _MOST_HEAT))
        miss = 0.0 if self.learner.exact else self.scores.miss(self.bias, latest=final)
        if not final:  # exploring the tails is wasted while the fit still misses the bulk
            kernel._set_shares(0.5 if walking else 0.08, 0.05, _HOT_SHARE * max(0.3, 1 - miss))
        elif walking:
            kernel._set_shares(0.9, 0.01, 0.01)
        else:
            guard = min(1.0, 0.1 + 4 * miss)
            kernel._set_shares(0.04 * guard, 0.06 * guard, 0.15 * guard)

    def refit(self, kernel: Dynamics, population: State) -> None:
        super().refit(kernel, population)
        self.stage = "walk"
        self.learner.visited.total = 0
        self.learner.visited.append(population)
        self._tune(
            kernel, self.learner.fit(population, len(population.position), self.bias, final=True)
        )
        kernel.reach.mul_(2).clamp_(max=1.0)
        kernel._set_shares(0.5 if self.scores.walk_is_better else 0.05, 0.02, 0.02)
        self.scores.fade()

    def still_arriving(self, state: State) -> bool:
        learner = self.learner
        if not learner.last_fit:
            return False
        level = learner.typical_level(state.beta[0], max(len(state.position), 100), self.bias)
        return self._wants_overtime or (
            level - learner.level > learner.drift and not learner.has_modes
        )

    def finish(self, kernel: Dynamics, state: State) -> None:
        learner = self.learner
        if learner.last_fit and self.scores.walk_is_better and kernel.adaptation == "warmup":
            kernel.num_leaps = 0
            return
        # A fit that no evaluation will test is a risk, so there is one only for a good reason.
        overdue = learner.fresh > max(3 * _TRIAL, 0.12 * learner.spent) and not learner.exact
        if (learner.last_fit and (overdue or self.scores.got_worse)) or (
            not learner.last_fit and learner.can_fit(1.0)
        ):
            self._retune(kernel, state, final=True)
        self._share_out(kernel, state, final=True)
        kernel.unexplored = self.growing or learner.stickiness > _ALARMING

    def follow(self, kernel: Dynamics, old: State, new: State, info: Info) -> None:
        self.followed += 1
        self.update(kernel, old, new, shift_ratio(info, self.bias))
        # The chance of a refit falls to zero, which the chain needs to converge, but its sum grows
        # without bound, so learning never ends.
        due = torch.rand(()) < 3 / (self.followed + 100)
        if due and self.learner.fresh >= 100:
            self._retune(kernel, new, final=True)
            self.scores.fade()
