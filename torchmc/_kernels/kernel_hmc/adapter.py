"""Warm-up of KernelHMC: when to refit, where to look, and when to stop."""

import math
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from torchmc._kernels.base import Phase
from torchmc._kernels.kernel_hmc.choice import HELD
from torchmc._kernels.kernel_hmc.dynamics import Dynamics
from torchmc._kernels.kernel_hmc.rehearsal import surrogate_draws, tune_trajectories
from torchmc._kernels.kernel_hmc.scoreboard import FULL, WALK, MixtureInfo, Scoreboard
from torchmc._kernels.kernel_hmc.scouts import Scouts, send_scouts
from torchmc._kernels.walk import WalkAdapter
from torchmc._learn.covariance import shrunk_covariance
from torchmc._learn.emulated import MAX_SLOW, OUTPUTS, EmulatedPosterior, slow_columns
from torchmc._learn.evened import evened, evened_target, real_step
from torchmc._learn.learner import Learner
from torchmc._learn.recall import recall
from torchmc._learn.shear import Shear
from torchmc._learn.stragglers import regroup
from torchmc._space import Space
from torchmc._state import Evaluate, Info, State, select, shift_ratio, take
from torchmc._stateful import keys
from torchmc._targets.costly import CostlyTarget
from torchmc._targets.density import Density
from torchmc._targets.simulator import Simulator
from torchmc._threads import threads_for
from torchmc.surrogates._values.regression import ValueRegression

