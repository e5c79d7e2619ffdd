"""What it costs that other processes, such as a model's workers, keep half of the cores busy.

torch has its default number of threads, so do not set OMP_NUM_THREADS. Times are by the clock.
"""

import argparse
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from functools import partial

import torch
from efficiency import eight_schools
from hmc import log_density

import torchmc as mc

PRIOR = torch.distributions.Normal(torch.zeros(6, dtype=torch.float64), 2.0)


def skewed(x):
    return (3 * x.cumsum(-1) - x.cumsum(-1).exp()).sum(-1)


def jobs(size):
    """Each job by its label. `size` scales the work."""
    run = {"seed": 0, "progress": False}
    dim, logistic = log_density("logistic", lambda t: t, torch.nn.functional.logsigmoid)
    steps = {"num_warmup": 20 * size, "num_samples": 20 * size, "compile": False}
    hmc = partial(mc.sample, logistic, mc.HMC(), init=torch.zeros(dim).double(), **steps, **run)
    schools, points = eight_schools(), PRIOR.sample([400 * size]) / 4
    schools = partial(mc.sample, mc.BlackBox(schools.log_density), init=schools.start, **run)
    target = mc.Target(skewed, PRIOR)
    return {
        "HMC, 64 chains, logistic regression": partial(hmc, num_chains=64),
        "Default kernel, eight schools": partial(schools, max_evaluations=1000 * size),
        "`infer`, skewed posterior": partial(mc.infer, target, max_evaluations=500 * size, **run),
        "`smc`, skewed posterior": partial(mc.smc, target, num_particles=400 * size, **run),
        "`Lite` fit": lambda: mc.surrogates.Lite().fit(points),
        "`ValueRegression` fit": lambda: mc.surrogates.ValueRegression().fit(
            points, skewed(points)
        ),
    }


@contextmanager
def busy_cores(count):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small job")
    quick = parser.parse_args().quick
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    small, taken = jobs(1), max(1, torch.get_num_threads() // 2)
    print(f"| Job | Alone, s | With {taken} of {torch.get_num_threads()} cores taken, s | Ratio |")
    print("|---|--:|--:|--:|")
    for label, job in [small.popitem()] if quick else jobs(5).items():
        small.get(label, job)()  # so that no timed run pays for an import
        alone = seconds(job)
        with busy_cores(taken):
            shared = seconds(job)
        print(f"| {label} | {alone:.1f} | {shared:.1f} | {shared / alone:.1f} |", flush=True)


if __name__ == "__main__":
    main()
