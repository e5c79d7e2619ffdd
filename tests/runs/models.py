"""Targets and kernels that the tests of runs share, importable by child processes too."""

import math
import warnings

import numpy as np
import torch
from torch import distributions as dist

import torchmc as mc

KERNELS = {
    "RandomWalk": lambda: mc.RandomWalk(),
    "AdaptiveMetropolis": lambda: mc.AdaptiveMetropolis(),
    "Independent": lambda: mc.Independent({name: dist.Normal(0.0, 1.5) for name in "ab"}),
    "MALA": lambda: mc.MALA(),
    "HMC": lambda: mc.HMC(),
    "Gibbs": lambda: mc.Gibbs({"a": mc.RandomWalk(), "b": mc.AdaptiveMetropolis()}),
    "Kameleon": lambda: mc.Kameleon(),
    "KernelHMC": lambda: mc.KernelHMC(),
    "vanishing": lambda: mc.KernelHMC(adaptation="vanishing"),
}
NEED_GRADIENTS = ("MALA", "HMC")


class Counted(mc.Target):
    """Two unit Gaussians, each observed once at 1. Batch number `fail_at` calls `failure`."""

    def __init__(self, *, noisy=False, fail_at=None, failure=None):
        super().__init__(prior={name: dist.Normal(0.0, 1.0) for name in "ab"}, noisy=noisy)
        self.batches, self.calls, self.fail_at, self.failure = 0, 0, fail_at, failure
        self.double()

    def forward(self, values):
        self.batches += 1
        if self.batches == self.fail_at:
            self.failure()
        self.calls += len(values["a"])
        value = -0.5 * ((values["a"] - 1).square() + (values["b"] - 1).square())
        if self.noisy:
            from_numpy = torch.from_numpy(np.random.standard_normal(len(value)))
            value = value + 0.2 * (torch.randn_like(value) + from_numpy)
        return value


def counted(kernel_name, **options):
    """A noisy target, unless the kernel cannot take one."""
    return Counted(noisy=kernel_name not in NEED_GRADIENTS, **options)


def raiser(error):
    def fail():
        raise error

    return fail


def gaussian(x):
    return -0.5 * x.square().sum(-1)


def quietly(driver, *args, **options):
    """Run without a bar, and without the warnings that any short run earns."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mc.SamplingWarning)
        return driver(*args, **{"seed": 0, "progress": False, **options})


def run(*args, **options):
    return quietly(mc.sample, *args, **options)


def assert_same_chains(first, second):
    for name in ("samples", "log_prob", "accepted", "diverged"):
        torch.testing.assert_close(getattr(first, name), getattr(second, name), rtol=0, atol=0)
    assert first.num_evaluations == second.num_evaluations


def assert_mean(draws, expected):
    """The mean of `[chain, draw]` is within 4 standard errors: a false alarm 1 time in 15,000."""
    error = mc.diagnostics.mcse(draws).item()
    assert math.isfinite(error)
    assert abs(draws.double().mean().item() - expected) < 4 * error
