"""Fully Bayesian Gaussian process classification on gpytorch covariances."""

from torchmc.gp._classification import GPClassification
from torchmc.gp._glass import load_glass

__all__ = ["GPClassification", "load_glass"]
