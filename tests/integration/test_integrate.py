import math

import numpy as np
import pytest
import torch
from torch import distributions as dist
from torch.testing import assert_close

import torchmc as mc

METHODS = ["sobol", "monte_carlo"]
CUBE = ([0, 0, 0], [1, 1, 1])
pytestmark = pytest.mark.filterwarnings("error::torchmc.SamplingWarning")


def growth(x):
    return x.sum(-1).exp()


@pytest.mark.parametrize("centre", [3e3, 3e5])
def test_a_peak_that_one_point_or_none_has_met_gets_a_warning(centre):
    with pytest.warns(mc.SamplingWarning, match="far outside its stated error"):
        mc.integrate(lambda x: (-((x[:, 0] - centre) ** 2)).exp(), bounds=([0], [math.inf]), seed=0)


def assert_covers(result, exact, precision):
    lower, upper = result.interval(0.9999)
    exact = torch.as_tensor(exact, dtype=torch.float64)
    assert result.value.shape == exact.shape
    assert ((lower <= exact) & (exact <= upper)).all() and (result.error < precision).all()


@pytest.mark.parametrize("method", METHODS)
def test_error_bars_cover_at_their_stated_rate(method):
    runs = 300
    results = [
        mc.integrate(lambda x: x.sum(-1) < 1, bounds=CUBE, num_points=512, method=method, seed=seed)
        for seed in range(runs)
    ]
    misses = torch.stack([(r.value - 1 / 6).abs() for r in results])
    for level, widths in (
        (0.954, [2 * r.error for r in results]),
        (0.6, [r.interval(0.6)[1] - r.value for r in results]),
    ):
        rate = (misses <= torch.stack(widths)).double().mean()
        assert abs(rate - level) < 3.5 * math.sqrt(level * (1 - level) / runs)


def test_sobol_points_beat_independent_ones_on_a_smooth_integrand():
    sobol, plain = (mc.integrate(growth, bounds=CUBE, method=m, seed=0) for m in METHODS)
    assert_covers(plain, (math.e - 1) ** 3, 0.02)
    assert_covers(sobol, (math.e - 1) ** 3, plain.error / 100)


@pytest.mark.parametrize("method", METHODS)
def test_chunks_bound_the_memory_and_leave_the_result_alone(method):
    sizes = []

    def f(x):
        sizes.append(len(x))
        return growth(x) + 1e6

    options = {"bounds": CUBE, "num_points": 3000, "method": method, "seed": 0}
    small = mc.integrate(f, chunk_size=100, **options)
    assert max(sizes) == 100 and sum(sizes) == small.num_points and 2666 < small.num_points <= 3000
    whole = mc.integrate(f, **options)
    assert_close((small.value, small.error), (whole.value, whole.error), rtol=1e-6, atol=0)


def test_integrands_may_be_arrays():
    result = mc.integrate(lambda x: x[:, None] * x[..., None], bounds=([0, -1], [2, 1]), seed=0)
    assert_covers(result, [[16 / 3, 0], [0, 4 / 3]], 1e-3)
    assert repr(result).count("±") == 4


def test_hit_or_miss_volume():
    ball = mc.integrate(lambda x: x.norm(dim=-1) < 1, bounds=([-1] * 3, 1), seed=0)
    assert_covers(ball, 4 * math.pi / 3, 0.01)
    speck = mc.integrate(lambda x: x.norm(dim=-1) < 1e-4, bounds=([-1] * 3, 1), seed=0)
    assert speck.value == 0 and speck.error > 0


def test_bounds_may_be_infinite():
    bounds = ([-math.inf, 1, -math.inf, 0], [math.inf, math.inf, 0, 1])
    result = mc.integrate(lambda x: (-x.abs().sum(-1)).exp(), bounds=bounds, seed=0)
    assert_covers(result, 2 / math.e * (1 - 1 / math.e), 1e-3)


@pytest.mark.parametrize(
    ("law", "method"),
    [
        (dist.Normal(1.0, 2.0), "sobol"),
        (dist.Independent(dist.LogNormal(torch.zeros(2), 0.5), 1), "sobol"),
        (dist.MultivariateNormal(torch.ones(2), torch.tensor([[1, 0.8], [0.8, 2]])), "sobol"),
        (dist.Gamma(3.0, 2.0), "monte_carlo"),
        (dist.Dirichlet(torch.ones(3)), "monte_carlo"),
        (dist.Poisson(3.0), "monte_carlo"),
    ],
)
def test_expectations(law, method):
    result = mc.integrate(torch.square, distribution=law, seed=0)
    assert result.method == method and result.value.dtype == torch.float32
    assert_covers(result, law.variance + law.mean**2, 0.1)


def test_takes_numpy_and_follows_the_dtype_of_the_bounds():
    result = mc.integrate(lambda x: np.sin(x.numpy()[:, 0]), bounds=(0, np.pi), seed=0)
    assert_covers(result, 2, 1e-5)
    single = mc.integrate(lambda x: (1 - x[:, 0]).log(), bounds=(torch.zeros(1), 1), seed=0)
    assert single.value.dtype == torch.float32
    assert_covers(single, -1, 1e-3)


def test_a_seed_repeats_the_estimate_and_spares_the_global_stream():
    before = torch.get_rng_state()
    a, b, c = (mc.integrate(growth, bounds=CUBE, num_points=64, seed=s).value for s in (1, 1, 2))
    assert a == b != c and torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (growth, {}, "either bounds"),
        (lambda x: (x - 0.5).log(), {"bounds": CUBE}, "nan"),
        (lambda x: x.sum(), {"bounds": CUBE}, "row per point"),
        (growth, {"bounds": (1, 0)}, "no room"),
        (growth, {"bounds": CUBE, "num_points": 3}, "too small"),
        (torch.square, {"distribution": dist.Poisson(3.0), "method": "sobol"}, "inverse CDF"),
    ],
)
def test_mistakes_are_named(f, options, message):
    with pytest.raises(ValueError, match=message):
        mc.integrate(f, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
def test_runs_on_the_gpu(method):
    result = mc.integrate(growth, bounds=(torch.zeros(3, device="cuda"), 1), method=method, seed=0)
    assert result.value.is_cuda and abs(result.value - (math.e - 1) ** 3) < 6 * result.error
