from torchmc._mcmc.sample import sample

__all__ = ["sample"]
