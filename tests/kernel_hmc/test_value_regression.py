"""The default surrogate, on its own."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

import torchmc as mc
from torchmc.surrogates import ValueRegression
from torchmc.surrogates._values.selection import Selection


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def slope_of(function, points):
    return torch.func.grad(lambda x: function(x).sum())(points)


def fit(function, points):
    surrogate = ValueRegression()
    surrogate._passing = True  # the trained terms have tests of their own
    return surrogate.fit(points, function(points))


def behind_a_wall(x):
    return torch.where(x[:, 0] + x[:, 1] < 0.5, -0.5 * x.square().sum(1), -math.inf)


SHAPES = {
    "Bends": (10, lambda x: (2 * x - x.exp()).sum(1)),
    "Student": (10, lambda x: -7 * (1 + x.square().sum(1) / 4).log()),
    "Polynomial": (5, lambda x: -0.5 * x.square().sum(1) - (x[:, 1] - x[:, 0] ** 2).square()),
    "Gaussian": (3, lambda x: -0.5 * x.square().sum(1) + (2 * x[:, 0] * x[:, 1]).sin()),
}


@pytest.mark.parametrize("term", SHAPES)
def test_finds_the_term_that_suits_and_predicts_new_points(term):
    dim, function = SHAPES[term]
    surrogate, fresh = fit(function, normal(1200, dim)), 0.8 * normal(500, dim)
    residuals = surrogate.log_density(fresh) - function(fresh)
    assert term in surrogate._active
    assert (residuals - residuals.median()).abs().median() < 0.05


@pytest.mark.parametrize("name", [*SHAPES, "wall"])
def test_closed_form_gradient_is_that_of_the_density_near_and_far(name):
    dim, function = SHAPES.get(name, (3, behind_a_wall))
    surrogate = fit(function, normal(600, dim))
    points = normal(200, dim) * torch.logspace(-1, 2, 200)[:, None]
    expected = slope_of(surrogate.log_density, points)
    torch.testing.assert_close(surrogate.gradient(points), expected, rtol=1e-6, atol=1e-6)


def test_too_few_points_for_students_t_get_a_radial_term():
    function, points = SHAPES["Student"][1], normal(150, 10) / normal(150, 4).std(1, keepdim=True)
    surrogate = fit(function, points)
    assert "Radial" in surrogate._active
    torch.testing.assert_close(surrogate.gradient(points), slope_of(surrogate.log_density, points))


def test_a_badly_scaled_gaussian_is_exact_from_points_that_are_not_its_draws():
    mixing = torch.linalg.qr(normal(6, 6)).Q / torch.logspace(-5, 5, 6).double()[:, None]

    def function(x):
        return -0.5 * (x @ mixing).square().sum(1) - 1e4

    points = (1 + 0.5 * normal(100, 6)) @ mixing.inverse()
    surrogate = fit(function, points)
    torch.testing.assert_close(
        surrogate.gradient(points), slope_of(function, points), rtol=1e-5, atol=0
    )


def test_a_rotated_banana_is_exact_beyond_the_points_seen():
    banana, rotation = mc.toys.Banana(8, twist=0.1), torch.linalg.qr(normal(8, 8)).Q
    near = (normal(600, 8) * torch.tensor([3, 2] + [1] * 6) - 10 * torch.eye(8)[1]) @ rotation
    draws = banana.sample(4000)
    far = draws[(draws[:, 0].abs() - 13).abs() < 1] @ rotation
    surrogate = fit(lambda x: banana(x @ rotation.T), near)
    assert (surrogate.log_density(far) - banana(far @ rotation.T)).std() < 0.01


def test_students_t_is_exact_far_beyond_lopsided_points():
    mixing = torch.eye(6).double() + 0.3 * normal(6, 6)

    def function(x):
        return -4 * ((x - 1) @ mixing).square().sum(1).log1p()

    surrogate, far = fit(function, normal(400, 6) @ mixing.inverse() + 0.8), 10 * normal(500, 6)
    residuals = surrogate.log_density(far) - function(far)
    assert (residuals - residuals.median()).abs().quantile(0.9) < 0.01


@pytest.mark.parametrize("void", [-math.inf, math.nan, -1e10])
def test_learns_a_wall_however_zero_density_is_marked(void):
    points = normal(800, 3)
    surrogate = ValueRegression().fit(points, behind_a_wall(points).nan_to_num(neginf=void))
    inside, beyond = surrogate.log_density([[0.0, 0.0, 0.0], [0.6, 0.6, 0.0]])
    assert beyond < inside - 5
    assert surrogate.gradient([-0.5, 0.0, 0.0]).tolist() == pytest.approx([0.5, 0, 0], abs=1e-6)


def test_noise_is_averaged_and_reported():
    points = normal(2000, 4)
    surrogate = ValueRegression().fit(points, -0.5 * points.square().sum(1) + normal(2000))
    assert 0.6 < surrogate.error < 0.9
    assert (surrogate.gradient(points) + points).norm(dim=1).median() < 0.3


def test_far_away_the_density_falls_even_if_the_data_rise():
    surrogate = fit(lambda x: x.square().sum(1), normal(200, 2))
    heights = surrogate.log_density([[1e2, 1e2], [1e4, 1e4], [1e8, 1e8]])
    assert (heights.diff() < -10).all()


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, lambda x: x.tolist()])
def test_other_forms_of_input_give_the_same_fit(form):
    points = normal(100, 2)
    values = -points.cosh().sum(1)
    other = ValueRegression().fit(form(points.numpy()), pd.Series(values.numpy()))
    expected = ValueRegression().fit(points, values).gradient(points)
    torch.testing.assert_close(other.gradient(points), expected)


def test_a_fit_survives_its_state_dict():
    dim, function = SHAPES["Gaussian"]
    points, loaded = normal(300, dim), ValueRegression()
    surrogate = fit(function, points)
    loaded.load_state_dict(surrogate.state_dict())
    assert torch.equal(loaded.gradient(points), surrogate.gradient(points))


@pytest.mark.parametrize(
    ("values", "message"),
    [(None, "needs the log density"), ([0.0], "one per point"), ([0, 1, math.inf], r"no \+inf")],
)
def test_bad_values_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        ValueRegression().fit([[0.0], [1.0], [2.0]], values)


def test_an_exact_fit_stands_until_a_value_contradicts_it(monkeypatch):
    points = torch.randn(300, 4, dtype=torch.float64)
    values = -0.5 * points.square().sum(1)
    surrogate, searches = ValueRegression().refit(points[:100], values[:100]), []
    choose = surrogate._choose
    monkeypatch.setattr(surrogate, "_choose", lambda *args: searches.append(1) or choose(*args))
    surrogate.refit(points, values)
    assert not searches
    surrogate.refit(points, values - 0.1 * (points[:, 0] - 1).relu())
    assert searches


def test_an_exact_fit_follows_points_that_near_the_end_of_its_reach():
    points = torch.randn(100, 2, dtype=torch.float64)
    surrogate = ValueRegression().refit(points / 100, -0.5 * (points / 100).square().sum(1))
    surrogate.refit(points / 10, -0.5 * (points / 10).square().sum(1))
    torch.testing.assert_close(surrogate.gradient(points), -points, atol=1e-4, rtol=0)


def test_a_barren_search_among_kernels_rests_until_the_points_have_nearly_doubled(monkeypatch):
    points = torch.randn(1700, 3, dtype=torch.float64)
    values = -0.5 * points.square().sum(1) + 0.05 * torch.randn(1700)
    surrogate, sizes, search = ValueRegression(), [], Selection._search_kernels

    def counted(selection, *args):
        sizes.append(len(selection.cloud.points))
        return search(selection, *args)

    monkeypatch.setattr(Selection, "_search_kernels", counted)
    for count in 600, 700, 900, 1100, 1700:
        surrogate.refit(points[:count], values[:count])
    assert sizes == [600, 700, 900, 1700]


def searches_on_a_noisy_banana(monkeypatch, counts, flaw):
    """Which refits search the kernels, if the noise is thought smaller than it is."""
    banana = mc.toys.Banana(3, twist=0.1)
    points = banana.sample(counts[-1])
    values = banana(points) + 0.5 * normal(len(points)) + flaw(points)
    surrogate, searched, search = ValueRegression(), [], Selection._search_kernels
    surrogate._passing = True

    def counted(selection, *args):
        searched.append(count)
        return search(selection, *args)

    monkeypatch.setattr(Selection, "_search_kernels", counted)
    for count in counts:
        surrogate._noise = 0.35
        surrogate.refit(points[:count], values[:count])
    return searched


def test_under_noise_a_quartic_that_has_won_is_spared_the_next_searches(monkeypatch):
    counts = 2000, 2200, 2500, 4000
    assert searches_on_a_noisy_banana(monkeypatch, counts, lambda x: 0) == [2000, 4000]


def test_a_quartic_that_new_points_contradict_is_not_spared(monkeypatch):
    def in_later_points(points):
        return (torch.arange(len(points)) >= 2000) * 2 * (2 * points[:, 2]).sin()

    assert searches_on_a_noisy_banana(monkeypatch, (2000, 2500), in_later_points) == [2000, 2500]
