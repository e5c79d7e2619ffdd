"""GP classification: the cost of an estimate, its growth with the data, and held-out log loss."""

import argparse
import math
import resource
import sys
import time
import warnings
from functools import partial

import numpy as np
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.priors import LogNormalPrior
from scipy import linalg, special
from sklearn.datasets import load_breast_cancer
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchmc as mc


def numpy_estimate(inputs, signs, lengths, rng, num_draws=100):
    """The textbook estimator: Newton's method from zero, then draws from the Laplace fit."""
    scaled = inputs / lengths
    half_norms = (scaled**2).sum(1) / 2
    identity = np.eye(len(signs))
    gram = np.exp(scaled @ scaled.T - half_norms - half_norms[:, None]) + 1e-6 * identity
    mode, step = np.zeros(len(signs)), np.inf
    while step > 0.02:
        slope = special.expit(-signs * mode)
        precision = slope * (1 - slope)
        root, shift = np.sqrt(precision), precision * mode + signs * slope
        factor = linalg.cholesky(identity + root[:, None] * gram * root, lower=True)
        update = gram @ (root * linalg.cho_solve((factor, True), shift / root))
        mode, step = update, np.abs(update - mode).max()
    explained = linalg.solve_triangular(factor, root[:, None] * gram, lower=True)
    spread = linalg.cholesky(gram - explained.T @ explained)
    draws = mode + rng.standard_normal((num_draws, len(signs))) @ spread
    log_weights = special.log_expit(signs * draws).sum(1) + draws**2 @ precision / 2 - draws @ shift
    constant = shift @ mode / 2 - np.log(factor.diagonal()).sum()
    return constant + special.logsumexp(log_weights) - math.log(num_draws)


def timed(job, repeats, clock=time.process_time):
    """The least of several times, in ms; reading the result waits for a GPU."""
    times = []
    for _ in range(repeats):
        began = clock()
        float(job().sum())
        times.append(clock() - began)
    return 1e3 * min(times)


def glass_lengths(count):
    """Length scales spread over the region where the posterior lies."""
    return torch.from_numpy(np.random.default_rng(0).lognormal(1.0, 0.6, (count, 9)))


def cost(quick):
    """Run with OMP_NUM_THREADS=1: on few cores the peer's two BLAS libraries slow each other."""
    inputs, labels = mc.gp.load_glass(whiten=True)
    lengths, repeats = glass_lengths(2 if quick else 32), 1 if quick else 5
    signs, rng = 2.0 * labels.numpy() - 1, np.random.default_rng(0)
    laplace = mc.gp.GPClassification(inputs, labels)
    ep = mc.gp.GPClassification(inputs, labels, approximation="ep")

    def peer(rows):
        return np.array([numpy_estimate(inputs.numpy(), signs, x, rng) for x in rows.numpy()])

    jobs = {
        "NumPy, Laplace": peer,
        "Laplace, one chain": lambda rows: torch.cat([laplace({"lengthscale": x}) for x in rows]),
        "Laplace, batched": lambda rows: laplace({"lengthscale": rows}),
        "EP, batched": lambda rows: ep({"lengthscale": rows}),
    }
    times = {name: timed(partial(job, lengths), repeats) for name, job in jobs.items()}
    print(f"{'One Glass estimate':22}{'ms':>7}{'/ NumPy':>9}{'mean':>9}{'sd':>7}")
    for name, job in jobs.items():
        values = np.asarray(job(lengths[:1].expand(2 if quick else 100, -1)))
        each, ratio = times[name] / len(lengths), times[name] / times["NumPy, Laplace"]
        print(f"{name:22}{each:7.2f}{ratio:9.2f}{values.mean():9.2f}{values.std(ddof=1):7.3f}")


