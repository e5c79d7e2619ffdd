"""Tuning mass matrix, step size, length and jumps on the surrogate, at no cost in evaluations."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from torchmc._core.state import State
from torchmc._kernels.kernel_hmc.dynamics import Dynamics, energy_released
from torchmc._kernels.kernel_hmc.jumps import Place, Tempering
from torchmc._kernels.kernel_hmc.scoreboard import FULL, WALK, MixtureInfo, Scoreboard
from torchmc._learn.covariance import cholesky_or, shrunk_covariance
from torchmc.surrogates._component import Component

_NUM_TRIALS = 64
# Leapfrog steps per move on a plain quadratic; a costlier surrogate is given fewer.
_EFFORT = 220
# The correlation with its start that a move aims to leave, as the cautious estimates below have it.
_GOAL = 0.04
# About this share of segments are rejected, or much shortened.
_WASTED = 0.15
# A correlation this small cannot be told from none.
_FORGOTTEN = 0.1
# Within one mode, jumps are made in up to so many dimensions, unless this share of them stay put.
_MOST_DIM_TO_JUMP, _MOST_STAY = 20, 0.4
# The surrogate is drawn by so many walkers in each component, in so many segments, and again
# while they spread much wider.
_NUM_WALKERS, _NUM_SEGMENTS, _MOST_PASSES = 400, 4, 3
# A fit is still growing if this share of its draws lie past where it is trusted.
_BEYOND = 0.01
# With a poor surrogate a move is a random walk on its error, and has the same best acceptance.
# It is given as a share of that of short moves, since on a rough target no length reaches it.
_LEAST_ACCEPTANCE = 0.3


def steer(
    kernel: Dynamics, scores: Scoreboard, old: State, info: MixtureInfo, target: float, gain: float
) -> None:
    """Score a step, and adjust the walk towards its `target` acceptance, and the trajectories."""
    offset = (info.proposed.position - old.position).T
    offset = torch.linalg.solve_triangular(kernel.scale_tril, offset, upper=False)
    jump = (info.accepted * offset.square().mean(0).clamp(max=4)).nan_to_num(0.0)
    count, accepted, _ = scores.add(info.kind, info.accept_prob, jump)
    gain *= 3 / max(len(jump), 8)
    kernel.scale.mul_((min(0.2, gain) * (accepted[WALK] - target * count[WALK])).exp())
    surplus = accepted[FULL] - _LEAST_ACCEPTANCE * scores.short_acceptance * count[FULL]
    kernel.reach.mul_((gain * surplus).exp()).clamp_(1e-3, 1.0)


def tune(kernel: Dynamics, cloud: Tensor, miss: float) -> bool:
    """Tune `kernel` for `cloud`, typical points followed by any Gibbs context, `[N, J]`.

    Args:
        miss: The share of moves that the target rejects. The more, the less mixing is worth.

    Returns:
        Whether some component has mass beyond where its fit is trusted.
    """
    parts, dim = kernel._components(), kernel.mass_roots.shape[2]
    clouds = [part.cloud for part in parts] if len(parts) > 1 else [parts[0].latent(cloud)[0]]
    clouds = [latents[latents.isfinite().all(1)] for latents in clouds]
    memory = _tune_trajectories(kernel, clouds)
    goal, beyond, kernel.jumps.useful = max(_GOAL, miss / 4), 0.0, False
    # A fit to draws may be flat far away, and a Gibbs block cannot draw its context.
    drawable, jumps = (
        kernel._is_whole and kernel.surrogate.uses_values,
        len(parts) > 1 or dim <= _MOST_DIM_TO_JUMP,
    )
    # In many dimensions nearly all the draws of a poor fit are where it is wrong.
    if drawable and (jumps or miss < 0.5):
        # The points so far may cover only a part of the surrogate. Its own draws are free.
        own, walk_roots = clouds, kernel.walk_roots
        for _ in range(_MOST_PASSES):
            before, draws = kernel.walk_roots, _draws(kernel, own)
            own = [draws.latent[draws.member == index] for index in range(len(parts))]
            memory = _tune_trajectories(kernel, own)
            if torch.linalg.svdvals(torch.linalg.solve(before, kernel.walk_roots)).max() < 2.5:
                break
        beyond = max(
            part.beyond(z).double().mean().item() for part, z in zip(parts, own, strict=True)
        )
        if jumps:
            goal /= _shape_jumps(kernel, draws, own) ** 2
        kernel.walk_roots = walk_roots  # the walk is for when the surrogate is wrong
    needed = math.ceil(math.log(goal) / math.log(memory))
    kernel.num_segments = max(1, min(needed, _most_steps(kernel) // kernel.num_leaps))
    return beyond > _BEYOND


def _most_steps(kernel: Dynamics) -> int:
    return int(_EFFORT / sum(part.cost() for part in kernel._components()))


def _tune_trajectories(kernel: Dynamics, clouds: list[Tensor]) -> float:
    """For the latents of each component. Returns the correlation that one segment leaves."""
    (width, dim), lengths = kernel.mass_roots.shape[1:], []
    roots = [_roots(kernel, *pair) for pair in zip(kernel._components(), clouds, strict=True)]
    walks, masses = (pad(torch.stack(x), (0, 0, 0, width - dim)) for x in zip(*roots, strict=True))
    kernel._keep(walk_roots=walks, mass_roots=masses, leaps=walks.new_ones(len(clouds)))
    for index, latents in enumerate(clouds):
        starts = _some(latents, _NUM_TRIALS)
        kernel.leaps[index] = _step_size(kernel, index, starts)
        lengths.append(_length(kernel, index, starts, _most_steps(kernel)))
    kernel.num_leaps = max(length for length, _ in lengths)
    return max(memory for _, memory in lengths)


def _some(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randint(len(rows), (count,), device=rows.device)]


def _cold(parts: list[Component], like: Tensor) -> Tempering:
    """With all modes about equally likely."""
    return Tempering(torch.ones_like(like), like.new_zeros(len(parts), len(like)))


def _draws(kernel: Dynamics, clouds: list[Tensor]) -> Place:
    """Points of each component's own density, from trajectories that begin in its cloud."""
    parts, starts = list(kernel._components()), []
    for index, (part, latents) in enumerate(zip(parts, clouds, strict=True)):
        member = latents.new_full((_NUM_WALKERS,), index, dtype=torch.long)
        starts.append(Place.of(part, member, _some(latents, _NUM_WALKERS)))
    place = Place(*map(torch.cat, zip(*starts, strict=True)))
    # A fit that came ready may be of another density, and the cloud is then of real draws.
    count = 0 if kernel._frozen else _NUM_SEGMENTS
    momenta = place.latent.new_empty(len(place.member), count, place.latent.shape[1]).normal_()
    seen = _cold(parts, place.height)
    return kernel._subchain(place, momenta, seen.power, seen, None)


