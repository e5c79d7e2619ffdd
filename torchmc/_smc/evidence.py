"""Estimates of the log evidence from one SMC run, with their errors."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from scipy.optimize import brentq
from torch import Tensor

from torchmc._weights import log_mean_exp

_FEWEST_FAMILIES = 15


class Estimate(NamedTuple):
    """A log evidence and its variance."""

    value: float
    variance: float


def clustered_variance(terms: Tensor, family: Tensor) -> float:
    """The variance of `terms.sum()`, for centred terms `[N]` that depend only within families."""
    totals = torch.zeros_like(terms).index_add_(0, family, terms)
    return totals.square().sum().item() * _small_sample_factor(family)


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


def bridge(ratios: Tensor, family: Tensor) -> Estimate | None:
    """Meng and Wong's bridge estimate of `log Z`, or None if the two samples hardly overlap.

    Args:
        ratios: `[M, 2, N]`, `log p / q` at draws from `p / Z` (index 0) and from `q` (index 1).
            NaN marks a missing pair.
        family: `[N]`, which columns are related.
    """
    # Particles that lag behind in some region bias the estimate, the more so the more they count.
    # So they count for little, and the shift when they count for more goes into the error.
    estimate, check = _bridge(ratios, family, 0.02), _bridge(ratios, family, 0.5)
    if estimate is None or check is None:
        return None
    return Estimate(estimate.value, estimate.variance + (estimate.value - check.value) ** 2)


def _bridge(ratios: Tensor, family: Tensor, worth: float) -> Estimate | None:
    """The estimate in which a particle has `worth` times the weight of a proposal."""
    present = ~ratios[:, 1].isnan()
    if present.sum() < 50:
        return None
    at_particles, at_proposals = ratios[:, 0][present], ratios[:, 1][present]

    def terms(log_evidence: float) -> tuple[Tensor, Tensor]:
        shift = math.log(worth) - log_evidence
        return (at_proposals + shift).sigmoid(), worth * (-at_particles - shift).sigmoid()

    def imbalance(log_evidence: float) -> float:
        return torch.sub(*terms(log_evidence)).mean().item()

    centre = at_particles.median().item()
    if not imbalance(centre - 30) > 0 > imbalance(centre + 30):
        return None
    value = brentq(imbalance, centre - 30, centre + 30, xtol=1e-6)
    forth, back = terms(value)
    if min(part.sum() ** 2 / part.square().sum() for part in (forth, back)) < 50:
        return None
    slope = (forth * (1 - forth) + back * (1 - back / worth)).sum()
    influence = torch.zeros_like(ratios[:, 0]).masked_scatter_(present, (forth - back) / slope)
    return Estimate(value, clustered_variance(influence.sum(0), family))


def combine(first: Estimate, second: Estimate | None) -> Estimate:
    """Weight two estimates by their precisions. If they clash, widen the error to match."""
    if second is None or first.variance + second.variance == 0:
        return first
    total, gap = first.variance + second.variance, second.value - first.value
    variance = first.variance * second.variance / total * max(1.0, gap**2 / total / 4)
    return Estimate(first.value + gap * first.variance / total, variance)
