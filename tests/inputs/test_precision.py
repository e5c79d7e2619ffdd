"""float32 is named where it is too coarse for a prior or a posterior, and only there."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import torchmc as mc

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DAY = 2459123
EARLY, LATE, TRANSIT = DAY + 0.1, DAY + 0.374, DAY + 0.37


def transit(time):
    return -0.5 * ((time.reshape(len(time)) - TRANSIT) / 0.001) ** 2


def never(point):
    raise AssertionError("The warning must come before the first evaluation.")


@pytest.mark.parametrize(
    "driver",
    [
        mc.sample,
        mc.smc,
        mc.importance_sample,
        mc.infer,
        mc.optimize.find_map,
        lambda target: mc.sample(target.double()),
        lambda target: mc.rejection_sample(target, log_bound=0),
        lambda target: mc.integrate(never, distribution=target.prior),
    ],
)
@pytest.mark.parametrize(
    "prior",
    [
        dist.Uniform(EARLY, LATE),
        dist.Normal(TRANSIT, 0.01),
        [stats.norm(), dist.Laplace(1e9 + 1, 10.0)],
    ],
)
def test_a_rounded_prior_is_named_before_any_evaluation(prior, driver):
    with pytest.raises(UserWarning, match=r"made in float32.*from float64 tensors"):
        driver(mc.BlackBox(never, prior))


def test_a_wide_prior_is_named_if_the_posterior_meets_its_rounded_bound():
    target = mc.BlackBox(transit, dist.Uniform(DAY - 100.0, LATE), vectorized=True)
    with pytest.warns(mc.SamplingWarning) as caught:
        particles = mc.smc(target, num_particles=100, seed=0)
    assert "made in float32" in str(caught[0].message) == particles.warnings[0]


def test_draws_that_float32_cannot_tell_apart_are_named():
    target = mc.Target(lambda t: transit(t.double()), dist.Normal(float(DAY), 100.0))
    with pytest.warns(mc.SamplingWarning) as caught:
        mc.importance_sample(target, num_particles=100_000, seed=0)
    assert "float32 has a precision of only 0.25" in str(caught[0].message)


def test_pyro():
    def model():
        pyro.sample("time", dist.Normal(TRANSIT, 0.01))

    with pytest.raises(mc.SamplingWarning, match="'time' was made in float32"):
        mc.sample(mc.PyroTarget(model).double())
    mcmc = pyro.infer.MCMC(mc.PyroKernel(model, mc.RandomWalk()), 5, 0, disable_progbar=True)
    with pytest.raises(mc.SamplingWarning, match="'time' was made in float32"):
        mcmc.run()


@pytest.mark.parametrize(
    "prior",
    [
        dist.Uniform(*torch.tensor([EARLY, LATE], dtype=torch.float64)),
        dist.Uniform(*torch.tensor([DAY, DAY + 1], dtype=torch.float64)),
        [stats.uniform(EARLY, LATE - EARLY)],
        dist.Uniform(DAY - 10.0, DAY + 10.0),
    ],
)
def test_the_remedies_work_in_silence(prior):
    target = mc.BlackBox(transit, prior, vectorized=True)
    draws = mc.importance_sample(target, stats.t(5, TRANSIT, 0.001), num_particles=500, seed=0)
    (row,) = draws.summary().values()
    assert abs(row["mean"] - TRANSIT) < 4 * 0.001 / np.sqrt(draws.ess)


def test_ordinary_priors_are_not_doubted():
    prior = {
        "edges": dist.Beta(0.2, 0.2),
        "correlation": dist.LKJCholesky(3),
        "kelvin": dist.Normal(293.15, 0.01),
        "switch": dist.Bernoulli(0.999),
        "tiny": dist.Uniform(1e-20, 2e-20),
    }
    assert not mc.importance_sample(prior, num_particles=200, seed=0).warnings
