"""Compare `minimize` and `anneal` with SciPy: constraints, many starts, and global minima.

Times are CPU seconds on one thread.

Run as `python examples/benchmarks/optimization.py [--quick] [--part PART]`.
"""

import argparse
import math
import time
import warnings

import numpy as np
import scipy.optimize
import torch

import torchmc as mc

INF = math.inf

# From Hock and Schittkowski's collection: objective, equalities, inequalities (<= 0), bounds,
# standard start and least value. The functions take the coordinates one by one.
# fmt: off
CONSTRAINED = {
    "HS6": (lambda a, b: (1 - a) ** 2, lambda a, b: [10 * (b - a**2)], None,
            (-INF, INF), [-1.2, 1], 0),
    "HS10": (lambda a, b: a - b, None, lambda a, b: [3 * a**2 - 2 * a * b + b**2 - 1],
             (-INF, INF), [-10, 10], -1),
    "HS13": (lambda a, b: (a - 2) ** 2 + b**2, None, lambda a, b: [b - (1 - a) ** 3],
             (0, INF), [-2, -2], 1),
    "HS15": (lambda a, b: 100 * (b - a**2) ** 2 + (1 - a) ** 2, None,
             lambda a, b: [1 - a * b, -a - b**2], (-INF, [0.5, INF]), [-2, 1], 306.5),
    "HS33": (lambda a, b, c: (a - 1) * (a - 2) * (a - 3) + c, None,
             lambda a, b, c: [a**2 + b**2 - c**2, 4 - a**2 - b**2 - c**2],
             (0, [INF, INF, 5]), [0, 0, 3], math.sqrt(2) - 6),
    "HS39": (lambda a, b, c, d: -a, lambda a, b, c, d: [b - a**3 - c**2, a**2 - b - d**2], None,
             (-INF, INF), [2, 2, 2, 2], -1),
    "HS61": (lambda a, b, c: 4 * a**2 + 2 * b**2 + 2 * c**2 - 33 * a + 16 * b - 24 * c,
             lambda a, b, c: [3 * a - 2 * b**2 - 7, 4 * a - c**2 - 11], None,
             (-INF, INF), [0, 0, 0], -143.6461421978),
    "HS65": (lambda a, b, c: (a - b) ** 2 + (a + b - 10) ** 2 / 9 + (c - 5) ** 2, None,
             lambda a, b, c: [a**2 + b**2 + c**2 - 48],
             ([-4.5, -4.5, -5], [4.5, 4.5, 5]), [-5, 5, 0], 0.9535288568),
    "HS71": (lambda a, b, c, d: a * d * (a + b + c) + c,
             lambda a, b, c, d: [a**2 + b**2 + c**2 + d**2 - 40],
             lambda a, b, c, d: [25 - a * b * c * d], (1, 5), [1, 5, 5, 1], 17.01401728916),
    "HS106": (lambda a, b, c, *rest: a + b + c, None,
              lambda a, b, c, d, e, f, g, h: [
                  (d + f) / 400 - 1, (e + g - d) / 400 - 1, (h - e) / 100 - 1,
                  833.33252 * d + 100 * a - a * f - 83333.333, 1250 * (e - d) + b * (d - g),
                  1250000 + c * (e - h) - 2500 * e],
              ([100, 1000, 1000] + [10] * 5, [10000] * 3 + [1000] * 5),
              [5000, 5000, 5000, 200, 350, 150, 225, 425], 7049.248020529),
}
# fmt: on


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(caption, *names):
    print(f"\n{caption}\n")
    row(*names)
    row("---", *["--:"] * (len(names) - 1))


def on_points(fn):
    return fn and (lambda x: fn(*x.unbind(-1)))


def slsqp(f, eq, ineq, bounds, start):
    """Run SLSQP with exact derivatives, and return its value and violation."""

    def with_jacobian(fn, sign):
        def stacked(x):
            out = fn(*x.unbind())
            return sign * (torch.stack(out) if isinstance(out, list) else out)

        return {
            "fun": lambda x: stacked(torch.tensor(x)).numpy(),
            "jac": lambda x: torch.autograd.functional.jacobian(stacked, torch.tensor(x)).numpy(),
        }

    kinds = (("eq", eq), ("ineq", ineq))
    result = scipy.optimize.minimize(
        x0=np.array(start, float),
        method="SLSQP",
        bounds=scipy.optimize.Bounds(*bounds),
        constraints=[{"type": kind, **with_jacobian(fn, -1)} for kind, fn in kinds if fn],
        options={"ftol": 1e-12, "maxiter": 1000},
        **with_jacobian(f, 1),
    )
    gaps = [*np.abs(eq(*result.x) if eq else []), *(ineq(*result.x) if ineq else []), 0]
    return result.fun, max(gaps)


