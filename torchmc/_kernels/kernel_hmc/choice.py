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


def log_choice_ratio(shares: Tensor, kind: Tensor, excess: Tensor, proposed: Tensor) -> Tensor:
    """The log chance of `kind` at the `proposed` excess, less that at the present one."""
    rescue = _rescue_chance(torch.stack([excess, proposed]))
    # The usual chance of any other kind cancels.
    chance = torch.where(kind == WALK, rescue + (1 - rescue) * shares[WALK], 1 - rescue)
    return (chance[1] / chance[0]).log()


def _rescue_chance(excess: Tensor) -> Tensor:
    return (_STEEPNESS * excess).sigmoid_().nan_to_num_(0.0).mul_(_MOST)
