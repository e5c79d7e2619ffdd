"""Where the next evaluations go: warm-up's moves, and the shares of the kinds of move."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchmc._core.state import Evaluate, State, select, where_rows
from torchmc._kernels.kernel_hmc.choice import HELD
from torchmc._kernels.kernel_hmc.dynamics import Dynamics
from torchmc._kernels.kernel_hmc.review import Review
from torchmc._kernels.kernel_hmc.scoreboard import HOT, MixtureInfo
from torchmc._learn.learner import Learner
from torchmc._learn.probes import probes
from torchmc._learn.stragglers import regroup

# While learning, these shares of the moves see a tempered surrogate, and go beyond the last points.
_HOT_SHARE, _PROBE_SHARE = 0.45, 0.15
# Hot moves raise the temperature by up to these over the root of D, while learning and after,
# but by no more than the last.
_LEARNING_HEAT, _FINAL_HEAT, _MOST_HEAT = 7.0, 3.0, 2.5
# Lucky estimates hold chains in the tails too. Proposing those more often shortens such stays, and
# costs little where noise rejects many moves anyway. The best rise in temperature is this over D.
_WARMTH = 0.9


def probing_step(
    kernel: Dynamics, learner: Learner, state: State, evaluate: Evaluate
) -> tuple[State, MixtureInfo]:
    """A step in which some chains stay, and lend their evaluations to probes."""
    sent, points = torch.rand_like(state.beta) < _PROBE_SHARE, None
    single = kernel._is_whole and not (learner.has_modes or learner.has_true_form)
    if single and learner.on_values and learner.calm and sent.any():
        points = probes(kernel._components()[0], *learner.typical(state.beta[0]), int(sent.sum()))
    if points is None:
        return kernel._mixed_step(state, evaluate)
    points = state.position.masked_scatter(sent[:, None], points.to(state.position))
    sent &= points.isfinite().all(1)

    def probing(position: Tensor, beta: Tensor, *, grad: bool = False) -> State:
        return evaluate(where_rows(sent, points, position), beta)

    new, info = kernel._mixed_step(state, probing)
    info = replace(info, accepted=info.accepted & ~sent, kind=info.kind.masked_fill(sent, HOT))
    return select(sent, state, new), info


def climbed(kernel: Dynamics, state: State, proposed: State, bias: float) -> State:
    """Keep large gains even if the surrogate promised larger ones, and gather the laggards."""
    # In a funnel the higher place is not the better one, but the higher latent is.
    here, there = (
        kernel.surrogate._offsets(kernel._points(s)).to(s.beta) for s in (state, proposed)
    )
    gain = proposed.log_prob - state.log_prob - (there - here).relu()
    large = gain > 3 + math.sqrt(state.position.shape[1])
    return regroup(select(large, proposed, state), bias, there.where(large, here))


def share_out(kernel: Dynamics, review: Review, state: State, *, final: bool) -> None:
    """Set the chances of the kinds of move: to learn, or in the end to rescue stuck chains."""
    learner, walking, miss = review.learner, review.scores.walk_is_better, review.miss(latest=final)
    noise, dim = math.sqrt(learner.bias), state.position.shape[1]
    # No walk frees a chain that a lucky estimate holds, so those are left alone.
    kernel.held.fill_(learner.large_shortfall(state.beta[0]) + HELD + 2 * noise)
    kernel.warmth.fill_(_WARMTH / max(learner.dim, 4) * min(1.0, 2 * noise))
    heat = (_FINAL_HEAT if final else _LEARNING_HEAT) / math.sqrt(dim + 1)
    kernel.heat.fill_(min(heat, _MOST_HEAT))
    if not final:  # exploring the tails is wasted while the fit still misses the bulk
        kernel._set_shares(0.5 if walking else 0.08, 0.05, _HOT_SHARE * max(0.3, 1 - miss))
    elif walking:
        kernel._set_shares(0.9, 0.01, 0.01)
    else:
        guard = min(1.0, 0.1 + 4 * miss)
        kernel._set_shares(0.04 * guard, 0.06 * guard, 0.15 * guard)
