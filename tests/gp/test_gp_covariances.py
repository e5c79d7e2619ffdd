"""gpytorch covariances, and the priors registered on them."""

import copy
import math
import pickle

import pytest
import torch
from gpytorch import constraints, kernels, priors
from scipy import stats

import torchmc as mc

INPUTS = torch.randn(7, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
LABELS = [0, 1, 1, 0, 1, 0, 0]


def build(covariance):
    return mc.gp.GPClassification(INPUTS, LABELS, covariance, standardize=False)


def gamma():
    return priors.GammaPrior(3.0, 2.0)


def matern(nu, **options):
    return kernels.MaternKernel(nu, lengthscale_prior=gamma(), **options)


def with_prior(prior, on="lengthscale", **options):
    covariance = kernels.RBFKernel(**options)
    covariance.register_prior("prior", prior, on)
    return covariance


def shared():
    part = matern(1.5)
    return part + kernels.ScaleKernel(part, outputscale_prior=gamma())


class OneAtATime(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **_):
        return torch.exp(-torch.cdist(x1, x2) / self.lengthscale.flatten()[0])


COVARIANCES = {
    "ard": lambda: kernels.RBFKernel(ard_num_dims=3),
    "matern": lambda: matern(0.5),
    "scaled": lambda: kernels.ScaleKernel(matern(2.5, ard_num_dims=3), outputscale_prior=gamma()),
    "sum": lambda: matern(1.5, active_dims=[0]) + kernels.LinearKernel(variance_prior=gamma()),
    "product": lambda: kernels.ScaleKernel(
        matern(2.5, active_dims=[2, 1], ard_num_dims=2) * kernels.PolynomialKernel(2)
    ),
    "columns": lambda: kernels.ScaleKernel(matern(1.5, active_dims=[1])),
    "periodic": lambda: kernels.PeriodicKernel(period_length_prior=gamma()),
    "rational": lambda: kernels.RQKernel() + kernels.ConstantKernel(),
    "features": lambda: kernels.RFFKernel(8, num_dims=3),
    "bounded": lambda: matern(2.5, lengthscale_constraint=constraints.Interval(0.5, 2.0)),
    "shared": shared,
    "custom": OneAtATime,
}


@pytest.mark.parametrize("name", COVARIANCES)
def test_each_chain_gets_gpytorchs_own_matrix(name):
    covariance = COVARIANCES[name]().double()
    before = copy.deepcopy(covariance.state_dict())
    target = build(covariance)
    values = {key: prior.sample((4,)) for key, prior in target.prior.items()}
    gram = target._covariance.gram(values, INPUTS)
    cross = target._covariance.between(values, INPUTS, INPUTS + 1)
    assert target._covariance._batches == (name != "custom")
    assert target(values).isfinite().all()
    torch.testing.assert_close(covariance.state_dict(), before)
    for chain in range(4):
        covariance.initialize(**{key: value[chain] for key, value in values.items()})
        # Between two different sets of points gpytorch makes no approximation.
        expected = covariance(INPUTS, torch.cat([INPUTS, INPUTS + 1])).to_dense()
        found = torch.cat([gram[chain], cross[chain]], 1)
        torch.testing.assert_close(found, expected, rtol=2e-6, atol=1e-7)


def test_names_and_shapes():
    shapes = {k: list(p.event_shape) for k, p in build(COVARIANCES["scaled"]()).prior.items()}
    assert shapes == {"outputscale": [], "base_kernel.lengthscale": [3]}
    assert list(build(COVARIANCES["product"]()).prior) == ["base_kernel.kernels.0.lengthscale"]


def test_the_default_prior_is_on_the_log_of_the_squared_length_scale():
    lengths = torch.tensor([[0.1, 1.0, 30.0]], dtype=torch.float64)
    theta = 2 * lengths.log()
    expected = stats.norm(0, math.sqrt(5)).logpdf(theta).sum() + (2 / lengths).log().sum()
    assert build(None).prior["lengthscale"].log_prob(lengths).item() == pytest.approx(expected)


def interval():
    return {"lengthscale_constraint": constraints.Interval(0.5, 2.0)}


# Each with its distribution function, where there is a simple one.
PRIORS = {
    "lognormal": (lambda: with_prior(priors.LogNormalPrior(0.0, 0.5)), stats.lognorm(0.5).cdf),
    "halfcauchy": (lambda: with_prior(priors.HalfCauchyPrior(2.0)), stats.halfcauchy(0, 2).cdf),
    "uniform": (lambda: with_prior(priors.UniformPrior(1.0, 3.0)), stats.uniform(1, 2).cdf),
    "normal": (lambda: with_prior(priors.NormalPrior(0.0, 1.0)), stats.halfnorm().cdf),
    "cut": (
        lambda: with_prior(priors.UniformPrior(1.0, 3.0), **interval()),
        stats.uniform(1, 1).cdf,
    ),
    "box": (lambda: with_prior(priors.SmoothedBoxPrior(-1.0, 2.0)), stats.uniform(0, 2.0125).cdf),
    "log": (
        lambda: with_prior(priors.NormalPrior(0.0, 0.5, transform=torch.log)),
        stats.lognorm(0.5).cdf,
    ),
    "square": (
        lambda: with_prior(gamma(), lambda module: module.lengthscale**2),
        lambda x: stats.gamma(3, scale=0.5).cdf(x**2),
    ),
    "raw": (
        lambda: with_prior(priors.NormalPrior(0.0, 1.0), "raw_lengthscale"),
        lambda x: stats.norm.cdf(torch.as_tensor(x).expm1().log()),
    ),
    "raw_interval": (
        lambda: with_prior(priors.NormalPrior(0.0, 1.0), "raw_lengthscale", **interval()),
        lambda x: stats.norm.cdf(torch.as_tensor((x - 0.5) / 1.5).logit(eps=1e-15)),
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_priors_are_normalised_densities_of_the_constrained_value(name):
    make, cdf = PRIORS[name]
    prior = build(make()).prior["lengthscale"]
    draws = prior.sample((3000,))
    assert prior.support.check(draws).all()
    assert stats.kstest(draws[:, 0], cdf).pvalue > 1e-4
    grid = torch.linspace(1.1, 1.9, 200, dtype=torch.float64)
    mass = torch.trapezoid(prior.log_prob(grid[:, None]).exp(), grid)
    assert mass.item() == pytest.approx(cdf(1.9) - cdf(1.1), rel=0.01)


def test_a_prior_may_differ_between_columns_or_tie_them():
    locations = torch.tensor([1.0, 5.0, 9.0])
    for prior in (
        priors.NormalPrior(locations, 0.1),
        priors.MultivariateNormalPrior(locations, 0.01 * torch.eye(3)),
    ):
        found = build(with_prior(prior, ard_num_dims=3)).prior["lengthscale"]
        torch.testing.assert_close(
            found.sample((100,)).mean(0).float(), locations, atol=0.05, rtol=0
        )
        expected = 3 * stats.norm(0, 0.1).logpdf(0)
        assert found.log_prob(locations.double()).item() == pytest.approx(expected, abs=1e-5)


def test_a_model_pickles_even_if_its_priors_were_registered_with_closures():
    target = build(PRIORS["square"][0]())
    estimates = []
    for model in (target, pickle.loads(pickle.dumps(target)), copy.deepcopy(target)):
        torch.manual_seed(0)
        estimates.append(model({"lengthscale": [1.3]}).item())
    assert len(set(estimates)) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kernels.RBFKernel, "not a gpytorch kernel"),
        (lambda: kernels.RBFKernel(ard_num_dims=2), "ard_num_dims=2.*3 input columns"),
        (lambda: kernels.RBFKernel(batch_shape=torch.Size([2])), "batch_shape"),
        (kernels.RBFKernelGrad, "one output per input"),
        (kernels.LinearKernel, "nothing to sample.*variance"),
        (lambda: with_prior(gamma(), lengthscale_prior=gamma()), "two priors"),
        (lambda: with_prior(gamma(), lambda module: module.lengthscale.sin()), "not on one"),
        (lambda: with_prior(priors.UniformPrior(3.0, 4.0), **interval()), "almost no mass"),
        (lambda: with_prior(priors.NormalPrior(torch.ones(2), 1.0)), "does not fit"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(make())
