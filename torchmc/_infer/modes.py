"""The modes of an answer: the groups of draws that no valley parts."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmc._infer.answer import Draws
from torchmc._infer.course import Course
from torchmc._learn.atlas import Atlas
from torchmc._weights import systematic

_SMALLEST_MODE = 1e-3
# A mode's best point is sought among this many that are best in standard coordinates.
_BEST_ROWS = 200
# Draws that are linked to their nearest neighbours, unless the way there dips by `_VALLEY` nats.
_NODES, _NEIGHBOURS, _VALLEY = 500, 12, 2.5
# The lowest draws are left out, since one of them on a valley's floor would link both sides.
_LOWEST = 0.15
# Fewer draws than this round a peak are a bump in the tail of another mode.
_FEWEST_NODES = 5


def find_modes(course: Course, atlas: Atlas | None, draws: Draws) -> list[dict[str, Any]]:
    """Largest first, the share of each mode and the best point that was evaluated in it."""
    if course.evaluator.is_empty:
        return []
    model, table = course.model, course.evaluator.table
    table = table.take(table.log_density.isfinite())
    peaks = torch.cat([table.points[:0], *(peak.point[None] for peak in course.search.peaks)])
    points = torch.cat([draws.points, table.points])
    labels = points.new_zeros(len(points), dtype=torch.long)
    if atlas is not None and max(len(atlas.patches), len(peaks)) > 1:
        nodes, groups = _groups(atlas, peaks, draws)
        if len(groups.unique()) > 1:
            labels = groups[_nearest(atlas, points, nodes, 1)[:, 0]]
    of_draws, of_table = labels.split([len(draws.points), len(table.points)])
    modes = []
    for label in of_draws.unique():
        share, found = draws.weights[of_draws == label].sum().item(), table.take(of_table == label)
        if share >= _SMALLEST_MODE and len(found.points):
            found = found.take(found.log_density.argsort(descending=True)[:_BEST_ROWS])
            value, row = model.plain_log_density(found).max(0)
            point = {name: part[0] for name, part in model.values(found.points[row][None]).items()}
            modes.append({"share": share, "point": point, "log_prob": value.item()})
    return sorted(modes, key=lambda mode: -mode["share"])


def _groups(atlas: Atlas, peaks: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """Points `[N, D]` that stand for the modes, and the number `[N]` of the mode of each."""
    anchors, parts = [peaks], []
    for index, effort in enumerate(atlas.efforts.tolist()):
        weights = draws.weights * (draws.owner == index)
        if weights.sum() > _SMALLEST_MODE / 2:
            count = max(int(_NODES * effort), 8 * _FEWEST_NODES)
            rows = systematic(weights / weights.sum(), count).unique()
            rows = rows[draws.log_density[rows].argsort(descending=True)]
            anchors.append(draws.points[rows[:1]])
            parts.append(draws.points[rows[: math.ceil(len(rows) * (1 - _LOWEST))]])
    nodes, num_anchors = torch.cat(anchors + parts), sum(map(len, anchors))

    def height(points: Tensor) -> Tensor:
        return atlas.log_density(points, atlas.log_joint(points).argmax(0))

    values, others = height(nodes), _nearest(atlas, nodes, nodes, min(_NEIGHBOURS + 1, len(nodes)))
    steps = atlas.model.coordinates.near(nodes[others], nodes[:, None]) - nodes[:, None]
    linked = torch.ones_like(others, dtype=torch.bool)
    for share in 0.3, 0.5, 0.7:
        between = height((nodes[:, None] + share * steps).flatten(0, 1)).view_as(others)
        linked &= between > values[others].minimum(values[:, None]) - _VALLEY
    # A low peak must not link the modes on both sides of it.
    linked[: len(peaks)] &= linked[: len(peaks)].cumsum(1) <= 2
    linked &= others >= len(peaks)
    reach = torch.eye(len(nodes), device=nodes.device)
    reach.scatter_add_(1, others, linked.to(reach))
    reach = reach + reach.T
    for _ in range(math.ceil(math.log2(len(nodes)))):
        reach = (reach @ reach).sign()
    kept = reach[:, :num_anchors].any(1) & (reach[:, num_anchors:].sum(1) >= _FEWEST_NODES)
    return nodes[kept], reach.argmax(1)[kept]


def _nearest(atlas: Atlas, points: Tensor, nodes: Tensor, count: int) -> Tensor:
    """`[N, count]`, the nodes next to each point, in units of its region's typical component."""
    owner = atlas.log_joint(points).argmax(0)
    found = owner.new_empty(len(points), count)
    for index, patch in enumerate(atlas.patches):
        shares, _, factors = patch.mixture
        sizes, axes = torch.linalg.eigh((shares[:, None, None] * (factors @ factors.mT)).sum(0))
        whitening = axes * sizes.clamp(min=1e-15 * sizes[-1]).rsqrt()
        for rows in (owner == index).nonzero()[:, 0].split(128):
            offsets = atlas.model.coordinates.near(points[rows, None], nodes) - nodes
            found[rows] = (offsets @ whitening).norm(dim=2).topk(count, largest=False)[1]
    return found
