"""The default move of SMC: Metropolis-Hastings guided by a mixture fitted to the particles."""

import math

import torch
from torch import Tensor

from torchmc._kernels.base import Adapter, Kernel
from torchmc._kernels.metropolis import Move, metropolis
from torchmc._learn.mixture import Cloud, Mixture, fit_mixture, make_cloud, refine_mixture
from torchmc._learn.scale_search import guess_scales
from torchmc._smc.rows import as_rows
from torchmc._state import Evaluate, Info, State
from torchmc._stateful import Stateful, keys

_SNAPSHOTS = 6
_LOCAL_ACCEPTANCE = 0.35
# The share of the mixture that goes to peaks at which there is no particle yet.
_PEAK_SHARE = 0.2
# Stored evaluations are matched to the particles in this many bands of log density, and together
# count at most this many times as much: they may all lie in one mode of several.
_BANDS, _STORED_WORTH = 8, 3


class _Guide(Stateful):
    """Holds one mixture as buffers."""

    _keys = keys("shares centres factors")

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
    """

    _recorded_as = "default"
    _keys = keys("sizes guides")
    sizes: Tensor

    def setup(self, state: State) -> None:
        position = state.position.double()
        self._keep(sizes=position.new_ones(len(position)))
        factor = guess_scales(position).diag()
        first = Mixture(position.new_ones(1), position.mean(0)[None], factor[None])
        self._pair = _Guide(first), _Guide(first)
        self.guides = torch.nn.ModuleList(self._pair)

    @property
    def mixtures(self) -> list[Mixture]:
        return [guide.mixture for guide in self._pair]

    def store(self, mixtures: list[Mixture]) -> None:
        for guide, mixture in zip(self._pair, mixtures, strict=True):
            guide.store(mixture)

    def log_guide(self, position: Tensor) -> Tensor:
        """`[C]`, the log density of each row under the mixture that it follows."""
        halves = zip(self.mixtures, position.double().chunk(2), strict=True)
        return torch.cat([mixture.log_prob(half) for mixture, half in halves])

    def step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        halves = zip(
            self.mixtures, state.position.double().chunk(2), self.sizes.chunk(2), strict=True
        )
        draw = torch.cat([mixture.refresh(half, sizes) for mixture, half, sizes in halves])
        draw = draw.to(state.position)
        correction = self.log_guide(state.position) - self.log_guide(draw)
        return metropolis(state, Move(evaluate(draw, state.beta), correction.to(draw)))

    def _adapter(self) -> "MixtureAdapter":
        return MixtureAdapter()

    def _overfits(self, dim: int, count: int) -> bool:
        return False  # it has halves of its own

    def _suggest_moves(self, dim: int) -> float:
        return 32 + 3.5 * dim


class MixtureAdapter(Adapter[MixtureMove]):
    """Fits the mixtures, and deals out fresh draws and local steps according to their success.

    Attributes:
        history: `[S, C, D + 2]`, position, log prior and log likelihood after each of the last
            few moves. All of it is reweighted to the next temperature for the fit.
        ratios: `[M, 2, C]`, `log p / q` at the particle and at its proposal, for each of this
            stage's moves. NaN where the proposal was a local step.
        stored: `[N, D + 2]`, an archive's evaluations. Those that lie as high as the particles
            count in every fit.
        peaks: Components that are added to every fit.
    """

    _keys = keys("history beta ratios local_size fresh_share stored peaks")
    stored: Tensor
    history: Tensor
    beta: Tensor
    ratios: Tensor
    local_size: float
    fresh_share: float

    def setup(self, kernel: MixtureMove, state: State) -> None:
        self._keep(
            history=as_rows(state)[None][:0],
            beta=state.beta[0],
            ratios=kernel.sizes.new_zeros(0, 2, len(state.beta)),
            local_size=0.6,
            fresh_share=0.85,
            stored=as_rows(state)[:0],
        )
        self.peaks = _Guide(_no_components(kernel))

    def add_peaks(self, kernel: MixtureMove, peaks: Mixture) -> None:
        fitted = self._fitted(kernel)
        self.peaks.store(peaks)
        self._publish(kernel, fitted)

    def refit(self, kernel: MixtureMove, population: State) -> None:
        self.peaks.store(_no_components(kernel))
        if not len(self.history):
            self.remember(population)
        self.fit(kernel, population.beta[0])
        self.beta, self.ratios = population.beta[0], self.ratios[:0]
        self.history = self.history[:0]
        self._deal(kernel)

    def update(self, kernel: MixtureMove, old: State, new: State, info: Info) -> None:
        fresh = kernel.sizes >= 1
        self.weigh(kernel, old, info.proposed)
        self.remember(new)
        if fresh.any() and not fresh.all():
            far, near = (info.accept_prob[rows].mean().item() for rows in (fresh, ~fresh))
            # Each kind of move gets its share of the decorrelation that the two achieve.
            near_gain = near * (1 - math.sqrt(1 - self.local_size**2))
            self.fresh_share = min(0.85, max(0.1, far / (far + near_gain + 1e-12)))
            self.local_size = min(0.6, self.local_size * math.exp(2 * (near - _LOCAL_ACCEPTANCE)))
        moves = len(self.ratios)
        if moves >= _SNAPSHOTS and math.log2(moves / _SNAPSHOTS).is_integer():
            self.fit(kernel, self.beta)
        elif moves % max(2, moves // 8) == 0:
            pairs = zip(self._fitted(kernel), reversed(self._clouds(self.beta)), strict=True)
            self._publish(kernel, [refine_mixture(*pair, births=2) for pair in pairs])
        self._deal(kernel)

    def weigh(self, kernel: MixtureMove, held: State, drawn: State) -> None:
        ratios = torch.stack([s.log_prob - kernel.log_guide(s.position) for s in (held, drawn)])
        self.ratios = torch.cat([self.ratios, ratios.where(kernel.sizes >= 1, math.nan)[None]])

    def remember(self, state: State) -> None:
        self.history = torch.cat([self.history[1 - _SNAPSHOTS :], as_rows(state)[None]])

    def fit(self, kernel: MixtureMove, beta: Tensor) -> None:
        first, second = self._clouds(beta)
        fallback = kernel.mixtures[0].factors[0]
        fits = [fit_mixture(second, first, fallback), fit_mixture(first, second, fallback)]
        self._publish(kernel, fits)

    def _clouds(self, beta: Tensor) -> list[Cloud]:
        def cloud(half: Tensor, stored: Tensor) -> Cloud:
            own = half.flatten(0, 1)
            rows = torch.cat([own, stored]).double()
            values = rows[:, -2] + beta * rows[:, -1]
            weights = ((beta.double() - self.beta.double()) * own[:, -1].double()).softmax(0)
            if len(stored):
                matched = _matched(values[len(own) :], values[: len(own)], weights)
                weights = torch.cat([weights, matched])
            return make_cloud(rows[:, :-2], weights.log(), values)

        return [cloud(half, self.stored[i::2]) for i, half in enumerate(self.history.chunk(2, 1))]

    def _fitted(self, kernel: MixtureMove) -> list[Mixture]:
        """The kernel's mixtures, less the peaks."""
        if not (count := len(self.peaks.mixture.shares)):
            return kernel.mixtures
        fits = [Mixture(*[part[:-count] for part in mixture]) for mixture in kernel.mixtures]
        return [fit._replace(shares=fit.shares / (1 - _PEAK_SHARE)) for fit in fits]

    def _publish(self, kernel: MixtureMove, fits: list[Mixture]) -> None:
        peaks = self.peaks.mixture
        if len(peaks.shares):
            peaks = peaks._replace(shares=_PEAK_SHARE * peaks.shares)
            fits = [fit._replace(shares=(1 - _PEAK_SHARE) * fit.shares) for fit in fits]
            fits = [Mixture(*map(torch.cat, zip(fit, peaks, strict=True))) for fit in fits]
        kernel.store(fits)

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


def _no_components(kernel: MixtureMove) -> Mixture:
    return Mixture(*[part[:0] for part in kernel.mixtures[0]])
