"""Choosing the kind of each chain's move, with more walks where the surrogate would hold it."""

import torch
from torch import Tensor

from torchmc._kernels.kernel_hmc.scoreboard import WALK

# Where the fit is this many nats too low, moves that follow it are accepted once in twelve steps.
HELD = 2.5
# The chance of a rescue rises over about a nat, to this. A rescue is a step of the random walk.
_STEEPNESS, _MOST = 2.0, 0.7


def choose(shares: Tensor, excess: Tensor) -> Tensor:
    """Draw kinds `[C]`.

    Args:
        shares: The cumulative chances of all kinds but the last, where no rescue is needed.
        excess: `[C]`, by how much the fit's shortfall at each chain exceeds one that holds it.
    """
    rescue, usual = torch.rand(2, len(excess), dtype=shares.dtype, device=shares.device)
    return (usual[:, None] > shares).sum(1).masked_fill_(rescue < _rescue_chance(excess), WALK)


def log_choice_ratio(shares: Tensor, kind: Tensor, excesses: Tensor) -> Tensor:
    """The log chance of `kind` at the second of `excesses` `[2, C]`, less that at the first."""
    rescue = _rescue_chance(excesses)
    # The usual chance of any other kind cancels.
    usual = 1 - rescue
    before, after = rescue.addcmul(usual, shares[WALK]).where(kind == WALK, usual).unbind()
    return (after / before).log()


def _rescue_chance(excess: Tensor) -> Tensor:
    return (_STEEPNESS * excess).sigmoid_().nan_to_num_(0.0).mul_(_MOST)
