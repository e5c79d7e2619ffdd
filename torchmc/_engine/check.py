"""The check of a frozen surrogate by fresh calls, and the draws that it vouches for.

Candidates are a large importance sample of the surrogate q. Some are picked at random and
evaluated, which gives the ratio w of the real density to q. For a level c, the answer is c q plus
the excess (w - c)+ that the picks show. So c = 0 is plain importance sampling, and c near the
typical w is the surrogate with a small correction. Its error has three parts:

- The deficit E (c - w)+ is mass that the answer should not have. It gets a confidence sequence
  (Waudby-Smith and Ramdas, 2024), which holds however often it is looked at.
- The noise of the weighted draws gets Kolmogorov's bound, over all marginals at once.
- Excess beyond the largest seen is extrapolated by the Pareto tail (Vehtari and others, 2024).
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmc._core.weights import effective_size, pareto_k
from torchmc._engine.adaptation import Proposal
from torchmc._engine.mixture import Mixture
from torchmc._engine.surrogate import Terms

MISS_RATE = 0.05
# Picks come from the surrogate, from a hotter version of it, and from the proposal itself.
_COLD, _HOT, _ANYWHERE = 0.85, 0.13, 0.02
# The share of the tolerance that is left to the noise of the candidates.
_CANDIDATE_NOISE = 0.35
# For each effective draw that is wanted, the most that are made, and the most that are kept.
_MOST_DRAWS, _KEPT = 20, 2.0
_BATCH, _MOST_WANTED = 2**14, 2**20
# The levels c that are compared, over the median of w.
_LEVELS = 0.0, 0.2, 0.4, 0.6, 0.75, 0.85, 0.92, 0.97, 1.0
# The confidence sequence's stakes, and the share of its miss rate that each gets.
_STAKES, _STAKE_SHARES = (0.95, 0.4, 0.1), (0.8, 0.1, 0.1)
# Beyond this Pareto shape the tail has no mean to speak of, and the allowance stops growing.
_MOST_SHAPE = 0.8


class Candidates(NamedTuple):
    """An importance sample: the integral of f is about the sum of `f(points) * exp(log_cells)`.

    Attributes:
        log_density: `[N]`, the surrogate's.
        chances: `[N]`, of being picked, summing to one.
        labels: `[N]`, the component of the proposal that each belongs to.
    """

    points: Tensor
    log_cells: Tensor
    log_density: Tensor
    chances: Tensor
    labels: Tensor

    @property
    def masses(self) -> Tensor:
        return (self.log_cells + self.log_density).softmax(0)

    @property
    def noise(self) -> float:
        """The error of the surrogate's own probabilities, which no number of picks can lower."""
        return _noise(self.masses, self.points.argsort(0), self.points.shape[1])


class Verdict(NamedTuple):
    """What the picks so far show.

    Attributes:
        weights: `[N]`, of the candidates, summing to one.
        exact: Whether only evaluated ones have weight.
        error: At 95%, bounds the error of all marginal probabilities and of any one joint event.
        needed: The picks at which `error` is expected to reach the tolerance.
        lost: The share of the mass at which calls never came back.
    """

    weights: Tensor
    exact: bool
    error: float
    needed: float
    lost: float
    log_evidence: float
    log_evidence_error: float


def _quantile(dim: int) -> float:
    """In sds, the largest error of `dim` distribution functions."""
    return math.sqrt(2 * math.log(2 * dim / MISS_RATE))


def candidates_wanted(dim: int, tolerance: float) -> float:
    """The effective number at which they leave most of the tolerance to the picks."""
    return min((_quantile(dim) / 2 / (_CANDIDATE_NOISE * tolerance)) ** 2, _MOST_WANTED)


def draw_candidates(
    surrogate: Callable[[Tensor], Terms],
    proposal: Proposal,
    cells: Mixture,
    beta: float,
    size: float,
) -> Candidates | None:
    """Draw until the effective `size` is reached, or it takes too long; None if none has density.

    Those of little weight are thinned without bias, by rejection control (Liu and others, 1998).

    Args:
        cells: A mixture whose components label the candidates.
        beta: The inverse temperature of the hotter version.
    """
    parts, drawn, reached = [], 0, 0.0
    while reached < size and drawn < _MOST_DRAWS * size:
        points = proposal.sample(int(min(_BATCH, size / 2 + 1)))
        terms, drawn = surrogate(points), drawn + len(points)
        inside = terms.log_prior.isfinite()
        points, terms = points[inside], Terms(*(term[inside] for term in terms))
        logs = torch.stack(
            [terms.tempered(1.0), terms.tempered(beta), proposal.log_prob(points)], 1
        )
        usable = logs[:, 2].isfinite()
        parts.append((points[usable], logs[usable]))
        reached = effective_size(torch.cat([part[:, 0] - part[:, 2] for _, part in parts]))
        reached = reached if reached > 0 else 0.0
    if not reached:
        return None
    points, logs = (torch.cat(part) for part in zip(*parts, strict=True))
    chances = (logs - logs[:, 2:]).softmax(0) @ logs.new_tensor([_COLD, _HOT, _ANYWHERE])
    odds = chances * (count := min(_KEPT * size, len(chances)))
    for _ in range(5):
        odds = odds * (count / odds.clamp(max=1).sum())
    kept = (torch.rand_like(odds) < odds).nonzero()[:, 0]
    points, logs, odds = points[kept], logs[kept], odds[kept].clamp(max=1)
    chances, labels = chances[kept] / odds, cells.log_joint(points).argmax(0)
    log_cells = -logs[:, 2] - (odds * drawn).log()
    return Candidates(points, log_cells, logs[:, 0].clone(), chances / chances.sum(), labels)


