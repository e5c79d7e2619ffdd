"""How the score-matching estimators' time and error grow with the history and the dimension.

The peer is SciPy's `gaussian_kde`, with its bandwidth chosen on held-out points. It has no
gradient, so it is timed on its log density, and its error comes from finite differences.

Run as `python examples/benchmarks/surrogates.py [--quick]`.
"""

import argparse
import time
import timeit

import numpy as np
import torch
from scipy.stats import gaussian_kde

import torchmc as mc
from torchmc.surrogates import Finite, Full, Lite, Nystrom

NUM_CHAINS = 8


def fit_kde(points):
    held_out, rest = np.split(points.T, [min(500, len(points) // 4)], axis=1)
    factors = np.geomspace(0.05, 1.6, 9)
    best = max(factors, key=lambda factor: gaussian_kde(rest, factor).logpdf(held_out).sum())
    return gaussian_kde(points.T, best)


def kde_gradient(kde, points, step=1e-5):
    moved = [kde.logpdf((points + shift).T) for shift in step * np.eye(points.shape[1])]
    return (np.array(moved) - kde.logpdf(points.T)).T / step


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def seconds_per_call(function, points):
    return min(timeit.repeat(lambda: function(points), number=10, repeat=5)) / 10


def compare(count, dim, estimators):
    """Yield each estimator's name, time to fit, time per call and error, the peer's first."""
    target = mc.toys.Banana(dim)
    draws, fresh = target.sample(count, seed=0), target.sample(300, seed=1)
    exact = torch.func.grad(lambda x: target(x).sum())(fresh).numpy()

    def error(gradient):
        return np.square(gradient - exact).sum() / np.square(exact).sum()

    kde, seconds = timed(fit_kde, draws.numpy())
    call = seconds_per_call(kde.logpdf, fresh[:NUM_CHAINS].numpy().T)
    yield "gaussian_kde", seconds, call, error(kde_gradient(kde, fresh.numpy()))
    for estimator in estimators:
        fit, seconds = timed(estimator().fit, draws)
        call = seconds_per_call(fit.gradient, fresh[:NUM_CHAINS])
        yield estimator.__name__, seconds, call, error(fit.gradient(fresh).numpy())


def main(sizes):
    estimators = [Lite, Finite, Nystrom, Full]
    print(f"Default settings, on draws from a banana. A gradient is taken at {NUM_CHAINS} points.")
    print("Error is the gradient's mean squared error, where a gradient of zero scores 1.\n")
    print("| Points | Dim | Estimator | Fit, s | / KDE | Gradient, us | / KDE | Error |")
    print("|--:|--:|---|--:|--:|--:|--:|--:|")
    Lite().fit(torch.randn(20, 2))  # The first call of a routine pays for loading it.
    for count, dim in sizes:
        rows = list(compare(count, dim, estimators))
        _, peer_fit, peer_call, _ = rows[0]
        for name, fit, call, error in rows:
            print(
                f"| {count:,} | {dim} | {name} | {fit:.2f} | {fit / peer_fit:.1f} "
                f"| {1e6 * call:.0f} | {call / peer_call:.3f} | {error:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one tiny size")
    torch.set_num_threads(1)
    full = [(500, 8), (2000, 8), (8000, 8), (32_000, 8), (2000, 2), (2000, 32), (2000, 100)]
    main([(60, 2)] if parser.parse_args().quick else full)
