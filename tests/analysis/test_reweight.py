"""Other priors and noise models against quadrature, and tables of their evidences."""

import math

import numpy as np
import pytest
import torch
from analysis.lines import DATA, PRIOR, SD, by_quadrature, fitted, line, with_free_noise
from scipy import stats
from torch.distributions import (
    Categorical,
    Dirichlet,
    Laplace,
    LogNormal,
    Normal,
    Uniform,
    VonMises,
)

import torchmc as mc

pytestmark = pytest.mark.filterwarnings("error::torchmc.SamplingWarning")


def usual_prior(p):
    return stats.norm.logpdf(p["a"], 0, 2) + stats.norm.logpdf(p["b"], 0, 2)


def usual_noise(gaps):
    return stats.norm.logpdf(gaps, 0, SD).sum(1)


def assert_matches(result, truth, size):
    log_evidence, moments = truth
    for name, (mean, sd) in moments.items():
        row = result.summary()[name]
        assert abs(row["mean"] - mean) < 4 * sd / size**0.5
        assert abs(row["sd"] / sd - 1) < 4 / size**0.5
    if not math.isnan(result.log_evidence):
        assert abs(result.log_evidence - log_evidence) < 4 * result.log_evidence_error < 0.5


@pytest.mark.parametrize("driver", ["infer", "sample", "smc"])
def test_another_prior(driver):
    result, model, size = fitted(driver)
    calls = len(model.archive)
    new = mc.reweight(result, model, {"b": stats.uniform(0.6, 1.2)})

    def log_density(p, gaps):
        return stats.norm.logpdf(p["a"], 0, 2) - np.log(1.2) + usual_noise(gaps)

    assert_matches(new, by_quadrature(log_density, b=(0.6, 1.8)), size / 2)
    assert math.isnan(new.log_evidence) == (driver == "sample")
    prediction = mc.predict(new, model, num_samples=50)
    assert (prediction.outputs["later"].diff() > 3 * 0.59).all() and len(model.archive) == calls


@pytest.mark.parametrize("driver", ["free", "sample"])
def test_another_noise_model_with_other_fast_parameters(driver, tmp_path):
    result, model, size = fitted(driver)
    # A thousand times wider than its posterior.
    prior = {**PRIOR, "level": Normal(0.0, 300.0)}
    robust = line(lambda o, p: Laplace(o["seen"], p["level"].exp()), prior, fast="level")
    calls = len(model.archive)
    mc.reweight(result, model, robust, seed=0).save(tmp_path / "new.pt")
    new = mc.load(tmp_path / "new.pt")

    def log_density(p, gaps):
        noise = stats.laplace.logpdf(gaps, 0, np.exp(p["level"])[:, None]).sum(1)
        return usual_prior(p) + stats.norm.logpdf(p["level"], 0, 300) + noise

    assert_matches(new, by_quadrature(log_density, level=(-3.0, 1.0)), size / 2)
    assert set(mc.predict(new, robust, num_samples=3).samples) == {"a", "b", "level"}
    assert len(model.archive) == calls and not len(robust.archive)


def test_a_fast_parameter_can_be_fixed_and_the_table_gives_the_bayes_factor():
    free, model, size = fitted("free")
    fixed = mc.reweight(free, model, line(lambda o, p: Normal(o["seen"], 0.35)), seed=0)
    truth = by_quadrature(lambda p, gaps: usual_prior(p) + stats.norm.logpdf(gaps, 0, 0.35).sum(1))
    assert_matches(fixed, truth, size / 2)

    def log_density(p, gaps):
        noise = stats.norm.logpdf(gaps, 0, p["sd"][:, None]).sum(1)
        return usual_prior(p) + stats.lognorm.logpdf(p["sd"], 2) + noise

    factor = by_quadrature(log_density, sd=(0.1, 1.3))[0] - truth[0]
    table = mc.compare({"free": free, "<fixed>": fixed})
    row = table["free"]
    assert list(table) == ["<fixed>", "free"]
    assert abs(row["log_bayes_factor"] - factor) < 4 * row["factor_error"] < 0.4
    assert row["factor_error"] == pytest.approx(math.hypot(row["error"], fixed.log_evidence_error))
    assert row["probability"] == pytest.approx(1 / (1 + math.exp(-row["log_bayes_factor"])))
    assert f"over 'free' is {math.exp(-row['log_bayes_factor']):.1f}" in repr(table)
    assert f"{free.log_evidence:.2f}" in repr(table) and "<fixed>" not in table._repr_html_()
    assert "less than two standard errors" in repr(mc.compare({1: free, 2: free}))


@pytest.mark.parametrize("driver", ["infer", "sample", "smc"])
@pytest.mark.parametrize(
    "to", [{"b": Normal(1.5, 0.1)}, line(lambda outputs, p: Normal(outputs["seen"], 4 * SD))]
)
def test_a_posterior_that_leaves_the_draws_is_warned_of(driver, to):
    result, model, _ = fitted(driver)
    with pytest.warns(mc.SamplingWarning, match="has few draws.*archive=model.archive"):
        new = mc.reweight(result, model, to)
    if driver == "infer":
        with pytest.warns(mc.SamplingWarning, match="evidence of 'new' may be further off"):
            assert "Warning" in repr(mc.compare({"old": result, "new": new}))


