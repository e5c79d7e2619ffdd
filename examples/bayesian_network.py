"""Sample the weights of a small network, and see its doubt grow where it has no data."""

import argparse
import warnings

import torch
from torch import distributions as dist
from torch import nn

import torchmc as mc


def curve(x):
    return torch.sin(2 * x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick

    torch.manual_seed(0)
    x = torch.cat([torch.linspace(-2, -0.7, 20), torch.linspace(0.7, 2, 20)])[:, None]
    y = curve(x) + 0.2 * torch.randn_like(x)

    network = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
    target = mc.ModuleTarget(
        network,
        x,
        lambda mean, noise: dist.Normal(mean, noise).log_prob(y),
        prior={"noise": dist.LogNormal(-1.0, 0.5)},
    )
    kernel = mc.HMC(mass="diagonal", target_accept=0.9, max_steps=4 if quick else 64)
    length = 30 if quick else 160
    with warnings.catch_warnings():
        # Hidden units can swap places, so chains never agree on weights. Judge the predictions.
        warnings.filterwarnings("ignore", "R-hat|The effective", mc.SamplingWarning)
        chains = mc.sample(target, kernel, num_warmup=length, num_samples=length, seed=0)

    grid = torch.linspace(-3, 3, 9)
    curves = target.predict(chains.samples, grid[:, None])[..., 0]
    print(f"The noise has sd {chains.samples['noise'].mean():.2f}; it was simulated with 0.2.")
    print("The data lie between 0.7 and 2, on both sides of zero.")
    print("     x   truth    mean      sd   R-hat")
    columns = (
        grid,
        curve(grid),
        curves.mean((0, 1)),
        curves.std((0, 1)),
        mc.diagnostics.rhat(curves),
    )
    for row in zip(*columns, strict=True):
        print("  ".join(f"{value:6.2f}" for value in row))


if __name__ == "__main__":
    main()
