"""Testing whether the posterior really ends where the draws end abruptly.

A check cannot see the rest of a thin valley that its surrogate has lost, since no draw falls into
it. So the valley's floor is extrapolated past the end, and the model is asked there. Where the
surrogate's floor has strayed from the real one, a short climb across the valley looks for that.
"""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._infer.check import Check
from torchmc._infer.climbers import QuasiNewton
from torchmc._infer.estimate import Verdict
from torchmc._infer.evaluator import Evaluator
from torchmc._learn.evaluated import Evaluated
from torchmc._learn.frontier import trend

# Enough draws of the proposal to show a tail's shape.
_CANDIDATES = 12_000
# An end leaves this share of a region's mass outside, and its brink is the last so many sds.
_OUTSIDE, _BRINK = 1e-3, 0.5
# An end is abrupt with this share of all mass on its brink; a normal density has 0.005 there.
_ABRUPT = 0.01
# The tests add at most this share to the evaluations.
_EFFORT = 0.04
# The floor is a parabola through this share of the mass, in so many effective draws at least.
_OUTER, _FEWEST_DRAWS = 0.15, 30
# Where it is evaluated, in sds past the end.
_STRIDES = 0.0, 0.35, 0.8
# The valley goes on if the model is this many nats above the surrogate, and at most so many below
# the typical draws of the outer part.
_SURPRISE, _FALL = 2.5, 3.0
# A probe is meant to be on the floor while the surrogate is at most this far below those draws.
_MEANT = 6.0
# Steps of a climb across the valley, the most ends that get one, and its leeway along the valley.
_STEPS, _MOST_CLIMBS, _LEEWAY = 3, 2, 1e-4
# Past a false end there is taken to be this many times the mass that lies on its brink.
_PAST_THE_BRINK = 4.0


class End(NamedTuple):
    """One side of a region, along one coordinate.

    Attributes:
        mass: The share that lies on the brink.
        probes: `[N, D]`, points on and beyond it.
        level: The typical log density before it.
        section: `[D, D]`, a root of the covariance across the valley.
    """

    mass: float
    probes: Tensor
    level: float
    section: Tensor


def false_ends(check: Check, evaluator: Evaluator) -> Generator[None, None, list[End]]:
    """The ends past which the density goes on, each with the probes that have shown it."""
    most = min(max(_EFFORT * evaluator.spent, 2 * len(_STRIDES)), evaluator.left) // len(_STRIDES)
    ends = sorted(_abrupt_ends(check), key=lambda end: -end.mass)[: int(most)]
    if not ends:
        return []
    answers = yield from evaluator.answered(torch.cat([end.probes for end in ends]))
    real = answers.log_density.view(len(ends), -1)
    guessed, found, strayed = check.log_density(answers.points).view_as(real), [], []
    for index, (end, values, guesses) in enumerate(zip(ends, real, guessed, strict=True)):
        if (shown := (values > guesses + _SURPRISE) & (values > end.level - _FALL)).any():
            found.append(end._replace(probes=end.probes[shown]))
        off = (values < guesses - _SURPRISE) & (guesses > end.level - _MEANT) & values.isfinite()
        if off.any():
            strayed.append((end, answers.take(off.nonzero()[0] + index * len(_STRIDES))))
    for end, start in strayed[:_MOST_CLIMBS]:
        if not found:
            found = yield from _past_a_stray(check, evaluator, end, start)
    return found


def _past_a_stray(
    check: Check, evaluator: Evaluator, end: End, start: Evaluated
) -> Generator[None, None, list[End]]:
    """`end`, if a climb across the valley from `start` finds a floor that the surrogate lacks."""
    climber, dim = QuasiNewton(evaluator.model, start), evaluator.model.dim
    climber.finish(end.section, climber.precision)
    for _ in range(_STEPS):
        if evaluator.left < climber.most_per_step:
            break
        yield from evaluator.served(climber.advance())
        # A floor lies D / 2 above typical draws, and so short a climb is given half of that.
        guess = check.log_density(climber.point[None]).item()
        if climber.value > max(guess + _SURPRISE, end.level + dim / 4 - _FALL):
            return [end._replace(probes=climber.point[None])]
    return []


def cut_short(check: Check, verdict: Verdict, ends: list[End]) -> Verdict:
    """Charge `check` with the mass past its false `ends`, and point the next fit to them."""
    check.cut_off = _PAST_THE_BRINK * max(end.mass for end in ends)
    surprises = torch.cat([*(end.probes for end in ends), verdict.surprises])
    return verdict._replace(surprises=surprises, unseen=max(verdict.unseen, check.cut_off))


def _abrupt_ends(check: Check) -> Iterator[End]:
    coordinates, slow = check.atlas.model.coordinates, check.atlas.model.slow
    while check.size < _CANDIDATES:
        check.extend()
    pool, log_weights = check.candidates()
    masses = log_weights.softmax(0)
    for index, patch in enumerate(check.atlas.patches):
        own = (pool.owner == index) & (masses > 0)
        if patch.local is None or not (share := masses[own].sum().item()) > _ABRUPT:
            continue
        points = coordinates.near(pool.points[own], patch.origin)
        weights, levels = masses[own] / share, pool.log_density[own]
        places = points[:, slow[~coordinates.periodic[slow]]].T
        places = places - (places @ weights)[:, None]
        places /= (places.square() @ weights).sqrt()[:, None]
        for place, rows in zip(*torch.cat([places, -places]).sort(descending=True), strict=True):
            beyond = weights[rows].cumsum(0)
            place = place - place[(beyond < _OUTSIDE).sum()]
            mass, outer = share * weights[rows[place > -_BRINK]].sum().item(), beyond < _OUTER
            part = weights[rows[outer]]
            if mass > _ABRUPT and part.sum() ** 2 > _FEWEST_DRAWS * part.square().sum():
                part /= part.sum()
                yield _end(mass, place[outer], points[rows[outer]], levels[rows[outer]], part)


def _end(mass: float, place: Tensor, points: Tensor, levels: Tensor, weights: Tensor) -> End:
    floor = trend(place, points, weights, torch.cat([place.new_tensor(_STRIDES), place]), 2)
    probes, beside = floor.tensor_split([len(_STRIDES)])
    leeway = _LEEWAY * (weights @ (points - weights @ points).square()).sqrt()
    offsets = torch.cat([(points - beside) * weights.sqrt()[:, None], leeway.diag()])
    section = torch.linalg.qr(offsets, mode="r").R.T
    return End(mass, probes, (weights @ levels).item(), section)
