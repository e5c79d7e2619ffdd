"""Generations of importance draws, each from a proposal tuned on those before it."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmc._core.state import State, map_state
from torchmc._core.weights import effective_size, flatten_to_size
from torchmc._kernels.constrained import Unconstrained
from torchmc._run.records import pack_state, unpack_state
from torchmc._smc.fitting import make_cloud
from torchmc._smc.gradient_proposals import Field, Outline, hamiltonian_draws, langevin_draws
from torchmc._smc.start import MOST_BATCHES, check_weights, draw_prior
from torchmc._targets.density import Density
from torchmc.surrogates import Surrogate

_MOST_GENERATIONS = 40
# While learning, weights are flattened until they keep this share of a generation.
_LEARNING_ESS = 0.15
_SURROGATE_POINTS = 2000
_FEWEST = 20


class Generation(NamedTuple):
    """Evaluated draws and their unnormalised log weights `[C]`, in float64."""

    state: State
    log_weights: Tensor


class Generations:
    """Draws generations, each from a proposal that is tuned on those before it.

    A generation is drawn whole, and then evaluated batch by batch.

    Attributes:
        first: The proposal and the size of the first generation, if that is only to learn from.
        drawn: The generations, as far as they have been evaluated.
        waiting: The draws of the last generation that have not been.
        log_proposal: What to subtract from the log densities of `waiting`.
        powers: For each whole generation, the power on its weights that leaves enough of it to
            learn from. It reaches 1 once the proposal resembles the target.
    """

    def __init__(
        self, density: Density, first: tuple[Mapping[str, Distribution] | None, int] | None
    ) -> None:
        self.density, self.space, self.first = density, density.space, first
        self.drawn: list[Generation] = []
        self.waiting = self.log_proposal = torch.zeros(0)
        self.powers: list[float] = []
        self.path: list[dict[str, float]] = []

    def pack(self) -> dict[str, Any]:
        return {
            "drawn": [
                {"state": pack_state(state), "log_weights": log_weights}
                for state, log_weights in self.drawn
            ],
            "waiting": self.waiting,
            "log_proposal": self.log_proposal,
            "powers": list(self.powers),
            "path": list(self.path),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        device = self.space.device
        self.drawn = [
            Generation(unpack_state(part["state"], device), part["log_weights"].to(device))
            for part in saved["drawn"]
        ]
        self.waiting, self.log_proposal = (saved[k].to(device) for k in ("waiting", "log_proposal"))
        self.powers, self.path = list(saved["powers"]), list(saved["path"])

    def first_generation(self, parts: Mapping[str, Distribution] | None, count: int) -> None:
        if parts is None:
            position = draw_prior(self.space, count)
            self._queue(position, self.space.log_prior(position)[1])
        else:
            proposal = Unconstrained(parts, self.space, count, batched=False)
            position = proposal.sample()
            self._queue(position, proposal.log_prob(position))

    def next_generation(
        self, method: str, surrogate: Surrogate | None, count: int, num_steps: int
    ) -> None:
        outline = self._outline()
        field = self._exact_field if surrogate is None else self._learned_field(surrogate, outline)
        if method == "gradient":
            self._queue(*langevin_draws(outline, field, count))
        else:
            self._queue(*hamiltonian_draws(outline, field, count, num_steps))

    def learn(self, surrogate: Surrogate | None, count: int) -> None:
        """Draw one more generation, only to learn from."""
        if self.powers[-1] == 1:
            self.next_generation("gradient", surrogate, count, 0)
            return
        # The draws still stand for a flattened target, for which its gradient is far too steep.
        mixture = self._outline().mixture
        position = mixture.sample(count)
        self._queue(position, mixture.log_prob(position))

    def evaluate(self, count: int) -> None:
        """Weigh the next `count` of the waiting draws."""
        position = self.waiting[:count]
        state = self.density(position, position.new_ones(len(position)))
        self.density.raise_on_infinite()
        log_weights = (state.log_prior.double() - self.log_proposal[:count]) + state.log_likelihood
        log_weights = log_weights.nan_to_num(-math.inf, -math.inf, -math.inf)
        if len(self.drawn) > len(self.powers):
            earlier = self.drawn.pop()
            state = map_state(lambda *parts: torch.cat(parts), earlier.state, state)
            log_weights = torch.cat([earlier.log_weights, log_weights])
        self.drawn.append(Generation(state, log_weights))
        self.waiting, self.log_proposal = self.waiting[count:], self.log_proposal[count:]
        if not len(self.waiting) and not self._draw_on(log_weights):
            self._close(state, log_weights)

    def _draw_on(self, log_weights: Tensor) -> bool:
        """Add to a first generation that has too few draws of any weight to learn from."""
        if self.first is None or self.powers or len(log_weights) >= MOST_BATCHES * self.first[1]:
            return False
        if starved := bool(log_weights.isfinite().sum() < _FEWEST + 2 * self.space.dim):
            self.first_generation(*self.first)
        return starved

    def has_learned(self, num_generations: int | None) -> bool:
        powers = self.powers
        if num_generations is not None:
            return len(powers) >= num_generations
        stalled = len(powers) > 6 and max(powers[-6:]) < 1.1 * max(powers[:-6])
        return powers.count(1.0) >= 4 or stalled or len(powers) >= _MOST_GENERATIONS

    def _outline(self) -> Outline:
        """Pool the latest generations, each in proportion to its effective size and its power."""
        pool = [
            (state, power * log_weights)
            for (state, log_weights), power in zip(self.drawn[-4:], self.powers[-4:], strict=True)
            if power >= 0.8 * self.powers[-1]
        ]
        cloud = make_cloud(
            torch.cat([state.position for state, _ in pool]),
            torch.cat([part.softmax(0) * effective_size(part) for _, part in pool]),
        )
        if len(cloud.points) < 4:
            raise ValueError(
                f"Only {len(cloud.points)} draws have any weight, which is too few to learn from. "
                "Pass a proposal that is closer to the target, or use smc."
            )
        return Outline.of(cloud)

    def _learned_field(self, surrogate: Surrogate, outline: Outline) -> Field:
        # Each fit starts from nothing, so a checkpoint need not hold the last one.
        surrogate = copy.deepcopy(surrogate)
        if surrogate._uses_values:
            points = torch.cat([state.position for state, _ in self.drawn]).double()
            values = torch.cat([state.log_prob for state, _ in self.drawn]).double()
            rows = values.isfinite().nonzero()[
                -max(_SURROGATE_POINTS, len(self.drawn[-1].log_weights)) :, 0
            ]
            surrogate.fit(outline.whiten(points[rows]), values[rows])
        else:
            draws = torch.cat([half.resample(_SURROGATE_POINTS // 8) for half in outline.halves])
            surrogate.fit(outline.whiten(draws))

        def field(position: Tensor) -> Tensor:
            white = surrogate.gradient(outline.whiten(position))
            solved = torch.linalg.solve_triangular(outline.factor, white, upper=False, left=False)
            return solved.nan_to_num(0.0, 0.0, 0.0)

        return field

    def _exact_field(self, position: Tensor) -> Tensor:
        position = position.to(self.space.dtype)
        gradient = self.density.gradient(position, position.new_ones(len(position)))
        return gradient.double()

    def _queue(self, position: Tensor, log_proposal: Tensor) -> None:
        self.waiting, self.log_proposal = position.to(self.space.dtype), log_proposal

    def _close(self, state: State, log_weights: Tensor) -> None:
        check_weights(self.density, state, log_weights, f"in generation {len(self.path) + 1}")
        self.powers.append(
            flatten_to_size(log_weights, _LEARNING_ESS * log_weights.isfinite().sum().item())
        )
        count = self.density.tally.num_evaluations
        self.path.append({"ess": effective_size(log_weights), "num_evaluations": count})