def accelerator(quick, device):
    lengths = glass_lengths(4 if quick else 256)
    print(f"{f'Glass, {len(lengths)} chains':22}{'CPU ms':>9}{f'{device} ms':>10}{'speed-up':>10}")
    for approximation in ("laplace", "ep"):
        target = mc.gp.GPClassification(*mc.gp.load_glass(whiten=True), approximation=approximation)
        host = timed(partial(target, {"lengthscale": lengths}), 2, time.perf_counter)
        job = partial(target.to(device), {"lengthscale": lengths.to(device)})
        there = timed(job, 4, time.perf_counter)
        print(f"{approximation:22}{host:9.1f}{there:10.1f}{host / there:10.1f}")


def growth(quick):
    print(f"{'Points':8}{'NumPy ms':>10}{'Laplace ms':>12}{'/ NumPy':>9}{'EP ms':>9}{'peak GB':>9}")
    rng = np.random.default_rng(0)
    for count in (50, 100) if quick else (250, 500, 1000, 2000):
        inputs = rng.standard_normal((count, 5))
        signs = np.sign(np.sin(2 * inputs[:, 0]) + inputs[:, 1] + rng.logistic(size=count))
        lengths, times = np.full(5, 2.0), []
        for approximation in ("laplace", "ep"):
            target = mc.gp.GPClassification(inputs, signs, approximation=approximation)
            times.append(timed(partial(target, {"lengthscale": lengths}), 2))
        laplace, ep = times
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
        peer = timed(partial(numpy_estimate, inputs, signs, lengths, rng), 2)
        print(f"{count:<8}{peer:10.0f}{laplace:12.0f}{laplace / peer:9.2f}{ep:9.0f}{peak:9.2f}")


def prediction(quick):
    """Each library's defaults, and then the same covariance in both: a scaled, isotropic RBF."""
    print(f"{'Held-out log loss':28}{'torchmc':>8}{'sklearn':>9}{'ratio':>7}   difference")
    tables = {"Glass": [part.numpy() for part in mc.gp.load_glass()]}
    if not quick:
        tables["breast cancer"] = load_breast_cancer(return_X_y=True)
    scaled = ScaleKernel(
        RBFKernel(lengthscale_prior=LogNormalPrior(1.0, 1.5)),
        outputscale_prior=LogNormalPrior(2.0, 2.0),
    )
    settings = {
        "defaults": ({}, 2000, None),
        "scaled RBF": ({"covariance": scaled, "approximation": "ep"}, 400, 1.0 * RBF()),
    }
    for name, (inputs, labels) in tables.items():
        train, test, seen, unseen = train_test_split(
            inputs, labels.astype(int), test_size=0.5, stratify=labels, random_state=0
        )
        for setting, (options, budget, peer_covariance) in settings.items():
            target = mc.gp.GPClassification(train, seen, **options)
            chains = mc.sample(
                target, max_evaluations=100 if quick else budget, seed=0, progress=False
            )
            peer = make_pipeline(StandardScaler(), GaussianProcessClassifier(peer_covariance))
            found = target.predict_proba(test, chains, max_draws=5 if quick else 100).numpy()
            ours, theirs = (
                -np.log(table[np.arange(len(test)), unseen])
                for table in (found, peer.fit(train, seen).predict_proba(test))
            )
            error = (ours - theirs).std(ddof=1) / math.sqrt(len(test))
            print(
                f"{f'{name}, {setting}':28}{ours.mean():8.3f}{theirs.mean():9.3f}"
                f"{ours.mean() / theirs.mean():7.2f}   {(ours - theirs).mean():+.3f} +- {error:.3f}"
            )


if __name__ == "__main__":
    parts = {"cost": cost, "growth": growth, "prediction": prediction}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--only", choices=parts, help="print just this table")
    parser.add_argument("--device", help="instead, compare this device with the CPU")
    arguments = parser.parse_args()
    # Short runs are enough for predictions, though not for the hyperparameters' own quantiles.
    warnings.filterwarnings("ignore", "R-hat|.*effective sample size")
    torch.manual_seed(0)
    if arguments.device:
        accelerator(arguments.quick, arguments.device)
    else:
        for name in [arguments.only] if arguments.only else parts:
            parts[name](arguments.quick)
            print()
