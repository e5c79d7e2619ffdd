"""Drawing from the surrogate of a hierarchy, by adaptive importance sampling with `Pooled` laws."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmc._core.weights import flatten_to_size, systematic
from torchmc._engine.adaptation import Blend, Proposal, weighed
from torchmc._engine.drawing import Drawer, Particles, laplace
from torchmc._engine.hierarchy import Hierarchy
from torchmc._engine.mixture import fit_mixture
from torchmc._engine.model import Model
from torchmc._engine.optimiser import Optimum
from torchmc._engine.pooling import Pooled, Seeds, unfitted
from torchmc._engine.surrogate import Partition, Surrogate

# With fewer members than this, a funnel is mild enough for any mixture.
_FEWEST_MEMBERS = 3
# Modes get laws of their own if their populations are this many sds apart.
_APART, _MOST_LAWS = 5.0, 6
# The draws of a round for each law, and the share of them that flattened weights keep effective.
_DRAWS, _KEPT = 2500, 0.1
_MOST_ROUNDS = 10
# A sampler that has proved too poor is fitted again, to more draws, up to so many times in all.
_MOST_TRIES = 3
# After the temperature has fallen by this factor, so many rounds draw by the Gaussians alone. Those
# close in as Newton's method does, where flattened weights would creep.
_JUMP, _PLAIN_ROUNDS = 3.0, 4
# A mode with less of the mass than this need not be drawn well.
_SLIGHT = 0.002
# A subject's basins are sought at so many evaluated points. One counts if it is within so many nats
# of the highest, and if the way there dips by so many.
_SEED_ROWS, _MOST_BASINS, _DEPTH, _VALLEY = 400, 4, 10.0, 0.5


def drawer_for(model: Model) -> Drawer:
    hierarchy = model.hierarchy
    if hierarchy is None or len(hierarchy.columns) < _FEWEST_MEMBERS:
        return Drawer(model)
    return PooledDrawer(model, hierarchy)


class PooledDrawer(Drawer):
    """Keeps a law for each mode of the population, fitted to the draws that are nearest to it.

    The general methods of `Drawer` join in only if these laws have proved too poor.
    """

    def __init__(self, model: Model, hierarchy: Hierarchy) -> None:
        super().__init__(model)
        self._hierarchy, self._tries = hierarchy, 1
        self._laws: list[Pooled] = []
        self._masses: list[float] = []
        self._heights: list[float] = []

    def _draw(self, surrogate: Surrogate, modes: Sequence[Optimum], beta: float) -> Particles:
        if (found := self._adapt(surrogate, modes, beta, _DRAWS)) is None:
            return super()._draw(surrogate, modes, beta)
        points, weights = found
        rows = systematic(weights, self._size)[torch.randperm(self._size, device=points.device)]
        start = self._defensive(self.hot.mixture, None, modes[1:_MOST_LAWS], beta)
        return Particles(points[rows], fit_mixture(start, points, weights, split=False))

    def settled(
        self, surrogate: Surrogate, modes: Sequence[Optimum], cold: Particles, designed: Tensor
    ) -> Particles:
        if self.needs_flow and self._tries < _MOST_TRIES:
            self.needs_flow, self._tries = False, self._tries + 1
        return super().settled(surrogate, modes, cold, designed) if self.needs_flow else cold

    def sampler(self, surrogate: Surrogate, modes: Sequence[Optimum], cold: Particles) -> Proposal:
        if self._adapt(surrogate, modes, 1.0, 4 * _DRAWS * self._tries) is None:
            return super().sampler(surrogate, modes, cold)
        parts: list[tuple[float, Proposal]] = [(1.0, self._blend(evenly=0.05)), (0.02, self._wide)]
        if self.needs_flow:
            return Blend([*parts, (1.0, super().sampler(surrogate, modes, cold))])
        return Blend([*parts, (0.05, self._defensive(cold.mixture, self.hot.mixture, modes, 1.0))])

    def _blend(self, evenly: float) -> Blend:
        """The laws by their masses, but for a share that they get `evenly`."""
        shares = [(1 - evenly) * mass + evenly / len(self._laws) for mass in self._masses]
        return Blend(list(zip(shares, self._laws, strict=True)))

    def _adapt(
        self, surrogate: Surrogate, modes: Sequence[Optimum], beta: float, count: int
    ) -> tuple[Tensor, Tensor] | None:
        """Weighted draws of the last round; None if too few have any density."""
        partition, afresh = self._prepare(surrogate, modes, beta)
        for turn in range(_MOST_ROUNDS):
            total = count * (len(self._laws) + 1) // 2
            points, ratios, _ = weighed(self._blend(evenly=0.6), surrogate.at(beta), total)
            if len(points) < total * _KEPT:
                return None
            owners, weights, done = partition(points), torch.zeros_like(ratios), True
            for index, law in enumerate(self._laws):
                rows = (owners == index).nonzero()[:, 0]
                self._masses[index] = mass = ratios.softmax(0)[rows].sum().item()
                if len(rows):
                    power = flatten_to_size(ratios[rows], min(count * _KEPT, len(rows) / 2))
                    own = (power * ratios[rows]).softmax(0)
                    weights[rows], done = mass * own, done and (power == 1 or mass < _SLIGHT)
                if len(rows) > _DRAWS * _KEPT:
                    law = law.fitted(points[rows], own, surrogate.slopes, self.model.fast)
                    is_early = afresh and turn < _PLAIN_ROUNDS and power < 1
                    self._laws[index] = law if is_early else law.mended(points[rows], own)
            if done:
                break
        return points, weights

    def _prepare(
        self, surrogate: Surrogate, modes: Sequence[Optimum], beta: float
    ) -> tuple[Partition, bool]:
        """Make the laws fit for a first round. Returns whether they have started afresh.

        A new law starts from the population, and from Laplace's Gaussian in case that lacks it.
        """
        model, hierarchy = self.model, self._hierarchy
        groups, top = hierarchy.subjects(model.structure, model.fast)
        modes = _distinct(modes, top)
        partition, heights = Partition(model, modes, top), [mode.value for mode in modes]
        earlier = self._laws if heights == self._heights else []
        owners, laws, afresh = partition(self.hot.points), [], False
        known = surrogate.points[:: len(surrogate.points) // _SEED_ROWS + 1]
        for index in range(len(partition)):
            points = self.hot.points[owners == index][: _DRAWS // 5]
            if around := laplace(model, modes[index : index + 1], beta):
                points = torch.cat([points, around.sample(_DRAWS // 5)])
                points = points[model.coordinates.contains(points)]
            base = modes[index].point if modes else points[0]
            rows = torch.cat([base[None], known, points[:50]])
            seeds = [_seeds(surrogate, beta, rows, hierarchy.columns[g]) for g in groups]
            law = earlier[index] if earlier else None
            if law and all(
                len(a) <= len(s.seeds) for (a, _), s in zip(seeds, law.subjects, strict=True)
            ):
                if beta > _JUMP * law.beta:
                    law, afresh = law.plain(), True
            else:
                if law:
                    points = law.sample(_DRAWS // 2)
                    points = points[model.coordinates.contains(points)]
                equal = torch.full_like(points[:, 0], 1 / len(points))
                law, afresh = (
                    unfitted(hierarchy, top, groups, seeds, model.coordinates.bounded),
                    True,
                )
                law = law.fitted(points, equal, surrogate.slopes, model.fast)
            laws.append(law._replace(beta=beta))
        self._masses = self._masses if earlier else [1 / len(laws)] * len(laws)
        self._laws, self._heights = laws, heights
        return partition, afresh


def _distinct(modes: Sequence[Optimum], top: Tensor) -> list[Optimum]:
    """The largest of `modes`, but for those whose columns `top` are like a larger one's."""
    kept: list[Optimum] = []
    metrics: list[Tensor] = []
    for mode in modes:
        gaps = [(mode.point - other.point)[top] for other in kept]
        if all(gap @ metric @ gap > _APART**2 for gap, metric in zip(gaps, metrics, strict=True)):
            kept.append(mode)
            metrics.append(torch.linalg.inv(torch.linalg.inv(mode.precision)[top][:, top]))
    return kept[:_MOST_LAWS]


def _seeds(surrogate: Surrogate, beta: float, rows: Tensor, columns: Tensor) -> Seeds:
    """The best of `rows` in each basin of `columns`, while the other columns are the first row's.

    A standard normal stands in for the prior, since other populations may allow what this does not.
    """

    def height(values: Tensor) -> Tensor:
        terms = surrogate(rows[:1].repeat(len(values), 1).index_copy(1, columns, values))
        return (beta * terms.log_likelihood + terms.log_success).nan_to_num(-1e30, -1e30, -1e30)

    values = rows[:, columns]
    heights = height(values)
    depths, order = (values.square().sum(1) / 2 - heights).sort()
    order, found = order[depths <= depths[0] + _DEPTH], list[Tensor]()
    while len(order) and len(found) < _MOST_BASINS:
        found.append(best := order[0])
        lower = heights[order].minimum(heights[best])
        order = order[height((values[order] + values[best]) / 2) < lower - _VALLEY]
    return values[torch.stack(found)], heights[torch.stack(found)]
