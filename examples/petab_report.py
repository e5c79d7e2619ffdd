"""Fit a published model from its PEtab files, and write a report that can be sent on.

Run as `python examples/petab_report.py [--output docs/images] [--quick]`.

The files in `viral_load` state the model of Perelson and others, Science 271 (1996) 1582: the fall
of HIV in one patient's blood under a protease inhibitor. The 16 measurements, the constants and the
bounds are those of `Perelson_Science1996` in the PEtab benchmark collection (BSD 3-Clause licence).
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

import torchmc as mc
from torchmc.bridges import petab


def draw(posterior, model):
    figure = plt.figure(figsize=(9.5, 4.4), layout="constrained")
    left, right = figure.subfigures(1, 2)
    prediction = mc.predict(posterior, model, seed=0)
    (ax,) = mc.plot.fit(prediction, model.measurements["time"], axes=left.subplots())
    ax.set(xlabel="days of treatment", ylabel="copies of viral RNA per ml", yscale="log")
    mc.plot.corner(posterior, axes=right.subplots(3, 3))
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(), help="folder for the picture")
    parser.add_argument("--quick", action="store_true", help="a rough fit, to check that it runs")
    args = parser.parse_args()

    model = petab.load(Path(__file__).with_name("viral_load") / "problem.yaml")
    rough = {"tolerance": 0.2, "unsearched": 1, "init": model.nominal} if args.quick else {}
    posterior = mc.infer(model, seed=0, **rough)
    print(posterior.summary(), mc.diagnose(posterior, model), sep="\n\n")
    print("\nThe report is", mc.report(posterior, model, "viral-load.html", title="Viral load"))
    draw(posterior, model).savefig(args.output / "viral-load.png", dpi=100)


if __name__ == "__main__":
    main()