def _shape_jumps(kernel: Dynamics, draws: Place, own: list[Tensor]) -> float:
    """Fit the candidates to `draws`, and return the chance that a jump from a tail stays there."""
    parts, jumps = list(kernel._components()), kernel.jumps
    roots = [
        cholesky_or(shrunk_covariance(z), root)
        for z, root in zip(own, kernel.walk_roots, strict=True)
    ]
    jumps.shape(torch.stack([z.mean(0) for z in own]), torch.stack(roots))
    rows = torch.randperm(len(draws.member), device=draws.member.device)[: 2 * _NUM_TRIALS]
    place = Place(*(field[rows] for field in draws))
    seen = _cold(parts, place.height)
    end = jumps.step(place, seen, *jumps.offers(parts, 1, seen))
    stay = (end.latent == place.latent).all(1).double().mean().item()
    jumps.useful = len(parts) > 1 or stay < _MOST_STAY
    # Those who stay are the same each time: they are where candidates are scarce.
    return max(stay, 0.01) ** 0.5 if jumps.useful else 1.0


def _roots(kernel: Dynamics, part: Component, cloud: Tensor) -> tuple[Tensor, Tensor]:
    """Roots of the covariance of `cloud` given its context, and of the inverse mass matrix.

    For a fit to values the latter is the geometric mean of that covariance and the inverse
    covariance of the gradients. On a Gaussian that is exact however the points are spread, so it is
    right long before the chains have explored.
    """
    dim = kernel.mass_roots.shape[2]
    own, context = (cloud - cloud.mean(0)).tensor_split([dim], dim=1)
    if 0 < 3 * context.shape[1] < len(cloud):
        context = context / context.std(0).clamp(min=1e-300)
        own = own - context @ (torch.linalg.pinv(context, rtol=1e-8) @ own)
    root = cholesky_or(shrunk_covariance(own), own.std(0).diag())
    if not kernel.surrogate.uses_values:
        return root, root
    spectrum, rotation = torch.linalg.eigh(shrunk_covariance(part.slope(cloud)[:, :dim] @ root))
    # A direction that looks flat grows at most fourfold per fit.
    return root, root @ (rotation * spectrum.clamp(min=4.0**-4) ** -0.25)


