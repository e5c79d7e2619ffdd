"""The default sampler uses what it is given: workers, an archive, and a simulator's outputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from runs.models import assert_mean, run
from scipy import stats
from torch import distributions as dist

import torchmc as mc


def prior(dim, sd):
    return dist.Normal(torch.zeros(dim).double(), sd)


@pytest.mark.parametrize(
    ("workers", "budget", "count"), [(32, 1000, 32), (3, 1000, 6), (32, 300, 10)]
)
def test_chains_fill_the_pool_as_far_as_the_budget_allows(workers, budget, count):
    with ThreadPoolExecutor(workers) as pool:
        target = mc.BlackBox(lambda x: -x @ x, prior(1, 1.0), executor=pool)
        chains = run(target, num_warmup=1, num_samples=1, max_evaluations=budget)
    assert len(chains.samples) == count


def test_an_archive_spares_the_warm_up_under_a_narrower_prior(tmp_path):
    def target(sd, **options):
        return mc.BlackBox(lambda x: -2 * ((x - 1) ** 2).sum(), prior(12, sd), **options)

    run(target(3.0, archive=tmp_path / "calls"), max_evaluations=1200)
    warm = run(target(1.0, archive=tmp_path / "calls"), max_evaluations=240, seed=1)
    cold = run(target(1.0), max_evaluations=240, seed=1)
    assert_mean(warm.samples[..., 0], 0.8)
    assert_mean((warm.samples - 0.8).square().mean(2), 0.2)
    assert mc.diagnostics.ess(warm.samples).min() > 2 * mc.diagnostics.ess(cold.samples).min()


def test_a_simulators_outputs_give_exact_draws_within_hundreds_of_calls():
    times = np.linspace(0, 3, 8)
    data = 2 * np.exp(-0.7 * times) + 0.1 * np.random.default_rng(0).standard_normal(8)
    model = mc.Simulator(
        lambda x: np.exp(x[0] - np.exp(x[1]) * times),
        lambda outputs, _: dist.Normal(outputs, 0.1),
        prior(2, 1.0),
        data=data,
    )
    chains = run(model, init=[0.0, 0.0], max_evaluations=500)
    grid = np.stack(np.meshgrid(*[np.linspace(-2, 2, 300)] * 2), -1).reshape(-1, 2)
    curves = np.exp(grid[:, :1] - np.exp(grid[:, 1:]) * times)
    weights = stats.norm.pdf(data, curves, 0.1).prod(1) * stats.norm.pdf(grid).prod(1)
    for column, mean in enumerate(weights @ grid / weights.sum()):
        assert_mean(chains.samples[..., column], mean)
    assert type(chains.kernel.surrogate).__name__ == "EmulatedPosterior"
    assert chains.accepted.double().mean() > 0.9
