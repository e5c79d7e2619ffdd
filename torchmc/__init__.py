"""Exact Bayesian inference for models that are expensive, noisy or have no gradient."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

_HOMES = "_state _targets _kernels _results _mcmc _smc _integration optimize _pyro"


def __getattr__(name: str) -> Any:
    if find_spec(f"torchmc.{name}") and name not in ("smc", "integrate"):
        return import_module(f"torchmc.{name}")
    for home in _HOMES.split():
        if find_spec(f"torchmc.{home}") and hasattr(module := import_module(f"torchmc.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'torchmc' has no attribute {name!r}")
