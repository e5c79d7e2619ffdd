"""Map the ground between two boreholes from travel times, and show where the map is uncertain.

Run as `python examples/field_map.py [--output docs/images] [--quick]`.

The unknowns are the log slownesses of 256 cells. The data are simulated, so the truth is known.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import spatial, stats
from torch.distributions import Normal

import torchmc as mc

SPREAD, LENGTH, NOISE = 0.08, 0.4, 0.004
# Sound goes from each source in the left hole to each receiver in the right. None is deep.
SOURCES, RECEIVERS = [0.05, 0.25, 0.45, 0.65], [0.05, 0.25, 0.45, 0.65]
RAYS = [(source, receiver) for source in SOURCES for receiver in RECEIVERS]


def field_prior(side):
    """A Matérn field on the unit square, row by row."""
    centres = (np.argwhere(np.ones((side, side))) + 0.5) / side
    gaps = np.sqrt(3) * spatial.distance.cdist(centres, centres) / LENGTH
    return stats.multivariate_normal(cov=SPREAD**2 * (1 + gaps) * np.exp(-gaps))


def ray_lengths(side, pieces=1000):
    """`[ray, cell]`, how far each straight ray goes in each cell."""
    across, lengths = (np.arange(pieces) + 0.5) / pieces, []
    for source, receiver in RAYS:
        depths = source + (receiver - source) * across
        counts = np.histogram2d(depths, across, side, [[0, 1], [0, 1]])[0]
        lengths.append(counts.ravel() / pieces * np.hypot(1, receiver - source))
    return np.array(lengths)


def draw(truth, mean, sd):
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.3), sharey=True, layout="constrained")
    signed = {"cmap": "RdBu_r", "vmin": -2.5 * SPREAD, "vmax": 2.5 * SPREAD}
    panels = [
        ("true log slowness", truth, signed),
        ("posterior mean", mean, signed),
        ("posterior sd, and the rays", sd, {"cmap": "viridis"}),
    ]
    for ax, (title, values, colours) in zip(axes, panels, strict=True):
        figure.colorbar(ax.imshow(values, extent=(0, 1, 1, 0), **colours), shrink=0.8)
        ax.set(title=title, xlabel="distance")
    axes[0].set(ylabel="depth")
    axes[2].plot([0, 1], np.transpose(RAYS), color="white", linewidth=0.5)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(), help="folder for the picture")
    parser.add_argument("--quick", action="store_true", help="four cells, to check that it runs")
    args = parser.parse_args()

    side, rng = 2 if args.quick else 16, np.random.default_rng(0)
    prior, lengths = field_prior(side), ray_lengths(side)

    def travel_times(log_slowness):  # call your solver here
        return lengths @ np.exp(log_slowness)

    truth = prior.rvs(random_state=rng)
    observed = rng.normal(travel_times(truth), NOISE)
    model = mc.Simulator(travel_times, lambda times, _: Normal(times, NOISE), prior, data=observed)
    posterior = mc.infer(model, seed=0, **({"tolerance": 0.2} if args.quick else {}))

    fields = posterior.resample(4000, seed=0).samples.numpy()
    low, high = np.quantile(fields, [0.05, 0.95], axis=0)
    print(f"{posterior.num_evaluations:,} solves, and an error of {posterior.error:.3f}.")
    held = np.mean((low < truth) & (truth < high))
    print(f"The 90% interval holds the truth in {held:.0%} of cells.")
    maps = np.reshape([truth, fields.mean(0), fields.std(0)], (3, side, side))
    draw(*maps).savefig(args.output / "tomography.png", dpi=100)


if __name__ == "__main__":
    main()
