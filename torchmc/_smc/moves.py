"""Turning the user's kernel into a move for particles."""

from torchmc._kernels.adaptive_metropolis import AdaptiveMetropolis
from torchmc._kernels.base import Kernel
from torchmc._kernels.kameleon import Kameleon
from torchmc._kernels.kernel_hmc import KernelHMC
from torchmc._kernels.random_walk import RandomWalk
from torchmc._mcmc.sampler import bind_kernel
from torchmc._smc.halves import Halves
from torchmc._smc.mixture_move import MixtureMove
from torchmc._smc.scales import ParticleWalk
from torchmc._targets.density import Traits


def bind_move(kernel: Kernel | None, traits: Traits, count: int) -> Kernel:
    """Copy the user's kernel, or make the default, for `count` particles of this target."""
    if kernel is None:
        if discrete := [name for name, site in traits.space.sites.items() if site.discrete]:
            raise ValueError(
                f"The default move is for continuous parameters, and {discrete[0]!r} is discrete. "
                "Pass Gibbs with a full conditional for it as the kernel, or sum it out."
            )
        return bind_kernel(MixtureMove(), traits)
    move = bind_kernel(kernel, traits)
    if type(move) is AdaptiveMetropolis:
        move = bind_kernel(kernel := ParticleWalk(), traits)
    if move._adapter() is not None and _overfits(move, traits.space.dim, count):
        return Halves(move, bind_kernel(kernel, traits))
    return move


def user_kernel(move: Kernel) -> Kernel:
    """The tuned kernel of the kind that the user passed."""
    return move.copies[0] if isinstance(move, Halves) else move


def _overfits(kernel: Kernel, dim: int, count: int) -> bool:
    """Whether a refit would remember single particles well enough to bias their own moves."""
    for part in kernel.modules():
        score_matching = isinstance(part, KernelHMC) and not part.surrogate._uses_values
        if score_matching or isinstance(part, Kameleon):
            return True
    # The others learn a covariance, except that these take a diagonal or fit the values.
    return not isinstance(kernel, RandomWalk | KernelHMC) and 10 * dim**2 > count
