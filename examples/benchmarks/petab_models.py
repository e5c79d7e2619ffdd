"""Published models of the PEtab benchmark collection, against reference posteriors.

Run as `python examples/benchmarks/petab_models.py CHECKOUT TASK [MODEL ...]`, where CHECKOUT is a
copy of github.com/Benchmarking-Initiative/Benchmark-Models-PEtab and a MODEL is the start of a
folder's name. The tasks:

    infer, nautilus, tempering   What each needs to match the references.
    reference                    Two long runs, which are stored if they agree.
    speed                        The time of a solve, beside that of pyPESTO's objective.
"""

import argparse
import json
import logging
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from petab_reference import Cube, at_nominal, long_run
from torch.distributions import Uniform

import torchmc as mc
from torchmc.bridges import petab

STORE = Path(__file__).with_name("petab_references.json")
LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
# The most by which marginal probabilities and log evidences may differ: between two long runs, and
# between a method and the reference.
AGREE, MATCH = (0.03, 0.1), (0.055, 0.15)


def references():
    return json.loads(STORE.read_text()) if STORE.exists() else {}


def gap(quantiles, samples, weights=None):
    """The largest error of a marginal probability, at the `quantiles` of each parameter."""
    below = [np.asarray(samples[name])[:, None] <= cuts for name, cuts in quantiles.items()]
    weights = None if weights is None else np.asarray(weights)
    return float(np.abs(np.average(below, 1, weights) - LEVELS).max())


def quantiles_of(samples):
    return {name: np.quantile(draws, LEVELS).tolist() for name, draws in samples.items()}


def reference(path, options):
    model, began = petab.load(path), time.process_time()
    settings = {name: getattr(options, name) for name in ("particles", "ess", "max_solves")}
    settings |= {"particles": 100, "ess": 100} if options.quick else {}

    def run(seed):
        hints = None
        if options.hinted:
            found = mc.infer(petab.load(path), seed=seed, progress=False)
            hints = found.resample(20_000, seed=seed).samples
        return long_run(model, seed, hints=hints, **settings)

    draws, runs = zip(run(options.seed), run(options.seed + 1), strict=True)
    apart = max(gap(quantiles_of(draws[i]), draws[1 - i]) for i in (0, 1))
    evidences = [run["log_evidence"] for run in runs]
    # Both runs could miss the same mode. Draws lie within a nat per parameter of their peak.
    shortfall = at_nominal(model) - min(run["best_log_likelihood"] for run in runs)
    agree = apart <= AGREE[0] and np.ptp(evidences) <= AGREE[1] and shortfall < len(model.prior)
    found = {
        "log_evidence": round(float(np.mean(evidences)), 3),
        "gap": round(apart, 4),
        "runs": runs,
        "seconds": round(time.process_time() - began),
        "options": {"seed": options.seed, "hinted": options.hinted, **settings},
    }
    if agree and not options.quick:
        both = quantiles_of({name: np.r_[draws[0][name], draws[1][name]] for name in model.prior})
        entries = references() | {path.parent.name: found | {"quantiles": both}}
        STORE.write_text(json.dumps(dict(sorted(entries.items())), indent=1) + "\n")
    return f"{'agree' if agree else 'DISAGREE'} {found}"


def verdict(truth, solves, began, samples, weights=None, log_evidence=None):
    """Whether an answer matches the reference, and a line that says so."""
    error = gap(truth["quantiles"], samples, weights)
    off = 0.0 if log_evidence is None else log_evidence - truth["log_evidence"]
    matches = error <= MATCH[0] and abs(off) <= MATCH[1]
    line = f"{solves:9,} solves {time.process_time() - began:6.1f} s  error {error:.3f}"
    line += "" if log_evidence is None else f"  log Z {off:+.2f}"
    return matches, line + ("  matches" if matches else "  does not match")


def infer(path, options):
    model, began = petab.load(path), time.process_time()
    with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
        found = mc.infer(model, max_seconds=options.seconds, seed=options.seed, progress=False)
    truth, solves = references()[path.parent.name], found.num_evaluations
    _, line = verdict(truth, solves, began, found.samples, found.weights, found.log_evidence)
    return line + ("" if found.converged else ", and says so")


def nautilus(path, options):
    """With 500 live points, and if that does not match, with its default of 2,000."""
    from nautilus import Sampler

    lines = []
    for live in 500, 2000:
        target, began = Cube(petab.load(path)), time.process_time()
        sampler = Sampler(
            lambda cube: cube,
            lambda cube, target=target: target(cube)[0],
            n_dim=len(target.names),
            n_live=live,
            vectorized=True,
            seed=options.seed,
        )
        done = False
        while not done and time.process_time() - began < options.seconds:
            done = sampler.run(n_eff=2000, n_like_max=sampler.n_like + 1000)
        points, log_weights, _ = sampler.posterior()
        answer = target.values(points), np.exp(log_weights), sampler.log_z
        matches, line = verdict(references()[path.parent.name], target.solves, began, *answer)
        lines.append(f"{line} ({live} live points{'' if done else ', stopped at the cap'})")
        if matches or not done:
            break
    return "; ".join(lines)