def _height(part: Component, latents: Tensor) -> Tensor:
    return part.height(latents, part.real(latents))


def _step_size(kernel: Dynamics, index: int, starts: Tensor) -> Tensor:
    """The largest of a ladder of steps that nearly conserves the surrogate's energy."""
    part, dim = kernel._components()[index], kernel.mass_roots.shape[2]
    ladder = 0.9 * dim**-0.15 * 0.68 ** torch.arange(9).to(starts)
    size = ladder.repeat_interleave(len(starts))[:, None]
    size = size * (0.6 + 0.8 * torch.rand_like(size))
    position = starts.repeat(len(ladder), 1)
    momentum = torch.randn_like(starts[:, :dim]).repeat(len(ladder), 1)
    force = kernel._force(index, starts).repeat(len(ladder), 1)
    end, last, _ = kernel._integrate(index, position, momentum, force, size, size, 6)
    error = (
        _height(part, end)
        - _height(part, starts).repeat(len(ladder))
        + energy_released(momentum, last)
    )
    good = (-error.abs()).exp().nan_to_num(0.0).view(len(ladder), -1).mean(1) > 0.85
    return ladder.where(good, ladder[-1]).max()


def _length(kernel: Dynamics, index: int, starts: Tensor, most: int) -> tuple[int, float]:
    """The steps per segment that forget the start fastest, and the correlation that they leave.

    A coordinate forgets along a trajectory, but the density's level only with fresh momenta. In
    heavy tails the level is the slower, and many short segments beat a long one.
    """
    part, dim = kernel._components()[index], kernel.mass_roots.shape[2]

    def standard(position: Tensor) -> Tensor:
        both = torch.cat(
            [position[:, :dim], _height(part, position).argsort().argsort()[:, None]], 1
        )
        return normalize(both - both.mean(0), dim=0, eps=1e-300)

    # Opposite momenta cancel most of the sampling noise in the correlations.
    momentum = torch.randn_like(starts[:, :dim])
    position, momentum = starts.repeat(2, 1), torch.cat([momentum, -momentum])
    size, force = kernel.leaps[index], kernel._force(index, position)
    first, length, best, least, fastest = standard(position), 0, 1, 0.99, 0.0
    while length < min(most, 2 * best + 4):
        stride = min(1 + length // 4, most - length)
        position, momentum, force = kernel._integrate(
            index, position, momentum, force, size, size, stride
        )
        length += stride
        left = (standard(position) * first).sum(0).nan_to_num(1.0).max().item()
        memory = min(_WASTED + (1 - _WASTED) * max(left, _FORGOTTEN), 0.99)
        # A segment's test costs about as much as two steps.
        speed = -math.log(memory) / (length + 2)
        if speed > fastest or least == 0.99:
            best, least, fastest = length, memory, speed
        if left < 2 * _FORGOTTEN:
            break
    return best, least