# The shares of proposals that are pushed into the tails, and that go to outposts. Noise blurs a fit
# where its points end, so that it no longer leads the way there; from an sd of 1, outposts triple.
_PUSHED_SHARE, _OUTPOST_SHARE = 0.12, 0.09
# With a poor surrogate a move is a random walk on its error, and has the same best acceptance.
# It is given as a share of that of short moves, since on a rough target no length reaches it.
_LEAST_ACCEPTANCE = 0.3
# The number of evaluations by which a fit is judged, if that is a small part of warm-up.
_TRIAL = 128
# So many states give the typical level anew, after a change of coordinates.
_RECENT = 500
# Losing this share of the moves, an emulator needs one more fit at most, and none needs overtime.
_NEGLIGIBLE_MISS = 0.05
# Losing this share, chains stick so often that a fit which is still improving earns more warm-up.
_COSTLY_MISS = 0.2
# With a smaller error, in nats, something else is to blame for such a loss, such as a wall.
_ROUGH_ERROR = 0.08
# In fewer evaluations, the faults in the tails of a fit with a larger error may not have shown.
_FEWEST_TO_TRUST, _FINE_ERROR = 1200, 0.02
# Scouts seek out the places where chains would stick, so beyond this their count is not believed.
_MAX_STICKINESS = 0.12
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
    """

    _keys = keys("learner scores bias followed started on_trial")
    bias: float
    followed: int
    started: bool
    on_trial: bool
    emulator: EmulatedPosterior | None = None
    archived: tuple[CostlyTarget, Space] | None = None

    def __init__(self, *, noisy: bool) -> None:
        super().__init__(dense=True, noisy=noisy)
        self._keep(bias=0.0, followed=0, started=False, on_trial=False)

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
        if not kernel._frozen and isinstance(kernel.surrogate, ValueRegression):
            kernel.surrogate._forget_chart()  # tuning starts afresh when a seam has moved
        state = evened(kernel.surrogate._even(), state)
        super().setup(kernel, state)
        self.learner = Learner(
            kernel.surrogate, state, len(kernel.mass_root), frozen=kernel._frozen
        )
        self.scores = Scoreboard(state.position.device)

    def step(
        self, kernel: Dynamics, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        chart = kernel.surrogate._even()
        evaluate = evened_target(chart, evaluate)
        return real_step(*self._step(kernel, evened(chart, state), evaluate, phase))

    def _step(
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

    def _review(self, kernel: Dynamics, state: State, phase: Phase) -> None:
        """Refit if it is time, and end warm-up once a fit has passed its trial."""
        learner, planned = self.learner, phase.num_steps * len(state.position)
        left, fresh = (1 - phase.progress) * planned, learner.seen - learner.last_fit
        trial = max(len(state.position), min(_TRIAL, planned // 16))
        if not learner.last_fit:
            if self.emulator is not None or learner.can_fit(phase.progress):
                self._retune(kernel, state, final=False)
        elif self.on_trial:
            if fresh >= trial and self._fails_trial(kernel, state):
                # The trial's own points show the next fit where this one went wrong.
                self._retune(kernel, state, final=True)
            elif fresh >= trial:
                # Where the last points widened the cloud, the fit may end short of the tails.
                reaches = learner.settled > 0 or self.emulator is not None
                reaches = reaches or (learner.on_values and not learner.ends_short(state.beta[0]))
                self.on_trial = False
                wanting = self._wants_points(overtime=phase.doubled)
                self.done = reaches and learner.calm > 0 and not wanting
        elif left <= 2 * trial:
            if fresh > 2 * trial:
                learner.test(state.beta[0], self.bias)
                self._retune(kernel, state, final=True)
        elif learner.seen >= learner.next_fit and left > 0.12 * learner.spent + 2 * trial:
            learner.test(state.beta[0], self.bias)
            enough = self._has_learned_enough(state, planned, phase.doubled)
            self._retune(kernel, state, final=enough and learner.useful >= 0.2 * planned)

    def _fails_trial(self, kernel: Dynamics, state: State) -> bool:
        """Whether moves have got worse, or a chain has gone where the fit would hold it."""
        if self.scores.got_worse or kernel.held.isinf():
            return self.scores.got_worse
        shortfalls = state.log_prob - kernel.surrogate._log_density(kernel._points(state))
        return bool((shortfalls > kernel.held).any())

    def _recall(
        self, kernel: Dynamics, state: State, evaluate: Evaluate
    ) -> tuple[State, Info] | None:
        """Begin where earlier runs got to: with their best points, and if they suffice, a fit."""
        learner, self.started = self.learner, True
        # A file that is older than `started` may be well into warm-up.
        if self.archived is None or not learner.on_values or learner.seen > len(state.position):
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
            learner.calm = learner.settled = 2
            learner.next_fit = learner.seen + _TRIAL // 2
        return new, Info(gain > 0, gain, proposed)

    def _hamiltonian_step(
        self, kernel: Dynamics, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        scouting = self.learner.calm and self.learner.on_values and not self.on_trial
        scouts = self._scouts(kernel, state) if scouting else None
        new, info = kernel._mixed_step(state, evaluate, scouts)
        self.update(kernel, state, new, shift_ratio(info, self.bias))
        # In a funnel the higher place is not the better one.
        if phase.progress < 0.7 and not kernel.jumps.stretch.fitted:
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

    def _scouts(self, kernel: Dynamics, state: State) -> Scouts:
        learner = self.learner
        shares = _PUSHED_SHARE * self._daring, _OUTPOST_SHARE * (1 + 2 * learner.blur)
        outposts = partial(learner.outposts, state.beta[0], kernel.shear)
        return send_scouts(
            kernel._points(state), kernel.mass_root, learner.surprises, outposts, shares
        )

    def update(self, kernel: Dynamics, old: State, new: State, info: Info) -> None:
        chart = kernel.surrogate._even()
        old, new, proposed = (evened(chart, state) for state in (old, new, info.proposed))
        self.learner.evaluated.append(proposed)
        self.learner.visited.append(new)
        if not isinstance(info, MixtureInfo):
            super().update(kernel, old, new, info)
            return
        offset = (proposed.position - old.position).T
        offset = torch.linalg.solve_triangular(kernel.scale_tril, offset, upper=False)
        jump = (info.accepted * offset.square().mean(0).clamp(max=4)).nan_to_num(0.0)
        count, accepted, _ = self.scores.add(info.kind, info.accept_prob, jump)
        gain = 1 / max(len(jump), 8) / (1 + self.followed)
        surplus = accepted[WALK] - self.control.target * count[WALK]
        kernel.scale.mul_((min(0.2, 3 * gain) * surplus).exp())
        surplus = accepted[FULL] - _LEAST_ACCEPTANCE * self.scores.short_acceptance * count[FULL]
        kernel.reach.mul_((3 * gain * surplus).exp()).clamp_(1e-3, 1.0)

    def _wants_points(self, *, overtime: bool) -> bool:
        surrogate, miss = self.learner.surrogate, self.scores.miss(self.bias)
        rough = surrogate._learns_fast and surrogate.error > _ROUGH_ERROR
        # In a funnel's neck, scouts never stop finding high points that have next to no mass.
        exploring = self.learner.is_exploring and (miss > _NEGLIGIBLE_MISS or not overtime)
        return exploring or (rough and miss > _COSTLY_MISS)

    def _has_learned_enough(self, state: State, planned: int, doubled: bool) -> bool:
        learner, miss = self.learner, self.scores.miss(self.bias)
        if self.emulator is not None and learner.calm and miss < _NEGLIGIBLE_MISS:
            return True
        good = learner.exact or self._would_not_pay(miss, planned // (1 + doubled), doubled)
        return good and not learner.ends_short(state.beta[0])

    def _would_not_pay(self, miss: float, planned: int, doubled: bool) -> bool:
        """Whether the next round of learning would cost more draws than it is likely to save.

        A run is taken to be four times its first plan for warm-up, and a round to win back a part
        of the moves that are still rejected, or would be by a chain that stuck.
        """
        seen = self.learner.useful
        # Outposts widen the cloud too, which is no reason to go on if the fit foresaw their values.
        foresaw = self.learner.surrogate._learns_fast and self.learner.stickiness < _NEGLIGIBLE_MISS
        if self.learner.calm < 2 or (self.learner.settled < 2 and not foresaw):
            return False
        fewest = min(_FEWEST_TO_TRUST, planned / 2) * (1 + self.learner.blur**2)
        if seen < fewest and self.learner.surrogate.error > _FINE_ERROR:
            return False
        lost = miss + min(self.learner.stickiness, _MAX_STICKINESS)
        part = 0.8 if self.learner.surrogate._learns_fast or doubled else 0.4
        return part * lost < 0.35 * seen / max(4 * planned - seen, 1)

    def _retune(self, kernel: Dynamics, state: State, *, final: bool) -> None:
        cloud = self.learner.advance(state, self.bias, final=final)
        # A Gibbs block cannot map the other blocks' columns.
        if cloud is not None and cloud.shape[1] == state.position.shape[1]:
            with suppress(torch.linalg.LinAlgError), threads_for(cloud.numel()):
                cloud = self._rechart(kernel, state, cloud, final=final)
        self._rehearse(kernel, cloud, last=final)
        self.on_trial = final
        if final:
            self.scores.begin_trial()
            self._guard(kernel, state)
        else:
            kernel.held.fill_(math.inf)
            kernel.reach.mul_(1.5).clamp_(max=1.0)
            kernel._set_shares(
                0.5 if self.scores.walk_is_better else 0.1, 0.05, 0.25 * self._daring
            )
            self.scores.fade()

    def _rechart(
        self, kernel: Dynamics, state: State, cloud: Tensor, *, final: bool
    ) -> Tensor | None:
        """Fit again in better coordinates, if there are any, and return the typical points."""
        if not self.learner.rechart(cloud, state.beta[0], kernel.shear):
            return cloud
        kernel.shear, kernel.jumps.useful = Shear(cloud), False
        kernel.scale.fill_(2.38 / math.sqrt(cloud.shape[1]))
        kernel.reach.fill_(1.0)
        moved = self.learner.fit(state, _RECENT, self.bias, final=final)
        if moved is not None:
            self._set_shape(kernel, shrunk_covariance(moved))
            self.moments.restart(moved, kernel.scale_tril)
        return moved

    def _rehearse(self, kernel: Dynamics, cloud: Tensor | None, *, last: bool = False) -> None:
        """Tune trajectories to a new fit. Where that fails, the last tuning is still valid."""
        moved = cloud is not None and self.learner.spread[: kernel.mass_root.shape[1]].all()
        if cloud is not None and moved and kernel.surrogate.fitted and not kernel.plain:
            miss = self.scores.miss(self.bias)
            with suppress(torch.linalg.LinAlgError), threads_for(cloud.numel()):
                tune_trajectories(kernel, cloud, miss)
                if last and miss < _COSTLY_MISS and len(kernel.shear.across):
                    tune_trajectories(kernel, surrogate_draws(kernel, cloud), miss)

    def refit(self, kernel: Dynamics, population: State) -> None:
        population = evened(kernel.surrogate._even(), population)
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
        climbing = not self.learner.calm or level - self.learner.level > self.learner.drift
        return (
            climbing or self._wants_points(overtime=True) or self.learner.ends_short(state.beta[0])
        )

    def finish(self, kernel: Dynamics, state: State) -> None:
        if self.learner.last_fit and self.scores.walk_is_better and kernel.adaptation == "warmup":
            kernel.num_leaps = 0
            return
        fresh = self.learner.seen - self.learner.last_fit
        # A fit that no evaluation will test is a risk, so there is one only for a good reason.
        overdue = fresh > max(3 * _TRIAL, 0.12 * self.learner.spent)
        if self.learner.last_fit and (overdue or (self.on_trial and self.scores.got_worse)):
            self._retune(kernel, state, final=True)
        self._guard(kernel, state)

    def _guard(self, kernel: Dynamics, state: State) -> None:
        """Share out the moves that rescue a stuck chain, in proportion to the fit's faults."""
        noise = math.sqrt(self.bias)
        # No walk frees a chain that a lucky estimate holds, so those are left alone.
        kernel.held.fill_(self.learner.large_shortfall(state.beta[0]) + HELD + 2 * noise)
        warmth = _WARMTH / max(self.learner.dim, _FEWEST_TO_WARM) * min(1.0, 2 * noise)
        # Warmth would move a funnel's mass far towards its mouth.
        kernel.warmth.fill_(0.0 if kernel.jumps.stretch.fitted else warmth)
        miss = 0.0 if self.learner.exact else self.scores.miss(self.bias, latest=True)
        guard = min(1.0, 0.1 + 4 * miss)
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
            self.scores.fade()
