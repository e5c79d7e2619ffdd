"""Draw each of torchmc's plots, and save the pictures that the manual shows.

Run as `python examples/plots.py [--output docs/images] [--quick]`.
"""

import argparse
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.distributions import Normal

import torchmc as mc


def sample(target, kernel, budget, **options):
    return mc.sample(target, kernel, max_evaluations=budget, seed=0, progress=False, **options)


def new_axes(width=6.0, height=3.6, **options):
    return plt.subplots(figsize=(width, height), layout="constrained", **options)[1]


def posterior_panels(budget):
    times = np.linspace(0, 3, 12)
    model = mc.Simulator(
        lambda p: np.cos(p["speed"] * times + p["phase"]),
        lambda wave, p: Normal(wave, 0.2),
        {"speed": Normal(0.5, 1.5), "phase": Normal(0.0, 1.0)},
        data=np.cos(2 * times + 1) + 0.2 * np.random.default_rng(0).normal(size=12),
    )
    posterior = mc.infer(model, max_evaluations=budget, seed=0, progress=False)
    left, middle, right = plt.figure(figsize=(11, 3.7), layout="constrained").subfigures(1, 3)
    mc.plot.corner(posterior, truth={"speed": 2, "phase": 1}, axes=left.subplots(2, 2))
    mc.plot.convergence(posterior, axes=right.subplots(2, sharex=True))
    prediction = mc.predict(posterior, model, num_samples=budget // 4, seed=0)
    return mc.plot.fit(prediction, times, axes=middle.subplots())[0]


def pictures(budget):
    """Yield a name and some axes of each figure."""
    yield "posterior", posterior_panels(budget)

    banana = mc.toys.Banana(twist=0.12, variance=16)
    # The sampler sees values only, as it would those of a simulator.
    black_box = mc.BlackBox(lambda x: banana(x).numpy(), vectorized=True)
    chains = sample(black_box, mc.KernelHMC(), budget, init=[0.0, 0.0])
    ax = new_axes(8, 3.8)
    ax.set(xlim=(-13, 13), ylim=(-6, 14))
    mc.plot.gradient_field(chains, ax=ax)
    yield "banana", mc.plot.trajectories(chains, ax=ax)

    chains = sample(banana, mc.Kameleon(), 8 * budget, num_chains=16)
    yield "proposals", mc.plot.proposals(chains, ax=new_axes())

    draws, fresh = banana.sample(budget // 8, seed=0), banana.sample(1000, seed=1)
    lite = mc.surrogates.Lite().fit(draws)
    ax = new_axes(4.5)
    yield "surrogate-fit", mc.plot.surrogate_fit(lite, points=fresh, values=banana(fresh), ax=ax)

    chains = sample(mc.toys.Gaussian(10), mc.KernelHMC(), budget, init=[30.0] * 10)
    yield "warmup", mc.plot.warmup(chains, axes=new_axes(6, 4, nrows=2, sharex=True))[0]

    target = mc.Target(mc.toys.Gaussian(5), Normal(torch.zeros(5, dtype=torch.float64), 30.0))
    particles = mc.smc(target, num_particles=budget // 10, seed=0, progress=False)
    axes = new_axes(6, 4, nrows=2, sharex=True)
    yield "temperatures", mc.plot.temperatures(particles, axes=axes)[0]

    def rosenbrock(x):
        return (1 - x[..., 0]) ** 2 + 10 * (x[..., 1] - x[..., 0] ** 2) ** 2

    def disc(x):
        return x.square().sum(-1, keepdim=True) - 1

    best = mc.minimize(rosenbrock, [-0.8, 0.5], ineq=disc, record_path=True)
    yield "optimizer-path", mc.plot.optimizer_path(best, rosenbrock, ineq=disc, ax=new_axes(5, 4))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(), help="folder for the pictures")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    if args.quick:
        warnings.simplefilter("ignore", mc.SamplingWarning)
    for name, ax in pictures(600 if args.quick else 8000):
        path = args.output / f"{name}.png"
        ax.figure.figure.savefig(path, dpi=100)  # ax.figure may be a subfigure
        print(f"Saved {path}")
