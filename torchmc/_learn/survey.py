"""Finding out whether warm-up has left a mode behind."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from torchmc._core.state import Evaluate, Info, State, take, where_rows
from torchmc._core.stateful import Stateful, keys
from torchmc._learn.ascent import Ascent
from torchmc._learn.covariance import RunningMoments, cholesky_or, shrunk_covariance
from torchmc._learn.modes import are_scattered
from torchmc._learn.scale_search import guess_scales
from torchmc._spaces.space import Space

# A climb costs 2 D evaluations an iteration, which beyond this no warm-up has to spare.
_MAX_DIM = 200
_MAX_CLIMBS = 8
# How many draws from the prior are made, and how many of the likeliest are kept as leads.
_PRIOR_DRAWS, _PRIOR_LEADS = 32, 24
# After this many moves of its own, a chain may have found a basin that no other is in.
_OWN_MOVES = 15
# The log of the least share of the mass that is worth a warning, about 1%.
_LEAST_MASS = -4.5


class Survey(Stateful):
    """Climbs from the places that chains have left, and keeps the peaks that lie elsewhere.

    Warm-up gathers the chains where the leader is, since most laggards are merely slow. That also
    wipes out the disagreement by which R-hat would show a second mode. So scattered starts, a few
    more draws from the prior, and the points from which chains were moved are leads. They are
    climbed, farthest first, until they join the chains or reach a peak of their own.

    Attributes:
        leads: `[2 C + K, D]`, NaN where there is none: points left, starts, and prior draws.
        followed: The leads that have been taken up.
        climber: `[D + 1]`, its position and log density, NaN until evaluated. Empty between climbs.
        peaks: `[P, D + 1, D + 1]`, each `[[basis, centre], [0, height]]`. See `Ascent`.
    """

    _keys = keys("moments ascent leads followed peaks moves climber age steps")
    leads: Tensor
    followed: Tensor
    peaks: Tensor
    moves: Tensor
    climber: Tensor
    age: int
    steps: int

    def __init__(self, space: Space, state: State, *, noisy: bool) -> None:
        super().__init__()
        position = state.position.double()
        self.space, self.noisy = space, noisy
        self.moments = RunningMoments(position, guess_scales(position).diag())
        self.ascent = Ascent(state, noisy=noisy)
        self.scattered = are_scattered(position)
        none = torch.full_like(position, math.nan)
        self._keep(
            leads=torch.cat([none, position if self.scattered else none]),
            followed=position[:0],
            peaks=position.new_zeros(0, space.dim + 1, space.dim + 1),
            moves=torch.zeros_like(state.beta, dtype=torch.long),
            climber=position[:0, 0],
            age=0,
            steps=0,
        )

    @staticmethod
    def suits(space: Space, state: State) -> bool:
        continuous = not any(site.discrete for site in space.sites.values())
        return continuous and len(state.position) > 1 and space.dim <= _MAX_DIM

    def watch(self, old: State, new: State, info: Info) -> None:
        """Note the chains that a step of warm-up has put somewhere other than their proposal."""
        self.age += 1
        self.moments.update(new.position, 8 / (self.age + 10))
        moved = (new.position != old.position).any(1)
        copied = moved & (new.position != info.proposed.position).any(1)
        left = self.leads[: len(moved)]
        left.copy_(where_rows(copied & (self.moves >= _OWN_MOVES), old.position.double(), left))
        self.moves.add_(moved).masked_fill_(copied, 0)

    def remap(self, fn: Callable[[Tensor], Tensor], state: State) -> None:
        """Follow a change of coordinates. A climb under way is given up, and its lead is free."""
        position = state.position.double()
        self.moments, self.age = RunningMoments(position, guess_scales(position).diag()), 0
        followed = self.followed[:-1] if len(self.climber) else self.followed
        self.leads, self.followed, self.climber = fn(self.leads), fn(followed), self.climber[:0]
        self.peaks[:, :-1, -1] = fn(self.peaks[:, :-1, -1])

    def has_work(self, allowance: int, *, look: bool) -> bool:
        """Whether a climb is under way, within `allowance` steps in all. `look` may begin one."""
        too_short = allowance * len(self.moves) < 3 * (2 * self.space.dim + 9)
        if too_short or self.steps >= allowance:
            return False
        if look and not len(self.climber):
            self._take_lead()
        return len(self.climber) > 0

    def step(self, state: State, evaluate: Evaluate, allowance: int) -> None:
        """Spend one evaluation per chain on the climb."""

        def plain(position: Tensor, beta: Tensor, *, grad: bool = False) -> State:
            values = evaluate(position.to(state.position), beta.to(state.beta)).log_prob.double()
            return State(position, torch.zeros_like(values), values, beta)

        rows, root = self.climber.expand(len(self.moves), -1), self._root()
        position, value = rows[:, :-1], rows[:, -1]
        ones = torch.ones_like(value)
        if value[0].isnan():
            # A lead may have zero density, so there are further tries on the way to the chains.
            shares = torch.linspace(0, 0.3, len(ones)).to(ones)[:, None]
            tries = plain(position.lerp(self.moments.mean, shares), ones)
            climber = take(tries, tries.log_prob.isfinite().long().argmax()[None])
            self.ascent.begin(climber, root)
        else:
            climber = self.ascent.step(State(position, 0 * ones, value, ones), plain)[0]
        self.steps += 1
        self.climber = torch.cat([climber.position[0], climber.log_prob[:1]])
        self._end_climb_if_due(root, state, out_of_time=self.steps >= allowance)
        if not len(self.climber):
            self._take_lead()

    def _root(self) -> Tensor:
        moments = self.moments
        return cholesky_or(moments.covariance, guess_scales(moments.mean[None]).diag())

    def _take_lead(self) -> None:
        """Put the climber on the lead farthest from the chains and from all earlier leads."""
        own, root = 2 * len(self.moves), self._root()
        if self.scattered and len(self.leads) == own:
            with suppress(NotImplementedError):
                draws = self.space.sample_prior(_PRIOR_DRAWS)
                likeliest = self.space.log_prior(draws)[1].topk(_PRIOR_LEADS).indices
                self.leads = torch.cat([self.leads, draws[likeliest].double()])
        known = torch.cat([self.moments.mean[None], self.followed])
        distances = torch.cdist(_solve(root, self.leads), _solve(root, known)).amin(1)
        distances = distances.where(distances > _radius(len(root)), 0.0).nan_to_num(0.0, 0.0)
        distances[:own] *= 2  # what R-hat would have seen comes first
        if distances.any() and len(self.followed) < (_MAX_CLIMBS if self.scattered else 2):
            lead = self.leads[distances.argmax()]
            self.followed = torch.cat([self.followed, lead[None]])
            self.climber = torch.nn.functional.pad(lead, (0, 1), value=math.nan)

    def _end_climb_if_due(self, root: Tensor, state: State, *, out_of_time: bool) -> None:
        ascent, position, value = self.ascent, self.climber[:-1], self.climber[-1]
        joined = _solve(root, position - self.moments.mean).norm() < _radius(len(root))
        joined &= value > state.log_prob.min() - 3
        at_top = ascent.done or (ascent.idle >= 2 and ascent.steepness < len(root))
        if joined or not value.isfinite():
            self.climber = self.climber[:0]
        elif at_top or out_of_time:
            peak = torch.cat([torch.nn.functional.pad(ascent.basis.T, (0, 1)), self.climber[None]])
            self.peaks, self.climber = torch.cat([self.peaks, peak.T[None]]), self.climber[:0]

    def missed(self, positions: Tensor, log_prob: Tensor) -> Iterator[tuple[Tensor, float]]:
        """Each peak that no draw `[N, D]` is near, if it has mass, with its rough share of it."""
        positions, dim = positions.double(), positions.shape[1]
        # Both masses are a Gaussian's: of the draws by their spread, of a peak by its curvature.
        found = log_prob.mean() + dim / 2 + shrunk_covariance(positions).logdet() / 2
        for peak in self.peaks.to(positions):
            basis, centre, height = peak[:-1, :-1], peak[:-1, -1], peak[-1, -1]
            near = _solve(basis, positions - centre).norm(dim=1) < _radius(dim)
            odds = height + basis.slogdet().logabsdet - found
            # Curvatures along directions that are not yet conjugate make a peak look too small.
            least = _LEAST_MASS - dim / 4 + 2 * self.noisy
            if least < odds < math.inf and not (near & (log_prob < height + 3 + dim)).any():
                yield centre, odds.sigmoid().item()


def _radius(dim: int) -> float:
    """A length that a standard normal vector exceeds about once in a thousand draws."""
    return math.sqrt(dim) + 2.3


def _solve(root: Tensor, offsets: Tensor) -> Tensor:
    return offsets @ torch.linalg.inv_ex(root).inverse.T
