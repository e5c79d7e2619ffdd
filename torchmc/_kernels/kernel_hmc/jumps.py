"""Jumping across a surrogate by choosing among independent candidates.

In few dimensions one batch of candidates forgets the start, above all one in a tail, better than
several trajectories, whose steps cannot be batched.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from torchmc._kernels.metropolis import accept
from torchmc._learn.covariance import cholesky_or, shrunk_covariance
from torchmc._learn.stretch import Stretch
from torchmc._space import sum_last
from torchmc._stateful import Stateful, keys

# One for each orthant, within these bounds.
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 8, 16
# Student's t, with tails as heavy as the surrogate's own.
_DEGREES = 4
# Its scale, in standard deviations of typical points.
_SCALE = 0.87
# With fewer degrees of freedom, outliers make the covariance, and the median point lies within this
# share of the usual squared distance. Candidates then follow Cauchy's density, which so many rounds
# of reweighting fit.
_FEW_DEGREES, _OUTLYING, _REWEIGHTINGS = 2.5, 0.3, 8
# In more dimensions few candidates are any good, and drawing them costs more than a trajectory.
_MAX_DIM = 20
_MAX_STAY = 0.3
# A jump is credited only with the mixing that it gives to the worst of the points, this share.
_TAIL_SHARE = 0.04
# Rounds of so many chosen candidates give the moments of the scales to within a tenth.
_ROUNDS, _NUM_CHOICES = 2, 300


class Offer(NamedTuple):
    """For each chain a candidate that was chosen by importance weight, before its start is known.

    Attributes:
        total: `[C]`, the log of the summed weights of all its candidates.
        others: `[C]`, the share of that sum that lies on those not chosen.
    """

    end: Tensor
    level: Tensor
    total: Tensor
    others: Tensor


class Jumps(Stateful):
    """Multiple-try Metropolis with independent candidates, which is reversible.

    Candidates follow Student's t. In a funnel only their scales do, and `stretch` draws the rest.

    Attributes:
        useful: Whether candidates are taken often enough to be worth drawing.
        degrees: Their degrees of freedom.
    """

    _keys = keys("centre root inverse useful stretch degrees")
    centre: Tensor
    root: Tensor
    inverse: Tensor
    useful: bool
    degrees: int

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._keep(centre=like[:0, 0], root=like[:0], inverse=like[:0], useful=False)
        self._keep(degrees=_DEGREES)
        self.stretch = Stretch(like)

    @property
    def _num_candidates(self) -> int:
        return min(max(2 ** len(self.centre), _FEWEST_CANDIDATES), _MOST_CANDIDATES)

    def fit(
        self,
        cloud: Tensor,
        starts: Tensor,
        height: Callable[[Tensor], Tensor],
        degrees: float = math.inf,
    ) -> float:
        """Shape the candidates like `cloud`, and return the correlation that one jump leaves.

        Args:
            degrees: Of the tails, if that is known. A cloud of typical points shows little of them.
        """
        self.useful = False
        if cloud.shape[1] > _MAX_DIM and not self.stretch.fitted:
            return 1.0
        self._shape(cloud, degrees)
        # Chains that could not jump have seen little of a funnel, so candidates find its length.
        for _ in range(_ROUNDS * self.stretch.fitted):
            cloud = self.offers(1, cloud.new_ones(_NUM_CHOICES, 1), height)[0].end
            starts = cloud[: len(starts)]
            self._shape(cloud, degrees)
        self.useful = self._stay(starts, height) < _MAX_STAY
        if not self.useful:
            return 1.0
        # Where candidates are scarcest, chains seldom arrive and seldom leave.
        weights = self._weights_at(cloud, height(cloud), torch.ones_like(cloud[:, :1]))
        scarcest = cloud[weights.topk(math.ceil(_TAIL_SHARE * len(cloud))).indices]
        return max(1 / self._num_candidates, self._stay(scarcest, height))

    def _shape(self, cloud: Tensor, degrees: float) -> None:
        heavy = self.stretch.split(cloud, torch.ones_like(cloud[:, :1]))[0]
        identity = torch.eye(heavy.shape[1]).to(cloud)

        def distances(centre: Tensor, covariance: Tensor) -> Tensor:
            self.centre, self.root = centre, cholesky_or(covariance, identity)
            self.inverse = torch.linalg.solve_triangular(self.root, identity, upper=False)
            return linear(heavy - centre, self.inverse).square().sum(1)

        squares = distances(heavy.mean(0), _SCALE**2 * shrunk_covariance(heavy))
        usual = squares.mean() * (1 - 2 / (3 * len(identity)))  # the median of a chi-square
        outlying = degrees < _FEW_DEGREES or squares.median() < _OUTLYING * usual
        self.degrees = 1 if outlying else _DEGREES
        for _ in range(_REWEIGHTINGS * (self.degrees == 1)):
            weights = 1 / (1 + squares)
            covariance = heavy.T.cov(correction=0, aweights=weights).view_as(identity)
            squares = distances(weights @ heavy / weights.sum(), covariance)

    def _stay(self, starts: Tensor, height: Callable[[Tensor], Tensor]) -> float:
        """The chance that a jump from one of `starts` is refused."""
        power = torch.ones_like(starts[:, :1])
        [offer] = self.offers(1, power, height)
        log_ratio = self._log_ratio(starts, height(starts), power, offer)
        return 1 - log_ratio.exp().clamp(max=1).nan_to_num(0.0).mean().item()

    def offers(self, count: int, power: Tensor, height: Callable[[Tensor], Tensor]) -> list[Offer]:
        """What `count` jumps on `exp(power * height)` will propose, from one batch."""
        white = self._candidates(self._num_candidates, count, power.shape[0])
        points = self.centre.addcmul(linear(white, self.root), power.rsqrt())
        points, rarities = self.stretch.complete(points, power)
        levels = power[:, 0] * height(points.flatten(0, 2)).view(points.shape[:3])
        weights = self._weights(levels + rarities, white)
        weights.nan_to_num_(-math.inf, -math.inf, -math.inf)
        shares = weights.softmax(0)
        chosen = (shares / torch.rand_like(shares).log_()).min(0, keepdim=True).indices
        ends = points.gather(0, chosen.unsqueeze(3).expand(-1, -1, -1, points.shape[3]))[0]
        level, weight, share = (x.gather(0, chosen)[0] for x in (levels, weights, shares))
        parts = ends, level, weight - share.log(), 1.0 - share
        return list(map(Offer, *[part.unbind() for part in parts]))

    def step(
        self, position: Tensor, level: Tensor, power: Tensor, allowed: Tensor, offer: Offer
    ) -> tuple[Tensor, Tensor]:
        """Move the `allowed` chains, whose log density is now `level`. An offer serves once."""
        moved = accept(self._log_ratio(position, level, power, offer)) & allowed
        return offer.end.where(moved.unsqueeze(1), position), offer.level.where(moved, level)

    def _log_ratio(self, position: Tensor, level: Tensor, power: Tensor, offer: Offer) -> Tensor:
        own = self._weights_at(position, level, power)
        return -((own - offer.total).exp_() + offer.others).log_()

    def _weights_at(self, position: Tensor, level: Tensor, power: Tensor) -> Tensor:
        heavy, rarity = self.stretch.split(position, power)
        white = linear(heavy - self.centre, self.inverse) * power.sqrt()
        return self._weights(level + rarity, white)

    def _candidates(self, *shape: int) -> Tensor:
        """Standard t vectors `[*shape, D]`."""
        # In single precision, normal numbers take a fifth of the time.
        sizes = [len(self.centre), self.degrees]
        normal = self.centre.new_empty(*shape, sum(sizes), dtype=torch.float32).normal_()
        above, below = normal.to(self.centre).split(sizes, -1)
        return above * sum_last(below * below).div_(self.degrees).rsqrt_().unsqueeze(-1)

    def _weights(self, levels: Tensor, white: Tensor) -> Tensor:
        """`levels` less the log density of the candidates at `white`, up to a constant."""
        spreads = sum_last(white * white).add_(self.degrees).log_()
        return levels.add(spreads, alpha=(self.degrees + white.shape[-1]) / 2)
