"""Deciding when the particles have moved far enough."""

import torch
from torch import Tensor

from torchmc._state import State
from torchmc._stateful import Stateful


class MixingGauge(Stateful):
    """Measures how much the particles remember of where a stage began.

    It correlates ranks, which heavy tails and changes of scale leave alone.
    """

    ordered: Tensor
    first_ranks: Tensor

    def __init__(self, state: State) -> None:
        super().__init__()
        self.restart(state)

    def restart(self, state: State) -> None:
        self._keep(ordered=_features(state).sort(1).values)
        self._keep(first_ranks=self._ranks(state))

    def memory(self, state: State) -> tuple[float, float]:
        """The correlation with the start: of the log likelihood, and of the slow coordinates."""
        correlations = (self.first_ranks * self._ranks(state)).sum(1)
        return correlations[0].item(), correlations[1:].quantile(0.9).item()

    def _ranks(self, state: State) -> Tensor:
        ranks = torch.searchsorted(self.ordered, _features(state)).double()
        return torch.nn.functional.normalize(ranks - ranks.mean(1, keepdim=True), dim=1)


def _features(state: State) -> Tensor:
    return torch.cat([state.log_likelihood[None], state.position.T])
