import math

import pytest
import torch
from torch.testing import assert_close

from torchmc.optimize import kkt_report, second_derivative_test


def of(fn):
    return lambda x: fn(*x.unbind(-1))


TOTAL, CIRCLE = of(lambda a, b: a + b), of(lambda a, b: a**2 + b**2 - 2)


@pytest.mark.parametrize(
    ("f", "x", "kind"),
    [
        (lambda a, b: a**2 + b**2 + a * b, [0, 0], "minimum"),
        (lambda a, b: 1e-12 * (a**2 + b**2), [0, 0], "minimum"),
        (lambda a, b: a.cos() - b**2, [0, 0], "maximum"),
        (lambda a, b: a**2 + b**2 + 3 * a * b, [0, 0], "saddle"),
        (lambda a, b, c: a**2 - b**2 + c**4, [0, 0, 0], "saddle"),
        (lambda a, b: a**2 + b**4, [0, 0], "inconclusive"),
        (lambda a, b: a**2 + b**3, [0, 1e-5], "inconclusive"),
        (lambda a, b: (a**2 + b**2 - 1) ** 2, [0.6, 0.8 + 1e-9], "inconclusive"),
        (lambda a, b: a**2 + b**2, [0, 1e-3], "not_stationary"),
        (lambda a, b: (a.numpy() - 1) ** 2 + b.numpy() ** 2, [1, 0], "minimum"),
        (lambda a, b: a.numpy() ** 4 + b.numpy() ** 2, [0, 0], "inconclusive"),
    ],
)
def test_second_derivative_test(f, x, kind):
    report = second_derivative_test(of(f), x)
    assert report.kind == kind and kind in repr(report)


def test_a_constrained_minimum_passes_with_its_multiplier():
    report = kkt_report(TOTAL, [-1, -1], ineq=CIRCLE)
    assert report.first_order and report.second_order == "sufficient" and report.failed == ()
    assert report.multipliers.ineq.item() == pytest.approx(0.5) and report.active.tolist() == [True]
    assert "strict local minimum" in repr(report)


@pytest.mark.parametrize(
    ("x", "options", "condition"),
    [
        ([-2, -2], {"ineq": CIRCLE}, "feasibility"),
        ([-1, -1], {"bounds": (0, 1)}, "feasibility"),
        ([0, 0], {"ineq": CIRCLE}, "stationarity"),
        ([0, math.sqrt(2)], {"eq": CIRCLE}, "stationarity"),
        ([1, 1], {"ineq": CIRCLE}, "dual_feasibility"),
        ([0, 1], {"bounds": (0, 1)}, "dual_feasibility"),
        ([-0.5, -0.5], {"ineq": CIRCLE, "multipliers": ([], [1])}, "complementarity"),
        ([-1, -1], {"ineq": CIRCLE, "multipliers": ([], [1])}, "stationarity"),
        ([1, 1], {"eq": CIRCLE}, "second_order"),
    ],
)
def test_names_the_condition_that_fails(x, options, condition):
    report = kkt_report(TOTAL, x, **options)
    assert report.failed == (condition,) and "FAILS" in repr(report)
    assert report.first_order == (condition == "second_order")


@pytest.mark.parametrize("gap", [0, 1e-9, 1e-6])
def test_no_multipliers_exist_at_a_cusp(gap):
    report = kkt_report(
        of(lambda a, b: (a - 2) ** 2 + b**2),
        [1 - gap, 0],
        ineq=of(lambda a, b: b - (1 - a) ** 3),
        bounds=(0, math.inf),
    )
    assert not (report.first_order or report.multipliers_exist or report.regular)
    assert report.failed == ("stationarity",) and "no multipliers exist" in repr(report)


def test_curvature_across_a_binding_constraint_is_ignored():
    report = kkt_report(of(lambda a, b: a**2 - b**2 + b), [0, 0], bounds=([None, 0], None))
    assert report.second_order == "sufficient"


@pytest.mark.parametrize(("sign", "verdict"), [(1, "sufficient"), (-1, "fails")])
def test_constraints_with_a_zero_multiplier_confine_directions_to_a_cone(sign, verdict):
    f = of(lambda a, b: a**2 + b**2 + sign * 3 * a * b)
    report = kkt_report(f, [0, 0], ineq=lambda x: -x)
    assert report.second_order == verdict
    if verdict == "fails":
        assert_close(report.descent_direction, torch.full((2,), 0.5**0.5, dtype=torch.float64))


def test_a_flat_direction_is_inconclusive():
    report = kkt_report(of(lambda a, b: a**2 + b**2), [1, 1], eq=CIRCLE)
    assert report.first_order and report.second_order == "inconclusive"


def test_points_that_cannot_be_tested_are_refused():
    with pytest.raises(ValueError, match="one point"):
        kkt_report(TOTAL, [[0, 0], [1, 1]])
    with pytest.raises(ValueError, match="differentiable"):
        second_derivative_test(lambda x: x.sqrt().sum(-1), [0.0])
