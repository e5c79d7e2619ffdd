"""The experiments of "Gradient-free Hamiltonian Monte Carlo with efficient kernel exponential
families" (Strathmann et al., 2015). Each prints a table and saves a picture.

The samplers are the paper's plain ones, with unit mass and step sizes set by hand. All four take
about eight minutes on one core; `--only` runs one. docs/published.md has the published figures.
"""

import argparse
import math
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import torchmc as mc
from torchmc.surrogates import Finite, Lite, Surrogate


class TrueGradient(Surrogate):
    """Turns KernelHMC into ordinary HMC with the very same settings, by way of private hooks."""

    def __init__(self, target):
        super().__init__()
        self.target = target
        self.fit(target.sample(2, seed=0))

    def _fit(self, points, values):
        pass

    def _log_density(self, points):
        return self.target(points)

    @torch.enable_grad()
    def _gradient(self, points):
        points = points.detach().requires_grad_()
        return torch.autograd.grad(self.target(points).sum(), points)[0]


def run(target, kernel, **sizes):
    return mc.sample(target, kernel, seed=0, progress=False, compile=False, **sizes)


def acceptance(chains):
    return chains.accepted.double().mean().item()


def score(chains):
    """Acceptance, and the least and the mean ESS over coordinates, averaged over chains."""
    ess = torch.stack([mc.diagnostics.ess(chain[None], kind="mean") for chain in chains.samples])
    ess = ess.nan_to_num(1.0)  # A chain that never moved is worth one draw.
    return [acceptance(chains), ess.amin(1).mean().item(), ess.mean().item()]


def print_table(title, columns, rows):
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    for name, values in rows.items():
        lines.append([name, *(f"{value:.{2 if value < 10 else 0}f}" for value in values)])
    print(f"\n{title}\n")
    for name, *cells in lines:
        print(f"| {name:28} |" + "".join(f" {cell:>12} |" for cell in cells), flush=True)


def fit_finite(points, **options):
    """As many features as points, tuned on 500 features at most to save time."""
    tuned = Finite(num_features=min(len(points), 500), **options).fit(points)
    options |= {"bandwidth": tuned.bandwidth, "ridge": tuned.ridge}
    return Finite(num_features=len(points), **options).fit(points)


