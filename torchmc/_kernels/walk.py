"""What the random walks share, and the warm-up of their scale and shape."""

import math
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal

from torchmc._core.checks import check_memory
from torchmc._core.state import CONTEXT, Evaluate, Info, State
from torchmc._core.stateful import keys
from torchmc._kernels.base import Adapter, Phase
from torchmc._kernels.metropolis import MetropolisHastings
from torchmc._learn.ascent import Ascent
from torchmc._learn.covariance import RunningMoments, cholesky_or, shrunk_covariance
from torchmc._learn.scale import AcceptanceControl, optimal_acceptance
from torchmc._learn.scale_search import ScaleSearch, guess_scales
from torchmc._learn.stragglers import regroup
from torchmc._targets.density import Traits


class Walk(MetropolisHastings):
    """A kernel that steps by `scale * scale_tril @ noise`, at least until it has learned more."""

    _keys = keys("scale scale_tril")
    _symmetric = True
    scale: Tensor
    scale_tril: Tensor

    def _bind(self, traits: Traits) -> None:
        super()._bind(traits)
        dim, remedy = traits.space.dim, "Use HMC or MALA, or update blocks with Gibbs."
        size = 64 * dim**2  # about eight D x D matrices at a time
        check_memory(f"A random walk in {dim:,} dimensions", size, traits.space.device, remedy)

    def setup(self, state: State) -> None:
        position = state.position
        self._keep(
            scale=position.new_full((), 2.38 / math.sqrt(position.shape[1])),
            scale_tril=torch.diag(guess_scales(position)),
        )

    def proposal(self, state: State) -> Distribution:
        self._setup_if_new(state)
        return MultivariateNormal(
            state.position, scale_tril=self.scale * self.scale_tril, validate_args=False
        )


W = TypeVar("W", bound=Walk)


class WalkAdapter(Adapter[W]):
    """Finds each coordinate's size, climbs if the start is poor, and then follows the covariance.

    Args:
        dense: Whether to learn correlations, or only each coordinate's spread.
        noisy: Whether the target's values are estimates.
    """

    _keys = keys("count stage start start_height search ascent moments control")
    # Whether a poor start is left by finite differences.
    climbs = True
    count: int
    stage: str
    start: Tensor
    start_height: float

    def __init__(self, *, dense: bool, noisy: bool) -> None:
        super().__init__()
        self.dense, self.noisy = dense, noisy
        self._keep(count=0, stage="scales")

    def setup(self, kernel: W, state: State) -> None:
        height, leader = state.log_prob.max(0)
        self._keep(start=state.position[leader].double(), start_height=height.item())
        self.search = ScaleSearch(state, noisy=self.noisy)
        self.ascent = Ascent(state, noisy=self.noisy)
        self.moments = RunningMoments(state.position, kernel.scale_tril)
        self.control = AcceptanceControl(optimal_acceptance(state.position.shape[1]))

    @property
    def searching(self) -> bool:
        """Whether the chains are still probing, rather than walking."""
        return self.stage != "walk"

    def step(self, kernel: W, state: State, evaluate: Evaluate, phase: Phase) -> tuple[State, Info]:
        if self.searching:
            return self._search_step(kernel, state, evaluate, phase)
        new, info = super().step(kernel, state, evaluate, phase)
        self._track_covariance(kernel, new, phase)
        if phase.progress < 0.7 and self.count % (10 * new.position.shape[1]) == 0:
            new = regroup(new, phase.noise_bias)
        return new, info

    def _search_step(
        self, kernel: W, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        if self.stage == "scales":
            new, info = self.search.step(state, evaluate)
            kernel.scale_tril.copy_(self.search.scales.diag())
            if self.search.done or (phase.progress > 0.2 and not self.search.halfway):
                # The values that a Gibbs block sees change under it, so it cannot be climbed.
                climb = self.climbs and self.search.far and CONTEXT not in new.extras
                self.stage = "ascent" if climb else "walk"
                root = self.search.scales.diag().double()
                self.ascent.begin(new, root)
                self.ascent.waypoint.passed(self.start, self.start_height, root)
        elif self.stage == "retreat":
            new, self.stage = self.ascent.waypoint.revisit(state, evaluate), "walk"
            info = Info(new.log_prob != state.log_prob, new.log_prob - state.log_prob, new)
        else:
            new, info = self.ascent.step(state, evaluate)
            if self.ascent.done or self.ascent.waypoint.hopeless or phase.progress > 0.5:
                overshot = self.ascent.waypoint.overshot
                self.stage = "retreat" if overshot else "walk"
                root = self.ascent.waypoint.root if overshot else self.ascent.basis
                self._set_shape(kernel, root @ root.T)
        if not self.searching:
            self.moments.restart(new.position, kernel.scale_tril)
        return new, info

    def _track_covariance(self, kernel: W, state: State, phase: Phase) -> None:
        self.count += 1
        num_chains, dim = state.position.shape
        # The first half forgets the approach to the typical set quickly; the second averages.
        # A walk needs of the order of D^2 moves to see a covariance, so the start counts as such.
        speed = 6.0 if phase.progress < 0.5 else 2.0
        delay = 30 + 10 * (dim * dim if self.dense else dim) / num_chains
        self.moments.update(state.position, speed / (self.count + delay))
        if self.count % math.ceil(dim / 10) == 0:
            self._set_shape(kernel, self.moments.covariance)

    def update(self, kernel: W, old: State, new: State, info: Info) -> None:
        kernel.scale.mul_(self.control.factor(info.accept_prob))
        if self.noisy:  # a chain held by a lucky estimate accepts nothing, however short the step
            kernel.scale.clamp_(min=old.position.shape[1] ** -2.0)

    def refit(self, kernel: W, population: State) -> None:
        self._set_shape(kernel, shrunk_covariance(population.position))
        self.control.count = min(self.control.count, 10)

    def _set_shape(self, kernel: W, covariance: Tensor) -> None:
        shape = covariance if self.dense else covariance.diag().diag()
        kernel.scale_tril.copy_(cholesky_or(shape, kernel.scale_tril))
