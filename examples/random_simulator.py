"""Fit a random epidemic that can be simulated, but whose likelihood nobody has written down.

Run as `python examples/random_simulator.py [--output docs/images] [--quick]`.

The data are one run of the simulator, so the true parameters are known.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import torchmc as mc

PEOPLE, FIRST_ILL, DAYS = 1000, 10, 20
PRIOR = {
    "contact": stats.uniform(0.2, 1.3),
    "recovery": stats.uniform(0.05, 0.55),
    "reported": stats.uniform(0.1, 0.8),
}
TRUTH = {"contact": 0.8, "recovery": 0.3, "reported": 0.5}


def simulate(p, rng):
    """The cases that are reported on each day. Who is ill, and who recovers, is never seen."""
    well, ill, cases = PEOPLE - FIRST_ILL, FIRST_ILL, []
    for _ in range(DAYS):
        infected = rng.binomial(well, -np.expm1(-p["contact"] * ill / PEOPLE))
        well, ill = well - infected, ill + infected - rng.binomial(ill, p["recovery"])
        cases.append(rng.binomial(infected, p["reported"]))
    return cases


def draw(posterior, model):
    figure = plt.figure(figsize=(9.5, 4.4), layout="constrained")
    left, right = figure.subfigures(1, 2)
    prediction = mc.predict(posterior, model, seed=0)
    (ax,) = mc.plot.fit(prediction, np.arange(1, DAYS + 1), axes=left.subplots())
    ax.set(xlabel="day", ylabel="reported cases", xticks=range(0, DAYS + 1, 5))
    mc.plot.corner(posterior, truth=TRUTH, axes=right.subplots(3, 3))
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(), help="folder for the picture")
    parser.add_argument("--quick", action="store_true", help="a rough fit, to check that it runs")
    args = parser.parse_args()

    observed = simulate(TRUTH, np.random.default_rng(0))
    model = mc.Simulator(simulate, prior=PRIOR, data=observed)
    posterior = mc.infer(model, max_evaluations=40 if args.quick else 1000, seed=0)
    print(posterior.summary())
    draw(posterior, model).savefig(args.output / "outbreak.png", dpi=100)


if __name__ == "__main__":
    main()
