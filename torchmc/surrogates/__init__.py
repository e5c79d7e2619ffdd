"""Estimators of a log density and its gradient, for `KernelHMC` or on their own."""

from torchmc.surrogates._base import Surrogate
from torchmc.surrogates._finite import Finite
from torchmc.surrogates._full import Full
from torchmc.surrogates._lite import Lite
from torchmc.surrogates._nystrom import Nystrom
from torchmc.surrogates._values.regression import ValueRegression

__all__ = ["Finite", "Full", "Lite", "Nystrom", "Surrogate", "ValueRegression"]
