"""Priors whose support torch overstates, and the points that a black box is spared."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as dist

import torchmc as mc

pytestmark = pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")


def moved(base, loc, scale):
    return dist.TransformedDistribution(base, [dist.AffineTransform(loc, scale)])


PRIORS = {
    "shifted": (moved(dist.Exponential(1.0), 2.0, 1.0), stats.expon(2)),
    "scaled": (moved(dist.Beta(1.0, 3.0), 0.0, 10.0), stats.beta(1, 3, scale=10)),
    "mirrored": (moved(dist.Gamma(2.0, 1.0), 0.0, -1.0), stats.pearson3(-(2**0.5), -2, 2**0.5)),
    "vector": (dist.Independent(moved(dist.HalfNormal(torch.ones(2)), 1, 1), 1), stats.halfnorm(1)),
    "angle": (dist.VonMises(0.0, 0.5), stats.vonmises_line(0.5)),
}


@pytest.mark.parametrize("name", PRIORS)
def test_draws_follow_the_true_support(name):
    prior, exact = PRIORS[name]
    chains = mc.sample(mc.BlackBox(lambda x: 0.0, prior), max_evaluations=4000, seed=0)
    uniforms = exact.cdf(chains.samples)
    assert ((uniforms > 0) & (uniforms < 1)).all()
    assert (np.abs(uniforms.mean((0, 1)) - 0.5) < 4.5 * mc.diagnostics.mcse(uniforms).numpy()).all()


@pytest.mark.parametrize(("name", "init"), [("shifted", 1.0), ("scaled", 11.0), ("angle", np.inf)])
def test_a_start_outside_it_is_refused(name, init):
    with pytest.raises(ValueError, match="zero density"):
        mc.sample(PRIORS[name][0], init=init)


def test_warm_up_does_not_call_a_black_box_far_beyond_the_prior():
    seen = []

    def cliff(x):
        """So steep at the start that a Newton step would go a thousand prior sds."""
        seen.append(np.abs(x).max())
        return -1000 * np.abs(x - 1).sum()

    prior = dist.Normal(torch.zeros(2), 0.25)
    chains = mc.sample(mc.BlackBox(cliff, prior), init=[-0.5, 0.0], max_evaluations=1500, seed=0)
    assert max(seen) < 0.25 * 14
    assert chains.samples.sub(1).abs().median() < 0.01


def test_data_far_from_the_prior_still_get_their_way():
    target = mc.BlackBox(lambda x: -0.5 * 99 * (x - 200) ** 2, dist.Normal(0.0, 1.0))
    draws = mc.sample(target, max_evaluations=2400, seed=0).samples
    assert abs(draws.mean() - 198) < 4.5 * mc.diagnostics.mcse(draws)
    assert draws.std() < 0.2
