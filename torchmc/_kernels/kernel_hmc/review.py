"""Judging each fit by the evaluations that follow it, and deciding when to stop learning."""

import math

from torch import Tensor

from torchmc._core.state import State
from torchmc._core.stateful import Stateful, keys
from torchmc._kernels.kernel_hmc.frontier import Frontier
from torchmc._kernels.kernel_hmc.scoreboard import Scoreboard
from torchmc._learn.learner import EXACT, FEWEST_TO_TEST, Learner
from torchmc.surrogates._values.cloud import depths_below

# Losing the first share of the moves, an emulator needs one more fit at most. Losing the second,
# a fit that is still improving earns a longer warm-up than was planned.
_NEGLIGIBLE_MISS, _COSTLY_MISS = 0.05, 0.2
# In fewer evaluations, the faults in the tails of a fit may not have shown.
_FEWEST_TO_TRUST = 1200
# A fit that is too low by this many nats holds chains, but the walk frees them within e^4 steps.
_SURPRISE, _LONGEST_STAY = 0.3, 4.0
# A tail is suspect if so many proposals to it should have been accepted, and none was.
_SUSPECT = 3


class Review(Stateful):
    """What is known of the faults of the `learner`'s fit.

    Attributes:
        frontier: Of the moves since that fit.
        exact: Whether the fit that was last tested foresaw nearly every value, as for a Gaussian.
        stickiness: Roughly the share of its steps that a chain would be held where it was too low.
        growing: Whether the surrogate has mass beyond the points that it was fitted to.
    """

    _keys = keys("frontier exact stickiness growing")
    learner: Learner
    scores: Scoreboard
    exact: bool
    stickiness: float
    growing: bool

    def __init__(self, learner: Learner, scores: Scoreboard, state: State) -> None:
        super().__init__()
        vars(self).update(learner=learner, scores=scores)  # their owner saves them
        self.frontier = Frontier(state)
        self._keep(exact=False, stickiness=0.0, growing=False)

    def test(self, beta: Tensor) -> None:
        """Judge the last fit by the values that have come in since."""
        learner, surrogate, bias = self.learner, self.learner.surrogate, self.learner.bias
        self.exact = False
        if not (learner.on_values and surrogate.fitted and learner.fresh >= FEWEST_TO_TEST):
            return
        points, values = learner.evaluated.latest(beta, learner.fresh)
        residuals = values - surrogate._log_density(points)
        residuals = residuals - residuals.nanmedian()
        self.exact = bool((residuals.abs() < EXACT).double().mean() > 0.95)
        states, heights = learner.recent_states(beta)
        level = (heights - surrogate._offsets(states)).median().item() - bias
        depths = depths_below(level, values - surrogate._offsets(points), learner.dim, 1)[0]
        # A chain stays for about exp(shortfall) steps, at a point that it seldom finds if deep.
        shortfalls, rarity = residuals - 3 * math.sqrt(bias), depths.square()
        stays = (2 * (shortfalls.clamp(max=_LONGEST_STAY) - rarity)).exp()
        found = stays[shortfalls - rarity > _SURPRISE].sum().item() / learner.fresh
        # Noise hides all but gross faults, so that it takes up to three quiet rounds to forget one.
        self.stickiness = max(found, min(bias, 1.0) * min(self.stickiness, 16.0) / 3)

    def miss(self, *, latest: bool = False) -> float:
        """As `Scoreboard.miss`."""
        return 0.0 if self.exact else self.scores.miss(self.learner.bias, latest=latest)

    @property
    def lost(self) -> float:
        """The share of moves that are rejected, or would be by a chain that stuck."""
        # Hot moves seek out the places where chains would stick, so they overstate that share.
        return self.miss(latest=True) + min(self.stickiness, _COSTLY_MISS)

    @property
    def is_exploring(self) -> bool:
        """Whether the fit is still finding mass, or proposes a tail that it does not know."""
        return self.growing or self.stickiness > 1 or self.frontier.open_end(_SUSPECT) is not None

    @property
    def wants_overtime(self) -> bool:
        improving = self.learner.surrogate._learns_fast and self.lost > _COSTLY_MISS
        return self.is_exploring or improving or not self.learner.calm

    def has_learned_enough(self, planned: int, *, emulated: bool) -> bool:
        """Whether the next round of learning would cost more draws than it is likely to save.

        A run is taken to be four times the evaluations `planned` for its warm-up, and a round to
        win back a part of the moves that are lost.
        """
        learner, seen = self.learner, self.learner.useful
        if emulated and learner.calm and self.lost < _NEGLIGIBLE_MISS:
            return True
        # Noise hides such faults, so that much of it takes all the plan.
        fewest = max(min(_FEWEST_TO_TRUST, planned / 2), min(learner.bias, 1.0) * planned)
        if self.is_exploring or learner.calm < 2 or seen < fewest:
            return False
        part = 0.8 if learner.surrogate._learns_fast else 0.4
        return part * self.lost < 0.35 * seen / max(4 * planned - seen, 1)
