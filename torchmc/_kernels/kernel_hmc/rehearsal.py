"""Tuning mass matrix, step size and length on the surrogate, at no cost in evaluations."""

import torch
from torch import Tensor

from torchmc._kernels.kernel_hmc.dynamics import Dynamics
from torchmc._learn.covariance import cholesky_or, shrunk_covariance

_NUM_TRIALS = 64
# Leapfrog steps per move on a plain quadratic; a costlier surrogate is given fewer.
_EFFORT = 220
_MAX_SEGMENTS = 3


def tune_trajectories(kernel: Dynamics, cloud: Tensor) -> None:
    """Tune `kernel` for `cloud`, typical points followed by any Gibbs context, `[N, D + K]`."""
    dim = kernel.mass_root.shape[1]
    if kernel.surrogate.uses_values and dim == cloud.shape[1]:
        kernel.shear.fit(cloud, kernel.surrogate._gradient)
        cloud = kernel.shear.straighten(cloud)
    kernel.mass_root[:dim] = _mass_root(kernel, cloud, dim)
    starts = cloud[torch.randint(len(cloud), (_NUM_TRIALS,), device=cloud.device)]
    kernel.leap.copy_(_step_size(kernel, starts, dim))
    most = int(_EFFORT / kernel.surrogate._cost())
    kernel.num_leaps = _length(kernel, starts, dim, most)
    kernel.num_segments = max(1, min(_MAX_SEGMENTS, most // kernel.num_leaps))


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
    end, last = kernel._integrate(position, momentum, size, size, 6)
    gain = kernel._height(end) - kernel._height(position)
    error = gain + (momentum.square() - last.square()).sum(1) / 2
    good = (-error.abs()).exp().nan_to_num(0.0).view(len(ladder), -1).mean(1) > 0.85
    return ladder.where(good, ladder[-1]).max()


def _length(kernel: Dynamics, starts: Tensor, dim: int, most: int) -> int:
    """The number of steps after which every coordinate has nearly forgotten its start."""

    def standard(position: Tensor) -> Tensor:
        return torch.nn.functional.normalize(
            position[:, :dim] - position[:, :dim].mean(0), dim=0, eps=1e-300
        )

    # Opposite momenta cancel most of the sampling noise in the correlations.
    momentum = torch.randn_like(starts[:, :dim])
    position, momentum = starts.repeat(2, 1), torch.cat([momentum, -momentum])
    first, length, best, least = standard(position), 0, 1, 2.0
    while length < min(most, 2 * best + 4):
        stride = min(1 + length // 6, most - length)
        position, momentum = kernel._integrate(position, momentum, kernel.leap, kernel.leap, stride)
        length += stride
        memory = (standard(position) * first).sum(0).max().item()
        # Past the halfway mark only a clear gain counts, as noise may keep the goal out of reach.
        if memory < least - 0.05 or memory > 0.6:
            best, least = length, memory
        if memory < 0.2:
            return length
    return best
