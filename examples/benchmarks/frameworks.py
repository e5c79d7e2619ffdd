"""Compare torchmc with the usual sampler of bilby, Cobaya and pyPESTO, by evaluations.

Run as `python examples/benchmarks/frameworks.py [--quick]`. Each fits a decay with a background to
20 points, from a box, and is checked against quadrature.
"""

import argparse
import logging
import tempfile

import bilby
import cobaya
import numpy as np
import pypesto
import pypesto.sample
from scipy.special import logsumexp

from torchmc.bridges.pypesto import TorchMC

BOX = {"height": (0.0, 10.0), "rate": (0.0, 5.0), "floor": (-2.0, 2.0)}
LOW, HIGH = np.array(list(BOX.values())).T
TIMES, SD = np.linspace(0, 4, 20), 0.2
DATA = 3 * np.exp(-0.8 * TIMES) + 0.5 + SD * np.random.default_rng(0).normal(size=20)
calls = 0


def log_likelihood(height, rate, floor):
    global calls
    calls += 1
    curve = np.exp(-np.multiply.outer(rate, TIMES)) * np.expand_dims(height, -1)
    gaps = (curve + np.expand_dims(floor, -1) - DATA) / SD
    return (-(gaps**2) / 2 - np.log(SD * np.sqrt(2 * np.pi))).sum(-1)


def quadrature(count=300):
    """The log evidence, and each parameter's cell edges with its distribution function."""
    edges = np.linspace(LOW, HIGH, count + 1).T
    heights, *others = (edges[:, 1:] + edges[:, :-1]) / 2
    logs = np.stack([log_likelihood(h, others[0][:, None], others[1]) for h in heights])
    masses = np.exp(logs - logsumexp(logs))
    marginals = [masses.sum(tuple({0, 1, 2} - {axis})) for axis in range(3)]
    return logsumexp(logs) - 3 * np.log(count), edges, [np.r_[0, m.cumsum()] for m in marginals]


def with_bilby(ours, seed):
    class Likelihood(bilby.Likelihood):
        def log_likelihood(self, parameters):
            return log_likelihood(**parameters)

    priors = {name: bilby.prior.Uniform(*ends) for name, ends in BOX.items()}
    # Uniform draws in ellipsoids need far fewer calls than bilby's default, a random walk.
    dynesty = {"sample": "unif", "bound": "multi", "nlive": 500, "check_point": False}
    options = {"progress": False} if ours else dynesty | {"print_progress": False}
    with tempfile.TemporaryDirectory() as folder:
        name = "torchmc" if ours else "dynesty"
        result = bilby.run_sampler(
            Likelihood(), priors, sampler=name, outdir=folder, save=False, seed=seed, **options
        )
    return result.posterior[list(BOX)].to_numpy(), None, result.log_evidence


def with_cobaya(ours, seed):
    sampler = {"torchmc": {"seed": seed, "progress": False}} if ours else {"mcmc": {"seed": seed}}
    params = {name: {"prior": list(ends), "proposal": 0.1} for name, ends in BOX.items()}
    info = {"likelihood": {"decay": log_likelihood}, "params": params, "sampler": sampler}
    products = cobaya.run(info, debug=logging.ERROR)[1].products(skip_samples=0.3)
    table = products["sample"].data
    return table[list(BOX)].to_numpy(), table["weight"].to_numpy(), products.get("logZ", np.nan)


def with_pypesto(ours, seed):
    np.random.seed(seed)
    problem = pypesto.Problem(pypesto.Objective(lambda x: -log_likelihood(*x)), LOW, HIGH)
    quiet = {"show_progress": False}
    if ours:
        sampler = TorchMC(quiet | {"seed": seed})
    else:
        sampler = pypesto.sample.AdaptiveMetropolisSampler(quiet)
    result = pypesto.sample.sample(problem, 10_000, sampler, x0=np.random.uniform(LOW, HIGH))
    draws = result.sample_result.trace_x[0, pypesto.sample.geweke_test(result) :]
    return draws, None, getattr(sampler, "log_evidence", np.nan)


def main():
    global calls
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed")
    seeds = range(1 if parser.parse_args().quick else 3)
    logging.disable(logging.WARNING)
    log_evidence, edges, truths = quadrature()
    print("| Framework | Sampler | Evaluations | Error in a probability | Error of log evidence |")
    for framework, peer, run in [
        ("bilby", "dynesty", with_bilby),
        ("Cobaya", "mcmc", with_cobaya),
        ("pyPESTO", "adaptive Metropolis", with_pypesto),
    ]:
        for name in "torchmc", peer:
            rows = []
            for seed in seeds:
                calls = 0
                draws, weights, found = run(name == "torchmc", seed)
                gaps = [
                    np.average(column[:, None] < ticks, 0, weights) - truth
                    for column, ticks, truth in zip(draws.T, edges, truths, strict=True)
                ]
                rows.append([calls, np.abs(gaps).max(), abs(found - log_evidence)])
            spent, error, gap = np.median(rows, 0)
            evidence = "" if np.isnan(gap) else f"{gap:.3f}"
            print(f"| {framework} | {name} | {spent:,.0f} | {error:.3f} | {evidence} |", flush=True)


if __name__ == "__main__":
    main()
