"""A start may lie on a bound of the prior, as a fitted or published value often does."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as dist

import torchmc as mc

pytestmark = pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")

LOG_UNIFORM = dist.TransformedDistribution(
    dist.Uniform(torch.tensor(-5.0).double(), 5.0),
    [dist.AffineTransform(0.0, math.log(10)), dist.ExpTransform()],
)
# Each prior, a start on its bounds, and how far from there the first evaluation may be.
CASES = {
    "both ends": (stats.uniform([0.1, 0.1], 0.2), [0.1, 0.3], 1e-4),
    "float32": (dist.Uniform(0.1, 0.7).expand([2]), np.array([0.1, 0.7]), 1e-4),
    "few digits": (dist.Uniform(1000.0, 1001.0), 1001.0, 1e-3),
    "foot of ten decades": (stats.loguniform(1e-5, 1e5), 1e-5, 1e-7),
    "transformed, foot": (LOG_UNIFORM, 1e-5, 1e-7),
    "transformed, top": (LOG_UNIFORM, 1e5, 1e3),
    "tiny half-line": (stats.halfnorm(scale=1e-10), 0.0, 1e-13),
    "no quantiles": (dist.FisherSnedecor(2.0, 5.0), 0.0, 1e-3),
    "list": ([stats.norm(), LOG_UNIFORM, dist.Exponential(1e4)], [0.0, 1e-5, 0.0], 1e-7),
    "simplex": (dist.Dirichlet(torch.ones(3)), [0.0, 0.4, 0.6], 1e-3),
    "cube": (mc.UnitCube(lambda u: [10 + u[0], stats.norm.ppf(u[1])], 2), [11.0, -5.0], 1e-3),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_evaluation_is_just_inside(name):
    prior, init, reach = CASES[name]
    seen = []
    target = mc.BlackBox(lambda x: seen.append(x.copy()) or 0.0, prior)
    options = {"num_chains": 1, "num_warmup": 0, "num_samples": 1, "progress": False}
    mc.sample(target, mc.RandomWalk(), init=init, seed=0, **options)
    assert 0 < abs(seen[0] - np.array(init)).max() < reach


@pytest.mark.parametrize("init", [-1e-3, 1.001])
def test_a_start_beyond_a_bound_is_refused(init):
    with pytest.raises(ValueError, match="zero density"):
        mc.sample(stats.uniform(), init=init)


@pytest.mark.parametrize(
    ("prior", "init"), [(stats.uniform(), 0.0), (mc.UnitCube(lambda u: u, 1), [1.0])]
)
def test_every_driver_leaves_the_bound(prior, init):
    target = mc.BlackBox(lambda x: -0.5 * np.sum((x - 0.4) ** 2) / 0.1**2, prior)
    for budget in None, 300:
        best = mc.optimize.find_map(target, init=init, max_evaluations=budget, seed=0)
        assert best.x.item() == pytest.approx(0.4, abs=2e-3)
    posterior = mc.infer(target, init=init, seed=0, progress=False)
    assert abs(posterior.weights @ (posterior.samples.flatten() < 0.4).double() - 0.5) < 0.05
    draws = mc.sample(target, init=init, max_evaluations=600, seed=0, progress=False).samples
    assert (draws.mean() - 0.4).abs() < 4.5 * mc.diagnostics.mcse(draws)
