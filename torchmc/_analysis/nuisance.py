"""Integrating a simulator's fast parameters out, for each of many simulations.

Under another noise model the fast parameters are others, or mean something else, so draws of the
old ones are of no use. The simulations are, and the integral over fast parameters costs none.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import StudentT

from torchmc._core.linalg import cholesky
from torchmc._spaces.space import Space
from torchmc._targets.simulator import Simulator

# Values tried with each simulation. Their noise then adds little to that of the weights.
_TRIALS = 12
# The proposal is fitted on this many simulations. Each round closes in by the best of its trials.
_PILOT = 256
_MAX_ROUNDS = 40
# Tails heavy enough to keep weights bounded, and to let a proposal that is off walk on.
_FREEDOM = 6.0


class Proposal(NamedTuple):
    """A t distribution for fast positions, whose centre is linear in the slow ones."""

    slopes: Tensor
    factor: Tensor

    @classmethod
    def fit(cls, inputs: Tensor, positions: Tensor, weights: Tensor) -> "Proposal":
        """From `inputs` `[N, S]`, `positions` `[N, K, F]` and `weights` `[N, K]` that sum to 1."""
        mass = weights.sum(1, keepdim=True)
        positions = positions.where(weights[..., None] > 0, 0.0)
        gram = inputs.T @ (mass * inputs)
        sums = inputs.T @ (weights[..., None] * positions).sum(1)
        slopes = torch.linalg.pinv(gram, hermitian=True) @ sums
        gaps = (positions - (inputs @ slopes)[:, None]) * weights.sqrt()[..., None]
        covariance = gaps.flatten(0, 1).T @ gaps.flatten(0, 1)
        floor = torch.diag(1e-10 * covariance.diagonal() + 1e-200)
        return cls(slopes, cholesky(covariance + floor))

    def draw(self, inputs: Tensor) -> Tensor:
        noise = self._noise().sample((len(inputs), len(self.factor)))
        return inputs @ self.slopes + noise @ self.factor.T

    def log_prob(self, inputs: Tensor, position: Tensor) -> Tensor:
        gaps = position - inputs @ self.slopes
        noise = torch.linalg.solve_triangular(self.factor, gaps.T, upper=False).T
        return self._noise().log_prob(noise).sum(1) - self.factor.diagonal().log().sum()

    def _noise(self) -> StudentT:
        return StudentT(self.factor.new_tensor(_FREEDOM), validate_args=False)


class Nuisance:
    """The integral of prior times likelihood over the fast parameters, at N simulations.

    Args:
        model: Its prior is a dict.
        outputs: `[N, M]`.
        slow: The other parameters, `[N, ...]`.
        weights: `[N]`, which simulations matter.
    """

    def __init__(
        self, model: Simulator, outputs: Tensor, slow: dict[str, Tensor], weights: Tensor
    ) -> None:
        self._model, self._outputs, self._slow, self._weights = model, outputs, slow, weights
        priors = {name: model.prior[name] for name in model._fast}
        self._space = Space(priors, named=True, dtype=torch.float64, device=outputs.device)
        flat = torch.cat([part.reshape(len(part), -1) for part in slow.values()], 1).double()
        flat = flat - weights @ flat
        flat = flat / (weights @ flat.square()).sqrt().clamp(min=1e-300)
        self._inputs = torch.cat([torch.ones_like(flat[:, :1]), flat], 1)

    def log_integral_at(self, values: dict[str, Tensor]) -> Tensor:
        """`[N]`, given posterior draws of the fast parameters.

        With that draw among the trials, the reciprocal is unbiased, as a weight's divisor must be.
        """
        own = self._space.unconstrain(values)
        proposal = Proposal.fit(self._inputs, own[:, None], self._weights[:, None])
        return self._trials(proposal, slice(None), own)[1].logsumexp(1) - math.log(_TRIALS)

    def draw(self) -> tuple[dict[str, Tensor], Tensor]:
        """Fast parameters for each simulation, and the log of an unbiased integral `[N]`."""
        positions, log_weights = self._trials(self._adapted(), slice(None))
        gumbel = -torch.empty_like(log_weights).exponential_().log()
        chosen = (log_weights + gumbel).argmax(1)
        values = self._space.constrain(positions.take_along_dim(chosen[:, None, None], 1)[:, 0])
        return dict(values), log_weights.logsumexp(1) - math.log(_TRIALS)  # type: ignore[arg-type]

    def _adapted(self) -> Proposal:
        rows = torch.multinomial(self._weights, _PILOT, replacement=True)
        inputs = self._inputs[rows]
        positions = self._space.sample_prior(_PILOT * _TRIALS).view(_PILOT, _TRIALS, -1)
        weights = positions.isfinite().all(2).double()
        sizes = [0.0, 0.0, 0.0]
        for _ in range(_MAX_ROUNDS):
            proposal = Proposal.fit(inputs, positions, weights / weights.sum())
            positions, log_weights = self._trials(proposal, rows)
            weights = log_weights.softmax(1).nan_to_num(0.0)
            sizes.append((weights.sum() / weights.square().sum()).item())
            # Once several trials in each row count, a size that has stopped rising has arrived.
            if not weights.any() or _TRIALS / 4 < sizes[-1] < 1.03 * sizes[-3]:
                break
        return proposal

    def _trials(
        self, proposal: Proposal, rows: Tensor | slice, first: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Positions `[N, K, F]` and their log weights `[N, K]`."""
        inputs, outputs = self._inputs[rows], self._outputs[rows]
        slow = {name: part[rows] for name, part in self._slow.items()}
        positions = [proposal.draw(inputs) for _ in range(_TRIALS)]
        if first is not None:
            positions[0] = first
        logs = []
        for position in positions:
            fast, log_prior = self._space.log_prior(position)
            log_likelihood = self._model._log_likelihood(outputs, {**slow, **fast})  # type: ignore[dict-item]
            logs.append(log_prior + log_likelihood - proposal.log_prob(inputs, position))
        log_weights = torch.stack(logs, 1).nan_to_num(-math.inf, -math.inf, -math.inf)
        return torch.stack(positions, 1), log_weights
