from torchmc._pyro.kernel import PyroKernel
from torchmc._pyro.target import PyroTarget

__all__ = ["PyroKernel", "PyroTarget"]
