"""The estimators against the authors' outputs, and against automatic differentiation."""

import math

import pytest
import torch
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close

from torchmc.surrogates import Finite, Full, Lite, Nystrom
from torchmc.surrogates._cross_validation import folds
from torchmc.surrogates._points import Sample
from torchmc.surrogates._radial import Radial

COVARIANCES = ["gaussian", "rational_quadratic"]
BASES = ["flat", "gaussian"]


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def options(reference, ridge=None):
    bandwidth = math.sqrt(reference["sigma"] / 2)
    return {"bandwidth": bandwidth, "ridge": ridge or reference["lmbda"], "whiten": False}


def check(surrogate, reference, expected, atol=1e-8):
    surrogate.fit(reference["X"])
    for name, values in expected.items():
        assert_close(
            getattr(surrogate, name)(reference["queries"]), tensor(values), atol=atol, rtol=0
        )


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
@pytest.mark.parametrize("penalty", ["coefficients", "both", "rkhs"])
def test_lite_matches_the_authors(reference, penalty, solver):
    ridge = 4 * reference["lmbda"] / (len(reference["X"]) * reference["sigma"] ** 2)
    lite = Lite(penalty=penalty, solver=solver, **options(reference, ridge))
    check(lite, reference, reference["lite"][penalty], 1e-6 if solver == "cg" else 1e-8)


def test_finite_matches_the_authors(reference):
    finite = Finite(num_features=6, **options(reference))
    omega = tensor(reference["omega"]).T
    phase = tensor(reference["phase"]) + omega @ tensor(reference["X"]).mean(0)
    basis = torch.column_stack([omega * finite.bandwidth, phase])
    finite._choose_basis = lambda points, size: (basis, None)
    check(finite, reference, reference["finite"])


def test_full_matches_the_authors(reference):
    check(Full(**options(reference)), reference, reference["full"])


def test_nystrom_matches_the_closed_form(reference):
    nystrom = Nystrom(**options(reference))
    nystrom._choose_basis = lambda points, size: (points[:5], None)
    check(nystrom, reference, reference["nystrom"])


def losses(surrogate, points):
    """The score-matching loss at each point, from the log density alone."""
    slope = grad(surrogate.log_density)
    curvature = vmap(jacrev(slope))(points).diagonal(dim1=1, dim2=2).sum(1)
    return curvature + 0.5 * vmap(slope)(points).square().sum(1)


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("covariance", COVARIANCES)
@pytest.mark.parametrize("estimator", [Lite, Finite, Nystrom, Full])
def test_gradient_is_that_of_the_log_density(estimator, covariance, base):
    points = torch.randn(40, 3).double() @ torch.randn(3, 3).double() + 5
    fit = estimator(bandwidth=1.3, ridge=0.01, covariance=covariance, base=base).fit(points)
    queries = points[:6] + 0.1
    assert_close(fit.gradient(queries), vmap(grad(fit.log_density))(queries))


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("covariance", COVARIANCES)
@pytest.mark.parametrize(
    ("estimator", "size"),
    [(Lite, {"num_centers": 7}), (Finite, {"num_features": 9}), (Nystrom, {"num_centers": 4})],
)
def test_the_fit_is_stationary_for_the_penalised_loss(estimator, size, covariance, base):
    points = torch.randn(15, 3).double().repeat_interleave(torch.randint(1, 4, (15,)), 0)
    fit = estimator(
        bandwidth=1.3, ridge=0.01, covariance=covariance, base=base, whiten=False, **size
    ).fit(points)
    coefficients = fit._coefficients.requires_grad_()
    penalty = coefficients @ fit._penalty(fit._basis, fit._radial) @ coefficients
    (losses(fit, points).mean() + 0.005 * penalty).backward()
    assert coefficients.grad.abs().max() < 1e-10 < coefficients.abs().max()


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("covariance", COVARIANCES)
def test_full_is_its_own_representer(covariance, base):
    # Stationarity in the RKHS: ridge * f(y) = -mean[laplacian k(x, y) + score(x) . grad k(x, y)].
    points = torch.randn(10, 3).double().repeat_interleave(torch.randint(1, 4, (10,)), 0)
    points -= points.mean(0)
    fit = Full(bandwidth=1.3, ridge=0.01, covariance=covariance, base=base, whiten=False)
    fit.fit(points)
    y = torch.randn(3).double()

    def k(x):
        s = (x - y).square().sum() / (2 * 1.3**2)
        return torch.exp(-s) if covariance == "gaussian" else (1 + s / 2) ** -2

    terms = vmap(jacrev(grad(k)))(points).diagonal(dim1=1, dim2=2)
    terms = terms + fit.gradient(points) * vmap(grad(k))(points)
    f = fit.log_density(y) + (base == "gaussian") * 0.5 * y.square().sum()
    assert_close(0.01 * f, -terms.sum(1).mean())


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("estimator", [Lite, Nystrom, Full])
def test_cross_validation_equals_refitting_without_the_fold(estimator, base):
    points = torch.randn(4, 5, 2).double()
    points = (points - points.mean(1, keepdim=True)).flatten(0, 1)
    fit = estimator(bandwidth=1.3, ridge=0.01, base=base, whiten=False)
    trial = fit._trial(Sample(points, points.new_full((20,), 0.05)), Radial(1.3), 20)
    for fold, loss in zip(folds(20), trial.losses[:, 0], strict=True):
        fit.fit(torch.cat([points[: fold.start], points[fold.stop :]]))
        of_base = (0.5 * points[fold].square().sum(1) - 2) * (base == "gaussian")
        # The search leaves its jitter in, which shows where the system is nearly singular.
        assert_close(loss, (losses(fit, points[fold]) - of_base).sum() / 20, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("covariance", "shape"), [("gaussian", None), ("rational_quadratic", 0.6)])
