"""Effective draws per evaluation and per second: the defaults beside emcee and pints.

Every sampler gets the same NumPy function, start and budget, and is charged for its warm-up.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy import signal, special
from scipy.integrate import odeint

import torchmc as mc


@dataclass
class Problem:
    log_density: Callable[[np.ndarray], float]
    start: np.ndarray
    budget: int = 20_000
    noisy: bool = False
    # How far the peers' first points are scattered; torchmc is not told.
    scatter: float = 0.1


def normal(value, mean, sd):
    return float(np.sum(-0.5 * ((value - mean) / sd) ** 2 - np.log(sd)))


def banana(twist):
    def log_density(x):
        return -0.5 * (x[0] ** 2 / 100 + (x[1] - twist * (x[0] ** 2 - 100)) ** 2 + x[2:] @ x[2:])

    return Problem(log_density, np.zeros(8))


def gaussian(dim, budget):
    precision = np.linalg.inv(mc.toys.Gaussian(dim).covariance.double().numpy())
    return Problem(lambda x: -0.5 * x @ precision @ x, np.ones(dim), budget)


def lotka_volterra():
    """Logs of four rates, two initial populations and two noise levels; 21 simulated years."""

    def solve(x):
        birth, predation, death, growth = np.exp(x[:4])

        def slope(logs, _):
            prey, predators = np.exp(logs)
            return birth - predation * predators, growth * prey - death

        return odeint(slope, x[4:6], np.arange(21.0), rtol=1e-6, atol=1e-6, full_output=True)

    truth = np.log([0.55, 0.028, 0.8, 0.024, 34, 6, 0.25, 0.25])
    observed = solve(truth)[0] + 0.25 * np.random.default_rng(0).standard_normal((21, 2))
    centre = np.log([1, 0.05, 1, 0.05, 10, 10, 0.4, 0.4])

    def log_density(x):
        if np.abs(x).max() > 8:
            return -np.inf
        path, report = solve(x)
        if report["message"] != "Integration successful.":
            return -np.inf
        return normal(x, centre, 1.0) + normal(observed, path, np.exp(x[6:]))

    return Problem(log_density, np.log([0.6, 0.04, 0.7, 0.03, 30, 4, 0.5, 0.5]), scatter=0.05)


def garch():
    """GARCH(1, 1) on 200 simulated returns, with a flat prior on the stationary region."""
    returns, variance = [], 1.0
    for shock in np.random.default_rng(0).standard_normal(200):
        returns.append(shock * variance**0.5)
        variance = 1.0 + 0.5 * returns[-1] ** 2 + 0.3 * variance
    returns = np.array(returns)

    def log_density(x):
        reaction, share = special.expit(x[2:])
        forcing = np.r_[1.0, np.exp(x[1]) + reaction * (returns[:-1] - x[0]) ** 2]
        variances = signal.lfilter([1.0], [1.0, -share * (1 - reaction)], forcing)
        jacobian = x[1] + special.log_expit([x[2], -x[2], -x[2], x[3], -x[3]]).sum()
        return normal(returns, x[0], np.sqrt(variances)) + jacobian

    return Problem(log_density, np.zeros(4))


def eight_schools():
    """Rubin's coaching experiments, non-centred."""
    effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def log_density(x):
        offsets, mean, spread = x[:8], x[8], np.exp(x[9])
        prior = normal(offsets, 0, 1) + normal(mean, 0, 5) + x[9] - np.log1p(spread**2 / 25)
        return prior + normal(effects, mean + spread * offsets, errors)

    return Problem(log_density, np.zeros(10))


def trend():
    """A line through 60 uncentred years: scales far apart, and a correlation near -1."""
    years = np.arange(1950.0, 2010)
    values = 9 + 0.02 * (years - 1980) + np.random.default_rng(0).standard_normal(60)

    def log_density(x):
        return normal(x[0], 0, 100) + normal(values, x[0] + x[1] * years, np.exp(x[2]))

    return Problem(log_density, np.array([9.0, 0, 0]), scatter=0.001)


