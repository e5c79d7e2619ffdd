"""Compare `integrate` with SciPy's `qmc_quad` on Genz's six integrands in five dimensions.

Run as `python examples/benchmarks/integration.py [--quick]`.
"""

import argparse
import itertools
import math
import time

import numpy as np
import torch
from scipy.integrate import qmc_quad
from scipy.special import erf
from scipy.stats import qmc

import torchmc as mc

DIM, NUM_POINTS = 5, 2**16


def genz_family():
    """Yield each integrand's name, function of `(x, a, u, array library)`, a, u and integral."""
    rng = np.random.default_rng(0)
    shape, u = rng.uniform(0.2, 1, DIM), rng.uniform(0.25, 0.75, DIM)
    shape /= shape.sum()

    a = 9 * shape
    exact = (np.exp(2j * np.pi * u[0]) * np.prod((np.exp(1j * a) - 1) / (1j * a))).real
    yield "oscillatory", lambda x, a, u, xp: xp.cos(2 * math.pi * u[0] + x @ a), a, u, exact

    a = 7.25 * shape
    exact = np.prod(a * (np.arctan(a * (1 - u)) + np.arctan(a * u)))
    yield "product peak", lambda x, a, u, xp: 1 / (a**-2 + (x - u) ** 2).prod(-1), a, u, exact

    a = 1.85 * shape
    corners = np.array(list(itertools.product((0, 1), repeat=DIM)))
    exact = ((-1) ** corners.sum(1) / (1 + corners @ a)).sum() / (math.factorial(DIM) * a.prod())
    yield "corner peak", lambda x, a, u, xp: (1 + x @ a) ** -(DIM + 1), a, u, exact

    a = 7.03 * shape
    exact = np.prod(math.sqrt(math.pi) / (2 * a) * (erf(a * (1 - u)) + erf(a * u)))
    yield "gaussian", lambda x, a, u, xp: xp.exp(-((x - u) ** 2) @ a**2), a, u, exact

    a = 20.4 * shape
    exact = np.prod((2 - np.exp(-a * u) - np.exp(-a * (1 - u))) / a)
    yield "continuous", lambda x, a, u, xp: xp.exp(-abs(x - u) @ a), a, u, exact

    a = 4.3 * shape
    exact = np.prod(np.expm1(a * [*u[:2], 1, 1, 1]) / a)
    yield "discontinuous", lambda x, a, u, xp: (x < u)[:, :2].all(-1) * xp.exp(x @ a), a, u, exact


def ours(f, a, u, seed):
    a, u = torch.tensor(a), torch.tensor(u)
    result = mc.integrate(
        lambda x: f(x, a, u, torch), bounds=([0] * DIM, 1), num_points=NUM_POINTS, seed=seed
    )
    return result.value.item(), result.error.item()


def scipys(f, a, u, seed):
    return qmc_quad(
        lambda x: f(np.atleast_2d(x.T), a, u, np),
        [0] * DIM,
        [1] * DIM,
        n_estimates=8,
        n_points=NUM_POINTS // 8,
        qrng=qmc.Sobol(DIM, seed=seed),
    )


def main(num_seeds):
    print(f"{NUM_POINTS:,} points, {num_seeds} seeds. Coverage is that of value ± 2 errors.\n")
    print(
        "| Integrand | Relative RMS error | SciPy's | Ratio | Coverage | SciPy's | Speed-up |\n"
        "|---|--:|--:|--:|--:|--:|--:|"
    )
    ratios, coverages = [], []
    for name, f, a, u, exact in genz_family():
        rows = []
        for method in (ours, scipys):
            began = time.process_time()
            values, errors = np.array([method(f, a, u, seed) for seed in range(num_seeds)]).T
            milliseconds = 1000 * (time.process_time() - began) / num_seeds
            miss = np.abs(values - exact)
            rms = np.sqrt(np.mean(miss**2)) / abs(exact)
            rows.append((rms, np.mean(miss <= 2 * errors), milliseconds))
        rms, covered, cost = np.array(rows).T
        ratios.append(rms[0] / rms[1])
        coverages.append(covered)
        print(
            f"| {name} | {rms[0]:.1e} | {rms[1]:.1e} | {ratios[-1]:.2f} "
            f"| {covered[0]:.0%} | {covered[1]:.0%} | {cost[1] / cost[0]:.1f} |"
        )
    ratio, covered = np.exp(np.log(ratios).mean()), np.mean(coverages, 0)
    print(f"| all | | | {ratio:.2f} | {covered[0]:.1%} | {covered[1]:.1%} | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="3 seeds instead of 100")
    torch.set_num_threads(1)
    main(3 if parser.parse_args().quick else 100)
