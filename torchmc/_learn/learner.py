"""Keeping a surrogate fitted to a run's evaluations: what to train on, and when to refit."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchmc._core.state import State, take
from torchmc._core.stateful import Stateful, keys
from torchmc._learn.history import History
from torchmc.surrogates._base import Surrogate
from torchmc.surrogates._values.cloud import depths_below, quadratic_size

# For a Gaussian, this share of the draws lies about one unit of `depths_below` down.
_DEEPEST_SHARE = 0.025
# A shortfall is large if this share of so many states have a larger, through noise or a rough fit.
_RARE_SHARE, _RECENT_STATES = 0.1, 500
# The factors by which the points grow from fit to fit.
_ROUND, _SHORT_ROUND = 1.35, 1.15
# A fit is exact if it foresees nearly all of so many values to within this many nats.
FEWEST_TO_TEST, EXACT = 100, 0.01


def history_size(dim: int) -> int:
    """How many evaluations a fit can draw on."""
    size = quadratic_size(dim)
    return max(6000, min(20 * size, 12_000), 2 * size)


def _without_repeats(points: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Trajectories that get nowhere propose their starts, which would pass for a tiny cloud."""
    order, new = values.argsort(stable=True), torch.ones_like(values, dtype=torch.bool)
    new[order[1:]] = (points[order[1:]] != points[order[:-1]]).any(1)
    return points[new], values[new]


