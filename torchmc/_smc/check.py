"""The engine's check of independent draws, and which of a run's two evidences to give."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._core.weights import effective_size
from torchmc._engine.check import Candidates, Check
from torchmc._smc.evidence import Estimate

# The check gives the evidence if the pilot forecasts this effective size for its weights.
_ENOUGH = 80
# Weights that bound the error of a probability no better than this state too small an error.
_UNEVEN = 0.2
# A smaller difference in any probability is not worth a warning, however certain.
_TOLERANCE = 0.1
# Kolmogorov's statistic passes this about one time in a hundred.
_KOLMOGOROV = 1.63
# The mean correlation that the stages' moves may leave, if the evidence is to rest on them alone:
# where a mixture fits too badly for a check, and where none was tried.
_MIXED, _UNCHECKED_MIXED = 0.25, 0.5
_REMEDY = "Raise max_evaluations, or num_particles and num_moves if you set them, or use infer()."


class Weighed(NamedTuple):
    """An importance sample.

    Attributes:
        evidence: The log of the mean weight.
        size: The weights' effective size.
        error: At 95%, bounds the error of a probability, with a Pareto tail beyond those seen.
        uneven: Whether that is large, and not only because the draws are few.
    """

    evidence: Estimate
    size: float
    error: float
    uneven: bool


def weigh(log_weights: Tensor) -> Weighed:
    """Check `log_weights` `[N]`: the proposal is the surrogate, and each draw is picked once."""
    if not log_weights.isfinite().any():
        return Weighed(Estimate(-math.inf, math.inf), 0.0, 1.0, True)
    count, size = len(log_weights), effective_size(log_weights)
    even, rows = torch.full_like(log_weights, 1 / count), torch.arange(count).to(log_weights.device)
    check = Check(Candidates(log_weights[:, None], even.log(), 0 * even, even, 0 * rows), 1)
    check.picks = rows
    check.tell(rows, log_weights)
    verdict = check.judge(_TOLERANCE, exact=True)
    assert verdict is not None
    # The verdict's own would count the noise of these draws twice, as candidates and as picks.
    variance = max(0.0, count / size - 1) / (count - 1) if count > 1 else math.inf
    # Rare, large weights are more often missed than met, so allow for one more like the largest.
    variance += log_weights.softmax(0).max().item() ** 2
    uneven = verdict.error > _UNEVEN and size < count / 4
    return Weighed(Estimate(verdict.log_evidence, variance), size, verdict.error, uneven)


class Verdict(NamedTuple):
    """The estimate to report, whether it is the check's, and a warning or None."""

    estimate: Estimate
    checked: bool
    doubt: str | None


def earns_trust(pilot: Sequence[Tensor], check: Sequence[Tensor], stages: Estimate) -> bool:
    """Whether the check is to give the evidence. Of its rounds, only their number counts."""
    tried = _fresh(pilot, 1).sort().values
    if len(tried) < 2 or not check:
        return False
    # The pilot's first mixtures are its worst, so one outlier is forgiven.
    forecast = weigh(tried[:-1]).size / len(tried) * len(check) * check[0].shape[1]
    exact = stages.variance < 1e-12  # the likelihood is flat
    return (forecast >= _ENOUGH and not exact) or _exceeds(weigh(tried), stages)


def judge(
    stages: Estimate, pilot: Sequence[Tensor], check: Sequence[Tensor], memory: float, modes: int
) -> Verdict:
    """The evidence of the check if the pilot earned it trust, and else that of the `stages`.

    What the check shows can bring a warning, but never changes whose evidence is given.

    Args:
        pilot: Rounds of `Closing.ratios`, as is `check`.
        memory: The mean correlation that each stage's moves left.
        modes: How many the search found.
    """
    drawn, doubt = _fresh(check, 1), None
    weighed = weigh(drawn)
    if weighed.size and earns_trust(pilot, check, stages):
        held = _fresh(check[len(check) // 2 :], 0)
        # Particles above every draw stand for mass that the draws have missed.
        missed = (held > drawn.max()).double().mean().item()
        chance = math.hypot(weighed.error, _KOLMOGOROV / math.sqrt(check[0].shape[1]))
        if weighed.uneven:
            doubt = f"The weights of fresh draws have an effective size of only {weighed.size:.0f}"
        elif (gap := _distance(held, drawn)) > max(_TOLERANCE, chance):
            doubt = (
                f"The particles disagree with fresh, weighted draws by {gap:.2f} in one "
                "probability: a mode or a tail has the wrong share"
            )
        value, variance = weighed.evidence
        value -= math.log1p(-min(missed, 0.5))
        return Verdict(Estimate(value, variance + missed**2), True, _warning(doubt))
    if _exceeds(weighed, stages):
        doubt = (
            f"Fresh draws show a log evidence {weighed.evidence.value - stages.value:.2f} above "
            "that of the particles: these miss much of the posterior"
        )
    elif memory > (_MIXED if pilot else _UNCHECKED_MIXED):
        doubt = (
            f"The moves left the particles correlated with where they were ({memory:.2f} a stage), "
            "and fresh draws could not confirm the result"
        )
    elif modes > 1:
        doubt = "The posterior has separate modes, and fresh draws could not confirm their shares"
    return Verdict(stages, False, _warning(doubt))


def _warning(doubt: str | None) -> str | None:
    return doubt and f"{doubt}, so the evidence may be off by more than its stated error. {_REMEDY}"


def _fresh(rounds: Sequence[Tensor], row: int) -> Tensor:
    """`[N]`, the ratios at the particles (0) or the proposals (1), where these were fresh draws."""
    ratios = torch.cat([part[row] for part in rounds]) if rounds else torch.zeros(0)
    return ratios[~ratios.isnan()]


def _exceeds(weighed: Weighed, stages: Estimate) -> bool:
    """Whether draws show more mass than the stages did. A mean weight is seldom far too high."""
    noise = math.sqrt(stages.variance + 1 / max(weighed.size, 1))
    return weighed.evidence.value - stages.value > 3 * noise


def _distance(held: Tensor, drawn: Tensor) -> float:
    """Kolmogorov's distance between two samples, the values in `drawn` weighted by their `exp`."""
    held, drawn = held.sort().values, drawn.sort().values
    below = torch.nn.functional.pad(drawn.softmax(0).cumsum(0), (1, 0))
    of_drawn = below[torch.searchsorted(drawn, held, right=True)]
    of_held = torch.searchsorted(held, held, right=True) / len(held)
    return (of_drawn - of_held).abs().max().item()