def glass():
    """The demo's posterior, in log squared length scales, one estimate per call."""
    target = mc.gp.GPClassification(*mc.gp.load_glass(whiten=True))

    def log_density(x):
        if np.abs(x).max() > 25:
            return -np.inf
        return target({"lengthscale": torch.from_numpy(np.exp(x / 2))[None]}).item() - x @ x / 10

    return Problem(log_density, np.zeros(9), noisy=True)


PROBLEMS = {
    "banana": partial(banana, 0.03),
    "banana-strong": partial(banana, 0.1),
    "gaussian-30": partial(gaussian, 30, 20_000),
    "gaussian-100": partial(gaussian, 100, 100_000),
    "lotka-volterra": lotka_volterra,
    "garch": garch,
    "eight-schools": eight_schools,
    "trend": trend,
    "glass": glass,
}


def run_torchmc(problem, seed):
    target = mc.BlackBox(problem.log_density, noisy=problem.noisy)
    chains = mc.sample(
        target, init=problem.start, max_evaluations=problem.budget, seed=seed, progress=False
    )
    return chains.samples.numpy()


def run_emcee(problem, seed):
    """Differential evolution, which does better here than the default stretch move."""
    import emcee

    dim = len(problem.start)
    walkers = max(16, 2 * dim + 2)
    starts = np.random.default_rng(seed).normal(problem.start, problem.scatter, (walkers, dim))
    sampler = emcee.EnsembleSampler(walkers, dim, problem.log_density, moves=emcee.moves.DEMove())
    sampler.random_state = np.random.RandomState(seed).get_state()
    steps = problem.budget // walkers - 1
    sampler.run_mcmc(starts, steps, skip_initial_state_check=True)
    return sampler.get_chain(discard=steps // 4).swapaxes(0, 1)


def run_pints(problem, seed):
    """One chain of its default, Haario and Bardenet's adaptive covariance."""
    import pints

    np.random.seed(seed)  # pints draws from the global stream
    covariance = problem.scatter**2 * np.eye(len(problem.start))
    sampler = pints.HaarioBardenetACMC(problem.start, covariance)
    draws = []
    for step in range(problem.budget):
        sampler.set_initial_phase(step < 200)
        draws.append(sampler.tell(problem.log_density(sampler.ask()))[0])
    return np.array(draws)[None, problem.budget // 4 :]


def measure(sampler, problem, seed):
    """The worst parameter's ESS per 1,000 evaluations and per second."""
    torch.manual_seed(seed)
    began = time.perf_counter()
    draws = sampler(problem, seed)
    seconds = time.perf_counter() - began
    ess = min(mc.diagnostics.ess(draws, kind=kind).min().item() for kind in ("bulk", "tail"))
    return 1000 * ess / problem.budget, ess / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", help=f"any of {', '.join(PROBLEMS)}")
    parser.add_argument("--seeds", type=int, default=3, help="report the median of this many")
    parser.add_argument("--quick", action="store_true", help="small budgets, and no peers")
    options = parser.parse_args()
    if unknown := set(options.problems) - set(PROBLEMS):
        parser.error(f"unknown problems: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    peers = [] if options.quick else [run_emcee, run_pints]
    print("| Problem | Parameters | torchmc | emcee | pints | Per evaluation | Per second |")
    print("|---|---|---|---|---|---|---|")
    for name in options.problems or (["garch", "trend"] if options.quick else PROBLEMS):
        problem = replace(PROBLEMS[name](), **({"budget": 600} if options.quick else {}))
        seeds = range(1 if options.quick else options.seeds)
        ours, *others = [
            np.median([measure(sampler, problem, seed) for seed in seeds], axis=0)
            for sampler in [run_torchmc, *peers]
        ]
        cells = [name, len(problem.start), f"{ours[0]:.0f}", *[f"{x[0]:.1f}" for x in others]]
        if others:
            cells += [f"{ratio:,.0f}x" for ratio in ours / np.nanmax(others, axis=0)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
