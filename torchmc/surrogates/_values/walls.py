"""Learning flat walls, beyond which the density vanishes."""

import torch
from torch import Tensor

from torchmc._core.stateful import Stateful, keys

# A wall is a spring that begins this far inside it, in whitened units, and reaches half a nat at
# the wall. A stiffer one would let fewer trajectories end beyond it, but needs smaller steps.
_GIVE = 0.14


class Walls(Stateful):
    """`-relu(u.w - b)^2 / 2` for each wall, off which trajectories bounce."""

    _keys = keys("normals offsets")
    normals: Tensor
    offsets: Tensor

    def __init__(self) -> None:
        super().__init__()
        empty = torch.empty(0, dtype=torch.float64)
        self._keep(normals=empty, offsets=empty)

    @property
    def fitted(self) -> bool:
        return self.offsets.shape[0] > 0

    def fit(self, inside: Tensor, outside: Tensor, axes: Tensor) -> None:
        """Greedily place planes that cut off `outside` points and keep all `inside` points."""
        normals, offsets = [inside[:0]], [inside[:0, 0]]
        enough = max(3, len(outside) // 100, len(inside) // 500)
        while len(outside) >= enough and len(normals) <= 2 * inside.shape[1] + 16:
            guesses = torch.cat([axes.T, -axes.T, outside[:: max(1, len(outside) // 32)]])
            normal = guesses[_cut(guesses, inside, outside).sum(0).argmax()]
            cut = _cut(normal[None], inside, outside)[:, 0]
            for _ in range(3):
                turned = _separate(inside, outside[cut], normal)
                wider = _cut(turned[None], inside, outside)[:, 0]
                if wider.sum() <= 1.03 * cut.sum():
                    break
                normal, cut = turned, wider
            if cut.sum() < enough:
                break
            normal = normal / normal.norm()
            edge = ((inside @ normal).max() + (outside[cut] @ normal).min()) / 2
            normals.append(normal[None] / _GIVE)
            offsets.append(1 - edge[None] / _GIVE)
            outside = outside[~cut]
        self.normals, self.offsets = torch.cat(normals), torch.cat(offsets)

    def _compression(self, points: Tensor) -> Tensor:
        return torch.nn.functional.linear(points, self.normals, self.offsets).relu()

    def value(self, points: Tensor) -> Tensor:
        return -0.5 * self._compression(points).square().sum(1)

    def add_gradient(self, total: Tensor, points: Tensor) -> Tensor:
        return total.addmm_(self._compression(points), self.normals, alpha=-1)


def _cut(normals: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
    """`[outside, normals]` bool: whether the point lies beyond every inside point."""
    return outside @ normals.T > (inside @ normals.T).amax(0)


def _separate(inside: Tensor, outside: Tensor, guess: Tensor) -> Tensor:
    """The normal that logistic regression finds between two sets of points."""
    points = torch.cat([inside, outside])
    design = torch.nn.functional.pad(points, (0, 1), value=1.0)
    labels = (torch.arange(len(points), device=points.device) >= len(inside)).to(points)
    normal = guess / guess.norm()
    weights = torch.cat([normal, -(inside @ normal).max()[None]])
    ridge = 1e-2 * torch.eye(len(weights)).to(points)
    for _ in range(8):
        chance = (design @ weights).sigmoid()
        curvature = (design.T * (chance * (1 - chance))) @ design + ridge
        slope = design.T @ (labels - chance) - ridge @ weights
        weights = weights + torch.linalg.solve(curvature, slope)
    return weights[:-1]