class Learner(Stateful):
    """Records proposals and states, and refits a surrogate to them at growing gaps.

    Args:
        dim: The number of coordinates that the surrogate sees.
        frozen: Whether the surrogate came fitted, and is to be left as it is.

    Attributes:
        evaluated: Every proposal, with its value.
        visited: The chains' states.
        level: The typical log density at the last fit.
        span: How far below that level the draws reach: far, in a funnel or in heavy tails.
        noise: The standard deviation of the values, if it has been measured.
        bias: What that noise takes from the log acceptance ratio.
        calm: The number of fits since the level last moved.
        recalled: How many of the evaluations came from earlier runs.
        remote: How many of those lie far from this run's typical set.
    """

    _keys = keys("evaluated visited level span noise bias calm last_fit next_fit recalled remote")
    _retired = "exact stickiness"
    surrogate: Surrogate
    level: float
    span: float
    noise: float
    bias: float
    calm: int
    last_fit: int
    next_fit: int
    recalled: int
    remote: int

    def __init__(self, surrogate: Surrogate, state: State, dim: int, *, frozen: bool) -> None:
        super().__init__()
        # Its owner saves the surrogate; as a submodule it would be saved twice.
        vars(self)["surrogate"] = surrogate
        self.dim, self.frozen = dim, frozen
        self.on_values = surrogate.uses_values and not frozen
        self.evaluated, self.visited = (History(state, history_size(dim)) for _ in range(2))
        self.evaluated.append(state)
        self._keep(level=-math.inf, span=0.0, noise=0.0, calm=0, last_fit=0, next_fit=0)
        self._keep(recalled=0, remote=0, bias=0.0)

    @property
    def seen(self) -> int:
        return self.evaluated.total

    @property
    def spent(self) -> int:
        """How many of the evaluations are this run's."""
        return self.seen - self.recalled

    @property
    def fresh(self) -> int:
        """How many the last fit has not seen."""
        return self.seen - self.last_fit

    @property
    def useful(self) -> int:
        return self.seen - self.remote

    @property
    def drift(self) -> float:
        """A change in the typical log density that is more than chance."""
        return 1 + math.sqrt(self.dim) / 2 + self.span / 4

    @property
    def has_modes(self) -> bool:
        """Whether the surrogate has several, whose levels have nothing to do with each other."""
        return len(self.surrogate._components()) > 1

    @property
    def has_true_form(self) -> bool:
        """Whether the fit's errors are no more than rounding."""
        return self.surrogate.error < EXACT / 100

    def typical_level(self, beta: Tensor, recent: int) -> float:
        """The median log density of the last `recent` states, less what noise adds to it."""
        return self.visited.latest(beta, recent)[1].median().item() - self.bias

    def take_over(self, known: State, *, noisy: bool) -> State:
        """Add evaluations of earlier runs, and return those that look typical."""
        known = replace(known, extras={})
        self.evaluated.append(known)
        # A typical point lies D / 2 below the peak, and the best estimate is a lucky one.
        gap = self.dim / 2 + 2 * self.drift + 3 * noisy
        typical = take(known, known.log_prob > known.log_prob.max() - gap)
        self.recalled = len(known.position)
        self.remote = self.recalled - len(typical.position)
        return typical

    def forget(self) -> None:
        """Drop all evaluations, before the first fit."""
        self.evaluated.total = self.recalled = self.remote = 0

    def can_fit(self, progress: float) -> bool:
        enough = len(self.visited) >= min(1.3 * quadratic_size(self.dim), 5 * self.dim) + 10
        # Values are true wherever they were taken, but draws only once the chains have settled.
        return enough and (self.on_values or progress > 0.3)

    def has_risen(self, state: State) -> bool:
        """Whether the chains have climbed since the last fit."""
        level = self.typical_level(state.beta[0], max(len(state.position), 100))
        return level - self.level > self.drift and not self.has_modes

    def recent_states(self, beta: Tensor) -> tuple[Tensor, Tensor]:
        return self.visited.latest(beta, _RECENT_STATES)

    def large_shortfall(self, beta: Tensor) -> float:
        """A log density less its fit that few recent states exceed; inf if it fits no values."""
        if not (self.on_values and self.surrogate.fitted and len(self.visited)):
            return math.inf
        points, values = self.recent_states(beta)
        shortfalls = values - self.surrogate._log_density(points)
        return shortfalls.nanquantile(1 - _RARE_SHARE).nan_to_num(math.inf).item()

    def typical(self, beta: Tensor) -> tuple[Tensor, Tensor]:
        """The evaluations that lie about as high as draws do."""
        points, values = self.evaluated.latest(beta)
        rows = depths_below(self.level, values, self.dim, 1, self.span)[0] <= 1
        return points[rows], values[rows]

    def advance(self, state: State, *, final: bool) -> Tensor | None:
        """Refit during MCMC as `fit` does, and plan the next fit."""
        level = self.level
        recent = max(len(state.position), min(self.fresh, 1000) // 2, 10)
        if self.calm > 1:  # until then, low states may be on their way up
            values = self.visited.latest(state.beta[0], max(recent, self.spent // 3))[1]
            self.span = (values.median() - values.quantile(_DEEPEST_SHARE)).nan_to_num(0, 0).item()
        cloud = self.fit(state, recent, final=final)
        moved = abs(self.level - level) > self.drift and not self.has_modes
        self.calm = 0 if moved else self.calm + 1
        self.plan()
        return cloud

    def plan(self) -> None:
        """Take the fit as it is now for the last, and set when the next is due."""
        seen = self.seen
        # A fit reaches further by the round and not by the row, so rounds are short meanwhile.
        growth = _SHORT_ROUND if self.calm < 2 and seen < 2000 else _ROUND
        self.last_fit = seen
        self.next_fit = self.recalled + int(self.spent * (growth if self.on_values else 1.5))
        self.next_fit += self.dim
        first_dense = int(1.2 * quadratic_size(self.dim)) + 20 * self.dim
        if seen < first_dense:
            self.next_fit = min(self.next_fit, first_dense)
        if self.has_true_form:  # it only has to be tested
            self.next_fit = min(self.next_fit, seen + FEWEST_TO_TEST)

    def fit(self, state: State, recent: int, *, final: bool) -> Tensor | None:
        """Refit at the level of the last `recent` states, and return typical points `[N, dim]`.

        A history too degenerate to fit gives None, and leaves the last fit in force.
        """
        beta = state.beta[0]
        if self.has_modes:
            self.surrogate._merge(self.recent_states(beta)[0])
        self.level = self.typical_level(beta, recent)
        try:
            if self.on_values:
                return self._fit_values(beta, final=final)
            return self._fit_draws(beta, len(state.position))
        except torch.linalg.LinAlgError:
            return None
        finally:
            self.surrogate._noise = self.surrogate._span = 0.0

    def _fit_values(self, beta: Tensor, *, final: bool) -> Tensor:
        """Fit to all evaluations, and return recent typical points."""
        points, values = _without_repeats(*self.evaluated.latest(beta))
        depths = depths_below(self.level, values, self.dim, 4 * self.dim + 10, self.span)[0]
        cloud = points[depths <= 1]
        if len(cloud) < 3:
            return self.visited.latest(beta, 1)[0]
        # While it is still learning, the fit is encouraged to lead beyond the points seen.
        margin = 0.15 if final else 0.4 if self.calm else 1.0
        # `bias` grows to the variance of the noise only as chains get lucky.
        self.surrogate._noise = max(math.sqrt(self.bias), self.noise)
        self.surrogate._span = self.span
        self.surrogate.refit(points, values, level=self.level, margin=margin)
        cloud = cloud[-max(min(len(cloud) // 2, 1500), 10 * self.dim + 20) :]
        if final and self.surrogate.fitted:
            self.surrogate._polish(cloud)
        return cloud

    def _fit_draws(self, beta: Tensor, num_chains: int) -> Tensor:
        """Fit to the chains' states but for the earliest, and return them."""
        num_steps = max(1, min(3 * self.visited.total // 4, len(self.visited)) // num_chains)
        cloud, values = self.visited.latest(beta, num_steps * num_chains)
        cloud = cloud[:, : self.dim]
        if not self.frozen and len(cloud.unique(dim=0)) >= 10:
            chain = torch.arange(len(cloud), device=cloud.device) % num_chains
            order = chain.argsort(stable=True)
            self.surrogate.refit(cloud[order], values[order])
        return cloud
