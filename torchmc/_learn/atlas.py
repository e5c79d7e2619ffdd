"""All the regions of a posterior, as one proposal and one surrogate density."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._learn.coordinates import TURN
from torchmc._learn.cover import fit_cover, remoteness
from torchmc._learn.evaluated import Evaluated
from torchmc._learn.gaps import widest_gap
from torchmc._learn.mixture import Mixture, make_cloud
from torchmc._learn.patch import Patch, Scorer
from torchmc._weights import systematic

# A region's share of the effort is its mass to this power, so that small ones are learned too.
_EFFORT = 0.5
# This share of the evaluations goes where the error is: by mass, times distance plus a little.
_BY_ERROR, _LEAST_DISTANCE = 0.6, 0.05
# A region this many nats below the whole is dropped. The largest few have some rounds to grow.
_NEGLIGIBLE, _GRACE, _MOST_SPARED = 7.5, 3, 4
# Two regions are one if the smaller has this share of its mass where the larger could have drawn
# it, and their surrogates agree there within these nats. Otherwise each is easier to learn alone.
_OVERLAP, _AGREEMENT, _COMPARED = 0.25, 0.7, 100
# No weight counts for more than this many times the mean. That limits how far a region moves at
# once, and what a peak that the surrogate has invented can do.
_CAP = 40.0
# The widened density keeps this share of its draws' worth for the posterior itself.
_WIDENING = 0.45
# Ground is new where the proposal's log density has risen by this much.
_NEW_GROUND, _KNOWN = 3.0, 0.75
# Regions move up to so many times a fit, while this share of the mass lies beyond their proposal.
_MAX_MOVES, _UNCOVERED = 4, 0.005
# A wide region is hard to learn, and its surrogate invents mass. So it may claim this many times
# what was measured, plus this share of the largest region's.
_CREDIT, _BENEFIT = 3.0, 0.015
# An evaluation whose weight would be within these nats above the mean lies just past the edge.
_FORGOTTEN, _FEW_REGIONS = (4.0, 12.0), 2
# Components of a region with all the mass, and with next to none.
_MAX_COMPONENTS, _FEWEST_COMPONENTS = 40, 4
# A region with under this share of the mass gets few new rows, and is fitted once in some rounds.
_MINOR, _MINOR_ROUNDS = 0.01, 3
# A region is divided at a gap if it has this share of the mass, and its surrogate this distance.
_WORTH_DIVIDING, _HARD = 0.03, 0.25


class Pool(NamedTuple):
    """Draws of the proposal, of which some may have been dropped as having no density.

    Attributes:
        points: `[N, D]`.
        owner: `[N]`, the region whose surrogate speaks for each.
        log_proposal: `[N]`.
        log_density: `[N]`, by the surrogate.
        size: How many were drawn.
    """

    points: Tensor
    owner: Tensor
    log_proposal: Tensor
    log_density: Tensor
    size: int

    def take(self, rows: Tensor | slice) -> "Pool":
        points, owner, log_proposal, log_density = (part[rows] for part in self[:4])
        return Pool(points, owner, log_proposal, log_density, self.size)


def log_cap(log_weights: Tensor, ratio: float = _CAP) -> Tensor:
    """The highest level that is at most `ratio` times the mean of the weights cut off at it."""
    ordered = log_weights[log_weights > -math.inf].sort().values
    if not len(ordered):
        return log_weights.new_tensor(-1e300)
    above = torch.arange(len(ordered) - 1, -1, -1, device=ordered.device).to(ordered)
    sums = torch.logaddexp(ordered.logcumsumexp(0), ordered + above.log())
    allowed = sums + math.log(ratio / len(log_weights))
    fits = (ordered <= allowed).nonzero()[:, 0]
    return allowed[fits[-1]] if len(fits) else ordered[0]


def capped(log_weights: Tensor, ratio: float = _CAP) -> Tensor:
    return log_weights.clamp(max=log_cap(log_weights, ratio))


def widening(pool: Pool) -> float:
    """The lowest power of the density whose draws are still of use for the density itself."""
    weights = capped(pool.log_density - pool.log_proposal).softmax(0)
    power = 1.0
    for trial in 0.95, 0.9, 0.83, 0.75, 0.65, 0.55, 0.45, 0.35:
        wide = capped(trial * pool.log_density - pool.log_proposal).softmax(0)
        if not (weights.square() / (wide + 1e-300)).sum() < 1 / _WIDENING:
            break
        power = trial
    return power


@dataclass(frozen=True)
class Atlas:
    """The regions. A point belongs to the one that is likeliest to have drawn it.

    Attributes:
        growth: The share of the mass on ground that the atlas before this one did not cover.
    """

    model: Scorer
    patches: list[Patch]
    growth: float = 0.0

    @property
    def log_masses(self) -> Tensor:
        return self.model.coordinates.centre.new_tensor([p.log_mass for p in self.patches])

    @property
    def efforts(self) -> Tensor:
        shares = (_EFFORT * self.log_masses.clamp(min=-1e300)).softmax(0)
        return 0.9 * shares + 0.1 / len(shares)

    @property
    def needs(self) -> Tensor:
        """`[G]`, each region's share of the evaluations."""
        masses = self.log_masses.clamp(min=-1e300).softmax(0)
        errors = masses * masses.new_tensor([p.distance + _LEAST_DISTANCE for p in self.patches])
        return self.efforts.lerp(errors / errors.sum(), _BY_ERROR)

    def judged(self, distances: Tensor) -> "Atlas":
        """With the `distances` `[G]` that a check has found; NaN where it has found none."""
        pairs = zip(self.patches, distances.tolist(), strict=True)
        patches = [
            patch if math.isnan(far) else replace(patch, distance=far) for patch, far in pairs
        ]
        return replace(self, patches=patches)

    def log_joint(self, points: Tensor) -> Tensor:
        """`[G, N]`, each region's part of the proposal's log density."""
        parts = [patch.log_proposal(self.model, points) for patch in self.patches]
        return torch.stack(parts) + self.efforts.log()[:, None]

    def draw(self, size: int) -> Pool:
        """Draw from the proposal, in random order, and ask the surrogates."""
        counts = torch.multinomial(self.efforts, size, True).bincount(minlength=len(self.patches))
        drawn = zip(self.patches, counts.tolist(), strict=True)
        points = torch.cat([patch.draw(self.model, count) for patch, count in drawn if count])
        points = points[torch.randperm(len(points), device=points.device)]
        points = self.model.coordinates.near(points, points.new_tensor(TURN / 2))
        log_joint = self.log_joint(points)
        owner = log_joint.argmax(0)
        return Pool(points, owner, log_joint.logsumexp(0), self.log_density(points, owner), size)

    def outputs(self, points: Tensor, owner: Tensor, width: int) -> Tensor:
        """`[N, width]`, as the surrogates predict them; NaN in a region that has none."""
        outputs = points.new_full((len(points), width), math.nan)
        for index, patch in enumerate(self.patches):
            if patch.local is not None and (rows := owner == index).any():
                outputs[rows] = patch.outputs(self.model, points[rows])
        return outputs

    @property
    def pilot_size(self) -> int:
        """Enough draws to fit every region's mixture."""
        dim = len(self.patches[0].origin)
        return int((4000 + 500 * dim) * len(self.patches) ** 0.6)

    def refitted(self, table: Evaluated, surprises: Tensor, measured: Tensor | None) -> "Atlas":
        """Learn from `table`, and move the regions to where the new surrogates have their mass.

        Args:
            surprises: `[N, D]`, points that had far more mass than was thought, the worst first.
            measured: `[G]`, the share of the mass that evaluations have found in each region.
        """
        scouted = self._scouting(surprises)._scouting(self._forgotten(table)).patches
        claims = self.log_joint(table.points)
        shares = self.log_masses.softmax(0)
        shares = shares if measured is None else shares.maximum(measured)
        due = [
            share >= _MINOR or patch.age % _MINOR_ROUNDS == 0 or patch.age == 1
            for patch, share in zip(scouted, shares.tolist(), strict=True)
        ]
        patches = [
            patch.refitted(self.model, table, foreign) if is_due else patch.rested()
            for patch, foreign, is_due in zip(scouted, claims.amax(0) - claims, due, strict=True)
        ]
        atlas = Atlas(self.model, patches)
        for move in range(_MAX_MOVES):
            atlas, pool = atlas._curbed(atlas.draw(atlas.pilot_size), measured)
            novelty = pool.log_proposal - self.log_joint(pool.points).logsumexp(0)
            log_weights = pool.log_density - pool.log_proposal
            weights = capped(log_weights).softmax(0)
            uncovered = weights * (log_weights >= log_cap(log_weights, _CAP / 4))
            new = novelty > _NEW_GROUND
            growth = self._news(pool.take(new), weights[new])
            moved = list(atlas.patches)
            for index, (old, patch) in enumerate(zip(scouted, atlas.patches, strict=True)):
                rows = (pool.owner == index).nonzero()[:, 0]
                if due[index] if move == 0 else uncovered[rows].sum() > _UNCOVERED / 5:
                    rows = rows[old.is_within_reach(self.model, pool.points[rows])]
                    moved[index] = atlas._moved(patch, pool.take(rows), novelty[rows], move == 0)
            drawn_from, atlas = atlas, Atlas(self.model, moved)
            if not (uncovered.sum() > _UNCOVERED and (move == 0 or weights[new].sum() > 0.002)):
                break
        pairs = drawn_from._overlaps(pool)
        atlas = atlas._divided(pool, table, {index for pair in pairs for index in pair})
        return replace(atlas._merged(pairs, table)._pruned()._scouting(surprises), growth=growth)

    def _curbed(self, pool: Pool, measured: Tensor | None) -> tuple["Atlas", Pool]:
        """With no region claiming far more mass, beside the largest, than was `measured` there."""
        if measured is None or len(measured) == 1:
            return self, pool
        log_weights, leader = pool.log_density - pool.log_proposal, measured.argmax()
        parts = [capped(log_weights[pool.owner == index]) for index in range(len(measured))]
        claimed = torch.stack([part.logsumexp(0) for part in parts])
        allowed = (_CREDIT * measured / measured[leader] + _BENEFIT).log() + claimed[leader]
        cuts = (allowed - claimed).clamp(max=0).nan_to_num(0.0, 0.0, 0.0)
        # The first check of a region is of a Gaussian, which may have missed most of it.
        cuts *= cuts.new_tensor([p.age > 1 and p.local is not None for p in self.patches])
        pairs = zip(self.patches, cuts.tolist(), strict=True)
        atlas = Atlas(self.model, [replace(p, offset=p.offset + cut) for p, cut in pairs])
        return atlas, pool._replace(log_density=pool.log_density + cuts[pool.owner])

    def new_ground(self, before: "Atlas", points: Tensor) -> Tensor:
        """`[N]` bool: the `points` that this atlas covers, and the one `before` it did not."""
        rise = self.log_joint(points).logsumexp(0) - before.log_joint(points).logsumexp(0)
        return rise > _NEW_GROUND

    def log_density(self, points: Tensor, owner: Tensor) -> Tensor:
        """`[N]`, as the surrogate of each point's region predicts it."""
        log_density = torch.empty_like(points[:, 0])
        for index, patch in enumerate(self.patches):
            if (rows := owner == index).any():
                log_density[rows] = patch.log_density(self.model, points[rows])
        return log_density

    def _news(self, pool: Pool, weights: Tensor) -> float:
        """The mass on new ground, less most of what was known to be there but not covered."""
        if not len(weights):
            return 0.0
        before = self.log_density(pool.points, self.log_joint(pool.points).argmax(0))
        known = (pool.log_density - before).abs() < _AGREEMENT
        return (weights.sum() - _KNOWN * weights[known].sum()).item()

    def without_spikes(self, table: Evaluated, num_searched: int) -> Evaluated:
        """Less those of the first rows that lie far above all later ones, and out of reach.

        A climb may end in the neck of a funnel, which has no mass. A surrogate smears such a spike.
        """
        first, later = table.take(slice(num_searched)), table.log_density[num_searched:]
        if not len(later):
            return table
        log_proposal = self.log_joint(first.points).logsumexp(0)
        excess = first.log_density - log_proposal - self.log_masses.logsumexp(0)
        spikes = (excess > _FORGOTTEN[1]) & (first.log_density > later.max())
        return table.take(~torch.cat([spikes, torch.zeros_like(later, dtype=torch.bool)]))

    def _forgotten(self, table: Evaluated) -> Tensor:
        """In random order, the points with a high density that the proposal does not reach."""
        if len(self.patches) > _FEW_REGIONS:  # then they are the peaks of dropped ones
            return table.points[:0]
        log_joint = self.log_joint(table.points)
        floors = table.points.new_tensor([patch.floor for patch in self.patches])
        excess = table.log_density - log_joint.logsumexp(0) - self.log_masses.logsumexp(0)
        high = table.log_density > floors[log_joint.argmax(0)]
        points = table.points[high & (excess > _FORGOTTEN[0]) & (excess < _FORGOTTEN[1])]
        return points[torch.randperm(len(points), device=points.device)]

    def _scouting(self, points: Tensor) -> "Atlas":
        owner, model = self.log_joint(points).argmax(0), self.model
        return Atlas(
            model, [p.scouting(model, points[owner == i]) for i, p in enumerate(self.patches)]
        )

    def _moved(self, patch: Patch, pool: Pool, novelty: Tensor, afresh: bool) -> Patch:
        dim, finite = len(patch.origin), int(pool.log_density.isfinite().sum())
        if finite < 4 * dim + 8:  # others have taken its ground
            return replace(patch, log_mass=self.log_masses.max().item() - 2 * _NEGLIGIBLE)
        log_weights = pool.log_density - pool.log_proposal
        log_mass = capped(log_weights).logsumexp(0).item() - math.log(pool.size)
        ratio = min(_CAP, max(2.0, len(log_weights) / (40 * dim)))
        wide = capped(widening(pool) * pool.log_density - pool.log_proposal, ratio).log_softmax(0)
        # The third part is the frontier: mass that the proposal lacks now, or lacked before.
        plain = capped(log_weights, ratio).log_softmax(0)
        lack = (plain + math.log(len(plain)) + novelty).clamp(0, 2 * _NEW_GROUND)
        frontier = capped(plain + lack, 2 * ratio).log_softmax(0)
        angles = pool.points * (2 * math.pi / TURN)
        mean = plain.exp().to(torch.complex128) @ torch.polar(torch.ones_like(angles), angles)
        origin = torch.where(mean.abs() > 0.2, mean.angle() * (TURN / (2 * math.pi)), patch.origin)
        points = self.model.coordinates.near(pool.points, origin)
        ends = capped(plain + remoteness(points, plain.exp()), 2 * ratio).log_softmax(0)
        target = torch.stack([plain, wide + 0.5, frontier, ends]).logsumexp(0)
        ordered, order = pool.log_density.sort()
        floor = ordered[(wide[order].exp().cumsum(0) > 0.03).byte().argmax()].item()
        levels, cut = target + pool.log_proposal, 2 * len(points) // 3
        clouds = [
            make_cloud(points[rows], target[rows], levels[rows])
            for rows in (slice(cut), slice(cut, None))
        ]
        share = math.exp(min(log_mass - self.log_masses.logsumexp(0).item(), 0.0))
        limit = max(_FEWEST_COMPONENTS, int(_MAX_COMPONENTS * math.sqrt(share)))
        last = patch.mixture._replace(
            centres=self.model.coordinates.near(patch.mixture.centres, origin)
        )
        afresh &= limit > _FEWEST_COMPONENTS
        mixture = fit_cover(last, clouds[0], clouds[1], limit, afresh=afresh)
        return replace(patch, mixture=mixture, origin=origin, log_mass=log_mass, floor=floor)

    def _divided(self, pool: Pool, table: Evaluated, spared: set[int]) -> "Atlas":
        """Make two of each hard region that has spread over separate places. New ones come last."""
        patches, changed = list(self.patches), []
        for index, share in enumerate(self.log_masses.softmax(0).tolist()):
            patch = patches[index]
            hard = patch.age > 1 and patch.distance > _HARD and share > _WORTH_DIVIDING
            if hard and index not in spared and (halves := self._halves(index, pool)):
                changed += [index, len(patches)]
                patches[index] = halves[0]
                patches.append(halves[1])
        if changed:
            claims = Atlas(self.model, patches).log_joint(table.points)
            for index in changed:
                foreign = claims.amax(0) - claims[index]
                patches[index] = patches[index].refitted(self.model, table, foreign)
        return Atlas(self.model, patches)

    def _halves(self, index: int, pool: Pool) -> list[Patch]:
        patch, slow, pool = self.patches[index], self.model.slow, pool.take(pool.owner == index)
        columns = slow[~self.model.coordinates.periodic[slow]]
        weights = capped(pool.log_density - pool.log_proposal).softmax(0)
        if not len(weights) or (gap := widest_gap(pool.points[:, columns], weights)) is None:
            return []
        column, halves = columns[gap[0]], []
        for side in torch.lt, torch.ge:
            part = pool.take(side(pool.points[:, column], gap[1]))
            kept = side(patch.mixture.centres[:, column], gap[1])
            if not kept.any():
                return []
            shares, centres, factors = (whole[kept] for whole in patch.mixture)
            mixture = Mixture(shares / shares.sum(), centres, factors)
            half = replace(patch, mixture=mixture, local=None, age=1)
            halves.append(self._moved(half, part, torch.zeros_like(part.log_density), True))
        return halves

    def _overlaps(self, pool: Pool) -> list[tuple[int, int]]:
        if len(self.patches) == 1:
            return []
        claims, pairs = self.log_joint(pool.points).softmax(0), []
        for index in range(len(self.patches)):
            if (rows := pool.owner == index).any():
                weights = capped((pool.log_density - pool.log_proposal)[rows]).softmax(0)
                others = (claims[:, rows] @ weights > _OVERLAP).nonzero()[:, 0].tolist()
                typical = pool.take(rows).take(systematic(weights, _COMPARED))
                pairs += [(index, other) for other in others if self._knows(other, index, typical)]
        return pairs

    def _knows(self, other: int, index: int, typical: Pool) -> bool:
        """Whether a larger region's surrogate agrees with this one's at its `typical` points."""
        patch = self.patches[other]
        if other == index or patch.log_mass < self.patches[index].log_mass:
            return False
        gaps = patch.log_density(self.model, typical.points) - typical.log_density
        return bool(gaps.abs().median() < _AGREEMENT)

    def _merged(self, pairs: list[tuple[int, int]], table: Evaluated) -> "Atlas":
        groups = [{index} for index in range(len(self.patches))]
        for first, second in pairs:
            union = groups[first] | groups[second]
            for index in union:
                groups[index] = union
        patches = []
        for group in (sorted(g) for i, g in enumerate(groups) if i == min(g)):
            if len(group) == 1:
                patches.append(self.patches[group[0]])
                continue
            members = [self.patches[index] for index in group]
            leader = max(members, key=lambda patch: patch.log_mass)
            parts = zip(self.efforts[group] / self.efforts[group].sum(), members, strict=True)
            centres = torch.cat([patch.mixture.centres for patch in members])
            mixture = Mixture(
                torch.cat([share * patch.mixture.shares for share, patch in parts]),
                self.model.coordinates.near(centres, leader.origin),
                torch.cat([patch.mixture.factors for patch in members]),
            )
            log_mass = self.log_masses[group].logsumexp(0).item()
            peaks = [number for patch in members for number in patch.peaks]
            union_patch = replace(leader, mixture=mixture, log_mass=log_mass, peaks=peaks)
            patches.append(union_patch.refitted(self.model, table))
        return Atlas(self.model, patches)

    def _pruned(self) -> "Atlas":
        least = self.log_masses.logsumexp(0).item() - _NEGLIGIBLE
        young = [
            patch.log_mass
            for patch in self.patches
            if 0 < least - patch.log_mass <= _NEGLIGIBLE * (_GRACE - patch.age) / 2
        ]
        spared = sorted(young)[-_MOST_SPARED:]
        kept = [p for p in self.patches if p.log_mass >= least or p.log_mass in spared]
        return Atlas(self.model, kept)
