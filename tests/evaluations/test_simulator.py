"""A model in two parts."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from runs.models import assert_mean, assert_same_chains, quietly, run
from scipy import stats
from torch import distributions as dist

import torchmc as mc

TIMES, DATA = np.array([0.0, 1.0, 2.0]), np.array([0.5, 1.0, 2.5])
PRIOR = {"slope": dist.Normal(0.0, 1.0), "shift": dist.Normal(0.0, 1.0)}
DESIGN = np.stack([TIMES, np.ones(3)], 1)
MEAN = np.linalg.solve(np.eye(2) + DESIGN.T @ DESIGN, DESIGN.T @ DATA)
EVIDENCE = stats.multivariate_normal(np.zeros(3), np.eye(3) + DESIGN @ DESIGN.T).logpdf(DATA)
POINTS = {"shift": torch.tensor([0.25, -1.0]), "slope": torch.tensor([1.0, 2.0])}
TERMS = stats.norm(np.array([[1.0, 0.25], [2.0, -1.0]]) @ DESIGN.T).logpdf(DATA)


def line(p):
    assert list(p) == ["slope"]
    return p["slope"] * TIMES


def normal(outputs, p):
    return dist.Normal(outputs + p["shift"], 1.0)


def model(simulate=line, likelihood=normal, **options):
    return mc.Simulator(simulate, likelihood, PRIOR, **{"data": DATA, "fast": ["shift"], **options})


def test_sample_smc_and_find_map_are_right():
    chains = run(model(), mc.AdaptiveMetropolis(), num_chains=16, num_warmup=60, num_samples=100)
    for name, mean in zip(PRIOR, MEAN, strict=True):
        assert_mean(chains.samples[name], mean)
    particles = quietly(mc.smc, model(), num_particles=200)
    assert abs(particles.log_evidence - EVIDENCE) < 4 * particles.log_evidence_error < 0.6
    best = mc.optimize.find_map(model(), init={"slope": 0.0, "shift": 0.0}).x
    np.testing.assert_allclose([best[name] for name in PRIOR], MEAN, atol=1e-3)


def test_fast_parameters_cost_nothing_and_a_seed_repeats():
    calls, sizes = [], {"num_chains": 4, "num_warmup": 5, "num_samples": 5}
    target = model(lambda p: calls.append(p) or line(p))
    kernel = mc.Gibbs({name: mc.RandomWalk() for name in PRIOR})
    chains = run(target, kernel, **sizes)
    assert chains.samples["shift"].diff().any()
    assert chains.num_evaluations == len(calls) == len(target.archive) == 4 * 11 + 1
    assert_same_chains(run(target, kernel, **sizes), chains)


def test_the_outputs_of_draws_need_no_further_simulation():
    target = model(lambda p: {"line": line(p)}, lambda outputs, p: normal(outputs["line"], p))
    chains = run(target, mc.RandomWalk(), max_evaluations=60)
    draws = {name: value.flatten() for name, value in chains.samples.items()}
    draws["slope"][0] = 5.0
    draws["slope"][1] *= 1 + 2**-52
    outputs = target._stored_layout().unpack(target._stored_outputs(draws))["line"]
    assert outputs[0].isnan().all() and len(target.archive) == chains.num_evaluations
    torch.testing.assert_close(outputs[1:], draws["slope"][1:, None] * torch.tensor(TIMES))


def halves(outputs, p):
    return {"late": normal(outputs["rest"], p), "early": normal(outputs["first"], p)}


@pytest.mark.parametrize(
    "options",
    [
        {"data": DATA.tolist(), "fast": "shift"},
        {"data": torch.tensor(DATA).float()},
        {"data": pd.Series(DATA, index=[7, 8, 9], dtype="Float64")},
        {"data": pd.DataFrame({"y": DATA}), "simulate": lambda p: line(p)[:, None]},
        {"data": pd.DataFrame({"y": DATA}), "likelihood": lambda o, p: {"y": normal(o, p)}},
        {"data": None, "likelihood": lambda o, p: normal(o, p).log_prob(torch.tensor(DATA))},
        {"simulate": lambda p: pd.Series(line(p))},
        {"simulate": lambda p: (line(p).tolist(), {"top": 1.0})},
        {"simulate": lambda p: p["slope"][:, None] * TIMES, "vectorized": True},
        {"simulate": lambda p: p["slope"][:, None] * TIMES, "vectorized": True, "executor": 1},
        {
            "simulate": lambda p: {"first": 0, "rest": line(p)[1:]},
            "likelihood": halves,
            "data": {"early": 0.5, "late": pd.Series(DATA[1:])},
        },
        {"likelihood": lambda o, p: dist.MultivariateNormal(o + p["shift"], torch.eye(3).double())},
    ],
)
def test_every_form_gives_the_same_density(options):
    np.testing.assert_allclose(model(**options)(POINTS), TERMS.sum(1))
    assert dist.Distribution._validate_args


def test_a_prior_without_names():
    target = mc.Simulator(
        lambda x: DESIGN @ x, lambda o, x: dist.Normal(o, 1.0), [stats.norm()] * 2, data=DATA
    )
    np.testing.assert_allclose(target(torch.tensor([[1.0, 0.25], [2.0, -1.0]])), TERMS.sum(1))


def test_the_likelihood_of_given_outputs_is_free_differentiable_and_safe_from_nan():
    target = model()
    target(POINTS)
    count, outputs = len(target.archive), POINTS["slope"][:, None] * torch.tensor(TIMES)
    np.testing.assert_allclose(target._log_likelihood(outputs, POINTS, pointwise=True), TERMS)
    outputs[1, 0] = math.nan
    value = target._log_likelihood(outputs.requires_grad_(), POINTS)
    (gradient,) = torch.autograd.grad(value.sum(), outputs)
    assert value[1] == -math.inf and len(target.archive) == count
    np.testing.assert_allclose(gradient, [DATA - TIMES - 0.25, np.zeros(3)])
    on_meta = {name: value.to("meta") for name, value in POINTS.items()}
    assert target._log_likelihood(outputs.detach().to("meta"), on_meta).is_meta


def test_tens_of_thousands_of_outputs(monkeypatch):
    monkeypatch.setattr("torchmc._core.checks._BLOCK", 60_000)
    target = model(lambda p: np.tile(line(p), 20_000), data=np.tile(DATA, 20_000))
    np.testing.assert_allclose(target(POINTS), 20_000 * TERMS.sum(1))
    assert target.archive.to_pandas().shape[1] > 60_000


@pytest.mark.parametrize("failure", [lambda: math.nan, lambda: [0, math.inf, 0], lambda: 1 // 0])
def test_a_failed_run_has_zero_density_and_no_warning(failure):
    target = model(lambda p: line(p) if p["slope"] > 0 else failure(), reject_on=ZeroDivisionError)
    found = quietly(mc.importance_sample, target, num_particles=300)
    assert torch.equal(found.weights > 0, found.samples["slope"] > 0)
    assert not any("NaN" in text for text in found.warnings)
    assert set(target.archive.to_pandas()["status"]) == {"ok", "failed"}


def test_a_law_with_impossible_parameters_has_no_mass_and_is_reported():
    target = model(likelihood=lambda outputs, p: dist.Poisson(outputs[1]), data=[0, 0])
    found = quietly(mc.importance_sample, target, num_particles=50)
    assert torch.equal(found.weights > 0, found.samples["slope"] > 0)
    assert any("NaN" in text for text in found.warnings)


def test_a_noisy_simulator_is_averaged_over_its_noise():
    target = model(
        lambda p, rng: line(p) + math.sqrt(0.3) * rng.normal(size=3),
        lambda outputs, p: dist.Normal(outputs + p["shift"], math.sqrt(0.7)),
        noisy=True,
    )
    found = quietly(mc.importance_sample, target, num_particles=2000)
    assert abs(found.log_evidence - EVIDENCE) < 4 * found.log_evidence_error < 0.3


def test_one_archive_serves_other_data_but_no_other_simulator(tmp_path):
    model(archive=tmp_path)(POINTS)
    other = model(data=DATA + 1, archive=tmp_path)
    shifted = {**POINTS, "shift": POINTS["shift"] + 1}
    np.testing.assert_allclose(other(shifted), TERMS.sum(1))
    assert len(other.archive) == 2 + 2  # the two points, and each target's check
    with pytest.raises(ValueError, match="another model"):
        model(lambda p: 1.001 * line(p), archive=tmp_path)(POINTS)
    with pytest.raises(ValueError, match="give it a new archive"):
        model(lambda p: line(p)[1:], archive=tmp_path)(POINTS)


def test_a_dict_of_outputs_comes_back_from_a_csv_file(tmp_path):
    def simulate(p):
        return {"first": 0, "rest": line(p)[1:]} if p["slope"] < 2 else math.nan, {"top": 1}

    options = {"likelihood": halves, "data": {"early": 0.5, "late": DATA[1:]}}
    first, second = model(simulate, **options), model(simulate, **options)
    expected = first(POINTS)
    first.archive.to_pandas().to_csv(tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv")
    with pytest.raises(ValueError, match="list its names"):
        second.archive.add(table)
    second.archive.add(table, outputs=["first", "rest"], derived=["top"])
    assert second(POINTS).equal(expected) and len(second.archive) == len(table) + 1
    assert second.archive.to_pandas()["top"][0] == 1


@pytest.mark.parametrize("driver", [mc.sample, mc.smc, mc.infer])
def test_when_every_run_fails_the_error_says_how(driver):
    target = model(lambda p: p["typo"], reject_on=KeyError)
    with pytest.raises((ValueError, RuntimeError), match="first failed with: KeyError: 'typo'"):
        quietly(driver, target, max_evaluations=2000 if driver is mc.smc else 60)


def test_outputs_from_a_table_round_trip():
    first, second = model(), model(lambda p: 1 // 0)
    first(POINTS)
    second.archive.add(first.archive.to_pandas())
    np.testing.assert_array_equal(second.archive._read().outputs, first.archive._read().outputs)
    with pytest.raises(ValueError, match="needs `outputs`"):
        second.archive.add({"slope": [1.0]}, [0.0])


@pytest.mark.parametrize(
    ("options", "message", "calls"),
    [
        ({"simulate": lambda p: line(p) + np.random.randn()}, "stochastic.*noisy=True", 2),
        ({"simulate": lambda p: None}, "returned None at slope=", 1),
        ({"simulate": lambda p: [[1.0], [1.0, 2.0]]}, "must return an array", 1),
        ({"likelihood": lambda o, p: normal(o if o[1] > 0 else -o, p)}, "cannot be batched", 1),
        ({"likelihood": lambda o, p: dist.Normal(o, float(p["shift"]) + 1)}, "be batched", 1),
        ({"likelihood": lambda o, p: stats.norm(o)}, "must return their law", 1),
        ({"likelihood": lambda o, p: o.sum()}, "must return their law", 1),
        ({"likelihood": lambda o, p: p["typo"]}, "came from `likelihood`", 1),
        ({"likelihood": lambda o, p: dist.Exponential(o.exp()), "data": -DATA}, "outside the", 1),
        ({"likelihood": lambda o, p: 0.0, "data": None}, "written in torch", 1),
        ({"data": None}, "pass the `data`", 1),
        ({"data": DATA[:, None]}, r"shape \[3\], but data has shape \[3, 1\]", 1),
        ({"data": {"y": DATA}}, r"one law, but data is a dict of \['y'\]", 1),
    ],
)
def test_a_fault_shows_at_the_first_call_that_can_show_it(options, message, calls):
    target = model(**options)
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        run(target)
    assert len(target.archive) == calls


def test_outputs_that_change_shape_lose_no_earlier_evaluation():
    target = model(lambda p: line(p)[: 3 if p["slope"] < 2 else 2])
    with pytest.raises(ValueError, match=r"shape \[2\], and earlier ones had shape \[3\].*slope=2"):
        target(POINTS)
    assert target.archive.to_pandas()["status"].tolist() == ["ok", "ok", "error"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fast": ["sd"]}, r"fast names \['sd'\], but the prior's parameters are"),
        ({"fast": list(PRIOR)}, "Every parameter is fast"),
        ({"data": [1.0, math.nan]}, "1 values that are NaN"),
        ({"data": np.ma.masked_equal([1, 2], 2)}, "masked"),
        ({"data": ["a"]}, "must hold numbers"),
        ({"likelihood": PRIOR}, "the order is"),
        ({"simulate": lambda p, rng: 0.0}, "noisy=True"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model(**options)
