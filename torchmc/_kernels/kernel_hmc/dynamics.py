"""The transitions of KernelHMC, given a surrogate and a tuning.

A proposal is the end of a short chain on the surrogate: Liu's surrogate transition method (2001).
That chain runs in the latents of the surrogate's transport map (Hoffman and others, 2019).
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist

from torchmc._core.state import Evaluate, Info, State, where_rows
from torchmc._core.stateful import keys
from torchmc._kernels.adaptive_metropolis import AdaptiveMetropolis
from torchmc._kernels.constrained import draw
from torchmc._kernels.kernel_hmc.choice import choose, log_choice_ratio
from torchmc._kernels.kernel_hmc.jumps import Jumps, Place, Tempering, pick
from torchmc._kernels.kernel_hmc.scoreboard import HOT, SHORT, WALK, MixtureInfo
from torchmc._kernels.metropolis import Move, accept, metropolis
from torchmc._learn.history import joint_position
from torchmc._targets.density import is_eager
from torchmc.surrogates._base import Surrogate, Unmapped
from torchmc.surrogates._component import Component

# A hot move sees the masses of the modes raised to this power, so that small ones are learned too.
_HOT_MASSES = 0.25


class Dynamics(AdaptiveMetropolis):
    """Moves on the K components of `surrogate`, which sees J coordinates of which D move.

    Attributes:
        mass_roots: `[K, J, D]`, of the inverse mass matrices.
        walk_roots: `[K, J, D]`, of the covariances of the latents.
        leaps: `[K]`, the step sizes.
        reach: By how much all trajectories are shortened, where the surrogate is poor.
        shares: The cumulative chances of the kinds of move.
        held: The log density less the surrogate beyond which a chain needs a rescue; inf for never.
        warmth: By how much the temperature at which ordinary moves see the surrogate exceeds 1.
        heat: The most by which that of a hot move is higher still.
        unexplored: Whether warm-up ended while it was still finding mass.
        num_leaps: In each of the `num_segments` trajectories of a move; 0 to only walk.
    """

    _keys = keys(
        "surrogate jumps mass_roots walk_roots leaps reach shares held warmth heat",
        "num_leaps num_segments unexplored",
    )
    _pieces = ("_leapfrog",)
    _frozen = False
    _may_emulate: bool
    mass_roots: Tensor
    walk_roots: Tensor
    leaps: Tensor
    reach: Tensor
    shares: Tensor
    held: Tensor
    warmth: Tensor
    heat: Tensor
    unexplored: bool
    num_leaps: int
    num_segments: int
    surrogate: Surrogate
    plain: bool
    step_size: tuple[float, float]
    num_steps: tuple[int, int]

    def setup(self, state: State) -> None:
        super().setup(state)
        joint = state.position.double() if self._frozen else joint_position(state)
        eye = torch.eye(joint.shape[1], state.position.shape[1]).to(joint)[None]
        self.jumps = Jumps(joint)
        self._keep(
            mass_roots=eye,
            walk_roots=eye.clone(),
            leaps=joint.new_ones(1),
            reach=joint.new_ones(()),
            shares=joint.new_zeros(3),
            held=joint.new_full((), math.inf),
            warmth=joint.new_zeros(()),
            heat=joint.new_tensor(3 / math.sqrt(state.position.shape[1] + 1)),
            unexplored=False,
            num_leaps=0,
            num_segments=1,
        )

    def proposal(self, state: State) -> dist.Distribution:
        """The random walk until the first fit; then the momenta of one move, `[C, segments, D]`."""
        self._setup_if_new(state)
        if not (self.num_leaps or self.plain):
            return super().proposal(state)
        count, dim = state.position.shape
        zero = self.mass_roots.new_zeros(count, self.num_segments, dim)
        normal = dist.Normal(zero, zero + 1, validate_args=False)
        return dist.Independent(normal, 2, validate_args=False)

    def step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        if self.plain:
            return metropolis(state, self._plain_move(state, evaluate))
        if self.num_leaps:
            return self._mixed_step(state, evaluate)
        self._setup_if_new(state)
        # Building a MultivariateNormal has torch import SymPy, which takes over a second.
        steps = self.scale * torch.randn_like(state.position).mm(self.scale_tril.t())
        return metropolis(state, Move(evaluate(state.position + steps, state.beta)))

    @property
    def _is_whole(self) -> bool:
        """Whether all that the surrogate sees can move, which is not so in a Gibbs block."""
        return self.mass_roots.shape[1] == self.mass_roots.shape[2]

    def _components(self) -> Sequence[Component]:
        if self._is_whole and not self.plain:
            return self.surrogate._components()
        return [Unmapped(self.surrogate)]

    def _points(self, state: State) -> Tensor:
        """What the surrogate sees. In a Gibbs block, one learned here also sees the others."""
        return joint_position(state)[:, : self.mass_roots.shape[1]]

    def _plain_move(self, state: State, evaluate: Evaluate) -> Move:
        (low, high), (fewest, most) = self.step_size, self.num_steps
        position, first = self._points(state), draw(self.proposal(state))[:, 0]
        size = low + (high - low) * torch.rand_like(first[:, :1])
        length = torch.randint_like(size, fewest, most + 1)
        force = self._force(0, position)
        momentum = first.addcmul(size, force, value=0.5)
        for done in range(most):
            running = size * (length > done)
            position, momentum, force = self._leapfrog(0, position, momentum, running, running)
        momentum = momentum.addcmul(size, force, value=-0.5)
        end = position[:, : first.shape[1]].to(state.position)
        return Move(evaluate(end, state.beta), energy_released(first, momentum).to(end))

    def _mixed_step(self, state: State, evaluate: Evaluate) -> tuple[State, MixtureInfo]:
        """Make one of four kinds of move in each chain."""
        momenta = draw(self.proposal(state))
        with self._unrecorded(momenta):
            kind, end, fitted, log_correction = self._propose(state, momenta)
        proposed = evaluate(end[:, : momenta.shape[2]].to(state.position, copy=True), state.beta)
        with self._unrecorded(momenta):
            excesses = torch.stack([state.log_prob, proposed.log_prob]) - fitted - self.held
            log_correction = log_correction + log_choice_ratio(self.shares, kind, excesses)
        new, info = metropolis(state, Move(proposed, log_correction.to(state.position)))
        return new, MixtureInfo(info.accepted, info.log_ratio, info.proposed, kind=kind)

    def _propose(self, state: State, momenta: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Choose each chain's component and kind of move, and make that move on the surrogate.

        Returns:
            The kinds; the ends; the surrogate `[2, C]` at both ends; and the log proposal ratio.
        """
        parts, position = self._components(), self._points(state)
        latents, heights, offsets = _located(parts, position)
        member, chains = (
            pick(heights + offsets),
            torch.arange(len(position), device=position.device),
        )
        start = Place(member, latents[member, chains], position, heights[member, chains])
        fitted = (heights + offsets).logsumexp(0)
        kind = choose(self.shares, state.log_prob - fitted - self.held)
        amount, short, walks = torch.rand_like(fitted), kind == SHORT, kind == WALK
        heat = self.warmth.addcmul(self.heat, (kind == HOT) * amount)
        levels = torch.stack([torch.zeros_like(fitted) + part.level for part in parts])
        seen = Tempering((1 + heat).reciprocal(), levels.where(kind != HOT, _HOT_MASSES * levels))
        length = self.reach * torch.where(short, 0.1 + 0.3 * amount, 1.0)
        # A move that is shortened on purpose must not jump.
        jumpers = ~short if len(parts) > 1 else ~short & (amount < self.reach.square())
        end = self._subchain(start, momenta, length, seen, jumpers if self.jumps.useful else None)
        point = where_rows(walks, self._walked(start), end.point)

        def log_density(member: Tensor, heights: Tensor, offsets: Tensor) -> Tensor:
            """Of what a move leaves invariant, over the chance that a point has its component."""
            own = (seen.power * heights).masked_fill(walks, 0.0) + offsets + (seen.levels - levels)
            return (
                own[0]
                if len(parts) == 1
                else (own - (heights + offsets).log_softmax(0))[member, chains]
            )

        _, *ends = _located(parts, point)
        log_ratio = log_density(member, heights, offsets) - log_density(
            member.where(walks, end.member), *ends
        )
        return kind, point, torch.stack([fitted, (ends[0] + ends[1]).logsumexp(0)]), log_ratio

    def _unrecorded(self, like: Tensor) -> AbstractContextManager[Any]:
        """Inference mode, which saves a fifth of a small operation, unless something traces."""
        traced = not is_eager(like) or self._pieces[0] in vars(self)
        closed = not any(part.uses_autograd for part in self._components())
        return torch.inference_mode() if closed and not traced else nullcontext()

    def _walked(self, place: Place) -> Tensor:
        """The points after a random-walk step of the latents."""
        noise = self.scale * torch.randn_like(place.latent[:, : self.walk_roots.shape[2]])
        point = place.point
        for index, part in enumerate(self._components()):
            end = part.real(place.latent.addmm(noise, self.walk_roots[index].t()))
            point = where_rows(
                (place.member == index) & ~part.is_wild(end - place.point), end, point
            )
        return point

    def _subchain(
        self, place: Place, momenta: Tensor, length: Tensor, seen: Tempering, jumpers: Tensor | None
    ) -> Place:
        """A jump, one accepted or rejected trajectory for each momentum, and another jump.

        The trajectories are identically distributed, a jump comes at both ends or at neither, and
        each part is reversible. So the whole is too. Fresh momenta also change the energy, which
        one long trajectory cannot, and which the tails need in order to mix.

        Args:
            length: `[C]`, a factor on the step size.
            jumpers: `[C]` bool; None for no jumps at all.
        """
        parts = self._components()
        if jumpers is not None:
            opening, closing = self.jumps.offers(parts, 2, seen)
            place = self.jumps.step(place, seen, opening).where(jumpers, place)
        # The occasional much smaller step lets a chain leave a place where the fit is stiff.
        sizes = 1.3 * length[:, None, None] * torch.rand_like(momenta[..., :1]) ** 0.3
        for index, part in enumerate(parts):
            force, own = self._force(index, place.latent), place.member == index
            for momentum, size in zip(
                momenta.unbind(1), (sizes * self.leaps[index]).unbind(1), strict=True
            ):
                latent, last, end_force = self._integrate(
                    index,
                    place.latent,
                    momentum,
                    force,
                    size,
                    size * seen.power[:, None],
                    self.num_leaps,
                )
                end = Place.of(part, place.member, latent)
                gain = seen.power * (end.height - place.height) + energy_released(momentum, last)
                accepted = accept(gain) & own
                place, force = end.where(accepted, place), where_rows(accepted, end_force, force)
        if jumpers is not None:
            place = self.jumps.step(place, seen, closing).where(jumpers, place)
        return place

    def _integrate(
        self,
        index: int,
        latent: Tensor,
        momentum: Tensor,
        force: Tensor,
        size: Tensor,
        kick: Tensor,
        count: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`count` leapfrog steps, moving by `size * momentum` and pushing by `kick * force`."""
        momentum = momentum.addcmul(kick, force, value=0.5)
        for _ in range(count):
            latent, momentum, force = self._leapfrog(index, latent, momentum, size, kick)
        return latent, momentum.addcmul(kick, force, value=-0.5), force

    def _leapfrog(
        self, index: int, latent: Tensor, momentum: Tensor, size: Tensor, kick: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        latent = latent.addmm(size * momentum, self.mass_roots[index].t())
        force = self._force(index, latent)
        return latent, momentum.addcmul(kick, force), force

    def _force(self, index: int, latent: Tensor) -> Tensor:
        if not self.surrogate.fitted:
            return torch.zeros_like(latent[:, : self.mass_roots.shape[2]])
        return self._components()[index].slope(latent).mm(self.mass_roots[index])

    def _trajectory(self, position: Tensor, num_steps: int) -> Tensor:
        """Paths `[num_steps, C, D]` from `position` with fresh momenta, for plots."""
        parts = self._components()
        latents, heights, offsets = _located(parts, position.double())
        member, paths = (heights + offsets).argmax(0), latents.new_empty(num_steps, *position.shape)
        for index, part in enumerate(parts[: len(self.leaps)]):
            size = (
                self.leaps.new_tensor(sum(self.step_size) / 2) if self.plain else self.leaps[index]
            )
            latent = latents[index, member == index]
            momentum, force = torch.randn_like(latent), self._force(index, latent)
            for path in paths:
                path[member == index] = part.real(latent)
                latent, momentum, force = self._integrate(
                    index, latent, momentum, force, size, size, 1
                )
        return paths

    def _set_shares(self, walk: float, short: float, hot: float) -> None:
        self.shares.copy_(torch.tensor([walk, short, hot]).cumsum(0))

    def _piece_calls(self) -> int:
        return (
            self.num_steps[1]
            if self.plain
            else self.num_leaps * self.num_segments * len(self.leaps)
        )


def energy_released(first: Tensor, last: Tensor) -> Tensor:
    return (first.square() - last.square()).sum(1) * 0.5


def _located(parts: Sequence[Component], points: Tensor) -> list[Tensor]:
    """`Component.locate` for each of `parts`, stacked."""
    latents, heights, offsets = map(
        torch.stack, zip(*(part.locate(points) for part in parts), strict=True)
    )
    return [
        latents,
        heights.nan_to_num(-math.inf, -math.inf, -math.inf),
        offsets.nan_to_num(0.0, 0.0, 0.0),
    ]
