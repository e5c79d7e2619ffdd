"""Keeping a surrogate fitted to a run's evaluations: what to train on, and when to refit."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchmc._learn.charting import better_chart, missed_slopes
from torchmc._learn.crowd import beyond_crowd
from torchmc._learn.frontier import FEWEST_FOR_ENDS, beyond_frontier, has_open_end
from torchmc._learn.history import History
from torchmc._learn.shear import Shear
from torchmc._state import State, take
from torchmc._stateful import Stateful, keys
from torchmc.surrogates._base import Surrogate
from torchmc.surrogates._values.cloud import depths_below, quadratic_size
from torchmc.surrogates._values.regression import ValueRegression
from torchmc.surrogates._values.trained import FEWEST_TO_TRAIN

# A fit that is too low by this many nats is looked into, at up to this many points.
_SURPRISE, _MAX_SURPRISES = 0.3, 8
# The log of the steps after which random walks have freed a chain, however low the fit is.
_LONGEST_STAY = 4.0
# Beyond this stickiness, scouts are still finding mass that the fit knew nothing of.
_UNEXPLORED = 1.0
# Noise hides all but gross faults, so one quiet round proves little. This share of the stickiness
# outlasts it, and a bound lets the third such round end the search.
_LINGERS, _MOST_REMEMBERED = 1 / 3, 16.0
# For a Gaussian, this share of the draws lies about one unit of `depths_below` down.
_DEEPEST_SHARE = 0.025
# A shortfall is large if this share of so many states have a larger, through noise or a rough fit.
_RARE_SHARE, _RECENT_STATES = 0.1, 500
# The relative change in a point that has been through a change of coordinates and back.
_ROUNDING = 1e-13
# Outposts are worked out at least so many at a time, since that takes a look at every point.
_STOCK = 16
# The factors by which the points grow from fit to fit. Training is slow, and learns little from
# fewer new ones than so many for each coefficient of a quadratic.
_ROUND, _SHORT_ROUND = 1.35, 1.12
_FEWEST_NEW = 1.5
# A fit with a smaller error, in nats, has found a funnel's true form, which holds all along it.
_TRUE_FORM = 0.005
# It is given so many points for each coefficient of a quadratic to find that form.
_POINTS_TO_CHART = 6


def history_size(dim: int) -> int:
    """How many evaluations a fit can draw on."""
    size = quadratic_size(dim)
    return max(6000, min(20 * size, 12_000), 2 * size)


def _without_repeats(points: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Trajectories that get nowhere propose their starts, which would pass for a tiny cloud."""
    order, new = values.argsort(stable=True), torch.ones_like(values, dtype=torch.bool)
    ranked = points[order]
    new[order[1:]] = ~ranked[1:].isclose(ranked[:-1], rtol=_ROUNDING, atol=0).all(1)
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
        calm: The number of fits since the level last moved.
        settled: The number of fits since the `spread` of typical points last grew.
        recalled: How many of the evaluations came from earlier runs.
        remote: How many of those lie far from this run's typical set.
        exact: Whether the last fit but one foresaw nearly every value, as for a Gaussian.
        surprises: Typical points `[N, dim]` at which that fit proved much too low.
        stickiness: Roughly the share of its steps that a chain would spend held at such points.
        stock: Outposts `[N, dim]` that have yet to be tried.
    """

    _keys = keys(
        "evaluated visited level calm settled spread last_fit next_fit exact recalled remote",
        "surprises stickiness span noise stock",
    )
    surrogate: Surrogate
    level: float
    calm: int
    settled: int
    spread: Tensor
    last_fit: int
    next_fit: int
    exact: bool
    recalled: int
    remote: int
    surprises: Tensor
    stickiness: float
    span: float
    noise: float
    stock: Tensor

    def __init__(self, surrogate: Surrogate, state: State, dim: int, *, frozen: bool) -> None:
        super().__init__()
        # Its owner saves the surrogate; as a submodule it would be saved twice.
        vars(self)["surrogate"] = surrogate
        self.dim, self.frozen = dim, frozen
        self.on_values = surrogate.uses_values and not frozen
        self.evaluated, self.visited = (History(state, history_size(dim)) for _ in range(2))
        self.evaluated.append(state)
        self._keep(level=-math.inf, calm=0, settled=0, last_fit=0, next_fit=0, exact=False)
        self._keep(recalled=0, remote=0, spread=self.visited.rows.new_zeros(dim))
        self._keep(surprises=self.visited.rows.new_zeros(0, dim), stickiness=0.0, span=0.0)
        self._keep(noise=0.0, stock=self.visited.rows.new_zeros(0, dim))

    @property
    def seen(self) -> int:
        return self.evaluated.total

    @property
    def spent(self) -> int:
        """How many of the evaluations are this run's."""
        return self.seen - self.recalled

    @property
    def useful(self) -> int:
        return self.seen - self.remote

    @property
    def drift(self) -> float:
        """A change in the typical log density that is more than chance."""
        return 1 + math.sqrt(self.dim) / 2

    @property
    def blur(self) -> float:
        """The sd of the noise up to 1, and 0 until it is measured."""
        return min(1.0, self.noise) if self.noise > 0 else 0.0

    @property
    def is_exploring(self) -> bool:
        return self.stickiness > _UNEXPLORED

    def typical_level(self, beta: Tensor, recent: int, bias: float) -> float:
        """The median log density of the last `recent` states, less what noise adds to it."""
        return self.visited.latest(beta, recent)[1].median().item() - bias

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

    def test(self, beta: Tensor, bias: float) -> None:
        """Judge the last fit by the values that have come in since the last fit."""
        fresh, self.exact = self.seen - self.last_fit, False
        if self.on_values and self.surrogate.fitted and fresh >= 100:
            residuals, self.surprises, stays = self._faults(beta, fresh, bias)
            self.exact = bool((residuals.abs() < 0.01).double().mean() > 0.95)
            lingering = self.blur * _LINGERS * min(self.stickiness, _MOST_REMEMBERED)
            self.stickiness = max(stays / fresh, lingering)

    def _faults(self, beta: Tensor, count: int, bias: float) -> tuple[Tensor, Tensor, float]:
        """Of the last `count` points: residuals, those far too low, and the steps lost at those."""
        points, values = self.evaluated.latest(beta, count)
        residuals = values - self.surrogate._log_density(points)
        residuals = residuals - residuals.nanmedian()
        # A chain stays for about exp(shortfall) steps, at a point that it seldom finds if deep.
        rarity = depths_below(self.level, values, self.dim, 1, self.span)[0].square()
        shortfalls = residuals - 3 * math.sqrt(bias)
        worst = (shortfalls - rarity).nan_to_num(0.0).topk(min(_MAX_SURPRISES, len(points)))
        rows = worst.indices[worst.values > _SURPRISE]
        stays = (2 * (shortfalls[rows].clamp(max=_LONGEST_STAY) - rarity[rows])).exp()
        return residuals, points[rows], stays.sum().item()

    def large_shortfall(self, beta: Tensor) -> float:
        """A log density less its fit that few recent states exceed; inf if it fits no values."""
        if not (self.on_values and self.surrogate.fitted and len(self.visited)):
            return math.inf
        points, values = self.visited.latest(beta, _RECENT_STATES)
        shortfalls = values - self.surrogate._log_density(points)
        return shortfalls.nanquantile(1 - _RARE_SHARE).nan_to_num(math.inf).item()

    def outposts(self, beta: Tensor, shear: Shear, count: int) -> Tensor | None:
        """`count` points just beyond the typical ones, if there are enough of those to tell.

        Args:
            shear: Coordinates in which the ridges seen so far are straight, and so may go on.
        """
        if self.exact:
            return None
        if len(self.stock) < count:
            points, values, _ = self._typical(beta)
            if len(points) < FEWEST_FOR_ENDS:
                return None
            deficits, size = self.level - values, max(2 * count, _STOCK)
            # Without noise, the fit itself leads the way into an arm that the trend misses.
            crowded = int(self.blur * size / 2)
            stock = shear.bend(beyond_frontier(shear.straighten(points), deficits, size - crowded))
            if crowded:
                aside = beyond_crowd(points, deficits, self.surrogate._gradient, crowded)
                stock = torch.cat([stock, aside])[torch.randperm(size, device=stock.device)]
            self.stock = stock
        found, self.stock = self.stock[:count], self.stock[count:]
        return found

    def ends_short(self, beta: Tensor) -> bool:
        """Whether the mass seems to go on beyond the outermost evaluations."""
        # An exact fit knows that itself, unless a ridge bends out of its reach as the cloud grows.
        known = self.exact and (self.settled > 0 or self.surrogate._is_quadratic)
        if known or not self.on_values:
            return False
        points, values, void = self._typical(beta)
        return len(points) >= FEWEST_FOR_ENDS and has_open_end(points, self.level - values, void)

    def _typical(self, beta: Tensor, depth: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """The evaluated points that are typical, their values, and the points of no density."""
        points, values = self.evaluated.latest(beta)
        depths = depths_below(self.level, values, self.dim, 1, self.span)[0]
        return points[depths <= depth], values[depths <= depth], points[depths.isinf()]

    def advance(self, state: State, bias: float, *, final: bool) -> Tensor | None:
        """Refit during MCMC as `fit` does, and plan the next fit."""
        seen, level, spread = self.seen, self.level, self.spread
        recent = max(len(state.position), min(seen - self.last_fit, 1000) // 2, 10)
        if self.calm > 1:  # until then, low states may be on their way up
            values = self.visited.latest(state.beta[0], max(recent, self.spent // 3))[1]
            self.span = (values.median() - values.quantile(_DEEPEST_SHARE)).nan_to_num(0, 0).item()
        cloud = self.fit(state, recent, bias, final=final)
        if self.on_values and self.surrogate.fitted and self.calm > 1:
            # Scouts also go where even this fit is too low, which it is for want of points.
            unmended = self._faults(state.beta[0], seen, bias)[1]
            self.surprises = torch.cat([unmended, self.surprises[:_MAX_SURPRISES]])
        self.calm = 0 if abs(self.level - level) > self.drift else self.calm + 1
        self.settled = self.settled + 1 if (self.spread < 1.2 * spread).all() else 0
        # A fit reaches further by the round and not by the row, so rounds are short meanwhile.
        growth = _SHORT_ROUND if (self.calm < 2 and seen < 2000) or self.is_exploring else _ROUND
        if self.surrogate._learns_fast:
            least = 1 + _FEWEST_NEW * quadratic_size(self.dim) / max(self.spent, 1)
            growth = max(growth, min(least, _ROUND))
        self.last_fit = seen
        self.next_fit = self.recalled + int(self.spent * (growth if self.on_values else 1.5))
        self.next_fit += self.dim
        first_dense = int(1.2 * quadratic_size(self.dim)) + 20 * self.dim
        if seen < first_dense:
            self.next_fit = min(self.next_fit, first_dense)
        return cloud

    def rechart(self, cloud: Tensor, beta: Tensor, shear: Shear) -> bool:
        """Move to coordinates that even out a funnel better, if there are any. A fit must follow.

        Args:
            cloud: The typical points of the last fit.
            shear: The best so far, which a first chart must beat.
        """
        surrogate = self.surrogate
        # A subclass may have a fit and a density of its own, which know of no chart.
        if type(surrogate) is not ValueRegression or self.frozen or surrogate._is_quadratic:
            return False
        old = surrogate._chart
        fewest = max(FEWEST_TO_TRAIN, _POINTS_TO_CHART * quadratic_size(self.dim))
        due = self.calm and self.seen >= fewest and surrogate.error > _TRUE_FORM
        if not (old.fitted or due):
            return False
        slopes = surrogate._gradient(cloud)
        points, values, void = self._typical(beta, depth=2)
        # A scale that is not sampled as a log shows itself by a wall at 0.
        positive = (old.outward(void)[0] <= 0).any(0) & (old.outward(points)[0] > 0).all(0)
        if old.fitted:
            positive |= old.knee @ old.axis > 0
            slopes += missed_slopes(old, cloud, points, values - surrogate._log_density(points))
        rival = math.inf if old.fitted else shear.stiffness(cloud, surrogate._gradient).item()
        if (new := better_chart(old, cloud, slopes, positive, rival)) is None:
            return False

        def mapping(points: Tensor) -> tuple[Tensor, Tensor]:
            real, first = old.outward(points)
            points, second = new.inward(real)
            return points, first + second

        self.evaluated.remap(mapping)
        self.visited.remap(mapping)
        self.surprises, self.stock = mapping(self.surprises)[0], self.stock[:0]
        self.span, self.settled, self.exact = 0.0, 0, False
        surrogate._move_to(new)
        return True

    def fit(self, state: State, recent: int, bias: float, *, final: bool) -> Tensor | None:
        """Refit at the level of the last `recent` states, and return typical points `[N, dim]`.

        A history too degenerate to fit gives None, and leaves the last fit in force.
        """
        beta = state.beta[0]
        self.level = self.typical_level(beta, recent, bias)
        try:
            if self.on_values:
                cloud = self._fit_values(beta, bias, final=final)
            else:
                cloud = self._fit_draws(beta, len(state.position))
        except torch.linalg.LinAlgError:
            return None
        finally:
            self.surrogate._noise = self.surrogate._span = 0.0
            self.surrogate._passing = False
        self.spread = cloud.std(0, correction=0)
        return cloud

    def _fit_values(self, beta: Tensor, bias: float, *, final: bool) -> Tensor:
        """Fit to all evaluations, and return recent typical points."""
        points, values = _without_repeats(*self.evaluated.latest(beta))
        depths = depths_below(self.level, values, self.dim, 4 * self.dim + 10, self.span)[0]
        cloud = points[depths <= 1]
        if len(cloud) < 3:
            return self.visited.latest(beta, 1)[0]
        # While it is still learning, the fit is encouraged to lead beyond the points seen.
        margin = 0.15 if final else 0.4 if self.calm else 1.0
        # While the level moves, as it always does in tempering, no fit lasts long.
        self.surrogate._passing, self.surrogate._span = not self.calm, self.span
        # `bias` grows to the variance of the noise only as chains get lucky.
        self.surrogate._noise = max(math.sqrt(bias), self.noise)
        self.surrogate._refit_evened(points, values, level=self.level, margin=margin)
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
