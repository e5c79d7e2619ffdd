"""Deciding when the particles have moved far enough."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torchmc._core.state import State


class MixingGauge:
    """Measures how much the particles remember of where a stage began.

    It correlates ranks, which heavy tails and changes of scale leave alone.
    """

    def __init__(self) -> None:
        self.ordered = self.first_ranks = torch.zeros(0)

    def restart(self, state: State) -> None:
        self.ordered = _features(state).sort(1).values
        self.first_ranks = self._ranks(state)

    def pack(self) -> dict[str, Tensor]:
        return {"ordered": self.ordered, "first_ranks": self.first_ranks}

    def restore(self, saved: Mapping[str, Tensor], device: torch.device) -> None:
        self.ordered, self.first_ranks = (saved[k].to(device) for k in ("ordered", "first_ranks"))

    def memory(self, state: State) -> tuple[float, float]:
        """The correlation with the start: of the log likelihood, and of the slow coordinates."""
        correlations = (self.first_ranks * self._ranks(state)).sum(1)
        return correlations[0].item(), correlations[1:].quantile(0.9).item()

    def _ranks(self, state: State) -> Tensor:
        ranks = torch.searchsorted(self.ordered, _features(state)).double()
        return torch.nn.functional.normalize(ranks - ranks.mean(1, keepdim=True), dim=1)


def _features(state: State) -> Tensor:
    return torch.cat([state.log_likelihood[None], state.position.T])
