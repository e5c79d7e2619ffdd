"""The default sampler, untuned, on awkward targets with known marginals."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import torchmc as mc
from torchmc._kernels.kernel_hmc import dynamics

pytestmark = pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")

# A correct sampler exceeds this in one of the 200 comparisons here about once in 700 seeds.
Z = 4.5
LEVELS = torch.tensor([0.05, 0.5, 0.95])
SCALES = np.logspace(-6, 6, 4)


def gaussian(x):
    return -0.5 * (x**2).sum(1)


def unbend(x):
    return np.stack([x[..., 0] / 10, x[..., 1] - 0.1 * (x[..., 0] ** 2 - 100), x[..., 2]], -1)


def noisy(x, rng):
    sd = 0.7 + 0.4 * np.tanh(x[:, 0])
    return gaussian(x) + sd * rng.standard_normal(len(x)) - sd**2 / 2


def unfunnel(x):
    return np.concatenate([x[..., :1] / 3, x[..., 1:] / np.exp(x[..., :1] / 2)], -1)


def funnel(x):
    return gaussian(unfunnel(x)) - (x.shape[1] - 1) * x[:, 0] / 2


def unpin(x):
    return np.stack([(x[..., 0] + x[..., 1]) / 1e-6, x[..., 0] - x[..., 1]], -1)


def skewed(x):
    return (2 * x - np.exp(x)).sum(1)


# Log density, start, the map from draws to uniforms, and the least ESS per 1,000 evaluations.
# Adaptive Metropolis stays under 60 on each, and under 15 on the noisy one.
CASES = {
    "banana": (lambda x: gaussian(unbend(x)), [0.0] * 3, lambda x: stats.norm.cdf(unbend(x)), 300),
    "gaussian_20": (gaussian, [1.0] * 20, stats.norm.cdf, 300),
    "scales": (lambda x: gaussian(x / SCALES), SCALES, lambda x: stats.norm.cdf(x / SCALES), 300),
    "far_start": (skewed, [12.0, -30.0, 9.0, 20.0], stats.loggamma(2).cdf, 200),
    "heavy": (lambda x: -2.5 * np.log1p(x**2 / 4).sum(1), [0.0] * 4, stats.t(4).cdf, 200),
    "kinks": (lambda x: -abs(x).sum(1), [0.3] * 4, stats.laplace.cdf, 200),
    "walls": (
        lambda x: np.where((x > 0).all(1), gaussian(x), -np.inf),
        [1.0] * 3,
        stats.halfnorm.cdf,
        120,
    ),
    "funnel": (funnel, [0.0] + [0.5] * 5, lambda x: stats.norm.cdf(unfunnel(x)), 200),
    "pinned": (lambda x: gaussian(unpin(x)), [0.3, -0.3], lambda x: stats.norm.cdf(unpin(x)), 300),
    "noisy": (noisy, [0.0] * 8, stats.norm.cdf, 60),
}


def run(function, init, kernel=None, budget=8000, **options):
    target = mc.BlackBox(function, vectorized=True, noisy=function is noisy)
    options |= {"max_evaluations": budget, "seed": 0, "progress": False, "compile": False}
    return mc.sample(target, kernel, init=init, **options)


def worst_z(uniforms):
    below = (torch.as_tensor(uniforms)[..., None] < LEVELS).double()
    # A share's variance is that at its true level: its own is too small where it came out low.
    errors = mc.diagnostics.mcse(below) * (LEVELS * (1 - LEVELS) / below.var((0, 1))).sqrt()
    return ((below.mean((0, 1)) - LEVELS).abs() / errors).max()


def efficiency(chains):
    return 1000 * mc.diagnostics.ess(chains.samples).min() / chains.num_evaluations


@pytest.mark.parametrize("name", CASES)
def test_is_right_and_efficient(name):
    function, init, to_uniform, floor = CASES[name]
    chains = run(function, init)
    assert worst_z(to_uniform(chains.samples.numpy())) < Z
    assert efficiency(chains) > floor


@pytest.fixture(scope="module")
def on_a_banana():
    return run(*CASES["banana"][:2], budget=4000).kernel


def drift_under_a_wrong_surrogate(kernel):
    """Step exact draws of a thinner banana: the largest z-score."""
    kernel._set_shares(0.1, 0.2, 0.3)
    kernel.warmth.fill_(0.2)
    assert kernel.jumps.useful
    other = mc.toys.Banana(3, twist=0.1).double()

    def evaluate(position, beta):
        log_density = other(position * torch.tensor([1.0, 1.0, 1.5]))
        return mc.State(position, log_density, torch.zeros_like(beta), beta)

    start = other.sample(4000) / torch.tensor([1.0, 1.0, 1.5])
    state = evaluate(start, torch.ones(len(start)).double())
    for _ in range(8):
        state, _ = kernel.step(state, evaluate)
    assert (state.position != start).any(1).double().mean() > 0.9
    white = unbend(state.position.numpy() * [1.0, 1.0, 1.5])
    errors = np.concatenate([white, white**2 - 1, white[:, :1] ** 2 * white[:, 1:]], 1)
    return np.max(np.abs(errors.mean(0)) / stats.sem(errors))


def test_mapped_moves_on_a_wrong_surrogate_leave_the_target_invariant(on_a_banana):
    assert drift_under_a_wrong_surrogate(on_a_banana) < Z


def test_that_check_fails_with_a_wrong_volume(on_a_banana, monkeypatch):
    located = dynamics._located

    def with_a_wrong_volume(parts, points):
        latents, heights, offsets = located(parts, points)
        return latents, heights, offsets + latents[..., -1]

    monkeypatch.setattr(dynamics, "_located", with_a_wrong_volume)
    assert drift_under_a_wrong_surrogate(on_a_banana) > Z


def fitted_surrogate():
    points = torch.randn(100, 3)
    return mc.surrogates.ValueRegression().fit(points, -0.4 * points.square().sum(1))


def test_a_fitted_surrogate_stays_fixed():
    surrogate = fitted_surrogate()
    chains = run(gaussian, [0.0] * 3, mc.KernelHMC(surrogate=surrogate), 3000)
    points = chains.samples[0]
    assert torch.equal(chains.kernel.surrogate.gradient(points), surrogate.gradient(points))
    assert worst_z(stats.norm.cdf(chains.samples)) < Z


def test_an_unused_kernel_shows_its_first_proposal():
    zeros = torch.zeros(4)
    proposal = mc.KernelHMC().proposal(mc.State(torch.ones(4, 3), zeros, zeros, zeros + 1))
    assert proposal.sample().shape == (4, 3)


def test_a_useless_surrogate_is_noticed_and_replaced_by_the_walk():
    points = torch.randn(100, 5) * 1e-3 + 3
    surrogate = mc.surrogates.ValueRegression().fit(points, -1e6 * (points - 3).square().sum(1))
    chains = run(gaussian, [0.0] * 5, mc.KernelHMC(surrogate=surrogate), 20_000)
    walk = run(gaussian, [0.0] * 5, mc.AdaptiveMetropolis(), 20_000, num_chains=16)
    assert any("surrogate did not help" in message for message in chains.warnings)
    assert worst_z(stats.norm.cdf(chains.samples)) < Z
    # Each ESS, near 700, has a relative error of about a tenth.
    assert math.log(efficiency(chains) / efficiency(walk)) > -Z * 0.1 * 2**0.5


def test_an_exact_fit_ends_warm_up_early():
    chains = run(gaussian, [1.0] * 5, budget=20_000)
    assert chains.samples[..., 0].numel() > 18_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"surrogate": "lite"}, "not an estimator"),
        ({"adaptation": "always"}, "vanishing"),
        ({"step_size": 0.1}, "both step_size and num_steps"),
        ({"step_size": (0.2, 0.1), "num_steps": 3}, "not a range"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mc.KernelHMC(**options)


def test_a_surrogate_of_another_dimension_is_refused():
    with pytest.raises(ValueError, match="fitted in 3 dimensions"):
        run(gaussian, [0.0] * 2, mc.KernelHMC(surrogate=fitted_surrogate()))


@pytest.mark.parametrize("kernel", [None, mc.RandomWalk(), mc.AdaptiveMetropolis()], ids=str)
def test_too_many_parameters_are_refused_at_once(kernel):
    with pytest.raises(MemoryError, match="HMC or MALA"):
        run(gaussian, np.zeros(1_000_000), kernel)


def test_warm_up_runs_on_while_the_chains_are_still_climbing():
    calls = 0

    def rising(x):
        """Stands for chains that keep finding better regions: the level rises for 750 calls."""
        nonlocal calls
        calls += len(x)
        return gaussian(x) + min(max(calls, 40), 750) / 10

    run(rising, [0.0], budget=2400, num_samples=1, num_chains=16)
    assert 700 < calls <= 1200 + 16  # warm-up was planned at 600


def test_the_fit_reaches_along_both_arms_of_a_tight_banana():
    banana = mc.toys.Banana(4, twist=0.3).double()
    target = mc.BlackBox(lambda x: banana(torch.from_numpy(x)).numpy(), vectorized=True)
    options = {"max_evaluations": 20_000, "num_samples": 1, "seed": 0, "progress": False}
    kernel = mc.sample(target, init=[0.0] * 4, **options).kernel
    draws = banana.sample(4000)
    errors = banana(draws) - kernel.surrogate(draws)
    assert ((errors - errors.median()).abs() > 1).double().mean() < 0.02


def test_a_warm_up_that_ends_while_it_is_finding_mass_says_so():
    target = mc.BlackBox(lambda x: -50 * x[1] ** 2)  # level for ever along the first parameter
    chains = mc.sample(target, init=[0.0, 0.0], max_evaluations=300, seed=0, progress=False)
    assert any("still finding mass" in message for message in chains.warnings)
