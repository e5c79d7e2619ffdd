"""Which measurements tell window glass from other glass? Run `python -m torchmc.demo`."""

import argparse
import textwrap
from collections.abc import Sequence

import torch

from torchmc._mcmc.sample import sample
from torchmc._results.chains import Chains
from torchmc.gp import GPClassification, load_glass

__all__: list[str] = []

_EVALUATIONS = 8_000
_QUICK_EVALUATIONS = 600
_MEASUREMENTS = (
    "refractive index",
    "sodium",
    "magnesium",
    "aluminium",
    "silicon",
    "potassium",
    "calcium",
    "barium",
    "iron",
)
_INTRODUCTION = """\
A Gaussian process classifier tells window glass from other glass, in 214 fragments with nine
measurements each (B. German, UCI Machine Learning Repository, CC BY 4.0). Each measurement has a
length scale. Their likelihood can only be estimated, and the sampler is given no gradient of it.
Kernel HMC learns one as it goes, and still draws from the exact posterior."""


def _sample(max_evaluations: int, seed: int, progress: bool = True) -> Chains:
    target = GPClassification(*load_glass(whiten=True))
    return sample(target, max_evaluations=max_evaluations, seed=seed, progress=progress)


def _explain(chains: Chains) -> list[str]:
    """Say in words what the draws show, and how far to trust them."""
    assert isinstance(chains.samples, dict)
    lengths = chains.samples["lengthscale"].flatten(0, 1)
    low, median, high = lengths.quantile(lengths.new_tensor([0.05, 0.5, 0.95]), dim=0).tolist()
    shortest = torch.bincount(lengths.argmin(1), minlength=len(median)) / len(lengths)
    order = sorted(range(len(median)), key=median.__getitem__)
    table = [f"{'':20}{'median':>6}{'90% interval':>16}{'P(shortest)':>13}"]
    for i in order:
        name, interval = f"[{i}] {_MEASUREMENTS[i]}", f"{low[i]:.1f} to {high[i]:.1f}"
        table.append(f"{name:20}{median[i]:6.1f}{interval:>16}{shortest[i]:13.2f}")

    rows = chains.summary().values()
    r_hat = max(row["r_hat"] for row in rows)
    ess = min(min(row["ess_bulk"], row["ess_tail"]) for row in rows)
    verdict = (
        "The chains agree"
        if all(row["r_hat"] < 1.05 for row in rows)
        else "The chains do not agree yet, so do not rely on these figures"
    )
    meaning = (
        "A short length scale means that the class changes quickly with that measurement. Here "
        f"{_MEASUREMENTS[order[0]]} matters most and {_MEASUREMENTS[order[-1]]} least. The inputs "
        "are whitened, so each stands for what those before it do not explain, and length scales "
        "are in standard deviations."
    )
    trust = (
        f"{verdict}: the largest R-hat is {r_hat:.3f}, and it should be under 1.05. The "
        f"{chains.num_evaluations:,} likelihood estimates gave at least {ess:.0f} effective draws "
        "of each length scale."
    )
    return [textwrap.fill(meaning, 96), "\n".join(table), textwrap.fill(trust, 96)]


def _main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torchmc.demo", description=_INTRODUCTION)
    parser.add_argument("--quick", action="store_true", help="a run too short to converge")
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default 0)")
    options = parser.parse_args(arguments)
    if options.seed < 0:
        parser.error("--seed must not be negative")
    print(textwrap.fill(_INTRODUCTION, 96), end="\n\n", flush=True)
    chains = _sample(_QUICK_EVALUATIONS if options.quick else _EVALUATIONS, options.seed)
    print(chains.summary(), *_explain(chains), sep="\n\n")


if __name__ == "__main__":
    _main()
