import warnings

import matplotlib
import pytest
import torch
from matplotlib import pyplot
from torch.distributions import LogNormal, Normal

import torchmc as mc

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _render_and_close():
    """Some mistakes, such as a label that is a broken formula, show only in drawing."""
    yield
    try:
        for number in pyplot.get_fignums():
            pyplot.figure(number).canvas.draw()
    finally:
        pyplot.close("all")


@pytest.fixture(scope="session")
def run():
    def sample(target, kernel=None, **options):
        options = {"num_chains": 8, "num_warmup": 100, "num_samples": 100, **options}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", mc.SamplingWarning)
            return mc.sample(target, kernel, seed=0, progress=False, compile=False, **options)

    return sample


@pytest.fixture(scope="session")
def named_target():
    """Standard normal in unconstrained space."""
    zero = torch.zeros((), dtype=torch.float64)
    prior = {"w": Normal(zero.expand(2), 1.0), "rate": LogNormal(zero, 1.0)}
    return mc.Target(lambda values: 0 * values["rate"], prior)


@pytest.fixture(scope="session")
def named(run, named_target):
    return run(named_target)


@pytest.fixture(scope="session")
def particles():
    target = mc.Target(mc.toys.Gaussian(2), Normal(torch.zeros(2, dtype=torch.float64), 10.0))
    return mc.smc(target, num_particles=300, seed=0, progress=False)
