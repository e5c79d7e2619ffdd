"""Fit an epidemic model, solved by SciPy, to two weeks of simulated case counts."""

import argparse

import numpy as np
import torch
from scipy import integrate, stats
from torch import distributions as dist

import torchmc as mc

POPULATION = 1000
DAYS = np.arange(15.0)
TRUTH = {"infection": 1.6, "recovery": 0.45, "initial": 2.0}


class SolverFailed(Exception):
    pass


def infected(infection, recovery, initial):
    """The number of people who are ill on each day, under the SIR model."""

    def slope(state, time):
        susceptible, ill = state
        new_cases = infection * susceptible * ill / POPULATION
        return -new_cases, new_cases - recovery * ill

    path, report = integrate.odeint(slope, [POPULATION - initial, initial], DAYS, full_output=True)
    if report["message"] != "Integration successful.":
        raise SolverFailed(report["message"])
    return path[:, 1].clip(min=1e-9)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    budget = 1200 if parser.parse_args().quick else 6000

    counts = np.random.default_rng(0).poisson(infected(**TRUTH))

    def log_likelihood(parameters):
        return stats.poisson.logpmf(counts, infected(**parameters)).sum()

    prior = {
        "infection": dist.LogNormal(0.0, 0.7),
        "recovery": dist.LogNormal(-1.0, 0.7),
        "initial": dist.Uniform(0.1, 20.0),
    }
    target = mc.BlackBox(log_likelihood, prior, reject_on=(SolverFailed,))
    guess = {"infection": 1.0, "recovery": 0.5, "initial": 5.0}
    chains = mc.sample(target, init=guess, max_evaluations=budget, seed=0)
    print(chains.summary())

    reproduction = chains.samples["infection"] / chains.samples["recovery"]
    low, high = reproduction.quantile(torch.tensor([0.05, 0.95]).to(reproduction))
    print(f"Simulated from {TRUTH}.")
    print(f"With probability 90%, one case causes {low:.2f} to {high:.2f} new ones at first.")


if __name__ == "__main__":
    main()
