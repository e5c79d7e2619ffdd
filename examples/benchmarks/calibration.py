"""Simulation-based calibration of `infer` and `sample`, on data sets drawn from the prior.

Run as `python examples/benchmarks/calibration.py [--quick] [--driver infer] [--verbose]`. The model
is a damped oscillation seen at ten uneven times, so some data sets allow several frequencies.
Each run is also compared with its own posterior by quadrature, which coverage alone cannot do.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np
from scipy import stats
from torch.distributions import Normal

import torchmc as mc

TIMES = np.array([0.2, 0.5, 1.1, 1.4, 2.1, 2.6, 3.4, 3.9, 4.7, 5.6])
PRIOR = {
    "frequency": stats.uniform(0.5, 5.5),
    "damping": stats.lognorm(0.7, scale=0.4),
    "sd": stats.lognorm(0.4, scale=0.2),
}
# Each parameter's cells, between the prior's quantiles at 1e-6 from either end.
EDGES = [
    np.geomspace(*law.ppf([1e-6, 1 - 1e-6]), count + 1)
    for law, count in zip(PRIOR.values(), (800, 100, 50), strict=True)
]
LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
# Past infer's tolerance, and past what noise can explain in draws that are worth a few hundred.
OFF, WRONG = 0.04, 0.1
# `sample` gets the log likelihood and more chains than its default, to save CPU time.
SAMPLE = {"max_evaluations": 2000, "num_chains": 16}


class Score(NamedTuple):
    """The true values' ranks among a run's draws, and its largest error in a probability."""

    ranks: np.ndarray
    error: float = 0.0
    evidence_gap: float = np.nan
    warned: bool = False
    evaluations: int = 0
    seconds: float = 0.0


def simulate(p):
    frequency, damping = (np.asarray(p[name])[..., None] for name in ("frequency", "damping"))
    return np.exp(-damping * TIMES) * np.cos(frequency * TIMES)


def data_set(seed):
    rng = np.random.default_rng(seed)
    truth = {name: law.rvs(random_state=rng) for name, law in PRIOR.items()}
    return [*truth.values()], rng.normal(simulate(truth), truth["sd"])


def quadrature(data):
    """The log evidence, and each parameter's distribution function at its edges."""
    frequency, damping, sd = np.ix_(*(np.sqrt(edges[1:] * edges[:-1]) for edges in EDGES))
    cells = np.ix_(*(np.diff(law.cdf(e)) for law, e in zip(PRIOR.values(), EDGES, strict=True)))
    squares = np.square(simulate({"frequency": frequency, "damping": damping}) - data).sum(-1)
    masses = np.exp(-squares / (2 * sd**2)) * (cells[0] * cells[1])
    masses *= cells[2] / (np.sqrt(2 * np.pi) * sd) ** len(data)
    marginals = [masses.sum(tuple({0, 1, 2} - {axis})) for axis in range(3)]
    return np.log(masses.sum()), [np.r_[0, part.cumsum() / part.sum()] for part in marginals]


def fit(driver, data, **options):
    def likelihood(wave, p):
        return Normal(wave, p["sd"])

    def log_likelihood(p):
        squares = np.square(simulate(p) - data).sum(-1)
        return -squares / (2 * p["sd"] ** 2) - len(data) * np.log(p["sd"])

    if driver == "sample":
        return mc.sample(mc.BlackBox(log_likelihood, PRIOR, vectorized=True), **SAMPLE, **options)
    model = mc.Simulator(simulate, likelihood, PRIOR, data=data, fast="sd", vectorized=True)
    return mc.infer(model, **options)


def run(driver, seed, truth, data, log_evidence, curves):
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
        result = fit(driver, data, seed=seed, progress=False)
    seconds = time.process_time() - start
    weights = result.weights.numpy() if driver == "infer" else None
    shares = []
    for name, value, curve, edges in zip(PRIOR, truth, curves, EDGES, strict=True):
        ticks = np.r_[value, np.interp(LEVELS, curve, edges)]
        shares.append(np.average(result.samples[name].numpy().reshape(-1, 1) < ticks, 0, weights))
    ranks, error = np.array(shares)[:, 0], abs(np.array(shares)[:, 1:] - LEVELS).max()
    gap = np.nan
    if driver == "infer":
        gap = abs(result.log_evidence - log_evidence) / result.log_evidence_error
    return Score(ranks, error, gap, bool(result.warnings), result.num_evaluations, seconds)


def print_row(name, scores):
    ranks, error, gap, warned, evaluations, seconds = map(np.array, zip(*scores, strict=True))
    cells = [f"{np.mean(abs(ranks - 0.5) < level / 2):.1%}" for level in (0.5, 0.9)]
    if evaluations.any():
        cells += [f"{np.median(error):.3f}"]
        events = [(error > OFF) & ~warned, (error > WRONG) & ~warned, warned]
        cells += [f"{event.mean():.1%}" for event in [*events, warned & (error <= OFF)]]
        cells += [f"{np.median(evaluations):,.0f}", f"{np.median(seconds):.1f}"]
    print("|", " | ".join([name, *cells]), "|")
    if not np.isnan(gap).all():
        print("  log evidence within 2 and 3 errors:", *(f"{np.mean(gap < k):.1%}" for k in (2, 3)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="three data sets, in place of 200")
    parser.add_argument("--driver", choices=["infer", "sample"], help="only this one")
    parser.add_argument("--verbose", action="store_true", help="print every run")
    args = parser.parse_args()
    drivers = [args.driver] if args.driver else ["infer", "sample"]
    scores = {name: [] for name in ["quadrature", *drivers]}
    for seed in range(3 if args.quick else 200):
        truth, data = data_set(seed)
        log_evidence, curves = quadrature(data)
        scores["quadrature"].append(Score(np.array([*map(np.interp, truth, EDGES, curves)])))
        for driver in drivers:
            scores[driver].append(run(driver, seed, truth, data, log_evidence, curves))
            if args.verbose:
                print(seed, driver, scores[driver][-1], flush=True)
    print(
        f"| Method | 50% | 90% | Median error | Silent, off by {OFF} | Silent, off by {WRONG} "
        "| Warned | Warned, though right | Evaluations | CPU seconds |"
    )
    for name, rows in scores.items():
        print_row(name, rows)


if __name__ == "__main__":
    main()
