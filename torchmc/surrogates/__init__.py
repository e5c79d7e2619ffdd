"""Estimators of a log density and its gradient, for `KernelHMC` or on their own."""

from torchmc.surrogates._base import Surrogate
from torchmc.surrogates._values.regression import ValueRegression

__all__ = ["Surrogate", "ValueRegression"]
