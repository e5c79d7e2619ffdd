"""The estimators as users meet them: default tuning, chains, units, sizes and bad input."""

import io
import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from torchmc import toys
from torchmc.surrogates import Finite, Full, Lite, Nystrom

ESTIMATORS = [Lite, Finite, Nystrom, Full]
GIVEN = {"bandwidth": 2.0, "ridge": 1e-3}


def relative_error(surrogate, target):
    """The mean squared error of the gradient, where a gradient of zero scores 1."""
    points = target.sample(2000, seed=1).requires_grad_()
    (exact,) = torch.autograd.grad(target(points).sum(), points)
    return (surrogate.gradient(points.detach()) - exact).square().sum() / exact.square().sum()


def metropolis_history(length, step):
    rng, x, rows = np.random.default_rng(0), np.zeros(2), []
    for _ in range(length):
        y = x + step * rng.normal(size=2)
        x = y if math.log(rng.random()) < (x @ x - y @ y) / 2 else x
        rows.append(x)
    return np.array(rows)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_defaults_learn_a_curved_gradient(estimator):
    # The best Gaussian scores 0.94 here.
    target = toys.Banana()
    assert relative_error(estimator().fit(target.sample(1000, seed=0)), target) < 0.2


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_cross_validation_survives_repeated_states(estimator):
    history = metropolis_history(1500, step=4.0)
    assert len(np.unique(history, axis=0)) < 200
    fit = estimator().fit(history)
    assert fit.bandwidth > 0.5
    assert relative_error(fit, toys.Gaussian(scales=1.0)) < 0.3


def test_either_setting_can_be_given_alone_and_a_refit_tunes_afresh():
    wide, narrow = torch.randn(150, 2), toys.Mixture().sample(150)
    assert Lite(bandwidth=0.9).fit(wide).bandwidth == 0.9
    assert Lite(ridge=0.01).fit(wide).ridge == 0.01
    assert_close(Lite().fit(wide).fit(narrow).gradient(narrow), Lite().fit(narrow).gradient(narrow))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_results_follow_a_change_of_units(estimator):
    points = toys.Gaussian(3).sample(100)
    units = points.new_tensor([1e-6, 1.0, 1e6])
    moved = (points + 100) * units
    plain, scaled = estimator(**GIVEN).fit(points), estimator(**GIVEN).fit(moved)
    assert_close(scaled.gradient(moved) * units, plain.gradient(points), atol=1e-3, rtol=0)


def test_far_from_the_points_lite_is_flat_unless_it_has_a_base():
    points, far = torch.randn(200, 2), torch.tensor([100.0, 0.0])
    assert Lite(**GIVEN).fit(points).gradient(far).abs().max() < 1e-20
    assert Lite(base="gaussian", **GIVEN).fit(points).gradient(far)[0] < -50


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, np.asarray, pd.DataFrame, torch.clone])
def test_other_containers_give_the_same_fit(convert):
    points = torch.randn(50, 2)
    expected = Lite(**GIVEN).fit(points.double()).gradient(points.double())
    found = Lite(**GIVEN).fit(convert(points)).gradient(convert(points))
    assert_close(found.float(), expected.float())


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x[:, :1],
        lambda x: x * torch.tensor([1, 0, 1]) + 0.1,
        lambda x: x[:, [0, 0, 1]],
        lambda x: x.view(5, 12),
    ],
    ids=["one column", "constant column", "repeated column", "wider than long"],
)
def test_degenerate_points_give_a_finite_fit(estimator, make):
    points = make(torch.randn(20, 3).double())
    fit = estimator(num_features=30) if estimator is Finite else estimator()
    assert fit.fit(points).gradient(points).isfinite().all()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_stuck_chain_warns(estimator):
    with pytest.warns(RuntimeWarning, match="1 distinct"):
        fit = estimator().fit(torch.ones(30, 2))
    assert fit.gradient([1.5, 1.0]).isfinite().all()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_fit_round_trips_through_a_state_dict(estimator):
    points, file = torch.randn(30, 2), io.BytesIO()
    fit = estimator(bandwidth=1.5).fit(points)
    torch.save(fit.state_dict(), file)
    file.seek(0)
    loaded = estimator()
    loaded.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(loaded.gradient(points), fit.gradient(points))


def test_fitting_leaves_the_random_stream_alone():
    points = torch.randn(30, 2)
    before = torch.get_rng_state()
    Finite(covariance="rational_quadratic", **GIVEN).fit(points)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_long_history_is_thinned_across_interleaved_chains():
    chains = torch.randn(10_000, 4, 2) + 10 * torch.arange(4.0)[:, None]
    fit = Full(num_points=100, whiten=False, **GIVEN).fit(chains.flatten(0, 1))
    homes = ((fit._points + fit._mean).mean(1) / 10).round().long()
    assert len(homes) == 100 and homes.bincount(minlength=4).min() >= 10


@pytest.mark.parametrize(
    ("estimator", "remedy"),
    [
        (Full(num_points=10**6), "Nystrom or Lite"),
        (Nystrom(num_centers=10**6), "use Lite"),
        (Finite(num_features=10**7), "use Lite"),
        (Lite(num_centers=10**6), "Lower num_centers"),
        (Lite(num_centers=10**6, solver="cholesky"), "Lower num_centers"),
    ],
)
def test_a_size_beyond_memory_is_refused(estimator, remedy):
    with pytest.raises(MemoryError, match=remedy):
        estimator.fit(torch.zeros(10**6, 2))


@pytest.mark.parametrize(
    "options", [{"ridge": -1}, {"covariance": "rbf"}, {"num_centers": 0}, {"solver": "lu"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Lite(**options)


def test_a_bad_update_leaves_the_fit_alone():
    finite = Finite(num_features=20, **GIVEN)
    with pytest.raises(RuntimeError, match="fit before update"):
        finite.update([0.0, 0.0])
    before = finite.fit(torch.randn(30, 2)).gradient([1.0, 0.0])
    for point, weight in ([math.nan, 0.0], 1), ([0.0, 0.0], -1), ([0.0], 1):
        with pytest.raises(ValueError, match=r"points|weights"):
            finite.update(point, weights=weight)
    assert torch.equal(finite.gradient([1.0, 0.0]), before)


@pytest.mark.cuda
@pytest.mark.parametrize("estimator", [*ESTIMATORS, lambda: Lite(solver="cg", **GIVEN)])
def test_the_gpu_agrees_with_the_cpu(estimator):
    points = toys.Banana(3).sample(300)
    found = estimator().fit(points.cuda()).gradient(points.cuda())
    assert found.is_cuda
    assert_close(found.cpu(), estimator().fit(points).gradient(points), atol=1e-3, rtol=1e-3)
