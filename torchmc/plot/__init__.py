"""Pictures of what a run learned. They need torchmc's `plot` extra."""

from torchmc.plot._arviz import pairs, trace
from torchmc.plot._corner import corner
from torchmc.plot._fit import fit
from torchmc.plot._kernels import gradient_field, proposals, surrogate_fit, trajectories
from torchmc.plot._optimum import optimizer_path
from torchmc.plot._progress import convergence, temperatures, warmup

__all__ = [
    "convergence",
    "corner",
    "fit",
    "gradient_field",
    "optimizer_path",
    "pairs",
    "proposals",
    "surrogate_fit",
    "temperatures",
    "trace",
    "trajectories",
    "warmup",
]
