"""Evaluating one point at a time."""

import math

from torch import Tensor

from torchmc._core.state import State
from torchmc._pyro.space import ModelSpace
from torchmc._targets.density import Density


class PointDensity(Density):
    """The evaluator under Pyro's driver, which has one chain and waits for the host at each step.

    So the checks that `Density` makes with masks can be made far more cheaply on Python numbers.
    """

    space: ModelSpace
    _unchecked = False

    def __call__(self, position: Tensor, beta: Tensor, *, grad: bool = False) -> State:
        if grad or self._may_be_random:
            self._unchecked = True
            return super().__call__(position, beta, grad=grad)
        if len(position) == 1:
            return self.state(position, *self.at(position), beta)
        prior, likelihood = beta.new_tensor([self.at(row) for row in position.split(1)]).unbind(1)
        return State(position, prior, likelihood, beta)

    def at(self, position: Tensor) -> tuple[float, float]:
        """The log prior and the log likelihood of `position` `[1, D]`; call without autograd."""
        if not math.isfinite(position.sum()):
            return -math.inf, -math.inf
        log_prior, log_likelihood = self.space.density(position[0])
        self.tally.count(self.space.take_runs())
        prior, likelihood = log_prior.item(), log_likelihood.item()
        if not math.isfinite(prior):
            return -math.inf, -math.inf
        if not likelihood < math.inf:
            self.tally.note(position, log_likelihood[None])
            self._unchecked, likelihood = True, -math.inf
        return prior, likelihood

    @staticmethod
    def state(position: Tensor, prior: float, likelihood: float, beta: Tensor) -> State:
        return State(position, beta.new_full((1,), prior), beta.new_full((1,), likelihood), beta)

    def raise_on_infinite(self) -> None:
        if self._unchecked:
            super().raise_on_infinite()
            self._unchecked = False
