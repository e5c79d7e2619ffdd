"""The log evidence as the product of the stages' mean weights, with its error."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc._core.weights import log_mean_exp

_FEWEST_FAMILIES = 15


class Estimate(NamedTuple):
    """A log evidence and its variance."""

    value: float
    variance: float


def _num_families(family: Tensor) -> float:
    return len(family) ** 2 / family.bincount().double().square().sum().item()


def _small_sample_factor(family: Tensor) -> float:
    return 1 / max(1 - 1 / _num_families(family), 0.25)


class EvidenceTracker:
    """Multiplies the stages' mean weights together, and follows the genealogy for the error.

    To first order the error of the log evidence is the sum, over stages and particles, of
    `W - 1 / N`, for normalised weights `W`. Particles of different descent are independent, so the
    variance is the sum over families of each family's squared total (Chan and Lai). That counts
    the effect of poor mixing too. Families die out, so the count restarts when few are left.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self.value = self.closed_variance = 0.0
        self.family = torch.arange(count, device=device)
        self.totals = torch.zeros(count, dtype=torch.float64, device=device)

    def pack(self) -> dict[str, Any]:
        return {
            "value": self.value,
            "closed_variance": self.closed_variance,
            "family": self.family,
            "totals": self.totals,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.value, self.closed_variance = saved["value"], saved["closed_variance"]
        self.family, self.totals = saved["family"].to(self.family), saved["totals"].to(self.totals)

    def discount(self, worth: float, num_drawn: int) -> None:
        """Count that the first particles stand for `worth` of `num_drawn`, the rest weightless."""
        self.value = math.log(worth / num_drawn)
        self.closed_variance = 1 / len(self.family) - 1 / num_drawn

    def absorb(self, log_weights: Tensor, ancestors: Tensor) -> None:
        """Count a stage with these `log_weights`, after which `ancestors` were resampled."""
        self.value += log_mean_exp(log_weights).item()
        surplus = log_weights.softmax(0) - 1 / len(log_weights)
        self.totals = self.totals.index_add(0, self.family, surplus)
        if _num_families(self.family[ancestors]) < _FEWEST_FAMILIES:
            self.closed_variance += self._open_variance()
            self.family = torch.arange(len(ancestors), device=ancestors.device)
            self.totals = torch.zeros_like(self.totals)
        self.family = self.family[ancestors]

    def _open_variance(self) -> float:
        return self.totals.square().sum().item() * _small_sample_factor(self.family)

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.value, self.closed_variance + self._open_variance())
