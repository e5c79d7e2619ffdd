"""Random-walk Metropolis with independent steps in each coordinate."""

import math
from typing import Any

from torch import distributions as dist

from torchmc._core.checks import as_float_tensor, check_choice
from torchmc._core.state import State
from torchmc._kernels.base import Adapter
from torchmc._kernels.walk import Walk, WalkAdapter


class RandomWalk(Walk):
    """Random-walk Metropolis: `y = x + step_size * noise`.

    Args:
        step_size: The standard deviation of a step in unconstrained space: a number, or one per
            coordinate. It is kept as given. By default warm-up tunes one per coordinate.
        step_distribution: "gaussian" or "uniform".

    Example:
        >>> chains = sample(target, RandomWalk(step_size=0.5), init=[0.0, 0.0])
    """

    def __init__(self, *, step_size: Any = None, step_distribution: str = "gaussian") -> None:
        super().__init__()
        self.step_distribution = check_choice(
            "step_distribution", step_distribution, ("gaussian", "uniform")
        )
        self.step_size = None if step_size is None else as_float_tensor("step_size", step_size)
        if self.step_size is not None and not self.step_size.log().isfinite().all():
            raise ValueError(f"step_size={step_size!r} is out of range; pass positive numbers.")

    def setup(self, state: State) -> None:
        super().setup(state)
        if self.step_size is None:
            return
        dim = state.position.shape[1]
        if self.step_size.shape not in ((), (dim,)):
            raise ValueError(
                f"step_size has shape {list(self.step_size.shape)}; pass one number, or one for "
                f"each of the {dim} unconstrained coordinates."
            )
        self.scale.fill_(1.0)
        self.scale_tril = self.step_size.to(state.position).expand(dim).diag()

    def proposal(self, state: State) -> dist.Distribution:
        self._setup_if_new(state)
        position, sd = state.position, self.scale * self.scale_tril.diagonal()
        steps: dist.Distribution
        if self.step_distribution == "gaussian":
            steps = dist.Normal(position, sd, validate_args=False)
        else:
            reach = math.sqrt(3) * sd
            steps = dist.Uniform(position - reach, position + reach, validate_args=False)
        return dist.Independent(steps, 1, validate_args=False)

    def _overfits(self, dim: int, count: int) -> bool:
        return False

    def _adapter(self) -> Adapter | None:
        return WalkAdapter(dense=False, noisy=self._noisy) if self.step_size is None else None
