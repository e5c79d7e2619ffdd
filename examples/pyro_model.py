"""Fit an epidemic with a Pyro model whose likelihood calls SciPy's ODE solver.

NUTS cannot sample this model, since no gradient passes through SciPy. The counts are simulated
from known rates, so that the fit can be judged.
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC
from scipy.integrate import odeint

import torchmc as mc

POPULATION, DAYS = 1000, 20
TRUTH = {"infection": 1.2, "recovery": 0.35}


def number_infected(infection, recovery):
    """Solve the susceptible-infected-recovered equations, from three cases on day 0."""

    def change(state, _):
        susceptible, infected = state
        new_cases = infection * susceptible * infected / POPULATION
        return -new_cases, new_cases - recovery * infected

    path = odeint(change, [POPULATION - 3, 3], np.arange(DAYS + 1))
    return torch.from_numpy(path[1:, 1]).clamp(min=1e-6)


def model(cases):
    infection = pyro.sample("infection", dist.LogNormal(0.0, 0.5))
    recovery = pyro.sample("recovery", dist.LogNormal(-1.0, 0.5))
    expected = number_infected(infection.item(), recovery.item())
    with pyro.plate("days", DAYS):
        pyro.sample("cases", dist.Poisson(expected), obs=cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, to check that it works")
    quick = parser.parse_args().quick
    pyro.set_rng_seed(0)
    cases = torch.poisson(number_infected(**TRUTH))
    print("Simulated with", TRUTH)

    print("\nUnder Pyro's driver:")
    mcmc = MCMC(mc.PyroKernel(model), num_samples=100 if quick else 1000)
    mcmc.run(cases)
    mcmc.summary()

    print("\nThe same model in torchmc's own driver:")
    target = mc.PyroTarget(model, cases)
    print(mc.sample(target, max_evaluations=600 if quick else 6000, seed=0).summary())


if __name__ == "__main__":
    main()
