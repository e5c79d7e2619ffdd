"""What frees a chain that a wrong fit or a lucky estimate holds, and that it biases nothing."""

import math

import pytest
import torch

import torchmc as mc
from torchmc._core.state import THRESHOLD
from torchmc._kernels import metropolis as rule
from torchmc._kernels.kernel_hmc import dynamics
from torchmc._kernels.kernel_hmc.scoreboard import FULL, Scoreboard

Z = 4.0
COUNT = 6000


def normal(position, beta):
    return mc.State(position, -0.5 * position.square().sum(1), torch.zeros_like(beta), beta)


def start():
    return normal(torch.randn(COUNT, 2).double(), torch.ones(COUNT).double())


def z_of_the_variance(state):
    squares = state.position.square().mean(1)
    return abs(squares.mean() - 1) / (squares.std() / COUNT**0.5)


@pytest.fixture(scope="module")
def tuned():
    """On a target that is three times too narrow, so its fit is far too low in the tails."""
    target = mc.BlackBox(lambda x: -4.5 * (x**2).sum(1), vectorized=True)
    return mc.sample(target, init=[0.0, 0.0], max_evaluations=3000, seed=0, progress=False).kernel


def advanced(kernel, state, num_steps):
    for _ in range(num_steps):
        state, _ = kernel.step(state, normal)
    return state


def test_rescues_leave_the_target_invariant(tuned):
    assert z_of_the_variance(advanced(tuned, rule.with_threshold(start()), 25)) < Z


def test_that_check_fails_without_the_chance_of_the_choice(tuned, monkeypatch):
    monkeypatch.setattr(dynamics, "log_choice_ratio", lambda *_: 0.0)
    assert z_of_the_variance(advanced(tuned, rule.with_threshold(start()), 25)) > Z


def test_a_chain_leaves_a_place_where_the_fit_is_far_too_low(tuned, monkeypatch):
    state = normal(torch.full((COUNT, 2), 1.5).double(), torch.ones(COUNT).double())

    def share_held():
        return (advanced(tuned, state, 5).position == state.position).all(1).double().mean()

    assert share_held() < 0.1
    monkeypatch.setattr(tuned, "held", torch.tensor(math.inf).double())
    assert share_held() > 0.5


def noisy_run(state, num_steps):
    """Independent draws of the target, under noise of sd 1: the last state, and every decision."""
    state = mc.State(
        state.position,
        state.log_prior,
        torch.randn_like(state.beta) + 0.5,
        state.beta,
        state.extras,
    )
    decisions = []
    for _ in range(num_steps):
        fresh = start()
        noise = torch.randn_like(fresh.beta) - 0.5
        proposed = mc.State(fresh.position, fresh.log_prior, noise, fresh.beta)
        state, info = rule.metropolis(state, rule.Move(proposed, state.log_prior - fresh.log_prior))
        decisions.append(info.accepted)
    return state, torch.stack(decisions, 1)


def test_a_carried_threshold_keeps_the_target_and_shortens_stays():
    state, carried = noisy_run(rule.with_threshold(start()), 40)
    plain = noisy_run(start(), 40)[1]
    assert abs(state.log_likelihood.mean() - 0.5) < Z / COUNT**0.5
    assert abs(state.extras[THRESHOLD].abs().mean() - 0.5) < Z / (12 * COUNT) ** 0.5

    def z_of_the_gap(measure):
        first, second = measure(plain.double()), measure(carried.double())
        return (first.mean() - second.mean()) / ((first.var() + second.var()) / COUNT).sqrt()

    assert abs(z_of_the_gap(lambda moved: moved.mean(1))) < Z
    assert z_of_the_gap(lambda moved: (moved.unfold(1, 4, 1).sum(2) == 0).double().mean(1)) > Z


def test_the_latest_miss_gives_little_weight_to_earlier_fits():
    scores, kinds, ones = Scoreboard(torch.device("cpu")), torch.full((400,), FULL), torch.ones(400)
    scores.add(kinds, 0.5 * ones, ones)
    scores.begin_trial()
    assert scores.miss(0.0, latest=True) == pytest.approx(0.5)
    scores.add(kinds, ones, ones)
    assert scores.miss(0.0) == pytest.approx(0.25)
    assert scores.miss(0.0, latest=True) < 0.05
