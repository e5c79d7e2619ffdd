"""The default proposal of annealing, which must cross barriers as well as explore wells."""

import math

import torch
from torch import Tensor

from torchmc._core.state import Evaluate, State
from torchmc._kernels.metropolis import MetropolisHastings, Move


class Jumps(MetropolisHastings):
    """A symmetric mixture of moves on a box whose opposite faces are joined.

    A move changes one, two or three coordinates, or all of them. It adds either the difference
    between two other chains, which has the size and direction of the wells that they occupy and of
    the gaps between these, or Gaussian noise on any scale from the chains' spread to the box's.
    """

    def __init__(self, lower: Tensor, upper: Tensor) -> None:
        super().__init__()
        self.lower, self.width = lower, upper - lower

    def _move(self, state: State, evaluate: Evaluate) -> Move:
        x = state.position
        count, dim = x.shape
        kind, size, extent = torch.rand(3, count, 1, dtype=x.dtype, device=x.device)
        others = torch.randint(count, (2, count), device=x.device)
        difference = x[others[0]] - x[others[1]]
        noise = torch.randn_like(x)

        whole = extent < 0.15
        num_changed = (1 + (extent > 0.45).long() + (extent > 0.9).long()).clamp(max=dim)
        keys = torch.rand_like(x)
        changed = whole | (keys <= keys.sort(1).values.gather(1, num_changed - 1))

        # Differences that keep their length lead from one well to another. In all coordinates at
        # once they seldom succeed, so those are shortened more often.
        shrink = (10 ** (-3 * size) * 2.38 / math.sqrt(dim)).clamp(max=1)
        shrink = torch.where(size < 0.25 + 0.5 * whole, shrink, 1.0)
        near = (x.std(0, correction=0) / (10 * self.width)).clamp(1e-9, 1e-2)
        step = torch.where(
            kind < 0.8,
            difference * (shrink + 1e-3 * noise),
            noise * self.width * near ** (1.2 * size - 0.2).clamp(min=0),
        )
        folded = self.lower + torch.remainder(x + step - self.lower, self.width)
        return Move(evaluate(torch.where(changed, folded, x), state.beta))
