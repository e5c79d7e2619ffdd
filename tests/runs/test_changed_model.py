"""No driver goes on from a checkpoint or an archive whose prior or model has changed."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from runs.models import quietly
from scipy import stats
from torch import distributions as dist

import torchmc as mc
from torchmc._run import budget

TIMES = np.linspace(0, 4, 10)
DATA = 3 * np.exp(-0.7 * TIMES)
PRIOR = {"h": stats.uniform(2, 2), "r": stats.uniform(0.4, 0.6)}
DRIVERS = {
    "infer": lambda t, **o: quietly(mc.infer, t, max_evaluations=120, **o),
    "sample": lambda t, **o: quietly(
        mc.sample, t, mc.RandomWalk(), num_chains=4, num_warmup=25, num_samples=25, **o
    ),
    "smc": lambda t, **o: quietly(mc.smc, t, num_particles=40, max_evaluations=240, **o),
    "importance": lambda t, **o: quietly(mc.importance_sample, t, num_particles=200, **o),
}
each_driver = pytest.mark.parametrize("run", DRIVERS.values(), ids=DRIVERS)


def decay(p):
    return p["h"] * np.exp(-p["r"] * TIMES)


def log_likelihood(p):
    return -0.5 * np.square((decay(p) - DATA) / 0.3).sum()


def simulator(fn=decay, prior=PRIOR, **options):
    return mc.Simulator(fn, lambda out, _: dist.Normal(out, 0.3), prior, data=DATA, **options)


@pytest.fixture
def saving(tmp_path):
    return {"checkpoint": tmp_path / "run.pt", "resume": True}


def weaken(path):
    """Leave of the prior's fingerprint what the first releases wrote."""
    contents = torch.load(path, weights_only=True)
    prior = contents["resume"]["prior"]
    contents["resume"]["prior"] = {key: prior[key] for key in ("point", "log_density")}
    torch.save(contents, path)


def noisy(prior):
    return mc.BlackBox(lambda x, rng: 0.01 * rng.normal(), prior, noisy=True)


@each_driver
@pytest.mark.parametrize("old_file", [False, True])
def test_other_bounds_are_refused_without_a_call_that_could_show_them(run, old_file, saving):
    first = run(noisy({"r": stats.uniform(0, 0.5)}), **saving)
    if old_file:
        weaken(saving["checkpoint"])
    with pytest.raises(ValueError, match="different prior"):
        run(noisy({"r": stats.uniform(0, 3)}), **saving)
    again = run(noisy({"r": stats.uniform(0, 0.5)}), **saving)
    assert again.num_evaluations == first.num_evaluations
    assert "probes" in torch.load(saving["checkpoint"], weights_only=True)["resume"]["prior"]


def mixture(far):
    parts = dist.Normal(torch.tensor([0.0, far]).double(), 1.0)
    return dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.9, 0.1]).double()), parts)


@pytest.mark.parametrize(
    "make",
    [
        lambda k: stats.uniform(1e6, k),
        lambda k: stats.uniform(0, k * 1e-20),
        lambda k: stats.loguniform(k, 10 * k),
        lambda k: stats.expon(loc=k),
        lambda k: stats.beta(2, 3, scale=k),
        lambda k: dist.Uniform(torch.zeros(40), torch.ones(40).index_fill(0, torch.tensor(17), k)),
        lambda k: mc.Periodic(0, k),
        lambda k: mixture(20.0 * k),
        lambda k: mc.UnitCube(lambda u: u + k * np.maximum(u - 0.9, 0), ["a"]),
    ],
)
def test_a_prior_that_differs_only_in_its_map_or_in_a_part_is_refused(make, saving):
    def run(k):
        quietly(mc.importance_sample, noisy(make(k)), num_particles=4, **saving)

    run(1.0), run(1.0)
    with pytest.raises(ValueError, match="different prior"):
        run(1.01)


@pytest.mark.parametrize("name", ["infer", "sample", "smc"])
def test_a_pyro_model_with_other_bounds_is_refused(name, saving):
    def model(high):
        pyro.sample("r", pyro.distributions.Uniform(0.0, high))

    DRIVERS[name](mc.PyroTarget(model, 0.5), **saving)
    with pytest.raises(ValueError, match="different prior for 'r'"):
        DRIVERS[name](mc.PyroTarget(model, 3.0), **saving)


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_released_file_is_refused_under_other_bounds(version, tmp_path):
    from formats.cases import CASES, filtered

    path = shutil.copy(Path(__file__).parents[1] / "formats" / version / "smc2.pt", tmp_path)
    model = filtered()
    model.prior = {**model.prior, "step_sd": dist.Uniform(0.1, 3.0)}
    with pytest.raises(ValueError, match="different prior for 'step_sd'"):
        CASES["smc2"].run(model, checkpoint=path, resume=True)


