"""The default move of SMC: Metropolis-Hastings guided by a mixture fitted to the particles."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmc._kernels.base import Adapter, Kernel
from torchmc._kernels.metropolis import Move, metropolis
from torchmc._learn.mixture import Cloud, Mixture, fit_mixture, make_cloud, refine_mixture
from torchmc._learn.scale_search import guess_scales
from torchmc._state import Evaluate, Info, State
from torchmc._stateful import Stateful

_SNAPSHOTS = 6
_LOCAL_ACCEPTANCE = 0.35


class _Guide(Stateful):
    """Holds one mixture as buffers."""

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
    sizes: Tensor

    def setup(self, state: State) -> None:
        position = state.position.double()
        self._keep(sizes=position.new_ones(len(position)))
        self.guides = torch.nn.ModuleList([_Guide(), _Guide()])
        factor = guess_scales(position).diag()
        self.store([Mixture(position.new_ones(1), position.mean(0)[None], factor[None])] * 2)

    @property
    def mixtures(self) -> list[Mixture]:
        return [guide.mixture for guide in self.guides]  # type: ignore[misc]

    def store(self, mixtures: list[Mixture]) -> None:
        for guide, mixture in zip(self.guides, mixtures, strict=True):
            guide.store(mixture)  # type: ignore[operator]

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

    def _adapter(self) -> Adapter:
        return MixtureAdapter()


class MixtureAdapter(Adapter):
    """Fits the mixtures, and deals out fresh draws and local steps according to their success.

    Attributes:
        history: `[S, C, D + 2]`, position, log prior and log likelihood after each of the last
            few moves. All of it is reweighted to the next temperature for the fit.
        ratios: `[M, 2, C]`, `log p / q` at the particle and at its proposal, for each of this
            stage's moves. NaN where the proposal was a local step.
    """

    history: Tensor
    beta: Tensor
    ratios: Tensor
    local_size: float
    fresh_share: float

    def setup(self, kernel: Any, state: State) -> None:
        self._keep(
            history=_snapshot(state)[:0],
            beta=state.beta[0],
            ratios=kernel.sizes.new_zeros(0, 2, len(state.beta)),
            local_size=0.6,
            fresh_share=0.85,
        )

    def refit(self, kernel: Any, population: State) -> None:
        if not len(self.history):
            self._remember(population)
        self._fit(kernel, population.beta[0])
        self.beta, self.ratios = population.beta[0], self.ratios[:0]
        self.history = self.history[:0]
        self._deal(kernel)

    def update(self, kernel: Any, old: State, new: State, info: Info) -> None:
        fresh = kernel.sizes >= 1
        ratios = torch.stack(
            [s.log_prob - kernel.log_guide(s.position) for s in (old, info.proposed)]
        )
        self.ratios = torch.cat([self.ratios, torch.where(fresh, ratios, math.nan)[None]])
        self._remember(new)
        if fresh.any() and not fresh.all():
            far, near = (info.accept_prob[rows].mean().item() for rows in (fresh, ~fresh))
            # Each kind of move gets its share of the decorrelation that the two achieve.
            near_gain = near * (1 - math.sqrt(1 - self.local_size**2))
            self.fresh_share = min(0.85, max(0.1, far / (far + near_gain + 1e-12)))
            self.local_size = min(0.6, self.local_size * math.exp(2 * (near - _LOCAL_ACCEPTANCE)))
        moves = len(self.ratios)
        if moves >= _SNAPSHOTS and math.log2(moves / _SNAPSHOTS).is_integer():
            self._fit(kernel, self.beta)
        elif moves % max(2, moves // 8) == 0:
            pairs = zip(kernel.mixtures, reversed(self._clouds(self.beta)), strict=True)
            kernel.store([refine_mixture(mixture, cloud, births=2) for mixture, cloud in pairs])
        self._deal(kernel)

    def _remember(self, state: State) -> None:
        self.history = torch.cat([self.history[1 - _SNAPSHOTS :], _snapshot(state)])

    def _clouds(self, beta: Tensor) -> list[Cloud]:
        def cloud(half: Tensor) -> Cloud:
            rows = half.flatten(0, 1).double()
            points, log_prior, log_likelihood = rows[:, :-2], rows[:, -2], rows[:, -1]
            rise = beta.double() - self.beta.double()
            return make_cloud(points, rise * log_likelihood, log_prior + beta * log_likelihood)

        return [cloud(half) for half in self.history.chunk(2, 1)]

    def _fit(self, kernel: Any, beta: Tensor) -> None:
        first, second = self._clouds(beta)
        fallback = kernel.mixtures[0].factors[0]
        kernel.store([fit_mixture(second, first, fallback), fit_mixture(first, second, fallback)])

    def _deal(self, kernel: Any) -> None:
        chance, spread = torch.rand_like(kernel.sizes.expand(2, -1))
        local = self.local_size * (0.4 - 1.5 * spread).exp()
        kernel.sizes = torch.where(chance < self.fresh_share, 1.0, local)


def _snapshot(state: State) -> Tensor:
    return torch.column_stack([state.position, state.log_prior, state.log_likelihood])[None]
