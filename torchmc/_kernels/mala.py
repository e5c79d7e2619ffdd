"""The Metropolis-adjusted Langevin algorithm."""

import math

import torch
from torch import Tensor
from torch import distributions as dist

from torchmc._core.state import Evaluate, State
from torchmc._kernels.base import Adapter
from torchmc._kernels.gradient import GradientAdapter, GradientKernel
from torchmc._kernels.metropolis import Move
from torchmc._learn.metric import apply, apply_transposed


class MALA(GradientKernel):
    """Langevin proposals: `y ~ N(x + s^2 / 2 * C @ grad(x), s^2 * C)`, with one gradient a step.

    Args:
        step_size: `s`, kept as given. By default warm-up tunes it, and the drift is then capped at
            about the length of the noise, so that chains do not stick where the target is steep.
        mass: The form of `C`, the inverse mass matrix: "diagonal" or "dense", both learned in
            warm-up, or "identity". "auto" is dense up to 100 dimensions and diagonal beyond, or
            the identity if `step_size` is given.
        target_accept: The acceptance rate to which the step size is tuned.

    Example:
        >>> chains = sample(lambda x: -x.square().sum(1), MALA(), init=[0.0, 0.0])
    """

    def __init__(
        self, *, step_size: float | None = None, mass: str = "auto", target_accept: float = 0.574
    ) -> None:
        super().__init__(step_size, mass, target_accept)

    def proposal(self, state: State) -> dist.Distribution:
        self._setup_if_new(state)
        factor = self.step_size * self.factor
        mean = state.position + apply(factor, self._drift(state))
        if factor.ndim == 1:
            steps = dist.Normal(mean, factor, validate_args=False)
            return dist.Independent(steps, 1, validate_args=False)
        # QR reaches the triangular factor without squaring the condition number.
        upper = torch.linalg.qr(factor.T, mode="r").R
        scale_tril = upper.T * upper.diagonal().sign()
        return dist.MultivariateNormal(mean, scale_tril=scale_tril, validate_args=False)

    def _drift(self, state: State) -> Tensor:
        """The mean jump, in units of the noise."""
        drift = 0.5 * self.step_size * apply_transposed(self.factor, state.grad)
        if self._step_size is not None:
            return drift
        longest = 1 + math.sqrt(drift.shape[1])
        return drift / (drift.norm(dim=1, keepdim=True) / longest).clamp(min=1)

    def _move(self, state: State, evaluate: Evaluate) -> Move:
        # The same draw and ratio as `proposal` gives, in whitened form, where no solve is needed.
        noise = torch.randn_like(state.position)
        jump = noise + self._drift(state)
        position = state.position + self.step_size * apply(self.factor, jump)
        proposed = evaluate(position, state.beta, grad=True)
        back = jump + self._drift(proposed)
        return Move(proposed, 0.5 * (noise.square() - back.square()).sum(1))

    def _adapter(self) -> Adapter | None:
        tuning = self._tuning()
        return GradientAdapter(**tuning) if any(tuning.values()) else None
