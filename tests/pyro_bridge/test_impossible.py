"""Models that torch and Pyro would score without complaint, and wrongly."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

import torchmc as mc


def test_a_beta_with_negative_concentrations_has_no_mass():
    def model():
        mean = pyro.sample("mean", dist.Uniform(0.0, 1.0))
        sd = pyro.sample("sd", dist.Uniform(0.0, 0.5))
        total = mean * (1 - mean) / sd**2 - 1
        with pyro.plate("data", 3):
            law = dist.Beta(mean * total, (1 - mean) * total)
            pyro.sample("y", law, obs=torch.tensor([0.95, 0.6, 0.85]))

    draws = mc.importance_sample(mc.PyroTarget(model), num_particles=20_000, seed=0)
    impossible = draws.expectation(lambda v: v["sd"] ** 2 >= v["mean"] * (1 - v["mean"]))
    row = draws.summary()["mean"]
    assert impossible == 0
    assert abs(row["mean"] - 0.717) < 4 * row["sd"] / math.sqrt(draws.ess)


@pytest.mark.parametrize(
    "site",
    [
        lambda p: pyro.sample("y", dist.Bernoulli(p), obs=torch.tensor(1.0)),
        lambda p: pyro.sample("y", dist.Bernoulli(float(p)), obs=torch.tensor(1.0)),
        lambda p: pyro.sample("z", dist.Categorical(torch.stack([p, 1 - p]))),
        lambda p: pyro.sample("y", dist.Binomial(3, p).expand([2]).to_event(), obs=torch.ones(2)),
        lambda p: pyro.sample(
            "y",
            dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Geometric(p.expand(2))),
            obs=torch.tensor(0.0),
        ),
    ],
)
def test_a_probability_above_one_has_no_mass(site):
    target = mc.PyroTarget(lambda: site(pyro.sample("p", dist.Normal(0.0, 1.0))))
    space = target._space({"p": 0.5})
    total = sum(space.densities(torch.tensor([[0.5], [1.5]])))
    assert total[0].isfinite() and not total[1] > -math.inf


def switches(use, *, inside):
    shift = pyro.sample("shift", dist.Normal(0.0, 3.0))
    plate = pyro.plate("switches", 4)
    with plate:
        on = pyro.sample("on", dist.Bernoulli(0.8))
        if inside:
            pyro.sample("total", dist.Normal(shift + use(on), 0.5), obs=torch.arange(4.0))
    if not inside:
        pyro.sample("total", dist.Normal(shift + use(on), 0.5), obs=torch.tensor(3.0))


@pytest.mark.parametrize(
    ("use", "inside"),
    [
        (torch.sum, False),
        (lambda on: on.sum(-1, keepdim=True), False),
        (lambda on: on[..., :1], False),
        (lambda on: on.cumsum(-1), True),
        (lambda on: on.flip(-1), True),
        (lambda on: on - on.mean(), True),
    ],
)
def test_a_discrete_site_that_cannot_be_summed_out_is_named(use, inside):
    with pytest.raises(ValueError, match=r"\['on'\] cannot be summed out.*'total'"):
        mc.sample(mc.PyroTarget(switches, use, inside=inside))


def test_the_advised_loop_gives_the_right_answer():
    def model():
        shift = pyro.sample("shift", dist.Normal(0.0, 3.0))
        total = sum(pyro.sample(f"on{i}", dist.Bernoulli(0.8)) for i in range(4))
        pyro.sample("total", dist.Normal(shift + total, 0.5), obs=torch.tensor(3.0))

    draws = mc.importance_sample(mc.PyroTarget(model), num_particles=20_000, seed=0)
    row = draws.summary()["shift"]
    # Given the total k, the mean is (3 - k) * 9 / 9.25, and k has the weight Binomial times Normal.
    assert abs(row["mean"] + 0.200) < 4 * row["sd"] / math.sqrt(draws.ess)


def test_a_parameter_that_is_nan_is_still_reported():
    def model():
        rate = pyro.sample("x", dist.Normal(0.0, 1.0)).sqrt()
        pyro.sample("y", dist.Poisson(rate), obs=torch.tensor(1.0))

    with pytest.warns(mc.SamplingWarning, match="returned NaN"):
        mc.importance_sample(mc.PyroTarget(model), num_particles=400, seed=0)


def test_a_covariance_that_is_not_positive_definite_is_rejected_and_reported():
    def model():
        covariance = torch.eye(2) + pyro.sample("r", dist.Normal(0.0, 1.0)) * (1 - torch.eye(2))
        pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), covariance), obs=torch.eye(2)[0])

    with pytest.warns(mc.SamplingWarning, match="returned NaN"):
        draws = mc.importance_sample(mc.PyroTarget(model), num_particles=300, seed=0)
    assert draws.expectation(lambda v: v["r"].abs() >= 1) == 0


@pytest.mark.parametrize("law", [mc.Periodic(0, 1), torch.distributions.Uniform(0.0, 1.0)])
def test_a_plate_repeats_a_distribution_that_is_not_pyros(law):
    def model():
        with pyro.plate("rows", 3), pyro.plate("columns", 2):
            pyro.sample("a", law)

    draws = mc.importance_sample(mc.PyroTarget(model), num_particles=8, seed=0).samples["a"]
    assert draws.shape == (8, 2, 3) and len(draws.unique()) == 48