class Check:
    """Candidates, picks among them, and the real log densities at those.

    Args:
        number: Of this check in its run, from 1. The k-th may miss with a share 1 / (k (k + 1)) of
            the miss rate, so that trying again until one is lucky gains nothing.
        dim: The number of marginals to bound, if the candidates' points stand for longer ones.

    Attributes:
        picks: `[n]`, rows of the candidates, drawn with replacement.
        real: `[N]`, the real log density; NaN where no call has given it.
        waiting: `[N]` bool, the candidates that are picked and whose calls have not ended.
    """

    def __init__(self, candidates: Candidates, number: int, dim: int | None = None) -> None:
        self.candidates, self.number, self._dim = (
            candidates,
            number,
            dim or candidates.points.shape[1],
        )
        self.picks = candidates.labels[:0]
        # With a stream that the candidates seed, a resumed check picks what the archive holds.
        self._seed = candidates.points[0].numpy(force=True).view(np.uint32)
        self.real = torch.full_like(candidates.chances, math.nan)
        self.waiting = torch.zeros_like(self.real, dtype=torch.bool)
        self._orders = candidates.points.argsort(0)
        self._noise = _noise(candidates.masses, self._orders, self._dim)

    @property
    def num_answered(self) -> int:
        """The picks before the first that is waiting. Later ones would favour the quick calls."""
        return int((~self.waiting[self.picks]).cumprod(0).sum())

    def pick(self, count: int) -> Tensor:
        """Pick `count` more, and return the rows among them that need a call."""
        shares = np.random.default_rng(self._seed).random(len(self.picks) + count)[-count:]
        ends = self.candidates.chances.cumsum(0)
        picks = torch.searchsorted(ends[:-1], torch.from_numpy(shares).to(ends), right=True)
        fresh = picks[~torch.isin(picks, self.picks)]
        rows = fresh.new_tensor(list(dict.fromkeys(fresh.tolist())))
        self.picks, self.waiting = (
            torch.cat([self.picks, picks]),
            self.waiting.index_fill(0, rows, True),
        )
        return rows

    def tell(self, rows: Tensor, log_density: Tensor) -> None:
        self.real = self.real.index_put((rows,), log_density)
        self.waiting = self.waiting.index_fill(0, rows, False)

    def judge(self, tolerance: float, exact: bool) -> Verdict | None:
        """None if no pick has any density."""
        picks, (_, cells, cold, chances, _) = self.picks[: self.num_answered], self.candidates
        if not self.real[picks].isfinite().any():
            return None
        count, log_mass = len(picks), (cells + cold).logsumexp(0)
        masses = (cells + cold - log_mass).exp()
        # Each pick's estimate of the surrogate's mass and of the real one, whose means are 1.
        own, logs = (
            masses[picks] / chances[picks],
            (cells + self.real)[picks] - chances[picks].log(),
        )
        log_evidence = logs.nan_to_num(-math.inf).logsumexp(0) - math.log(count)
        unknown, real = logs.isnan(), (logs - log_evidence).exp().nan_to_num(0.0)
        lost = (own * unknown).mean().item()
        base = masses.square().sum().item()
        bounds = Bounds(own[~unknown], real[~unknown], self._noise, self.number, self._dim, exact)
        choice = int(bounds.errors(1.0).argmin())
        level = bounds.levels[choice]
        excess = (real - level * own).clamp(min=0) / count
        weights = (level * masses).index_add(0, picks, excess)
        weights = weights.where(self.real != -math.inf, 0.0)
        weights /= weights.sum()
        error = bounds.errors(1.0, _noise(weights, self._orders, self._dim))[choice].item()
        # With the surrogate as a control variate. One more pick might have had no density.
        rest = (real - bounds.levels[-1] * own * (not exact))[~unknown]
        mass = (bounds.levels[-1] * (not exact) + rest.mean()).item()
        mass = mass if mass > 0.5 else 1.0
        variance = (rest.var(correction=0).item() + 1 / count) / count + base
        needed = count * bounds.growth(tolerance - lost)
        if error + lost > tolerance:
            needed = max(needed, count * min((error + lost) / tolerance, 2))
        return Verdict(
            weights,
            not level,
            min(error + lost, 1.0),
            needed,
            lost,
            log_evidence.item() + math.log(mass),
            math.hypot(math.sqrt(variance), lost),
        )

    def pack(self) -> dict[str, Any]:
        progress = {key: getattr(self, key) for key in ("picks", "real", "waiting")}
        return {"candidates": self.candidates._asdict(), "number": self.number, **progress}

    @classmethod
    def unpack(cls, saved: Mapping[str, Any], dim: int | None = None) -> "Check":
        check = cls(Candidates(**saved["candidates"]), saved["number"], dim)
        check.picks, check.real, check.waiting = saved["picks"], saved["real"], saved["waiting"]
        return check


