"""A run that may mislead says so, and a healthy one is quiet."""

import math
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from runs.models import KERNELS, Counted, assert_mean, gaussian, run
from torch import distributions as dist

import torchmc as mc
from torchmc._mcmc.health import _stuck

WALKS = ["AdaptiveMetropolis", "KernelHMC"]


def matching(chains, pattern):
    return [found for message in chains.warnings if (found := re.search(pattern, message))]


@pytest.mark.parametrize(("name", "num_samples"), [("RandomWalk", 1000), ("KernelHMC", 250)])
def test_a_healthy_run_is_quiet(name, num_samples):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sizes = {"num_warmup": 200, "num_samples": num_samples}
        chains = mc.sample(Counted(), KERNELS[name](), seed=0, progress=False, **sizes)
    assert_mean(chains.samples["a"], 0.5)


def test_warnings_point_at_the_callers_line_and_stay_with_the_result(tmp_path):
    with pytest.warns(mc.SamplingWarning) as caught:
        chains = mc.sample(Counted(), num_warmup=0, num_samples=20, seed=0, progress=False)
    assert {warning.filename for warning in caught} == {__file__}
    chains.save(tmp_path / "run.pt")
    assert mc.load(tmp_path / "run.pt").warnings == [str(warning.message) for warning in caught]


def test_chains_in_separate_modes_raise_rhat_for_that_entry_alone():
    def two_modes(x):
        return gaussian(x[:, :-1]) - 0.5 * (x[:, -1].abs() - 20).square()

    starts = torch.zeros(4, 12, dtype=torch.float64)
    starts[:, -1] = torch.tensor([-20.0, -20.0, 20.0, 20.0])
    chains = run(two_modes, mc.RandomWalk(step_size=0.6), starts=starts, num_warmup=0)
    assert matching(chains, r"R-hat is 1\.[5-9].* for x\[11\]")


def test_small_steps_give_a_low_ess():
    kernel = mc.RandomWalk(step_size=0.2)
    chains = run(gaussian, kernel, init=[0.1], num_warmup=0, num_samples=500)
    (found,) = matching(chains, r"\(ESS\) is only (\d+)")
    assert int(found[1]) == round(chains.summary()["x[0]"]["ess_bulk"])


def test_one_stuck_chain_among_many():
    def spike(x):
        return gaussian(x) + 1e3 * (x[:, 0] == 7)

    starts = [[7.0]] + [[0.0]] * 99
    chains = run(spike, mc.RandomWalk(step_size=2.0), starts=starts, num_warmup=0, num_samples=100)
    assert matching(chains, "stuck: it did not move for 100 of 100 steps")


@pytest.mark.parametrize(
    ("num_chains", "stay", "warns"),
    [(8, 240, False), (8, 260, True), (64, 260, False), (64, 510, True), (1000, 510, True)],
)
def test_among_more_chains_it_takes_a_longer_stay_to_matter(num_chains, stay, warns):
    sampler = SimpleNamespace(density=SimpleNamespace(traits=SimpleNamespace(noisy=False)))
    assert bool(list(_stuck(sampler, num_chains, stay, 1000))) == warns


def test_a_short_run_that_never_moves():
    kernel = mc.RandomWalk(step_size=1e6)
    chains = run(gaussian, kernel, starts=[[0.0]] * 8, num_warmup=0, num_samples=20)
    assert matching(chains, "No proposal was accepted")


def test_divergences_are_counted_even_between_kept_draws():
    def cliff(x):
        return gaussian(x) - 1e6 * (x[:, 0] - 1).clamp(min=0).square()

    kernel, options = mc.HMC(step_size=0.5), {"init": [0.1], "num_chains": 4, "num_warmup": 0}
    full = run(cliff, kernel, num_samples=40, **options)
    thinned = run(cliff, kernel, num_samples=10, thin=4, **options)
    assert matching(full, f"^{full.diverged.sum()} of 160 draws follow a divergent")
    assert torch.equal(thinned.diverged, full.diverged.view(4, 10, 4).any(2))


