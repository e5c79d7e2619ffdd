"""Ask whether a swallowed drug is absorbed at once or after a lag, by comparing evidences.

Run as `python examples/model_comparison.py [--output docs/images] [--quick]`.

The data are one patient's blood levels of theophylline after one dose, from Robert Upton's study in
Boeckmann, Sheiner and Beal (1994): subject 1 of R's `Theoph`, without the level at time zero.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from torch.distributions import Normal

import torchmc as mc

DOSE = 4.02  # mg/kg
HOURS = np.array([0.25, 0.57, 1.12, 2.02, 3.82, 5.1, 7.03, 9.05, 12.12, 24.37])
LEVELS = np.array([2.84, 6.57, 10.5, 9.66, 8.58, 8.36, 7.47, 6.89, 5.94, 3.28])  # mg/L

# The two rates can change places if the volume changes too, so each posterior has two modes.
PRIOR = {
    "absorption": stats.lognorm(1.5, scale=0.5),
    "elimination": stats.lognorm(1.5, scale=0.2),
    "volume": stats.lognorm(2, scale=0.1),
    "sd": stats.halfnorm(0, 2),
}
PRIORS = {"at once": PRIOR, "after a lag": PRIOR | {"lag": stats.uniform(0, 0.25)}}


def simulate(p):
    """The level in one compartment, at each time of measurement."""
    hours, into, out = HOURS - p.get("lag", 0.0), p["absorption"], p["elimination"]
    shape = (np.exp(-out * hours) - np.exp(-into * hours)) / (into - out)
    return DOSE * into / p["volume"] * shape


def likelihood(levels, p):
    return Normal(levels, p["sd"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(), help="folder for the picture")
    parser.add_argument("--quick", action="store_true", help="rough fits, to check that it runs")
    args = parser.parse_args()

    figure, axes = plt.subplots(1, 2, figsize=(8, 3.4), sharey=True, layout="constrained")
    fits = {}
    for ax, (name, prior) in zip(axes, PRIORS.items(), strict=True):
        model = mc.Simulator(simulate, likelihood, prior, data=LEVELS, fast=["sd"])
        fit = fits[name] = mc.infer(model, seed=0, **({"tolerance": 0.2} if args.quick else {}))
        print(f"Absorbed {name}:\n{fit.summary()}\n")
        prediction = mc.predict(fit, model, num_samples=200 if args.quick else None, seed=0)
        mc.plot.fit(prediction, HOURS, axes=ax)
        title = f"{name}: log evidence {fit.log_evidence:.1f}"
        ax.set(title=title, xscale="log", xlabel="hours", ylabel="mg/L")
        ax.label_outer()
    print(mc.compare(fits))
    figure.savefig(args.output / "theophylline.png", dpi=100)


if __name__ == "__main__":
    main()
