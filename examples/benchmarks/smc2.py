"""Time `smc2` against the `particles` package on stochastic volatility, on one thread.

Run as `python examples/benchmarks/smc2.py [--quick]`. Both get the same data, prior, particle
counts, resampling threshold and moves per stage. Without `particles`, only torchmc is run.
"""

import argparse
import importlib.util
import time
import warnings

import numpy as np
import torch
from torch import distributions as dist

import torchmc as mc

NUM_MOVES = 4
NAMES = ("mu", "rho", "sigma")


def simulate(length):
    rng, x, returns = np.random.default_rng(0), -1.0, []
    for _ in range(length):
        x = -1 + 0.9 * (x + 1) + 0.4 * rng.normal()
        returns.append(np.exp(x / 2) * rng.normal())
    return np.array(returns)


def ours(returns, count, size, num_moves=NUM_MOVES):
    target = mc.ParticleFilter(
        returns,
        {"mu": dist.Normal(0.0, 2.0), "rho": dist.Beta(9.0, 1.0), "sigma": dist.Gamma(2.0, 4.0)},
        initial=lambda v: dist.Normal(v["mu"], v["sigma"] / (1 - v["rho"] ** 2).sqrt()),
        transition=lambda v, x, t: dist.Normal(v["mu"].lerp(x, v["rho"]), v["sigma"]),
        emission=lambda v, x, t: dist.Normal(0.0, (x / 2).exp()),
        num_particles=size,
    )
    result = mc.smc2(
        target, num_particles=count, num_moves=num_moves, grow_filters=False, seed=0, progress=False
    )
    return result.log_evidence, [result.samples[name].mean().item() for name in NAMES]


def theirs(returns, count, size):
    import particles
    from particles import distributions, smc_samplers, state_space_models

    np.random.seed(0)
    laws = distributions.Normal(0.0, 2.0), distributions.Beta(9, 1), distributions.Gamma(2, 4)
    model = smc_samplers.SMC2(
        ssm_cls=state_space_models.StochVol,
        prior=distributions.StructDist(dict(zip(NAMES, laws, strict=True))),
        data=returns,
        init_Nx=size,
        wastefree=False,
        len_chain=NUM_MOVES + 1,
    )
    run = particles.SMC(fk=model, N=count, ESSrmin=0.5)
    run.run()
    return run.logLt, [run.W @ run.X.theta[name] for name in NAMES]


def main(length, count, size):
    methods = {
        f"torchmc, {NUM_MOVES} moves": ours,
        "torchmc, default moves": lambda *sizes: ours(*sizes, num_moves=None),
    }
    if importlib.util.find_spec("particles"):
        methods = {f"particles, {NUM_MOVES} moves": theirs, **methods}
    returns, baseline = simulate(length), None
    print(f"{length} observations, {count} parameter particles, filters of {size}.\n")
    print("| Method | CPU seconds | Speed-up | Log evidence | Means of mu, rho, sigma |")
    print("|---|--:|--:|--:|---|")
    for name, method in methods.items():
        method(returns[:3], 20, 10)  # imports and compilation
        began = time.process_time()
        log_evidence, means = method(returns, count, size)
        seconds = time.process_time() - began
        baseline = seconds if method is theirs else baseline
        ratio = f"{baseline / seconds:.1f}" if baseline else ""
        listed = ", ".join(f"{mean:.2f}" for mean in means)
        print(f"| {name} | {seconds:.1f} | {ratio} | {log_evidence:.2f} | {listed} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short series and few particles")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mc.SamplingWarning)
    np.seterr(invalid="ignore")  # `particles` builds models for proposals outside the prior
    main(*((15, 40, 30) if parser.parse_args().quick else (100, 500, 100)))