def failing(p):
    if p["r"] > 0.75:
        raise FloatingPointError
    return decay(p)


EDITS = {
    "derived quantity 'half'": [
        lambda k=k, **o: simulator(lambda p: (decay(p), {"half": k / p["r"]}), **o)
        for k in (1, np.log(2))
    ],
    "and then succeeded": [
        lambda fn=fn, **o: simulator(fn, reject_on=FloatingPointError, **o)
        for fn in (failing, decay)
    ],
    "had no density": [
        lambda k=k, **o: mc.BlackBox(
            lambda p: log_likelihood(p) if p["r"] < k else -np.inf, PRIOR, **o
        )
        for k in (0.75, 1)
    ],
    "value was": [
        lambda k=k, **o: mc.BlackBox(lambda p: log_likelihood(p) - k * (p["r"] > 0.8), PRIOR, **o)
        for k in (0, 1)
    ],
}


@each_driver
@pytest.mark.parametrize("sign", EDITS)
def test_an_edit_that_spares_the_best_point_is_seen_in_a_finished_run(run, sign, saving):
    old, new = EDITS[sign]
    first = run(old(), **saving)
    before = saving["checkpoint"].read_bytes()
    with pytest.raises(ValueError, match=f"another model.*{sign}"):
        run(new(), **saving)
    assert saving["checkpoint"].read_bytes() == before
    assert run(old(), **saving).num_evaluations == first.num_evaluations


@pytest.mark.parametrize("sign", EDITS)
def test_such_an_edit_is_seen_in_an_archive_and_kept_out_of_it(sign, tmp_path):
    old, new = EDITS[sign]
    count = DRIVERS["smc"](old(archive=tmp_path)).num_evaluations
    with pytest.raises(ValueError, match=f"of another model.*{sign}"):
        DRIVERS["smc"](new(archive=tmp_path), seed=1)
    assert len(mc.Archive(tmp_path)) == count


def unlicensed(ticks, fn=decay, **options):
    """A simulator whose calls of these numbers fail, wherever they are."""
    clock = itertools.count()

    def simulate(p):
        if next(clock) in ticks:
            raise FloatingPointError("no licence")
        return fn(p)

    return simulator(simulate, reject_on=FloatingPointError, **options)


GLITCHES = {"one": [7], "a series": range(4, 12), "scattered": range(5, 1000, 13)}


@each_driver
@pytest.mark.parametrize("ticks", GLITCHES.values(), ids=GLITCHES)
def test_calls_that_failed_by_chance_stop_neither_a_resume_nor_a_new_run(run, ticks, saving):
    path = saving["checkpoint"].with_name("calls")
    first = run(unlicensed(ticks, archive=path), **saving)
    assert first.num_failed
    assert run(unlicensed([], archive=path), **saving).num_failed == first.num_failed
    DRIVERS["importance"](unlicensed([], archive=path), seed=1)


def test_a_repeat_that_fails_by_chance_is_made_again(saving):
    path = saving["checkpoint"].with_name("calls")
    first = DRIVERS["importance"](unlicensed([], archive=path), **saving)
    DRIVERS["importance"](unlicensed([0], archive=path), **saving)
    again = DRIVERS["importance"](unlicensed([], archive=path))
    assert again.log_evidence == first.log_evidence
    with pytest.raises(ValueError, match="first succeeded, and then"):
        DRIVERS["importance"](unlicensed(range(100), archive=path), **saving)


def test_a_region_is_told_from_the_chance_failures_around_it(saving):
    run = DRIVERS["importance"]
    first = run(unlicensed(GLITCHES["scattered"], failing), **saving)
    assert run(unlicensed([], failing), **saving).num_evaluations == first.num_evaluations
    with pytest.raises(ValueError, match="and then succeeded"):
        run(unlicensed([]), **saving)


@each_driver
def test_a_torch_target_whose_nan_was_mended_is_refused(run, saving):
    def target(edge):
        return mc.Target(lambda x: (-x.square()).where(x < edge, torch.nan), stats.norm())

    run(target(0.5), **saving)
    with pytest.raises(ValueError, match="and then succeeded"):
        run(target(100.0), **saving)


