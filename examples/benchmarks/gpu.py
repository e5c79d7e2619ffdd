"""Run the CUDA tests, and then time some jobs on the GPU beside the CPU of the same machine.

Every job is in float64. With `--device cpu` it skips the tests and times the CPU against itself.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch
from hmc import log_density, ours

import torchmc as mc
from torchmc._mcmc.sampler import Sampler, bind_kernel
from torchmc._targets.density import Density
from torchmc.surrogates._emulators.process import fit_process


def default_kernel(device, quick):
    count = 16 if quick else 4096
    dim, fn = log_density("logistic", lambda t: t.to(device), torch.nn.functional.logsigmoid)
    position = 0.1 * torch.randn(count, dim, dtype=torch.float64).to(device)
    target = mc.Target(fn)
    density = Density(target, target._space(position[0]))
    state = density(position, torch.ones_like(position[:, 0]))
    kernel = bind_kernel(None, density.traits)
    sampler = Sampler(kernel, density, state, num_warmup=100, compile=not quick)
    while sampler.warming_up:
        state, _ = sampler.step(state)
    label = f"Default kernel, a step of {count:,} chains, logistic regression"
    return label, lambda: sampler.step(state)


def hmc_step(device, quick):
    count = 4 if quick else 4096
    run = ours("logistic", count, compile=not quick, device=device)
    return f"HMC, 10 leapfrogs of {count:,} chains, logistic regression", lambda: run(1)


def lite_fit(device, quick):
    count, dim = (100, 5) if quick else (2000, 30)
    points = torch.randn(count, dim, dtype=torch.float64).to(device)
    estimator = mc.surrogates.Lite(num_centers=count, bandwidth=dim**0.5, ridge=0.01)
    return f"Lite fit, {count:,} points in {dim} dimensions", lambda: estimator.fit(points)


def emulator_fit(device, quick):
    count, dim, width = (50, 3, 4) if quick else (3000, 20, 64)
    inputs = torch.randn(count, dim, dtype=torch.float64).to(device)
    outputs = (inputs @ torch.randn(dim, width).to(inputs) / dim**0.5).sin() / width**0.5
    label = f"Emulator fit, {count:,} runs with {dim} parameters and {width} outputs"
    return label, lambda: fit_process(inputs, outputs, inputs.new_zeros(count))


def glass_estimate(device, quick):
    count = 2 if quick else 256
    target = mc.gp.GPClassification(*mc.gp.load_glass(whiten=True)).to(device)
    values = {name: prior.sample([count]) for name, prior in target.prior.items()}
    return f"Glass estimate, {count} chains", lambda: target(values)


JOBS = default_kernel, hmc_step, lite_fit, emulator_fit, glass_estimate


def measure(job, device, quick):
    """The job's label, and its best time in seconds. The first call compiles or captures."""
    torch.manual_seed(0)
    label, run = job(device, quick)
    times = []
    for _ in range(3 if device == "cpu" else 6):
        start = time.perf_counter()
        run()
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return label, min(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default cuda; with --quick, cpu if there is no GPU")
    parser.add_argument("--quick", action="store_true", help="tiny jobs, and no tests")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    found = torch.cuda.is_available()
    device = options.device or ("cpu" if options.quick and not found else "cuda")
    if device != "cpu" and not found:
        parser.error("torch finds no CUDA device; --device cpu times the CPU against itself.")

    status = 0
    if device != "cpu" and not (options.quick or options.no_tests):
        tests = [sys.executable, "-m", "pytest", "-q", "-m", "cuda"]
        status = subprocess.run(tests, cwd=Path(__file__).resolve().parents[2]).returncode

    card = "CPU again" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"| Job | CPU, {torch.get_num_threads()} threads (ms) | {card} (ms) | Ratio |")
    print("|---|--:|--:|--:|")
    for job in JOBS:
        (label, cpu), (_, gpu) = (measure(job, where, options.quick) for where in ("cpu", device))
        print(f"| {label} | {1e3 * cpu:,.1f} | {1e3 * gpu:,.1f} | {cpu / gpu:.1f} |", flush=True)
    sys.exit(status)


if __name__ == "__main__":
    main()
