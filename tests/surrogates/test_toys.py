import math

import pytest
import torch

import torchmc as mc
from torchmc import toys

PLANAR = [
    toys.Banana(twist=0.1, variance=9),
    toys.Flower(),
    toys.Flower(radius=2, amplitude=3, petals=3),
    toys.Funnel(scale=0.7),
    toys.Gaussian(scales=[0.5, 3]),
    toys.Mixture([[0, 0], [5, 1], [-3, 4]], weights=[1, 2, 5], scale=0.8),
]


@pytest.mark.parametrize("toy", PLANAR, ids=lambda toy: type(toy).__name__)
def test_normaliser_and_draws_agree_with_quadrature(toy):
    axis = torch.linspace(-25, 25, 1000, dtype=torch.float64)
    grid = torch.cartesian_prod(axis, axis)
    mass = (toy(grid) - toy.log_normalizer).exp() * (axis[1] - axis[0]) ** 2
    assert mass.sum().item() == pytest.approx(1, abs=1e-3)

    def features(x):
        return torch.column_stack([x, x.square(), x.prod(1), toy(x)])

    drawn = features(toy.sample(20_000, seed=0))
    error = (drawn.mean(0) - mass @ features(grid)) / drawn.std(0) * math.sqrt(len(drawn))
    assert error.abs().max() < 4.5


@pytest.mark.parametrize("make", [toys.Banana, toys.Flower, toys.Funnel, toys.Gaussian])
def test_draws_satisfy_steins_identity_in_five_dimensions(make):
    toy = make(5)
    draws = toy.sample(20_000, seed=0).requires_grad_()
    terms = -draws * torch.autograd.grad(toy(draws).sum(), draws)[0]
    assert ((terms.mean(0) - 1).abs() < 4.5 * terms.std(0) / math.sqrt(len(terms))).all()


def test_gaussian_reports_its_covariance():
    toy = toys.Gaussian(4)
    exact = torch.distributions.MultivariateNormal(torch.zeros(4).double(), toy.covariance)
    draws = toy.sample(5)
    torch.testing.assert_close(toy(draws) - toy.log_normalizer, exact.log_prob(draws))


@pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")
def test_a_toy_needs_no_init_and_names_a_wrong_one():
    options = {"num_warmup": 5, "num_samples": 6, "num_chains": 2, "progress": False}
    assert mc.sample(toys.Funnel(3), mc.RandomWalk(), **options).samples.shape == (2, 6, 3)
    with pytest.raises(ValueError, match="must be 3 long"):
        mc.sample(toys.Funnel(3), mc.RandomWalk(), init=[0.0, 0.0], **options)


@pytest.mark.parametrize("make", [toys.Flower, toys.Gaussian, toys.Mixture])
def test_draws_follow_the_dtype(make):
    assert make().sample(3).dtype == torch.float64
    assert make().float().sample(3).dtype == torch.float32


def test_only_the_toys_themselves_are_public():
    assert toys.__all__ == ["Banana", "Flower", "Funnel", "Gaussian", "Mixture"]
    assert not hasattr(toys, "Toy")
