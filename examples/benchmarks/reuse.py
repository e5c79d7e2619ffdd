"""What a run saves by learning from an earlier run's archive, or from a simulator's outputs.

The model is the Lotka-Volterra fit of efficiency.py. The second run has a narrower prior.
"""

import argparse
import warnings

import numpy as np
import torch
from scipy.integrate import odeint
from torch.distributions import Normal

import torchmc as mc

TRUTH = np.log([0.55, 0.028, 0.8, 0.024, 34, 6, 0.25, 0.25])
CENTRE = np.log([1, 0.05, 1, 0.05, 10, 10, 0.4, 0.4])
GUESS = np.log([0.6, 0.04, 0.7, 0.03, 30, 4, 0.5, 0.5])
INIT = {"ode": GUESS[:6], "noise": GUESS[6:]}
BUDGETS = [round(500 * 1.2**k, -1) for k in range(14)]


def simulate(p):
    birth, predation, death, growth = np.exp(p["ode"][:4])

    def slope(logs, _):
        prey, predators = np.exp(logs)
        return birth - predation * predators, growth * prey - death

    years = np.arange(21.0)
    path, report = odeint(slope, p["ode"][4:], years, rtol=1e-6, atol=1e-6, full_output=True)
    return path if report["message"] == "Integration successful." else path * np.nan


OBSERVED = simulate({"ode": TRUTH[:6]}) + 0.25 * np.random.default_rng(0).standard_normal((21, 2))


def log_likelihood(p):
    value = np.sum(-0.5 * ((OBSERVED - simulate(p)) / np.exp(p["noise"])) ** 2 - p["noise"])
    return value if np.isfinite(value) else -np.inf


def prior(centre, sd):
    centre = torch.from_numpy(centre)
    return {"ode": Normal(centre[:6], sd), "noise": Normal(centre[6:], sd)}


def run(target, budget, seed):
    chains = mc.sample(target, init=INIT, max_evaluations=int(budget), seed=seed, progress=False)
    return torch.cat([chains.samples["ode"], chains.samples["noise"]], 2)


def least_ess(draws):
    return min(mc.diagnostics.ess(draws, kind=kind).min().item() for kind in ("bulk", "tail"))


def agree(first, second):
    """Whether two runs' means are within 4.5 standard errors."""
    error = mc.diagnostics.mcse(first).hypot(mc.diagnostics.mcse(second))
    return bool(((first.mean((0, 1)) - second.mean((0, 1))).abs() < 4.5 * error).all())


def cheapest(make_target, budgets, goal, seed):
    """The least of `budgets` that reaches an ESS of `goal`, and its draws."""
    for budget in budgets:
        if least_ess(draws := run(make_target(), budget, seed)) >= goal:
            return budget, draws
    return np.inf, draws


def second_run(seed, first_budget, budgets, goal):
    """Evaluations to reach `goal` with and without the first run's archive."""
    narrow = prior(TRUTH + 0.05, 0.2)
    first = mc.BlackBox(log_likelihood, prior(CENTRE, 1.0))
    run(first, first_budget, seed)
    table = first.archive.to_pandas()

    def informed():
        """A target with a copy of the first run's archive, which no other try has added to."""
        target = mc.BlackBox(log_likelihood, narrow)
        target.archive.add(table)
        return target

    warm, warm_draws = cheapest(informed, budgets, goal, seed + 100)
    cold, cold_draws = cheapest(lambda: mc.BlackBox(log_likelihood, narrow), budgets, goal, seed)
    return cold, warm, agree(warm_draws, cold_draws)


def from_outputs(seed, budget):
    """ESS per 1,000 evaluations as a black box and as a simulator."""
    wide = prior(CENTRE, 1.0)
    model = mc.Simulator(
        simulate, lambda path, p: Normal(path, p["noise"].exp()), wide, data=OBSERVED, fast="noise"
    )
    plain, emulated = run(mc.BlackBox(log_likelihood, wide), budget, seed), run(model, budget, seed)
    rates = [1000 * least_ess(draws) / budget for draws in (plain, emulated)]
    return *rates, agree(plain, emulated)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed and small budgets")
    quick = parser.parse_args().quick
    warnings.simplefilter("ignore")
    seeds, sizes = (range(1), (200, [200], 0)) if quick else (range(3), (3000, BUDGETS, 400))
    cold, warm, same = np.array([second_run(seed, *sizes) for seed in seeds]).T
    print(f"Evaluations for an ESS of {sizes[2]}: cold {cold}, on the archive {warm}; ", end="")
    print(f"medians {np.median(cold):.0f} and {np.median(warm):.0f}; agree: {same.all()}")
    plain, emulated, same = np.array([from_outputs(s, 60 if quick else 2000) for s in seeds]).T
    print(f"ESS per 1,000: BlackBox {plain.round()}, Simulator {emulated.round()}; ", end="")
    print(f"medians {np.median(plain):.0f} and {np.median(emulated):.0f}; agree: {same.all()}")


if __name__ == "__main__":
    main()
