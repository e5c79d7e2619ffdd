"""The result of the particle methods, and the arithmetic of weights."""

import math

import pytest
import torch
from runs.models import quietly
from smc.problems import assert_centred, assert_same_particles, conjugate, smc
from torch import distributions as dist

import torchmc as mc
from torchmc._core.weights import effective_size, flatten_to_size, pareto_k, systematic

NAME = "<b>rate</b>"


@pytest.fixture(scope="module")
def weighted():
    prior = {NAME: dist.Gamma(2.0, 1.0), "w": dist.Normal(torch.zeros(2), 1.0)}
    target = mc.Target(lambda v: 7 * v[NAME].log() - 3 * v[NAME], prior)
    return quietly(mc.importance_sample, target, num_particles=500)


def test_the_summary_uses_the_weights(weighted):
    summary, rate, weights = weighted.summary(), weighted.samples[NAME], weighted.weights
    assert list(summary) == [NAME, "w[0]", "w[1]"]
    assert summary[NAME]["mean"] == pytest.approx((weights @ rate).item())
    median = summary[NAME]["50%"]
    assert weights[rate < median].sum() <= 0.5 <= weights[rate <= median].sum()
    assert weighted.log_weights.logsumexp(0).item() == pytest.approx(0, abs=1e-5)
    assert weighted.ess == pytest.approx(1 / weights.square().sum().item(), rel=1e-4)


def test_distinct_draws_on_a_spike_of_the_prior_are_no_copies():
    prior = mc.UnitCube(lambda u: (2 * u - 1).clip(0), 1)
    draws = quietly(mc.importance_sample, mc.Target(prior=prior), num_particles=500)
    assert (draws.samples == 0).sum() > 150
    assert draws.ess == pytest.approx(1 / draws.weights.square().sum().item(), rel=0.01)
    assert draws.resample(5000, seed=0).ess == pytest.approx(draws.ess, rel=0.05)


def test_resampling_gives_each_particle_its_share(weighted):
    equal = weighted.resample(2000, seed=0)
    same = (equal.samples["w"][:, None] == weighted.samples["w"]).all(2)
    assert ((same.sum(0) - 2000 * weighted.weights).abs() < 1.001).all()
    origin = same.byte().argmax(1)
    assert torch.equal(equal.samples[NAME], weighted.samples[NAME][origin])
    assert torch.equal(equal.log_prob, weighted.log_prob[origin])
    assert equal.log_weights.unique().numel() == 1 and equal.log_evidence == weighted.log_evidence
    assert equal.ess == pytest.approx(weighted.ess, rel=0.05)  # copies add nothing
    assert_same_particles(equal, weighted.resample(2000, seed=0))


def test_printing(weighted):
    text, page = repr(weighted), weighted._repr_html_()
    assert f"{weighted.log_evidence:.3f} +/- {weighted.log_evidence_error:.3f}" in text
    assert "500 particles" in text and "Pareto k" in text
    assert "<b>" not in page and "&lt;b&gt;rate" in page and "log evidence" in page
    assert "Warning: " in repr(smc(conjugate(5, sd=0.01), max_evaluations=300))


def test_arviz_gets_equal_weights_and_the_record_of_the_run(weighted):
    arviz = pytest.importorskip("arviz")
    data = weighted.to_arviz()
    equal = weighted.resample(seed=0)
    assert (data["posterior"]["w"].values[0] == equal.samples["w"].numpy()).all()
    assert (data["sample_stats"]["lp"].values[0] == equal.log_prob.numpy()).all()
    particles = smc(conjugate(2), num_particles=50)
    data = particles.to_arviz()
    attrs = data["posterior"].attrs
    assert attrs["log_evidence"] == particles.log_evidence
    assert attrs["num_evaluations"] == particles.num_evaluations
    assert attrs["path_acceptance"] == particles.path["acceptance"].tolist()
    assert len(arviz.summary(data, kind="stats")) == 2


def test_save_and_load(weighted, tmp_path):
    for particles in weighted, weighted.resample(7), smc(conjugate(), num_particles=30):
        particles.save(tmp_path / "particles.pt")
        loaded = mc.load(tmp_path / "particles.pt")
        assert_same_particles(loaded, particles)
        assert repr(loaded) == repr(particles)


def test_systematic_resampling_is_unbiased_and_skips_zero_weights():
    weights = torch.tensor([0.0, 0.13, 0.0, 0.5, 0.37, 0.0])
    counts = torch.nn.functional.one_hot(systematic(weights.expand(4000, -1), 5), 6).sum(1)
    assert not counts[:, weights == 0].any() and ((counts - 5 * weights).abs() < 1).all()
    assert_centred(counts[:, weights > 0], 5 * weights[weights > 0])


@pytest.mark.parametrize("scale", [10.0, 1e30])
def test_flattening_reaches_the_asked_size(scale):
    log_weights = torch.cat([scale * torch.randn(500).double(), torch.tensor([-math.inf])])
    power = flatten_to_size(log_weights, 200)
    assert effective_size(power * log_weights) == pytest.approx(200, rel=0.01)


@pytest.mark.parametrize("shape", [0.3, 1.0])
def test_pareto_k_recovers_the_tail(shape):
    log_weights = -shape * torch.rand(100_000).double().log()
    tail = 3 * math.sqrt(100_000)
    assert abs(pareto_k(log_weights) - shape) < 4 * (1 + shape) / math.sqrt(tail)


def test_expectations_use_the_weights(weighted):
    rate, weights = weighted.samples[NAME], weighted.weights
    torch.testing.assert_close(weighted.expectation()["w"], weights @ weighted.samples["w"])
    above = weighted.expectation(lambda values: values[NAME] > 2)
    assert above.item() == pytest.approx(weights[rate > 2].sum().item(), rel=1e-5)
    with pytest.raises(ValueError, match="leading axis of 500"):
        weighted.expectation(lambda values: values["w"].T)


def test_expectations_pass_over_particles_of_zero_weight():
    target = mc.Target(lambda x: torch.where(x > 0, 0.0, -math.inf), dist.Normal(0.0, 1.0))
    particles = quietly(mc.importance_sample, target, num_particles=100)
    roots = particles.samples[particles.samples > 0].sqrt()
    assert len(roots) < 100
    torch.testing.assert_close(particles.expectation(torch.sqrt), roots.mean())
