"""Warm-up of KernelHMC: earlier runs' points, a random walk, rounds of learning, and a trial.

Each round evaluates a `design`, has the `Review` test the last fit on it, has the `Learner` fit
again, and then `tune`s the moves to the new fit.
"""

from contextlib import suppress

import torch
from torch import Tensor

from torchmc._core.state import Evaluate, Info, State, select, shift_ratio, take
from torchmc._core.stateful import keys
from torchmc._core.threads import threads_for
from torchmc._kernels.base import Phase
from torchmc._kernels.kernel_hmc.design import climbed, probing_step, share_out
from torchmc._kernels.kernel_hmc.dynamics import Dynamics
from torchmc._kernels.kernel_hmc.frontier import Frontier
from torchmc._kernels.kernel_hmc.review import Review
from torchmc._kernels.kernel_hmc.scoreboard import MixtureInfo, Scoreboard
from torchmc._kernels.kernel_hmc.tuning import steer, tune
from torchmc._kernels.walk import WalkAdapter
from torchmc._learn.covariance import shrunk_covariance
from torchmc._learn.emulated import OUTPUTS, EmulatedPosterior, emulator_for
from torchmc._learn.learner import FEWEST_TO_TEST, Learner
from torchmc._learn.recall import recall
from torchmc._learn.searching import Modes
from torchmc._spaces.space import Space
from torchmc._targets.costly import CostlyTarget
from torchmc._targets.density import Density

# The number of evaluations by which a last fit is judged, if that is a small part of warm-up.
_TRIAL = 128
# A round that adds a smaller share of the evaluations is not worth its fit.
_LEAST_ROUND = 0.12
# A refit mends most of a fit's stickiness, so only this much is worth a warning.
_ALARMING = 10.0


