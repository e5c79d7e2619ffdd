"""Drawing from a cheap density by sequential Monte Carlo (Del Moral and others, 2006).

Particles go from a mixture that can be drawn from to the target along a geometric path. They move
by Metropolis steps in the latent space of a mixture that is refitted at each stage.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._core.weights import flatten_to_size, systematic
from torchmc._engine.mixture import Mixture, blend, fit_mixture

# The share of the effective sample size that a stage keeps.
_KEPT = 0.3
_MAX_STAGES, _MAX_SWEEPS = 40, 8
# While fewer independent proposals than this are accepted, the mixture gets more components.
_GOOD_ACCEPTANCE = 0.4


class Population(NamedTuple):
    """Equally weighted `points` `[N, D]` in random order, and a `mixture` fitted to them."""

    points: Tensor
    mixture: Mixture


def anneal(start: Mixture, log_target: Callable[[Tensor], Tensor], count: int) -> Population | None:
    """`count` particles; None if no draw from `start` has any density."""

    def ends(points: Tensor) -> Tensor:
        """`[N, 2]`, the log densities at both ends of the path."""
        return torch.stack([start.log_prob(points), log_target(points)], 1)

    points = start.sample(2 * count)
    logs, mixture, done, size, split = ends(points), start, 0.0, 0.5, False
    for _ in range(_MAX_STAGES):
        ratios = (logs[:, 1] - logs[:, 0]).nan_to_num(-math.inf, -math.inf, -math.inf)
        if not (alive := int(ratios.isfinite().sum())):
            return None
        stride = flatten_to_size(ratios, _KEPT * min(alive, count), 1 - done)
        weights, done = (stride * ratios).softmax(0), done + stride
        mixture = fit_mixture(mixture, points, weights, split=split)
        rows = systematic(weights, count)
        points, logs = points[rows], logs[rows]
        path = logs.new_tensor([1 - done, done])
        size, acceptance = _move(points, logs, mixture, ends, path, size)
        split = acceptance < _GOOD_ACCEPTANCE
        if done > 1 - 1e-9:
            break
    points = points[torch.randperm(len(points), device=points.device)]
    equal = torch.ones_like(points[:, 0])
    # A mode that only a few particles hold has no component of its own, but `start` may have one.
    mixture = blend([(0.97, mixture), (0.03, start)])
    return Population(points, fit_mixture(mixture, points, equal, split=split))


def _move(
    points: Tensor,
    logs: Tensor,
    mixture: Mixture,
    ends: Callable[[Tensor], Tensor],
    path: Tensor,
    size: float,
) -> tuple[float, float]:
    """Move `points` and their `logs` in place, by independent proposals and by steps of `size`.

    Returns:
        The tuned size, and the share of the independent proposals that were accepted.
    """
    members, latents = mixture.locate(points)
    ratios, moved, acceptance = logs @ path - mixture.log_prob(points), 0.0, 0.0
    for sweep in range(_MAX_SWEEPS):
        afresh = not sweep or acceptance > size**2 / 4
        chosen, steps = (
            mixture.draw(len(points)) if afresh else (members, mixture.step(latents, size))
        )
        proposed = mixture.place(chosen, steps)
        found = ends(proposed)
        gains = found @ path - mixture.log_prob(proposed)
        taken = gains - ratios > -torch.empty_like(ratios).exponential_()
        for state, new in zip(
            (points, logs, members, latents, ratios),
            (proposed, found, chosen, steps, gains),
            strict=True,
        ):
            state[taken] = new[taken]
        rate = taken.double().mean().item()
        if afresh:
            acceptance = rate
        else:
            size = min(size * math.exp(2 * (rate - 0.25)), 0.9)
        if (moved := moved + rate * (1 if afresh else size)) > 0.5:
            break
    return size, acceptance
