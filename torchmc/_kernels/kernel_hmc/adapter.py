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
from torchmc._learn.history import History
from torchmc._learn.stragglers import regroup
from torchmc._state import Evaluate, Info, State, select, shift_ratio
from torchmc.surrogates._values.cloud import depths_below, quadratic_size

_SCOUT_SHARE = 0.2
# With a poor surrogate a move is a random walk on its error, and has the same best acceptance.
# It is given as a share of that of short moves, since on a rough target no length reaches it.
_LEAST_ACCEPTANCE = 0.3


def history_size(dim: int) -> int:
    """How many evaluations a fit can draw on."""
    return max(6000, 2 * quadratic_size(dim))


def _drift(dim: int) -> float:
    """A change in the typical log density that is more than chance."""
    return 1 + math.sqrt(dim) / 2


class SurrogateAdapter(WalkAdapter[Dynamics]):
    """Runs adaptive Metropolis until a first fit is possible, and then refits at growing gaps.

    Attributes:
        evaluated: Every proposal, with its value.
        visited: The chains' states.
        level: The typical log density at the last fit.
        calm: The number of fits since the level last moved.
        settled: The number of fits since the `spread` of typical points last grew.
    """

    level: float
    calm: int
    settled: int
    spread: Tensor
    bias: float
    last_fit: int
    next_fit: int
    followed: int
    exact: bool

    def __init__(self, *, noisy: bool) -> None:
        super().__init__(dense=True, noisy=noisy)
        self._keep(level=-math.inf, calm=0, settled=0, bias=0.0, last_fit=0, next_fit=0, followed=0)
        self._keep(exact=False)

    def setup(self, kernel: Dynamics, state: State) -> None:
        super().setup(kernel, state)
        capacity = history_size(len(kernel.mass_root))
        self.evaluated, self.visited = History(state, capacity), History(state, capacity)
        self.evaluated.append(state)
        self._keep(spread=kernel.mass_root.new_zeros(len(kernel.mass_root)))
        self.scores = Scoreboard(state.position.device)

    def step(
        self, kernel: Dynamics, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        self.bias = phase.noise_bias
        if self.searching:
            new, info = super().step(kernel, state, evaluate, phase)
            self.evaluated.append(info.proposed)
            return new, info
        if kernel.num_leaps:
            new, info = self._hamiltonian_step(kernel, state, evaluate, phase)
        else:
            new, info = super().step(kernel, state, evaluate, phase)
        seen, planned = self.evaluated.total, phase.num_steps * len(state.position)
        if not self.last_fit:
            if self._can_fit(kernel, phase.progress):
                self._retune(kernel, new, final=False)
        elif seen >= self.next_fit and (1 - phase.progress) * planned > 0.12 * seen:
            self.exact = self._is_exact(kernel, new)
            enough = self.exact or self._has_learned_enough(seen, planned)
            self.done = enough and seen >= 0.2 * planned
            self._retune(kernel, new, final=self.done)
        return new, info

    def _hamiltonian_step(
        self, kernel: Dynamics, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        scouting = self.calm and kernel._learns_values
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
        self.evaluated.append(info.proposed)
        self.visited.append(new)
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

    def _can_fit(self, kernel: Dynamics, progress: float) -> bool:
        dim = len(kernel.mass_root)
        enough = len(self.visited) >= min(1.3 * quadratic_size(dim), 5 * dim) + 10
        # Values are true wherever they were taken, but draws only once the chains have settled.
        return enough and (kernel._learns_values or progress > 0.3)

    def _is_exact(self, kernel: Dynamics, state: State) -> bool:
        """Whether the last fit foresaw nearly every value since, as it does for a Gaussian."""
        fresh = self.evaluated.total - self.last_fit
        if not (kernel._learns_values and kernel.surrogate.fitted) or fresh < 100:
            return False
        points, values = self.evaluated.latest(state.beta[0], fresh)
        residuals = values - kernel.surrogate._log_density(points)
        return bool(((residuals - residuals.median()).abs() < 0.01).double().mean() > 0.95)

    def _has_learned_enough(self, seen: int, planned: int) -> bool:
        """Whether the next round of learning would cost more draws than it is likely to save.

        A run is taken to be four times its planned warm-up, and a round to win back a part of the
        moves that are still rejected.
        """
        if min(self.calm, self.settled) < 2:
            return False
        return 0.4 * self.scores.miss(self.bias) < 0.35 * seen / max(4 * planned - seen, 1)

    def _retune(self, kernel: Dynamics, state: State, *, final: bool) -> None:
        """Refit during MCMC, and plan the next fit."""
        count, dim = len(state.position), len(kernel.mass_root)
        seen, level, spread = self.evaluated.total, self.level, self.spread
        self._fit(kernel, state, max(count, min(seen - self.last_fit, 1000) // 2, 10), final=final)
        self.calm = 0 if abs(self.level - level) > _drift(dim) else self.calm + 1
        self.settled = self.settled + 1 if (self.spread < 1.2 * spread).all() else 0
        growth = 1.12 if self.calm < 2 and seen < 2000 else 1.35
        self.last_fit = seen
        self.next_fit = int(seen * (growth if kernel._learns_values else 1.5)) + dim
        first_dense = int(1.2 * quadratic_size(dim)) + 20 * dim
        if seen < first_dense:
            self.next_fit = min(self.next_fit, first_dense)
        if not final:
            kernel.reach.mul_(1.5).clamp_(max=1.0)
            kernel._set_shares(
                0.5 if self.scores.walk_is_better else 0.1, 0.05, 0.25 * self._daring
            )
            self.scores.fade()

    def _fit(self, kernel: Dynamics, state: State, recent: int, *, final: bool) -> None:
        """Refit the surrogate and tune to it. The last `recent` states set the typical level."""
        beta = state.beta[0]
        self.level = self.visited.latest(beta, recent)[1].median().item() - self.bias
        # A history too degenerate to fit leaves the last tuning in force, which is still valid.
        with suppress(torch.linalg.LinAlgError):
            if kernel._learns_values:
                cloud = self._fit_values(kernel, beta, final=final)
            else:
                cloud = self._fit_draws(kernel, beta, len(state.position))
            self.spread = cloud.std(0, correction=0)
            moved = self.spread[: state.position.shape[1]].all()
            if moved and kernel.surrogate.fitted and not kernel.plain:
                tune_trajectories(kernel, cloud)

    def _fit_values(self, kernel: Dynamics, beta: Tensor, *, final: bool) -> Tensor:
        """Fit to all evaluations, and return recent typical points."""
        points, values = self.evaluated.latest(beta)
        dim = points.shape[1]
        # While it is still learning, the fit is encouraged to lead beyond the points seen.
        margin = 0.15 if final else 0.4 if self.calm else 1.0
        cloud = points[depths_below(self.level, values, dim, 4 * dim + 10)[0] <= 1]
        if len(cloud) < 3:
            return self.visited.latest(beta, 1)[0]
        kernel.surrogate._refit(points, values, self.level, margin=margin)
        return cloud[-max(min(len(cloud) // 2, 1500), 10 * dim + 20) :]

    def _fit_draws(self, kernel: Dynamics, beta: Tensor, num_chains: int) -> Tensor:
        """Fit to the chains' states but for the earliest, and return them."""
        num_steps = max(1, min(3 * self.visited.total // 4, len(self.visited)) // num_chains)
        cloud = self.visited.latest(beta, num_steps * num_chains)[0][:, : len(kernel.mass_root)]
        if not kernel._frozen and len(cloud.unique(dim=0)) >= 10:
            by_chain = (torch.arange(len(cloud), device=cloud.device) % num_chains).argsort(
                stable=True
            )
            kernel.surrogate.fit(cloud[by_chain])
        return cloud

    def refit(self, kernel: Dynamics, population: State) -> None:
        super().refit(kernel, population)
        self.stage = "walk"
        self.visited.total = 0
        self.visited.append(population)
        self._fit(kernel, population, len(population.position), final=True)
        kernel.reach.mul_(2).clamp_(max=1.0)
        kernel._set_shares(0.5 if self.scores.walk_is_better else 0.05, 0.02, 0.02)
        self.scores.fade()

    def still_arriving(self, state: State) -> bool:
        if not self.last_fit:
            return False
        level = self.visited.latest(state.beta[0], max(len(state.position), 100))[1].median()
        rise = level.item() - self.bias - self.level
        return not self.calm or rise > _drift(state.position.shape[1])

    def finish(self, kernel: Dynamics, state: State) -> None:
        if self.last_fit and self.scores.walk_is_better and kernel.adaptation == "warmup":
            kernel.num_leaps = 0
            return
        if 0 < self.last_fit < self.evaluated.total:
            self._retune(kernel, state, final=True)
        self._guard(kernel)

    def _guard(self, kernel: Dynamics) -> None:
        """Share out the moves that rescue a stuck chain, in proportion to the fit's faults."""
        guard = 0.1 if self.exact else min(1.0, 0.1 + 4 * self.scores.miss(self.bias))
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
        if due and self.evaluated.total >= self.last_fit + 100:
            self._retune(kernel, new, final=True)
            self._guard(kernel)
            self.scores.fade()
