"""What keeping every evaluation costs: time per call, time to open, and a run's memory."""

import argparse
import multiprocessing
import resource
import sqlite3
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas
import torch
from torch import distributions as dist

import torchmc as mc

DIM = 10
PRIOR = dist.Normal(torch.zeros(DIM), 2.0)


def log_likelihood(x):
    return -0.5 * (x * x).sum(-1)


def cpu_seconds(fn, *arguments):
    start = time.process_time()
    fn(*arguments)
    return time.process_time() - start


def bare_inserts(path, points):
    """The peer: the same rows written by hand, one commit each."""
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("CREATE TABLE calls (point BLOB, value REAL)")
        connection.execute("CREATE INDEX by_point ON calls (point)")
        for x in points:
            connection.execute("INSERT INTO calls VALUES (?, ?)", (x.tobytes(), log_likelihood(x)))


def recorded(path, points, batch):
    """The seconds that all the calls take, and the part of them that goes on writing rows."""
    target, writing = mc.BlackBox(log_likelihood, PRIOR, archive=path), []
    write = target.archive._write
    target.archive._write = lambda rows: writing.append(cpu_seconds(write, rows))
    whole = cpu_seconds(list, map(target, torch.from_numpy(points).split(batch)))
    assert len(target.archive) == len(points)
    return sum(writing), whole


def recording(folder, count):
    cases = [(place, batch) for place in ("Memory", "Disk") for batch in (1, 4, 100)]
    bare, seconds = [], {case: [] for case in cases}
    for seed in range(3):
        points = np.random.default_rng(seed).normal(size=(count, DIM))
        bare.append(cpu_seconds(bare_inserts, folder / f"bare{seed}", points))
        for place, batch in cases:
            path = folder / f"{seed}-{batch}" if place == "Disk" else None
            seconds[place, batch].append(recorded(path, points, batch))
    print(f"A bare insert on disk takes {1e6 * statistics.median(bare) / count:.0f} µs.\n")
    print("| Where | Points a batch | Recording, µs a call | Whole call, µs |\n|---|--:|--:|--:|")
    for (place, batch), times in seconds.items():
        writing, whole = 1e6 * np.median(times, 0) / count
        print(f"| {place} | {batch} | {writing:.0f} | {whole:.0f} |")


def fill(path, count):
    archive, rng = mc.Archive(path, create=True), np.random.default_rng(0)
    while len(archive) < count:
        points = 2 * rng.normal(size=(min(50_000, count - len(archive)), DIM))
        archive.add(points, log_likelihood(points))


def opening(path):
    start = time.process_time()
    table = mc.Archive(path).to_pandas()
    ours = time.process_time() - start
    np.testing.assert_allclose(log_likelihood(table.iloc[:, :DIM].to_numpy()), table.log_likelihood)
    with closing(sqlite3.connect(path)) as connection:
        return ours, cpu_seconds(pandas.read_sql, "SELECT * FROM evaluations", connection)


def peak_megabytes(path):
    warnings.simplefilter("ignore", mc.SamplingWarning)
    target = mc.BlackBox(log_likelihood, PRIOR, archive=path)
    mc.sample(target, max_evaluations=400, seed=0, progress=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def apart(fn, *arguments):
    """Call `fn` in a process of its own, so that its memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(fn, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        recording(Path(folder), 100 if quick else 2000)
        print("\n| Evaluations | MB on disk | to_pandas, s | read_sql, s | Peak MB of sample |")
        print("|--:|--:|--:|--:|--:|")
        path = Path(folder, "growing")
        for count in [1000] if quick else [10**4, 10**5, 3 * 10**5, 10**6]:
            apart(fill, path, count)
            ours, theirs = apart(opening, path)
            size, peak = path.stat().st_size / 2**20, apart(peak_megabytes, path)
            print(f"| {count:,} | {size:.0f} | {ours:.2f} | {theirs:.2f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
