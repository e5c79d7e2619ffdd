"""Metropolis-Hastings: the library's one accept rule."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmc._core.state import THRESHOLD, Evaluate, Info, State, select
from torchmc._kernels.base import Kernel
from torchmc._kernels.constrained import draw, joint_log_prob

# A golden section of [-1, 1], by which a carried threshold covers that range most evenly.
_DRIFT = 3 - math.sqrt(5)


def accept(log_ratio: Tensor) -> Tensor:
    """Accept each row with probability `min(1, exp(log_ratio))`. NaN is a rejection."""
    return torch.rand_like(log_ratio).log() < log_ratio


class Move(NamedTuple):
    """An evaluated proposal, and `log q(back) - log q(forth)`."""

    proposed: State
    log_correction: Tensor | float = 0.0
    diverged: Tensor | None = None


def metropolis(state: State, move: Move) -> tuple[State, Info]:
    """Accept or reject `move`. A rejected chain keeps its whole state, noisy estimate included."""
    log_ratio = move.proposed.log_prob - state.log_prob + move.log_correction
    log_ratio = log_ratio.nan_to_num(-math.inf, math.inf, -math.inf)
    if THRESHOLD in state.extras:
        threshold, ratio = (state.extras[THRESHOLD] + 1 + _DRIFT) % 2 - 1, log_ratio.exp()
        accepted = threshold.abs() < ratio
        carried = {THRESHOLD: (threshold / ratio).where(accepted, threshold)}
    else:
        accepted, carried = accept(log_ratio), {}
    new = select(accepted, move.proposed, state)
    new = replace(new, extras={**new.extras, **carried}) if carried else new
    return new, Info(accepted, log_ratio, move.proposed, move.diverged)


def with_threshold(state: State) -> State:
    """Have `metropolis` carry its uniform number from test to test, as in Neal (2020).

    The target and the acceptance rate stay the same, but long runs of rejections become rarer.
    """
    if THRESHOLD in state.extras:
        return state
    return replace(state, extras={**state.extras, THRESHOLD: 2 * torch.rand_like(state.beta) - 1})


class MetropolisHastings(Kernel):
    """Metropolis-Hastings with any proposal.

    From `x` it draws `y ~ q(. | x)` and accepts with probability
    `min(1, p(y) q(x | y) / (p(x) q(y | x)))`.

    Args:
        proposal: A function from the `State` to a `Distribution` whose draws have the shape of
            `state.position`, `[C, D]` in unconstrained space. Or subclass and override `proposal`.
        needs_grad: Whether the proposal reads `state.grad`.

    Example:
        >>> kernel = MetropolisHastings(lambda s: torch.distributions.Cauchy(s.position, 0.5))
    """

    # Symmetric proposals skip the two proposal densities, which cancel.
    _symmetric = False

    def __init__(
        self,
        proposal: Callable[[State], Distribution] | None = None,
        *,
        needs_grad: bool | None = None,
    ) -> None:
        super().__init__()
        if isinstance(proposal, Distribution) or not (proposal is None or callable(proposal)):
            raise TypeError(
                f"proposal={proposal!r} is not a function of the state; for a fixed "
                "distribution use Independent."
            )
        self._proposal = proposal
        if needs_grad is not None:
            self.needs_grad = needs_grad

    def proposal(self, state: State) -> Distribution:
        """The distribution from which a step draws."""
        if self._proposal is None:
            raise NotImplementedError("Pass a proposal function, or override proposal().")
        return self._proposal(state)

    def step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        return metropolis(state, self._move(state, evaluate))

    def _setup_if_new(self, state: State) -> None:
        """Let a kernel that no driver has seen show its first proposal."""
        if not self._buffers:
            self.setup(state)

    def _move(self, state: State, evaluate: Evaluate) -> Move:
        forth = self.proposal(state)
        if not isinstance(forth, Distribution):
            raise TypeError(
                f"The proposal returned a {type(forth).__name__}; it must return a "
                "torch.distributions.Distribution, not a draw from one."
            )
        end = draw(forth)
        if end.shape != state.position.shape:
            raise ValueError(
                f"The proposal draws shape {list(end.shape)}; it must draw one position per "
                f"chain, {list(state.position.shape)}."
            )
        proposed = evaluate(end.to(state.position), state.beta, grad=self.needs_grad)
        if self._symmetric:
            return Move(proposed)
        # A user's function may rely on the support, so it never sees a point of zero density.
        back = self.proposal(select(proposed.log_prob > -math.inf, proposed, state))
        lead = end.shape[:1]
        log_back = joint_log_prob(back, state.position, lead)
        return Move(proposed, log_back - forth.log_prob(end).reshape(*lead, -1).sum(1))
