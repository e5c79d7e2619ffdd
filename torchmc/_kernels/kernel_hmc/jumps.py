"""Jumping across a surrogate by choosing among independent candidates.

In few dimensions one batch of candidates forgets the start, above all one in a tail, better than
several trajectories, whose steps cannot be batched.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchmc._kernels.metropolis import accept
from torchmc._learn.covariance import cholesky_or, shrunk_covariance
from torchmc._stateful import Stateful, keys

_NUM_CANDIDATES = 16
# Student's t, with tails as heavy as the surrogate's own. It is even, for `_candidates`.
_DEGREES = 4
# Its scale, in standard deviations of typical points.
_SCALE = 0.87
# In more dimensions few candidates are any good, and drawing them costs more than a trajectory.
_MAX_DIM = 20
_MAX_STAY = 0.3
# A jump is credited only with the mixing that it gives to the worst of the points, this share.
_TAIL_SHARE = 0.04


class Jumps(Stateful):
    """Multiple-try Metropolis with independent candidates, which is reversible.

    Attributes:
        useful: Whether candidates are taken often enough to be worth drawing.
    """

    _keys = keys("centre root inverse useful")
    centre: Tensor
    root: Tensor
    inverse: Tensor
    useful: bool

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._keep(centre=like[:0, 0], root=like[:0], inverse=like[:0], useful=False)

    def fit(self, cloud: Tensor, starts: Tensor, height: Callable[[Tensor], Tensor]) -> float:
        """Shape the candidates like `cloud`, and return the correlation that one jump leaves."""
        dim, self.useful = cloud.shape[1], False
        if dim > _MAX_DIM:
            return 1.0
        identity = torch.eye(dim).to(cloud)
        self.centre, self.root = (
            cloud.mean(0),
            _SCALE * cholesky_or(shrunk_covariance(cloud), identity),
        )
        self.inverse = torch.linalg.solve_triangular(self.root, identity, upper=False)
        self.useful = self._stay(starts, height) < _MAX_STAY
        if not self.useful:
            return 1.0
        # Where candidates are scarcest, chains seldom arrive and seldom leave.
        weights = height(cloud) - _log_student((cloud - self.centre) @ self.inverse.T)
        scarcest = cloud[weights.topk(math.ceil(_TAIL_SHARE * len(cloud))).indices]
        return max(1 / _NUM_CANDIDATES, self._stay(scarcest, height))

    def _stay(self, starts: Tensor, height: Callable[[Tensor], Tensor]) -> float:
        """The chance that a jump from one of `starts` is refused."""
        log_ratio = self._propose(starts, height(starts), torch.ones_like(starts[:, :1]), height)[2]
        return 1 - log_ratio.clamp(max=0).exp().nan_to_num(0.0).mean().item()

    def step(
        self,
        position: Tensor,
        level: Tensor,
        power: Tensor,
        allowed: Tensor,
        height: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Move the `allowed` chains on `exp(power * height)`, whose log is now `level`."""
        end, end_level, log_ratio = self._propose(position, level, power, height)
        moved = accept(log_ratio) & allowed
        return end.where(moved[:, None], position), end_level.where(moved, level)

    def _propose(
        self, position: Tensor, level: Tensor, power: Tensor, height: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A candidate chosen by importance weight, its level, and the log acceptance ratio."""
        white, width = _candidates(position), power.rsqrt()
        points = (white @ self.root.T).mul_(width[:, None]).add_(self.centre)
        levels = power * height(points.flatten(0, 1)).view(len(position), -1)
        weights = (levels - _log_student(white)).nan_to_num(-math.inf, -math.inf, -math.inf)
        own = level - _log_student((position - self.centre) @ self.inverse.T / width)
        chosen = (weights - torch.empty_like(weights).exponential_().log()).argmax(1, keepdim=True)
        back = weights.scatter(1, chosen, own[:, None])
        end = points.take_along_dim(chosen[:, None], 1)[:, 0]
        return end, levels.gather(1, chosen)[:, 0], weights.logsumexp(1) - back.logsumexp(1)


def _candidates(like: Tensor) -> Tensor:
    """Standard t vectors `[C, candidates, D]`. Exponentials add up to half a chi-square."""
    normal = like.new_empty(len(like), _NUM_CANDIDATES, like.shape[1]).normal_()
    halves = like.new_empty(len(like), _NUM_CANDIDATES, _DEGREES // 2).exponential_()
    return normal * halves.mean(2, keepdim=True).rsqrt()


def _log_student(white: Tensor) -> Tensor:
    return (white.square().sum(-1) / _DEGREES).log1p() * (-(_DEGREES + white.shape[-1]) / 2)
