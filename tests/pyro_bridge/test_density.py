"""The density that is read from a model: exact checks, vectorised and looped."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.mcmc.util import initialize_model
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from pyro_bridge.models import ONE, Counted, evaluate, gaussian, nested_uniforms, scipy_gaussian
from torch.distributions import constraints

import torchmc as mc

DATA = torch.tensor([0.3, -1.2, 2.0, 0.7])
SEEN = torch.tensor([True, False, True, True])


def plates():
    scale = pyro.sample("scale", dist.HalfNormal(2.0))
    with pyro.plate("columns", 4):
        mean = pyro.sample("mean", dist.Normal(0.0, scale))
        with pyro.plate("rows", 2):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=DATA.expand(2, 4))
    for i in pyro.plate("serial", 2):
        pyro.sample(f"z{i}", dist.Normal(scale, 1.0), obs=DATA[i])


def masks_scales_and_factors():
    with poutine.scale(scale=0.5):
        x = pyro.sample("x", dist.Gamma(2.0, 1.0))
    flat = pyro.sample("flat", dist.Normal(0.0, 1.0).mask(False))
    with pyro.plate("rows", 4), poutine.mask(mask=SEEN), poutine.scale(scale=3.0):
        pyro.sample("y", dist.Exponential(x), obs=DATA)
    pyro.sample("w", dist.Exponential(x).expand([4]).mask(SEEN).to_event(1), obs=DATA)
    pyro.factor("pull", -((pyro.deterministic("gap", flat - x)) ** 2))


def supports():
    pyro.sample("simplex", dist.Dirichlet(torch.tensor([1.0, 2.0, 3.0])))
    pyro.sample("box", dist.Uniform(torch.tensor([-1.0, 2.0]), 5.0).to_event(1))
    pyro.sample("correlation", dist.LKJCholesky(3, 2.0))
    pyro.sample("tail", dist.Pareto(2.0, 3.0))
    pyro.sample("share", dist.Beta(2.0, 3.0))


class Regression(PyroModule):
    def __init__(self):
        super().__init__()
        self.linear = PyroModule[torch.nn.Linear](1, 1)
        self.linear.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 1]).to_event(2))
        self.noise = PyroSample(dist.LogNormal(0.0, 1.0))

    def forward(self):
        mean, noise = self.linear(DATA[:, None])[:, 0], self.noise
        with pyro.plate("rows", 4):
            pyro.sample("y", dist.Normal(mean, noise), obs=DATA)


def mixture():
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2)))
    wide = pyro.sample("wide", dist.Bernoulli(0.3))
    gap = pyro.sample("gap", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 4):
        label = pyro.sample("label", dist.Categorical(weights))
        pyro.sample("y", dist.Normal(gap * label, 1 + wide), obs=DATA)


def hidden_markov():
    stay = pyro.sample("stay", dist.Beta(2.0, 2.0))
    state = torch.tensor(0.0)
    for t in pyro.markov(range(4)):
        state = pyro.sample(f"s{t}", dist.Bernoulli(state * stay + (1 - state) * (1 - stay)))
        pyro.sample(f"y{t}", dist.Normal(state, 1.0), obs=DATA[t])


def handled():
    def model():
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        x = pyro.sample("x", dist.Normal(1.0, scale))
        pyro.sample("y", dist.Normal(x, pyro.param("noise", ONE, constraint=constraints.positive)))

    poutine.condition(poutine.reparam(model, {"x": LocScaleReparam(0.0)}), {"y": ONE})()


@pytest.mark.parametrize(
    "model",
    [plates, masks_scales_and_factors, supports, Regression(), mixture, hidden_markov, handled],
    ids=lambda model: getattr(model, "__name__", "module"),
)
def test_the_density_is_pyros_own_in_one_run_for_all_rows(model):
    counted = Counted(model)
    with pyro.validation_enabled(False):
        start, potential, transforms, _ = initialize_model(model)
        target = mc.PyroTarget(counted)
        space = target._space()
        position = torch.randn(3, space.dim)
        points = [space.split(row) for row in position]
        expected = torch.stack([-potential(point) for point in points]).detach()
    assert {k: v.shape for k, v in points[0].items()} == {k: v.shape for k, v in start.items()}
    runs = counted.runs
    torch.testing.assert_close(torch.add(*space.densities(position)), expected)
    assert counted.runs == runs + 1
    torch.testing.assert_close(torch.add(*space.densities(position[:1])), expected[:1])
    values = space.constrain(position)
    for name, transform in transforms.items():
        torch.testing.assert_close(values[name][0], transform.inv(points[0][name]))
    torch.testing.assert_close(space.unconstrain(values), position, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", [gaussian, scipy_gaussian])
def test_latent_sites_are_the_prior_and_the_rest_is_the_likelihood(model):
    x = torch.tensor([-1.0, 0.0, 2.0])
    state, normal = evaluate(mc.PyroTarget(model), x[:, None]), dist.Normal(0.0, 1.0)
    torch.testing.assert_close(state.log_prior.float(), normal.log_prob(x))
    torch.testing.assert_close(state.log_likelihood.float(), normal.log_prob(1 - x))
    torch.testing.assert_close(mc.PyroTarget(model)({"x": x}), state.log_likelihood)


def test_the_prior_of_a_site_with_a_discrete_parent_is_its_marginal():
    def model():
        z = pyro.sample("z", dist.Bernoulli(0.25))
        pyro.sample("x", dist.Normal(4 * z, 1.0))

    state = evaluate(mc.PyroTarget(model), [[2.0], [0.0]])
    density = 0.75 * torch.tensor([-2.0, 0.0]).exp() + 0.25 * torch.tensor([-2.0, -8.0]).exp()
    torch.testing.assert_close(state.log_prior, (density / math.sqrt(2 * math.pi)).log())
    assert state.log_likelihood.abs().max() < 1e-6


def test_data_outside_a_plate_are_not_mistaken_for_enumerated_values():
    def model():
        mean = pyro.sample("x", dist.Normal(0.0, 1.0)) + pyro.sample("z", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(mean, 1.0), obs=DATA[:2])

    given_z = dist.Normal(torch.tensor([[0.0], [1.0]]), 1.0).log_prob(DATA[:2]).sum(1).exp()
    state = evaluate(mc.PyroTarget(model), [[0.0]])
    torch.testing.assert_close(state.log_likelihood[0], given_z.mean().log())


def test_entries_that_obs_mask_observes_do_not_drift():
    def model():
        with pyro.plate("rows", 4):
            pyro.sample("y", dist.Normal(0.0, 1.0), obs=DATA, obs_mask=SEEN)

    position = torch.randn(2, 4)
    state, normal = evaluate(mc.PyroTarget(model), position), dist.Normal(0.0, 1.0)
    torch.testing.assert_close(state.log_prior, normal.log_prob(position).sum(1))
    torch.testing.assert_close(state.log_likelihood[0], normal.log_prob(DATA[SEEN]).sum())


@pytest.mark.parametrize("looped", [False, True])
def test_the_likelihood_never_sees_a_value_that_has_rounded_out_of_its_support(looped):
    seen = []

    def model():
        scale = pyro.sample("scale", dist.Gamma(0.01, 1.0))
        if looped:
            seen.append(scale.item())
        # Indexing raises, under vmap too, unless the scale is positive and finite.
        pyro.factor("y", torch.zeros(1).index_select(0, 1 - (scale.log().isfinite()).long()).sum())

    state = evaluate(mc.PyroTarget(model), [[-200.0], [-50.0], [200.0], [math.inf], [math.nan]])
    assert state.log_prob.isfinite().tolist() == [False, True, False, False, False]
    assert all(0 < scale < math.inf for scale in seen)


def test_observations_and_transformed_priors_have_no_density_beyond_their_bounds():
    def shifted_data():
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Exponential(1.0), obs=ONE - shift)

    def shifted_prior():
        flip = dist.transforms.AffineTransform(1.0, -1.0)
        pyro.sample("x", dist.TransformedDistribution(dist.Exponential(1.0), flip))

    for model in shifted_data, shifted_prior:
        state = evaluate(mc.PyroTarget(model), [[0.0], [4.0]])
        assert state.log_prob.isfinite().tolist() == [True, False]


@pytest.mark.parametrize(
    "upper",
    [lambda a: a, lambda a: a.item(), lambda a: torch.where(a > 0.999, a, 0.1)],
    ids=["tensor", "number", "rarely"],
)
def test_a_dependent_support_is_found(upper):
    def model():
        a = pyro.sample("a", dist.Uniform(0.0, 1.0))
        pyro.sample("b", dist.Uniform(0.0, upper(a)))
        pyro.sample("c", dist.Uniform(0.0, 2.0))

    space = mc.PyroTarget(model)._space()
    assert space.moving == ["b"]
    values = space.constrain(torch.tensor([[10.0, 0.0, 0.0]]))
    torch.testing.assert_close(values["b"], values["a"] / 2)


def test_a_dependent_support_that_was_missed_is_an_error_not_a_wrong_answer():
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("b", dist.Uniform(0.0, max(a.item(), 5.0)))

    with pytest.raises(ValueError, match="support of the site 'b' has changed"):
        evaluate(mc.PyroTarget(model), [[6.0, 0.0]])


def test_a_dependent_support_refuses_proposals_over_constrained_values():
    kernel = mc.Independent({"a": dist.Uniform(0.0, 1.0), "b": dist.Uniform(0.0, 1.0)})
    with pytest.raises(ValueError, match="support of 'b' depends on other sites"):
        mc.sample(mc.PyroTarget(nested_uniforms), kernel, progress=False)


def count():
    n = pyro.sample("n", dist.Poisson(5.0))
    pyro.sample("y", dist.Binomial(n, 0.5), obs=torch.tensor(3.0))


def subsampled():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 4, subsample_size=2) as index:
        pyro.sample("y", dist.Normal(x, 1.0), obs=DATA[index])


def branching():
    if pyro.sample("x", dist.Normal(0.0, 1.0)) > 5:
        pyro.sample("extra", dist.Normal(0.0, 1.0))


def vanishing():
    if pyro.sample("x", dist.Normal(0.0, 1.0)) < 5:
        pyro.sample("extra", dist.Normal(0.0, 1.0))


def negative_labels():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Bernoulli(logits=x), obs=-ONE)


def discrete_bound():
    z = pyro.sample("z", dist.Bernoulli(0.5))
    pyro.sample("x", dist.Uniform(0.0, 1 + z))


def undeclared_axis():
    pyro.sample("x", dist.Normal(pyro.sample("z", dist.Bernoulli(0.5).expand([2])), 1.0))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (count, "site 'n' is discrete"),
        (subsampled, "plate 'rows' is subsampled"),
        (branching, "'extra' is sampled in some runs"),
        (vanishing, "'extra' is sampled in some runs"),
        (negative_labels, "data of the site 'y' lie outside"),
        (discrete_bound, "'x' depends on a discrete site"),
        (undeclared_axis, "'z' has a batch axis that no plate declares"),
        (lambda: [gaussian(), gaussian()], "two sites named 'x'"),
        (lambda: pyro.sample("z", dist.Bernoulli(0.5)), "no continuous latent site"),
    ],
)
def test_models_that_cannot_be_sampled_are_refused_by_name(model, message):
    target = mc.PyroTarget(model)
    with pytest.raises(ValueError, match=message):
        evaluate(target, torch.full((2, target._space().dim), 6.0))


def test_reading_an_enumerated_value_gets_an_explanation():
    def model():
        pyro.sample("x", dist.Normal(pyro.sample("z", dist.Bernoulli(0.5)).item(), 1.0))

    with pytest.raises(RuntimeError, match=r"\['z'\] are summed out"):
        evaluate(mc.PyroTarget(model), [[0.0]])


def test_a_model_that_swallows_errors_is_not_misread_under_vmap():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        try:
            value = -abs(float(x))
        except RuntimeError:
            value = -math.inf
        pyro.factor("y", torch.tensor(value))

    assert evaluate(mc.PyroTarget(model), [[1.0], [2.0]]).log_likelihood.tolist() == [-1, -2]


def test_a_model_that_vmap_cannot_run_is_looped():
    def model():
        buffer = torch.zeros(2)
        buffer[0] = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("y", buffer.sum())

    assert evaluate(mc.PyroTarget(model), [[1.0], [2.0]]).log_likelihood.tolist() == [1, 2]


@pytest.mark.parametrize("noise", [lambda: torch.randn(()), lambda: np.random.randn()])
def test_each_row_has_its_own_noise(noise):
    def model():
        pyro.factor("y", pyro.sample("x", dist.Normal(0.0, 1.0)) + noise())

    state = evaluate(mc.PyroTarget(model, noisy=True), torch.zeros(5, 1))
    assert len(state.log_likelihood.unique()) == 5


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.as_tensor(x.detach().numpy() ** 2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


@pytest.mark.parametrize(
    ("square", "expected"),
    [
        (lambda x: x**2, True),
        (lambda x: x**2 if x > 0 else x * x, True),
        (lambda x: x**2 if x.item() > 0 else x * x, True),
        (Square.apply, True),
        (lambda x: torch.tensor(x.numpy() ** 2), False),
        (lambda x: torch.tensor(x.detach().numpy() ** 2), False),
        (lambda x: x**2 + x.item() ** 2, False),
        (lambda x: x.detach() ** 2, False),
        (lambda x: torch.tensor([x, x]).square().sum(), False),
    ],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_whether_autograd_sees_the_whole_model(square, expected):
    target = mc.PyroTarget(lambda: pyro.factor("y", -square(pyro.sample("x", dist.Normal(0, 1.0)))))
    target._space()
    assert bool(target._differentiable) is expected
