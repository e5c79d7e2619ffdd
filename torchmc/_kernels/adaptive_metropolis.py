"""Random-walk Metropolis with a learned covariance, and its form for particles."""

import torch
from torch import distributions as dist

from torchmc._core.state import Info, State
from torchmc._core.weights import systematic
from torchmc._kernels.base import Adapter, Kernel
from torchmc._kernels.walk import Walk, WalkAdapter
from torchmc._learn.covariance import cholesky_or, shrunk_covariance

_JITTER = 0.15


class AdaptiveMetropolis(Walk):
    """Adaptive Metropolis (Haario, Saksman and Tamminen): `y ~ N(x, scale^2 * covariance)`.

    Warm-up learns the covariance from all chains together and steers `scale` towards the best
    acceptance rate. Both are then frozen.

    Example:
        >>> chains = sample(target, AdaptiveMetropolis(), init=[0.0, 0.0])
    """

    def __init__(self) -> None:
        super().__init__()

    def _adapter(self) -> Adapter | None:
        return WalkAdapter(dense=True, noisy=self._noisy)

    def _for_particles(self) -> Kernel:
        # A user's subclass has a proposal of its own, which must not be swapped for ours.
        return ParticleWalk() if type(self).__module__ == __name__ else self


class ParticleWalk(AdaptiveMetropolis):
    """Fearnhead and Taylor's adaptive SMC: `scale` is `[C, 1]`, one for each particle."""

    _recorded_as = "AdaptiveMetropolis"

    def setup(self, state: State) -> None:
        super().setup(state)
        self.scale = self.scale * (3 * torch.rand_like(state.beta[:, None]) - 2.5).exp()

    def proposal(self, state: State) -> dist.Distribution:
        zero = torch.zeros_like(state.position)
        steps = dist.MultivariateNormal(zero, scale_tril=self.scale_tril, validate_args=False)
        shift = dist.AffineTransform(state.position, self.scale, event_dim=1)
        return dist.TransformedDistribution(steps, shift, validate_args=False)

    def _adapter(self) -> Adapter:
        return ParticleScales()


class ParticleScales(Adapter[ParticleWalk]):
    """Tunes a `ParticleWalk`.

    After each move the scales are resampled in proportion to acceptance probability times squared
    Mahalanobis jump, jittered, and dealt out at random so that none depends on its particle.
    """

    def refit(self, kernel: ParticleWalk, population: State) -> None:
        covariance = shrunk_covariance(population.position)
        kernel.scale_tril.copy_(cholesky_or(covariance, kernel.scale_tril))

    def update(self, kernel: ParticleWalk, old: State, new: State, info: Info) -> None:
        jump = (info.proposed.position - old.position).T
        jump = torch.linalg.solve_triangular(kernel.scale_tril, jump, upper=False)
        merit = (info.accept_prob * jump.square().sum(0)).nan_to_num(0.0, 0.0)
        # The floor stops a few lucky jumps from taking over the whole population.
        merit = merit + 0.5 * merit.mean() + 1e-30
        count = len(merit)
        chosen = systematic(merit / merit.sum(), count)[torch.randperm(count, device=merit.device)]
        scale = kernel.scale[chosen] * (_JITTER * torch.randn_like(kernel.scale)).exp()
        # When nothing is accepted the merits cannot tell the scales apart, and all are too long.
        kernel.scale = scale * torch.where(info.accept_prob.mean() < 0.02, 0.5, 1.0).to(scale)
