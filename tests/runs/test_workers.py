"""Black boxes on threads, on real worker processes and on a local Dask cluster."""

import multiprocessing
import os
import signal
import sys
import threading
import types
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import loky
import numpy as np
import pytest
import torch
from distributed import Client, KilledWorker, LocalCluster
from runs.models import assert_same_chains, run
from torch import distributions as dist

import torchmc as mc
from torchmc._evaluations import call

SIZES = {"num_chains": 4, "num_warmup": 12, "num_samples": 12}

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def forked(num_workers):
    return ProcessPoolExecutor(num_workers, mp_context=multiprocessing.get_context("fork"))


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture(params=["threads", "one-fork", "forks", "loky", "dask"])
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("client").get_executor()
        return
    make = {
        "threads": lambda: ThreadPoolExecutor(3),
        "one-fork": lambda: forked(1),
        "forks": lambda: forked(2),
        "loky": lambda: loky.ProcessPoolExecutor(2),
    }
    with make[request.param]() as pool:
        yield pool


def closure(before=lambda: None):
    data = np.array([1.0, 2.0])

    def log_likelihood(p, rng):
        before()
        if p["mean"] < -1:
            raise ArithmeticError("no solution")
        return -0.5 * ((data - p["mean"]) ** 2).sum() + 0.3 * rng.normal()

    return log_likelihood


def sample_on(executor, fn=None, **options):
    prior = {"mean": dist.Normal(0.0, 1.0)}
    target = mc.BlackBox(fn or closure(), prior, True, executor=executor, reject_on=ArithmeticError)
    return run(target, mc.AdaptiveMetropolis(), **SIZES, **options)


def test_a_closure_gives_the_same_draws_on_any_executor(executor):
    assert_same_chains(sample_on(executor), sample_on(None))


