"""Sampling, prediction and placement, end to end."""

import math
from types import SimpleNamespace

import pyro
import pytest
import torch
from gpytorch import kernels, priors
from torch.utils._python_dispatch import TorchDispatchMode

import torchmc as mc

POINTS = torch.tensor([0.0, 1.0], dtype=torch.float64)


def orthant(gram):
    """P(every label is 1) under the probit link, for two or three points."""
    size = gram.shape[-1]
    sd = (gram.diagonal(dim1=-1, dim2=-2) + 1).sqrt()
    angles = (gram / sd[..., None] / sd[..., None, :]).triu(1).asin().sum((-1, -2))
    return 0.5**size + angles / (2 ** (size - 1) * math.pi)


def evidence(points, signs, lengths, variance):
    gram = variance * torch.exp(
        -((points[:, None] - points) ** 2) / (2 * lengths[:, None, None] ** 2)
    )
    signs = torch.tensor(signs)
    return orthant(gram * signs * signs[:, None])


def opposite_labels(variance):
    covariance = kernels.ScaleKernel(kernels.RBFKernel())
    covariance.outputscale = variance
    return mc.gp.GPClassification(POINTS, [1, -1], covariance, link="probit", standardize=False)


def test_sampling_recovers_the_posterior_found_by_quadrature():
    theta = torch.linspace(-15, 15, 3001, dtype=torch.float64)
    weights = torch.exp(-(theta**2) / 10) * evidence(POINTS, [1, -1], (theta / 2).exp(), 4.0)
    truth = weights @ theta / weights.sum()
    chains = mc.sample(
        opposite_labels(4.0),
        mc.AdaptiveMetropolis(),
        num_chains=64,
        num_warmup=100,
        num_samples=200,
        seed=0,
        progress=False,
    )
    means = 2 * chains.samples["base_kernel.lengthscale"].log().mean((1, 2))
    error = means.std() / 8
    assert 10 * error < truth.abs()  # the prior's mean, zero, would fail
    assert (means.mean() - truth).abs() < 4.5 * error


@pytest.mark.filterwarnings("ignore:R-hat", "ignore:The effective sample size")
def test_the_estimate_serves_as_a_factor_of_a_pyro_model():
    target = mc.gp.GPClassification(torch.arange(30.0), torch.arange(30) >= 15)

    def model():
        length = pyro.sample("lengthscale", pyro.distributions.LogNormal(-3.0, 2.0))
        pyro.factor("labels", target({"lengthscale": length}).sum())

    mcmc = pyro.infer.MCMC(mc.PyroKernel(model), 100, warmup_steps=100, disable_progbar=True)
    mcmc.run()
    chains = mc.sample(mc.PyroTarget(model), max_evaluations=300, progress=False)
    for draws in (mcmc.get_samples(), chains.samples):
        assert draws["lengthscale"].median() > 0.2  # the prior's is 0.05
        assert target.predict_proba([25.0], draws, max_draws=10)[0, 1] > 0.6


def test_predictions_match_ratios_of_orthant_probabilities():
    lengths = torch.tensor([0.4, 1.0, 3.0], dtype=torch.float64)
    new = torch.tensor([-0.5, 0.0, 0.8, 40.0], dtype=torch.float64)
    joint = [evidence(torch.cat([POINTS, x[None]]), [1, -1, 1], lengths, 2.0) for x in new]
    expected = (torch.stack(joint) / evidence(POINTS, [1, -1], lengths, 2.0)).mean(1)
    found = opposite_labels(2.0).predict_proba(new, {"base_kernel.lengthscale": lengths})
    # EP is not exact. Laplace's method would be off by 0.02.
    torch.testing.assert_close(found, torch.stack([1 - expected, expected], 1), rtol=0, atol=0.003)


def test_predictions_honour_weights_and_thin_evenly():
    inputs = torch.linspace(-2, 2, 30, dtype=torch.float64)
    target = mc.gp.GPClassification(inputs, inputs.abs() > 1)
    new = torch.linspace(-3, 3, 300)
    short, long = (target.predict_proba(new, {"lengthscale": value}) for value in (0.3, 3.0))
    torch.testing.assert_close(short.sum(1), torch.ones(300, dtype=torch.float64))
    lengths = torch.tensor([0.3, 3.0], dtype=torch.float64).repeat_interleave(400)
    weights = torch.tensor([3.0, 1.0]).repeat_interleave(400)
    particles = SimpleNamespace(samples={"lengthscale": lengths}, log_weights=weights.log())
    for limit in (8, 800):
        found = target.predict_proba(new[::30], particles, max_draws=limit)
        torch.testing.assert_close(found, (0.75 * short + 0.25 * long)[::30])
    found = target.predict_proba(new, {"lengthscale": lengths.reshape(2, 400, 1)}, max_draws=10)
    torch.testing.assert_close(found, (short + long) / 2)


