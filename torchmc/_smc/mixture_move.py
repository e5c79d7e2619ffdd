"""The default move of SMC: Metropolis-Hastings guided by a mixture fitted to the particles."""

import math

import torch
from torch import Tensor

from torchmc._core.state import Evaluate, Info, State
from torchmc._core.stateful import Stateful, keys
from torchmc._engine.mixture import Mixture, blend
from torchmc._kernels.base import Adapter, Kernel
from torchmc._kernels.metropolis import Move, metropolis
from torchmc._learn.searching import as_rows
from torchmc._smc.fitting import Cloud, choose_mixture, covering, make_cloud, round_fit, widths_of
from torchmc._smc.rows import log_density

# A fit sees the particles after each of this many moves, or more if that gives too few points.
_SNAPSHOTS, _SNAPSHOT_POINTS = 6, 4000
# Within a stage the mixtures are fitted again after this many moves, and at each doubling.
_FIRST_REFIT = 4
_LOCAL_ACCEPTANCE = 0.35
# This share of the proposals spreads this much further than the fit, which keeps weights bounded.
_WIDE_SHARE, _WIDENING = 0.15, 1.5
# The share for each mode that a search has found, and the most for all of them.
_MODE_SHARE, _MOST_MODE_SHARE = 0.1, 0.3
# Stored evaluations are matched to the particles in this many bands of log density, and together
# count at most this many times as much: they may all lie in one mode of several.
_BANDS, _STORED_WORTH = 8, 3


class _Guide(Stateful):
    """Holds one mixture as buffers."""

    _keys = keys("log_shares centres linears axes bends")

    def __init__(self, mixture: Mixture) -> None:
        super().__init__()
        self.store(mixture)

    def store(self, mixture: Mixture) -> None:
        self._keep(**mixture._asdict())

    @property
    def mixture(self) -> Mixture:
        return Mixture(*[getattr(self, name) for name in Mixture._fields])


class MixtureMove(Kernel):
    """Proposes either a fresh draw from a mixture `q`, or a local step that is reversible for it.

    Both are accepted with probability `min(1, (p / q)(y) / (p / q)(x))`. Fresh draws cross
    between modes, and local steps keep moving where `q` fits poorly.

    A mixture fitted to the very particles that it moves rates them too highly, which biases the
    evidence. So each half of the population follows a mixture fitted to the other half.
    Systematic resampling keeps relatives together, so the halves are nearly independent.

    Attributes:
        sizes: `[C]`, each particle's step, from 0 for none to 1 for a fresh draw.
        modes: Components at the modes that a search has found. Whoever sets them saves them.
    """

    _recorded_as = "default"
    _keys = keys("sizes fits")
    sizes: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.modes: Mixture | None = None

    def setup(self, state: State) -> None:
        self._keep(sizes=torch.ones_like(state.beta, dtype=torch.float64))
        first = round_fit(state.position)
        self.pair = _Guide(first), _Guide(first)
        self.fits = torch.nn.ModuleList(self.pair)

    @property
    def mixtures(self) -> list[Mixture]:
        """What each half follows."""
        fits, count = [guide.mixture for guide in self.pair], self.modes and len(self.modes.centres)
        share = min(_MODE_SHARE * (count or 1), _MOST_MODE_SHARE)
        own = 1 - share - _WIDE_SHARE
        return [
            blend([(own, fit), (_WIDE_SHARE, fit.widened(_WIDENING)), (share, self.modes)])
            for fit in fits
        ]

    def log_guide(self, position: Tensor) -> Tensor:
        """`[C]`, the log density of each row under the mixture that it follows."""
        halves = zip(self.mixtures, position.double().chunk(2), strict=True)
        return torch.cat([mixture.log_prob(half) for mixture, half in halves])

    def step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        halves = zip(
            self.mixtures, state.position.double().chunk(2), self.sizes.chunk(2), strict=True
        )
        draw = torch.cat([_propose(mixture, half, sizes) for mixture, half, sizes in halves])
        draw = draw.to(state.position)
        correction = self.log_guide(state.position) - self.log_guide(draw)
        return metropolis(state, Move(evaluate(draw, state.beta), correction.to(draw)))

    def _adapter(self) -> "MixtureAdapter":
        return MixtureAdapter()

    def _overfits(self, dim: int, count: int) -> bool:
        return False  # it has halves of its own

    def _suggest_moves(self, dim: int) -> float:
        return 40 + 4.5 * dim


def _propose(mixture: Mixture, points: Tensor, sizes: Tensor) -> Tensor:
    """Each point steps within a component that it might have come from, or is drawn afresh."""
    members, latents = mixture.draw(len(points))
    if len(rows := (sizes < 1).nonzero()[:, 0]):
        members[rows], near = mixture.locate(points[rows])
        latents[rows] = mixture.step(near, sizes[rows, None])
    return mixture.place(members, latents)


