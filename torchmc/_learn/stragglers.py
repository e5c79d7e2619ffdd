"""Rescuing warm-up chains that are left far below the others."""

import torch
from torch import Tensor

from torchmc._core.state import CONTEXT, State, take


def regroup(state: State, slack: float = 0.0, offsets: Tensor | float = 0.0) -> State:
    """Move chains that lag far behind onto copies of the others.

    Within one mode log densities spread by about `sqrt(D / 2)`. A chain that is lower by far more
    may still be on its way up a mode of its own, which is for `Survey` to find out.

    Args:
        offsets: `[C]`, to take off the log densities first.
    """
    if CONTEXT in state.extras:  # a Gibbs block cannot move the other blocks along with it
        return state
    log_prob = state.log_prob - offsets
    count, dim = state.position.shape
    lagging = log_prob < log_prob.max() - (20 + 2 * dim + slack)
    donors = torch.multinomial((~lagging).to(log_prob), count, replacement=True)
    return take(state, torch.where(lagging, donors, torch.arange(count, device=donors.device)))
