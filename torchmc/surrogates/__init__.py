"""Estimators of a log density and its gradient, for `KernelHMC` or on their own."""

from torchmc.surrogates._base import Surrogate

__all__ = ["Surrogate"]
