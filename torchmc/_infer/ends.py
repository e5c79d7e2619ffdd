"""Testing whether the posterior really ends where the draws end abruptly.

A check cannot see the rest of a thin valley that its surrogate has lost, since no draw falls into
it. So the valley's floor is extrapolated past the end, and the model is asked there.
"""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._infer.check import Check
from torchmc._infer.estimate import Verdict
from torchmc._infer.evaluator import Evaluator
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
# Past a false end there is taken to be this many times the mass that lies on its brink.
_PAST_THE_BRINK = 4.0


class End(NamedTuple):
    """The mass on the brink, points `[N, D]` beyond it, and the typical log density before it."""

    mass: float
    probes: Tensor
    level: float


def false_ends(check: Check, evaluator: Evaluator) -> Generator[None, None, list[End]]:
    """The ends past which the density goes on, each with the probes that have shown it."""
    most = min(max(_EFFORT * evaluator.spent, 2 * len(_STRIDES)), evaluator.left) // len(_STRIDES)
    ends = sorted(_abrupt_ends(check), key=lambda end: -end.mass)[: int(most)]
    if not ends:
        return []
    points = torch.cat([end.probes for end in ends])
    real = (yield from evaluator.answered(points)).log_density.view(len(ends), -1)
    surprising = real > check.log_density(points).view_as(real) + _SURPRISE
    return [
        end._replace(probes=end.probes[shown])
        for end, values, rows in zip(ends, real, surprising, strict=True)
        if (shown := rows & (values > end.level - _FALL)).any()
    ]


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
                probes = trend(
                    place[outer], points[rows[outer]], part, place.new_tensor(_STRIDES), 2
                )
                yield End(mass, probes, (part @ levels[rows[outer]]).item())
