"""Budgets, time limits, checkpoints, archives and workers."""

import multiprocessing
import os
import signal
import time
import warnings

import numpy as np
import pytest
import torch
from infer.decay import (
    DATA,
    PRIOR,
    TRUTH,
    Counted,
    Truth,
    black_box,
    infer,
    log_likelihood,
    simulate,
    simulator,
)
from scipy import stats

import torchmc as mc

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
FORMS = pytest.mark.parametrize(
    ("make", "function"), [(simulator, simulate), (black_box, log_likelihood)], ids=["sim", "box"]
)


@FORMS
@pytest.mark.parametrize("budget", [1, 2, 7, 30])
def test_a_budget_that_runs_out_gives_a_warning_and_an_honest_error(make, function, budget):
    fn = Counted(function)
    with pytest.warns(mc.SamplingWarning, match="not converged") as caught:
        posterior = infer(make(fn), max_evaluations=budget)
    assert [(str(w.message), w.filename.endswith("decay.py")) for w in caught] == [
        (message, True) for message in posterior.warnings
    ]
    assert len(fn.points) == posterior.num_evaluations <= budget
    assert not posterior.converged
    assert "not converged" in str(posterior.summary())
    TRUTH.check_errors(posterior)


def test_a_seed_repeats_a_run_and_its_file_opens_without_the_model(tmp_path):
    model, before = simulator(), torch.get_rng_state()
    first, second = infer(model), infer(model)
    assert torch.equal(torch.get_rng_state(), before)
    second.save(tmp_path / "posterior.pt")
    loaded = mc.load(tmp_path / "posterior.pt")
    for name in "samples", "weights", "error", "log_evidence", "num_evaluations", "path":
        torch.testing.assert_close(getattr(loaded, name), getattr(first, name), rtol=0, atol=0)
    assert str(loaded.summary()) == str(first.summary())
    TRUTH.check(loaded.resample(seed=0))
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        assert set(loaded.to_arviz().posterior.data_vars) == set(PRIOR)


@FORMS
def test_a_run_goes_on_from_a_time_limit_an_exception_and_a_budget(make, function, tmp_path):
    fn, options = Counted(function, raises_at=25), {"checkpoint": tmp_path / "run", "resume": True}

    def slow(p):
        time.sleep(0.02)
        return fn(p)

    with pytest.warns(mc.SamplingWarning) as caught:
        stopped = infer(make(slow), max_seconds=0.001, **options)
    assert "time limit" in str(caught[0].message)
    assert stopped.num_evaluations == len(fn.points) < 25
    with pytest.raises(OSError, match="licence") as raised:
        infer(make(fn), **options)
    assert not raised.value.posterior.converged
    assert "stopped early" in mc.load(tmp_path / "run").warnings[0]
    with pytest.warns(mc.SamplingWarning, match="not converged"):
        assert infer(make(fn), max_evaluations=32, **options).num_evaluations <= 32
    posterior = infer(make(fn), **options)
    TRUTH.check(posterior)
    assert posterior.num_evaluations == len(fn.points) + 1  # the call that raised
    assert fn.num_repeats <= 3 * 12  # each resume checks the model


def test_a_finished_run_is_kept_or_extended_but_not_mixed_with_another_model(tmp_path):
    fn, options = Counted(simulate), {"checkpoint": tmp_path / "run", "resume": True}
    first = infer(simulator(fn), **options)
    again = infer(simulator(fn), **options)
    assert len(fn.points) <= first.num_evaluations + 12
    torch.testing.assert_close(again.samples, first.samples, rtol=0, atol=0)
    for other, message in [
        (simulator(data=DATA + 0.1), "different data"),
        (simulator(lambda p: simulate(p) + 0.1), "another model"),
        (simulator(prior=PRIOR | {"rate": stats.expon()}), "different prior"),
    ]:
        with pytest.raises(ValueError, match=message):
            infer(other, **options)
    TRUTH.check(infer(simulator(fn), tolerance=first.error / 2, **options), first.error / 2)