def test_random_features_reproduce_the_covariance(covariance, shape):
    count, radial = 100_000, Radial(0.7, shape)
    finite = Finite(num_features=count, covariance=covariance, shape=0.6)
    points = 0.5 * torch.randn(6, 3).double()
    features = finite._angles(finite._choose_basis(points, count)[0], points, radial)[1].cos()
    expected = radial.derivative(torch.cdist(points, points).square())
    # Each term has a variance of at most 1.
    assert_close(2 * features @ features.T / count, expected, atol=4.5 / count**0.5, rtol=0)


@pytest.mark.parametrize("penalty", ["coefficients", "both", "rkhs"])
def test_conjugate_gradients_agree_with_the_direct_solve(penalty, monkeypatch):
    monkeypatch.setattr("torchmc.surrogates._lite._PRECONDITIONER_RANK", 40)
    points = torch.randn(1200, 4).double()
    direct, iterative = (
        Lite(num_centers=200, bandwidth=1.0, ridge=1e-4, penalty=penalty, solver=solver).fit(points)
        for solver in ("cholesky", "cg")
    )
    exact = direct.gradient(points)
    assert (iterative.gradient(points) - exact).norm() < 0.005 * exact.norm()


@pytest.mark.parametrize("base", BASES)
def test_online_updates_equal_a_batch_fit(base):
    first, later = torch.randn(50, 2).double(), torch.randn(60, 2).double()
    weights = torch.randint(0, 3, (60,))
    later += first.mean(0) - weights.double() @ later / weights.sum()
    shared = {"num_features": 40, "bandwidth": 1.0, "whiten": False, "base": base}
    online = Finite(ridge=1e-4, **shared).fit(first).update(later[:25], weights=weights[:25])
    for point, weight in zip(later[25:], weights[25:], strict=True):
        online.update(point, weights=weight)
    assert online._drift > 0
    everything = torch.cat([first, later.repeat_interleave(weights, 0)])
    batch = Finite(ridge=1e-4 * 50 / len(everything), **shared).fit(everything)
    assert online.ridge == pytest.approx(batch.ridge)
    assert_close(online.gradient(later), batch.gradient(later))
