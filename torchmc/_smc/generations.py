"""Generations of importance draws, each from a proposal tuned on those before it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from tqdm import tqdm

from torchmc._kernels.constrained import Unconstrained
from torchmc._smc.gradient_proposals import (
    Field,
    Outline,
    hamiltonian_draws,
    langevin_draws,
    resample,
)
from torchmc._smc.mixture import make_cloud
from torchmc._smc.start import check_weights, draw_prior
from torchmc._state import State, map_state
from torchmc._targets.density import Density
from torchmc._weights import effective_size, flatten_to_size
from torchmc.surrogates import Surrogate

_MOST_GENERATIONS = 40
# While learning, weights are flattened until they keep this share of a generation.
_LEARNING_ESS = 0.15
_SURROGATE_POINTS = 2000
_BATCH = 2000


class Generation(NamedTuple):
    """Evaluated draws and their unnormalised log weights `[C]`, in float64."""

    state: State
    log_weights: Tensor


class Generations:
    """Draws generations, each from a proposal that is tuned on those before it.

    Attributes:
        powers: For each generation, the power on its weights that leaves enough of it to learn
            from. It reaches 1 once the proposal resembles the target.
    """

    def __init__(self, density: Density, bar: tqdm) -> None:
        self.density, self.space, self.bar = density, density.space, bar
        self.drawn: list[Generation] = []
        self.powers: list[float] = []
        self.path: list[dict[str, float]] = []

    def first_generation(self, parts: Mapping[str, Distribution] | None, count: int) -> Generation:
        if parts is None:
            state = self._evaluate(draw_prior(self.space, count))
            return self._record(state, state.log_likelihood.double())
        proposal = Unconstrained(parts, self.space, count, batched=False)
        position = proposal.sample()
        return self._weigh(position, proposal.log_prob(position))

    def next_generation(
        self, method: str, surrogate: Surrogate | None, count: int, num_steps: int
    ) -> Generation:
        outline = self._outline()
        field = self._exact_field if surrogate is None else self._learned_field(surrogate, outline)
        if method == "gradient":
            return self._weigh(*langevin_draws(outline, field, count))
        return self._weigh(*hamiltonian_draws(outline, field, count, num_steps))

    def learn(self, surrogate: Surrogate | None, count: int) -> None:
        """Draw one more generation, only to learn from."""
        if self.powers[-1] == 1:
            self.next_generation("gradient", surrogate, count, 0)
            return
        # The draws still stand for a flattened target, for which its gradient is far too steep.
        mixture = self._outline().mixture
        position = mixture.sample(count)
        self._weigh(position, mixture.log_prob(position))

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
            torch.cat([part.log_softmax(0) + math.log(effective_size(part)) for _, part in pool]),
            torch.cat([self.powers[-1] * state.log_prob for state, _ in pool]),
        )
        if len(cloud.points) < 4:
            raise ValueError(
                f"Only {len(cloud.points)} draws have any weight, which is too few to learn from. "
                "Pass a proposal that is closer to the target, or use smc."
            )
        return Outline.of(cloud)

    def _learned_field(self, surrogate: Surrogate, outline: Outline) -> Field:
        if surrogate._uses_values:
            points = torch.cat([state.position for state, _ in self.drawn]).double()
            values = torch.cat([state.log_prob for state, _ in self.drawn]).double()
            rows = values.isfinite().nonzero()[
                -max(_SURROGATE_POINTS, len(self.drawn[-1].log_weights)) :, 0
            ]
            surrogate.fit(outline.whiten(points[rows]), values[rows])
        else:
            draws = torch.cat([resample(half, _SURROGATE_POINTS // 8) for half in outline.halves])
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

    def _evaluate(self, position: Tensor) -> State:
        states = []
        for part in position.to(self.space.dtype).split(_BATCH):
            states.append(self.density(part, part.new_ones(len(part))))
            self.bar.update(self.density.tally.num_evaluations - self.bar.n)
        return map_state(lambda *parts: torch.cat(parts), *states)

    def _weigh(self, position: Tensor, log_proposal: Tensor) -> Generation:
        state = self._evaluate(position)
        log_weights = state.log_prob.double() - log_proposal
        return self._record(state, log_weights.nan_to_num(-math.inf, -math.inf, -math.inf))

    def _record(self, state: State, log_weights: Tensor) -> Generation:
        check_weights(self.density, state, log_weights, f"in generation {len(self.path) + 1}")
        self.drawn.append(Generation(state, log_weights))
        self.powers.append(
            flatten_to_size(log_weights, _LEARNING_ESS * log_weights.isfinite().sum().item())
        )
        count = self.density.tally.num_evaluations
        self.path.append({"ess": effective_size(log_weights), "num_evaluations": count})
        return self.drawn[-1]
