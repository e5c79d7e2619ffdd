"""Finding the parameters that set the scale of others, and at what rates."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc.surrogates._values.cloud import Cloud
from torchmc.surrogates._values.least_squares import Solution
from torchmc.surrogates._values.models import GOOD_ENOUGH, Base, Model, try_term
from torchmc.surrogates._values.scaled import Scaled
from torchmc.surrogates._values.terms import Term

# Each takes as many coefficients as the quadratic, and all together at most so many.
_MOST_SCALES, _MOST_COEFFICIENTS = 3, 700
_POINTS_PER_COEFFICIENT = 1.5
# A parameter is tried if widening everything with it would explain this share of the residuals,
# this share of what the clearest explains, and this many times what chance would.
_SUSPECT, _BESIDE_CLEAREST, _BEYOND_CHANCE = 0.015, 0.3, 20
# The first guesses at a rate, in e-folds per standard deviation.
_RATES = 1.0, 3.0
# Gauss-Newton steps go on while each leaves at most this share of the error, up to so many.
_PROGRESS, _MOST_STEPS = 0.9, 12
# No step changes an exponent by a larger sd.
_LONGEST_STEP = 1.5
# Over more e-folds than this, the features need a slower solver that keeps every digit.
_LONG_FUNNEL = 10.0
# Errors in nats: one at which turning stops, and a gain that is worth no further term.
_EXACT, _NEGLIGIBLE = 1e-7, 1e-4
# A further scale must take this share off the error.
_CLEARLY = 0.15


class _Fit(NamedTuple):
    """A `Scaled` term whose forms are free, so that they may be positive."""

    term: Scaled
    base: Base
    solution: Solution

    def beats(self, other: Solution, by: float) -> bool:
        return self.solution.error < (1 - by) * other.error - _NEGLIGIBLE


def find_scales(cloud: Cloud, plain: Base, bends: Term, start: Tensor) -> Model | None:
    """`plain` with a `Scaled` term and perhaps `bends`, or alone if that gains little.

    It is None if nothing was tried, since no parameter seems to be a scale.

    Args:
        start: `[D, K]`, the directions of an earlier fit; `K` may be 0.
    """
    room = min(_MOST_COEFFICIENTS, plain.spare / _POINTS_PER_COEFFICIENT)
    most = min(_MOST_SCALES, len(start) - 1, int(room / plain.terms[0].size()))
    # When the level rises, few points are left near it, but the deeper ones still fix known scales.
    most = max(most, start.shape[1])
    if not most:
        return None
    suspects = _suspects(cloud, plain, plain.regression.solve())[:, :most]
    if not (start.numel() or suspects.numel()):
        return None
    best = _turned(cloud, plain, [start] if start.numel() else _guesses(suspects[:, :1]))
    best = _with_bends(cloud, best, bends)
    if best.term.size() < suspects.shape[1] and best.solution.error > GOOD_ENOUGH:
        # A single direction settles between scales of like strength, and hides them all.
        together = _with_bends(cloud, _turned(cloud, plain, _guesses(suspects)), bends)
        best = together if together.beats(best.solution, by=_CLEARLY) else best
    if not best.beats(plain.regression.solve(), by=_CLEARLY):
        return Model(plain.terms, plain.regression.solve())
    while best.term.size() < most and best.solution.error > GOOD_ENOUGH:
        weaker = _suspects(cloud, best.base, best.solution)[:, :1]
        if not weaker.numel():
            break
        guesses = [torch.cat([best.term.directions, guess], 1) for guess in _guesses(weaker)]
        wider = _turned(cloud, best.base, guesses)
        if not wider.beats(best.solution, by=_CLEARLY):
            break
        best = wider
    return _never_positive(cloud, best)


def _with_bends(cloud: Cloud, fit: _Fit, bends: Term) -> _Fit:
    """The prior of a scale is seldom log-normal, and the misfit would pass for another scale."""
    terms, regression = fit.base
    promising = fit.beats(regression.solve(), by=_CLEARLY)
    if not (promising and fit.solution.error > _NEGLIGIBLE and fit.base.spare > 3 * bends.size()):
        return fit
    rich = Base([*terms, bends], regression.extended(bends.features(cloud.points)))
    bent = _turned(cloud, rich, [fit.term.directions])
    return bent if bent.beats(fit.solution, by=0.1) else fit


def _guesses(axes: Tensor) -> list[Tensor]:
    return [rate * axes for rate in _RATES]


def _suspects(cloud: Cloud, base: Base, fit: Solution) -> Tensor:
    """`[D, K]`, the parameters with which the others narrow, the clearest first."""
    points, regression = cloud.points, base.regression
    own = points @ cloud.axes
    effects = own * (own.square() - points.square().sum(1, keepdim=True))
    effects = regression.root_weights[:, None] * effects
    effects = effects - regression.basis @ (regression.basis.T @ effects)
    cosines = torch.cosine_similarity(effects, fit.residuals[:, None], dim=0)
    shares, order = cosines.square().sort(descending=True)
    least = (_BESIDE_CLEAREST * shares[0]).clamp(min=max(_SUSPECT, _BEYOND_CHANCE / base.spare))
    return (cloud.axes * cosines.sign())[:, order[shares > least]]


def _turned(cloud: Cloud, base: Base, guesses: list[Tensor]) -> _Fit:
    """The best of `guesses` at the directions `[D, K]`, improved by Gauss-Newton steps."""
    points, padded = cloud.points, pad(cloud.points, (1, 0), value=1.0)
    rows, columns = torch.triu_indices(padded.shape[1], padded.shape[1], device=points.device)
    products = padded[:, rows] * padded[:, columns]

    def solve(directions: Tensor, more: Tensor) -> Solution:
        exponents = points @ directions
        exponents = exponents - exponents.amax(0)
        features = torch.cat([(exponents.exp()[..., None] * products[:, None]).flatten(1), more], 1)
        return base.regression.solve_with(features, delicate=bool(exponents.min() < -_LONG_FUNNEL))

    def fit(directions: Tensor) -> _Fit:
        count, solution = directions.shape[1], solve(directions, points[:, :0])
        upper = points.new_zeros(count, padded.shape[1], padded.shape[1])
        upper[:, rows, columns] = solution.coefficients[-count * len(rows) :].view(count, -1)
        term = Scaled(directions, -(points @ directions).amax(0), (upper + upper.mT) / 2)
        return _Fit(term, base, solution)

    best = min(map(fit, guesses), key=lambda each: each.solution.error)
    for _ in range(_MOST_STEPS if best.beats(base.regression.solve(), by=0.0) else 0):
        before, directions = best.solution.error, best.term.directions
        if before < _EXACT:
            break
        turning = (points[:, :, None] * best.term.features(points)[:, None]).flatten(1)
        step = solve(directions, turning).coefficients[-turning.shape[1] :].view_as(directions)
        step = step / (step.norm(dim=0) / _LONGEST_STEP).clamp(min=1)
        best = min(best, fit(directions + step), key=lambda each: each.solution.error)
        if not best.solution.error < _PROGRESS * before:
            break
    return best


def _never_positive(cloud: Cloud, fit: _Fit) -> Model:
    """Drop the forms' positive parts, which the exponential would blow up, and fit again."""
    spectra, axes = torch.linalg.eigh(fit.term.forms)
    forms = axes * spectra.clamp(max=0)[:, None] @ axes.mT
    term = Scaled(fit.term.directions, fit.term.offsets, forms)
    model = try_term(cloud, fit.base, term)
    if not (model.solution.coefficients[-term.size() :] > 0).all():
        return Model(fit.base.terms, fit.base.regression.solve())
    # The forms have seen the points that this fit leaves out.
    return Model(model.terms, model.solution._replace(error=max(model.error, fit.solution.error)))