def constrained(quick):
    caption = "Constrained problems. Solved means an error in value and a violation below 1e-6."
    header(caption, "Problem", "Error", "Violation", "SLSQP's error", "SLSQP's violation", "Status")
    solved, names = np.zeros(2, int), list(CONSTRAINED)[: 2 if quick else None]
    for name in names:
        f, eq, ineq, bounds, start, least = CONSTRAINED[name]
        best = mc.minimize(
            on_points(f), start, eq=on_points(eq), ineq=on_points(ineq), bounds=bounds
        )
        ends = [(best.value.item(), best.violation.item()), slsqp(f, eq, ineq, bounds, start)]
        errors = np.abs(np.array(ends) - [least, 0])
        solved += (errors < 1e-6).all(1)
        row(name, *(f"{error:.0e}" for error in errors.flat), best.status)
    print(f"\nOf {len(names)}, torchmc solved {solved[0]} and SLSQP {solved[1]}.")


def rosenbrock(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


def rosenbrock_with_gradient(x):
    bend, short = x[1:] - x[:-1] ** 2, 1 - x[:-1]
    grad = np.zeros_like(x)
    grad[1:] = 200 * bend
    grad[:-1] -= 400 * x[:-1] * bend + 2 * short
    return 100 * bend @ bend + short @ short, grad


def many_starts(quick):
    starts = np.random.default_rng(0).uniform(-2, 2, (16 if quick else 1024, 10))
    mc.minimize(rosenbrock, starts[:2])
    caption = f"{len(starts):,} starts on the 10-d Rosenbrock function; SciPy has a NumPy gradient."
    header(caption, "Method", "Seconds", "Time / torchmc's", "Ends with gradient < 1e-4")
    ours = None
    for name in ("torchmc", "L-BFGS-B", "BFGS"):
        began = time.process_time()
        if name == "torchmc":
            ends = mc.minimize(rosenbrock, starts).x.numpy()
        else:
            ends = [
                scipy.optimize.minimize(rosenbrock_with_gradient, x, jac=True, method=name).x
                for x in starts
            ]
        seconds = time.process_time() - began
        ours = ours or seconds
        flat = sum(np.abs(rosenbrock_with_gradient(x)[1]).max() < 1e-4 for x in ends)
        row(name, f"{seconds:.2f}", f"{seconds / ours:.1f}", flat)


# Each takes the array library, so that SciPy runs on plain NumPy. All have the least value 0.
def rastrigin(z, xp):
    return (z**2 + 10 - 10 * xp.cos(2 * math.pi * z)).sum(-1)


def ackley(z, xp):
    funnel = 20 * xp.exp(-0.2 * xp.sqrt((z**2).mean(-1)))
    return 20 + math.e - funnel - xp.exp(xp.cos(2 * math.pi * z).mean(-1))


def schwefel(z, xp):
    return (418.9828872724338 - z * xp.sin(xp.sqrt(abs(z)))).sum(-1)


def griewank(z, xp):
    roots = xp.sqrt(xp.arange(1, 11, dtype=xp.float64))
    return 1 + (z**2).sum(-1) / 4000 - xp.cos(z / roots).prod(-1)


def levy(z, xp):
    w = math.pi * (1 + z / 4)
    inner = (z[..., :-1] / 4) ** 2 * (1 + 10 * xp.sin(w[..., :-1] + 1) ** 2)
    last = (z[..., -1] / 4) ** 2 * (1 + xp.sin(2 * w[..., -1]) ** 2)
    return xp.sin(w[..., 0]) ** 2 + inner.sum(-1) + last


HALF_WIDTHS = {rastrigin: 5.12, ackley: 32.768, schwefel: 500.0, griewank: 600.0, levy: 10.0}


def global_run(f, seed, ours):
    """Return whether one run reached 1e-4, its evaluations and its seconds."""
    half = np.full(10, HALF_WIDTHS[f])
    # Schwefel's minimum is already off centre, and lower ones lie just outside its box.
    shift = np.random.default_rng(seed).uniform(-0.4, 0.4, 10) * half * (f is not schwefel)
    began = time.process_time()
    if ours:
        centre = torch.tensor(shift)
        best = mc.anneal(lambda x: f(x - centre, torch), bounds=(-half, half), seed=seed)
        value, spent = best.value.item(), best.num_evaluations
    else:
        box = scipy.optimize.Bounds(-half, half)
        best = scipy.optimize.dual_annealing(lambda x: f(x - shift, np), box, seed=seed)
        value, spent = best.fun, best.nfev
    return value < 1e-4, spent, time.process_time() - began


def global_minima(quick):
    seeds = range(1 if quick else 5)
    caption = f"Shifted 10-d functions: runs of {len(seeds)} that reach 1e-4, and their mean cost."
    costs = ("Evaluations", "Seconds")
    header(caption, "Function", "`anneal`", *costs, "`dual_annealing`", *costs, "Speed-up")
    for f in list(HALF_WIDTHS)[: 1 if quick else None]:
        rows = [np.mean([global_run(f, s, ours) for s in seeds], 0) for ours in (True, False)]
        cells = [(f"{r[0] * len(seeds):.0f}", f"{r[1]:,.0f}", f"{r[2]:.2f}") for r in rows]
        row(f.__name__, *cells[0], *cells[1], f"{rows[1][2] / rows[0][2]:.1f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (constrained, many_starts, global_minima)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few small cases only")
    parser.add_argument("--part", choices=parts, help="run this part alone")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="scipy")
    for name in [args.part] if args.part else parts:
        parts[name](args.quick)
