"""Models with known posteriors, and helpers to run and to judge them."""

import math

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC
from scipy import stats

import torchmc as mc
from torchmc._targets.density import Density

ONE = torch.tensor(1.0)


def gaussian(y=ONE):
    """Posterior mean 0.5 and variance 0.5; log evidence -1.5155."""
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(x, 1.0), obs=y)


def scipy_gaussian():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.factor("y", torch.tensor(stats.norm.logpdf(1.0, x.numpy())))


def noisy_gaussian():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    sd = 0.3 + 1.2 * x.sigmoid()
    with pyro.poutine.block():
        noise = pyro.sample("noise", dist.Normal(-(sd**2) / 2, sd))
    pyro.factor("y", dist.Normal(x, 1.0).log_prob(ONE) + noise)


def nested_uniforms():
    """Means 0.5 and 0.25."""
    a = pyro.sample("a", dist.Uniform(0.0, 1.0))
    pyro.sample("b", dist.Uniform(0.0, a))


def two_scales():
    pyro.sample("b", dist.Normal(-50.0, 0.1))
    pyro.sample("a", dist.LogNormal(3.0, 0.1))


class Counted:
    """A model that counts its runs, and can raise on one of them."""

    def __init__(self, model, fail_at=None, error=RuntimeError):
        self.model, self.fail_at, self.error, self.runs = model, fail_at, error, 0

    def __call__(self, *args, **kwargs):
        self.runs += 1
        if self.runs == self.fail_at:
            raise self.error("the solver gave up")
        return self.model(*args, **kwargs)


def walk(model, **options):
    return mc.PyroKernel(model, mc.RandomWalk(), **options)


def drive(kernel, *args, num_samples=20, warmup_steps=10, driver=MCMC, **options):
    mcmc = driver(kernel, num_samples, warmup_steps, disable_progbar=True, **options)
    mcmc.run(*args)
    return mcmc


def sample(target, kernel=None, **options):
    defaults = {"num_chains": 64, "num_warmup": 100, "num_samples": 150, "seed": 0}
    return mc.sample(target, kernel or mc.RandomWalk(), progress=False, **defaults | options)


def evaluate(target, position):
    """The state at unconstrained rows, whose columns hold the sites in sorted order."""
    space = target._space()
    position = torch.as_tensor(position, dtype=space.dtype)
    return Density(target, space)(position, position.new_ones(len(position)))


def standard_error(draws):
    """Of the mean of `[chain, draw]`, from the means of at least 20 batches."""
    batches = math.ceil(20 / len(draws))
    means = draws[:, draws.shape[1] % batches :].reshape(len(draws) * batches, -1).mean(1)
    return means.std().item() / math.sqrt(len(means))


def assert_mean(draws, expected, *, resolution):
    """Within 4 standard errors, which must be small enough to see an error of `resolution`."""
    tolerance = 4 * standard_error(draws)
    assert tolerance < resolution
    assert abs(draws.mean().item() - expected) < tolerance


def assert_gaussian(draws):
    assert_mean(draws, 0.5, resolution=0.25)
    assert_mean((draws - 0.5) ** 2, 0.5, resolution=0.25)
