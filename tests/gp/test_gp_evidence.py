"""The likelihood estimate against answers that are known by other means."""

import itertools
import math

import numpy as np
import pytest
import torch
from gpytorch import kernels
from scipy import linalg, special

import torchmc as mc
from torchmc.gp._links import Logit, Probit

PAIRS = list(itertools.product(["logit", "probit"], ["laplace", "ep"]))
LINKS = {"logit": special.expit, "probit": special.ndtr}


def scaled_model(points, labels, variance, **options):
    covariance = kernels.ScaleKernel(kernels.RBFKernel()).double()
    covariance.outputscale = torch.tensor(variance, dtype=torch.float64)
    return mc.gp.GPClassification(points, labels, covariance, standardize=False, **options)


def rbf(points, length):
    return np.exp(-(np.subtract.outer(points, points) ** 2) / (2 * length**2))


def quadrature(gram, signs, link):
    nodes, weights = special.roots_hermitenorm(60)
    grid = np.array(list(np.ndindex(*[60] * len(signs))))
    latent = nodes[grid] @ np.linalg.cholesky(gram).T
    return (weights / weights.sum())[grid].prod(1) @ LINKS[link](signs * latent).prod(1)


def assert_unbiased(target, length, truth, count):
    estimates = target({"base_kernel.lengthscale": torch.full((count,), length)}).exp()
    error = estimates.std().item() / math.sqrt(count)
    assert error < 0.003 * truth
    assert abs(estimates.mean().item() - truth) < 4.5 * error + 1e-6 * truth


@pytest.mark.parametrize("num_draws", [1, 10])
@pytest.mark.parametrize(("link", "approximation"), PAIRS)
def test_matches_quadrature(link, approximation, num_draws):
    points, signs = np.array([0.0, 0.7, 2.0]), np.array([1, 1, -1])
    options = {"link": link, "approximation": approximation, "num_importance_draws": num_draws}
    target = scaled_model(points, signs, 2.0, **options)
    assert_unbiased(target, 1.0, quadrature(2 * rbf(points, 1.0), signs, link), 20_000)


@pytest.mark.parametrize("approximation", ["laplace", "ep"])
def test_two_points_of_one_class_match_the_orthant_formula(approximation):
    points = np.array([0.0, 1.0])
    target = scaled_model(points, [1, 1], 1.5, link="probit", approximation=approximation)
    gram = 1.5 * rbf(points, 2.0)
    correlation = gram[0, 1] / (gram[0, 0] + 1)
    assert_unbiased(target, 2.0, 0.25 + math.asin(correlation) / (2 * math.pi), 2000)


@pytest.mark.parametrize("count", [800, 801])
def test_matches_a_dense_cholesky_on_either_side_of_gpytorchs_switch(count):
    rng = np.random.default_rng(0)
    points = rng.uniform(-3, 3, 801)[:count]
    signs = np.sign(np.sin(points) + rng.logistic(size=801)[:count])
    gram = rbf(points, 1.0) * np.outer(points, points) * math.log(2) + 1e-9 * np.eye(count)
    mode = np.zeros(count)
    for _ in range(5):
        miss = special.expit(-signs * mode)
        root = np.sqrt(miss * (1 - miss))
        factor = linalg.cho_factor(np.eye(count) + np.outer(root, root) * gram)
        weights = root * linalg.cho_solve(factor, root * mode + signs * miss / root)
        mode = gram @ weights
    laplace = special.log_expit(signs * mode).sum() - weights @ mode / 2
    laplace -= np.log(np.diag(factor[0])).sum()

    # gpytorch would multiply these two through low-rank roots.
    covariance = kernels.RBFKernel() * kernels.LinearKernel()
    target = mc.gp.GPClassification(points, signs, covariance, standardize=False)
    # With so many points per length scale, Laplace's own answer is good to a few hundredths.
    assert target({"kernels.0.lengthscale": [1.0]}).item() == pytest.approx(laplace, abs=0.1)


def test_noise_on_glass():
    data, point = mc.gp.load_glass(whiten=True), {"lengthscale": torch.ones(9)}
    ep = mc.gp.GPClassification(*data, approximation="ep").estimator_noise(point, seed=0)
    laplace = mc.gp.GPClassification(*data).estimator_noise(point, seed=0)
    assert 0 < ep < 0.05
    assert 2 * ep < laplace < 0.15


