"""The place on a climb that had the most mass around it."""

import math

import torch
from torch import Tensor

from torchmc._core.state import Evaluate, State, select, take
from torchmc._core.stateful import Stateful, keys

# Volumes from a few probes are rough, so a loss is believed at so many nats, so many times running.
_CLEAR_LOSS, _TIMES = 5.0, 3
# A narrow pass may lead to a higher peak, but not one that costs this. Such a climb may never end.
_HOPELESS_LOSS = 60.0
# Chains return to within this many sds of the waypoint, and to the point itself if that is poor.
_SCATTER, _POOR = 0.1, 10.0


class Waypoint(Stateful):
    """Tells when a climb has gone down a funnel, whose density rises as its mass runs out.

    Attributes:
        mass: The log of density times volume at `centre`.
        loss: How much less the last place had.
        losses: How many of the last places in a row had clearly less.
    """

    _keys = keys("centre root mass loss losses")
    centre: Tensor
    root: Tensor
    mass: float
    loss: float
    losses: int

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._keep(centre=like, root=like, mass=-math.inf, loss=0.0, losses=0)

    def passed(self, centre: Tensor, height: float, root: Tensor) -> None:
        """Note a place with log density `height` and local covariance `root @ root.T`."""
        mass = height + root.slogdet().logabsdet.item()
        self.loss = self.mass - mass
        self.losses = self.losses + 1 if self.loss > _CLEAR_LOSS else 0
        if mass > self.mass:
            self.centre, self.root, self.mass = centre, root, mass

    @property
    def overshot(self) -> bool:
        return self.losses >= _TIMES

    @property
    def hopeless(self) -> bool:
        return self.overshot and self.loss > _HOPELESS_LOSS

    def revisit(self, state: State, evaluate: Evaluate) -> State:
        """New states for all chains, around the waypoint."""
        offsets = _SCATTER * torch.randn_like(state.position).to(self.root) @ self.root.T
        offsets[0] = 0
        found = evaluate((self.centre + offsets).to(state.position), state.beta)
        best = take(found, found.log_prob.argmax().expand(len(offsets)))
        found = select(found.log_prob > best.log_prob - _POOR, found, best)
        return select(found.log_prob > -math.inf, found, state)
