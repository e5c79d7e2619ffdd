"""Jumps and scouts, which get chains into the tails and out again."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import torchmc as mc
from torchmc._kernels.kernel_hmc.jumps import Jumps
from torchmc._kernels.kernel_hmc.scouts import send_scouts
from torchmc._learn.crowd import beyond_crowd
from torchmc._learn.frontier import beyond_frontier
from torchmc._learn.learner import Learner
from torchmc._learn.shear import Shear


def skewed(x):
    return (2 * x - x.exp()).sum(1)


@pytest.mark.parametrize("degrees", [4, 1])
@pytest.mark.parametrize("power", [1.0, 0.4])
def test_ill_shaped_jumps_leave_a_power_of_the_density_invariant(power, degrees):
    exact = torch.distributions.Gamma(2 * power, power).sample((8000, 3)).double().log()
    jumps, allowed = Jumps(exact), torch.arange(len(exact)) > 0
    cloud = 1 + 0.7 * torch.randn_like(exact)
    cloud[:50] *= 1 if degrees == 4 else 100
    jumps.fit(cloud, cloud[:64], skewed)
    assert jumps.degrees == degrees
    position, level, powers = exact, power * skewed(exact), torch.full_like(exact[:, :1], power)
    for offer in jumps.offers(5, powers, skewed):
        position, level = jumps.step(position, level, powers, allowed, offer)
    moved = (position != exact).any(1)
    assert moved.double().mean() > 0.5 and not moved[0]
    torch.testing.assert_close(level, power * skewed(position))
    law = stats.gamma(2 * power, scale=1 / power)
    assert stats.kstest(position.exp().flatten(), law.cdf).pvalue > 1e-4


def test_cauchys_tails_are_sampled_in_full():
    target = mc.BlackBox(lambda x: -2.5 * np.log1p((x**2).sum(1)), vectorized=True)
    chains = mc.sample(target, init=np.ones(4), max_evaluations=10_000, seed=0, progress=False)
    far = (chains.samples.abs() > stats.cauchy.isf(0.005)).double()
    sizes = mc.diagnostics.ess(far)
    assert ((far.mean((0, 1)) - 0.01).abs() < 4 * (0.0099 / sizes).sqrt()).all()
    assert sizes.min() > 3000


def state_of(points, function):
    values = function(points)
    return mc.State(points, torch.zeros_like(values), values, torch.ones_like(values))


def learner_after(points, function):
    """A learner that has been fitted to `points` until it is calm."""
    state = state_of(points, function)
    learner = Learner(mc.surrogates.ValueRegression(max_centers=1), state, 8, frozen=False)
    learner.visited.append(state)
    for _ in range(4):
        learner.advance(state, 0.0, final=False)
    return learner


def test_scouts_go_back_to_where_the_fit_proved_too_low():
    learner = learner_after(torch.randn(300, 8).double(), lambda x: -x.square().sum(1) / 2)
    fresh = torch.randn(200, 8).double()
    fresh[0] = 0.5
    bump = 2.0 * (torch.arange(200) == 0)
    learner.evaluated.append(state_of(fresh, lambda x: bump - x.square().sum(1) / 2))
    learner.test(torch.ones(()), 0.0)
    assert torch.equal(learner.surprises, fresh[:1])
    assert learner.stickiness == pytest.approx(math.exp(4) / 200, rel=0.01)
    scouts = send_scouts(
        fresh, torch.eye(8).double(), learner.surprises, lambda _: None, (0.3, 0.2)
    )
    assert scouts.near.any() and (scouts.start[scouts.near] == 0.5).all()
    assert torch.equal(scouts.start[~scouts.near], fresh[~scouts.near])
    assert not scouts.push[~scouts.sent].any()


@pytest.mark.parametrize(("radius", "exploring"), [(3.0, True), (12.0, False)])
def test_only_a_surprise_that_chains_would_meet_shortens_the_rounds(radius, exploring):
    learner = learner_after(torch.randn(300, 8).double(), lambda x: -x.square().sum(1) / 2)
    fresh = torch.randn(200, 8).double()
    fresh[0] = radius / 8**0.5
    bump = 55.0 * (torch.arange(200) == 0)
    state = state_of(fresh, lambda x: bump - x.square().sum(1) / 2)
    learner.evaluated.append(state)
    learner.test(torch.ones(()), 0.0)
    assert torch.equal(learner.surprises, fresh[:1]) and learner.is_exploring == exploring
    learner.advance(state, 0.0, final=False)
    assert (learner.next_fit < 1.2 * learner.seen) == exploring


def test_outposts_follow_a_ridge_beyond_the_points_at_its_unfinished_end():
    def log_density(x):
        across = x[:, 1] - 10 * x[:, 0].abs()
        return -0.5 * (x[:, 0] ** 2 + across**2 + x[:, 2:].square().sum(1))

    points = torch.randn(2000, 4).double()
    points[:, 1] += 10 * points[:, 0].abs()
    points = points[points[:, 0] < 1]
    outposts = beyond_frontier(points, log_density(points).median() - log_density(points), 400)
    typical = log_density(outposts) > log_density(points).quantile(0.025)
    assert (typical & (outposts[:, 0] > 1)).sum() > 400 / 8  # the share of one of the eight ends


def slope_of(function):
    return torch.func.grad(lambda x: function(x).sum())


def test_steps_out_of_the_crowd_follow_the_stub_of_a_turned_noisy_arm():
    turn = torch.linalg.qr(torch.randn(6, 6).double()).Q

    def log_density(x):
        x = x @ turn
        across = (x[:, 1] - 2 * x[:, 0].relu()) / 0.4
        return -0.5 * ((x[:, 0] / 4) ** 2 + across**2 + 0.25 * x[:, 2:].square().sum(1))

    points = torch.randn(3000, 6).double() * torch.tensor([4, 0.4, 2, 2, 2, 2])
    points[:, 1] += 2 * points[:, 0].relu()
    points = points[points[:, 0] < 1] @ turn.T
    values = log_density(points)
    deficits = values.median() - values + torch.randn_like(values)

    outposts = beyond_crowd(points, deficits, slope_of(log_density), 1200)
    typical = log_density(outposts) > values.quantile(0.025)
    assert (typical & (outposts @ turn[:, 0] > 1.2)).sum() > 0.05 * 1200


def test_outposts_go_on_round_a_bend_that_a_shear_has_learned():
    def log_density(x):
        across = x[:, 1] - 30 * x[:, 0] ** 2
        return -0.5 * (x[:, 0] ** 2 + across**2 + x[:, 2:].square().sum(1))

    points = torch.randn(1000, 8).double()
    points[:, 1] += 30 * points[:, 0] ** 2
    points = points[points[:, 0].abs() < 1.2]
    learner, shear = learner_after(points, log_density), Shear(points)

    def progress():
        outposts = learner.outposts(torch.ones(()), shear, 400)
        learner.stock = learner.stock[:0]
        typical = log_density(outposts) > log_density(points).quantile(0.025)
        return (typical & (outposts[:, 0].abs() > 1.4)).sum()

    unbent = progress()
    shear.fit(points, slope_of(log_density))
    assert progress() > 10 + 3 * unbent


@pytest.mark.parametrize(("noise", "rounds"), [(0.0, 1), (1.0, 3)])
def test_under_noise_it_takes_several_quiet_rounds_to_end_the_search(noise, rounds):
    learner = learner_after(torch.randn(300, 8).double(), lambda x: -x.square().sum(1) / 2)
    learner.noise, learner.stickiness = noise, 100.0
    learner.evaluated.append(
        state_of(torch.randn(200, 8).double(), lambda x: -x.square().sum(1) / 2)
    )
    for _ in range(rounds):
        assert learner.is_exploring
        learner.test(torch.ones(()), 0.0)
    assert not learner.is_exploring


def test_the_fit_reaches_as_deep_as_a_funnels_draws():
    funnel = mc.toys.Funnel(8).double()
    draws = funnel.sample(700)
    values = funnel(draws)
    depth = (values.median() - values.quantile(0.025)).item()
    assert depth > 2 * (2 + math.sqrt(8))
    assert learner_after(draws, funnel).span == pytest.approx(depth, rel=0.3)
