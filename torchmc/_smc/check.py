"""The closing check: fresh draws of known density, weighed against the final particles."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._smc.evidence import Estimate
from torchmc._weights import effective_size, log_mean_exp

# Below this effective size the weights' own variance says little about their error.
_FEWEST = 40
# From here on they are believed even against the product of the stages' mean weights.
_PLENTY = 200
# Kolmogorov's statistic passes this about one time in a hundred.
_KOLMOGOROV = 1.63
# A smaller difference in any probability is not worth a warning, however certain.
_TOLERANCE = 0.1
# The mean correlation that the stages' moves may leave, if the evidence is to rest on them alone:
# when the check has failed, and when there is none.
_MIXED, _UNCHECKED_MIXED = 0.25, 0.5
# The variance of that evidence at which runs begin to lose one of several modes as often as not.
_LOSING = 0.05
# Where the likelihood says next to nothing, that evidence has this many times less variance.
_SHARPER = 10
_REMEDY = "Raise max_evaluations, or num_particles and num_moves if you set them, or use infer()."


class Check(NamedTuple):
    """What independent draws from a mixture `q` say about a target `p`.

    Their weights `p / q` estimate the evidence however badly the particles have mixed.

    Attributes:
        size: The weights' effective size.
        mismatch: The largest difference between the distributions of `p / q` at the particles and
            at the weighted draws; 0 if it is small, or may be chance.
        settled: Whether the particles' log likelihoods had stopped rising.
    """

    estimate: Estimate
    size: float
    mismatch: float
    settled: bool

    @classmethod
    def of(cls, ratios: Tensor, levels: Tensor, worth: float) -> "Check | None":
        """From `[M, 2, N]`: `log p / q` at N particles and N draws, M times; NaN where missing.

        Args:
            levels: `[K, 2]`, the mean and sd of the particles' log likelihoods after each move.
            worth: How many independent points the particles are worth.
        """
        present = ~ratios[:, 1].isnan()
        held, drawn = ratios[:, 0][present], ratios[:, 1][present].sort().values
        if not drawn.isfinite().any():
            return None
        size = effective_size(drawn)
        # Particles above every draw stand for mass that the draws have missed.
        missed = min(0.9, (held > drawn[-1]).double().mean().item())
        # The more uneven weights are, the more of their variance lies in a tail not yet seen.
        unseen = 1 + 3 * (1 - size / len(drawn)) ** 2
        variance = unseen * max(0.0, 1 / size - 1 / len(drawn)) + math.log1p(-missed) ** 2
        value = log_mean_exp(drawn).item() - math.log1p(-missed)
        gap = _distance(held.sort().values, drawn)
        chance = _KOLMOGOROV * math.sqrt(1 / size + 1 / min(len(held), worth))
        mismatch = gap if gap > max(chance, _TOLERANCE) else 0.0
        settled = _rise(levels) < max(_TOLERANCE, 2 / math.sqrt(worth))
        return cls(Estimate(value, variance), size, mismatch, settled)

    def exceeds(self, product: Estimate) -> bool:
        """Whether the draws show more mass than `product`. Mean weights are seldom far too high."""
        noise = math.sqrt(product.variance + 1 / self.size)
        return self.estimate.value - product.value > 3 * noise

    def is_sound(self, product: Estimate) -> bool:
        """Whether the draws bear the particles out, and `estimate` can be believed."""
        if self.mismatch or self.size < _FEWEST:
            return False
        # Particles that lagged may have caught up, or be sinking slowly down a funnel.
        return not self.exceeds(product) or (self.size >= _PLENTY and self.settled)


class Verdict(NamedTuple):
    """The estimate to report, and a warning or None."""

    estimate: Estimate
    doubt: str | None = None


def judge(product: Estimate, check: Check | None, memory: float, *, separated: bool) -> Verdict:
    """Believe a sound check; failing that, the stages' `product` if their moves have mixed.

    Args:
        memory: The mean correlation that each stage's moves left.
        separated: Whether there are several modes. The check is blind to one that was lost, and
            the chance of that grows steeply with the noise of the stages, which `product` states.
    """
    # The draws come from a fit to the particles. If those barely moved, few draws prove little.
    stuck = memory > _UNCHECKED_MIXED and check is not None and check.size < _PLENTY
    if check is not None and check.is_sound(product) and not stuck:
        if _SHARPER * product.variance < check.estimate.variance and not check.exceeds(product):
            return Verdict(product)
        lost = separated * product.variance * min(1.0, product.variance / _LOSING) ** 2
        return Verdict(Estimate(check.estimate.value, check.estimate.variance + lost))
    if check is not None and check.exceeds(product):
        gap = check.estimate.value - product.value
        return Verdict(
            Estimate(check.estimate.value, check.estimate.variance + gap**2),
            f"Fresh draws show a log evidence {gap:.2f} above that of the particles, which "
            "therefore miss much of the posterior. The evidence may be higher still, by more than "
            f"its stated error. {_REMEDY}",
        )
    if check is not None and check.mismatch:
        return Verdict(
            product,
            f"The particles disagree with fresh, weighted draws by {check.mismatch:.2f} in one "
            "probability, so a mode or a tail has the wrong share, and the evidence may be off by "
            f"more than its stated error. {_REMEDY}",
        )
    if memory > (_UNCHECKED_MIXED if check is None else _MIXED):
        return Verdict(
            product,
            f"The moves left the particles correlated with where they were ({memory:.2f} a stage), "
            "and fresh draws could not confirm the result, so the evidence may be off by more "
            f"than its stated error. {_REMEDY}",
        )
    if separated:
        return Verdict(
            product,
            "The posterior has separate modes, and fresh draws could not confirm their shares, so "
            f"the evidence may be off by more than its stated error. {_REMEDY}",
        )
    return Verdict(product)


def _rise(levels: Tensor) -> float:
    """From the second quarter of the moves to the last, in standard deviations."""
    if len(levels) < 2:
        return 0.0
    _, early, _, late = levels.repeat_interleave(4, 0).view(4, -1, 2).mean(1)
    return ((late[0] - early[0]) / late[1]).nan_to_num(0.0).item()


def _distance(held: Tensor, drawn: Tensor) -> float:
    """Kolmogorov's distance between sorted values, those in `drawn` weighted by their `exp`."""
    below = torch.nn.functional.pad(drawn.softmax(0).cumsum(0), (1, 0))
    of_drawn = below[torch.searchsorted(drawn, held, right=True)]
    of_held = torch.searchsorted(held, held, right=True) / len(held)
    return (of_drawn - of_held).abs().max().item()
