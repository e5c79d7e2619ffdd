import math

import pytest
import torch
from torch.testing import assert_close

import torchmc as mc
from torchmc.optimize._quadratic import Model, solve_model

METHODS = [
    None,
    "exact_penalty",
    "lagrange",
    "penalty",
    "barrier",
    "feasible_direction",
    "direct_search",
]
ROOT7 = math.sqrt(7)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def problem(f, eq=None, ineq=None, bounds=None):
    """Turn functions of separate coordinates into the arguments of `minimize`."""
    named = {"f": f, "eq": eq, "ineq": ineq}
    wrapped = {k: lambda x, fn=fn: fn(*x.unbind(-1)) for k, fn in named.items() if fn}
    return wrapped | {"bounds": bounds}


# Numbers refer to Hock and Schittkowski's collection.
HS13 = problem(lambda a, b: (a - 2) ** 2 + b**2, None, lambda a, b: b - (1 - a) ** 3, (0, None))
HS14 = problem(
    lambda a, b: (a - 2) ** 2 + (b - 1) ** 2,
    lambda a, b: a - 2 * b + 1,
    lambda a, b: a**2 / 4 + b**2 - 1,
)
HS71 = problem(
    lambda a, b, c, d: a * d * (a + b + c) + c,
    lambda a, b, c, d: a**2 + b**2 + c**2 + d**2 - 40,
    lambda a, b, c, d: 25 - a * b * c * d,
    (1, 5),
)
DISC = problem(lambda a, b: a + b, None, lambda a, b: [a**2 + b**2 - 2, a - 5])
HARD = {
    "hs7 curved equality": (
        problem(lambda a, b: (1 + a**2).log() - b, lambda a, b: (1 + a**2) ** 2 + b**2 - 4),
        [2, 2],
        -math.sqrt(3),
    ),
    "hs16 better basin by the second route": (
        problem(
            lambda a, b: 100 * (b - a**2) ** 2 + (1 - a) ** 2,
            None,
            lambda a, b: [-a - b**2, -(a**2) - b],
            ([-0.5, None], [0.5, 1]),
        ),
        [-2, 1],
        0.25,
    ),
    "hs33 saddle on an axis of symmetry": (
        problem(
            lambda a, b, c: (a - 1) * (a - 2) * (a - 3) + c,
            None,
            lambda a, b, c: [a**2 + b**2 - c**2, 4 - a**2 - b**2 - c**2],
            (0, [None, None, 5]),
        ),
        [0, 0, 3],
        math.sqrt(2) - 6,
    ),
    "hs71 all kinds of constraint": (HS71, [1, 5, 5, 1], 17.0140172892),
    "no constraint gradient at the start": (
        problem(lambda a, b: a**2 + 2 * b**2, lambda a, b: a**2 + b**2 - 1),
        [0, 0],
        1,
    ),
    "repeated equalities": (
        problem(lambda a, b: a**2 + b**2, lambda a, b: [a + b - 2, 2 * a + 2 * b - 4, a + b - 2]),
        [5, -1],
        2,
    ),
    "an equality as two inequalities": (
        problem(lambda a, b: a**2 + b**2, None, lambda a, b: [a + b - 2, 2 - a - b]),
        [5, -1],
        2,
    ),
    "linear program": (
        problem(lambda a, b: -3 * a - 5 * b, None, lambda a, b: 3 * a + 2 * b - 18, (0, [4, 6])),
        [0, 0],
        -36,
    ),
    "fixed coordinate": (
        problem(lambda a, b: a + b, None, lambda a, b: a**2 + b**2 - 25, ([3, -9], [3, 9])),
        [0, 0],
        -1,
    ),
    "constraints in far apart units": (
        problem(lambda a, b: a + b, None, lambda a, b: [1e-9 * (1 - a), 1e9 * (2 - b)]),
        [0, 0],
        3,
    ),
    "constant objective": (
        problem(lambda a, b: torch.zeros_like(a), lambda a, b: a * b - 4),
        [1, 1],
        0,
    ),
    "entropy from a corner": (
        problem(lambda a, b: a * a.log() + b * b.log(), lambda a, b: a + b - 1, None, (0, 1)),
        [1, 0],
        -math.log(2),
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_the_default_solves(name):
    arguments, start, least = HARD[name]
    best = mc.minimize(init=start, **arguments, record_path=True)
    assert best.converged and best.violation < 1e-6
    assert best.value.item() == pytest.approx(least, abs=1e-7)
    assert len(best.path) == best.num_iterations + 1 and torch.equal(best.path[-1], best.x)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_finds_the_point_and_its_multipliers_from_an_infeasible_start(method):
    best = mc.minimize(init=[2, 2], **HS14, method=method)
    a, b = (ROOT7 - 1) / 2, (ROOT7 + 1) / 4
    exact = torch.linalg.solve(tensor([[1, a / 2], [-2, 2 * b]]), -2 * tensor([a - 2, b - 1]))
    assert best.converged
    assert_close(best.x, tensor([a, b]), atol=1e-6, rtol=0)
    assert_close(torch.cat(best.multipliers[:2]), exact, atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", METHODS[:-1])
def test_every_method_takes_many_starts_and_skips_a_nan(method):
    starts = 3 * torch.randn(16, 2, dtype=torch.float64)
    starts[3] = math.nan
    result = mc.minimize(init=starts, **DISC, method=method)
    solved = result.converged
    assert solved.sum() == 15 and result.status[3] == "invalid_start"
    assert_close(result.x[solved], tensor([-1, -1]).expand(15, 2), atol=1e-6, rtol=0)
    assert_close(result.multipliers.ineq[solved], tensor([0.5, 0]).expand(15, 2), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("method", "limit"), [("barrier", 0), ("feasible_direction", 2e-9)])
def test_interior_methods_never_leave_the_feasible_set(method, limit):
    path = mc.minimize(init=[1, 0.5], **DISC, method=method, record_path=True).path
    assert len(path) > 3 and ((path**2).sum(-1) - 2 < limit).all()


def test_the_sequential_penalty_arrives_from_outside():
    assert 0 < mc.minimize(init=[0, 0], **DISC, method="penalty").violation < 1e-6


def test_multipliers_are_the_price_of_a_constraint():
    best = mc.minimize(init=[1, 5, 5, 1], **HS71)
    relaxed = mc.minimize(init=best.x, **HS71 | {"ineq": lambda x: HS71["ineq"](x) - 1e-4})
    assert_close((best.value - relaxed.value) / 1e-4, best.multipliers.ineq[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", [None, "lagrange", "barrier"])
def test_a_cusp_has_no_multipliers_and_does_not_converge(method):
    best = mc.minimize(init=[-2, -2], **HS13, method=method)
    assert best.status == "no_multipliers" and not best.converged
    assert best.value.item() == pytest.approx(1, abs=1e-6 if method is None else 1e-2)


def test_the_largest_hexagon_of_unit_diameter_whose_minima_are_not_isolated():
    def negative_area(a, b, c, d, e, f, g, h, i):
        return -0.5 * (a * d - b * c + c * i - e * i + e * h - f * g)

    def limits(a, b, c, d, e, f, g, h, i):
        chords = [(c, d), (i, 0), (e, f), (a, b - i), (a - e, b - f), (a - g, b - h)]
        chords += [(c - e, d - f), (c - g, d - h), (g, h - i)]
        turns = [b * c - a * d, -c * i, e * i, f * g - e * h]
        return [u**2 + v**2 - 1 for u, v in chords] + turns

    hexagon = problem(negative_area, None, limits)
    best = mc.minimize(init=[1.0] * 9, **hexagon | {"bounds": ([-math.inf] * 8 + [0], math.inf)})
    assert best.converged and best.value.item() == pytest.approx(-math.sqrt(3) / 2, abs=1e-8)


def test_a_constraint_whose_gradient_vanishes_has_no_multiplier():
    best = mc.minimize(lambda x: x, [1.0], eq=torch.square)
    assert best.status == "no_multipliers" and best.x.abs() < 1e-6
    assert mc.optimize.kkt_report(lambda x: x, best.x, eq=torch.square).failed == ("stationarity",)


@pytest.mark.parametrize("method", METHODS)
def test_contradictory_constraints_are_infeasible(method):
    apart = problem(lambda a, b: a**2 + b**2, None, lambda a, b: [a**2 + b**2 - 1, 3 - a])
    best = mc.minimize(init=[0.5, 0.5], **apart, method=method)
    assert best.status == "infeasible" and not best.converged and best.violation > 1


@pytest.mark.parametrize(
    "arguments",
    [
        problem(lambda a, b: a, lambda a, b: a**2 + b**2 + 1),
        problem(lambda a, b: a, lambda a, b: [a + b - 1, a + b - 2]),
        problem(lambda a, b: a, lambda a, b: a + b - 5, None, (0, 1)),
        problem(lambda a, b: b, None, lambda a, b: [a, 1 - a]),
    ],
)
def test_the_default_recognises_infeasibility(arguments):
    assert mc.minimize(init=[0.3, 0.7], **arguments).status == "infeasible"


@pytest.mark.parametrize("method", METHODS[:-1])
def test_an_unbounded_problem_says_so(method):
    ramp = problem(lambda a, b: -a - b, None, lambda a, b: a - b - 1)
    assert mc.minimize(init=[0, 0], **ramp, method=method).status == "unbounded"


@pytest.mark.parametrize(
    "arguments",
    [
        problem(lambda a, b: -a, lambda a, b: a - 2 * b - 1),
        problem(lambda a, b: -a, lambda a, b: b - a**2),
        problem(lambda a, b: -a * b, None, lambda a, b: 1 - a - b),
    ],
)
def test_the_default_recognises_unboundedness(arguments):
    assert mc.minimize(init=[1.0, 2.0], **arguments).status == "unbounded"


@pytest.mark.parametrize("method", METHODS)
def test_converged_implies_the_first_order_conditions_wherever_a_run_is_cut(method):
    starts = 3 * torch.randn(8, 2, dtype=torch.float64)
    for limit in (2, 6, 20):
        result = mc.minimize(init=starts, **DISC, method=method, max_iterations=limit)
        x, y = result.x[result.converged], result.multipliers.ineq[result.converged, :1]
        assert ((1 + 2 * y * x).abs() < 2e-6).all() and (((x**2).sum(-1) - 2).abs() < 3e-6).all()
        assert limit > 2 or not result.converged.all()


@pytest.mark.parametrize("method", METHODS)
def test_float32_is_solved_to_its_own_precision(method):
    best = mc.minimize(init=torch.tensor([2.0, 2.0]), **HS14, method=method)
    assert best.converged and best.x.dtype == best.multipliers.eq.dtype == torch.float32
    assert_close(best.x, torch.tensor([(ROOT7 - 1) / 2, (ROOT7 + 1) / 4]), atol=1e-4, rtol=0)


def test_constraints_may_be_a_list_of_functions_and_written_in_numpy():
    ineq = [lambda x: (x.numpy() ** 2).sum(-1) - 2, lambda x: -0.5 - x[..., :1]]
    best = mc.minimize(lambda x: x.sum(-1), [3, 0], ineq=ineq)
    assert best.converged and "multipliers.ineq" in repr(best)
    assert_close(best.x, tensor([-0.5, -ROOT7 / 2]))


def test_quadratic_programs_meet_their_optimality_conditions():
    def normal(*shape):
        return torch.randn(200, *shape, dtype=torch.float64)

    root, jac, ones = normal(4, 2), normal(6, 4), normal(4) * 0 + 1
    model = Model(root @ root.mT, normal(4), jac, normal(6), -ones, ones, ones, normal(6))
    is_eq, guess = torch.arange(6) < 2, torch.zeros(200, 10, dtype=torch.long)
    step, y, _ = solve_model(model, is_eq, 5 * ones[:, 0], guess)
    slope = model.grad + (model.hessian @ step[..., None] + jac.mT @ y[..., None])[..., 0]
    assert_close((step - slope).clamp(-1, 1), step)
    assert_close((y + model.linear_cons(step)).clamp(max=5).maximum(-5.0 * is_eq), y)


@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
def test_runs_on_the_gpu(method):
    starts = torch.tensor([[2.0, 2.0], [0.0, 0.0]], dtype=torch.float64, device="cuda")
    result = mc.minimize(init=starts, **HS14, method=method, record_path=True)
    assert result.converged.all() and result.x.is_cuda and result.path.is_cuda
    assert mc.optimize.kkt_report(x=result.x[0], **HS14).second_order == "sufficient"