def test_reported_noise_is_that_of_the_estimates_and_falls_with_more_draws():
    points = torch.linspace(-2, 2, 12)
    target = mc.gp.GPClassification(points, points > 0, approximation="ep")
    point = {"lengthscale": 1.0}
    noise = target.estimator_noise(point, num_repeats=400, seed=1)
    # The log of an sd from 400 normal values has standard error 0.035; these have heavier tails.
    assert noise == pytest.approx(target({"lengthscale": torch.ones(4000)}).std(), rel=0.25)
    fewer = target.estimator_noise(point, num_importance_draws=1600, num_repeats=400, seed=1)
    assert fewer == pytest.approx(noise / 4, rel=0.3)
    state = torch.get_rng_state()
    assert target.estimator_noise(point, seed=2) == target.estimator_noise(point, seed=2)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("link", "approximation"), PAIRS)
def test_a_proposal_does_not_depend_on_the_other_chains(link, approximation):
    points = torch.linspace(-2, 2, 15)
    target = mc.gp.GPClassification(points, points > 0, link=link, approximation=approximation)
    gram = target._gram({"lengthscale": torch.ones(1, 1, dtype=torch.float64)})
    alone = target._fit(gram, target._link)
    together = target._fit(torch.cat([gram, 1000 * gram]), target._link)
    torch.testing.assert_close(together.precision[:1], alone.precision, rtol=1e-10, atol=0)
    torch.testing.assert_close(together.mean[:1], alone.mean, rtol=1e-10, atol=0)


@pytest.mark.parametrize("approximation", ["laplace", "ep"])
def test_extreme_values_never_overstate_and_a_bad_chain_spoils_no_other(approximation):
    points = torch.linspace(-2, 2, 20)
    target = mc.gp.GPClassification(points, points > 0, approximation=approximation)
    lengths = torch.tensor([1e-8, math.nan, 1e8, 1.0], dtype=torch.float64)
    tiny, broken, huge, usual = target({"lengthscale": lengths}).tolist()
    assert tiny == pytest.approx(20 * math.log(0.5), abs=0.3)
    assert math.isnan(broken)
    assert huge < tiny < usual < 0


def test_a_tiny_length_scale_on_a_column_with_ties_splits_the_data_into_groups():
    inputs = torch.stack([torch.arange(40) % 3, torch.linspace(0, 1, 40)], 1).double()
    target = mc.gp.GPClassification(inputs, torch.arange(40) % 2)
    estimates = []
    for length in (0.05, 1e-9):
        torch.manual_seed(0)
        estimates.append(target({"lengthscale": [length, 1.0]}).item())
    assert estimates[0] == pytest.approx(estimates[1])


def test_an_indefinite_covariance_gives_nan():
    covariance = kernels.CosineKernel() * kernels.RBFKernel()
    covariance.kernels[0].period_length = 0.3
    target = mc.gp.GPClassification(torch.randn(30, 3), torch.arange(30) % 2, covariance)
    point = {"kernels.1.lengthscale": 5.0}
    assert target(point).isnan().all()
    with pytest.raises(ValueError, match="not positive definite"):
        target.estimator_noise(point)
    with pytest.raises(ValueError, match="not positive definite"):
        target.predict_proba(torch.zeros(1, 3), point)


@pytest.mark.parametrize("link", [Logit(), Probit()])
def test_link_formulas_match_autograd_and_quadrature(link):
    def check(function, slope, curvature):
        leaf = mean.clone().requires_grad_()
        (first,) = torch.autograd.grad(function(leaf).sum(), leaf, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), leaf)
        torch.testing.assert_close([slope, curvature], [first, -second], rtol=1e-3, atol=1e-4)

    mean = torch.linspace(-12, 12, 9, dtype=torch.float64)
    check(link.log_prob, *link.derivatives(mean))
    grid = torch.linspace(-12, 12, 4801, dtype=torch.float64)
    log_weights = (-grid.square() / 2).log_softmax(0)
    for sd in (0.1, 2.0, 30.0):

        def log_mass(centre, sd=sd):
            return (link.log_prob(centre[:, None] + sd * grid) + log_weights).logsumexp(1)

        value, *derivatives = link.average(mean, torch.full_like(mean, sd**2))
        torch.testing.assert_close(value, log_mass(mean), rtol=0, atol=1e-4)
        check(log_mass, *derivatives)
