"""The kinds of move that KernelHMC mixes, and how each has fared."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchmc._core.state import Info
from torchmc._core.stateful import Stateful, keys

# A random-walk step; a short trajectory; one on a flattened surrogate; an ordinary one.
WALK, SHORT, HOT, FULL = range(4)
# So many moves give the acceptance rate to within a few points.
_FEW = 40


@dataclass(frozen=True, kw_only=True)
class MixtureInfo(Info):
    """Also says which kind of move `[C]` each chain made."""

    kind: Tensor


class Scoreboard(Stateful):
    """Per kind of move: the number made, and their summed acceptance and squared jump.

    Attributes:
        before: The totals of ordinary moves when the present fit came in.
    """

    _keys = keys("totals before")
    totals: Tensor
    before: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        totals = torch.zeros(3, 4, dtype=torch.float64, device=device)
        self._keep(totals=totals, before=totals[:, FULL].clone())

    def add(self, kind: Tensor, accept_prob: Tensor, jump: Tensor) -> Tensor:
        """Record one step, and return its own totals."""
        rows = torch.stack([torch.ones_like(jump), accept_prob, jump]).double()
        totals = rows @ torch.nn.functional.one_hot(kind, 4).double()
        self.totals += totals
        return totals

    def fade(self) -> None:
        """Mostly forget, because the surrogate has changed."""
        self.totals *= 0.15
        self.begin_trial()

    def begin_trial(self) -> None:
        self.before = self.totals[:, FULL].clone()

    @property
    def got_worse(self) -> bool:
        """Whether ordinary moves have gained clearly less since `begin_trial` than before it."""
        count, *old = self.before.tolist()
        made, *new = (self.totals[:, FULL] - self.before).tolist()
        if not (count and made):
            return False
        # Acceptance and jump both have a variance of about their mean, or less.
        return any(
            now / made < 0.85 * then / count - 1.5 * math.sqrt(then / count / made)
            for then, now in zip(old, new, strict=True)
        )

    def miss(self, noise_bias: float, *, latest: bool = False) -> float:
        """The share of ordinary moves lost to the surrogate's error, rather than to noise.

        Args:
            latest: Whether the moves before the present fit are to count as only a few.
        """
        forgotten = (1 - _FEW / self.before[0]).relu() if latest else 0.0
        count, accepted, _ = (self.totals[:, FULL] - forgotten * self.before).tolist()
        # What a perfect surrogate would reach, for normal noise of variance `noise_bias`.
        ceiling = 0.5 + 0.5 * torch.special.erfcx(torch.tensor(math.sqrt(noise_bias))).item()
        return max(0.0, 1 - accepted / max(count, 1.0) / ceiling)

    @property
    def short_acceptance(self) -> Tensor:
        """The acceptance rate of short moves, taken to be high until some have been made."""
        count, accepted, _ = self.totals[:, SHORT]
        return (accepted + 2) / (count + 2)

    @property
    def walk_is_better(self) -> bool:
        count, _, jump = self.totals.tolist()
        return count[WALK] >= 10 and jump[WALK] * count[FULL] > jump[FULL] * count[WALK]
