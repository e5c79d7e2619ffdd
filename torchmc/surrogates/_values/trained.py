"""Trying the terms that are trained by gradient descent, against points that they never see."""

from typing import Any

from torch import Tensor

from torchmc._rng import seeded
from torchmc.surrogates._values.cloud import Cloud, quadratic_size
from torchmc.surrogates._values.least_squares import typical_error
from torchmc.surrogates._values.models import Base, Model, try_term
from torchmc.surrogates._values.neural import fit_neural
from torchmc.surrogates._values.ridges import Ridges, find_ridges
from torchmc.surrogates._values.selection import MAX_RICH
from torchmc.surrogates._values.terms import Gaussian, Term
from torchmc.surrogates._values.turning import distinct_axes, splines, turned

RIDGES, NEURAL = "Ridges", "Neural"
_HOLD_ONE_IN = 10
FEWEST_TO_TRAIN = 800
# Points per coefficient of the quadratic, below which a kind of term only learns them by heart.
_POINTS_PER_COEFFICIENT = {RIDGES: 4, NEURAL: 14}
# The most error that a trained term may have, over its rival's. Beyond its centres a Gaussian term
# falls back to the quadratic, which cuts off long tails, so there a closer fit counts for less.
_TO_WIN, _TO_WIN_OVER_GAUSSIAN = 0.9, 2.0


def trainable(cloud: Cloud) -> list[str]:
    """The kinds of term for which there are enough points."""
    count, dim = cloud.points.shape
    size = quadratic_size(dim)
    if not cloud.dense or size > MAX_RICH or count < FEWEST_TO_TRAIN:
        return []
    return [kind for kind, each in _POINTS_PER_COEFFICIENT.items() if count >= each * size]


def held_out(raw: Tensor) -> Tensor:
    """A mask of the points `[N, D]` that goes by their digits, and so is the same at each refit."""
    return (raw.frexp().mantissa.sum(1) * 2**20).long() % _HOLD_ONE_IN == 0


def best_trained(
    kinds: list[str], cloud: Cloud, held: Tensor, base: Base, rival: Model, starts: dict[str, Any]
) -> Model:
    """`rival`, or `base` with a trained term if that predicts the `held` points well enough."""
    if not _HOLD_ONE_IN < held.sum() < len(held) / 2:  # as on a grid of round numbers
        return rival

    def error(model: Model) -> float:
        return typical_error(model.solution.misses[held, None], cloud.weights[held].sqrt()).item()

    local = any(isinstance(term, Gaussian) for term in rival.terms)
    best, least = rival, (_TO_WIN_OVER_GAUSSIAN if local else _TO_WIN) * error(rival)
    lesson = cloud.points[~held], cloud.values[~held], cloud.weights[~held]
    for kind in kinds:
        # A private stream makes a fit a function of its data alone.
        with seeded(len(held), held.device):
            found = (fit_neural if kind == NEURAL else find_ridges)(*lesson, starts.get(kind))
        term = found if isinstance(found, Term) else _along(found, cloud, held, base)
        if not term.features(cloud.points).isfinite().all():
            continue
        model = try_term(cloud, base, term)
        if (own := error(model)) < least:
            best, least = Model(model.terms, model.solution._replace(error=own)), own
    return best


def _along(units: Tensor, cloud: Cloud, held: Tensor, base: Base) -> Ridges:
    axes = turned(distinct_axes(units[1:]), cloud, held, base.regression.basis)
    return Ridges(splines(axes, cloud.within(2)), units)
