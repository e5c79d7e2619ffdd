"""Laplace's method and expectation propagation.

Both only choose an importance proposal, so stopping early costs variance and never bias. A
chain's proposal must depend on its own hyperparameters alone: nothing is carried over from an
earlier call, and a chain that has converged is frozen while the rest of its batch goes on.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchmc.gp._latent import LatentGaussian
from torchmc.gp._links import Link

_MAX_NEWTON_STEPS = 12
_NEWTON_TOLERANCE = 0.25
_MAX_VOTE = 0.95
_MAX_SWEEPS = 12
_SWEEP_TOLERANCE = 0.002
_DAMPING = 0.8


def laplace(gram: Tensor, link: Link) -> LatentGaussian:
    """Match the mode and its curvature by Newton's method, for covariances `[C, N, N]`."""
    point = _rough_mode(gram, link)
    for _ in range(_MAX_NEWTON_STEPS):
        slope, curvature = link.derivatives(point)
        latent = LatentGaussian(gram, curvature, torch.addcmul(slope, curvature, point))
        moving = (latent.mean - point).abs().amax(1, keepdim=True) > _NEWTON_TOLERANCE
        if _can_stop(moving):
            break
        point = torch.where(moving, latent.mean, point)
    return latent


def _rough_mode(gram: Tensor, link: Link) -> Tensor:
    """The log odds of a vote among each point's neighbours, which saves about two Newton steps."""
    slope, curvature = link.derivatives(gram.new_zeros(()))
    vote = gram.sum(-1) / (1 / curvature + gram.abs().sum(-1))
    # Newton's method overshoots from far out, where the likelihood has no curvature.
    return slope / curvature * vote.clamp(-_MAX_VOTE, _MAX_VOTE).atanh()


def expectation_propagation(gram: Tensor, link: Link) -> LatentGaussian:
    """Match marginal moments by damped parallel updates, starting from Laplace's answer."""
    latent = laplace(gram, link)
    prior_variance = gram.diagonal(dim1=1, dim2=2)
    for _ in range(_MAX_SWEEPS):
        variance = (prior_variance - latent.explained_variance(gram)).clamp_min(0)
        cavity_variance = variance / (1 - latent.precision * variance)
        cavity_mean = latent.mean - cavity_variance * latent.weights
        _, slope, curvature = link.average(cavity_mean, cavity_variance)
        curvature = curvature.clamp_min(0)
        shrinkage = 1 - cavity_variance * curvature
        precision_step = curvature / shrinkage - latent.precision
        shift_step = (slope + cavity_mean * curvature) / shrinkage - latent.shift
        # What each update alone would do to its marginal: to the mean in sds, and to the variance.
        change = (shift_step - precision_step * latent.mean).abs() * variance.sqrt()
        change = change + precision_step.abs() * variance
        moving = change.amax(1, keepdim=True) > _SWEEP_TOLERANCE
        if _can_stop(moving):
            break
        latent = LatentGaussian(
            gram,
            torch.where(moving, latent.precision + _DAMPING * precision_step, latent.precision),
            torch.where(moving, latent.shift + _DAMPING * shift_step, latent.shift),
        )
    return latent


def _can_stop(moving: Tensor) -> bool:
    # Asking an accelerator would make the host wait for it, so there every step is run.
    return moving.device.type == "cpu" and not moving.any()


APPROXIMATIONS: dict[str, Callable[[Tensor, Link], LatentGaussian]] = {
    "laplace": laplace,
    "ep": expectation_propagation,
}
