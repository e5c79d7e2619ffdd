"""Calls that have cost a minute are on disk without being asked for, until their run ends well."""

import multiprocessing
import os
import signal
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyro
import pytest
import torch
from runs.models import quietly
from scipy import stats
from torch import distributions as dist

import torchmc as mc

PRIOR = {"a": stats.norm(), "b": stats.norm()}
DRIVERS = {
    "infer": lambda t, **o: quietly(mc.infer, t, max_evaluations=60, **o),
    "sample": lambda t, **o: quietly(
        mc.sample, t, mc.RandomWalk(), num_chains=4, num_warmup=10, num_samples=10, **o
    ),
    "smc": lambda t, **o: quietly(mc.smc, t, num_particles=20, max_evaluations=100, **o),
    "budgeted map": lambda t: mc.optimize.find_map(t, max_evaluations=60, seed=0),
    "map": lambda t: mc.optimize.find_map(t, seed=0),
    "pyro": lambda t: pyro.infer.MCMC(
        mc.PyroKernel(t, mc.RandomWalk()), 30, warmup_steps=10, disable_progbar=True
    ).run(),
}
pytestmark = pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning", "ignore:.*use of fork")


class Slow:
    """Each call takes ten seconds of a clock of its own. Call number `last` does `failure`."""

    clock = 0.0

    def __init__(self, last=None, failure=None):
        self.last, self.failure, self.calls, self.files = last, failure, 0, []

    def __call__(self, p):
        self.files.append(len(rescued()))
        if self.calls + 1 == self.last:
            self.failure()
        self.calls += 1
        Slow.clock += 10
        return -((p["a"] - 1) ** 2) - (p["b"] - p["a"] ** 2) ** 2, {"sum": p["a"] + p["b"]}


def rescued():
    return list(Path.cwd().rglob("*.sqlite"))


def down():
    raise ConnectionError("the licence server is down")


def killed(job):
    process = multiprocessing.get_context("fork").Process(target=job)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(autouse=True)
def _slow_calls_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clock = SimpleNamespace(**{**vars(time), "perf_counter": lambda: Slow.clock})
    monkeypatch.setattr("torchmc._evaluations.call.time", clock)


@pytest.mark.parametrize("run", DRIVERS.values(), ids=DRIVERS)
def test_an_error_names_a_file_with_every_call(run):
    with pytest.raises(ConnectionError) as caught:
        run(mc.BlackBox(Slow(15, down), PRIOR))
    [file] = rescued()
    assert sum(str(file) in note for note in caught.value.__notes__) == 1
    assert list(mc.Archive(file).to_pandas()["status"]) == ["ok"] * 14 + ["error"]


def test_a_run_that_its_budget_cuts_short_names_a_file_with_every_call():
    posterior = DRIVERS["infer"](mc.BlackBox(Slow(), PRIOR))
    [file] = rescued()
    assert str(file) in posterior.warnings[-1] and len(mc.Archive(file)) == 60


@pytest.mark.parametrize("name", DRIVERS)
def test_a_run_that_ends_well_leaves_nothing(name):
    target = mc.BlackBox(model := Slow(), PRIOR)
    if name == "infer":
        assert quietly(mc.infer, target, tolerance=0.3, unsearched=1).converged
    else:
        DRIVERS[name](target)
    assert model.files[:8] == [0] * 6 + [1] * 2
    assert len(target.archive) == model.calls and target.archive.path is None
    assert os.listdir() == []


def test_calls_that_cost_little_are_not_worth_a_file():
    with pytest.raises(ConnectionError, match="checkpoint from which"):
        DRIVERS["infer"](mc.BlackBox(Slow(5, down), PRIOR))
    assert os.listdir() == []


def test_after_a_kill_the_next_run_names_the_file_and_can_use_it():
    killed(lambda: DRIVERS["sample"](mc.BlackBox(Slow(61, die), PRIOR)))
    [file] = rescued()
    with pytest.warns(UserWarning, match="left 60 evaluations") as caught:
        whole = DRIVERS["sample"](mc.BlackBox(Slow(), PRIOR))
    assert str(file) in str(caught[0].message) and caught[0].filename.endswith("models.py")
    with warnings.catch_warnings(action="error", category=UserWarning):
        DRIVERS["sample"](mc.BlackBox(lambda x: -(x**2), stats.norm()))  # another model
        again = DRIVERS["sample"](mc.BlackBox(model := Slow(), PRIOR, archive=str(file)))
        DRIVERS["sample"](mc.BlackBox(Slow(), PRIOR))  # the file is now an archive like any other
    assert again.samples["a"].equal(whole.samples["a"])
    assert model.calls <= whole.num_evaluations - 60 + 8 and rescued() == [file]


def test_a_live_runs_file_is_not_taken_for_one_that_was_left():
    def neighbour():
        with warnings.catch_warnings(action="error", category=UserWarning):
            DRIVERS["sample"](mc.BlackBox(Slow(), PRIOR))

    DRIVERS["sample"](mc.BlackBox(Slow(20, neighbour), PRIOR))
    assert os.listdir() == []


@pytest.mark.parametrize("kind", ["box", "noisy", "simulator"])
def test_a_checkpointed_run_that_is_killed_twice_repeats_no_call(kind):
    def run(model, **options):
        if kind == "simulator":
            target = mc.Simulator(model, lambda out, _: dist.Normal(out, 1.0), PRIOR, data=0.0)
        else:
            target = mc.BlackBox(model, PRIOR, noisy=kind == "noisy")
        return DRIVERS["smc"](target, **options)

    whole = run(unbroken := Slow())
    os.mkdir("runs")
    saving = {"checkpoint": "runs/run.pt", "resume": True, "checkpoint_every": 1e6}
    for _ in range(2):
        killed(lambda: run(Slow(31, die), **saving))
        assert [file.parents[1].name for file in rescued()] == ["runs"]
    with warnings.catch_warnings(action="error", category=UserWarning):
        resumed = run(model := Slow(), **saving)
    assert resumed.samples["a"].equal(whole.samples["a"])
    assert resumed.derived["sum"].equal(whole.derived["sum"])
    assert 60 + model.calls == unbroken.calls + 2 * (kind != "noisy")  # each resume's check
    assert os.listdir("runs") == ["run.pt"]


def test_a_refused_resume_keeps_the_file():
    saving = {"checkpoint": "run.pt", "resume": True}
    killed(lambda: DRIVERS["smc"](mc.BlackBox(Slow(31, die), PRIOR), **saving))
    with pytest.raises(ValueError, match="another model"):
        DRIVERS["smc"](mc.BlackBox(lambda p: 1.0, PRIOR), **saving)
    assert len(mc.Archive(*rescued())) == 30


def test_a_full_disk_does_not_end_the_run(monkeypatch):
    def full(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tempfile.mkdtemp", full)
    with pytest.warns(UserWarning, match="could not be copied.*No space") as caught:
        chains = DRIVERS["sample"](mc.BlackBox(Slow(), PRIOR))
    assert len(caught) == 1 and chains.log_prob.shape == (4, 10)


def test_direct_calls_are_kept_too():
    points = {name: torch.from_numpy(np.arange(12.0)) for name in PRIOR}
    with pytest.raises(ConnectionError, match="are kept in"):
        mc.BlackBox(Slow(10, down), PRIOR)(points)
    assert len(mc.Archive(*rescued())) == 10
