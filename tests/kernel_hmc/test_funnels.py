"""Parameters that set the scale of others: fitting them, and moving along their funnels."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import stats

import torchmc as mc
from torchmc._learn.learner import Learner
from torchmc._learn.stretch import Stretch
from torchmc._learn.waypoint import Waypoint
from torchmc.surrogates import ValueRegression

Z = 4.0
LEVELS = np.array([0.05, 0.5, 0.95])
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
TURN = torch.linalg.qr(torch.eye(5).double() + 0.2 * torch.arange(25).view(5, 5).sin()).Q


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def funnel(x):
    """Four values around 1, whose log sd is the first, and a standard normal."""
    return -0.5 * (x[:, 0] ** 2 + ((x[:, 1:] - 1) / x[:, :1].exp()).square().sum(1)) - 4 * x[:, 0]


def from_funnel(white):
    return torch.cat([white[:, :1], 1 + white[:, 1:] * white[:, :1].exp()], 1)


def two_scales(x):
    return funnel(x[:, :5]) + funnel(x[:, 5:])


def centred_schools(x):
    mean, log_sd, effects = x[:, :1], x[:, 1], x[:, 2:]
    prior = log_sd - np.logaddexp(0, 2 * log_sd - math.log(25)) - mean[:, 0] ** 2 / 50
    spread = ((effects - mean) ** 2).sum(1) * np.exp(-2 * log_sd) / 2 + 8 * log_sd
    return prior - spread - (((effects - EFFECTS) / ERRORS) ** 2).sum(1) / 2


def sample(function, init, **options):
    target = mc.BlackBox(function, vectorized=True)
    return mc.sample(target, init=init, seed=0, progress=False, **options)


@pytest.fixture(scope="module")
def tuned():
    return sample(lambda x: funnel(torch.tensor(x)).numpy(), [1.0] * 5, max_evaluations=3000).kernel


@pytest.mark.parametrize("turn", [torch.eye(5).double(), TURN], ids=["axis", "turned"])
def test_a_fit_to_the_middle_of_a_funnel_holds_in_its_neck_and_mouth(turn):
    points, far = from_funnel(0.6 * normal(300, 5)), from_funnel(normal(500, 5).clamp(-2.5, 2))
    surrogate = ValueRegression().fit(points @ turn, funnel(points))
    errors = funnel(far) - surrogate(far @ turn)
    assert (errors - errors.median()).abs().max() < 0.01


def test_two_scales_are_both_found():
    points = torch.cat([from_funnel(0.7 * normal(900, 5)) for _ in range(2)], 1)
    scales = ValueRegression().fit(points, two_scales(points))._scales()
    expected = torch.zeros(10).double().index_fill(0, torch.tensor([0, 5]), -2.0)
    torch.testing.assert_close(scales[1:].sum(1), expected, atol=1e-3, rtol=0)
    assert scales.shape[1] == 2


def test_scales_are_kept_when_few_points_lie_near_a_new_level():
    points = from_funnel(normal(300, 5))
    surrogate, points = ValueRegression().fit(points, funnel(points)), points[:70]
    surrogate.error = math.nan  # or else it would stand
    surrogate.refit(points, funnel(points), level=funnel(points).max().item() + 3)
    assert surrogate._scales() is not None
    assert surrogate.error < 1e-3


def test_a_fit_at_the_level_of_the_neck_holds_in_the_mouth():
    points, mouth = from_funnel(normal(1500, 5)), from_funnel(normal(200, 5))
    mouth = torch.cat([mouth[:, :1] + 3, 1 + (mouth[:, 1:] - 1) * math.exp(3)], 1)
    surrogate = ValueRegression().fit(points, funnel(points))
    surrogate.error = math.nan  # or else it would stand
    surrogate.refit(points, funnel(points), level=funnel(points).max().item())
    errors = funnel(mouth) - surrogate(mouth) - (funnel(points) - surrogate(points)).median()
    assert errors.abs().quantile(0.75) < 0.05


def test_a_hierarchy_keeps_its_one_scale_on_the_way_up_from_a_poor_start(monkeypatch):
    monkeypatch.setattr(Learner, "rechart", lambda *args: False)  # which would take the scale over
    chains = sample(centred_schools, np.full(10, 60.0) * (np.arange(10) != 1), max_evaluations=9000)
    assert chains.kernel.surrogate._scales().shape[1] == 1
    assert mc.diagnostics.ess(chains.samples, kind="tail").min() > 1500


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_no_scale_is_found_in_a_banana(noise):
    banana = mc.toys.Banana(5, twist=0.1).double()
    points = banana.sample(1000)
    assert ValueRegression().fit(points, banana(points) + noise * normal(1000))._scales() is None


def test_a_noisy_fit_has_no_false_peak_and_its_gradient_holds_past_the_neck():
    points = from_funnel(normal(700, 5))
    surrogate, loaded = (
        ValueRegression().fit(points, funnel(points) + normal(700)),
        ValueRegression(),
    )
    loaded.load_state_dict(surrogate.state_dict())
    anywhere = normal(2000, 5) * torch.logspace(-1, 1.5, 2000)[:, None]
    assert (surrogate._terms["Scaled"]._exponents(anywhere) > 0).any()
    assert surrogate._terms["Scaled"].value(anywhere).max() < 1e-6
    expected = torch.func.grad(lambda x: surrogate.log_density(x).sum())(anywhere)
    torch.testing.assert_close(loaded.gradient(anywhere), expected, rtol=1e-6, atol=1e-6)


def z_after_poor_jumps(kernel, power):
    """Jump from exact draws of `funnel` to that power, with candidates that are well off."""
    jumps, count = copy.deepcopy(kernel.jumps), 20_000
    jumps.stretch.precisions.mul_(1.5)
    jumps.stretch.exponents[1:].mul_(0.9)
    white, shift = normal(count, 5) / math.sqrt(power), 4 * (1 - power) / power
    start = from_funnel(white + shift * torch.eye(5)[0])
    position, level, column = start, power * funnel(start), torch.full((count, 1), power).double()
    for offer in jumps.offers(3, column, funnel):
        position, level = jumps.step(position, level, column, column[:, 0] > 0, offer)
    assert (position != start).any(1).double().mean() > 0.5
    white = torch.cat([position[:, :1] - shift, (position[:, 1:] - 1) / position[:, :1].exp()], 1)
    moments = torch.cat([white, power * white.square() - 1], 1)
    return (moments.mean(0).abs() / moments.std(0) * math.sqrt(count)).max()


@pytest.mark.parametrize("power", [1.0, 0.8])
def test_jumps_along_a_funnel_leave_it_invariant(tuned, power):
    assert z_after_poor_jumps(tuned, power) < Z


def test_that_check_fails_without_the_volume(tuned, monkeypatch):
    given = Stretch._given
    monkeypatch.setattr(Stretch, "_given", lambda *args: (*given(*args)[:2], 0.0))
    assert z_after_poor_jumps(tuned, 1.0) > Z


def test_centred_schools_are_sampled_from_a_start_on_the_axis_of_their_funnel():
    chains = sample(centred_schools, np.zeros(10), max_evaluations=10_000)
    grid = np.linspace(-14, 6, 4001)
    variances = np.exp(2 * grid)[:, None] + ERRORS**2
    marginal = [
        stats.multivariate_normal(cov=np.diag(row) + 25).logpdf(EFFECTS) for row in variances[::10]
    ]
    log_density = np.interp(grid, grid[::10], marginal) + grid - np.log1p(np.exp(2 * grid) / 25)
    mass = np.exp(log_density - log_density.max()).cumsum()
    quantiles = np.interp(LEVELS, mass / mass[-1], grid)
    below = (chains.samples[..., 1:2] < torch.tensor(quantiles)).double()
    sizes = mc.diagnostics.ess(below).numpy()
    errors = np.abs(below.mean((0, 1)).numpy() - LEVELS) / np.sqrt(LEVELS * (1 - LEVELS) / sizes)
    assert errors.max() < Z
    assert sizes.min() > 3000
    assert chains.warnings == []


@pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")
def test_a_climb_is_taken_back_from_a_neck_but_not_from_a_narrow_peak(monkeypatch):
    returns, revisit = [], Waypoint.revisit
    monkeypatch.setattr(Waypoint, "revisit", lambda *args: returns.append(1) or revisit(*args))
    options = {"kernel": mc.AdaptiveMetropolis(), "num_warmup": 200, "num_samples": 1}
    peak = sample(lambda x: -300 * np.log1p((x**2).sum(1) / 1e-4), np.full(6, 30.0), **options)
    assert peak.samples.abs().max() < 0.01
    assert not returns
    neck = sample(centred_schools, np.zeros(10), num_chains=16, **options)
    assert neck.samples[..., 1].median() > -4
    assert returns
