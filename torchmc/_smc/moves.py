"""Turning the user's kernel into a move for particles."""

from torchmc._kernels.base import Kernel
from torchmc._mcmc.sampler import bind_kernel
from torchmc._smc.halves import Halves
from torchmc._smc.mixture_move import MixtureMove
from torchmc._targets.density import Traits


def bind_move(kernel: Kernel | None, traits: Traits, count: int) -> tuple[Kernel, Kernel]:
    """The move for `count` particles, and the part of it that is a copy of the user's kernel."""
    if kernel is None:
        if discrete := [name for name, site in traits.space.sites.items() if site.discrete]:
            raise ValueError(
                f"The default move is for continuous parameters, and {discrete[0]!r} is discrete. "
                "Pass Gibbs with a full conditional for it as the kernel, or sum it out."
            )
        kernel = MixtureMove()
    move = bind_kernel(kernel, traits)
    if (stand_in := kernel._for_particles()) is not kernel:
        move = bind_kernel(kernel := stand_in, traits)
    if move._adapter() is not None and move._overfits(traits.space.dim, count):
        return Halves(move, bind_kernel(kernel, traits)), move
    return move, move