class MixtureAdapter(Adapter[MixtureMove]):
    """Fits the mixtures, and deals out fresh draws and local steps according to their success.

    Attributes:
        history: `[S, C, D + 2]`, position, log prior and log likelihood after each of the last
            few moves. All of it is reweighted to the next temperature for the fit.
        stored: `[N, D + 2]`, an archive's evaluations. Those that lie as high as the particles
            count in every fit.
        unit: `[D]`, the widths of the first particles, which are near the prior's.
    """

    _keys = keys("history beta num_moves local_size fresh_share stored unit")
    history: Tensor
    beta: Tensor
    num_moves: int
    local_size: float
    fresh_share: float
    stored: Tensor
    unit: Tensor

    def setup(self, kernel: MixtureMove, state: State) -> None:
        rows, unit = as_rows(state), widths_of(state.position)
        self._keep(history=rows[None][:0], beta=state.beta[0], stored=rows[:0], unit=unit)
        self._keep(num_moves=0, local_size=0.6, fresh_share=0.85)

    def refit(self, kernel: MixtureMove, population: State) -> None:
        self.restart(kernel, population)
        self.forget()

    def restart(self, kernel: MixtureMove, population: State) -> None:
        """Fit now, and again soon."""
        if not len(self.history):
            self.remember(population)
        self._fit(kernel, population.beta[0])
        self.num_moves = 0
        self._deal(kernel)

    def update(self, kernel: MixtureMove, old: State, new: State, info: Info) -> None:
        fresh = kernel.sizes >= 1
        self.remember(new)
        if fresh.any() and not fresh.all():
            far, near = (info.accept_prob[rows].mean().item() for rows in (fresh, ~fresh))
            # Each kind of move gets its share of the decorrelation that the two achieve.
            near_gain = near * (1 - math.sqrt(1 - self.local_size**2))
            self.fresh_share = min(0.85, max(0.1, far / (far + near_gain + 1e-12)))
            self.local_size = min(0.6, self.local_size * math.exp(2 * (near - _LOCAL_ACCEPTANCE)))
        self.num_moves += 1
        if self.num_moves >= _FIRST_REFIT and self.num_moves.bit_count() == 1:
            self._fit(kernel, self.beta)
        self._deal(kernel)

    def remember(self, state: State) -> None:
        kept = max(_SNAPSHOTS, _SNAPSHOT_POINTS // len(state.beta))
        self.history = torch.cat([self.history[1 - kept :], as_rows(state)[None]])
        self.beta = state.beta[0]

    def forget(self) -> None:
        self.history = self.history[:0]

    def _fit(self, kernel: MixtureMove, beta: Tensor) -> None:
        halves = [half.flatten(0, 1) for half in self.history.chunk(2, 1)]
        clouds = [self._cloud(half, self.stored[i::2], beta) for i, half in enumerate(halves)]
        latest = self.history[-1].double().chunk(2)
        for own, guide in enumerate(kernel.pair):
            starts, modes = [guide.mixture], kernel.modes
            if modes is not None and len(modes.centres) > 1:
                starts += [modes, blend([(1, guide.mixture), (1, modes)])]
            fit, rows = (
                choose_mixture(clouds[1 - own], clouds[own], starts, self.unit),
                latest[1 - own],
            )
            guide.store(covering(fit, rows[:, :-2], log_density(rows, beta)))

    def _cloud(self, own: Tensor, stored: Tensor, beta: Tensor) -> Cloud:
        rows = torch.cat([own, stored]).double()
        weights = ((beta.double() - self.beta.double()) * own[:, -1].double()).softmax(0)
        if len(stored):
            values = log_density(rows, beta)
            weights = torch.cat(
                [weights, _matched(values[len(own) :], values[: len(own)], weights)]
            )
        return make_cloud(rows[:, :-2], weights)

    def _deal(self, kernel: MixtureMove) -> None:
        chance, spread = torch.rand_like(kernel.sizes.expand(2, -1))
        local = self.local_size * (0.4 - 1.5 * spread).exp()
        kernel.sizes = torch.where(chance < self.fresh_share, 1.0, local)


def _matched(stored: Tensor, own: Tensor, weights: Tensor) -> Tensor:
    """Weights for points of unknown origin, so that their log densities spread as `own` do."""
    own, order = own.sort()
    levels = torch.linspace(0.002, 0.998, _BANDS + 1, dtype=own.dtype, device=own.device)
    edges = own[torch.searchsorted(weights[order].cumsum(0), levels[:-1])]
    band = torch.searchsorted(edges, stored)
    sizes = band.bincount(minlength=_BANDS + 1).double()
    each = (_STORED_WORTH / _BANDS / sizes[band]).clamp(max=3 * weights.square().sum())
    return each * (band > 0)
