"""What workers gain, on models that sleep. Times are by the clock. The tables:

busy    The share of their time that 32 workers spend in the model, under `infer`.
steps   The speed-up of `sample` from 8 workers, and what killing one of them costs.
"""

import argparse
import os
import signal
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
from distributed import Client, LocalCluster

DELAY = 0.05


def slow_log_density(x):
    time.sleep(DELAY)
    return -0.5 * x @ x


def timed_run(executor, num_chains, num_steps):
    # Workers import this file again, and have no use for torch.
    import torchmc as mc

    warnings.simplefilter("ignore", mc.SamplingWarning)
    target = mc.BlackBox(slow_log_density, executor=executor)
    sizes = {"num_warmup": num_steps // 2, "num_samples": num_steps // 2}
    start = time.perf_counter()
    chains = mc.sample(
        target, init=[1.0, 1.0], num_chains=num_chains, seed=0, progress=False, **sizes
    )
    return time.perf_counter() - start, chains.samples


def busy(quick):
    """Lynx and hare from the prior, with calls that take 1 to 10 seconds at random."""
    from from_the_prior import lynx_and_hare

    import torchmc as mc

    problem, (num_workers, unit) = lynx_and_hare(), (2, 1e-4) if quick else (32, 1.0)

    def simulate(p):
        time.sleep(unit * np.random.default_rng(p["slow"].view(np.uint64)).uniform(1, 10))
        with warnings.catch_warnings(action="ignore"):
            return problem.simulate(*p["slow"])

    model = problem.simulator(simulate, executor=num_workers)
    start, own = time.perf_counter(), time.process_time()
    posterior = mc.infer(model, seed=0)
    seconds, own = time.perf_counter() - start, time.process_time() - own
    share = model.archive.to_pandas(outputs=False)["seconds"].sum() / (num_workers * seconds)
    print("| Workers | Calls | Seconds | Own CPU seconds | Busy | Converged |")
    print(
        f"| {num_workers} | {posterior.num_evaluations:,} | {seconds:.0f} | {own:.0f} "
        f"| {share:.0%} | {posterior.converged} |"
    )


def steps(quick):
    num_workers = 2 if quick else 8
    shapes = [(4, 8)] if quick else [(8, 30), (32, 16), (64, 12), (64, 48)]
    local = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        ProcessPoolExecutor(num_workers) as processes,
        ThreadPoolExecutor(num_workers) as threads,
    ):
        # Start the pool before Dask's threads exist, and load what the first run would load.
        timed_run(processes, 16, 20)
        with (
            LocalCluster(n_workers=num_workers, threads_per_worker=1, **local) as cluster,
            Client(cluster) as client,
        ):
            dask = client.get_executor()
            print(f"| {num_workers} workers | Chains | Steps | Seconds | Speed-up | Same draws |")
            print("|---|--:|--:|--:|--:|---|")
            for shape in shapes:
                serial, expected = timed_run(None, *shape)
                print(f"| none | {shape[0]} | {shape[1]} | {serial:.1f} | 1 | |")
                rows = [("threads", threads), ("processes", processes), ("Dask", dask)]
                if shape == shapes[-1]:
                    rows.append(("Dask, 1 killed", dask))
                for name, executor in rows:
                    if "killed" in name:
                        victim = next(iter(client.run(os.getpid).values()))
                        after = serial / num_workers / 2
                        threading.Timer(after, os.kill, (victim, signal.SIGKILL)).start()
                    seconds, draws = timed_run(executor, *shape)
                    print(
                        f"| {name} | {shape[0]} | {shape[1]} | {seconds:.1f} "
                        f"| {serial / seconds:.1f} | {'yes' if draws.equal(expected) else 'NO'} |"
                    )


def main():
    tables = {table.__name__: table for table in (busy, steps)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", nargs="?", choices=tables, help="by default, both")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    for name in [options.table] if options.table else tables:
        tables[name](options.quick)


if __name__ == "__main__":
    main()
