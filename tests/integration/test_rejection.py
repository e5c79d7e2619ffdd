import math

import pytest
import torch
from scipy import stats
from torch import distributions as dist

import torchmc as mc

# The most by which exp(-x^2 / 2) exceeds the Cauchy density, at x = 1.
LOG_BOUND = math.log(2 * math.pi) - 0.5
CAUCHY = dist.Cauchy(0.0, 1.0)


def bell(x):
    return -(x**2) / 2


def test_draws_follow_the_target_and_estimate_its_integral():
    draws = mc.rejection_sample(bell, CAUCHY, log_bound=LOG_BOUND, num_samples=5000, seed=0)
    assert draws.samples.shape == (5000,) and "5,000 draws" in repr(draws)
    assert stats.kstest(draws.samples, "norm").pvalue > 1e-3
    assert stats.kstest(draws.samples, stats.norm(0, 1.15).cdf).pvalue < 1e-3
    rate = draws.acceptance_rate
    error = math.sqrt((1 - rate) / (rate * draws.num_evaluations))
    assert abs(draws.log_evidence - math.log(2 * math.pi) / 2) < 4 * error
    assert draws.num_evaluations < 1.1 * 5000 / rate


def test_a_violated_envelope_is_an_error_that_gives_the_bound_needed():
    with pytest.raises(ValueError, match=r"envelope is violated: at x=.* is 1\.3"):
        mc.rejection_sample(bell, proposal=CAUCHY, log_bound=LOG_BOUND - 0.1, seed=0)


@pytest.mark.parametrize("proposal", [None, {"p": dist.Uniform(-0.5, 1.5)}])
def test_a_constrained_posterior_has_no_jacobian_in_it(proposal):
    target = mc.BlackBox(lambda v: 2 * math.log(v["p"]), {"p": dist.Uniform(0.0, 1.0)})
    draws = mc.rejection_sample(target, proposal=proposal, log_bound=math.log(2), seed=0)
    assert stats.kstest(draws.samples["p"], "beta", (3, 1)).pvalue > 1e-3


def test_discrete_draws():
    target = mc.Target(lambda n: n * math.log(0.5), dist.Poisson(6.0))
    draws = mc.rejection_sample(target, log_bound=0, num_samples=2000, seed=0).samples
    assert abs(draws.mean() - 3) < 4 * math.sqrt(3 / 2000)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (bell, {"proposal": CAUCHY, "log_bound": 50, "max_evaluations": 5000}, "Only 0 of 5,000"),
        (bell, {"log_bound": 0}, "pass a proposal"),
        (bell, {"proposal": CAUCHY, "log_bound": math.nan}, "finite"),
        (lambda x: bell(x.sqrt()), {"proposal": CAUCHY, "log_bound": 50}, "NaN at x=-"),
        (dist.Normal(torch.zeros(2), 1), {"proposal": CAUCHY, "log_bound": 0}, "proposal draws"),
    ],
)
def test_mistakes_are_named(target, options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        mc.rejection_sample(target, **options)


@pytest.mark.cuda
def test_runs_on_the_gpu():
    proposal = dist.Cauchy(torch.zeros((), device="cuda"), 1.0)
    draws = mc.rejection_sample(bell, proposal=proposal, log_bound=LOG_BOUND, seed=0).samples
    assert draws.is_cuda and stats.kstest(draws.cpu(), "norm").pvalue > 1e-3
