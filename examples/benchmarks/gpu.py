"""Three jobs on a GPU, beside the CPU of the same machine. All are in float64."""

import argparse
import time

import torch
from hmc import ours

import torchmc as mc


def lite_fit(device, quick):
    count, dim = (100, 5) if quick else (2000, 30)
    points = torch.randn(count, dim, dtype=torch.float64).to(device)
    estimator = mc.surrogates.Lite(num_centers=count, bandwidth=dim**0.5, ridge=0.01)
    return f"Lite fit, {count:,} points in {dim} dimensions", lambda: estimator.fit(points)


def glass_estimate(device, quick):
    count = 2 if quick else 256
    target = mc.gp.GPClassification(*mc.gp.load_glass(whiten=True)).to(device)
    values = {name: prior.sample([count]) for name, prior in target.prior.items()}
    return f"Glass estimate, {count} chains", lambda: target(values)


def hmc_step(device, quick):
    count = 4 if quick else 4096
    run = ours("logistic", count, compile=not quick, device=device)
    run(2)  # compiles on the CPU, and captures the graph on CUDA
    return f"HMC, 10 leapfrogs of {count:,} chains, logistic regression", lambda: run(1)


def measure(job, device, quick):
    """The job's label, and its best time in seconds."""
    torch.manual_seed(0)
    label, run = job(device, quick)
    times = []
    for _ in range(2 if device == "cpu" else 5):
        start = time.perf_counter()
        run()
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return label, min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default cuda; with --quick, cpu if there is no GPU")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    found = torch.cuda.is_available()
    device = options.device or ("cpu" if options.quick and not found else "cuda")
    if device != "cpu" and not found:
        parser.error("torch finds no CUDA device; --device cpu times the CPU against itself.")

    card = "CPU again" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"| Job | CPU, {torch.get_num_threads()} threads (ms) | {card} (ms) | Ratio |")
    print("|---|---|---|---|")
    for job in lite_fit, glass_estimate, hmc_step:
        (label, cpu), (_, gpu) = (measure(job, where, options.quick) for where in ("cpu", device))
        print(f"| {label} | {1e3 * cpu:,.1f} | {1e3 * gpu:,.1f} | {cpu / gpu:.1f} |")


if __name__ == "__main__":
    main()