@each_driver
def test_a_noisy_simulator_with_other_data_is_refused(run, saving):
    def model(data):
        return mc.Simulator(decay, lambda y, _: dist.Normal(y, 3.0), PRIOR, data=data, noisy=True)

    run(model(DATA), **saving), run(model(list(DATA)), **saving)
    with pytest.raises(ValueError, match="different data"):
        run(model(DATA + 0.1), **saving)


def test_an_output_that_the_likelihood_ignores_is_compared_too(saving):
    def model(k):
        return mc.Simulator(
            lambda p: {"seen": decay(p), "forecast": k * p["h"]},
            lambda out, _: dist.Normal(out["seen"], 0.3),
            PRIOR,
            data=DATA,
        )

    DRIVERS["infer"](model(1), **saving)
    with pytest.raises(ValueError, match="output 10 was"):
        DRIVERS["infer"](model(2), **saving)


@pytest.mark.parametrize("name", ["infer", "sample"])
def test_harmless_noise_and_random_derived_quantities_do_not_stop_a_resume(name, saving):
    rng = np.random.default_rng(0)

    def fn(p):
        derived = {"datum": np.random.normal(), "event": rng.random() < 0.5, "twice": 2 * p["h"]}
        return log_likelihood(p) + 0.005 * rng.normal(), derived

    first = DRIVERS[name](mc.BlackBox(fn, PRIOR), **saving)
    assert DRIVERS[name](mc.BlackBox(fn, PRIOR), **saving).num_evaluations == first.num_evaluations


@pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")
@pytest.mark.parametrize("name", ["infer", "sample", "smc"])
@pytest.mark.parametrize("noise", ["seeded", "its own", "in batches"])
def test_a_noisy_model_that_its_seed_settles_is_seen_to_change(name, noise, saving, tmp_path):
    def is_doubted(centre, **options):
        def fn(x, rng):
            rng = np.random.default_rng() if noise == "its own" else rng
            calls.append(np.size(x))
            return rng.normal(size=np.shape(x)) - (x - centre) ** 2 - 5 * centre

        calls, batched = [], noise == "in batches"
        target = mc.BlackBox(fn, stats.norm(), noisy=True, vectorized=batched, archive=tmp_path)
        result = quietly(getattr(mc, name), target, max_evaluations=40, **own, **options)
        assert sum(calls) <= 40
        return any("seems to be of another model" in text for text in result.warnings)

    own = {"sample": {"kernel": mc.RandomWalk()}, "smc": {"num_particles": 10}}.get(name, {})
    assert not (is_doubted(1, **saving) or is_doubted(1, **saving))
    if noise != "in batches":
        assert is_doubted(-1, **saving) == (noise == "seeded")


def test_the_checks_leave_most_of_a_time_limit_to_the_run(saving, monkeypatch):
    calls = []
    target = mc.BlackBox(lambda p: calls.append(p) or log_likelihood(p), PRIOR)
    DRIVERS["sample"](target, **saving)
    monkeypatch.setattr(budget, "time", type("Clock", (), {"monotonic": lambda: len(calls)}))
    before = len(calls)
    DRIVERS["sample"](target, max_seconds=20, **saving)
    assert len(calls) - before == 2


@pytest.mark.parametrize("name", ["infer", "smc"])
@pytest.mark.parametrize("when", ["during", "after"])
def test_a_run_counts_its_own_calls_and_not_another_jobs(name, when, saving, tmp_path):
    path, ticks, calls = tmp_path / "shared", itertools.count(), []

    def other_job():
        points = {k: torch.tensor(law.rvs(500, random_state=0)) for k, law in PRIOR.items()}
        mc.BlackBox(log_likelihood, PRIOR, archive=path)(points)

    def fn(p):
        if (tick := next(ticks)) == 30 and when == "during":
            other_job()
        if tick == 35:
            raise KeyboardInterrupt
        calls.append(p)
        return log_likelihood(p)

    with pytest.raises(KeyboardInterrupt):
        DRIVERS[name](mc.BlackBox(fn, PRIOR, archive=path), **saving)
    assert mc.load(saving["checkpoint"]).num_evaluations <= 35
    if when == "after":
        other_job()
    result = DRIVERS[name](mc.BlackBox(fn, PRIOR, archive=path), **saving)
    # A resume of smc leaves its checks of the model out of the count.
    assert (
        50 < result.num_evaluations <= len(calls) <= result.num_evaluations + 12 * (name == "smc")
    )