def banana(quick):
    """KMC approaches HMC as its training set grows."""
    target, sizes = mc.toys.Banana(8), [20, 40] if quick else [50, 200, 1000, 2000]
    draws, length = target.sample(2000, seed=1), 10 if quick else 2000
    hamiltonian = {"step_size": (0.6, 1.3), "num_steps": (10, 100)}
    kernels = {
        "Random walk": mc.RandomWalk(step_size=1.0),
        "Kameleon, n = 1000": mc.Kameleon(points=draws[:1000], whiten=False),
        "HMC": mc.KernelHMC(surrogate=TrueGradient(target), **hamiltonian),
    }
    for n in sizes:
        surrogate = fit_finite(draws[:n], whiten=False)
        kernels[f"KMC finite, n = {n}"] = mc.KernelHMC(surrogate=surrogate, **hamiltonian)
    rows = {}
    for name, kernel in kernels.items():
        warmup = length // 4 if isinstance(kernel, mc.Kameleon) else 0
        starts = target.sample(8, seed=2)
        chains = run(target, kernel, starts=starts, num_warmup=warmup, num_samples=length)
        rows[name] = [*score(chains), chains.samples.mean(1).norm(dim=1).mean().item()]
    columns = ["acceptance", "least ESS", "mean ESS", "norm of mean"]
    print_table(f"8-d banana, per chain of {length} draws", columns, rows)

    figure, axes = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
    values = list(rows.values())
    for column, ax in enumerate(axes):
        ax.semilogx(sizes, [row[column] for row in values[3:]], "o-", label="KMC finite")
        for i, name in enumerate(list(rows)[:3]):
            ax.axhline(values[i][column], color=f"C{i + 1}", linestyle="--", label=name)
        ax.set(xlabel="training points", ylabel=columns[column])
        ax.set_ylim(0, 1.1 * max(row[column] for row in values))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def gaussians(quick):
    """The acceptance of single trajectories falls as the dimension grows."""
    sizes, count = ([20], 10) if quick else ([500, 2000], 200)
    heavy = {"covariance": "rational_quadratic", "shape": 0.6}
    settings = [
        ("Isotropic", [2, 8, 16, 32, 64, 128], (100, 1000), {}),
        ("Rotated", [2, 4, 8, 16, 32], (10, 100), heavy),
    ]
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    for ax, (title, dims, num_steps, options) in zip(axes, settings, strict=True):
        dims, rows = dims[:2] if quick else dims, {}
        for dim in dims:
            torch.manual_seed(dim)
            scales = torch.empty(dim).exponential_().sqrt() if title == "Rotated" else 1.0
            target = mc.toys.Gaussian(dim, scales=scales)
            surrogates = {"HMC": TrueGradient(target)}
            for n in sizes:
                surrogate = fit_finite(target.sample(n), whiten=False, **options)
                surrogates[f"KMC finite, n = {n}"] = surrogate
            if title == "Rotated":
                surrogates[f"n = {n}, whitened"] = fit_finite(target.sample(n), **options)
            for name, surrogate in surrogates.items():
                kernel = mc.KernelHMC(surrogate=surrogate, step_size=0.1, num_steps=num_steps)
                starts = target.sample(count)
                chains = run(target, kernel, starts=starts, num_warmup=0, num_samples=1)
                rows.setdefault(name, []).append(acceptance(chains))
        print_table(f"{title} Gaussian, {count} trajectories", [f"d = {d}" for d in dims], rows)
        for name, values in rows.items():
            ax.semilogx(dims, values, "o-", label=name)
        ax.set(title=f"{title} Gaussian", xlabel="dimension", xticks=dims, xticklabels=dims)
        ax.minorticks_off()
    axes[0].set(ylabel="acceptance", ylim=(0, 1.05))
    figure.legend(*axes[1].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def tails(quick):
    """Where lite has no data its gradient fades, and KMC becomes a random walk."""
    target, count = mc.toys.Gaussian(2, scales=1.0), 20 if quick else 2000
    draws = target.sample(50 if quick else 500, seed=1)
    surrogates = {
        "lite": Lite(bandwidth=2.0).fit(draws),
        "finite": Finite(bandwidth=2.0).fit(draws),
    }
    kernels = {"Random walk": mc.RandomWalk(step_size=1.0)}
    for name, surrogate in surrogates.items():
        kernels[f"KMC {name}"] = mc.KernelHMC(surrogate=surrogate, step_size=0.1, num_steps=10)
    distances, rows = [1, 2, 4, 8, 16, 32], {}
    angles = torch.linspace(0, 2 * math.pi, count, dtype=torch.float64)
    for distance in distances:
        starts = distance * torch.stack([angles.cos(), angles.sin()], 1)
        for name, kernel in kernels.items():
            chains = run(target, kernel, starts=starts, num_warmup=0, num_samples=1)
            rows.setdefault(f"{name}, acceptance", []).append(acceptance(chains))
        for name, surrogate in surrogates.items():
            norm = surrogate.gradient(starts).norm(dim=1).mean().item()
            rows.setdefault(f"{name.title()}, norm of the gradient", []).append(norm)
    print_table(f"{count} steps from radius r", [f"r = {r}" for r in distances], rows)

    figure, axes = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
    axes[0].set(title="Lite's gradient", xlim=(-10, 10), ylim=(-10, 10))
    mc.plot.gradient_field(surrogates["lite"], points=draws, ax=axes[0])
    for i, name in enumerate(surrogates):
        axes[1].semilogx(distances, rows[f"{name.title()}, norm of the gradient"], f"C{i + 1}o-")
    for name in kernels:
        axes[2].semilogx(distances, rows[f"{name}, acceptance"], "o-", label=name)
    axes[1].set(ylabel="norm of the learned gradient")
    axes[2].set(ylabel="acceptance", ylim=(0, 1.05))
    for ax in axes[1:]:
        ax.set(xlabel="distance from the mode", xticks=distances, xticklabels=distances)
        ax.minorticks_off()
    axes[2].legend()
    return figure


def glass(quick):
    """The pseudo-marginal posterior of a GP classifier's nine length scales."""
    inputs, labels = mc.gp.load_glass(whiten=True)
    model = mc.gp.GPClassification(inputs, labels, standardize=False)
    # As in the authors' code, theta = -log(length scale) ~ N(0, variance 5).
    prior = torch.distributions.Normal(torch.zeros(9, dtype=torch.float64), math.sqrt(5))
    target = mc.Target(lambda theta: model({"lengthscale": (-theta).exp()}), prior, noisy=True)
    warmup, length = (10, 10) if quick else (1200, 5000)
    # Their samplers are fitted once, to 1000 draws of an earlier run.
    pilot = run(target, None, init=torch.zeros(9), max_evaluations=100 if quick else 8000)
    draws = pilot.samples.flatten(0, 1)
    draws = draws[torch.linspace(0, len(draws) - 1, min(len(draws), 1000)).long()]
    lite = Lite(num_centers=1000, whiten=False).fit(draws)
    kernels = {
        "Random walk": mc.RandomWalk(step_size=0.54),
        "Adaptive Metropolis": mc.AdaptiveMetropolis(),
        "Kameleon": mc.Kameleon(points=draws),
        "KMC lite": mc.KernelHMC(surrogate=lite, step_size=(0.01, 0.1), num_steps=(1, 10)),
        "KMC lite, longer steps": mc.KernelHMC(
            surrogate=lite, step_size=(0.1, 0.3), num_steps=(5, 15)
        ),
        "KernelHMC()": mc.KernelHMC(),
    }
    sizes = {"num_chains": 1, "num_warmup": warmup, "num_samples": length}
    runs = {name: run(target, k, init=torch.zeros(9), **sizes) for name, k in kernels.items()}
    columns = ["acceptance", "least ESS", "mean ESS"]
    rows = {name: score(chains) for name, chains in runs.items()}
    print_table(f"Glass, one chain of {warmup} + {length} steps", columns, rows)
    pooled = torch.cat([pilot.samples.flatten(0, 1), runs["KernelHMC()"].samples[0]])
    moments = {"mean": pooled.mean(0).tolist(), "sd": pooled.std(0).tolist()}
    print_table(
        "The posterior, from both KernelHMC() runs", [f"theta[{i}]" for i in range(9)], moments
    )

    figure, axes = plt.subplots(
        2, 3, figsize=(9, 4), sharex=True, sharey=True, layout="constrained"
    )
    for ax, (name, chains) in zip(axes.flat, runs.items(), strict=True):
        ax.plot(chains.samples[0, :, 0], linewidth=0.4)
        ax.set_title(name)
    figure.supxlabel("draw")
    figure.supylabel("theta[0]")
    return figure


if __name__ == "__main__":
    experiments = {job.__name__: job for job in (banana, gaussians, tails, glass)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=experiments, help="run one experiment")
    parser.add_argument("--output", type=Path, default=Path(), help="folder for the pictures")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    # Several of these samplers mix badly, which is what the tables are there to show.
    warnings.simplefilter("ignore", mc.SamplingWarning)
    for name in [args.only] if args.only else experiments:
        experiments[name](args.quick).savefig(args.output / f"published-{name}.png", dpi=90)
