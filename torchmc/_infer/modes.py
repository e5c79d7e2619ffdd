"""The modes of an answer: its regions, each split where a valley parts the peaks in it."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmc._infer.answer import Draws
from torchmc._infer.course import Course
from torchmc._infer.model import Model
from torchmc._learn.atlas import Atlas
from torchmc._learn.patch import Patch
from torchmc._weights import systematic

_SMALLEST_MODE = 1e-3
# A mode's best point is sought among this many that are best in standard coordinates.
_BEST_ROWS = 200
# Draws that are linked to their nearest neighbours, unless the way there dips by `_VALLEY` nats.
_NODES, _NEIGHBOURS, _VALLEY = 500, 12, 2.5
# The lowest draws are left out, since one of them on a valley's floor would link both sides.
_LOWEST = 0.05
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
    if atlas is not None:
        owner, peak_owner = (atlas.log_joint(part).argmax(0) for part in (points, peaks))
        labels = owner * len(points)
        for index, patch in enumerate(atlas.patches):
            rows, own_peaks = owner == index, peaks[peak_owner == index]
            weights = draws.weights * rows[: len(draws.weights)]
            if len(own_peaks) > 1 and patch.local is not None and weights.sum() > _SMALLEST_MODE:
                nodes = draws.points[systematic(weights / weights.sum(), _NODES).unique()]
                labels[rows] += _split(model, patch, own_peaks, nodes, points[rows])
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


def _split(model: Model, patch: Patch, peaks: Tensor, nodes: Tensor, points: Tensor) -> Tensor:
    """`[N]`, for each of `points` the number of its nearest group of linked `nodes`."""
    values = patch.log_density(model, nodes)
    nodes = torch.cat([peaks, nodes[values >= values.nan_to_num().quantile(_LOWEST)]])
    values, near = patch.log_density(model, nodes), model.coordinates.near
    # Distances are in the units of a typical component, in which a valley is wide.
    mixture = patch.mixture
    shape = (mixture.shares[:, None, None] * (mixture.factors @ mixture.factors.mT)).sum(0)
    sizes, axes = torch.linalg.eigh(shape)
    whitening = axes * sizes.clamp(min=1e-15 * sizes[-1]).rsqrt()
    offsets = near(nodes[None], nodes[:, None]) - nodes[:, None]
    count = min(_NEIGHBOURS + 1, len(nodes))
    others = (offsets @ whitening).norm(dim=2).topk(count, largest=False)[1]
    steps = offsets.take_along_dim(others[..., None], 1)
    linked = torch.ones_like(others, dtype=torch.bool)
    for share in 0.3, 0.5, 0.7:
        between = patch.log_density(model, (nodes[:, None] + share * steps).flatten(0, 1))
        linked &= between.view_as(others) > values[others].minimum(values[:, None]) - _VALLEY
    reach = torch.eye(len(nodes), dtype=nodes.dtype, device=nodes.device)
    reach.scatter_add_(1, others, linked.to(reach))
    reach = reach + reach.T
    for _ in range(math.ceil(math.log2(len(nodes)))):
        reach = (reach @ reach).sign()
    kept = (reach[:, : len(peaks)].sum(1) > 0) & (reach[:, len(peaks) :].sum(1) >= _FEWEST_NODES)
    groups, nodes = reach.argmax(1)[kept], nodes[kept]
    if len(groups.unique()) < 2:
        return points.new_zeros(len(points), dtype=torch.long)
    nearest = [
        ((near(part[:, None], nodes) - nodes) @ whitening).norm(dim=2).argmin(1)
        for part in points.split(256)
    ]
    return groups[torch.cat(nearest)]
