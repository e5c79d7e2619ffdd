"""Submitting and collecting, timeouts and deaths, on every kind of pool."""

import ctypes
import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from evaluations.waiting import eventually, is_gone
from runs.models import quietly, run
from torch import distributions as dist

import torchmc as mc

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

FORK = multiprocessing.get_context("fork")
PRIOR = dist.Normal(0.0, 1.0)
POOLS = {
    "none": lambda: nullcontext(None),
    "number": lambda: nullcontext(2),
    "processes": lambda: ProcessPoolExecutor(2, mp_context=FORK),
    "Pool": lambda: FORK.Pool(2),
}


def column(*values):
    return torch.tensor(values, dtype=torch.float64)


def test_the_queue_moves_on_and_is_archived_while_the_caller_is_busy():
    gate, running, most = threading.Event(), [], []

    def fn(x):
        running.append(x)
        most.append(len(running))
        if x == 0:
            gate.wait(60)
        running.remove(x)
        return -x

    with ThreadPoolExecutor(2) as pool:
        target = mc.BlackBox(fn, PRIOR, executor=pool)
        with target._calls() as calls:
            calls.submit({"x": np.arange(6.0)}, "abcdef")
            assert eventually(lambda: len(target.archive) == 5)
            assert (calls.num_workers, calls.num_pending) == (2, 6)
            found = {}
            while len(found) < 5:
                found.update(calls.collect())
            assert calls.collect(wait=False) == calls.collect(timeout=0.01) == []
            gate.set()
            found.update(calls.collect())
    assert [found[tag].value for tag in "abcdef"] == [0, -1, -2, -3, -4, -5]
    assert max(most) == 2


def test_calls_that_have_not_started_can_be_withdrawn():
    target = mc.BlackBox(lambda x: -x, PRIOR)
    with target._calls() as calls:
        calls.submit({"x": np.arange(3.0)}, "abc")
        assert [tag for tag, _ in calls.collect()] == ["a"]
        assert calls.withdraw() == ["b", "c"] and calls.collect() == []
    assert len(target.archive) == 1


def test_one_calls_error_keeps_those_still_under_way():
    started = threading.Barrier(3)

    def fn(x):
        started.wait(60)
        if x == 0:
            raise ArithmeticError("no solution")
        assert eventually(lambda: len(target.archive))
        time.sleep(0.05)
        return -x

    with ThreadPoolExecutor(3) as pool:
        target = mc.BlackBox(fn, PRIOR, executor=pool)
        with pytest.raises(ArithmeticError, match="Raised at x=0"):
            target(column(0, 1, 2))
        assert target.archive.to_pandas()["status"].tolist() == ["error", "ok", "ok"]


@pytest.mark.parametrize("name", POOLS)
def test_a_hang_in_c_and_a_crash_cost_one_call_each(name, tmp_path):
    def fn(x):
        if x == 1:
            (tmp_path / "pid").write_text(str(os.getpid()))
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            ctypes.PyDLL(None).sleep(600)  # holds the GIL
        if x == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return -x

    with POOLS[name]() as pool:
        target = mc.BlackBox(fn, PRIOR, executor=pool, timeout=1)
        assert target(column(0, 1, 2, 3, 4)).tolist() == [0, -math.inf, -math.inf, -3, -4]
        assert is_gone(int((tmp_path / "pid").read_text()))
    table = target.archive.to_pandas().sort_values("x")
    assert table["status"].tolist() == ["ok", "timeout", "died", "ok", "ok"]


def test_a_pool_does_not_wait_for_ever_for_a_dead_worker():
    with FORK.Pool(1) as pool:
        target = mc.BlackBox(lambda x: os._exit(3) if x else 1.0, PRIOR, executor=pool)
        assert target(column(1, 0)).tolist() == [-math.inf, 1]
    assert "exit status 3" in target.archive.to_pandas()["message"][0]


