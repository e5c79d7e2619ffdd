"""What a NumPy function is given, and what it may return."""

import functools
import random

import numpy as np
import pytest
import torch
from runs.models import assert_same_chains, run
from torch import distributions as dist

import torchmc as mc

SHORT = {"num_warmup": 15, "num_samples": 15}


@pytest.mark.parametrize("form", [float, np.float64, np.array, lambda v: [v], torch.tensor, int])
def test_any_one_number_will_do(form):
    result = mc.BlackBox(lambda x: form(x.sum()))(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    assert result.tolist() == [3.0, 7.0] and result.dtype == torch.float64


def test_vectorized_and_pointwise_calls_agree_and_may_change_their_argument():
    def destructive(p):
        p["w"] -= 1
        return -0.5 * (p["w"] ** 2).sum(-1) / p["scale"]

    def careful(p):
        return -0.5 * ((p["w"] - 1) ** 2).sum(-1) / p["scale"]

    prior = {"w": dist.Normal(torch.zeros(3), 1.0), "scale": dist.Gamma(2.0, 1.0)}
    expected = run(mc.BlackBox(careful, prior), **SHORT)
    for vectorized in (False, True):
        target = mc.BlackBox(destructive, prior, vectorized=vectorized)
        assert_same_chains(run(target, **SHORT), expected)


def test_points_outside_the_support_are_neither_evaluated_nor_counted():
    seen = []
    target = mc.BlackBox(lambda x: seen.append(x) or 0.0, dist.Exponential(1.0))
    chains = run(target, mc.RandomWalk(step_size=1000.0), num_chains=4, **SHORT)
    assert len(seen) == chains.num_evaluations < 4 * 31
    assert all(0 < x < np.inf for x in seen)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.random(),
        lambda rng: np.random.random(),
        lambda rng: random.random(),
        lambda rng: torch.rand((), dtype=torch.float64).item(),
    ],
)
def test_noise_is_fresh_in_every_call_and_repeats_under_a_seed(draw):
    def noise_of(seed):
        noise = []
        target = mc.BlackBox(lambda x, rng: noise.append(draw(rng)) or -x @ x, noisy=True)
        run(target, mc.RandomWalk(), init=[1.0], seed=seed, **SHORT)
        return noise

    first = noise_of(0)
    assert first == noise_of(0)
    assert len(set(first + noise_of(1))) == 2 * len(first)


def test_a_generator_that_the_user_has_bound_is_kept():
    own = np.random.default_rng(0)
    fn = functools.partial(lambda x, rng: float(rng is own), rng=own)
    assert mc.BlackBox(fn, noisy=True)(torch.zeros(1, 1)).item() == 1


def test_a_direct_call_leaves_numpys_stream_alone():
    np.random.seed(0)
    mc.BlackBox(lambda x: np.random.randn(), noisy=True)(torch.zeros(3, 1))
    assert np.random.randn() == np.random.RandomState(0).randn()


def test_bad_arguments():
    with pytest.raises(TypeError, match="not callable"):
        mc.BlackBox(1.0)
    with pytest.raises(TypeError, match="exception types"):
        mc.BlackBox(sum, reject_on=("ValueError",))
    with pytest.raises(ValueError, match="noisy=True"):
        mc.BlackBox(lambda x, rng: 0.0)
    with pytest.raises(TypeError, match="get_executor"):
        mc.BlackBox(sum, executor="processes")


@pytest.mark.parametrize(
    ("fn", "vectorized"),
    [
        (lambda x: np.ma.sqrt(x).sum(), False),
        (lambda x: np.ma.sqrt(x), False),
        (lambda x: np.ma.sqrt(x[:, 0]), True),
        (lambda x: np.ma.masked_less(x[:, 0].astype(int) // 2, 0), True),
    ],
)
def test_a_masked_value_is_nan(fn, vectorized):
    result = mc.BlackBox(fn, vectorized=vectorized)(torch.tensor([[4.0], [-4.0]]))
    assert result[0] == 2 and result[1].isnan()