class Bounds:
    """The error at each level, for these picks or for more that are like them.

    Args:
        own: `[n]`, each pick's estimate of the surrogate's mass, which is 1.
        real: `[n]`, its estimate of the real mass, scaled to have mean 1.
        base: The noise of the candidates.
        exact: Whether the level must be zero.
    """

    def __init__(
        self, own: Tensor, real: Tensor, base: float, number: int, dim: int, exact: bool
    ) -> None:
        self._count, self._base, self._dim = len(own), base, dim
        ratios, order = (real / own).nan_to_num(0.0, 0.0).sort()
        median = ratios[(own[order].cumsum(0) < own.sum() / 2).sum()]
        self.levels = median * own.new_tensor(_LEVELS[:1] if exact else _LEVELS)
        gaps = real - self.levels[:, None] * own
        self._excess, self._deficit = gaps.clamp(min=0), (-gaps).clamp(min=0).mean(1)
        # No pick's deficit can pass this.
        self._most = self.levels / _COLD
        shares = ((-gaps).clamp(min=0) / self._most[:, None]).nan_to_num(0.0).clamp(max=1)
        self._stakes = own.new_tensor(_STAKES)
        self._losses = -(-self._stakes[:, None, None] * shares).log1p().mean(2).T
        self._odds = (number * (number + 1) / MISS_RATE / own.new_tensor(_STAKE_SHARES)).log()
        shape = pareto_k(self._excess[-1 if exact else -3].log())
        shape = min(max(shape, 0.0), _MOST_SHAPE) if math.isfinite(shape) else 0.5
        self._tail = self._excess.amax(1) / (1 - shape) / self._count

    def errors(self, growth: float, noise: float | None = None) -> Tensor:
        """`[L]`, with `growth` times as many picks. The `noise` is estimated unless it is given."""
        count = self._count * growth
        upper = self._most * ((self._losses + self._odds / count).expm1() / self._stakes).amin(1)
        picked = _quantile(self._dim) ** 2 / 4 * self._excess.square().mean(1) / count
        squares = self._base**2 + picked if noise is None else noise**2
        margin = (upper - self._deficit).square() + squares + self._tail.square() / growth
        return self._deficit + margin.sqrt()

    def growth(self, tolerance: float) -> float:
        """The least factor on the number of picks at which some level is within `tolerance`."""
        low, high = 1e-2, 1e4
        if not self.errors(high).min() <= tolerance:
            return math.inf
        for _ in range(12):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if self.errors(middle).min() <= tolerance else (middle, high)
        return high


def forecast(sds: Tensor, dim: int, tolerance: float, number: int, exact: bool) -> float:
    """The picks that a check would need, if the surrogate's log errors had these `sds` `[N]`."""
    index, share = torch.arange(len(sds)).to(sds), (_COLD + 1) / 2
    sds = sds.clamp(max=3)
    real = (sds * torch.special.ndtri((index + 0.5) / len(sds)) - sds.square() / 2).exp()
    own = (index * share % 1 < share) / share
    real, base = real * own / (real * own).mean(), _CANDIDATE_NOISE * tolerance
    return len(sds) * Bounds(own.to(sds), real, base, number, dim, exact).growth(tolerance)


def _noise(weights: Tensor, orders: Tensor, dim: int) -> float:
    """At 95%, the chance error of all marginal probabilities, and of the worst single event."""

    def largest_sd(ordered: Tensor) -> float:
        below, squares = ordered.cumsum(0), ordered.square().cumsum(0)
        variances = squares * (1 - below).square() + (squares[-1] - squares) * below.square()
        return variances.max().sqrt().item()

    marginal = _quantile(dim) * largest_sd(weights[orders])
    # Weights that one draw dominates show no variance.
    return max(marginal, 1.96 * largest_sd(weights.sort().values), weights.max().item())