def tempering(path, options):
    """Adaptive parallel tempering from the nominal point, until two checks in a row match.

    The first fifth of the chain is dropped. No user could stop it so well, and it has no evidence.
    The priors must be uniform on the parameters' scales.
    """
    import pypesto
    import pypesto.sample

    model = petab.load(path)
    target, truth, began = Cube(model), references()[path.parent.name], time.process_time()
    # pyPESTO moves on the parameters' scales. Its own objective fails on most of these models.
    ends = target.values(np.outer([0.0, 1.0], np.ones(len(target.names))))
    linear = np.array([isinstance(model.prior[name], Uniform) for name in target.names])

    def scaled(values):
        values = np.array([np.asarray(values[name]) for name in target.names]).T
        return np.where(linear, values, np.log10(np.where(linear, 1, values)))

    def natural(points):
        return dict(zip(target.names, np.where(linear, points, 10**points).T, strict=True))

    def objective(point):
        target.solves += 1
        try:
            outputs = torch.from_numpy(model.fn(values := natural(point)))
        except model.reject_on:
            return np.inf
        total = model._total(outputs, {k: torch.as_tensor(v) for k, v in values.items()})
        return -float(total.nan_to_num(-np.inf, neginf=-np.inf))

    np.random.seed(options.seed)
    inner = pypesto.sample.AdaptiveMetropolisSampler()
    sampler = pypesto.sample.AdaptiveParallelTemperingSampler(
        inner, n_chains=4, options={"show_progress": False}
    )
    problem = pypesto.Problem(pypesto.Objective(objective), *scaled(ends))
    sampler.initialize(problem, [scaled(model.nominal)] * 4)
    steps, earlier = 0, None
    while True:
        more = int(min(max(200, steps / 4), 4000))
        sampler.sample(more)
        steps += more
        chain = np.array(sampler.samplers[0].trace_x[steps // 5 :])
        matches, line = verdict(truth, target.solves, began, natural(chain))
        if matches and earlier:
            return earlier
        if time.process_time() - began > options.seconds:
            return f"{line} (stopped at the cap)"
        earlier = line if matches else None


def speed(path, options):
    """At the nominal point and at others near it: the solver alone, then calls of the model."""
    import pypesto.petab

    model = petab.load(path)
    importer = pypesto.petab.PetabImporter.from_yaml(str(path), simulator_type="roadrunner")
    problem, tables = importer.create_problem(), importer.petab_problem
    nominal = np.array(tables.x_nominal_free_scaled)
    value = -problem.objective(nominal)
    note = "" if abs(value - at_nominal(model)) < 0.5 else f" (it gives {value:.2f})"
    rng, times = np.random.default_rng(options.seed), []
    for _ in range(2 if options.quick else 7):
        points = nominal * (1 + 1e-4 * rng.normal(size=(20, len(nominal))))
        named = tables.unscale_parameters(dict(zip(tables.x_free_ids, points.T, strict=True)))
        rows = [{name: column[row] for name, column in named.items()} for row in range(len(points))]
        clock = [time.process_time()]
        for point in points:
            problem.objective(point)
        clock.append(time.process_time())
        for row in rows:
            model.fn(row)
        clock.append(time.process_time())
        model({name: torch.from_numpy(column) for name, column in named.items()})
        times.append(np.diff([*clock, time.process_time()]) / len(points))
    theirs, solve, call = 1000 * np.median(times, 0)
    return (
        f"pyPESTO {theirs:6.2f} ms{note}, a solve {solve:6.2f} ms ({solve / theirs:.2f} times), "
        f"with likelihood and archive {call:6.2f} ms ({call / theirs:.2f} times)"
    )


def main():
    tasks = {task.__name__: task for task in (infer, nautilus, tempering, reference, speed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("models", nargs="*", help="by default, those that have a reference")
    parser.add_argument("--seconds", type=float, default=600, help="the cap on one run of a method")
    parser.add_argument("--particles", type=int, default=1000, help="of a long run")
    parser.add_argument("--ess", type=int, default=10_000, help="at which a long run ends")
    parser.add_argument("--max-solves", type=int, default=200_000, help="for its last stage")
    parser.add_argument("--hinted", action="store_true", help="its proposal also covers infer's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    options.seconds = 1 if options.quick else options.seconds
    logging.disable(logging.WARNING)
    inner = options.checkout / "Benchmark-Models"
    for name in (options.models or list(references()))[: 1 if options.quick else None]:
        paths = sorted((inner if inner.is_dir() else options.checkout).glob(f"{name}*/*.yaml"))
        if not paths:
            parser.error(f"{options.checkout} has no model whose name starts with {name}.")
        folder = paths[0].parent
        path = next((path for path in paths if path.stem == folder.name), paths[0])
        try:
            line = tasks[options.task](path, options)
        except Exception as error:
            line = f"failed: {error!r:.200}"
        print(f"{folder.name:28}{line}", flush=True)


if __name__ == "__main__":
    main()
