"""An epidemic through `infer`, then a classifier through `sample`: `python -m torchmc.demo`."""

import argparse
import textwrap
from collections.abc import Sequence

import numpy as np
import torch
from scipy import integrate, stats
from torch import Tensor
from torch.distributions import Distribution, NegativeBinomial

from torchmc._infer.infer import infer
from torchmc._mcmc.sample import sample
from torchmc._results.chains import Chains
from torchmc._results.posterior import Posterior
from torchmc._targets.simulator import Simulator
from torchmc.gp import GPClassification, load_glass

__all__: list[str] = []

_WIDTH = 96

_BOYS = 763
_IN_BED = (3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4)
_QUICK_SOLVES = 30
_EPIDEMIC = """\
1. Influenza went through a boarding school of 763 boys, and those in bed were counted for 14 days
(British Medical Journal, 1978). An SIR model explains the counts by a rate of contact, a rate of
recovery and the number first ill; a fourth parameter is the spread of the counts. mc.infer gets the
prior and the ODE solver, with no gradient and no starting guess."""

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
_GLASS = """\
2. A Gaussian process classifier tells window glass from other glass, in 214 fragments with nine
measurements each (B. German, UCI Machine Learning Repository, CC BY 4.0). Each measurement has a
length scale. Their likelihood can only be estimated, and mc.sample is given no gradient of it.
Kernel HMC learns one as it goes, and still draws from the exact posterior."""


def _simulate(p: dict[str, np.ndarray]) -> np.ndarray:
    """The boys who are ill on each day. The solver follows the logs of the susceptible and ill."""

    def slope(logs: np.ndarray, day: float) -> tuple:
        well, ill = np.exp(logs) / _BOYS
        return -p["contact"] * ill, p["contact"] * well - p["recovery"]

    start = np.log([_BOYS, float(p["first"])])
    logs = integrate.odeint(slope, start, np.arange(len(_IN_BED) + 1))
    return np.exp(logs[1:, 1])


def _likelihood(ill: Tensor, p: dict[str, Tensor]) -> Distribution:
    return NegativeBinomial(1 / p["spread"], logits=(ill * p["spread"]).log())


def _fit_epidemic(max_evaluations: int | None, seed: int) -> Posterior:
    prior = {
        "contact": stats.lognorm(0.75, scale=1.5),
        "recovery": stats.lognorm(0.75, scale=0.4),
        "first": stats.lognorm(1.0),
        "spread": stats.expon(scale=0.2),
    }
    model = Simulator(_simulate, _likelihood, prior, data=_IN_BED, fast=["spread"])
    return infer(model, max_evaluations=max_evaluations, seed=seed)


def _explain_epidemic(posterior: Posterior) -> str:
    draws = posterior.samples
    assert isinstance(draws, dict)
    infects, weights = draws["contact"] / draws["recovery"], posterior.weights.numpy()
    low, median, high = np.quantile(
        infects.numpy(), [0.05, 0.5, 0.95], method="inverted_cdf", weights=weights
    )
    verdict = (
        f"Fresh solves show that a probability from these draws is good to {posterior.error:.3f}"
        if posterior.converged
        else "That is too few to pass the check, so do not rely on these figures"
    )
    return textwrap.fill(
        f"At the start each ill boy infected {median:.1f} others (R0); with probability 90%, "
        f"{low:.1f} to {high:.1f}. The ODE was solved {posterior.num_evaluations:,} times. "
        f"{verdict}.",
        _WIDTH,
    )


def _explain_glass(chains: Chains) -> list[str]:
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
    return [textwrap.fill(meaning, _WIDTH), "\n".join(table), textwrap.fill(trust, _WIDTH)]


def _main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torchmc.demo", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="runs too short to converge")
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default 0)")
    options = parser.parse_args(arguments)
    if options.seed < 0:
        parser.error("--seed must not be negative")

    print(textwrap.fill(_EPIDEMIC, _WIDTH), end="\n\n", flush=True)
    posterior = _fit_epidemic(_QUICK_SOLVES if options.quick else None, options.seed)
    print(posterior.summary(), _explain_epidemic(posterior), sep="\n\n", end="\n\n\n")

    print(textwrap.fill(_GLASS, _WIDTH), end="\n\n", flush=True)
    glass = GPClassification(*load_glass(whiten=True))
    budget = _QUICK_EVALUATIONS if options.quick else _EVALUATIONS
    chains = sample(glass, max_evaluations=budget, seed=options.seed)
    print(chains.summary(), *_explain_glass(chains), sep="\n\n")


if __name__ == "__main__":
    _main()
