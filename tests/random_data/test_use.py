"""Archives, checkpoints, workers and bad input, for a simulator with no likelihood."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from random_data import counts
from random_data.counts import OBSERVED, PRIOR, briefly, distance, infer, simulate

import torchmc as mc


@pytest.fixture(autouse=True)
def _quickly():
    with briefly(steps=2):
        yield


def rates(posterior):
    return posterior.resample().samples["rate"]


def test_a_second_data_set_reuses_the_runs_and_repeats_no_seed(tmp_path):
    infer(counts.model(archive=tmp_path / "runs"))
    other = np.array([5, 9, 16, 19, 26])
    model = counts.model(data=other, archive=tmp_path / "runs")
    # So few runs would not be learned from on their own.
    posterior = infer(model, max_evaluations=25)
    assert posterior.num_evaluations == 25 and len(model.archive) == 275
    assert distance(rates(posterior), counts.exact(other)) < 0.35
    assert model.archive.to_pandas()["seed"].duplicated().sum() == 1  # the check of the model


def test_an_interrupted_run_goes_on_and_pays_for_no_call_twice(tmp_path):
    calls = []

    def interrupted(p, rng):
        calls.append(p)
        if len(calls) == 120:
            raise KeyboardInterrupt
        return simulate(p, rng)

    saving = {"checkpoint": tmp_path / "run.pt", "resume": True}
    with pytest.raises(KeyboardInterrupt) as caught:
        infer(counts.model(interrupted), **saving)
    assert caught.value.posterior.error == 1 and len(caught.value.posterior.log_prob) > 100
    posterior = infer(counts.model(interrupted), **saving)
    assert posterior.num_evaluations == 250 == len(calls) - 1
    assert distance(rates(posterior), counts.exact()) < 0.25
    assert (
        infer(counts.model(interrupted), **saving).samples["rate"].equal(posterior.samples["rate"])
    )
    longer = infer(counts.model(interrupted), max_evaluations=300, **saving)
    assert longer.num_evaluations == 300 == len(calls) - 2  # the last resume had none left to check

    def law(outputs, p):
        return torch.distributions.Poisson(outputs)

    known = mc.Simulator(simulate, law, PRIOR, data=OBSERVED, noisy=True)
    with pytest.raises(ValueError, match="with a likelihood and this one has none, or the reverse"):
        infer(known, **saving)


def test_a_run_in_short_sittings_gets_to_its_end_and_is_tested(tmp_path):
    def slow(p, rng):
        time.sleep(0.01)
        return simulate(p, rng)

    options = {"checkpoint": tmp_path / "run.pt", "resume": True, "max_evaluations": 80}
    for _ in range(100):
        posterior = infer(counts.model(slow), max_seconds=0.1, **options)
        if not any("time limit" in text for text in posterior.warnings):
            break
    assert posterior.num_evaluations == 80 and posterior.error < 1


def test_workers_and_batches_keep_to_the_budget():
    with ThreadPoolExecutor(3) as pool:
        threaded = counts.model(executor=pool)
        batched = counts.model(
            lambda p, rng: rng.poisson(p["rate"][:, None] * counts.EXPOSURE), vectorized=True
        )
        for model in threaded, batched:
            posterior = infer(model, max_evaluations=100)
            assert posterior.num_evaluations == len(model.archive) == 100
            assert distance(rates(posterior), counts.exact()) < 0.4


def test_labelled_outputs_are_put_in_the_order_of_the_data():
    days = list("abcde")

    def backwards(p, rng):
        return {"cases": pd.Series(simulate(p, rng), days)[::-1]}

    plain = infer(
        counts.model(data=OBSERVED[:, None].tolist(), fn=lambda p, rng: simulate(p, rng)[:, None]),
        max_evaluations=40,
    )
    table = infer(
        counts.model(backwards, pd.DataFrame({"cases": OBSERVED}, days)), max_evaluations=40
    )
    assert table.samples["rate"].equal(plain.samples["rate"])


@pytest.mark.parametrize("value", [400, 7.5])
def test_data_like_no_simulation_are_named(value):
    data = {"cases": pd.Series([2, 7, value, 13, 14], ["mon", "tue", "wed", "thu", "fri"])}
    model = counts.model(lambda p, rng: {"cases": simulate(p, rng)}, data)
    with pytest.warns(
        mc.SamplingWarning, match=rf"no simulation.*data\['cases'\]\[wed\] is {value}"
    ):
        posterior = mc.infer(model, max_evaluations=100, seed=0, progress=False)
    assert not posterior.converged and posterior.error == 1


@pytest.mark.parametrize(
    ("fn", "message", "most_calls"),
    [
        (lambda p, rng: simulate(p, rng)[:4], r"shape \[4\], but data has shape \[5\]", 1),
        (lambda p, rng: simulate(p, rng)[:, None], r"shape \[5, 1\], but data has", 1),
        (lambda p, rng: {"y": simulate(p, rng)}, "same names and shapes", 1),
        (lambda p: p["rate"] * counts.EXPOSURE, "deterministic", 10),
        (lambda p: simulate(p, np.random.default_rng(0)), "deterministic", 20),
    ],
)
def test_a_wrong_simulator_is_refused_at_once(fn, message, most_calls):
    model = counts.model(fn)
    with pytest.raises(ValueError, match=message):
        infer(model)
    assert len(model.archive) <= most_calls


def test_a_simulator_that_always_fails_is_given_up():
    with pytest.raises(ValueError, match=r"None of 1,0\d\d evaluations"):
        infer(counts.model(lambda p, rng: np.nan), max_evaluations=None)


def test_too_few_runs_give_the_prior_and_say_so():
    posterior = infer(counts.model(), max_evaluations=10)
    assert "the prior's draws" in posterior.warnings[0] and posterior.error == 1
    with pytest.raises(ValueError, match="no runs to predict from"):
        mc.predict(posterior, counts.model())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": np.zeros(2001)}, ValueError, "2,001 numbers.*limit is 2,000"),
        ({"data": None}, TypeError, "`likelihood`, or else the `data`"),
        ({"data": [1, np.nan]}, ValueError, "NaN"),
        ({"prior": {**PRIOR, "sd": PRIOR["rate"]}, "fast": "sd"}, TypeError, "needs a likelihood"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        mc.Simulator(simulate, **{"prior": PRIOR, "data": OBSERVED} | options)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: mc.sample(model, max_evaluations=500),
        lambda model: mc.smc(model),
        lambda model: mc.optimize.find_map(model),
        lambda model: model({"rate": torch.ones(1)}),
        lambda model: mc.infer(model, exact=True),
        lambda model: mc.infer(model, init={"rate": 1.0}),
    ],
)
def test_what_needs_a_likelihood_says_so_before_any_call(use):
    model = counts.model()
    with pytest.raises((TypeError, ValueError), match=r"needs a likelihood|is noisy"):
        use(model)
    assert not len(model.archive)
