from torchmc._kernels.kernel_hmc.kernel import KernelHMC

__all__ = ["KernelHMC"]
