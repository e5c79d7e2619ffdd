"""The particle filter and SMC², against the Kalman filter and the forward algorithm."""

import math

import pandas as pd
import pytest
import torch
from runs.models import assert_mean, quietly
from smc.problems import (
    assert_centred,
    assert_evidence,
    autoregression,
    autoregression_answers,
    kalman,
    series,
    smc,
)
from torch import distributions as dist

import torchmc as mc

SEEN = series(15)
ANSWERS = autoregression_answers(SEEN)


def at(rho, step_sd, count):
    return {"rho": SEEN.new_full((count,), rho), "step_sd": SEEN.new_full((count,), step_sd)}


def means(particles):
    return [particles.samples[name].mean() for name in ("rho", "step_sd")]


@pytest.mark.parametrize("missing", [[], [0, 6, 7, 14]])
def test_the_filter_is_unbiased(missing):
    seen = SEEN.index_fill(0, torch.tensor(missing, dtype=torch.long), math.nan)
    # More rows than the filter takes at once, of two kinds.
    values = {k: torch.cat([v, at(0.2, 1.0, 2000)[k]]) for k, v in at(0.8, 0.6, 2000).items()}
    ratios = (autoregression(seen, 30)(values) - kalman(seen, *values.values())).exp()
    assert_centred(ratios.view(2, -1).T, 1.0)
    assert 0.1 < ratios.std() < 2


def test_vector_states_with_partly_missing_observations():
    seen = torch.stack([SEEN[:6], SEEN[6:12]], 1)
    seen[2, 0] = math.nan
    target = mc.ParticleFilter(
        seen,
        initial=lambda rho: dist.Normal(torch.zeros(2), 1.0),
        transition=lambda rho, x, t: dist.Normal(rho[..., None] * x, 0.6),
        emission=lambda rho, x, t: dist.Normal(x, 0.5),
        num_particles=100,
    )
    rho = SEEN.new_full((1000,), 0.8)
    exact = sum(kalman(column, rho, 0.6) for column in seen.T)
    assert_centred((target(rho) - exact).exp(), 1.0)


def test_discrete_states_and_counts():
    counts, rates = [0, 1, 6, 5, 0, 7], torch.tensor([1.0, 5.0])
    target = mc.ParticleFilter(
        counts,
        initial=lambda stay: dist.Categorical(torch.ones(2)),
        transition=lambda stay, x, t: dist.Categorical(
            torch.where(x[..., None] == torch.arange(2), stay[..., None], 1 - stay[..., None])
        ),
        emission=lambda stay, x, t: dist.Poisson(rates[x]),
        num_particles=30,
    )
    forward = torch.full((2,), 0.5)
    for count in torch.tensor(counts):
        forward = forward * dist.Poisson(rates).log_prob(count).exp()
        forward = 0.8 * forward + 0.2 * forward.flip(0)
    assert_centred(target(torch.full((2000,), 0.8)).exp() / forward.sum(), 1.0)


def test_observations_as_users_have_them():
    def estimate(observations):
        torch.manual_seed(0)
        return autoregression(observations)(at(0.8, 0.6, 3))

    frame = pd.DataFrame({"y": SEEN.numpy()}, index=range(100, 115))
    for form in SEEN.tolist(), SEEN.numpy(), frame["y"], frame:
        assert torch.equal(estimate(form), estimate(SEEN))


@pytest.mark.parametrize(
    ("observations", "changes", "message"),
    [
        ([], {}, "at least one"),
        ([1.0, math.inf], {}, "finite"),
        (["a"], {}, "must hold numbers"),
        (SEEN, {"num_particles": 10**13}, "GiB"),
        (SEEN, {"initial": dist.Normal(0.0, 1.0)}, "not a function"),
        (SEEN, {"transition": lambda theta, x, t: x}, "not a draw"),
        (SEEN, {"transition": lambda theta, x, t: dist.Normal(x[..., None], 1)}, "keep their"),
        (SEEN, {"emission": lambda theta, x, t: dist.Normal(x.mean(), 1)}, "expected"),
    ],
)
def test_a_bad_model_is_named(observations, changes, message):
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        autoregression(observations, **changes)(at(0.8, 0.6, 3))
    assert dist.Distribution._validate_args


def test_one_failed_filter_leaves_the_others_alone():
    def emission(theta, x, t):
        shift = torch.tensor([0.0, math.nan, math.inf])[:, None]
        return dist.Normal(x + shift if t == 3 else x, 0.5)

    fine, faulty, impossible = autoregression(SEEN, emission=emission)(at(0.8, 0.6, 3))
    assert fine.isfinite() and faulty.isnan() and impossible == -math.inf


def test_the_filter_as_the_target_of_other_drivers():
    target = autoregression(SEEN)
    assert_evidence([smc(target, num_particles=200)], ANSWERS[0])
    assert_evidence([quietly(mc.importance_sample, target)], ANSWERS[0])
    chains = quietly(mc.sample, target, num_chains=32, num_warmup=40, num_samples=80)
    assert_mean(chains.samples["rho"], ANSWERS[1].item())
    assert_mean(chains.samples["step_sd"], ANSWERS[2].item())


@pytest.mark.parametrize("kernel", [None, mc.AdaptiveMetropolis()])
def test_smc2_matches_the_kalman_filter(kernel):
    options = {"num_particles": 200, "num_moves": 3}
    runs = [quietly(mc.smc2, autoregression(SEEN), kernel, seed=s, **options) for s in range(8)]
    assert_evidence(runs, ANSWERS[0])
    assert_centred([means(run) for run in runs], ANSWERS[1:])
    assert runs[0].path["num_observations"][-1] == len(SEEN)


def test_smc2_with_kernel_hmc():
    particles = quietly(mc.smc2, autoregression(SEEN), mc.KernelHMC(), num_particles=600)
    assert_evidence([particles], ANSWERS[0])


def test_noisy_filters_grow():
    runs = [quietly(mc.smc2, autoregression(SEEN, 4), num_particles=150, seed=s) for s in range(4)]
    assert_evidence(runs, ANSWERS[0])
    assert all(4 < run.path["num_filter_particles"][-1] <= 128 for run in runs)
    assert not any(run.warnings for run in runs)


def test_filters_that_may_not_grow_are_reported():
    options = {"num_particles": 100, "num_moves": 1, "grow_filters": False}
    particles = quietly(mc.smc2, autoregression(SEEN, 2), **options)
    assert (particles.path["num_filter_particles"] == 2).all()
    assert any("standard deviation near" in message for message in particles.warnings)


def test_an_impossible_observation_is_located():
    def emission(theta, x, t):
        return dist.Uniform(x - 5, x + 5)

    with pytest.raises(ValueError, match="Every weight is zero at observation 3 of 4"):
        quietly(mc.smc2, autoregression([0, 1, 1e3, 0], emission=emission), num_particles=20)


def test_smc2_needs_a_state_space_model():
    with pytest.raises(TypeError, match="ParticleFilter"):
        mc.smc2(dist.Normal(0.0, 1.0))


@pytest.mark.cuda
def test_smc2_on_cuda():
    particles = quietly(mc.smc2, autoregression(SEEN).to("cuda"))
    assert particles.samples["rho"].is_cuda
    assert_evidence([particles], ANSWERS[0])