def test_the_archive_serves_where_reweighting_does_not():
    posterior, model, _ = fitted("infer")
    wide = line(lambda outputs, p: Normal(outputs["seen"], 2 * SD), archive=model.archive)
    new = mc.infer(wide, seed=1, progress=False)
    truth = by_quadrature(lambda p, gaps: usual_prior(p) + stats.norm.logpdf(gaps, 0, 1).sum(1))
    assert_matches(new, truth, new.error**-2)
    assert new.num_evaluations < posterior.num_evaluations


def weighted(prior, log_likelihood=None):
    target = mc.Target(log_likelihood, prior).double()
    return mc.importance_sample(target, num_particles=4000, seed=0, progress=False), target


def test_a_bound_that_is_lifted_a_little_is_warned_of_only_if_the_posterior_presses_on_it():
    pressed = weighted(Uniform(-5.0, 1.0), lambda x: -x.square() / 2)
    with pytest.warns(mc.SamplingWarning, match="presses on a bound"):
        mc.reweight(*pressed, Uniform(-5.0, 1.04), seed=0)
    mc.reweight(*pressed, Uniform(-5.0, 0.5), seed=0)
    clear = weighted(Uniform(-5.0, 5.0), lambda x: -x.square() / 2)
    wider = mc.reweight(*clear, Uniform(-5.0, 5.05), seed=0)
    assert wider.log_evidence == pytest.approx(clear[0].log_evidence - math.log(1.005))


def test_a_prior_with_ground_that_was_never_searched_is_refused():
    half = weighted(Uniform(0.0, 5.0), lambda x: -(x.square() - 4).square())
    with pytest.raises(ValueError, match=r"(49|50|51)% of the new prior lies outside"):
        mc.reweight(*half, Uniform(-5.0, 5.0), seed=0)


def test_a_prior_that_reaches_far_into_the_old_ones_tails_gets_a_warning():
    fit = weighted(Normal(0.0, 1.0), lambda x: -50 * x.square())
    mc.reweight(*fit, Normal(0.0, 1.7), seed=0)
    with pytest.warns(mc.SamplingWarning, match="would miss a mode there"):
        mc.reweight(*fit, Normal(0.0, 20.0), seed=0)


@pytest.mark.parametrize(
    ("old", "new", "fn", "mean"),
    [
        (mc.Periodic(0, 2 * math.pi), VonMises(-1.0, 1.0), lambda x: (x + 1).cos(), 0.4464),
        (Dirichlet(torch.ones(3)), Dirichlet(torch.tensor([2.0, 1, 1])), lambda x: x[:, 0], 0.5),
        (Categorical(torch.ones(3)), Categorical(torch.tensor([1.0, 3])), lambda x: x, 0.75),
        (mc.UnitCube(lambda u: 4 * u - 2, 1, vectorized=True), [Uniform(0.0, 1.0)], abs, 0.5),
        ([Uniform(0.0, 1.0)], mc.UnitCube(lambda u: u**0.5, 1, vectorized=True), abs, 2 / 3),
    ],
    ids=["circle", "simplex", "categories", "from a cube", "to a cube"],
)
def test_every_kind_of_prior(old, new, fn, mean):
    result = mc.reweight(*weighted(old), new, seed=0)
    # Each function has an sd under 0.7, and a quarter of the draws or more still count.
    assert abs(result.expectation(fn).item() - mean) < 4 * 0.7 / 1000**0.5
    assert abs(result.log_evidence) < 4 * result.log_evidence_error < 0.2


def test_mistakes_are_named():
    posterior, model, _ = fitted("infer")
    with pytest.warns(mc.SamplingWarning, match="not the model of that run"):
        mc.reweight(posterior, line(lambda outputs, p: Normal(outputs["seen"], 0.7)), model)
    with pytest.raises(ValueError, match="No draw has any density"):
        mc.reweight(posterior, model, {"b": Uniform(10.0, 11.0)})
    with pytest.raises(ValueError, match=r"the new one .*'c'"):
        mc.reweight(posterior, model, {"c": LogNormal(0.0, 1.0)})
    with pytest.raises(ValueError, match="different `simulate`"):
        mc.reweight(posterior, model, mc.Simulator(abs, model.likelihood, PRIOR, data=DATA))
    with pytest.raises(ValueError, match=r"the model has .*'sd'"):
        mc.reweight(posterior, with_free_noise(), model)
    with pytest.raises(TypeError, match="with a `prior`"):
        mc.reweight(posterior, PRIOR, model)
    with pytest.raises(TypeError, match="'b'] is a Chains, which has no evidence"):
        mc.compare({"a": posterior, "b": fitted("sample")[0]})
    with pytest.raises(TypeError, match="must be a dict"):
        mc.compare([posterior, posterior])
