"""Count the evaluations from a prior to a right posterior, for `infer` and three other samplers.

Run as `python examples/benchmarks/from_the_prior.py [--problems ...] [--methods ...] [--quick]`.
Each run goes to stderr as it ends, and the medians to stdout. The truth is computed without
torchmc: from exact draws, or by a long run of importance sampling that is told where the modes are.

The data:
- Influenza: "Influenza in a boarding school", British Medical Journal 1 (1978) 587, in the
  tabulation that is known from R's `outbreaks`.
- Theophylline: Robert Upton's study, in Boeckmann, Sheiner and Beal (1994); subject 1 of R's
  `Theoph`.
- Lynx and hare: the Hudson's Bay Company's pelts, with the priors of posteriordb (Magnusson and
  others, BSD 3-Clause licence).
"""

import argparse
import math
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import integrate, optimize, special, stats
from torch.distributions import LogNormal, NegativeBinomial, Normal

import torchmc as mc

LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
# A right answer is this near the truth. 2,000 independent draws nearly always are.
PROBABILITY_LIMIT, EVIDENCE_LIMIT = 0.04, 0.1
# The truth's own standard error is then at most 0.004 in a probability, 0.008 in the log evidence.
TRUTH_ESS = 15_000
# The truth leaves out this much of each prior. Far beyond, a negative binomial is all rounding.
PRIOR_TAILS = 1e-9


class Answer(NamedTuple):
    draws: np.ndarray
    weights: np.ndarray
    log_evidence: float
    warned: bool = False


