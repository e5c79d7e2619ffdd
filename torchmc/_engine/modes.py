"""The modes of weighted draws: the groups that no valley parts."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._core.weights import systematic
from torchmc._engine.coordinates import Coordinates

_SMALLEST_CELL = 1e-3
# Draws that stand for all, and the neighbours to which each is linked.
_NODES, _NEIGHBOURS = 1200, 12
# A peak is a mode if every way to a higher one dips by this many nats, and more in more dimensions,
# where the highest draw stands further above its neighbours.
_VALLEY, _VALLEY_PER_DIMENSION = 2.5, 0.25


class Groups(NamedTuple):
    """Points `nodes` `[n, D]` with the number `[n]` of the mode of each, and a metric `[D, D]`."""

    coordinates: Coordinates
    nodes: Tensor
    numbers: Tensor
    whitening: Tensor

    def nearest(self, points: Tensor, count: int) -> Tensor:
        """`[N, count]`, the nodes next to each of `points`."""
        every = torch.arange(points.shape[1], device=points.device)
        nodes, points = (
            self.coordinates.features(p, every) @ self.whitening for p in (self.nodes, points)
        )
        gaps = (torch.cdist(part - nodes[0], nodes - nodes[0]) for part in points.split(4096))
        return torch.cat([gap.topk(min(count, len(nodes)), largest=False).indices for gap in gaps])

    def __call__(self, points: Tensor) -> Tensor:
        """`[N]`, the mode of each of `points`."""
        if (self.numbers == self.numbers[0]).all():
            return self.numbers[:1].expand(len(points))
        return self.numbers[self.nearest(points, 1)[:, 0]]


def group(
    coordinates: Coordinates, points: Tensor, weights: Tensor, log_density: Tensor, labels: Tensor
) -> Groups:
    """Cluster by persistence (Chazal and others, 2013).

    Args:
        labels: `[N]`, cells such as a mixture's components. They give the local scale, and each
            gets enough nodes for a small mode to show.
    """
    masses = weights.new_zeros(int(labels.max()) + 1).index_add_(0, labels, weights / weights.sum())
    cells = (masses >= masses.max().clamp(max=_SMALLEST_CELL)).nonzero()[:, 0].tolist()
    every, parts = torch.arange(points.shape[1], device=points.device), []
    scatter = points.new_zeros(())
    for cell in cells:
        count = int(_NODES * (masses[cell].item() + 1 / len(cells)) / 2) + 2 * _NEIGHBOURS
        parts.append(systematic(weights * (labels == cell), count).unique())
        features = coordinates.features(points[parts[-1]], every)
        scatter = scatter + (features - features.mean(0)).T @ (features - features.mean(0))
    sizes, turn = torch.linalg.eigh(scatter)
    whitening = turn * sizes.clamp(min=1e-15 * sizes[-1] + 1e-200).rsqrt()
    rows = torch.cat(parts)
    rows = rows[log_density[rows].argsort(descending=True)]
    groups = Groups(coordinates, points[rows], rows, whitening)
    neighbours = groups.nearest(groups.nodes, _NEIGHBOURS + 1).tolist()
    valley = _VALLEY + _VALLEY_PER_DIMENSION * points.shape[1]
    return groups._replace(
        numbers=rows.new_tensor(_peaks(log_density[rows].tolist(), neighbours, valley))
    )


def _peaks(heights: list[float], neighbours: list[list[int]], valley: float) -> list[int]:
    """The highest node of each node's mode. The nodes come from the highest down."""
    parents, higher = list(range(len(heights))), [set[int]() for _ in heights]
    for node, others in enumerate(neighbours):
        for other in set(others) - {node}:
            higher[max(node, other)].add(min(node, other))

    def peak(node: int) -> int:
        while parents[node] != node:
            node = parents[node]
        return node

    for node, above in enumerate(higher):
        if above:
            parents[node] = peak(next((o for o in neighbours[node] if o < node), min(above)))
            top, *rest = sorted({peak(other) for other in above})
            for lower in rest:
                if not heights[lower] - heights[node] > valley:
                    parents[lower] = top
    return [peak(node) for node in range(len(heights))]
