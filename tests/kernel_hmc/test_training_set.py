"""Evaluations that would mislead a fit: those of another mode, and repeats."""

import torch

import torchmc as mc
from torchmc._core.state import State
from torchmc._learn.learner import Learner


def bowl(points):
    return -0.5 * ((points + 3) / 1e-3).square().sum(1)


def state_at(points):
    values = bowl(points)
    return State(points, torch.zeros_like(values), values, torch.ones_like(values))


def test_a_distant_low_mode_does_not_bend_the_fit():
    near, fresh = 1e-3 * torch.randn(2, 200, 4, dtype=torch.float64) - 3
    far = torch.randn(30, 4, dtype=torch.float64) + 3
    values = torch.cat([bowl(near), -30 - (far - 3).square().sum(1) / 2])
    surrogate = mc.surrogates.ValueRegression().fit(torch.cat([near, far]), values)
    torch.testing.assert_close(surrogate.gradient(fresh), -(fresh + 3) / 1e-6, rtol=0, atol=0.1)


def test_proposals_that_got_nowhere_do_not_shrink_the_typical_cloud():
    state = state_at(1e-3 * torch.randn(100, 4, dtype=torch.float64) - 3)
    learner = Learner(mc.surrogates.ValueRegression(), state, 4, frozen=False)
    learner.evaluated.append(state_at(state.position[:1].expand(200, -1)))
    learner.visited.append(state)
    assert (learner.fit(state, 100, final=False).std(0) > 0.5e-3).all()
