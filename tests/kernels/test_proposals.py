"""Users' own proposals, the random walk and the independence sampler."""

import pyro.distributions
import pytest
import torch
from kernels import zoo
from torch import distributions as dist

import torchmc as mc

NORMAL = dist.Normal(0.0, 1.0)


def at_origin(count, dim):
    zero = torch.zeros(count, dtype=torch.float64)
    return mc.State(zero.new_zeros(count, dim), zero, zero, zero + 1)


def lopsided(state):
    return dist.Uniform(state.position - 1, state.position + 2)


def shifted(state):
    """Torch declares all real numbers as the support of this one."""
    shift = dist.AffineTransform(state.position - 1, 1.0)
    return dist.TransformedDistribution(dist.Exponential(torch.ones_like(state.position)), shift)


@pytest.mark.parametrize("proposal", [lopsided, shifted])
def test_a_move_that_cannot_be_reversed_is_rejected(proposal):
    chains = zoo.run(NORMAL, mc.MetropolisHastings(proposal), num_warmup=0, num_chains=256)
    assert chains.samples.diff().max() <= 1
    zoo.assert_means(zoo.moments(chains.samples, 0, 1), 0.0, most_error=0.06)


def test_a_proposal_never_sees_a_point_of_zero_density():
    def exponential(x):
        return torch.where(x > 0, -x, -torch.inf)

    kernel = mc.MetropolisHastings(lambda s: dist.Normal(s.position, s.position.sqrt()))
    starts = dist.Exponential(1.0).sample([256])
    chains = zoo.run(exponential, kernel, starts=starts, num_chains=256, num_warmup=0)
    zoo.assert_means(chains.samples, 1.0, most_error=0.05)


def test_a_subclass_may_read_the_gradient():
    class Langevin(mc.MetropolisHastings):
        needs_grad = True

        def proposal(self, state):
            return dist.Normal(state.position + 0.5 * state.grad, 1.0)

    chains = zoo.run(NORMAL, Langevin(), num_warmup=0)
    assert chains.accepted.double().mean() > 0.85  # a walk with these steps accepts 0.70
    zoo.assert_means(zoo.moments(chains.samples, 0, 1), 0.0, most_error=0.04)


@pytest.mark.parametrize(("steps", "kurtosis"), [("gaussian", 3.0), ("uniform", 1.8)])
def test_the_step_size_is_a_standard_deviation(steps, kurtosis):
    proposal = mc.RandomWalk(step_size=[0.5, 2], step_distribution=steps).proposal(
        at_origin(20_000, 2)
    )
    white = proposal.sample() / torch.tensor([0.5, 2])
    assert zoo.worst_z(torch.cat([white, white**2 - 1, white**4 - kurtosis], 1)) < zoo.Z


def test_a_given_step_size_is_not_tuned():
    chains = zoo.run(NORMAL, mc.RandomWalk(step_size=0.01), num_chains=2, num_samples=1)
    assert chains.kernel.proposal(at_origin(1, 1)).stddev.item() == pytest.approx(0.01)


def test_the_target_as_its_own_proposal_is_always_accepted():
    prior = {"mix": dist.Dirichlet(torch.tensor([2.0, 3.0, 4.0])), "sd": dist.Gamma(3.0, 1.0)}
    chains = zoo.run(mc.Target(prior=prior).double(), mc.Independent(prior), num_warmup=0)
    assert chains.accepted.all()


def test_independent_draws_outside_the_support_are_rejected():
    chains = zoo.run(dist.Beta(2.0, 3.0), mc.Independent(dist.Normal(0.4, 0.5)), num_warmup=0)
    zoo.assert_means(zoo.moments(chains.samples, 0.4, 0.04), 0.0, most_error=0.05)


def test_independent_proposes_discrete_values():
    target = mc.Target(lambda n: n * torch.tensor(0.5).log(), dist.Poisson(6.0))
    chains = zoo.run(target, mc.Independent(dist.Geometric(0.25)), num_warmup=20)
    zoo.assert_means(zoo.moments(chains.samples, 3, 3), 0.0, most_error=0.05)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mc.MetropolisHastings(NORMAL), "use Independent"),
        (lambda: mc.MetropolisHastings(pyro.distributions.Normal(0, 1)), "use Independent"),
        (lambda: mc.MetropolisHastings(lambda s: s.position), "not a draw from one"),
        (lambda: mc.MetropolisHastings(lambda s: NORMAL), "one position per chain"),
        (lambda: mc.Independent(lambda s: NORMAL), "use MetropolisHastings"),
        (lambda: mc.Independent(dist.Uniform(5.0, 6.0)), "covers the target's support"),
        (lambda: mc.Independent(NORMAL.expand([3])), "draws shape"),
        (lambda: mc.Independent(dist.Poisson(1.0)), "is continuous"),
        (lambda: mc.RandomWalk(step_size=-1), "positive"),
        (lambda: mc.RandomWalk(step_size=[1, 2]), "one for each"),
        (lambda: mc.RandomWalk(step_distribution="levy"), "choose one of"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        zoo.run(NORMAL, make())
