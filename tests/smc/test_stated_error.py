"""The stated error of the evidence covers the real one, or there is a warning."""

import math

import numpy as np
import pytest
import torch
from runs.models import quietly
from scipy import stats
from smc.problems import ALARM, assert_evidence, conjugate, conjugate_answers, smc
from torch import distributions as dist

import torchmc as mc


def is_calibrated(scores):
    """A chi-squared test that the scores are standard normal in size, on either side."""
    return ALARM < stats.chi2.cdf(np.square(scores).sum(), len(scores)) < 1 - ALARM


def in_a_box(log_density, dim, half_width):
    """A normalised density under a flat prior, and its log evidence."""
    prior = dist.Uniform(torch.full((dim,), -half_width).double(), half_width)
    return mc.Target(log_density, prior), -dim * math.log(2 * half_width)


def two_modes(dim, widths):
    """Of equal mass, at -3 and at 3 in every coordinate."""

    def log_density(x):
        modes = dist.Normal(x.new_tensor([-3.0, 3.0]), x.new_tensor(widths))
        return modes.log_prob(x[..., None]).sum(1).logsumexp(1) - math.log(2)

    return in_a_box(log_density, dim, 8.0)


@pytest.mark.parametrize(
    ("target", "truth", "kernel"),
    [
        (conjugate(2, sd=0.4, noise=0.5), conjugate_answers(2, sd=0.4)[0], mc.RandomWalk()),
        (*two_modes(1, [0.5, 0.2]), None),
    ],
)
def test_the_stated_error_is_the_real_one(target, truth, kernel):
    runs = [smc(target, kernel, num_particles=100, num_moves=2, seed=s) for s in range(24)]
    assert sum(bool(run.warnings) for run in runs) <= 6
    scores = np.array([(run.log_evidence - truth) / run.log_evidence_error for run in runs])
    assert is_calibrated(scores)
    assert not is_calibrated(4 * scores) and not is_calibrated(scores / 4)


def test_the_evidence_is_not_chosen_for_its_stated_error():
    # So weak a likelihood leaves the stages a hundredth of the check's variance.
    particles = smc(conjugate(sd=10.0), num_particles=200)
    assert particles.log_evidence != pytest.approx(particles.path["log_evidence"][-1].item())
    assert_evidence([particles], conjugate_answers(sd=10.0)[0])


@pytest.mark.parametrize("noise", [0.5, 4.0])
def test_a_check_takes_the_same_draws_whether_it_passes_or_not(noise):
    particles = smc(conjugate(noise=noise), num_particles=50)
    assert particles.num_evaluations - particles.path["num_evaluations"][-1] == 6 * 50


def test_a_budget_that_buys_few_particles_still_gives_many_draws():
    particles = smc(conjugate(4, sd=0.4), max_evaluations=6000)
    assert particles.ess > 5 * particles.path["ess"][-1]
    assert len(smc(conjugate(), num_particles=50, max_evaluations=2000).samples) == 50


def funnel(x):
    spread = dist.Normal(0.0, 0.3 * x[:, :1].exp())
    return dist.Normal(0.0, 1.0).log_prob(x[:, 0]) + spread.log_prob(x[:, 1:]).sum(1)


def skewed(x):
    turn = torch.linalg.qr(torch.arange(144.0).double().view(12, 12).square().sin())[0]
    u = (x @ turn / 0.2).clamp(max=30)
    return (u - u.exp() - math.log(0.2)).sum(1)


@pytest.mark.parametrize(
    ("density", "dim", "kernel"), [(funnel, 10, mc.RandomWalk()), (skewed, 12, None)]
)
def test_particles_that_lag_behind_are_reported(density, dim, kernel):
    target, truth = in_a_box(density, dim, 10.0)
    particles = smc(target, kernel, max_evaluations=10_000)
    assert particles.path["log_evidence"][-1] < truth - 1.5  # the stages alone are far off
    assert particles.warnings


def test_particles_that_still_sink_down_a_funnel_are_reported():
    # Here the check's weights can be even enough to pass while the evidence is too low.
    target, truth = in_a_box(funnel, 4, 10.0)
    runs = [smc(target, max_evaluations=10_000, seed=seed) for seed in range(2)]
    for run in runs:
        assert run.warnings or abs(run.log_evidence - truth) < 4 * run.log_evidence_error


@pytest.mark.parametrize("kernel", [None, mc.RandomWalk()])
def test_a_narrow_mode_that_the_particles_lose_is_found_again(kernel):
    target, truth = two_modes(3, [1.0, 0.2])
    runs = [smc(target, kernel, max_evaluations=10_000, seed=seed) for seed in range(3)]
    shares = np.array([(run.samples[:, 0] > 2).double().mean() for run in runs])
    errors = np.array([run.log_evidence - truth for run in runs])
    assert ((abs(errors) < 0.15) & (abs(shares - 0.5) < 0.2)).any()


