"""The transitions of KernelHMC, given a surrogate and a tuning."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist

from torchmc._kernels.adaptive_metropolis import AdaptiveMetropolis
from torchmc._kernels.constrained import draw
from torchmc._kernels.kernel_hmc.choice import choose, log_choice_ratio
from torchmc._kernels.kernel_hmc.jumps import Jumps
from torchmc._kernels.kernel_hmc.scoreboard import HOT, SHORT, WALK, MixtureInfo
from torchmc._kernels.kernel_hmc.scouts import Scouts
from torchmc._kernels.metropolis import Move, accept, metropolis
from torchmc._learn.evened import evened, evened_target, real_step
from torchmc._learn.history import joint_position
from torchmc._learn.shear import Shear
from torchmc._state import Evaluate, Info, State, where_rows
from torchmc._stateful import keys
from torchmc._targets.density import is_eager
from torchmc.surrogates._base import Surrogate
from torchmc.surrogates._values.chart import Chart


class Dynamics(AdaptiveMetropolis):
    """Moves along the gradient of `surrogate`, in coordinates that `shear` has straightened.

    If the surrogate has a chart, all but `step` take states that are evened by it.

    Attributes:
        held: The log density less the surrogate beyond which a chain needs a rescue; inf for never.
        warmth: By how much the temperature at which ordinary moves see the surrogate exceeds 1.
    """

    _keys = keys(
        "surrogate shear jumps mass_root leap reach shares held warmth num_leaps num_segments"
    )
    _pieces = ("_leapfrog",)
    _frozen = False
    _may_emulate: bool
    mass_root: Tensor
    leap: Tensor
    reach: Tensor
    shares: Tensor
    held: Tensor
    warmth: Tensor
    num_leaps: int
    num_segments: int
    surrogate: Surrogate
    plain: bool
    step_size: tuple[float, float]
    num_steps: tuple[int, int]

    def setup(self, state: State) -> None:
        super().setup(state)
        joint = state.position.double() if self._frozen else joint_position(state)
        self.shear, self.jumps = Shear(joint), Jumps(joint)
        self._keep(
            mass_root=torch.eye(joint.shape[1], state.position.shape[1]).to(joint),
            leap=joint.new_ones(()),
            reach=joint.new_ones(()),
            shares=joint.new_zeros(3),
            held=joint.new_full((), math.inf),
            warmth=joint.new_zeros(()),
            num_leaps=0,
            num_segments=1,
        )

    def proposal(self, state: State) -> dist.Distribution:
        """The random walk until the first fit; then the momenta of one move, `[C, segments, D]`."""
        self._setup_if_new(state)
        if not (self.num_leaps or self.plain):
            return super().proposal(state)
        count, dim = state.position.shape
        zero = self.mass_root.new_zeros(count, self.num_segments, dim)
        normal = dist.Normal(zero, zero + 1, validate_args=False)
        return dist.Independent(normal, 2, validate_args=False)

    def step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        chart = self.surrogate._even()
        return real_step(*self._step(evened(chart, state), evened_target(chart, evaluate)))

    def _step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        if self.plain:
            return metropolis(state, self._plain_move(state, evaluate))
        if self.num_leaps:
            return self._mixed_step(state, evaluate)
        self._setup_if_new(state)
        return metropolis(state, Move(evaluate(self._walk(state.position), state.beta)))

    def _walk(self, position: Tensor) -> Tensor:
        # Building a MultivariateNormal has torch import SymPy, which takes over a second.
        return position + self.scale * torch.randn_like(position).mm(self.scale_tril.t())

    def _points(self, state: State) -> Tensor:
        """What the surrogate sees. In a Gibbs block, one learned here also sees the others."""
        return joint_position(state)[:, : len(self.mass_root)]

    def _plain_move(self, state: State, evaluate: Evaluate) -> Move:
        (low, high), (fewest, most) = self.step_size, self.num_steps
        position, first = self._points(state), draw(self.proposal(state))[:, 0]
        size = low + (high - low) * torch.rand_like(first[:, :1])
        length = torch.randint_like(size, fewest, most + 1)
        force = self._force(position)
        momentum = first.addcmul(size, force, value=0.5)
        for done in range(most):
            running = size * (length > done)
            position, momentum, force = self._leapfrog(position, momentum, running, running)
        momentum = momentum.addcmul(size, force, value=-0.5)
        end = position[:, : first.shape[1]].to(state.position)
        return Move(evaluate(end, state.beta), _energy_released(first, momentum).to(end))

    def _mixed_step(
        self, state: State, evaluate: Evaluate, scouts: Scouts | None = None
    ) -> tuple[State, Info]:
        """Make one of four kinds of move in each chain.

        Args:
            scouts: Warm-up only: proposals that are made to learn from, and are never accepted.
        """
        momenta = draw(self.proposal(state))
        with self._unrecorded(momenta):
            kind, end, walked, levels, log_correction = self._propose(state, momenta, scouts)
        walks = kind == WALK
        proposed = evaluate(where_rows(walks, walked, end), state.beta)
        with self._unrecorded(momenta):
            excesses = torch.stack([state.log_prob, proposed.log_prob]) - levels - self.held
            log_correction = log_correction + log_choice_ratio(self.shares, kind, excesses)
        if scouts is not None:
            pushed = scouts.sent & ~walks
            kind, log_correction = (
                kind.masked_fill(pushed, HOT),
                log_correction.masked_fill(pushed, -math.inf),
            )
        new, info = metropolis(state, Move(proposed, log_correction.to(walked)))
        return new, MixtureInfo(info.accepted, info.log_ratio, info.proposed, kind=kind)

    def _propose(self, state: State, momenta: Tensor, scouts: Scouts | None) -> tuple[Tensor, ...]:
        """Choose each chain's kind of move, and make both a journey and a step of the walk.

        Returns:
            The kinds; the ends of both; the surrogate `[2, C]` before and after the chosen one; and
            its log proposal ratio.
        """
        position = self._points(state) if scouts is None else scouts.start
        walked, dim = self._walk(state.position), state.position.shape[1]
        both = torch.cat([position, torch.cat([walked, position[:, dim:]], 1)])
        level, walked_level = self.surrogate._log_density(both).chunk(2)
        kind = choose(self.shares, state.log_prob - level - self.held)
        if scouts is not None:
            kind = kind.masked_fill(scouts.near, SHORT)
            momenta[:, -1] += scouts.push
        amount, short, walks = torch.rand_like(level), kind == SHORT, kind == WALK
        heat = self.warmth.add((kind == HOT) * amount, alpha=3 / math.sqrt(dim + 1))
        power = (1 + heat).reciprocal()
        leap = self.leap * self.reach * torch.where(short, 0.1 + 0.3 * amount, 1.0)
        # A move that is shortened on purpose, or thrown into a tail, must not jump back.
        may_jump = (amount < self.reach.square()) & ~short
        if scouts is not None:
            may_jump &= ~scouts.sent
        jumpers = may_jump if self.jumps.useful else None
        end, end_level = self._travel(position, level, momenta, leap, power, jumpers)
        if scouts is not None:
            end = where_rows(scouts.placed, scouts.start, end)
        levels = torch.stack([level, walked_level.where(walks, end_level)])
        log_correction = (power * (level - end_level)).masked_fill_(walks, 0.0)
        return kind, end[:, :dim].to(walked), walked, levels, log_correction

    def _unrecorded(self, like: Tensor) -> AbstractContextManager[Any]:
        """Inference mode, which saves a fifth of a small operation, unless something traces."""
        traced = not is_eager(like) or self._pieces[0] in vars(self)
        return nullcontext() if traced or self.surrogate._uses_autograd else torch.inference_mode()

    def _travel(
        self,
        position: Tensor,
        level: Tensor,
        momenta: Tensor,
        leap: Tensor,
        power: Tensor,
        may_jump: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Run HMC on `exp(power * surrogate)`, one accepted or rejected segment per momentum.

        The segments are identically distributed, a jump comes at both ends or at neither, and each
        part is reversible. So the whole journey is too, and its proposal ratio is the ratio of that
        density. Fresh momenta also change the energy, which one long trajectory cannot, and which
        the tails need in order to mix.

        Args:
            may_jump: `[C]` bool; None for no jumps at all.

        Returns:
            The end, and the surrogate there, which at `position` is `level`.
        """
        position = self.shear.straighten(position)
        height, column = power * level, power[:, None]
        if may_jump is not None:
            opening, closing = self.jumps.offers(2, column, self._height)
            position, height = self.jumps.step(position, height, column, may_jump, opening)
        force = self._force(position)
        luck = torch.rand_like(momenta[..., :1])
        # The occasional much smaller step lets a chain leave a place where the fit is stiff.
        sizes = 1.3 * leap[:, None, None] * luck**0.3
        for momentum, size in zip(momenta.unbind(1), sizes.unbind(1), strict=True):
            end, last, end_force = self._integrate(
                position, momentum, force, size, size * column, self.num_leaps
            )
            end_height = power * self._height(end)
            accepted = accept(end_height - height + _energy_released(momentum, last))
            height, accepted = end_height.where(accepted, height), accepted.unsqueeze(1)
            position, force = end.where(accepted, position), end_force.where(accepted, force)
        if may_jump is not None:
            position, height = self.jumps.step(position, height, column, may_jump, closing)
        return self.shear.bend(position), height / power

    def _integrate(
        self,
        position: Tensor,
        momentum: Tensor,
        force: Tensor,
        size: Tensor,
        kick: Tensor,
        count: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`count` leapfrog steps, moving by `size * momentum` and pushing by `kick * force`."""
        momentum = momentum.addcmul(kick, force, value=0.5)
        for _ in range(count):
            position, momentum, force = self._leapfrog(position, momentum, size, kick)
        return position, momentum.addcmul(kick, force, value=-0.5), force

    def _leapfrog(
        self, position: Tensor, momentum: Tensor, size: Tensor, kick: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        position = position.addmm(size * momentum, self.mass_root.t())
        force = self._force(position)
        return position, momentum.addcmul(kick, force), force

    def _force(self, position: Tensor) -> Tensor:
        if not self.surrogate.fitted:
            return torch.zeros_like(position[:, : self.mass_root.shape[1]])
        return self._slope(position).mm(self.mass_root)

    def _height(self, position: Tensor) -> Tensor:
        """The surrogate in straightened coordinates, in which all trajectories run."""
        return self.surrogate._log_density(self.shear.bend(position))

    def _slope(self, position: Tensor) -> Tensor:
        return self.shear.gradient(self.surrogate._gradient, position)

    def _trajectory(self, position: Tensor, num_steps: int) -> Tensor:
        """Paths `[num_steps, C, D]` from `position` with fresh momenta, for plots."""
        chart = self.surrogate._even() or Chart()
        path = [self.shear.straighten(chart.inward(position.double())[0])]
        momentum, force = torch.randn_like(path[0]), self._force(path[0])
        size = self.leap.new_tensor(sum(self.step_size) / 2) if self.plain else self.leap
        while len(path) < num_steps:
            position, momentum, force = self._integrate(path[-1], momentum, force, size, size, 1)
            path.append(position)
        return torch.stack([chart.outward(self.shear.bend(point))[0] for point in path])

    def _set_shares(self, walk: float, short: float, hot: float) -> None:
        self.shares.copy_(torch.tensor([walk, short, hot]).cumsum(0))

    def _piece_calls(self) -> int:
        return self.num_steps[1] if self.plain else self.num_leaps * self.num_segments


def _energy_released(first: Tensor, last: Tensor) -> Tensor:
    return (first.square() - last.square()).sum(1) * 0.5