class SurrogateAdapter(WalkAdapter[Dynamics]):
    """Runs adaptive Metropolis until a first fit is possible, and then retunes after each fit.

    Attributes:
        followed: The number of steps seen after warm-up.
        started: Whether the archive has been consulted.
        on_trial: Whether the fit is meant to be the last, and is being tried on the real target.
    """

    _keys = keys("learner scores review followed started on_trial")
    _retired = "bias growing"
    followed: int
    started: bool
    on_trial: bool
    emulator: EmulatedPosterior | None = None
    archived: tuple[CostlyTarget, Space] | None = None

    def __init__(self, *, noisy: bool) -> None:
        super().__init__(dense=True, noisy=noisy)
        self._keep(followed=0, started=False, on_trial=False)

    def connect(self, kernel: Dynamics, density: Density) -> None:
        if isinstance(density.target, CostlyTarget) and density.target._reuses:
            self.archived = density.target, density.space
        if kernel._may_emulate and (emulator := emulator_for(density)) is not None:
            kernel.surrogate = vars(self)["emulator"] = emulator
            self.climbs = False  # trajectories on the emulator get there in fewer simulations

    def setup(self, kernel: Dynamics, state: State) -> None:
        super().setup(kernel, state)
        dim = kernel.mass_roots.shape[1]
        self.learner = Learner(kernel.surrogate, state, dim, frozen=kernel._frozen)
        self.scores = Scoreboard(state.position.device)
        self.review = Review(self.learner, self.scores, state)

    def begin_at(self, kernel: Dynamics, state: State, modes: Modes) -> None:
        flat, spans = modes.coordinates.flat, modes.coordinates.spans
        kernel.surrogate._begin(modes.centres, modes.roots, modes.heights, flat, spans)
        if self.learner.has_modes:  # their Gaussians are the first fit
            self.stage, self.review.growing = "walk", True
            self.learner.visited.append(state)
            self.learner.plan()
            self._tune(kernel, state.position.double())
            share_out(kernel, self.review, state, final=False)

    def step(
        self, kernel: Dynamics, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        learner = self.learner
        learner.bias, learner.noise = phase.noise_bias, phase.noise
        if not self.started and (recalled := self._recall(kernel, state, evaluate)):
            return recalled
        if self.emulator is not None:
            evaluate = self.emulator.recording(evaluate)
        if self.stage == "retreat":  # beside the heights of a funnel's neck, no other would count
            learner.forget()
        if self.searching:
            new, info = super().step(kernel, state, evaluate, phase)
            learner.evaluated.append(info.proposed)
            return new, info
        move = self._learning_step if kernel.num_leaps else super().step
        new, info = move(kernel, state, evaluate, phase)
        self._end_round_if_due(kernel, new, phase)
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

    def _learning_step(
        self, kernel: Dynamics, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        new, info = probing_step(kernel, self.learner, state, evaluate)
        self.update(kernel, state, new, shift_ratio(info, phase.noise_bias))
        self.review.frontier.note(new, info)
        if phase.progress < 0.7 and not self.learner.has_modes:
            new = climbed(kernel, new, info.proposed, phase.noise_bias)
        self._track_covariance(kernel, new, phase)
        return new, info

    def update(self, kernel: Dynamics, old: State, new: State, info: Info) -> None:
        self.learner.evaluated.append(info.proposed)
        self.learner.visited.append(new)
        if isinstance(info, MixtureInfo):
            steer(kernel, self.scores, old, info, self.control.target, 1 / (1 + self.followed))
        else:
            super().update(kernel, old, new, info)

    def _end_round_if_due(self, kernel: Dynamics, state: State, phase: Phase) -> None:
        learner, review, count = self.learner, self.review, len(state.position)
        planned = phase.num_steps * count
        trial = max(count, min(_TRIAL, planned // 16))
        spare = (1 - phase.progress) * planned - 2 * trial
        if not learner.last_fit:
            if self.emulator is not None or learner.can_fit(phase.progress):
                self._retune(kernel, state, final=False)
        elif self.on_trial:
            if learner.fresh >= trial:
                self._end_trial(kernel, state)
        elif spare <= 0:
            if learner.fresh > 2 * trial:
                review.test(state.beta[0])
                self._retune(kernel, state, final=True)
        elif learner.seen >= learner.next_fit and spare > _LEAST_ROUND * learner.spent:
            self._end_round(kernel, state, planned // (1 + phase.doubled), planned)

    def _end_round(self, kernel: Dynamics, state: State, first_plan: int, plan: int) -> None:
        learner, review = self.learner, self.review
        review.test(state.beta[0])
        if review.exact and learner.has_true_form and not review.growing:
            self.done = True
            learner.plan()
            self._tune(kernel, learner.recent_states(state.beta[0])[0][-_TRIAL:, : learner.dim])
        else:
            enough = review.has_learned_enough(first_plan, emulated=self.emulator is not None)
            self._retune(kernel, state, final=enough and learner.useful >= plan / 5)

    def _end_trial(self, kernel: Dynamics, state: State) -> None:
        """Learning goes on if moves have got worse, or a chain has gone where the fit holds it."""
        self.review.test(state.beta[0])
        failed = self.scores.got_worse or self.review.wants_overtime
        if not failed and kernel.held.isfinite():
            shortfalls = state.log_prob - kernel.surrogate._log_density(kernel._points(state))
            failed = bool((shortfalls > kernel.held).any())
        self.on_trial, self.done = False, not failed
        share_out(kernel, self.review, state, final=False)

    def _retune(self, kernel: Dynamics, state: State, *, final: bool) -> None:
        self._tune(kernel, self.learner.advance(state, final=final))
        self.on_trial, self.review.frontier = final, Frontier(state)
        share_out(kernel, self.review, state, final=final)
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
                growing = tune(kernel, cloud, self.review.miss())
                self.review.growing = growing and self.learner.on_values

    def refit(self, kernel: Dynamics, population: State) -> None:
        super().refit(kernel, population)
        self.stage, self.learner.visited.total = "walk", 0
        self.learner.visited.append(population)
        self._tune(kernel, self.learner.fit(population, len(population.position), final=True))
        kernel.reach.mul_(2).clamp_(max=1.0)
        kernel._set_shares(0.5 if self.scores.walk_is_better else 0.05, 0.02, 0.02)
        self.scores.fade()

    def still_arriving(self, state: State) -> bool:
        return self.learner.last_fit > 0 and (
            self.review.wants_overtime or self.learner.has_risen(state)
        )

    def finish(self, kernel: Dynamics, state: State) -> None:
        learner, review = self.learner, self.review
        if learner.last_fit and self.scores.walk_is_better and kernel.adaptation == "warmup":
            kernel.num_leaps = 0
            return
        # A fit that no evaluation will test is a risk, so there is one only for a good reason.
        overdue = learner.fresh > max(3 * _TRIAL, _LEAST_ROUND * learner.spent) and not review.exact
        if (overdue or self.scores.got_worse) if learner.last_fit else learner.can_fit(1.0):
            self._retune(kernel, state, final=True)
        share_out(kernel, review, state, final=True)
        kernel.unexplored = review.growing or review.stickiness > _ALARMING

    def follow(self, kernel: Dynamics, old: State, new: State, info: Info) -> None:
        self.followed += 1
        self.update(kernel, old, new, shift_ratio(info, self.learner.bias))
        # The chance of a refit falls to zero, which the chain needs to converge, but its sum grows
        # without bound, so learning never ends.
        due = torch.rand(()) < 3 / (self.followed + 100)
        if due and self.learner.fresh >= FEWEST_TO_TEST:
            self._retune(kernel, new, final=True)
            self.scores.fade()
