"""Warm-up of a random walk's scale and shape."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmc._adapt.ascent import Ascent
from torchmc._adapt.base import Adapter, Phase
from torchmc._adapt.covariance import RunningMoments, cholesky_or, shrunk_covariance
from torchmc._adapt.scale import AcceptanceControl, optimal_acceptance
from torchmc._adapt.scale_search import ScaleSearch
from torchmc._adapt.stragglers import regroup
from torchmc._checks import check_memory
from torchmc._state import CONTEXT, Evaluate, Info, State


def check_walk_size(dim: int, device: torch.device) -> None:
    """Refuse a walk whose D x D matrices, about eight at a time, cannot fit in memory."""
    remedy = "Use HMC or MALA, or update blocks with Gibbs."
    check_memory(f"A random walk in {dim:,} dimensions", 64 * dim**2, device, remedy)


class WalkAdapter(Adapter):
    """Tunes a kernel that steps by `scale * scale_tril @ noise`.

    It finds each coordinate's size, climbs if the start is poor, and then follows the running
    covariance.

    Args:
        dense: Whether to learn correlations, or only each coordinate's spread.
        noisy: Whether the target's values are estimates.
    """

    count: int
    stage: str

    def __init__(self, *, dense: bool, noisy: bool) -> None:
        super().__init__()
        self.dense, self.noisy = dense, noisy
        self._keep(count=0, stage="scales")

    def setup(self, kernel: Any, state: State) -> None:
        self.search = ScaleSearch(state, noisy=self.noisy)
        self.ascent = Ascent(state, noisy=self.noisy)
        self.moments = RunningMoments(state.position, kernel.scale_tril)
        self.control = AcceptanceControl(optimal_acceptance(state.position.shape[1]))

    @property
    def searching(self) -> bool:
        """Whether the chains are still probing, rather than walking."""
        return self.stage != "walk"

    def step(
        self, kernel: Any, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        if self.searching:
            return self._search_step(kernel, state, evaluate, phase)
        new, info = super().step(kernel, state, evaluate, phase)
        self._track_covariance(kernel, new, phase)
        if phase.progress < 0.7 and self.count % (10 * new.position.shape[1]) == 0:
            new = regroup(new, phase.noise_bias)
        return new, info

    def _search_step(
        self, kernel: Any, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        if self.stage == "scales":
            new, info = self.search.step(state, evaluate)
            kernel.scale_tril.copy_(self.search.scales.diag())
            if self.search.done or (phase.progress > 0.2 and not self.search.halfway):
                # The values that a Gibbs block sees change under it, so it cannot be climbed.
                self.stage = "ascent" if self.search.far and CONTEXT not in new.extras else "walk"
                self.ascent.begin(new, self.search.scales)
        else:
            new, info = self.ascent.step(state, evaluate)
            if self.ascent.done or phase.progress > 0.5:
                self.stage = "walk"
                self._set_shape(kernel, self.ascent.basis @ self.ascent.basis.T)
        if not self.searching:
            self.moments.restart(new.position, kernel.scale_tril)
        return new, info

    def _track_covariance(self, kernel: Any, state: State, phase: Phase) -> None:
        self.count += 1
        num_chains, dim = state.position.shape
        # The first half forgets the approach to the typical set quickly; the second averages.
        # A walk needs of the order of D^2 moves to see a covariance, so the start counts as such.
        speed = 6.0 if phase.progress < 0.5 else 2.0
        delay = 30 + 10 * (dim * dim if self.dense else dim) / num_chains
        self.moments.update(state.position, speed / (self.count + delay))
        if self.count % math.ceil(dim / 10) == 0:
            self._set_shape(kernel, self.moments.covariance)

    def update(self, kernel: Any, old: State, new: State, info: Info) -> None:
        kernel.scale.mul_(self.control.factor(info.accept_prob))
        if self.noisy:  # a chain held by a lucky estimate accepts nothing, however short the step
            kernel.scale.clamp_(min=old.position.shape[1] ** -2.0)

    def refit(self, kernel: Any, population: State) -> None:
        self._set_shape(kernel, shrunk_covariance(population.position))
        self.control.count = min(self.control.count, 10)

    def _set_shape(self, kernel: Any, covariance: Tensor) -> None:
        shape = covariance if self.dense else covariance.diag().diag()
        kernel.scale_tril.copy_(cholesky_or(shape, kernel.scale_tril))
