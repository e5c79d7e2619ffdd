"""Where to evaluate next: draws of a tempered surrogate, by its predictive variance.

The temperature falls from the prior's to nearly the posterior's, each time as far as the surrogate
is still about right. So the draws close in from outside, and cover a valley from end to end.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmc._engine.drawing import Particles
from torchmc._engine.emulator import Focus
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.mixture import fit_mixture
from torchmc._engine.model import Model
from torchmc._engine.optimiser import Optimum
from torchmc._engine.pooled_drawing import drawer_for
from torchmc._engine.surrogate import Surrogate, log_likelihoods

# The first temperature is that at which this share of the draws from the prior matter.
_FIRST_SHARE = 0.3
# The tempered log likelihood may be off by this many nats at the next temperature,
_ALLOWED_SD = 2.0
# which is lower by a factor in this range. At a tenth of it, no calls are made.
_COOLING = 2.0, 30.0
# Each point of a wave is chosen among so many.
_CHOICE = 10
# The support has grown if over `_GROWN` of the draws lie where `_RIM` of the last design did.
_RIM, _GROWN = 0.01, 0.04


class Design:
    """The temperature, and the calls that were made at each.

    Attributes:
        last_beta: Where cooling ends: a little above the posterior's temperature, to learn its rim.
        waves: For each batch of calls, its `beta`, and its first row and its end in the table.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.drawer = model, drawer_for(model)
        self.last_beta = 1 / (1 + 3 / model.dim**0.5)
        self.waves: list[tuple[float, int, int]] = []
        self._designed: Particles | None = None
        self._level = math.inf

    @property
    def beta(self) -> float:
        """The inverse temperature; zero before the first fit."""
        return self.drawer.beta

    def focus(self, table: Evaluated, drawn: Tensor) -> Focus:
        """What the next fit has to get right. `drawn` `[N, D]` are the search's starts."""
        model = self.model
        heights = log_likelihoods(model, table)
        top, depth = heights.max().item(), model.dim / 2 + 2 * model.dim**0.5
        if not self.beta:
            rows = table.find(drawn, model.slow)
            rows = rows[heights[rows].isfinite()]
            rows = rows if len(rows) else heights.isfinite().nonzero()[:, 0]
            rows = rows[heights[rows].argsort(descending=True)][
                : math.ceil(_FIRST_SHARE * len(rows))
            ]
            beta = min(depth / max(top - heights[rows[-1]].item(), 1e-9), self.last_beta)
            points = torch.cat([table.points[rows], model.draw_prior(len(rows) + 5 * model.dim)])
            self.drawer.begin(points, beta)
        recent = torch.zeros_like(heights, dtype=torch.bool)
        for beta, first, end in self.waves:
            recent[first:end] |= beta >= self.beta / 4
        return Focus(
            self.drawer.hot.points, min(top - depth / self.beta, self._level), recent, self.beta
        )

    def cool(self, surrogate: Surrogate, modes: Sequence[Optimum]) -> None:
        """Follow a new `surrogate`, and lower the temperature until it needs more calls."""
        sd = self.beta * surrogate.sd(self.drawer.hot.points[:500]).median().item()
        while True:
            factor = min(max(_ALLOWED_SD / max(sd, 1e-9), _COOLING[0]), _COOLING[1])
            self.drawer.move(surrogate, modes, min(self.beta * factor, self.last_beta))
            points = self.drawer.hot.points[:500]
            sd = self.beta * surrogate.sd(points).median().item()
            if self.beta == self.last_beta or sd > _ALLOWED_SD / 10:
                break
        self._level = surrogate(points).log_likelihood.quantile(0.05).item()

    def posterior(
        self, surrogate: Surrogate, modes: Sequence[Optimum], table: Evaluated
    ) -> Particles:
        """A population of the surrogate posterior itself."""
        cold = self.drawer.cold(surrogate, modes)
        if surrogate.sd(cold.points[:500]).median() > _ALLOWED_SD:  # its shape is yet to change
            return cold
        designed = [table.points[first:end] for _, first, end in self.waves]
        return self.drawer.settled(surrogate, modes, cold, torch.cat([cold.points[:0], *designed]))

    def surrounds(self, table: Evaluated, mode: Optimum) -> bool:
        """Whether `table` has enough rows about `mode`, as an earlier run's archive may."""
        offsets = self.model.coordinates.offsets(table.points, mode.point)
        squares = (offsets @ mode.precision * offsets).sum(1) / self.model.dim
        return (
            int(((squares > 0.5) & (squares < 2 / self.last_beta)).sum()) >= self.model.least_design
        )

    def choose(self, surrogate: Surrogate, cold: Particles | None, count: int) -> Tensor:
        """`count` distinct particles, each with a chance in proportion to its uncertainty."""
        hot = self.drawer.hot
        points = torch.cat([hot.points, *([cold.points] if cold else [])]).unique(dim=0)
        if (lacking := _CHOICE * count - len(points)) > 0:
            points = torch.cat([points, self.drawer.more(surrogate, lacking)])
        terms = surrogate(points)
        success = terms.log_success.exp()
        variance = (self.beta * surrogate.sd(points)).square()
        variance = variance.clamp(max=20 * variance.median()) + 4 * success * (1 - success)
        odds = (variance + 1e-24).nan_to_num(0.0) * terms.log_prior.isfinite()
        weights = torch.ones_like(points[:, 0])
        self._designed = Particles(points, fit_mixture(hot.mixture, points, weights, split=False))
        return points[torch.multinomial(odds + 1e-100, min(count, len(points)))]

    def has_grown(self, surrogate: Surrogate, cold: Particles) -> bool:
        """Whether the surrogate's posterior reaches beyond the last design, or all the rows."""
        if (surrogate.predict(cold.points[:1000])[2] > 0.1).double().mean() > _RIM / 2:
            return True
        if self._designed is None:
            return False
        points, mixture, *_ = self._designed
        rim = mixture.log_prob(points).quantile(_RIM)
        return (mixture.log_prob(cold.points) < rim).double().mean().item() > _GROWN

    def pack(self) -> dict[str, Any]:
        return {"beta": self.beta, "waves": list(self.waves), "points": self.drawer.hot.points}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.waves, points = list(saved["waves"]), saved["points"]
        self.drawer.begin(points, saved["beta"], splits=4 if len(points) else 0)
