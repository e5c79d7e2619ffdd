"""Fit a predator-prey ODE to 21 years of fur counts, from the prior, and forecast ten more.

Run as `python examples/ode_fit.py [--output docs/images] [--quick]`.

The data are the Hudson's Bay Company's pelts of snowshoe hare and Canada lynx, in thousands. They
and the priors are those of `hudson_lynx_hare-lotka_volterra` in posteriordb (Magnusson and others,
BSD 3-Clause licence).
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import integrate, stats
from torch.distributions import LogNormal

import torchmc as mc

# fmt: off
HARE = [30, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22, 25.4, 27.1, 40.3, 57, 76.6, 52.3, 19.5,
        11.2, 7.6, 14.6, 16.2, 24.7]
LYNX = [4, 6.1, 9.8, 35.2, 59.4, 41.7, 19, 13, 8.3, 9.1, 7.4, 8, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8,
        9.7, 10.1, 8.6]
# fmt: on
PELTS = np.column_stack([HARE, LYNX])
YEARS = np.arange(1900, 1921)
# The likelihood reads every fourth of these up to 1920. The rest give the curve and the forecast.
QUARTERS = np.arange(1900, 1930.1, 0.25)

RATE, CONTACT = stats.truncnorm(-2, np.inf, 1, 0.5), stats.truncnorm(-1, np.inf, 0.05, 0.05)
PRIOR = {
    "birth": RATE,
    "eaten": CONTACT,
    "death": RATE,
    "fed": CONTACT,
    "start": [stats.lognorm(1, scale=10)] * 2,
    "sd": [stats.lognorm(1, scale=np.exp(-1))] * 2,
}
# Only --quick starts here, in place of the search.
GUESS = {"birth": 0.5, "eaten": 0.03, "death": 0.8, "fed": 0.02, "start": [30, 6], "sd": [0.3] * 2}


def simulate(p):
    """`[quarter, species]`, the populations; NaN if the solver gives up."""

    def slope(logs, year):
        hare, lynx = np.exp(logs)
        return p["birth"] - p["eaten"] * lynx, p["fed"] * hare - p["death"]

    logs, report = integrate.odeint(slope, np.log(p["start"]), QUARTERS, full_output=True)
    return np.exp(logs) if report["message"] == "Integration successful." else np.nan


def likelihood(populations, p):
    return LogNormal(populations[: 4 * len(YEARS) : 4].log(), p["sd"])


def draw(prediction):
    curves, counts = prediction.band(0.9), prediction.band(0.9, of="replicates")
    figure, axes = plt.subplots(2, figsize=(7.5, 4.6), sharex=True, layout="constrained")
    for column, (ax, name) in enumerate(zip(axes, ["hare", "lynx"], strict=True)):
        low, median, high = curves[..., column]
        ax.fill_between(QUARTERS, low, high, alpha=0.3, linewidth=0, label="90% of curves")
        ax.plot(QUARTERS, median)
        ax.vlines(YEARS, *counts[::2, :, column], color="grey", lw=1, label="90% of new counts")
        ax.plot(YEARS, PELTS[:, column], "o", color="black", markersize=4, label="data")
        ax.set(ylabel=f"{name} pelts, thousands", ylim=(0, None), xlim=(1899.5, 1930))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(), help="folder for the picture")
    parser.add_argument("--quick", action="store_true", help="a rough fit, to check that it runs")
    args = parser.parse_args()

    model = mc.Simulator(simulate, likelihood, PRIOR, data=PELTS, fast=["sd"])
    rough = {"tolerance": 0.2, "unsearched": 1, "init": GUESS} if args.quick else {}
    posterior = mc.infer(model, seed=0, **rough)
    print(posterior.summary())

    prediction = mc.predict(posterior, model, num_samples=200 if args.quick else None, seed=0)
    low, median, high = prediction.band(0.9)[:, QUARTERS == 1925, 1].ravel()
    print(f"Lynx in 1925: {median:.0f} thousand; with probability 90%, {low:.0f} to {high:.0f}.")
    draw(prediction).savefig(args.output / "lynx-and-hare.png", dpi=100)


if __name__ == "__main__":
    main()
