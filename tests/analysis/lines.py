"""A straight line through noisy data, whose posterior is known under any prior and noise."""

import functools
import warnings

import numpy as np
import torch
from scipy import stats
from torch.distributions import LogNormal, Normal

import torchmc as mc

TIMES = np.linspace(-1, 2, 12)
LATER = np.array([3.0, 6.0])
SD = 0.5
DATA = 1 + 0.7 * TIMES + SD * np.random.default_rng(0).normal(size=12)
PRIOR = {"a": Normal(0.0, 2.0), "b": Normal(0.0, 2.0)}


def simulate(p):
    a, b = p["a"][:, None], p["b"][:, None]
    return {"seen": a + b * TIMES, "later": a + b * LATER}


def line(likelihood=None, prior=PRIOR, data=DATA, **options):
    likelihood = likelihood or (lambda outputs, p: Normal(outputs["seen"], SD))
    return mc.Simulator(simulate, likelihood, prior, data=data, vectorized=True, **options)


def with_free_noise():
    prior = {**PRIOR, "sd": LogNormal(0.0, 2.0)}
    return line(lambda outputs, p: Normal(outputs["seen"], p["sd"]), prior, fast="sd")


@functools.cache
def fitted(driver):
    """The result, its model, and how many independent draws it is worth."""
    model, options = with_free_noise() if driver == "free" else line(), {}
    if driver == "sample":
        options = {"kernel": mc.AdaptiveMetropolis(), "num_chains": 32, "num_samples": 200}
        options |= {"num_warmup": 100, "init": {"a": 1.0, "b": 0.7}}
    run = {"sample": mc.sample, "smc": mc.smc}.get(driver, mc.infer)
    with warnings.catch_warnings(action="error", category=mc.SamplingWarning):
        result = run(model, seed=0, progress=False, **options)
    if driver == "sample":
        return result, model, min(row["ess_bulk"] for row in result.summary().values())
    return result, model, result.ess / 2 if driver == "smc" else result.error**-2


def design(times):
    return np.stack([np.ones_like(times), times], 1)


def exact_posterior(rows=slice(None)):
    x = design(TIMES[rows])
    covariance = np.linalg.inv(x.T @ x / SD**2 + np.eye(2) / 4)
    return covariance @ x.T @ DATA[rows] / SD**2, covariance


def exact_curve(times, rows=slice(None), noise=0.0):
    (mean, covariance), x = exact_posterior(rows), design(times)
    return stats.norm(x @ mean, np.sqrt(((x @ covariance) * x).sum(1) + noise**2))


def by_quadrature(log_density, **axes):
    """The log evidence, and the mean and sd of each parameter, on a grid of cell centres."""
    axes = {"a": (-0.5, 2.5), "b": (-0.6, 1.8), **axes}
    ticks = [low + (np.arange(48) + 0.5) / 48 * (high - low) for low, high in axes.values()]
    grid = dict(zip(axes, (x.ravel() for x in np.meshgrid(*ticks)), strict=True))
    logs = torch.from_numpy(log_density(grid, DATA - simulate(grid)["seen"]))
    weights, cell = logs.softmax(0).numpy(), np.prod([tick[1] - tick[0] for tick in ticks])
    moments = {k: (weights @ x, np.sqrt(weights @ (x - weights @ x) ** 2)) for k, x in grid.items()}
    return logs.logsumexp(0).item() + np.log(cell), moments
