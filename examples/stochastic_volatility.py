"""Fit stochastic volatility to simulated returns twice: by SMC², and by KernelHMC on the filter.

The log variance follows x[t] = level + persistence * (x[t-1] - level) + shock * noise, and the
return y[t] is normal with variance exp(x[t]).
"""

import argparse
import math

import numpy as np
from torch import distributions as dist

import torchmc as mc

TRUTH = {"level": -1.0, "persistence": 0.9, "shock": 0.4}
PRIOR = {
    "level": dist.Normal(0.0, 2.0),
    "persistence": dist.Beta(9.0, 1.0),
    "shock": dist.Gamma(2.0, 4.0),
}


def simulate(length, level, persistence, shock):
    rng, x, returns = np.random.default_rng(0), level, []
    for _ in range(length):
        x = level + persistence * (x - level) + shock * rng.normal()
        returns.append(math.exp(x / 2) * rng.normal())
    return returns


def initial(theta):
    return dist.Normal(theta["level"], theta["shock"] / (1 - theta["persistence"] ** 2).sqrt())


def transition(theta, x, t):
    return dist.Normal(theta["level"].lerp(x, theta["persistence"]), theta["shock"])


def emission(theta, x, t):
    return dist.Normal(0.0, (x / 2).exp())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    length, size, budget = (20, 100, 1500) if parser.parse_args().quick else (150, 500, 10_000)

    target = mc.ParticleFilter(
        simulate(length, **TRUTH),
        PRIOR,
        initial=initial,
        transition=transition,
        emission=emission,
        num_particles=100,
    )
    particles = mc.smc2(target, num_particles=size, seed=0)
    # Many chains share the cost of each pass over the data.
    chains = mc.sample(target, mc.KernelHMC(), num_chains=16, max_evaluations=budget, seed=0)
    first, second = particles.summary(), chains.summary()
    print(f"SMC²\n{first}\n\nKernelHMC\n{second}\n\nSimulated from {TRUTH}.")

    for name in TRUTH:
        error = math.hypot(
            first[name]["sd"] / math.sqrt(particles.ess), mc.diagnostics.mcse(chains.samples[name])
        )
        gap = abs(first[name]["mean"] - second[name]["mean"])
        print(f"The two means of {name} differ by {gap:.3f}, or {gap / error:.1f} standard errors.")


if __name__ == "__main__":
    main()
