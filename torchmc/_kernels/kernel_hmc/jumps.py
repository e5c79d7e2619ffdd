"""Jumping across a surrogate, and between its modes, by choosing among independent candidates.

In few dimensions one batch of candidates forgets the start, above all one in a tail, better than
several trajectories, whose steps cannot be batched.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._core.state import where_rows
from torchmc._core.stateful import Stateful, keys
from torchmc._spaces.space import sum_last
from torchmc.surrogates._component import Component

# The candidates of one jump, and the fewest in each of several modes.
_NUM_CANDIDATES, _FEWEST_EACH = 16, 4
# They follow Student's t, with a scale of so many sds of the surrogate's draws.
_DEGREES, _SCALE = 6, 0.95


class Place(NamedTuple):
    """Where a chain is on the surrogate.

    Attributes:
        member: `[C]`, the number of its component.
        latent: `[C, D]`, in that component's coordinates.
        point: `[C, D]`, in the target's.
        height: `[C]`, the component's there; `-inf` if the latent has no point.
    """

    member: Tensor
    latent: Tensor
    point: Tensor
    height: Tensor

    @classmethod
    def of(cls, part: Component, member: Tensor, latent: Tensor) -> "Place":
        point = part.real(latent)
        height = part.height(latent, point) + 0 * sum_last(point)
        return cls(member, latent, point, height.nan_to_num(-math.inf, -math.inf, -math.inf))

    def where(self, mask: Tensor, other: "Place") -> "Place":
        return Place(*(where_rows(mask, *pair) for pair in zip(self, other, strict=True)))


class Tempering(NamedTuple):
    """A chain sees component `k` as `exp(power * height + levels[k])`. `[C]` and `[K, C]`."""

    power: Tensor
    levels: Tensor


class Jumps(Stateful):
    """Iterated sampling importance resampling (Andrieu, Doucet and Holenstein, 2010).

    Each component offers candidates. The chain's own place takes that of one from its component,
    and one of all is chosen by importance weight. That is a Gibbs step, and so is reversible.

    Attributes:
        centres: `[K, D]`, of the latents of each component.
        roots: `[K, D, D]`, of their covariances, with `inverses` and `log_volumes`.
    """

    _keys = keys("centres roots inverses log_volumes useful")
    centres: Tensor
    roots: Tensor
    inverses: Tensor
    log_volumes: Tensor
    useful: bool

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._keep(**dict.fromkeys(("centres", "roots", "inverses", "log_volumes"), like[:0, 0]))
        self._keep(useful=False)

    def shape(self, centres: Tensor, roots: Tensor) -> None:
        self.centres, self.roots = centres, _SCALE * roots
        self.inverses = torch.linalg.inv(self.roots)
        self.log_volumes = self.roots.slogdet().logabsdet

    def offers(
        self, parts: Sequence[Component], count: int, seen: Tempering
    ) -> list[tuple[Place, Tensor]]:
        """For each of `count` jumps, candidates `[M K, C, ...]` and their log weights."""
        (num_chains,), dim = seen.power.shape, self.centres.shape[1]
        lead = count, max(_NUM_CANDIDATES // len(parts), _FEWEST_EACH), num_chains
        found = []
        for index, part in enumerate(parts):
            # In single precision, normal numbers take a fifth of the time.
            normal = self.centres.new_empty(*lead, dim + _DEGREES, dtype=torch.float32).normal_()
            above, below = normal.to(self.centres).split([dim, _DEGREES], -1)
            white = above * sum_last(below * below).div_(_DEGREES).rsqrt_().unsqueeze(-1)
            steps = (white * seen.power.rsqrt()[:, None]).flatten(0, 2)
            latent = torch.addmm(self.centres[index], steps, self.roots[index].t())
            place = Place.of(part, torch.full_like(latent[:, 0], index, dtype=torch.long), latent)
            place = Place(*(field.unflatten(0, lead) for field in place))
            weights = seen.power * place.height + seen.levels[index] + self.log_volumes[index]
            found.append((*place, weights + _rarity(white)))
        joined = [
            torch.stack(column, 2).flatten(1, 2).unbind() for column in zip(*found, strict=True)
        ]
        return [(Place(*fields), weights) for *fields, weights in zip(*joined, strict=True)]

    def step(self, place: Place, seen: Tempering, offer: tuple[Place, Tensor]) -> Place:
        """Jump from `place`. An offer serves once."""
        (candidates, weights), member = offer, place.member
        offsets = (place.latent - self.centres[member]) * seen.power.sqrt()[:, None]
        white = (self.inverses[member] * offsets[:, None]).sum(2)
        own = seen.power * place.height + seen.levels.gather(0, member[None])[0]
        own = own + self.log_volumes[member] + _rarity(white)
        chosen = pick(weights.scatter(0, member[None], own[None]))
        chains = torch.arange(member.shape[0], device=member.device)
        return place.where(
            chosen == member, Place(*(field[chosen, chains] for field in candidates))
        )


def pick(log_weights: Tensor) -> Tensor:
    """For each column of `[K, C]`, a row with a chance in proportion to its weight."""
    return (log_weights - torch.rand_like(log_weights).log_().neg_().log_()).max(0).indices


def _rarity(white: Tensor) -> Tensor:
    """Minus the log density of a standard t, up to a constant."""
    return sum_last(white * white).add_(_DEGREES).log_().mul_((_DEGREES + white.shape[-1]) / 2)
