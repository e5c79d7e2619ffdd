"""Speed-up from 8 workers on a target that sleeps 50 ms, and what killing one of them costs."""

import argparse
import os
import signal
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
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


if __name__ == "__main__":
    main()
