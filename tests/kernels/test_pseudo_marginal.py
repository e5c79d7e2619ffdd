"""Russian roulette, signed estimates and ABC."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from kernels import zoo
from torch.distributions import Normal

import torchmc as mc

PRIOR = Normal(torch.tensor(0.0).double(), 1.0)
DATA = [0.2, 1.4, 0.9, 1.5]


@pytest.mark.parametrize(("survival", "min_terms"), [(0.5, 1), (0.8, 3)])
def test_roulette_is_unbiased_and_cuts_each_row_on_its_own(survival, min_terms):
    x = torch.tensor([0.5, -1.5]).double().expand(20_000, 2)
    options = {"survival": survival, "min_terms": min_terms}
    estimates = mc.russian_roulette(lambda j: x**j / math.gamma(j + 1), **options)
    assert zoo.worst_z(estimates - x.exp()) < zoo.Z
    shortest = sum(x**j / math.gamma(j + 1) for j in range(min_terms))
    assert zoo.worst_z((estimates == shortest).all(1).double() - (1 - survival)) < zoo.Z


def test_roulette_takes_plain_numbers():
    estimates = torch.stack([mc.russian_roulette(lambda j: 0.5**j) for _ in range(2000)])
    assert zoo.worst_z(estimates - 2) < zoo.Z


def signed(x):
    """The likelihood of seeing 1, times mean-one noise that is more often negative on the right."""
    return (-0.5 * (x - 1) ** 2).exp() * (1 + 3 * (2 * x - 1).sigmoid() * torch.randn_like(x))


def signed_pair(x):
    estimate = signed(x)
    return estimate.sign(), estimate.abs().log() - 2000


@pytest.mark.parametrize(
    ("estimate", "kernel"),
    [(signed, mc.RandomWalk()), (signed_pair, mc.Gibbs({0: mc.RandomWalk()}))],
)
def test_signs_correct_the_expectations(estimate, kernel):
    chains = zoo.run(mc.SignedTarget(estimate, PRIOR), kernel, num_chains=256)
    errors = zoo.moments(chains.samples, 0.5, 0.5)
    zoo.assert_means(errors * chains.signs[..., None], 0.0, most_error=0.04)
    assert zoo.worst_z(errors.mean(1)) > zoo.Z
    mean = ((chains.samples * chains.signs).sum() / chains.signs.sum()).item()
    assert chains.expectation().item() == pytest.approx(mean)
    assert chains.summary()["x"]["mean"] == pytest.approx(mean)


def test_a_signed_estimate_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="sign, log_abs"):
        zoo.run(mc.SignedTarget(torch.sum, PRIOR), mc.RandomWalk())


def simulate(mean, rng):
    return rng.normal(mean, 1.0, size=4)


def numpy_abc(simulator=simulate, observed=DATA, **options):
    defaults = {"summary": np.mean, "bandwidth": 0.5, "num_simulations": 3}
    return mc.abc_target(simulator, observed, PRIOR, **defaults | options)


def torch_abc(device="cpu"):
    def simulate(mean):
        return mean[:, None] + torch.randn(len(mean), 4, device=mean.device)

    return numpy_abc(simulate, summary=lambda data: data.mean(1), in_torch=True).to(device)


@pytest.mark.parametrize("make", [numpy_abc, torch_abc])
def test_abc_gives_the_posterior_of_the_blurred_model(make):
    # The mean, 1, is seen with variance 1 / 4 + bandwidth^2.
    chains = zoo.run(make(), mc.RandomWalk(), num_chains=32, num_warmup=40)
    zoo.assert_means(zoo.moments(chains.samples, 2 / 3, 1 / 3), 0.0, most_error=0.1)


@pytest.mark.parametrize(
    "failure", [lambda: 1 / 0, lambda: [math.nan], lambda: np.ma.masked_all(4)]
)
def test_a_failed_simulation_is_a_miss(failure):
    def flaky(mean, rng):
        return DATA if rng.random() < 0.5 else failure()

    target = numpy_abc(flaky, reject_on=(ZeroDivisionError,))
    estimates = target(torch.zeros(1000).double()).exp().nan_to_num(0.0)
    assert zoo.worst_z(estimates - 0.5 / math.sqrt(2 * math.pi * 0.25)) < zoo.Z


def test_abc_is_the_same_on_workers():
    sizes = {"num_chains": 4, "num_warmup": 5, "num_samples": 10}
    with ThreadPoolExecutor(2) as pool:
        pooled = zoo.run(numpy_abc(executor=pool), mc.RandomWalk(), **sizes)
    assert torch.equal(pooled.log_prob, zoo.run(numpy_abc(), mc.RandomWalk(), **sizes).log_prob)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bandwidth": 0}, "positive"),
        ({"bandwidth": [1, 1]}, "one for each"),
        ({"observed": [math.nan]}, "holds NaN"),
        ({"observed": DATA[:3], "summary": None}, "4 summaries, and the observed data have 3"),
        (
            {"simulator": lambda _, rng: np.ones(rng.integers(99)), "summary": None},
            "differ in size",
        ),
        ({"simulator": DATA}, "not callable"),
        ({"in_torch": True, "reject_on": (ValueError,)}, "drop in_torch"),
    ],
)
def test_abc_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        zoo.run(numpy_abc(**options), mc.RandomWalk())
