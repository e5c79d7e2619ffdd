"""Drawing from a surrogate at any temperature, and a proposal whose density is known.

Annealing with a mixture serves most shapes. Implicit maps join it on thin curved sheets, and a flow
where neither fits, as between the plateaus and walls of a model that the data hardly determine.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._core.weights import effective_size, flatten_to_size, systematic
from torchmc._engine.adaptation import AdaptiveFlow, Blend, Proposal, Wide, refined, weighed
from torchmc._engine.anchors import cover
from torchmc._engine.annealing import anneal
from torchmc._engine.coordinates import TURN
from torchmc._engine.implicit import Implicit
from torchmc._engine.mixture import Mixture, blend, fit_mixture, gaussians
from torchmc._engine.model import Model
from torchmc._engine.optimiser import Optimum
from torchmc._engine.surrogate import Surrogate

_MOST_LAPLACE = 48
_WIDE_SHARE = 0.08
# A flow is trained if fewer of a proposal's draws than this are effective,
_LEAST_EFFICIENCY, _TRIAL_DRAWS = 0.03, 8000
# for at most so many rounds before a check.
_MOST_ROUNDS = 5
# Weighted draws stand for their target if their weights need no lower power than this.
_LEAST_POWER = 0.7
# The draws that try out maps. Those are dropped if the safe proposal would keep this share of its
# own draws effective, and has all but this share of the mass within so many nats of its reach.
_PILOT, _GOOD_EFFICIENCY, _UNREACHED, _REACH = 3000, 0.1, 0.003, 5.0


class Particles(NamedTuple):
    """Equally weighted `points` `[N, D]` in random order, and a `mixture` fitted to them.

    Attributes:
        implicit: The proposal that they were drawn by, if it had maps.
        efficiency: The effective share of its draws.
    """

    points: Tensor
    mixture: Mixture
    implicit: Implicit | None = None
    efficiency: float = 0.0


class Drawer:
    """A population of the tempered surrogate, which lasts from one fit to the next.

    Attributes:
        beta: Its inverse temperature; zero before the first fit.
        needs_flow: Set it if the `sampler` has proved too poor.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.beta, self.needs_flow = model, 0.0, False
        self._size = 800 + 100 * min(model.dim, 40)
        coordinates, eye = model.coordinates, torch.eye(model.dim).to(model.coordinates.centre)
        middle = (coordinates.bounded * TURN / 2).to(eye).expand(2, -1)
        widths = torch.stack([eye, eye * torch.where(coordinates.bounded, 1.0, 1e-2)])
        self._prior, self._wide = gaussians(middle, widths), Wide(coordinates.bounded)
        self.hot = Particles(middle[:0], self._prior)
        self._hotter: Mixture | None = None
        self._flow: AdaptiveFlow | None = None

    def begin(self, points: Tensor, beta: float, splits: int = 0) -> None:
        """Take `points` as the population, and fit a mixture to them `splits` times."""
        mixture = self._prior
        for _ in range(splits):
            mixture = fit_mixture(mixture, points, torch.ones_like(points[:, 0]), split=True)
        self.hot, self.beta = Particles(points, mixture), beta

    def move(self, surrogate: Surrogate, modes: Sequence[Optimum], beta: float) -> None:
        found = self._draw(surrogate, modes, beta)
        if beta > self.beta:
            self._hotter = self.hot.mixture
        self.hot, self.beta = found, beta

    def _draw(self, surrogate: Surrogate, modes: Sequence[Optimum], beta: float) -> Particles:
        """Maps that serve well need no annealing."""
        found = Particles(*self.hot[:2])
        if self.hot.efficiency > _LEAST_EFFICIENCY:
            mapped = self._mapped(surrogate, modes, beta, found)
            if mapped.efficiency > _LEAST_EFFICIENCY:
                return mapped
        start = self._defensive(found.mixture, self._hotter, modes, beta)
        if annealed := anneal(start, surrogate.at(beta), self._size):
            found = Particles(*annealed)
        return self._mapped(surrogate, modes, beta, found)

    def _mapped(
        self,
        surrogate: Surrogate,
        modes: Sequence[Optimum],
        beta: float,
        found: Particles,
        safe: Proposal | None = None,
    ) -> Particles:
        """`found`, with maps where a `safe` proposal lacks mass, and drawn anew by those."""
        if safe is None:
            mixture = self._defensive(found.mixture, self.hot.mixture, modes, beta)
            safe = Blend([(1.0, mixture), (_WIDE_SHARE, self._wide)])
        if (implicit := cover(surrogate, found.points, beta, safe)) is None:
            return Particles(*found[:2])
        points, ratios, _ = weighed(implicit, surrogate.at(beta), _PILOT)
        if len(points) < _PILOT / 20:
            return Particles(*found[:2])
        power = flatten_to_size(ratios, min(_PILOT / 20, len(points) / 2))
        weights = (power * ratios).softmax(0)
        if power > _LEAST_POWER:
            found = self._resampled(points, weights, found.mixture)
        efficiency = effective_size(ratios) / _PILOT
        # These draws show how the safe proposal would do alone, with any arm that it has lost.
        alone = surrogate.at(beta)(points) - safe.log_prob(points)
        alone, masses = alone - ratios.logsumexp(0) + math.log(_PILOT), ratios.softmax(0)
        if (
            masses @ alone.exp() < 1 / _GOOD_EFFICIENCY
            and masses[alone > _REACH].sum() < _UNREACHED
        ):
            return Particles(*found[:2], None, efficiency)
        return Particles(*found[:2], implicit.reshared(points, weights), efficiency)

    def _resampled(self, points: Tensor, weights: Tensor, mixture: Mixture) -> Particles:
        rows = systematic(weights, self._size)[torch.randperm(self._size, device=points.device)]
        return Particles(points[rows], fit_mixture(mixture, points, weights, split=True))

    def more(self, surrogate: Surrogate, count: int) -> Tensor:
        """Up to `count` distinct points, which lie a little wider than the population."""
        proposal: Proposal = self.hot.implicit or self.hot.mixture
        if self._flow is not None:
            proposal = self._flow.proposal(proposal)
        points, ratios, _ = weighed(proposal, surrogate.at(self.beta), 2 * count)
        if not len(points):
            return points
        weights = (flatten_to_size(ratios, len(points) / 4) * ratios).softmax(0)
        return points[systematic(weights, count).unique()]

    def cold(self, surrogate: Surrogate, modes: Sequence[Optimum]) -> Particles:
        """A population of the surrogate posterior itself."""
        return self._draw(surrogate, modes, 1.0)

    def settled(
        self, surrogate: Surrogate, modes: Sequence[Optimum], cold: Particles, designed: Tensor
    ) -> Particles:
        """`cold`, or if its proposal is poor the draws of a flow, which begins at `designed`."""
        target = surrogate.at(1.0)
        proposal = cold.implicit or self._defensive(cold.mixture, self.hot.mixture, modes, 1.0)
        if self._flow is None:
            efficiency = cold.efficiency
            if efficiency < _LEAST_EFFICIENCY:
                ratios = weighed(proposal, target, _TRIAL_DRAWS)[1]
                efficiency = effective_size(ratios) / _TRIAL_DRAWS if len(ratios) else 0.0
            if efficiency >= _LEAST_EFFICIENCY and not self.needs_flow:
                return cold
            points = torch.cat([self.hot.points[:500], cold.points[:500], designed])
            self._flow = AdaptiveFlow(points, self.model.coordinates.bounded)
            self._flow.adapt(proposal, target)
        self._flow.adapt(proposal, target)
        if self._flow.power < 0.5:  # it has yet to arrive
            return cold
        cold = self._resampled(self._flow.points, self._flow.weights, cold.mixture)
        # Flattened weights leave it a little wide, as the hot population should be.
        self.hot = self.hot._replace(points=torch.cat([cold.points, self.hot.points[::2]]))
        return cold

    def sampler(self, surrogate: Surrogate, modes: Sequence[Optimum], cold: Particles) -> Proposal:
        """The best proposal for the surrogate posterior, whose population is `cold`."""
        wide = _WIDE_SHARE, self._wide
        if self._flow is not None:
            mixture = self._defensive(cold.mixture, self.hot.mixture, modes, 1.0)
            for _ in range(_MOST_ROUNDS):
                self._flow.adapt(mixture, surrogate.at(1.0))
                if self._flow.power == 1:
                    break
            safe = Blend([(1.0, self._flow.proposal(mixture)), wide])
        elif cold.implicit is not None and cold.implicit.share < 0.5:
            return cold.implicit
        else:
            hot = self._defensive(self.hot.mixture, self._hotter, modes, self.beta)
            hot = refined(self.hot.mixture, hot, surrogate.at(self.beta))
            main = refined(cold.mixture, hot, surrogate.at(1.0))
            safe = Blend([(0.7, self._defensive(main, None, modes, 1.0)), (0.3, hot), wide])
        return self._mapped(surrogate, modes, 1.0, cold, safe).implicit or safe

    def _defensive(
        self, main: Mixture, hotter: Mixture | None, modes: Sequence[Optimum], beta: float
    ) -> Mixture:
        """A defensive mixture (Hesterberg, 1995), by which no mode and no rim is out of reach."""
        around = laplace(self.model, modes, beta)
        return blend([(0.75, main), (0.15, hotter), (0.09, around), (0.01, self._prior)])


def laplace(model: Model, modes: Sequence[Optimum], beta: float) -> Mixture | None:
    """A Gaussian at each mode, and one more beyond any seam of a circle that it straddles."""
    centres, precisions = [], []
    eye = torch.eye(model.dim).to(model.coordinates.centre)
    for mode in modes[:_MOST_LAPLACE]:
        precision = beta * mode.precision + (1 - beta) * eye
        room = mode.point.minimum(TURN - mode.point)
        sds = torch.linalg.inv(precision).diagonal().sqrt()
        turns = TURN * (TURN / 2 - mode.point).sign() * eye
        turns = turns[model.coordinates.periodic & (room < 3 * sds)]
        centres += [mode.point, *(mode.point + turns)]
        precisions += [precision] * (1 + len(turns))
    return gaussians(torch.stack(centres), torch.stack(precisions)) if centres else None
