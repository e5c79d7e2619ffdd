"""Proposals of warm-up that go where the fit may be too low.

No proposal would go there otherwise, so the fit would never be corrected, and a chain that did get
there would stick.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

# This share of the pushed scouts start at a surprise, since a known fault is the best lead.
_NEAR_SHARE = 2 / 3


class Scouts(NamedTuple):
    """Which chains lend their proposal, and how it is made.

    Attributes:
        sent: `[C]` bool.
        near: `[C]` bool: those that make a short move from a surprise.
        placed: `[C]` bool: those that propose their `start` itself.
        start: `[C, D + K]`, where each trajectory begins, with any Gibbs context.
        push: `[C, D]`, extra momentum.
    """

    sent: Tensor
    near: Tensor
    placed: Tensor
    start: Tensor
    push: Tensor


def send_scouts(
    position: Tensor,
    mass_root: Tensor,
    surprises: Tensor,
    outposts: Callable[[int], Tensor | None],
    shares: tuple[float, float],
) -> Scouts:
    """Send some proposals into a coordinate's tail, past a surprise, or to outposts.

    Args:
        outposts: Gives so many points beyond the known ones, if it can.
        shares: Of all proposals, those that are pushed and those that go to outposts.
    """
    count, dim = len(position), mass_root.shape[1]
    root = mass_root[:dim]
    chosen, speed, side = torch.rand(3, count, 1, dtype=root.dtype, device=root.device)
    axes = root[torch.randint(dim, (count,), device=root.device)]
    push = (3 + 2 * speed) * (side - 0.5).sign() * normalize(axes, dim=1, eps=1e-300)
    sent, near = chosen < shares[0], torch.zeros_like(chosen, dtype=torch.bool)
    placed = near
    if len(surprises) and position.shape[1] == dim:
        near = chosen < _NEAR_SHARE * shares[0]
        start = surprises[torch.randint(len(surprises), (count,), device=root.device)]
        outward = torch.linalg.solve_ex(root, (start - position.mean(0)).T).result.T
        push = (3 * speed * normalize(outward, dim=1)).where(near, push)
        position = start.where(near, position)
    wanted = chosen > 1 - shares[1]
    number = int(wanted.sum()) if position.shape[1] == dim else 0
    if number and (found := outposts(number)) is not None:
        sent, placed, position = sent | wanted, wanted, position.masked_scatter(wanted, found)
    return Scouts(sent[:, 0], near[:, 0], placed[:, 0], position, push.where(sent, 0.0))
