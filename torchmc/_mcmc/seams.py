"""Keeping the seam of each periodic parameter away from the chains."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchmc._core.state import LIKELIHOOD_GRAD, PRIOR_GRAD, State
from torchmc._core.stateful import Stateful, keys
from torchmc._spaces.space import Space

_NUM_ARCS = 24
# A seam is in the way if more than this share of the visits lie within an eighth of a turn of it,
_CROWDED = 0.05
# and it is moved if some other place is this many times emptier. If none is, chains go round.
_EMPTIER = 4
# Tuning starts afresh after a move, so looks grow rarer, and the last leaves a part of warm-up.
_FIRST_LOOK, _GROWTH, _LAST_LOOK = 12, 1.5, 0.7
# Against a seam, the log distance from it has an sd of 1.3; two sds of the posterior away, of 0.7.
_PRESSED_SD = 0.7


class Seams(Stateful):
    """Counts where on each circle the chains have been, and turns the circles during warm-up.

    A periodic column is the logit of the share of a turn that lies between the seam and the point.
    A turn changes those columns and their Jacobian, and costs no evaluation.
    """

    _keys = keys("offset visits moments next_look")
    offset: Tensor
    visits: Tensor
    moments: Tensor
    next_look: int

    def __init__(self, space: Space, state: State) -> None:
        super().__init__()
        self.space, like = space, state.position
        self._periodic = torch.zeros(space.dim, dtype=torch.bool, device=like.device)
        for columns, circle in space.circles:
            self._periodic[columns] = circle.periodic.flatten()
        self._keep(
            offset=like.new_zeros(space.dim),
            visits=like.new_zeros(space.dim, _NUM_ARCS, dtype=torch.float64),
            moments=like.new_zeros(3, *like.shape, dtype=torch.float64),
            next_look=0,
        )
        self.register_load_state_dict_post_hook(_publish)

    def note(self, state: State) -> None:
        """Count a visit by each chain."""
        arc = (state.position.sigmoid() * _NUM_ARCS).long().clamp(0, _NUM_ARCS - 1)
        self.visits += (arc[..., None] == torch.arange(_NUM_ARCS, device=arc.device)).sum(0)
        depth = state.position.abs()
        self.moments += torch.stack([torch.ones_like(depth), depth, depth.square()])

    def forget(self) -> None:
        self.visits.zero_()
        self.moments.zero_()

    def move(self, state: State, step: int, progress: float, *, now: bool) -> Tensor | None:
        """Count a visit. If a look is due and a seam is in the way, return each column's turn."""
        self.note(state)
        if (step < self.next_look and not now) or progress > _LAST_LOOK:
            return None
        self.next_look = max(_FIRST_LOOK, math.ceil(_GROWTH * step))
        in_the_way, best = self._survey()
        self.forget()
        if not in_the_way.any():
            return None
        # Since tuning is lost anyway, every seam that has a better place goes there.
        turn = torch.where(self._periodic, best, 0.0).to(self.offset)
        self.offset = (self.offset + turn) % 1
        _publish(self)
        return turn

    def _survey(self) -> tuple[Tensor, Tensor]:
        """For each column, whether its seam is in the way, and how far on the best place lies."""
        places = torch.arange(_NUM_ARCS).to(self.visits) / _NUM_ARCS
        apart = ((places[:, None] + 0.5 / _NUM_ARCS - places + 0.5) % 1 - 0.5).abs()
        shares = self.visits / self.visits.sum(1, keepdim=True)
        crowd = shares @ (apart < 1 / 8).to(shares)
        # Among empty places, the one that is furthest from the chains.
        best = (crowd + _CROWDED * shares @ (0.5 - apart) ** 4).argmin(1)
        better = crowd[:, 0] > _EMPTIER * crowd.amin(1)
        in_the_way = self._periodic & better & (crowd[:, 0] > _CROWDED)
        return in_the_way, torch.where(better | (crowd[:, 0] == 0), places[best], 0.0)

    def warnings(self) -> Iterator[str]:
        """A message if, since warm-up, a chain has pressed against a seam with no way round."""
        count, total, squares = self.moments
        mean = total / count
        pressed = ((mean > 2) & (squares / count - mean.square() > _PRESSED_SD**2)).any(0)
        cut = pressed & self._survey()[0]
        if names := [name for name, site in self.space.sites.items() if cut[site.columns].any()]:
            yield (
                f"The chains reached the seam of the periodic parameter {names[0]!r} too late in "
                "warm-up for it to be moved, so they may miss the mass beyond it. Use a longer "
                "warm-up, or start nearer the mode."
            )


def _publish(seams: Seams, *_: object) -> None:
    for columns, circle in seams.space.circles:
        circle.offset.copy_(seams.offset[columns].view_as(circle.offset))


def turned(position: Tensor, turn: Tensor) -> Tensor:
    """The same points, after each column's seam has moved on by `turn` `[D]`."""
    return torch.where(turn != 0, ((position.sigmoid() - turn) % 1).logit(1e-7), position)


def turned_state(state: State, turn: Tensor) -> State:
    """As `turned`, with the Jacobian and the gradients that go with the new positions."""
    old, new, moved = state.position, turned(state.position, turn), turn != 0
    gain = logsigmoid(new) + logsigmoid(-new) - logsigmoid(old) - logsigmoid(-old)
    gain = gain.where(moved, 0.0)
    extras = dict(state.extras)
    if PRIOR_GRAD in extras:
        # The log Jacobian of a logit has the gradient -tanh(x / 2).
        own = (extras[PRIOR_GRAD] + (old / 2).tanh()) * gain.exp() - (new / 2).tanh()
        extras[PRIOR_GRAD] = own.where(moved, extras[PRIOR_GRAD])
        extras[LIKELIHOOD_GRAD] = extras[LIKELIHOOD_GRAD] * gain.exp()
    return replace(state, position=new, log_prior=state.log_prior + gain.sum(1), extras=extras)
