"""The public names that load together, when the first of them is used."""

# ruff: noqa: F401
from torchmc._analysis import Prediction, compare, predict, reweight
from torchmc._core.state import Info, State
from torchmc._diagnosis import Diagnosis, diagnose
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
from torchmc._report import report
from torchmc._results import Chains, Particles, Posterior, SamplingWarning, Summary, load
from torchmc._smc import importance_sample, smc, smc2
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
