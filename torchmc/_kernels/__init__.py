from torchmc._kernels.adaptive_metropolis import AdaptiveMetropolis
from torchmc._kernels.base import Kernel
from torchmc._kernels.gibbs import Gibbs
from torchmc._kernels.hmc import HMC
from torchmc._kernels.independent import Independent
from torchmc._kernels.kameleon import Kameleon
from torchmc._kernels.kernel_hmc import KernelHMC
from torchmc._kernels.mala import MALA
from torchmc._kernels.metropolis import MetropolisHastings
from torchmc._kernels.random_walk import RandomWalk

__all__ = [
    "HMC",
    "MALA",
    "AdaptiveMetropolis",
    "Gibbs",
    "Independent",
    "Kameleon",
    "Kernel",
    "KernelHMC",
    "MetropolisHastings",
    "RandomWalk",
]
