"""The terms of the default surrogate that are trained by gradient descent."""

import copy
import functools

import pytest
import torch
from torch.nn.functional import normalize

from torchmc._kernels.kernel_hmc.choice import HELD
from torchmc.surrogates import ValueRegression
from torchmc.surrogates._values import ridges
from torchmc.surrogates._values.cloud import Cloud
from torchmc.surrogates._values.models import Model
from torchmc.surrogates._values.selection import Selection
from torchmc.surrogates._values.tails import Tails
from torchmc.surrogates._values.terms import Gaussian, Polynomial
from torchmc.surrogates._values.trained import best_trained, held_out
from torchmc.surrogates._values.turning import distinct_axes, turned


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def rotated_skew(x):
    square = torch.randn(10, 10, generator=torch.Generator().manual_seed(1), dtype=x.dtype)
    along = x @ torch.linalg.qr(square).Q
    return (along - along.exp()).sum(1)


def shared_scale(x):
    effects = x[:, 1:] * torch.nn.functional.softplus(2 * x[:, :1])
    return -0.5 * (x.square().sum(1) + (effects - torch.linspace(-1, 1, 7)).square().sum(1))


SHAPES = {"Ridges": (10, rotated_skew), "Neural": (8, shared_scale)}


@functools.cache
def fitted(term, noise=0.0):
    dim, function = SHAPES[term]
    torch.manual_seed(0)
    surrogate, points = ValueRegression(), normal(900 if term == "Ridges" else 2000, dim)
    surrogate._noise = noise
    return surrogate.refit(points, function(points))


@pytest.mark.parametrize("term", SHAPES)
def test_a_trained_term_halves_the_error_of_the_others_at_new_points(term):
    dim, function = SHAPES[term]
    trained, untrained = fitted(term), fitted(term, noise=10.0)
    fresh = 0.8 * normal(2000, dim)
    assert trained._active == [term]
    assert not set(untrained._active) & set(SHAPES)
    errors = [each.error_at(fresh, function(fresh)) for each in (trained, untrained)]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("term", SHAPES)
def test_its_gradient_is_that_of_the_density_and_survives_the_state_dict(term):
    surrogate, loaded = copy.deepcopy(fitted(term)).double(), ValueRegression()
    loaded.load_state_dict(surrogate.state_dict())
    points = normal(100, SHAPES[term][0]) * torch.logspace(-1, 2, 100)[:, None]
    expected = torch.func.grad(lambda x: surrogate.log_density(x).sum())(points)
    torch.testing.assert_close(loaded.gradient(points), expected, rtol=1e-6, atol=1e-6)


def test_a_network_replaces_a_slightly_closer_fit_only_if_that_is_by_a_gaussian_term():
    points, identity = normal(900, 8), torch.eye(8, dtype=torch.float64)
    values = shared_scale(points)
    cloud = Cloud.of(points, values, values.median().item())
    selection, held = Selection(cloud, identity, 2.0, 0, 0), held_out(points[cloud.kept])

    def winner(rival):
        return best_trained(["Neural"], cloud, held, selection.plain, rival, {})

    solution = winner(selection.quadratic()).solution

    def stays(kind, share):
        closer = solution._replace(misses=share * solution.misses)
        rival = Model([kind(cloud.points[:5], identity)], closer)
        return winner(rival) is rival

    assert not stays(Gaussian, 0.7)
    assert stays(Gaussian, 0.3)
    assert stays(Polynomial, 0.7)


def test_a_network_follows_a_change_of_coordinates():
    term, matrix, shift = fitted("Neural")._terms["Neural"], normal(8, 8) / 3, normal(8) / 3
    points = normal(50, 8)
    expected = term.features(points @ matrix + shift)
    torch.testing.assert_close(term.moved(matrix, shift)(points), expected, rtol=1e-4, atol=1e-4)


def test_single_precision_changes_a_networks_density_by_next_to_nothing():
    surrogate, points = fitted("Neural"), 1.5 * normal(500, 8)
    exact = copy.deepcopy(surrogate).double()
    torch.testing.assert_close(surrogate(points), exact(points), rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(
        surrogate.gradient(points), exact.gradient(points), rtol=1e-3, atol=1e-3
    )


def test_ridges_follow_a_change_of_coordinates():
    term, matrix, shift = fitted("Ridges")._terms["Ridges"], normal(10, 10) / 3, normal(10) / 3
    points, units = normal(50, 10), term.moved(matrix, shift)
    expected = term.units[0] + (points @ matrix + shift) @ term.units[1:]
    torch.testing.assert_close(units[0] + points @ units[1:], expected)


def test_a_refit_of_ridges_goes_on_from_the_last_fit(monkeypatch):
    monkeypatch.setattr(ridges, "_FIRST_STEPS", 1)
    monkeypatch.setattr(ridges, "_LATER_STEPS", 1)
    surrogate, points, fresh = copy.deepcopy(fitted("Ridges")), normal(1000, 10), normal(2000, 10)
    before = surrogate.error_at(0.8 * fresh, rotated_skew(0.8 * fresh))
    surrogate.refit(points, rotated_skew(points))
    assert surrogate.error_at(0.8 * fresh, rotated_skew(0.8 * fresh)) < 1.5 * before


def test_exponential_tails_are_not_bent_down_beyond_the_points():
    turn = torch.linalg.qr(normal(10, 10)).Q

    def log_density(x):
        return (2 * x @ turn - (x @ turn).exp()).sum(1)

    draws = torch.distributions.Gamma(2.0, 1.0).sample((4000, 10)).double().log()
    points = draws[(draws > -2).all(1)][:1200] @ turn.T
    surrogate = ValueRegression().refit(points, log_density(points), margin=1.0)
    far = torch.cat([torch.zeros_like(turn[:1]), -4.5 * turn.T])
    shortfalls = log_density(far) - surrogate(far)
    assert (shortfalls - shortfalls[0]).max() < HELD


def test_turning_finds_the_ridges_from_directions_that_are_well_off():
    turn = torch.linalg.qr(normal(8, 8)).Q
    points = torch.distributions.Gamma(2.0, 1.0).sample((700, 8)).double().log() @ turn.T
    values = (2 * points @ turn - (points @ turn).exp()).sum(1)
    cloud = Cloud.of(points, values, values.median().item())
    truth = normalize(torch.linalg.solve(cloud.whitening, turn), dim=0)
    start = normalize(truth + 0.12 * normal(8, 8), dim=0)
    quadratic = Selection(cloud, torch.eye(8), 1.0, 0, 0).plain.regression.basis
    found = turned(start, cloud, held_out(points[cloud.kept]), quadratic)
    assert (truth.T @ start).diagonal().min() < 0.97
    assert (truth.T @ found).abs().amax(1).min() > 0.999


def test_parallel_units_give_one_axis_whatever_their_signs():
    directions = torch.tensor([[3.0, 0.0, -1.0], [0.0, 2.0, 0.1]], dtype=torch.float64)
    torch.testing.assert_close(distinct_axes(directions), torch.eye(2).double(), atol=0.02, rtol=0)


def test_a_tail_keeps_falling_where_the_fit_would_level_off_or_rise():
    def height(x):
        return (x[:, 0].abs() - 2).square() / 2 - x[:, 1].square() / 2

    tails, points = Tails(), torch.tensor([[4.0, 0], [8.0, 0], [16.0, 0]]).double()
    tails.fit(torch.eye(2).double()[:, :1], height, normal(1000, 2), margin=0.15)
    assert (tails.value(height, points).diff() < -1).all()