def test_predictions_honour_signs():
    inputs = torch.linspace(-2, 2, 30, dtype=torch.float64)
    target = mc.gp.GPClassification(inputs, inputs.abs() > 1)
    short, long = (target.predict_proba([0.5], {"lengthscale": value}) for value in (0.3, 3.0))
    lengths = torch.tensor([0.3, 0.3, 0.3, 3.0], dtype=torch.float64).repeat_interleave(10)
    draws = SimpleNamespace(samples={"lengthscale": lengths}, signs=(1 - lengths).sign())
    for limit in (8, 40):
        found = target.predict_proba([0.5], draws, max_draws=limit)
        torch.testing.assert_close(found, 1.5 * short - 0.5 * long)


def three_priors(**options):
    first = kernels.MaternKernel(ard_num_dims=2, lengthscale_prior=priors.LogNormalPrior(0.0, 1.0))
    second = kernels.RBFKernel(lengthscale_prior=priors.UniformPrior(0.5, 3.0))
    covariance = kernels.ScaleKernel(first * second, outputscale_prior=priors.HalfCauchyPrior(1.0))
    inputs = torch.randn(10, 2)
    return mc.gp.GPClassification(inputs, inputs[:, 0] > 0, covariance, **options)


@pytest.mark.filterwarnings("ignore:R-hat", "ignore:The effective sample size")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_starts_draws_and_predictions_follow_the_model(dtype, device):
    target = three_priors().to(device, dtype)
    chains = mc.sample(
        target, mc.RandomWalk(), num_chains=4, num_warmup=10, num_samples=10, progress=False
    )
    starts = [prior.sample((2,)) for prior in target.prior.values()]
    probabilities = target.predict_proba([[0.0, 1.0]], chains)
    for tensor in (*starts, *chains.samples.values(), probabilities):
        assert (tensor.dtype, tensor.device.type) == (dtype, device)
    bounded = chains.samples["base_kernel.kernels.1.lengthscale"]
    assert ((bounded > 0.5) & (bounded < 3)).all()


def test_the_dtype_is_the_wider_of_the_inputs_and_the_covariance():
    def dtype(inputs, covariance=None):
        return mc.gp.GPClassification(inputs, [0, 1], covariance)({"lengthscale": 1.0}).dtype

    assert dtype(POINTS.float()) == torch.float32
    assert dtype(POINTS.float(), kernels.RBFKernel().double()) == torch.float64
    assert dtype(POINTS.numpy(), kernels.RBFKernel()) == torch.float64


@pytest.mark.parametrize("options", [{}, {"link": "probit", "approximation": "ep"}])
def test_an_estimate_reads_nothing_back_to_the_host(options):
    target = three_priors(**options).to("meta")  # whose tensors have no values to read
    values = {k: torch.ones(5, *p.event_shape, device="meta") for k, p in target.prior.items()}
    assert target(values).shape == (5,)


def test_memory_does_not_grow_with_the_number_of_chains():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    target = mc.gp.GPClassification(torch.randn(400), torch.arange(400) % 2)
    with Largest() as largest:
        target({"lengthscale": torch.ones(4)})
    assert largest.size == 400**2


@pytest.mark.cuda
@pytest.mark.parametrize("approximation", ["laplace", "ep"])
def test_cuda_agrees_with_the_cpu_without_synchronising(approximation):
    target = mc.gp.GPClassification(*mc.gp.load_glass(whiten=True), approximation=approximation)
    lengths = torch.full((32, 9), 2.0, dtype=torch.float64)
    expected = target({"lengthscale": lengths})
    target, values = target.to("cuda"), {"lengthscale": lengths.cuda()}
    target(values)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = target(values)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert abs(found.mean().item() - expected.mean()) < 5 * expected.std() * math.sqrt(2 / 32)
