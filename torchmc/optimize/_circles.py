"""Descent in a space whose periodic parameters have seams."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchmc._spaces.space import Space
from torchmc.optimize._result import Optimum

# A descent that ends beyond this position, a twentieth of a turn from a seam, may be held by it.
_NEAR_SEAM = 3.0
# Each descent can go half a turn in every periodic parameter.
_MAX_DESCENTS = 4


def descend_in(space: Space, descend: Callable[[Tensor], Optimum], starts: Tensor) -> Optimum:
    """The best outcome of `descend` from positions `[B, D]`, with a constrained `x`."""
    if not space.circles:
        best = descend(starts).best()
        return replace(best, x=space.constrain(best.x))
    outcomes = [_round_circles(space, descend, start) for start in starts]
    slack = torch.finfo(space.dtype).eps ** 0.5

    def score(outcome: Optimum) -> Tensor:
        value = outcome.value.nan_to_num(torch.inf)
        return value - outcome.converged * slack * value.abs()

    spent = sum(outcome.num_evaluations for outcome in outcomes)
    return replace(min(outcomes, key=score), num_evaluations=spent)


def _round_circles(space: Space, descend: Callable[[Tensor], Optimum], start: Tensor) -> Optimum:
    """Descend with every seam opposite the start, and again if one has come near."""
    offsets = [circle.offset.clone() for _, circle in space.circles]
    spent = 0
    for _ in range(_MAX_DESCENTS):
        outcome = descend(space.face(start))
        start, spent = outcome.x, spent + outcome.num_evaluations
        angles = [start[columns][circle.periodic.flatten()] for columns, circle in space.circles]
        if not (torch.cat(angles).abs() > _NEAR_SEAM).any():
            break
    outcome = replace(outcome, x=space.constrain(start), num_evaluations=spent)
    for (_, circle), offset in zip(space.circles, offsets, strict=True):
        circle.offset.copy_(offset)
    return outcome