@pytest.mark.parametrize("name", ["number", "processes", "Pool"])
def test_sys_exit_in_a_worker_does_not_end_the_run(name):
    with POOLS[name]() as pool:
        target = mc.BlackBox(lambda x: sys.exit(0) if x else 1.0, PRIOR, executor=pool)
        assert target(column(1, 0)).tolist() == [-math.inf, 1]
    assert target.archive.to_pandas()["message"].dropna().str.endswith("sys.exit(0)").item()


def test_a_hung_thread_is_left_behind_and_frees_its_place():
    gate = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        target = mc.BlackBox(lambda x: x or gate.wait(), PRIOR, executor=pool, timeout=0.3)
        assert target(column(0, 2)).tolist() == [-math.inf, 2]
    gate.set()
    assert "cannot be ended" in target.archive.to_pandas()["message"][0]


@pytest.mark.parametrize("driver", [mc.sample, mc.smc, mc.importance_sample])
def test_results_count_lost_calls_and_warn_also_after_a_resume(driver, tmp_path):
    before = set(psutil.Process().children())
    target = mc.BlackBox(lambda x: os._exit(1) if x > 1.3 else 0.0, PRIOR, executor=1)
    sizes = {"num_particles": 20}
    if driver is mc.sample:
        sizes = {"kernel": mc.RandomWalk(step_size=1.0), "max_evaluations": 60}
    for _ in range(2):
        result = quietly(driver, target, checkpoint=tmp_path / "run.pt", resume=True, **sizes)
        count = (target.archive.to_pandas()["status"] == "died").sum()
        assert result.num_lost == count == mc.load(tmp_path / "run.pt").num_lost > 0
        [warning] = [text for text in result.warnings if "never came back" in text]
        assert warning.startswith(f"{count} of ") and "died at x=" in warning
    assert set(psutil.Process().children()) <= before


def test_a_model_that_never_answers_ends_the_run_early(monkeypatch):
    monkeypatch.setattr("torchmc._evaluations.ledger._HOPELESS", 3)
    target = mc.BlackBox(lambda x: os._exit(1), PRIOR, executor=1)
    with pytest.raises(RuntimeError, match="None of the first 3 calls came back"):
        run(target)


def test_our_own_processes_take_what_cannot_be_pickled_and_reseed_its_generator():
    lock, generator = threading.Lock(), np.random.default_rng(0)
    target = mc.BlackBox(lambda x: lock and generator.random(), PRIOR, noisy=True, executor=2)
    torch.manual_seed(1)
    values = target(torch.zeros(6))
    torch.manual_seed(1)
    assert len(values.unique()) == 6 and torch.equal(values, target(torch.zeros(6)))


class Fussy(Exception):
    def __init__(self, code, detail):
        super().__init__(f"{code}: {detail}")


def test_an_exception_that_cannot_be_unpickled_still_arrives_with_its_traceback():
    def solve(x):
        raise Fussy(7, "stiff")

    # Once Dask has been imported, its tblib lets this one through as itself.
    with pytest.raises((RuntimeError, Fussy), match=r"(?s)7: stiff.*in solve.*Raised at x=2"):
        mc.BlackBox(solve, PRIOR, executor=1)(column(2))


def test_the_size_of_each_pool_is_known():
    with ThreadPoolExecutor(5) as threads, multiprocessing.pool.ThreadPool(3) as pool:
        sizes = [mc.BlackBox(sum, executor=e)._num_workers() for e in (None, 7, threads, pool)]
    assert sizes == [1, 7, 5, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executor": 0}, "too small"),
        ({"executor": True}, "not a whole number"),
        ({"executor": 10**6}, "too many processes"),
        ({"timeout": -1}, "out of range"),
        ({"archive": 3}, "not a path"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mc.BlackBox(sum, **options)


def test_mpi_workers_under_mpiexec(tmp_path):
    launcher = [Path(sys.executable).with_name("mpiexec"), "-host", "localhost", "-n", "3"]
    script = Path(__file__).with_name("under_mpi.py")
    done = subprocess.run(
        [*launcher, sys.executable, "-m", "mpi4py.futures", script, tmp_path / "model"],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    expected = {"size": 1, "workers": 2, "ranks": [1, 2], "same": True, "lost": 1}
    assert json.loads(done.stdout) == expected