def test_a_torch_target_resumes_without_an_archive(tmp_path):
    def target(shift):
        return mc.Target(lambda p: -2 * (p["a"] - shift) ** 2, prior)

    prior = {"a": stats.norm(0, 3)}
    options = {"checkpoint": tmp_path / "run", "resume": True}
    with pytest.warns(mc.SamplingWarning, match="not converged"):
        infer(target(1), max_evaluations=20, **options)
    with pytest.raises(ValueError, match="different likelihood"):
        infer(target(2), **options)
    posterior = infer(target(1), exact=True, **options)
    Truth(lambda p: -2 * (p["a"] - 1) ** 2, prior, a=(-3, 5)).check(posterior)
    assert posterior.exact


@pytest.mark.parametrize(("fatal", "every"), [(12, 60), (400, 60), (400, 0.001)])
def test_sigkill_repeats_no_finished_call(fatal, every, tmp_path):
    log, parent, calls = tmp_path / "calls", os.getpid(), []

    def fn(p):
        calls.append(p)
        if os.getpid() != parent and len(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        with log.open("a") as file:
            print(f"{p['height']:.9g},{p['rate']:.9g}", file=file)
        return log_likelihood(p)

    def run(fn=fn):
        options = {"checkpoint": tmp_path / "run", "checkpoint_every": every, "resume": True}
        return infer(black_box(fn), exact=True, tolerance=0.07, **options)

    job = multiprocessing.get_context("fork").Process(target=run)
    job.start()
    job.join()
    assert job.exitcode == -signal.SIGKILL
    with pytest.raises(ValueError, match="another model"):
        run(lambda p: log_likelihood(p) + 1)
    posterior, points = run(), log.read_text().split()
    TRUTH.check(posterior, 0.07)
    assert len(points) - len(set(points)) <= 14  # the checks of the model
    assert posterior.num_evaluations == len(points)


@FORMS
def test_an_archive_serves_another_prior_but_no_other_model(make, function, tmp_path):
    path, prior = tmp_path / "archive", PRIOR | {"rate": stats.lognorm(0.3)}
    # The cost of a search turns on the low optima that it meets, which would hide the saving.
    infer(make(archive=path), unsearched=1)
    fn, cold = Counted(function), infer(make(prior=prior), seed=1, unsearched=1)
    warm = infer(make(fn, prior, archive=path), seed=1, unsearched=1)
    Truth(prior=prior).check(warm)
    assert len(fn.points) == warm.num_evaluations < cold.num_evaluations
    other = Counted(lambda p: function(p) + 0.01)
    with pytest.raises(ValueError, match="another model"):
        infer(make(other, archive=path))
    assert len(other.points) == 1


def test_evaluations_from_elsewhere_spare_the_search():
    rng, model = np.random.default_rng(0), simulator()
    points = {"height": rng.uniform(2, 4, 100), "rate": rng.uniform(0.3, 1.3, 100)}
    model.archive.add(points, outputs=simulate({k: v[:, None] for k, v in points.items()}))
    posterior = infer(model)
    TRUTH.check(posterior)
    assert posterior.num_evaluations < infer(simulator()).num_evaluations


def hangs_where(condition):
    def fn(p):
        time.sleep(600 * condition(p))
        return simulate(p)

    return fn


def test_calls_that_hang_far_out_cost_their_workers_nothing():
    model = simulator(hangs_where(lambda p: p["height"] < -2), executor=4, timeout=0.5)
    with pytest.warns(mc.SamplingWarning, match="never came back"):
        posterior = infer(model)
    # Workers undo the seed, so this test must fail by chance far more seldom than the others.
    assert posterior.converged
    assert TRUTH.distance(posterior) < 2 * 0.04
    table = model.archive.to_pandas()
    assert posterior.num_evaluations == len(table)
    assert (
        posterior.num_lost == (table["status"] == "timeout").sum() >= (table["height"] < -2).sum()
    )


def test_mass_on_calls_that_never_come_back_is_counted_as_error():
    def fn(p):
        if p["height"] > 3.15:
            os.kill(os.getpid(), signal.SIGKILL)
        return simulate(p)

    with pytest.warns(mc.SamplingWarning) as caught:
        posterior = infer(simulator(fn, executor=2), max_evaluations=150)
    assert "of the mass lies where calls never came back" in str(caught[0].message)
    assert not posterior.converged
    assert posterior.num_evaluations <= 150


def test_the_bar_says_what_is_going_on(capsys):
    infer(simulator(), progress=True)
    assert "goal 0.04" in capsys.readouterr().err
