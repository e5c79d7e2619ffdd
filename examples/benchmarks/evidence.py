"""Compare the moves of `smc` by the error of the log evidence, at equal evaluations.

Run as `python examples/benchmarks/evidence.py [--quick]`. With `--pocomc` it runs that package
instead, at its defaults, which takes minutes for each seed.
"""

import argparse
import warnings

import numpy as np
import torch
from scipy import stats
from torch import distributions as dist

import torchmc as mc

DIM, START_SD = 8, 20.0
START = dist.Independent(dist.Normal(torch.zeros(DIM).double(), START_SD), 1)
TOYS = {"banana": mc.toys.Banana(DIM), "flower": mc.toys.Flower(DIM)}
# The slower a move, the fewer its seeds.
MOVES = {
    "RandomWalk": (mc.RandomWalk(), 10),
    "AdaptiveMetropolis": (mc.AdaptiveMetropolis(), 10),
    "Kameleon": (mc.Kameleon(), 4),
    "KernelHMC": (mc.KernelHMC(), 4),
    "default": (None, 10),
}


def likelihood_of(toy):
    """What makes `toy` the posterior under the prior `START`; its normaliser is the evidence."""
    return lambda x: toy(x) - START.log_prob(x)


def ours(toy, kernel, budget, seed):
    target = mc.Target(likelihood_of(toy), START)
    particles = mc.smc(target, kernel, max_evaluations=budget, seed=seed, progress=False)
    return particles.log_evidence, particles.log_evidence_error, particles.num_evaluations


def pocomcs(toy, seed):
    import pocomc

    sampler = pocomc.Sampler(
        prior=pocomc.Prior([stats.norm(0, START_SD)] * DIM),
        likelihood=lambda x: likelihood_of(toy)(torch.as_tensor(x)).numpy(),
        vectorize=True,
        random_state=seed,
    )
    sampler.run(progress=False)
    return *sampler.evidence(), sampler.calls


def report(name, method, runs, baseline=None):
    """Print one row, and return its root-mean-square error."""
    values, stated, evaluations = np.array(runs, dtype=float).T
    errors = values - TOYS[name].log_normalizer
    rms = np.sqrt(np.mean(errors**2))
    cells = [
        name,
        method,
        f"{evaluations.mean():,.0f}",
        f"{rms:.3f}",
        f"{rms / baseline:.2f}" if baseline else "",
        f"{errors.mean():+.3f}",
        f"{np.sum(np.abs(errors) < 2 * stated)} of {len(runs)}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return rms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed, 3,000 evaluations")
    parser.add_argument("--pocomc", type=int, metavar="SEEDS", help="run pocoMC instead")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mc.SamplingWarning)
    budget = 3000 if options.quick else 50_000

    print(
        "| Target | Move | Evaluations | RMS error | Ratio to RandomWalk | Mean error "
        "| Within 2 stated errors |\n|---|---|--:|--:|--:|--:|--:|"
    )
    for name, toy in TOYS.items():
        if options.pocomc:
            report(name, "pocoMC", [pocomcs(toy, seed) for seed in range(options.pocomc)])
            continue
        baseline = None
        for method, (kernel, num_seeds) in MOVES.items():
            seeds = range(1 if options.quick else num_seeds)
            rms = report(name, method, [ours(toy, kernel, budget, s) for s in seeds], baseline)
            baseline = baseline or rms


if __name__ == "__main__":
    main()
