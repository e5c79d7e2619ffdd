"""Exact Bayesian inference for models that are expensive, noisy or have no gradient."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from torchmc import diagnostics, optimize, surrogates, toys
from torchmc._analysis import Prediction, compare, predict, reweight
from torchmc._evaluations import Archive, Program, UMBridge
from torchmc._infer import infer
from torchmc._integration import Integral, RejectionDraws, integrate, rejection_sample
from torchmc._kernels import (
    HMC,
    MALA,
    AdaptiveMetropolis,
    Gibbs,
    Independent,
    Kameleon,
    Kernel,
    KernelHMC,
    MetropolisHastings,
    RandomWalk,
)
from torchmc._mcmc import sample
from torchmc._priors import Periodic, UnitCube
from torchmc._results import Chains, Particles, Posterior, SamplingWarning, Summary, load
from torchmc._smc import importance_sample, smc, smc2
from torchmc._state import Info, State
from torchmc._targets import (
    BlackBox,
    ModuleTarget,
    ParticleFilter,
    SignedTarget,
    Simulator,
    Target,
    abc_target,
    russian_roulette,
)
from torchmc.optimize import anneal, minimize

# `plot` is left out, so that a star import works without matplotlib.
__all__ = [
    "HMC",
    "MALA",
    "AdaptiveMetropolis",
    "Archive",
    "BlackBox",
    "Chains",
    "Gibbs",
    "Independent",
    "Info",
    "Integral",
    "Kameleon",
    "Kernel",
    "KernelHMC",
    "MetropolisHastings",
    "ModuleTarget",
    "ParticleFilter",
    "Particles",
    "Periodic",
    "Posterior",
    "Prediction",
    "Program",
    "PyroKernel",
    "PyroTarget",
    "RandomWalk",
    "RejectionDraws",
    "SamplingWarning",
    "SignedTarget",
    "Simulator",
    "State",
    "Summary",
    "Target",
    "UMBridge",
    "UnitCube",
    "abc_target",
    "anneal",
    "compare",
    "diagnostics",
    "gp",
    "importance_sample",
    "infer",
    "integrate",
    "load",
    "minimize",
    "optimize",
    "predict",
    "rejection_sample",
    "reweight",
    "russian_roulette",
    "sample",
    "smc",
    "smc2",
    "surrogates",
    "toys",
]

if TYPE_CHECKING:
    from torchmc import gp
    from torchmc import plot as plot
    from torchmc._pyro import PyroKernel, PyroTarget
else:

    def __getattr__(name: str) -> object:
        # Pyro, gpytorch and matplotlib are slow to import, so they load on first use.
        if name in ("gp", "plot"):
            return _import_module(f"torchmc.{name}")
        if name in ("PyroKernel", "PyroTarget"):
            return getattr(_import_module("torchmc._pyro"), name)
        if name == "get_cobaya_class":  # what Cobaya asks of a module that is named as a sampler
            return lambda: _import_module("torchmc.bridges.cobaya").TorchMC
        raise AttributeError(f"module 'torchmc' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted([*__all__, "plot"])
