"""Fit a stochastic population model on a Dask cluster, with a checkpoint.

The likelihood is estimated by a particle filter. With --checkpoint, stop the script at any time
and run it again: it goes on from where it was.
"""

import argparse
from functools import partial

import numpy as np
from distributed import Client, LocalCluster


def advance(log_size, parameters, rng):
    """One year of Gompertz growth towards 100 animals."""
    drift = parameters["recovery"] * (np.log(100) - log_size)
    return log_size + drift + parameters["volatility"] * rng.standard_normal(np.shape(log_size))


def simulate(parameters, years, rng):
    log_sizes = [np.log(30)]
    for _ in range(years):
        log_sizes.append(advance(log_sizes[-1], parameters, rng))
    return rng.poisson(np.exp(log_sizes[1:]))


def log_likelihood(counts, parameters, rng):
    """The log of an unbiased estimate, up to a constant. Each call is handed its own `rng`."""
    particles, total = np.full(500, np.log(30)), 0.0
    for count in counts:
        particles = advance(particles, parameters, rng)
        log_weights = count * particles - np.exp(particles)
        weights = np.exp(log_weights - log_weights.max())
        total += log_weights.max() + np.log(weights.mean())
        particles = rng.choice(particles, len(particles), p=weights / weights.sum())
    return total


def main():
    # Local workers import this file again, and have no use for torch.
    from torch import distributions as dist

    import torchmc as mc

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--checkpoint", help="a file to save to and resume from")
    args = parser.parse_args()

    truth = {"recovery": 0.4, "volatility": 0.2}
    counts = simulate(truth, 30, np.random.default_rng(0))
    prior = {"recovery": dist.Uniform(0.0, 1.0), "volatility": dist.LogNormal(-1.5, 0.5)}

    # For a real cluster, replace this with Client(its address) or a dask-jobqueue cluster.
    local = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        Client(cluster) as client,
    ):
        estimate = partial(log_likelihood, counts)
        target = mc.BlackBox(estimate, prior, noisy=True, executor=client.get_executor())
        chains = mc.sample(
            target,
            num_chains=8,  # a multiple of the number of workers
            max_evaluations=48 if args.quick else 3200,
            seed=0,
            checkpoint=args.checkpoint,
            resume=args.checkpoint is not None,
        )
    print(chains.summary())
    print(f"Simulated from {truth}.")


if __name__ == "__main__":
    main()