@pytest.mark.parametrize(
    ("name", "seed"),
    [*(("RandomWalk", seed) for seed in range(5)), ("Kameleon", 0), ("KernelHMC", 0)],
)
def test_heavy_noise_does_not_shrink_the_step_and_is_reported(name, seed):
    proposals = []

    def estimate(x):
        proposals.append(x)
        return -0.5 * (x - 1).square() + 3 * torch.randn_like(x) - 4.5

    target = mc.Target(estimate, dist.Normal(0.0, 1.0), noisy=True)
    chains = run(target, KERNELS[name](), num_chains=4, num_warmup=300, num_samples=200, seed=seed)
    steps = torch.stack(proposals[-199:], 1) - chains.samples[:, :-1]
    assert steps.square().mean().sqrt() > 0.35  # half of the posterior's sd
    (found,) = matching(chains, r"has sd ([\d.]+).*longest stay was (\d+) steps")
    # At least 36 pairs of estimates measure the sd, to within 12%.
    assert float(found[1]) == pytest.approx(3, rel=0.48)
    rejections = ["".join("x."[int(a)] for a in chain) for chain in chains.accepted]
    assert int(found[2]) == max(len(stay) for chain in rejections for stay in chain.split("."))


@pytest.mark.parametrize("name", [*WALKS, "MALA"])
def test_nan_is_rejected_counted_and_reported_once(name):
    count = 0

    def holed(x):
        nonlocal count
        count += int((x > 1.5).sum())
        return torch.where(x[:, 0] > 1.5, math.nan, gaussian(x))

    chains = run(holed, KERNELS[name](), init=[0.5], num_chains=16, num_warmup=100, num_samples=150)
    (found,) = matching(chains, r"NaN in ([\d,]+) of .* at x=\[(.*)\]")
    assert int(found[1].replace(",", "")) == count
    assert float(found[2]) > 1.5 >= chains.samples.max()
    assert_mean(chains.samples[..., 0], -0.1388)


@pytest.mark.parametrize("name", KERNELS)
def test_a_single_nan_in_warmup_leaves_the_tuning_sound(name):
    class Once(Counted):
        def forward(self, values):
            value = super().forward(values)
            return value * math.nan if self.batches == 25 else value

    chains = run(Once(), KERNELS[name](), num_warmup=80, num_samples=30)
    # Inside a trajectory only the gradient is used, so HMC may never see the value.
    assert matching(chains, "returned NaN") or name == "HMC"
    assert chains.accepted.float().mean() > 0.05
    assert chains.samples["a"].isfinite().all()


@pytest.mark.parametrize(
    ("target", "dtype", "expected"),
    [
        (lambda x: gaussian(x) - 1e8, torch.float32, True),
        (lambda x: (gaussian(x) - 1e8).float(), torch.float64, True),
        (mc.BlackBox(lambda x: np.float32(-0.5 * x @ x - 1e8)), torch.float64, True),
        (lambda x: gaussian(x) - 1e8, torch.float64, False),
        (lambda x: gaussian(x) - 1e3, torch.float32, False),
    ],
)
def test_a_log_density_too_large_for_float32(target, dtype, expected):
    chains = run(target, init=torch.ones(1, dtype=dtype), num_warmup=20, num_samples=10)
    assert bool(matching(chains, "float32 cannot resolve")) == expected


def test_a_surrogate_of_another_density_is_reported_and_dropped():
    points = 200 + 30 * torch.randn(100, 2, dtype=torch.float64)
    surrogate = mc.surrogates.ValueRegression().fit(points, gaussian((points - 200) / 30))
    chains = run(gaussian, mc.KernelHMC(surrogate=surrogate), init=[1.0, 1.0], max_evaluations=3000)
    assert matching(chains, "surrogate did not help")
    assert_mean(chains.samples[..., 0], 0.0)


@pytest.mark.parametrize(("budget", "pattern"), [(3000, "R-hat is"), (1100, "cannot be checked")])
def test_many_short_chains_are_not_passed_unchecked(budget, pattern):
    target = mc.Target(lambda x: -2 * (x - 1).square().sum(1), dist.Normal(torch.zeros(2), 3.0))
    chains = run(target, num_chains=256, max_evaluations=budget)
    assert matching(chains, pattern)
    assert not matching(chains, "valid")
    assert not chains.summary()["x[0]"]["ess_bulk"] > chains.log_prob.numel() / 2


def test_many_short_chains_that_agree_are_quiet():
    kernel, starts = mc.Independent(dist.Normal(0.0, 1.0)), torch.randn(512, 2)
    assert run(gaussian, kernel, starts=starts, num_warmup=0, num_samples=6).warnings == []


def noisier_far_out(x):
    sd = 0.75 + (x.abs().amax(1) - 0.5).clamp(min=0) * 8
    return gaussian(x / 0.1) + sd * torch.randn_like(sd) - sd**2 / 2


@pytest.mark.parametrize("seed", range(2))
def test_noise_is_measured_where_the_draws_are(seed):
    target = mc.Target(noisier_far_out, dist.Normal(torch.zeros(2), 5.0), noisy=True)
    assert not matching(run(target, max_evaluations=2400, seed=seed), "noise in the log")
