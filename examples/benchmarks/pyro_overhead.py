"""CPU time per step under Pyro's MCMC driver: our random walk beside Pyro's own.

Each run has as many warm-up steps as draws, which is the driver's default, and includes start-up.
The kernels take turns, and each one's fastest run counts.
"""

import argparse
import time

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, RandomWalkKernel

import torchmc as mc

EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(1000, 25, generator=generator)
LABELS = torch.bernoulli(INPUTS[:, 0].sigmoid(), generator=generator)


def one_normal():
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.tensor(1.0))


def eight_schools():
    mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
    spread = pyro.sample("spread", dist.HalfCauchy(5.0))
    with pyro.plate("schools", 8):
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
        pyro.sample("effect", dist.Normal(mean + spread * offset, ERRORS), obs=EFFECTS)


def logistic_regression():
    weights = pyro.sample("weights", dist.Normal(torch.zeros(25), 1.0).to_event(1))
    with pyro.plate("rows", 1000):
        pyro.sample("label", dist.Bernoulli(logits=INPUTS @ weights), obs=LABELS)


def microseconds_per_step(kernel, num_samples):
    pyro.set_rng_seed(0)
    start = time.process_time()
    MCMC(kernel, num_samples=num_samples, disable_progbar=True).run()
    return (time.process_time() - start) / (2 * num_samples) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few steps, to check that it runs")
    num_samples, repeats = (50, 1) if parser.parse_args().quick else (1000, 5)
    torch.set_num_threads(1)
    print("| Model | torchmc, µs per step | Pyro, µs per step | Ratio |\n|---|--:|--:|--:|")
    for model in one_normal, eight_schools, logistic_regression:
        times = [
            [
                microseconds_per_step(kernel, num_samples)
                for kernel in (mc.PyroKernel(model, mc.RandomWalk()), RandomWalkKernel(model))
            ]
            for _ in range(repeats)
        ]
        ours, theirs = map(min, zip(*times, strict=True))
        name = model.__name__.replace("_", " ")
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
