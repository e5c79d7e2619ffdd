"""Ask whether a simulated decay curve has one, two or three rates, by comparing evidences."""

import argparse

import numpy as np
import torch
from scipy import stats
from torch import distributions as dist

import torchmc as mc

TIMES = np.geomspace(0.05, 20, 40)
BACKGROUND = 5.0
TRUTH = {"amplitude": np.array([300.0, 60.0]), "rate": np.array([2.0, 0.25])}


def expected_counts(amplitude, rate):
    """`[..., time]`, from amplitudes and rates `[..., component]`."""
    return BACKGROUND + (amplitude[..., None] * np.exp(-rate[..., None] * TIMES)).sum(-2)


def decay_model(counts, num_components):
    """The evidence needs every constant of the likelihood, and depends on the prior's width."""
    ones = torch.ones(num_components, dtype=torch.float64)
    prior = {"amplitude": dist.LogNormal(4.5 * ones, 1.0), "rate": dist.LogNormal(0 * ones, 1.5)}

    def log_likelihood(parameters):
        return stats.poisson.logpmf(counts, expected_counts(**parameters)).sum(-1)

    return mc.BlackBox(log_likelihood, prior, vectorized=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    size = 150 if parser.parse_args().quick else 1000

    counts = np.random.default_rng(0).poisson(expected_counts(**TRUTH))
    fits = {k: mc.smc(decay_model(counts, k), num_particles=size, seed=0) for k in (1, 2, 3)}

    chances = torch.tensor([fit.log_evidence for fit in fits.values()]).softmax(0)
    for (k, fit), chance in zip(fits.items(), chances, strict=True):
        evidence = f"{fit.log_evidence:.3f} +/- {fit.log_evidence_error:.3f}"
        print(f"{k} rates: log evidence {evidence}, probability {chance:.3f}")

    # A spare component can hide where there are no data, so the evidence hardly penalises it.
    best = min(k for k, chance in zip(fits, chances, strict=True) if chance > chances.max() / 10)
    print(f"The simplest model within a Bayes factor of 10 of the best has {best} rates.")
    # Swapping the components gives a mode of equal mass, so sort them before summarising.
    rates = fits[best].samples["rate"].sort(1, descending=True).values
    found = zip(rates.mean(0), rates.std(0), strict=True)
    print("Rates:", ", ".join(f"{mean:.2f} +/- {sd:.2f}" for mean, sd in found))
    print(f"Simulated with {TRUTH['rate'].tolist()}.")


if __name__ == "__main__":
    main()