@dataclass
class Fit:
    """A simulator of the first parameters, and a law of the data that has the last `num_fast`."""

    simulate: Callable
    law: Callable
    data: torch.Tensor
    prior: list
    num_fast: int
    near_modes: list  # only the truth is told these

    def simulator(self, simulate, **options):
        """As torchmc takes it, with a `simulate` of the parameters "slow"."""

        def likelihood(outputs, p):
            return self.law(outputs, p["fast"])

        prior = {"slow": self.prior[: -self.num_fast], "fast": self.prior[-self.num_fast :]}
        return mc.Simulator(simulate, likelihood, prior, data=self.data, fast=["fast"], **options)

    def log_likelihood(self, points):
        slow, fast = np.split(points, [-self.num_fast], 1)
        outputs = torch.from_numpy(np.array([self.simulate(*row) for row in slow.tolist()]))
        terms = self.law(outputs, torch.tensor(fast)).log_prob(self.data)
        return np.fmax(terms.flatten(1).sum(1).numpy(), -np.inf)

    def log_joint(self, logs):
        """The unnormalised posterior of the parameters' logs."""
        points = np.exp(logs)
        log_prior = sum(law.logpdf(x) for law, x in zip(self.prior, points.T, strict=True))
        low, high = np.transpose([law.interval(1 - PRIOR_TAILS) for law in self.prior])
        inside = ((low < points) & (points < high)).all(1)
        return np.where(inside, self.log_likelihood(points) + log_prior + logs.sum(1), -np.inf)

    def truth(self, rng, ess):
        """Draw equally from a Student's t for each mode and a wider copy, until the ESS is met."""

        def draw(shapes, count):
            laws = [stats.multivariate_t(m, s * c, df=5) for m, c in shapes for s in (0.8, 4)]
            logs = np.concatenate([law.rvs(count // len(laws), rng) for law in laws])
            each = np.array([law.logpdf(logs) for law in laws])
            log_proposal = special.logsumexp(each, 0) - np.log(len(laws))
            return logs, self.log_joint(logs) - log_proposal, each[::2].argmax(0)

        def refit(logs, log_weights):
            weights = special.softmax(log_weights)
            return weights @ logs, np.cov(logs.T, aweights=weights)

        def loss(logs):
            return -self.log_joint(logs[None])[0]

        coarse = {"eps": 1e-4, "gtol": 0.1}  # finer differences show only the solver's error
        peaks = [optimize.minimize(loss, np.log(at), options=coarse) for at in self.near_modes]
        shapes = [(peak.x, peak.hess_inv) for peak in peaks]
        for _ in range(3):
            logs, log_weights, mode = draw(shapes, 2000 * len(shapes))
            shapes = [refit(logs[mode == k], log_weights[mode == k]) for k in range(len(shapes))]
        batches = []
        for _ in range(20):
            batches.append(draw(shapes, ess))
            logs, log_weights, _ = map(np.concatenate, zip(*batches, strict=True))
            weights = special.softmax(log_weights)
            if 1 / (weights @ weights) >= ess:
                log_evidence = special.logsumexp(log_weights) - np.log(len(logs))
                return Answer(np.exp(logs), weights, log_evidence)
        raise RuntimeError(f"The truth has an ESS of only {1 / (weights @ weights):.0f}.")


def solve(slope, start, times):
    """The path of an ODE; NaN if the solver gives up."""
    try:
        path, report = integrate.odeint(slope, start, times, rtol=1e-6, atol=1e-7, full_output=True)
        if report["message"] == "Integration successful.":
            return path
    except OverflowError:
        pass
    return np.full((len(times), len(start)), np.nan)


def log_normal(median, log_sd):
    return stats.lognorm(log_sd, scale=median)


def influenza():
    """An SIR epidemic among 763 boys, with overdispersed daily counts of those in bed."""
    in_bed = torch.tensor([3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4]).double()

    def simulate(contact, recovery, first):
        def slope(logs, day):
            return -contact * math.exp(logs[1]) / 763, contact * math.exp(logs[0]) / 763 - recovery

        return np.exp(solve(slope, np.log([763, first]), np.arange(15))[1:, 1])

    def law(ill, spread):
        return NegativeBinomial(1 / spread, logits=(ill * spread).log(), validate_args=False)

    prior = [log_normal(1.5, 0.75), log_normal(0.4, 0.75), log_normal(1, 1), stats.expon(0, 0.2)]
    return Fit(simulate, law, in_bed, prior, 1, [[2, 0.5, 0.5, 0.1]])


def theophylline():
    """Blood levels after one dose. The two rates can change places, so there are two modes."""
    hours = np.array([0.25, 0.57, 1.12, 2.02, 3.82, 5.1, 7.03, 9.05, 12.12, 24.37])
    levels = torch.from_numpy(
        np.array([2.84, 6.57, 10.5, 9.66, 8.58, 8.36, 7.47, 6.89, 5.94, 3.28])
    )

    def simulate(into, out, volume):
        return 4.02 * into / volume * (np.exp(-out * hours) - np.exp(-into * hours)) / (into - out)

    prior = [log_normal(0.5, 1.5), log_normal(0.2, 1.5), log_normal(0.1, 2), stats.halfnorm(0, 2)]
    near_modes = [[1.7, 0.05, 0.4, 0.8], [0.05, 1.7, 0.012, 0.8]]
    return Fit(simulate, partial(Normal, validate_args=False), levels, prior, 1, near_modes)


def lynx_and_hare():
    """Lotka and Volterra's equations. Wrong periods make many false optima."""
    # fmt: off
    hare = [30, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22, 25.4, 27.1, 40.3, 57, 76.6, 52.3,
            19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
    lynx = [4, 6.1, 9.8, 35.2, 59.4, 41.7, 19, 13, 8.3, 9.1, 7.4, 8, 12.3, 19.5, 45.7, 51.1, 29.7,
            15.8, 9.7, 10.1, 8.6]
    # fmt: on

    def simulate(birth, eaten, death, fed, *start):
        def slope(logs, year):
            return birth - eaten * math.exp(logs[1]), fed * math.exp(logs[0]) - death

        return solve(slope, np.log(start), np.arange(21))

    def law(log_pelts, sd):
        return LogNormal(log_pelts, sd[..., None, :], validate_args=False)

    rates = [stats.truncnorm(-2, np.inf, 1, 0.5), stats.truncnorm(-1, np.inf, 0.05, 0.05)] * 2
    prior = rates + [log_normal(10, 1)] * 2 + [log_normal(np.exp(-1), 1)] * 2
    pelts = torch.from_numpy(np.column_stack([hare, lynx]))
    return Fit(simulate, law, pelts, prior, 2, [[0.55, 0.028, 0.8, 0.024, 34, 6, 0.25, 0.25]])


class ThreeModes:
    """Modes of unequal mass and width in a box, each skewed along five turned axes."""

    def __init__(self, dim=5):
        rng = np.random.default_rng(0)
        self.prior = [stats.uniform(-10, 20)] * dim
        self.masses, self.centres = np.array([0.15, 0.6, 0.25]), rng.uniform(-5, 5, (3, dim))
        self.turns = np.linalg.qr(rng.normal(size=(3, dim, dim)))[0]
        self.widths = np.outer([1.0, 0.8, 0.6], np.geomspace(0.3, 1, dim))
        self.axis = stats.loggamma(4, loc=-2 * np.log(4), scale=2)

    def log_likelihood(self, points):
        along = np.einsum("kij,nki->nkj", self.turns, points[:, None] - self.centres)
        each = (self.axis.logpdf(along / self.widths) - np.log(self.widths)).sum(2)
        return special.logsumexp(each, 1, b=self.masses)

    def truth(self, rng, ess):
        mode = rng.choice(3, 10 * ess, p=self.masses)
        along = self.widths[mode] * self.axis.rvs((len(mode), len(self.prior)), rng)
        draws = self.centres[mode] + np.einsum("nij,nj->ni", self.turns[mode], along)
        inside = (abs(draws) < 10).all(1)
        return Answer(draws, inside / inside.sum(), np.log(inside.mean() / 20 ** len(self.prior)))


class Meter:
    """Counts a method's evaluations from outside, and the CPU time that is not its own."""

    def __init__(self):
        self.evaluations, self.seconds = 0, 0.0

    def __call__(self, function, *arguments, evaluations=1):
        began = time.process_time()
        with warnings.catch_warnings(action="ignore"):
            value = function(*arguments)
        self.evaluations += evaluations
        self.seconds += time.process_time() - began
        return value

    def log_likelihood(self, problem, points):
        batch = np.atleast_2d(points).astype(float)
        return self(problem.log_likelihood, batch, evaluations=len(batch)).reshape(
            points.shape[:-1]
        )

    def from_cube(self, problem, cube):
        def transform():
            return np.array([law.ppf(u) for law, u in zip(problem.prior, cube.T, strict=True)]).T

        return self(transform, evaluations=0)


def infer(target, seed):
    found = mc.infer(target, seed=seed, progress=False)
    parts = found.samples.values() if isinstance(found.samples, dict) else [found.samples]
    draws = np.column_stack(list(parts))
    return Answer(draws, found.weights.numpy(), float(found.log_evidence), bool(found.warnings))


def simulator(problem, meter, seed):
    return infer(problem.simulator(lambda p: meter(problem.simulate, *p["slow"])), seed)


def black_box(problem, meter, seed):
    target = mc.BlackBox(lambda x: float(meter.log_likelihood(problem, x)), problem.prior)
    return infer(target, seed)


def nautilus(problem, meter, seed):
    """A quarter of its default live points, and no more draws than a right answer needs."""
    from nautilus import Sampler

    model = partial(meter.from_cube, problem), partial(meter.log_likelihood, problem)
    sampler = Sampler(*model, len(problem.prior), n_live=500, vectorized=True, seed=seed)
    sampler.run(n_eff=2000, discard_exploration=True)
    draws, log_weights, _ = sampler.posterior()
    return Answer(draws, np.exp(log_weights), sampler.log_z)


def dynesty(problem, meter, seed):
    from dynesty import NestedSampler

    sampler = NestedSampler(
        lambda x: float(meter.log_likelihood(problem, x)),
        partial(meter.from_cube, problem),
        len(problem.prior),
        rstate=np.random.default_rng(seed),
    )
    sampler.run_nested(print_progress=False)
    return Answer(
        sampler.results.samples, sampler.results.importance_weights(), sampler.results.logz[-1]
    )


def pocomc(problem, meter, seed):
    from pocomc import Prior, Sampler

    log_likelihood = partial(meter.log_likelihood, problem)
    sampler = Sampler(Prior(problem.prior), log_likelihood, vectorize=True, random_state=seed)
    sampler.run(progress=False)
    return Answer(*sampler.posterior()[:2], sampler.evidence()[0])


PROBLEMS = {make.__name__: make for make in (influenza, theophylline, lynx_and_hare)}
PROBLEMS["three_modes"] = ThreeModes
METHODS = {run.__name__: run for run in (simulator, black_box, nautilus, dynesty, pocomc)}


def measure(method, problem, truth, seed):
    """Evaluations, own seconds, the two errors, and whether the run was right and warned."""
    meter, began = Meter(), time.process_time()
    answer = method(problem, meter, seed)
    seconds = time.process_time() - began - meter.seconds
    quantiles = np.quantile(truth.draws, LEVELS, 0, method="inverted_cdf", weights=truth.weights)
    below = np.average(answer.draws[:, None] < quantiles, 0, answer.weights)
    error = abs(below - LEVELS[:, None]).max()
    gap = abs(answer.log_evidence - truth.log_evidence)
    right = error < PROBABILITY_LIMIT and gap < EVIDENCE_LIMIT
    return meter.evaluations, seconds, error, gap, right, answer.warned


def cells(runs):
    evaluations, seconds, error, gap, *_ = np.median(runs, 0)
    right, warned = np.sum(runs, 0)[-2:]
    verdict = f"{right:.0f} of {len(runs)} | {warned:.0f}"
    return f"{evaluations:,.0f} | {seconds:.0f} | {error:.3f} | {gap:.3f} | {verdict}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["simulator", "black_box"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="one run, against a rough truth")
    args = parser.parse_args()
    if args.quick:
        args.problems, args.methods, args.seeds = args.problems[:1], args.methods[:1], 1
    torch.set_num_threads(1)

    print("| Problem | Method | Evaluations | Own s | Probability | Evidence | Right | Warned |")
    for name in args.problems:
        problem = PROBLEMS[name]()
        with warnings.catch_warnings(action="ignore"):
            truth = problem.truth(np.random.default_rng(0), 1000 if args.quick else TRUTH_ESS)
        ess = 1 / (truth.weights @ truth.weights)
        print(f"{name}: log evidence {truth.log_evidence:.3f}, ESS {ess:,.0f}", file=sys.stderr)
        for method in args.methods:
            if method == "simulator" and not isinstance(problem, Fit):
                continue
            runs = []
            for seed in range(args.seeds):
                runs.append(measure(METHODS[method], problem, truth, seed))
                print(f"  {method}, seed {seed}: {cells(runs[-1:])}", file=sys.stderr)
            print(f"| {name} | {method} | {cells(runs)} |", flush=True)


if __name__ == "__main__":
    main()
