"""All the regions of a posterior, as one proposal and one surrogate density."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchmc._learn.coordinates import TURN
from torchmc._learn.evaluated import Evaluated
from torchmc._learn.patch import Patch, Scorer
from torchmc._learn.pool import Pool

# A region's share of the effort is its mass to this power, so that small ones are learned too.
_EFFORT = 0.5
# This share of the evaluations goes where the error is: by mass, times distance plus a little.
_BY_ERROR, _LEAST_DISTANCE = 0.6, 0.05
# A region this many nats below the whole is not worth keeping.
NEGLIGIBLE = 7.5
# Two surrogates agree at a point if they are within these nats.
AGREEMENT = 0.7
# Ground is new where the proposal's log density has risen by this much.
NEW_GROUND = 3.0
# An evaluation whose weight would be within these nats above the mean lies just past the edge.
PAST_THE_EDGE = 4.0, 12.0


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

    def new_ground(self, before: "Atlas", points: Tensor) -> Tensor:
        """`[N]` bool: the `points` that this atlas covers, and the one `before` it did not."""
        rise = self.log_joint(points).logsumexp(0) - before.log_joint(points).logsumexp(0)
        return rise > NEW_GROUND

    def log_density(self, points: Tensor, owner: Tensor) -> Tensor:
        """`[N]`, as the surrogate of each point's region predicts it."""
        log_density = torch.empty_like(points[:, 0])
        for index, patch in enumerate(self.patches):
            if (rows := owner == index).any():
                log_density[rows] = patch.log_density(self.model, points[rows])
        return log_density

    def without_spikes(self, table: Evaluated, num_searched: int) -> Evaluated:
        """Less those of the first rows that lie far above all later ones, and out of reach.

        A climb may end in the neck of a funnel, which has no mass. A surrogate smears such a spike.
        """
        first, later = table.take(slice(num_searched)), table.log_density[num_searched:]
        if not len(later):
            return table
        log_proposal = self.log_joint(first.points).logsumexp(0)
        excess = first.log_density - log_proposal - self.log_masses.logsumexp(0)
        spikes = (excess > PAST_THE_EDGE[1]) & (first.log_density > later.max())
        return table.take(~torch.cat([spikes, torch.zeros_like(later, dtype=torch.bool)]))
