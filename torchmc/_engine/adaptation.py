"""Adaptive importance sampling with a flow, for a surrogate that no mixture fits.

The flow starts as wide as all the design points, and each round goes only part of the way to the
target (Korba and Portier, 2022). So it closes in from outside, as a population does.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from torchmc._core.weights import flatten_to_size, log_mean_exp
from torchmc._engine.coordinates import TURN
from torchmc._engine.flow import Flow
from torchmc._engine.mixture import Mixture, fit_mixture

# A round's draws, and the effective number that its flattened weights keep.
_DRAWS, _KEPT = 16_000, 2500
_STEPS = 200
# A mixture is refined while it is this many nats too low on this share of the target's mass.
_LACKING, _MOST_LACKING, _MOST_REFINEMENTS = 3.0, 0.002, 4


class Proposal(Protocol):
    def sample(self, count: int) -> Tensor: ...

    def log_prob(self, points: Tensor) -> Tensor: ...


class Blend:
    """A mixture of any proposals, in proportion to their weights."""

    def __init__(self, parts: Sequence[tuple[float, Proposal]]) -> None:
        total = sum(weight for weight, _ in parts)
        self._parts = [(weight / total, part) for weight, part in parts]

    def sample(self, count: int) -> Tensor:
        return torch.cat([part.sample(math.ceil(count * share)) for share, part in self._parts])

    def log_joint(self, points: Tensor) -> Tensor:
        return torch.stack([math.log(share) + part.log_prob(points) for share, part in self._parts])

    def log_prob(self, points: Tensor) -> Tensor:
        return self.log_joint(points).logsumexp(0)


class Wide:
    """Uniform in the `bounded` `[D]` columns and Cauchy in the rest, so no tail is out of reach."""

    def __init__(self, bounded: Tensor) -> None:
        self._bounded = bounded

    def sample(self, count: int) -> Tensor:
        shares = torch.rand(
            count, len(self._bounded), dtype=torch.float64, device=self._bounded.device
        )
        return torch.where(self._bounded, TURN * shares, (math.pi * (shares - 0.5)).tan())

    def log_prob(self, points: Tensor) -> Tensor:
        """`[N]`, for `points` within the bounds."""
        return -torch.where(self._bounded, TURN, math.pi * (1 + points.square())).log().sum(1)


def weighed(
    proposal: Proposal, log_target: Callable[[Tensor], Tensor], count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of `count` draws that have density, and their log importance weights.

    Last come the log chances that each was drawn by the first part, if `proposal` is a `Blend`.
    """
    points = proposal.sample(count)
    values = log_target(points)
    points, values = points[values.isfinite()], values[values.isfinite()]
    if not len(points):
        return points, values, values
    blended = proposal if isinstance(proposal, Blend) else Blend([(1.0, proposal)])
    joint = blended.log_joint(points)
    kept = (ratios := values - joint.logsumexp(0)).isfinite()
    return points[kept], ratios[kept], joint.log_softmax(0)[0, kept]


def refined(mixture: Mixture, safe: Proposal, log_target: Callable[[Tensor], Tensor]) -> Mixture:
    """`mixture`, with more components where the target has mass that it lacks.

    A population is too small to show a thin tail. `safe` is a wider proposal, which may reach it.
    """
    for _ in range(_MOST_REFINEMENTS):
        points, ratios, own = weighed(Blend([(0.6, mixture), (0.4, safe)]), log_target, _DRAWS)
        if len(points) < _KEPT:
            break
        lacking = ratios - own > log_mean_exp(ratios) + _LACKING
        if ratios.softmax(0) @ lacking.double() < _MOST_LACKING:
            break
        weights = (flatten_to_size(ratios, _KEPT / 2) * ratios).softmax(0)
        mixture = fit_mixture(mixture, points, weights, split=True)
    return mixture


class AdaptiveFlow:
    """A flow that follows a target from one fit of the surrogate to the next.

    Attributes:
        points: `[N, D]`, the last round's draws.
        weights: `[N]`, their flattened weights.
        power: What those were raised to; 1 if they needed no flattening.
    """

    def __init__(self, points: Tensor, bounded: Tensor) -> None:
        self._flow, self._share = Flow(points, bounded), 0.3
        self._flow.train(points, torch.ones_like(points[:, 0]), _STEPS // 5)
        self._earlier = [self._flow.frozen()]
        self.points, self.weights, self.power = points, torch.ones_like(points[:, 0]), 0.0

    def proposal(self, mixture: Proposal) -> Blend:
        """With earlier, wider flows for safety, and `mixture` in the share that it has earned."""
        flows, rest = self._earlier, 1 - self._share
        wider = (
            [(0.25 * rest, flows[-2]), (0.15 * rest, flows[len(flows) // 3])]
            if len(flows) > 1
            else []
        )
        return Blend([(self._share, mixture), (0.6 * rest, flows[-1]), *wider])

    def adapt(self, mixture: Proposal, log_target: Callable[[Tensor], Tensor]) -> None:
        points, ratios, own = weighed(self.proposal(mixture), log_target, _DRAWS)
        if len(points) < 2 * points.shape[1]:
            return
        self.power = flatten_to_size(ratios, min(_KEPT, len(points) / 2))
        self.points, self.weights = points, (self.power * ratios).softmax(0)
        self._share = (self.weights @ own.exp()).clamp(0.1, 0.8).item()
        self._flow.train(points, self.weights, _STEPS)
        self._earlier.append(self._flow.frozen())
