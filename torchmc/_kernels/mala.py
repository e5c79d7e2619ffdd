"""The Metropolis-adjusted Langevin algorithm."""

import torch
from torch import Tensor
from torch import distributions as dist

from torchmc._adapt.base import Adapter
from torchmc._adapt.gradient import GradientAdapter
from torchmc._adapt.metric import apply, apply_transposed
from torchmc._kernels.gradient import GradientKernel
from torchmc._kernels.metropolis import Move
from torchmc._state import Evaluate, State


class MALA(GradientKernel):
    """Langevin proposals: `y ~ N(x + s^2 / 2 * C @ grad(x), s^2 * C)`, with one gradient a step.

    Args:
        step_size: `s`, kept as given. By default warm-up tunes it.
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
        return 0.5 * self.step_size * apply_transposed(self.factor, state.grad)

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