def test_a_workers_exception_reaches_the_user_with_its_point(executor):
    with pytest.raises(ZeroDivisionError, match=r"Raised at x=\[2.0\]"):
        run(mc.BlackBox(lambda x: 1 // 0, executor=executor), init=[2.0], num_chains=1)


def test_a_vectorized_function_gets_batches_of_one_and_need_not_pickle_for_threads():
    lock, shapes = threading.Lock(), set()

    def fn(x):
        with lock:
            shapes.add(x.shape)
        return -(x**2).sum(1)

    with ThreadPoolExecutor(2) as pool:
        run(mc.BlackBox(fn, vectorized=True, executor=pool), init=[1.0, 1.0], **SIZES)
    assert shapes == {(1, 2)}


def test_a_function_that_cannot_reach_the_workers_fails_at_once_with_the_remedy(monkeypatch):
    lock, module = threading.Lock(), types.ModuleType("only_on_this_machine")
    with forked(1) as pool:
        with pytest.raises(TypeError, match="inside the function, or use a ThreadPoolExecutor"):
            sample_on(pool, closure(lambda: lock.locked()))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        with pytest.raises(RuntimeError, match="Install its module on the workers"):
            sample_on(pool, closure(lambda: module))


def test_the_data_go_to_each_worker_once(tmp_path):
    log, sent = tmp_path / "arrivals", []

    def arrive():
        with open(log, "a") as file:
            print(os.getpid(), file=file)

    class Data:
        def __reduce__(self):
            return arrive, ()

    class Watched(ProcessPoolExecutor):
        def submit(self, task):
            sent.append(task.parcel is not None)
            return super().submit(task)

    data = Data()
    with Watched(2, mp_context=multiprocessing.get_context("fork")) as pool:
        target = mc.BlackBox(lambda x: data or -x @ x, executor=pool)
        run(target, mc.RandomWalk(), init=[1.0], num_chains=32, num_warmup=0, num_samples=20)
    arrivals = log.read_text().split()
    assert len(arrivals) == len(set(arrivals)) <= 2
    # A pool may hand a parcel to a worker that already has one.
    assert len(arrivals) <= sum(sent) <= 16


def test_quick_calls_share_a_task_and_slow_ones_do_not(monkeypatch):
    tasks, clock = [], [0.0]
    monkeypatch.setattr(call, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))

    class Watched(ThreadPoolExecutor):
        def submit(self, task):
            tasks.append(task)
            return super().submit(task)

    def taking(x):
        clock[0] += x[0]
        return x[1]

    with Watched(1) as pool:
        for seconds, expected in [(1e-4, 2), (1.0, 101)]:
            target = mc.BlackBox(taking, executor=pool)
            points = torch.tensor([[seconds, row] for row in range(101)], dtype=torch.float64)
            target(points)
            tasks.clear()
            assert target(points).tolist() == list(range(101))
            assert len(tasks) == expected


def test_data_that_change_between_runs_are_sent_again():
    centre = np.zeros(1)
    with forked(1) as pool:
        target = mc.BlackBox(lambda x: -((x - centre) ** 2).sum(), executor=pool)
        run(target, mc.RandomWalk(), init=[0.5], **SIZES)
        centre += 3
        chains = run(target, mc.RandomWalk(), init=[0.5], **SIZES)
    torch.testing.assert_close(chains.log_prob, -(chains.samples[..., 0] - 3).square())


GENERATOR = np.random.default_rng(0)


def from_a_module_generator(x):
    return GENERATOR.random()


@pytest.mark.parametrize("source", ["global", "captured", "module"])
def test_forked_workers_do_not_repeat_each_others_noise(source, tmp_path):
    captured = np.random.default_rng(0)
    noise = {
        "global": lambda x: np.random.random(),
        "captured": lambda x: captured.random(),
        "module": from_a_module_generator,
    }[source]

    def noise_of(seed, num_workers):
        with forked(num_workers) as pool:
            target = mc.BlackBox(noise, noisy=True, executor=pool)
            sizes = {"num_warmup": 0, "num_samples": 10}
            return run(target, mc.RandomWalk(), starts=[[1.0], [1.0]], seed=seed, **sizes)

    first, second = noise_of(0, 2), noise_of(1, 2)
    per_chain = [set(chain.tolist()) for chain in torch.cat([first.log_prob, second.log_prob])]
    assert len(set.union(*per_chain)) == sum(map(len, per_chain)) > 20
    assert len(torch.cat([first.samples, second.samples]).unique(dim=0)) == 4
    assert_same_chains(noise_of(0, 1), first)


def dying_on_call(number, marker):
    calls = []

    def before():
        calls.append(None)
        if len(calls) == number and not os.path.exists(marker):
            open(marker, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)

    return closure(before)


@pytest.mark.parametrize("pool", [forked, loky.ProcessPoolExecutor])
def test_a_dead_worker_is_an_error_that_keeps_the_draws(pool, tmp_path):
    whole, path = sample_on(None), tmp_path / "run.pt"
    with pool(1) as executor, pytest.raises(BrokenExecutor, match="A worker died") as caught:
        sample_on(executor, dying_on_call(70, tmp_path / "died"), checkpoint=path)
    assert torch.equal(caught.value.chains.samples["mean"], whole.samples["mean"][:, :3])
    assert_same_chains(sample_on(None, checkpoint=path, resume=True), whole)


def test_killing_a_dask_worker_loses_nothing(client, tmp_path):
    chains = sample_on(client.get_executor(), dying_on_call(20, tmp_path / "died"))
    assert (tmp_path / "died").exists()
    assert_same_chains(chains, sample_on(None))


def test_on_dask_a_hang_and_a_crash_cost_one_call_each_under_a_timeout(client):
    def fn(x):
        return os._exit(1) if x[0] == 2 else threading.Event().wait(600 * (x[0] == 1)) - x[0]

    before = client.run(os.getpid)
    target = mc.BlackBox(fn, executor=client, timeout=0.5)
    assert target(torch.arange(4.0)[:, None]).tolist() == [0, -np.inf, -np.inf, -3]
    assert before.items() <= client.run(os.getpid).items()


def test_a_point_that_kills_its_dask_worker_is_named(client, monkeypatch):
    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    target = mc.BlackBox(lambda x: os._exit(1) if x[0] == 7 else 0.0, executor=client)
    target(torch.zeros(1, 1))
    with pytest.raises(KilledWorker, match=r"A worker died, perhaps at x=\[7.0\]"):
        target(torch.tensor([[7.0]]))
    assert target.archive.to_pandas()["status"].tolist() == ["ok", "died"]


def test_workers_do_not_import_torch(client):
    mc.BlackBox(lambda x: 0.0, executor=client.get_executor())(torch.zeros(8, 1))
    assert not any(client.run(lambda: "torch" in sys.modules).values())
