"""Each form of a prior goes wherever a distribution of torch does."""

import math

import pyro.distributions
import pytest
import torch
from scipy import stats
from torch import distributions as dist

import torchmc as mc

pytestmark = pytest.mark.filterwarnings("error::torchmc.SamplingWarning")

# A rate ~ Gamma(3) and an offset ~ N(0, 1), under the likelihood exp(-rate - (offset - 1)^2 / 2).
MEANS, MODE = torch.tensor([1.5, 0.5]), torch.tensor([1.0, 0.5])
LOG_EVIDENCE = -3.5 * math.log(2) - 0.25
FORMS = {
    "dict": {"rate": stats.gamma(3), "offset": dist.Normal(0.0, 1.0)},
    "list": [stats.gamma(3), dist.Normal(0.0, 1.0)],
    "cube": mc.UnitCube(lambda u: [stats.gamma.ppf(u[0], 3), stats.norm.ppf(u[1])], 2),
}


def side_by_side(values):
    return torch.stack([*values.values()], -1) if isinstance(values, dict) else values


def log_likelihood(values):
    rate, offset = side_by_side(values).unbind(-1)
    return -rate - 0.5 * (offset - 1) ** 2


@pytest.mark.parametrize("form", FORMS)
def test_a_prior_in_every_driver(form):
    target = mc.Target(log_likelihood, FORMS[form])
    chains = mc.sample(target, mc.MALA(), num_chains=64, num_warmup=40, num_samples=100, seed=0)
    draws = side_by_side(chains.samples)
    assert ((draws.mean((0, 1)) - MEANS).abs() < 4 * mc.diagnostics.mcse(draws)).all()
    for driver in mc.smc, mc.importance_sample:
        particles = driver(target, num_particles=500, seed=0)
        assert abs(particles.log_evidence - LOG_EVIDENCE) < 4 * particles.log_evidence_error
    draws = side_by_side(mc.rejection_sample(target, log_bound=0, num_samples=400, seed=0).samples)
    assert ((draws.mean(0) - MEANS).abs() < 4 * draws.std(0) / 20).all()
    mode = side_by_side(mc.optimize.find_map(target, num_starts=1, seed=0).x)
    assert (mode - MODE).abs().max() < 1e-3


def test_scipy_as_a_proposal_a_weight_prior_and_a_measure():
    target, proposal = mc.Target(log_likelihood, FORMS["list"]), [stats.gamma(2), stats.t(4, 0.5)]
    draws = mc.importance_sample(target, proposal, seed=0)
    assert abs(draws.log_evidence - LOG_EVIDENCE) < 4 * draws.log_evidence_error
    exact = mc.rejection_sample(target, proposal, log_bound=0, num_samples=400, seed=0).samples
    assert ((exact.mean(0) - MEANS).abs() < 4 * exact.std(0) / 20).all()
    kernel = mc.Independent(proposal)
    chains = mc.sample(target, kernel, num_chains=32, num_warmup=10, num_samples=100, seed=0)
    assert ((chains.expectation() - MEANS).abs() < 4 * mc.diagnostics.mcse(chains.samples)).all()
    mean = mc.integrate(lambda x: x, distribution=proposal, num_points=1024, seed=0)
    assert ((mean.value - torch.tensor([2, 0.5])).abs() < 4 * mean.error).all()
    net = mc.ModuleTarget(torch.nn.Linear(2, 3), [[0, 0]], lambda y: 0 * y, prior=stats.expon())
    weights = mc.importance_sample(net, num_particles=100, seed=0).samples["weight"]
    assert weights.shape == (100, 3, 2) and abs(weights.mean() - 1) < 4 / math.sqrt(600)


@pytest.mark.parametrize(
    "driver",
    [mc.smc, mc.infer, mc.importance_sample, lambda t: mc.rejection_sample(t, log_bound=0)],
)
@pytest.mark.parametrize(
    "flat",
    [
        lambda: pyro.distributions.ImproperUniform(dist.constraints.positive, (), ()),
        lambda: pyro.distributions.Normal(torch.zeros(2), 1.0).mask(False).to_event(),
        lambda: dist.Uniform(0.0, math.inf),
        lambda: dist.Normal(0.0, math.inf),
        lambda: stats.uniform(0, math.inf),
    ],
)
def test_an_improper_prior_is_named_where_draws_are_needed(flat, driver):
    with pytest.raises(ValueError, match=r"improper.*'a'|'a'.*improper"):
        driver(mc.Target(lambda v: -v["a"], {"a": flat()}))
