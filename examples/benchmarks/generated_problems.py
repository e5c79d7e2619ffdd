"""`infer` on generated problems with exact answers: its cost, and whether its error holds.

Run as `python examples/benchmarks/generated_problems.py [--first N] [--count N] [--quick]`. Each
number is another problem. Tune on some, and report on others. The `--methods` are `infer` given the
`outputs` or only the `values` of the log likelihood, and the nested sampler `nautilus`.

A problem is a chain: each output is one coordinate plus a random wave of those before it, so the
posterior under a normal prior can be drawn a coordinate at a time. Rotations hide the chain.
"""

import argparse
import itertools
import sys
import time
import warnings

import numpy as np
from scipy import special, stats
from torch.distributions import Normal

import torchmc as mc

# The least and the most parameters, the coordinates that no output measures, and the finest noise.
FAMILIES = {
    "curved": (2, 10, 0, 0.02),
    "ridge": (2, 4, 1, 0.002),
    "sheet": (5, 10, 3, 0.02),
}
DRAWS, LEVELS = 200_000, np.linspace(0.02, 0.98, 25)
PEER_CALLS = 50_000


def problem(family, number):
    """The simulator, the data, weighted draws of the posterior, and the log evidence."""
    least, most, free, finest = FAMILIES[family]
    rng = np.random.default_rng([number, *family.encode()])
    dim = rng.integers(least, most + 1)
    sds = finest * 15 ** rng.random(dim - free)
    ways = np.triu(rng.normal(size=(dim, dim)), 1)[:, free:] / np.arange(free + 1, dim + 1) ** 0.5
    heights, phases = rng.normal(0, 0.8, dim - free), rng.uniform(0, 6, dim - free)
    turn, mix = (np.linalg.qr(rng.normal(size=(size, size)))[0] for size in (dim, dim - free))

    def simulate(x):
        chain = turn @ x
        return mix @ ((chain[free:] + heights * np.sin(chain @ ways + phases)) / sds)

    data = simulate(rng.normal(size=dim)) + rng.normal(size=dim - free)
    chain, logs = rng.normal(size=(DRAWS, dim)), np.zeros(DRAWS)
    for j, (seen, sd) in enumerate(zip(sds * (data @ mix), sds, strict=True)):
        gap, spread = seen - heights[j] * np.sin(chain @ ways[:, j] + phases[j]), np.hypot(1, sd)
        chain[:, free + j] = gap / spread**2 + chain[:, free + j] * sd / spread
        logs += stats.norm.logpdf(gap, 0, spread) + np.log(sd)
    evidence = special.logsumexp(logs) - np.log(DRAWS)
    return simulate, data, chain @ turn, special.softmax(logs), evidence


def log_likelihood(simulate, data):
    constant = len(data) * np.log(2 * np.pi)
    return lambda x: -(((simulate(x) - data) ** 2).sum() + constant) / 2


def infer(target, seed):
    """Draws, their weights, the log evidence, the calls, convergence and the stated error."""
    with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
        found = mc.infer(target, max_evaluations=20_000, seed=seed, progress=False)
    draws, weights = found.samples.numpy(), found.weights.numpy()
    return draws, weights, found.log_evidence, found.num_evaluations, found.converged, found.error


def outputs(simulate, data, dim, seed):
    prior = [stats.norm()] * dim
    return infer(mc.Simulator(simulate, lambda y, _: Normal(y, 1.0), prior, data=data), seed)


def values(simulate, data, dim, seed):
    return infer(mc.BlackBox(log_likelihood(simulate, data), [stats.norm()] * dim), seed)


def nautilus(simulate, data, dim, seed):
    """With a quarter of its default live points. It states no error, so it is held to infer's."""
    from nautilus import Sampler

    sampler = Sampler(special.ndtri, log_likelihood(simulate, data), dim, n_live=500, seed=seed)
    done = sampler.run(n_eff=2000, n_like_max=PEER_CALLS)
    draws, log_weights, _ = sampler.posterior()
    return draws, np.exp(log_weights), sampler.log_z, sampler.n_like, done, 0.04


METHODS = {method.__name__: method for method in (outputs, values, nautilus)}


def run(family, number, method):
    """Calls, CPU seconds, convergence, the real error, the stated one, and that of log Z."""
    simulate, data, exact, exact_weights, evidence = problem(family, number)
    began = time.process_time()
    draws, weights, log_z, calls, done, stated = method(simulate, data, exact.shape[1], number)
    seconds = time.process_time() - began
    cuts = np.quantile(exact, LEVELS, axis=0, weights=exact_weights, method="inverted_cdf").T
    real = np.abs(np.average(draws[:, :, None] <= cuts, 0, weights) - LEVELS).max()
    row = calls, seconds, done, real, stated, abs(log_z - evidence)
    print(f"  {family} {number}, {exact.shape[1]}-d:", *(f"{x:.5g}" for x in row), file=sys.stderr)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["outputs", "values"])
    parser.add_argument("--quick", action="store_true", help="one problem")
    options = parser.parse_args()
    rows = list(itertools.product(options.families, options.methods))
    numbers = range(options.first, options.first + (1 if options.quick else options.count))
    print("| Family | Method | Converged | Within error | Largest error | Of log Z | Calls | s |")
    for family, name in rows[: 1 if options.quick else None]:
        runs = np.array([run(family, number, METHODS[name]) for number in numbers])
        calls, seconds, converged, real, stated, evidence = runs.T
        counts = (f"{hits.sum():.0f} of {len(runs)}" for hits in (converged, real <= stated))
        errors = f"{real.max():.3f}", f"{evidence.max():.2f}"
        costs = f"{stats.gmean(calls):,.0f}", f"{np.median(seconds):.0f}"
        print("|", " | ".join([family, name, *counts, *errors, *costs]), "|", flush=True)


if __name__ == "__main__":
    main()
