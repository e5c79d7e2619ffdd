"""What a chain carries from step to step, and what a step reports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

PRIOR_GRAD = "log_prior_grad"
LIKELIHOOD_GRAD = "log_likelihood_grad"
# Inside a Gibbs block: the other blocks' columns, [C, K].
CONTEXT = "context"
# Where a chain carries the number that decides its Metropolis tests: [C], uniform on [-1, 1].
THRESHOLD = "threshold"
# The prefix of a model's derived quantities. A state of zero density may lack them.
DERIVED = "derived/"


def temper(log_likelihood: Tensor, beta: Tensor) -> Tensor:
    """Return `beta * log_likelihood`, with `0 * -inf = 0`."""
    return (beta * log_likelihood).masked_fill_(beta.logical_not(), 0.0)


def where_rows(mask: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Take each row from `new` where `mask` `[C]` holds and from `old` elsewhere."""
    return torch.where(mask if new.ndim == 1 else mask.view(-1, *[1] * (new.ndim - 1)), new, old)


@dataclass(frozen=True)
class State:
    """The current point of each of C chains or particles.

    Attributes:
        position: `[C, D]`, all parameters flattened into unconstrained space.
        log_prior: `[C]`, with the Jacobian of the map to constrained space.
        log_likelihood: `[C]`. A noisy estimate stays here until a proposal is accepted.
        beta: `[C]`, the power on the likelihood: 1 except in tempering and annealing.
        extras: Further tensors that lead with C and follow the point, such as gradients.
    """

    position: Tensor
    log_prior: Tensor
    log_likelihood: Tensor
    beta: Tensor
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def log_prob(self) -> Tensor:
        """`[C]`, the unnormalised log density of `position`."""
        return self.log_prior + temper(self.log_likelihood, self.beta)

    @property
    def grad(self) -> Tensor:
        """`[C, D]`, the gradient of `log_prob`, for kernels that ask for it."""
        if PRIOR_GRAD not in self.extras:
            raise AttributeError("This state has no gradient; give the kernel needs_grad=True.")
        return self.extras[PRIOR_GRAD] + temper(self.extras[LIKELIHOOD_GRAD], self.beta[:, None])


def map_state(fn: Callable[..., Tensor], state: State, *others: State) -> State:
    """Apply `fn` to each tensor of `state`, together with the same tensor of `others`."""
    states = (state, *others)
    extras = {key: value for s in reversed(states) for key, value in s.extras.items()}
    keys = [*state.extras, *(k for k in extras if k.startswith(DERIVED) and k not in state.extras)]

    def extra(s: State, key: str) -> Tensor:
        if key in s.extras or not key.startswith(DERIVED):
            return s.extras[key]
        return extras[key].new_full((len(s.position), *extras[key].shape[1:]), torch.nan)

    return State(
        fn(*[s.position for s in states]),
        fn(*[s.log_prior for s in states]),
        fn(*[s.log_likelihood for s in states]),
        fn(*[s.beta for s in states]),
        {key: fn(*[extra(s, key) for s in states]) for key in keys},
    )


def select(mask: Tensor, new: State, old: State) -> State:
    """Take whole rows from `new` where `mask` holds and from `old` elsewhere."""
    return map_state(lambda a, b: where_rows(mask, a, b), new, old)


def take(state: State, index: Tensor) -> State:
    """Return the rows `index` of `state`."""
    return map_state(lambda tensor: tensor[index], state)


@dataclass(frozen=True)
class Info:
    """The report of one step. It is never carried forward.

    Attributes:
        accepted: `[C]` bool.
        log_ratio: `[C]`, the log Metropolis-Hastings ratio; `-inf` where it was NaN.
        proposed: The evaluated proposal, accepted or not.
        diverged: `[C]` bool for kernels that follow the target's gradient, else None.
    """

    accepted: Tensor
    log_ratio: Tensor
    proposed: State
    diverged: Tensor | None = None

    @property
    def accept_prob(self) -> Tensor:
        """`[C]`, the probability with which each proposal was accepted."""
        return self.log_ratio.clamp(max=0).exp()


def shift_ratio(info: Info, shift: float) -> Info:
    """Return `info` with `shift` added to its log ratio."""
    return replace(info, log_ratio=info.log_ratio + shift) if shift else info


class Evaluate(Protocol):
    """The only way in which a kernel reaches the target."""

    def __call__(self, position: Tensor, beta: Tensor, *, grad: bool = False) -> State: ...