def test_modes_whose_shares_are_unconfirmed_are_reported(monkeypatch):
    monkeypatch.setattr("torchmc._smc.check._ENOUGH", math.inf)
    particles = smc(two_modes(1, [0.5, 0.5])[0], num_particles=200)
    assert particles.log_evidence == pytest.approx(particles.path["log_evidence"][-1].item())
    assert "separate modes" in particles.warnings[0]


def test_a_search_that_finds_modes_and_lacks_starts_is_reported():
    particles = smc(two_modes(2, [1.0, 1.0])[0], max_evaluations=4000)
    assert any("cut short" in message for message in particles.warnings)


def test_the_modes_of_a_noisy_target_get_their_mass():
    exact, truth = two_modes(2, [0.5, 0.2])

    def estimate(x):
        return exact(x) + 0.5 * torch.randn_like(x[:, 0]) - 0.125

    particles = smc(mc.Target(estimate, exact.prior, noisy=True))
    assert_evidence([particles], truth)
    assert abs((particles.samples[:, 0] > 0).double().mean() - 0.5) < 4 * 0.5 / math.sqrt(500)


def rare(x):
    value = dist.Normal(x[:, 1], 0.5).log_prob(x.new_tensor(0.5))
    return value.where(x[:, 0] > 2.5, -math.inf)


RARE = mc.Target(rare, dist.Normal(torch.zeros(2).double(), 1.0))
RARE_EVIDENCE = stats.norm.logsf(2.5) + stats.norm.logpdf(0.5, 0, math.sqrt(1.25))


def test_the_run_draws_on_until_it_finds_some_likelihood():
    # Half of all first batches hold no point that has any.
    runs = [smc(RARE, max_evaluations=4000, seed=seed) for seed in range(6)]
    assert_evidence(runs, RARE_EVIDENCE)
    assert all(run.num_evaluations <= 4000 for run in runs)


def test_the_stages_count_the_draws_that_were_dropped():
    runs = [smc(RARE, num_particles=300, num_moves=1, seed=seed) for seed in range(6)]
    mean = np.mean([run.path["log_evidence"][-1] for run in runs])
    assert abs(mean - RARE_EVIDENCE) < 4 * 1.5 / math.sqrt(6 * 55)  # 55 points have weight


def test_smc2_and_learned_importance_sampling_draw_on_too():
    model = mc.ParticleFilter(
        [2.9, 2.9],
        dist.Normal(torch.zeros(()).double(), 1.0),
        initial=lambda theta: dist.Normal(theta, 1e-6),
        transition=lambda theta, x, t: dist.Normal(x, 1e-6),
        emission=lambda theta, x, t: dist.Uniform(x - 0.4, x + 0.4, validate_args=False),
        num_particles=2,
    )
    exact = math.log((stats.norm.sf(2.5) - stats.norm.sf(3.3)) / 0.8**2)
    assert_evidence([quietly(mc.smc2, model, num_particles=100, seed=s) for s in range(4)], exact)
    options = {"method": "gradient", "num_particles": 200, "num_generations": 3}
    runs = [quietly(mc.importance_sample, RARE, seed=s, **options) for s in range(4)]
    assert_evidence(runs, RARE_EVIDENCE)


@pytest.mark.parametrize(("at_posterior", "warns"), [(0.75, False), (3.0, True)])
def test_noise_is_measured_where_the_particles_end(at_posterior, warns):
    def estimate(x):
        sd = at_posterior + 0.5 * (x - 1).square().sum(1)
        return -8 * (x - 1).square().sum(1) + sd * torch.randn_like(sd) - sd**2 / 2

    target = mc.Target(estimate, dist.Normal(torch.zeros(2).double(), 3.0), noisy=True)
    found = smc(target, num_particles=200, num_moves=5).warnings
    assert any("standard deviation near" in message for message in found) == warns


@pytest.mark.parametrize("kernel", [None, mc.RandomWalk()])
def test_angles_whose_posterior_lies_across_the_seam(kernel):
    prior = mc.Periodic(torch.zeros(4).double(), 2 * math.pi)
    target = mc.Target(lambda a: (30 * (a - 0.04).cos()).sum(1), prior)
    particles = smc(target, kernel, num_particles=400, num_moves=8)
    assert_evidence([particles], 4 * torch.special.i0(torch.tensor(30.0).double()).log().item())
    share = stats.vonmises.cdf(-0.04, 30)
    found = (particles.samples > math.pi).double().mean()
    assert abs(found - share) < 4 * 0.5 / math.sqrt(400) and not particles.warnings
