"""Problems with known answers, and the checks that the tests of particles share."""

import math

import numpy as np
import torch
from runs.models import quietly
from scipy import stats
from torch import distributions as dist

import torchmc as mc

# Each check below is a false alarm about one time in 2,000, or less.
ALARM = 5e-4


def smc(*args, **options):
    return quietly(mc.smc, *args, **options)


def conjugate(dim=1, *, sd=1.0, noise=0.0):
    """x ~ N(0, I), seen once as 1 with this sd. The noise is mean-one, and rises with x."""

    def log_likelihood(x):
        value = dist.Normal(x, sd).log_prob(x.new_ones(())).sum(1)
        spread = noise * (0.3 + 1.2 * x[:, 0].sigmoid())
        return value + spread * torch.randn_like(value) - spread**2 / 2 if noise else value

    return mc.Target(log_likelihood, dist.Normal(torch.zeros(dim).double(), 1.0), bool(noise))


def conjugate_answers(dim=1, *, sd=1.0):
    """The log evidence, and the posterior mean and variance of each coordinate."""
    total = 1 + sd**2
    return dim * stats.norm.logpdf(1, 0, math.sqrt(total)), 1 / total, sd**2 / total


def from_wide_start(toy, sd):
    """A target whose posterior is `toy`, and whose log evidence is its `log_normalizer`."""
    start = dist.Independent(dist.Normal(torch.zeros(toy.dim).double(), sd), 1)
    return mc.Target(lambda x: toy(x) - start.log_prob(x), start)


def kalman(observations, rho, step_sd, noise_sd=0.5):
    """The exact log likelihood of `autoregression`, which skips NaN."""
    mean, variance, total = torch.zeros_like(rho), torch.ones_like(rho), 0.0
    for seen in observations:
        if not seen.isnan():
            spread = variance + noise_sd**2
            total = total + dist.Normal(mean, spread.sqrt()).log_prob(seen)
            gain = variance / spread
            mean, variance = mean + gain * (seen - mean), (1 - gain) * variance
        mean, variance = rho * mean, rho**2 * variance + step_sd**2
    return total


def series(length):
    rng, state, seen = np.random.default_rng(0), 0.5, []
    for _ in range(length):
        seen.append(state + 0.5 * rng.normal())
        state = 0.8 * state + 0.6 * rng.normal()
    return torch.tensor(seen, dtype=torch.float64)


def autoregression(observations, num_particles=40, **changes):
    parts = {
        "initial": lambda theta: dist.Normal(0.0, 1.0),
        "transition": lambda theta, x, t: dist.Normal(theta["rho"] * x, theta["step_sd"]),
        "emission": lambda theta, x, t: dist.Normal(x, 0.5),
    }
    prior = {"rho": dist.Uniform(-1.0, 1.0), "step_sd": dist.Uniform(0.1, 1.5)}
    return mc.ParticleFilter(observations, prior, num_particles=num_particles, **parts | changes)


def autoregression_answers(observations):
    """The log evidence and the posterior means, by the Kalman filter on a grid."""
    ticks = (torch.arange(200).double() + 0.5) / 200
    rho, step_sd = torch.cartesian_prod(2 * ticks - 1, 0.1 + 1.4 * ticks).T
    values = kalman(observations, rho, step_sd)
    weights = values.softmax(0)
    return values.logsumexp(0).item() - math.log(len(rho)), weights @ rho, weights @ step_sd


def assert_centred(replicates, expected):
    """A t test that independent replicates `[R]` or `[R, K]` have the mean `expected`."""
    errors = np.asarray(replicates, dtype=float) - np.asarray(expected, dtype=float)
    assert (stats.ttest_1samp(errors, 0.0).pvalue > ALARM).all(), errors.mean(0)


def assert_evidence(runs, expected):
    """The runs' pooled log evidence is within four of its stated errors, which are small."""
    error = math.sqrt(sum(run.log_evidence_error**2 for run in runs)) / len(runs)
    assert error < 0.1
    assert abs(np.mean([run.log_evidence for run in runs]) - expected) < 4 * error


def moments(particles):
    """The weighted mean and variance of the first entry."""
    row = next(iter(particles.summary().values()))
    return row["mean"], row["sd"] ** 2


def assert_same_particles(first, second):
    for name in "samples", "log_weights", "log_evidence", "log_evidence_error", "path":
        torch.testing.assert_close(
            getattr(first, name), getattr(second, name), rtol=0, atol=0, equal_nan=True
        )
    assert first.num_evaluations == second.num_evaluations
