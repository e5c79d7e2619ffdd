"""How the default sampler's own time and memory grow with the budget and the dimension.

The target is a banana, which costs next to nothing. Each row runs in a process of its own.
"""

import argparse
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import torchmc as mc


def run(dim, budget):
    inside = 0.0

    def log_density(x):
        nonlocal inside
        began = time.perf_counter()
        # The skewed third coordinate keeps the surrogate from being exact, which would be cheap.
        bent = x[1] - 0.03 * (x[0] ** 2 - 100)
        value = 2 * x[2] - np.exp(x[2]) - 0.5 * (x[0] ** 2 / 100 + bent**2 + x[3:] @ x[3:])
        inside += time.perf_counter() - began
        return value

    warnings.simplefilter("ignore")
    began = time.perf_counter()
    chains = mc.sample(
        mc.BlackBox(log_density), init=np.zeros(dim), max_evaluations=budget, seed=0, progress=False
    )
    own = time.perf_counter() - began - inside
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    ess = min(mc.diagnostics.ess(chains.samples, kind=kind).min() for kind in ("bulk", "tail"))
    return own, peak, chains.samples.nbytes / 2**20, 1000 * ess / budget


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small run")
    sizes = [(8, 20_000), (8, 200_000), (30, 20_000), (30, 200_000), (60, 20_000)]
    print(
        "| Parameters | Evaluations | Own time, s | Peak memory, MB | Draws, MB | ESS per 1,000 |"
    )
    print("|---|---|---|---|---|---|")
    for dim, budget in [(3, 600)] if parser.parse_args().quick else sizes:
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
            own, peak, draws, ess = pool.submit(run, dim, budget).result()
        print(f"| {dim} | {budget:,} | {own:.1f} | {peak:.0f} | {draws:.0f} | {ess:.0f} |")


if __name__ == "__main__":
    main()
