"""Evening out funnels that the surrogate has no exact term for."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as dist

import torchmc as mc
from torchmc._learn.charting import better_chart, missed_slopes
from torchmc._learn.covariance import stiffness
from torchmc._stateful import restore, save
from torchmc.surrogates._values.chart import Chart, slopes_before

Z = 4.0
LEVELS = np.array([0.02, 0.5, 0.98])
LATENTS = 4


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def hierarchy(x):
    """A log sd and a mean, both standard normal, and logistic values around that mean."""
    white = (x[:, 2:] - x[:, 1:2]) / x[:, :1].exp()
    own = -2 * torch.logaddexp(white / 2, -white / 2).sum(1) - LATENTS * x[:, 0]
    return own - x[:, :2].square().sum(1) / 2


def draws(count):
    top, white = normal(count, 2), torch.rand(count, LATENTS).double().logit(1e-9)
    return torch.cat([top, top[:, 1:] + top[:, :1].exp() * white], 1)


def unlogged(x):
    """The same in the sd itself."""
    logs = x[:, :1].log()
    return (hierarchy(torch.cat([logs, x[:, 1:]], 1)) - logs[:, 0]).nan_to_num(-math.inf)


def two_hierarchies(x):
    return hierarchy(x[:, :6]) + unlogged(x[:, 6:])


def slope_of(function, points):
    return torch.func.grad(lambda x: function(x).sum())(points)


def chart_of(function, points, positive=()):
    mask = torch.tensor([column in positive for column in range(points.shape[1])])
    return better_chart(Chart(), points, slope_of(function, points), mask)


def sample(function, init, **options):
    target = mc.BlackBox(lambda x: function(torch.tensor(x)).numpy(), vectorized=True)
    return mc.sample(target, init=init, seed=0, progress=False, **options)


@pytest.fixture(scope="module")
def chains():
    return sample(hierarchy, np.linspace(0, 1, 6), max_evaluations=10_000)


def test_a_chart_of_two_scales_inverts_and_knows_its_volume():
    points = torch.cat([draws(1500), draws(1500)], 1)
    points[:, 6].exp_()
    chart = Chart()
    restore(chart, save(chart_of(two_hierarchies, points, positive=[6])))
    found = zip(chart.axis.argmax(1).tolist(), (chart.knee > 0).tolist(), strict=True)
    assert sorted(found) == [(0, False), (6, True)]
    torch.testing.assert_close(
        chart.growth[:, 1], torch.full((2,), -2.0).double(), atol=0.3, rtol=0
    )
    even, log_volume = chart.inward(points[:50])
    torch.testing.assert_close(chart.outward(even), (points[:50], -log_volume))
    jacobians = torch.vmap(torch.func.jacrev(lambda x: chart.inward(x[None])[0][0]))(points[:50])
    torch.testing.assert_close(jacobians.logdet(), log_volume)


def test_a_chart_is_as_wide_far_down_the_neck_as_in_the_middle():
    chart, middle = chart_of(hierarchy, draws(1500)), draws(2000)
    white = (middle[:, 2:] - middle[:, 1:2]) / middle[:, :1].exp()

    def widths(log_sd):
        top = torch.cat([torch.full_like(white[:, :1], log_sd), middle[:, 1:2]], 1)
        return chart.inward(torch.cat([top, top[:, 1:] + math.exp(log_sd) * white], 1))[0].std(0)

    assert (widths(-4.0) / widths(0.0))[1:].log().abs().max() < 0.7  # and 4 with no chart


def test_residuals_show_a_centre_line_that_is_off():
    points = draws(1500)
    chart = chart_of(hierarchy, points)
    chart.neck.add_(0.05 * (chart.shares > 0))
    even = chart.inward(points)[0]

    def evened(even, chart=chart):
        real, log_volume = chart.outward(even)
        return hierarchy(real) + log_volume

    def fitted(even):
        return evened(even, right)

    right = chart_of(hierarchy, points)
    lacking = slope_of(evened, even) - slope_of(fitted, even)
    found = missed_slopes(chart, even, even, evened(even) - fitted(even))
    assert (lacking - found).norm() < 0.7 * lacking.norm()


def test_other_shapes_get_no_chart():
    banana, years = mc.toys.Banana(5, twist=0.1).double(), torch.linspace(-1, 1, 40).double()
    observed = normal(40)

    def regression(x):
        residuals = (observed - x[:, :1] - x[:, 1:2] * years) / x[:, 2:].exp()
        return -residuals.square().sum(1) / 2 - 40 * x[:, 2]

    assert chart_of(banana, banana.sample(1000)) is None
    assert chart_of(regression, normal(1000, 3) * torch.tensor([0.16, 0.27, 0.11])) is None


def assert_right(chains, log_sds):
    below = (log_sds[..., None] < torch.tensor(stats.norm.ppf(LEVELS))).double()
    sizes = mc.diagnostics.ess(below).numpy()
    errors = np.abs(below.mean((0, 1)).numpy() - LEVELS) / np.sqrt(LEVELS * (1 - LEVELS) / sizes)
    assert errors.max() < Z
    assert sizes.min() > 1000
    assert chains.warnings == []


def test_a_hierarchy_that_is_not_normal_is_sampled_to_both_ends(chains):
    assert_right(chains, chains.samples[..., 0])
    torch.testing.assert_close(chains.log_prob.flatten(), hierarchy(chains.samples.flatten(0, 1)))


def test_so_is_one_whose_scale_ends_at_a_wall():
    chains = sample(unlogged, np.linspace(1, 0, 6), max_evaluations=10_000)
    assert_right(chains, chains.samples[..., 0].log())


def z_after_steps(kernel):
    """Step from exact draws, in a chart that is well off."""

    def evaluate(position, beta):
        return mc.State(position, torch.zeros_like(beta), hierarchy(position), beta)

    kernel, start = copy.deepcopy(kernel), draws(4000)
    kernel.surrogate._chart.growth.mul_(0.9)
    state = evaluate(start, torch.ones(len(start)).double())
    for _ in range(3):
        state = kernel.step(state, evaluate)[0]
    assert state.extras == {}
    assert (state.position != start).any(1).double().mean() > 0.5
    x = state.position
    white = ((x[:, 2:] - x[:, 1:2]) / x[:, :1].exp()).sigmoid()
    shares = torch.cat([torch.special.ndtr(x[:, :2]), white], 1) - 0.5
    moments = torch.cat([shares, shares.square() - 1 / 12], 1)
    return (moments.mean(0).abs() / moments.std(0) * math.sqrt(len(x))).max()


def test_steps_in_a_chart_leave_the_target_invariant(chains):
    assert z_after_steps(chains.kernel) < Z


def test_that_check_fails_with_a_wrong_volume(chains, monkeypatch):
    through = Chart._through

    def wrong(*args, **options):
        points, log_volume = through(*args, **options)
        return points, 0.9 * log_volume

    monkeypatch.setattr(Chart, "_through", wrong)
    assert z_after_steps(chains.kernel) > Z


def test_users_see_the_surrogate_in_their_own_coordinates(chains):
    surrogate, points = copy.deepcopy(chains.kernel.surrogate), draws(500)
    assert surrogate._chart.fitted
    assert surrogate.error_at(points, hierarchy(points)) < 0.3
    expected = slope_of(surrogate, points)  # a network runs in single precision
    torch.testing.assert_close(surrogate.gradient(points), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(chains.kernel._trajectory(points[:5], 3)[0], points[:5])
    surrogate.refit(points, -points.square().sum(1))
    torch.testing.assert_close(surrogate.gradient(points[:9]), -2 * points[:9], atol=1e-3, rtol=0)


@pytest.mark.parametrize("adaptation", ["warmup", "vanishing"])
def test_its_chart_serves_another_run(chains, adaptation):
    kernel = mc.KernelHMC(surrogate=chains.kernel.surrogate, adaptation=adaptation)
    again = sample(hierarchy, np.linspace(0, 1, 6), kernel=kernel, max_evaluations=6000)
    assert_right(again, again.samples[..., 0])


@pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")
def test_it_also_serves_smc(chains):
    prior, kernel = dist.Normal(torch.zeros(6).double(), 8), chains.kernel
    target = mc.Target(lambda x: hierarchy(x) - prior.log_prob(x).sum(1), prior)
    options = {"num_particles": 500, "num_moves": 5, "seed": 0, "progress": False}
    particles = mc.smc(target, mc.KernelHMC(surrogate=kernel.surrogate), **options)
    assert abs(particles.log_evidence - math.log(2 * math.pi)) < Z * particles.log_evidence_error
    assert particles.log_evidence_error < 0.5


def test_a_chart_must_clearly_beat_a_shear():
    points = draws(1500)
    arguments = Chart(), points, slope_of(hierarchy, points), torch.zeros(6, dtype=torch.bool)
    chart = better_chart(*arguments)
    even = chart.inward(points)[0]
    own = stiffness(even, slopes_before(chart.outward, even, arguments[2])).item()
    assert better_chart(*arguments, rival=own + 3).fitted
    assert better_chart(*arguments, rival=own + 0.5) is None
