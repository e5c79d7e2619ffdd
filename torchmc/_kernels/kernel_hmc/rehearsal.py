"""Tuning mass matrix, step size and length on the surrogate, at no cost in evaluations."""

import math

import torch
from torch import Tensor

from torchmc._kernels.kernel_hmc.dynamics import Dynamics
from torchmc._learn.covariance import cholesky_or, shrunk_covariance
from torchmc._learn.shear import Shear
from torchmc._learn.stretch import Stretch

_NUM_TRIALS = 64
# Leapfrog steps per move on a plain quadratic; a costlier surrogate is given fewer.
_EFFORT = 220
# The correlation with its start that a move aims to leave, as the cautious estimates below have it.
_GOAL = 0.04
# About this share of segments are rejected, or much shortened.
_WASTED = 0.15
# A correlation this small cannot be told from none.
_FORGOTTEN = 0.1
_MAX_MISS_TO_JUMP = 0.5
# A few hundred evaluations leave a shear's arms some sds off. Draws from the surrogate are free.
_NUM_WALKERS, _NUM_DRAWS_EACH, _SEGMENTS_PER_DRAW = 1000, 2, 3


def tune_trajectories(kernel: Dynamics, cloud: Tensor, miss: float) -> None:
    """Tune `kernel` for `cloud`, typical points followed by any Gibbs context, `[N, D + K]`.

    Args:
        miss: The share of moves that the target rejects. The more, the less mixing is worth.
    """
    dim = kernel.mass_root.shape[1]
    whole = kernel.surrogate.uses_values and dim == cloud.shape[1]
    kernel.jumps.useful = False  # until they are fitted to the new coordinates
    if whole:
        _fit_coordinates(kernel, cloud)
        cloud = kernel.shear.straighten(cloud)
    kernel.mass_root[:dim] = _mass_root(kernel, cloud, dim)
    starts = cloud[torch.randint(len(cloud), (_NUM_TRIALS,), device=cloud.device)]
    kernel.leap.copy_(_step_size(kernel, starts, dim))
    most = int(_EFFORT / kernel.surrogate._cost())
    kernel.num_leaps, memory = _length(kernel, starts, dim, most)
    goal = max(_GOAL, miss / 4)
    # A fit to draws may be flat far away, and a poor fit is best followed in short moves,
    # unless those cannot get along a funnel.
    if whole and (miss < _MAX_MISS_TO_JUMP or kernel.jumps.stretch.fitted):
        goal /= kernel.jumps.fit(cloud, starts, kernel._height, kernel.surrogate._degrees()) ** 2
    needed = math.ceil(math.log(goal) / math.log(memory))
    kernel.num_segments = max(1, min(needed, most // kernel.num_leaps))


def _fit_coordinates(kernel: Dynamics, cloud: Tensor) -> None:
    """Even out a funnel, or else straighten ridges. A shear would bend a neck out of reach."""
    scales, gradient = kernel.surrogate._scales(), kernel.surrogate._gradient
    if scales is None:
        kernel.jumps.stretch = Stretch(cloud)
        kernel.shear.fit(cloud, gradient)
    else:
        kernel.shear = Shear(cloud)
        kernel.jumps.stretch.fit(cloud, gradient, scales)


def surrogate_draws(kernel: Dynamics, cloud: Tensor) -> Tensor:
    """Points of the surrogate's own density, from short journeys that begin in `cloud`."""
    position = cloud[torch.randint(len(cloud), (_NUM_WALKERS,), device=cloud.device)]
    level, draws = kernel.surrogate._log_density(position), []
    ones = torch.ones_like(level)
    for _ in range(_NUM_DRAWS_EACH):
        momenta = position.new_empty(len(ones), _SEGMENTS_PER_DRAW, cloud.shape[1]).normal_()
        # The candidates for jumps would take longer than all the rest.
        position, level = kernel._travel(position, level, momenta, kernel.leap * ones, ones, None)
        draws.append(position)
    return torch.cat(draws)


def _mass_root(kernel: Dynamics, cloud: Tensor, dim: int) -> Tensor:
    """A root of the inverse mass matrix.

    For a fit to values it is the geometric mean of the points' covariance and the inverse
    covariance of their gradients. On a Gaussian that is exact however the points are spread, so
    it is right long before the chains have explored.
    """
    own, context = (cloud - cloud.mean(0)).tensor_split([dim], dim=1)
    if 0 < 3 * context.shape[1] < len(cloud):
        context = context / context.std(0).clamp(min=1e-300)
        own = own - context @ (torch.linalg.pinv(context, rtol=1e-8) @ own)
    root = cholesky_or(shrunk_covariance(own), kernel.scale_tril.double())
    if not kernel.surrogate.uses_values:
        return root
    slopes = kernel._slope(cloud)[:, :dim] @ root
    spectrum, rotation = torch.linalg.eigh(shrunk_covariance(slopes))
    # A direction that looks flat grows at most fourfold per fit.
    return root @ (rotation * spectrum.clamp(min=4.0**-4) ** -0.25)


def _step_size(kernel: Dynamics, starts: Tensor, dim: int) -> Tensor:
    """The largest of a ladder of steps that nearly conserves the surrogate's energy."""
    ladder = 0.9 * dim**-0.15 * 0.68 ** torch.arange(9).to(starts)
    size = ladder.repeat_interleave(len(starts))[:, None]
    size = size * (0.6 + 0.8 * torch.rand_like(size))
    position = starts.repeat(len(ladder), 1)
    momentum = torch.randn_like(starts[:, :dim]).repeat(len(ladder), 1)
    force = kernel._force(starts).repeat(len(ladder), 1)
    end, last, _ = kernel._integrate(position, momentum, force, size, size, 6)
    gain = kernel._height(end) - kernel._height(starts).repeat(len(ladder))
    error = gain + (momentum.square() - last.square()).sum(1) / 2
    good = (-error.abs()).exp().nan_to_num(0.0).view(len(ladder), -1).mean(1) > 0.85
    return ladder.where(good, ladder[-1]).max()


def _length(kernel: Dynamics, starts: Tensor, dim: int, most: int) -> tuple[int, float]:
    """The steps per segment that forget the start fastest, and the correlation that they leave.

    A coordinate forgets along a trajectory, but the density's level only with fresh momenta. In
    heavy tails and funnels the level is the slower, and many short segments beat a long one.
    """

    def standard(position: Tensor) -> Tensor:
        level = kernel._height(position).argsort().argsort()
        both = torch.cat([position[:, :dim], level[:, None]], 1)
        return torch.nn.functional.normalize(both - both.mean(0), dim=0, eps=1e-300)

    # Opposite momenta cancel most of the sampling noise in the correlations.
    momentum = torch.randn_like(starts[:, :dim])
    position, momentum = starts.repeat(2, 1), torch.cat([momentum, -momentum])
    size, force = kernel.leap, kernel._force(position)
    first, length, best, least, fastest = standard(position), 0, 1, 0.99, 0.0
    while length < min(most, 2 * best + 4):
        stride = min(1 + length // 4, most - length)
        position, momentum, force = kernel._integrate(position, momentum, force, size, size, stride)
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
