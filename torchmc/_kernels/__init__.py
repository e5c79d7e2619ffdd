from torchmc._kernels.adaptive_metropolis import AdaptiveMetropolis
from torchmc._kernels.base import Kernel
from torchmc._kernels.kernel_hmc import KernelHMC
from torchmc._kernels.metropolis import MetropolisHastings
from torchmc._kernels.random_walk import RandomWalk

__all__ = ["AdaptiveMetropolis", "Kernel", "KernelHMC", "MetropolisHastings", "RandomWalk"]
