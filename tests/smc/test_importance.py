"""`importance_sample`, plain and guided by a gradient."""

import math

import pytest
import torch
from runs.models import Counted, quietly
from scipy import special
from smc.problems import (
    assert_centred,
    assert_evidence,
    assert_same_particles,
    conjugate,
    conjugate_answers,
    from_wide_start,
    moments,
)
from torch import distributions as dist

import torchmc as mc

ANSWERS = conjugate_answers(3, sd=0.2)


def weigh(*args, **options):
    return quietly(mc.importance_sample, *args, **options)


@pytest.mark.parametrize("noise", [0.0, 1.0])
@pytest.mark.parametrize("proposal", [None, dist.StudentT(4.0, 0.5, 1.0)])
def test_plain_weights(proposal, noise):
    runs = [weigh(conjugate(noise=noise), proposal, seed=s) for s in range(30)]
    evidence, mean, variance = conjugate_answers()
    assert_evidence(runs, evidence)
    assert_centred([moments(run) for run in runs], (mean, variance))
    scores = [(run.log_evidence - evidence) / run.log_evidence_error for run in runs]
    assert_centred([score**2 for score in scores], 1.0)
    assert runs[0].num_evaluations == 4000


@pytest.mark.parametrize("method", ["gradient", "hamiltonian"])
@pytest.mark.parametrize(("gradient", "noise"), [("exact", 0), ("learned", 0), ("learned", 0.5)])
def test_gradient_methods(method, gradient, noise):
    target, (evidence, mean, variance) = conjugate(3, sd=0.2, noise=noise), ANSWERS
    particles = weigh(target, method=method, gradient=gradient, num_particles=2000)
    assert_evidence([particles], evidence)
    assert abs(moments(particles)[0] - mean) < 4 * math.sqrt(variance / particles.ess)
    assert particles.ess > 20 * weigh(target, num_particles=2000).ess
    assert not particles.warnings


@pytest.mark.parametrize("method", ["gradient", "hamiltonian"])
def test_a_score_matching_gradient_on_a_curved_target(method):
    toy, surrogate = mc.toys.Banana(), mc.surrogates.Lite()
    target = from_wide_start(toy, 15.0)
    particles = weigh(target, method=method, gradient=surrogate, num_generations=3)
    assert_evidence([particles], toy.log_normalizer)
    assert len(particles.path["ess"]) == 4 and not surrogate.fitted


@pytest.mark.parametrize("method", ["gradient", "hamiltonian"])
def test_a_wrong_gradient_leaves_the_weights_right(method):
    honest = conjugate(3, sd=0.2)
    # The values are the same, and the likelihood's gradient is halved.
    target = mc.Target(lambda x: (honest(x) + honest(x).detach()) / 2, honest.prior)
    assert_evidence([weigh(target, method=method, gradient="exact")], ANSWERS[0])


def test_a_proposal_over_constrained_values():
    prior = {"rate": dist.Gamma(2.0, 1.0), "p": dist.Beta(1.0, 1.0)}
    target = mc.Target(lambda v: 7 * v["rate"].log() - 3 * v["rate"] + v["p"].log(), prior).double()
    particles = weigh(target, {"rate": dist.Gamma(9.0, 4.0), "p": dist.Beta(2.0, 1.0)})
    # The proposal is the posterior, so every weight is the evidence.
    assert particles.log_evidence == pytest.approx(special.gammaln(9) - math.log(4**9 * 2))
    assert particles.ess == pytest.approx(4000) and not particles.warnings


def test_a_target_without_a_prior_needs_a_proposal():
    toy = mc.toys.Gaussian(2, scales=1.0)
    for target in toy, lambda x: toy(x.double()):
        assert_evidence([weigh(target, dist.Normal(torch.zeros(2), 1.5))], toy.log_normalizer)
        with pytest.raises(ValueError, match="with a proposal"):
            weigh(target)


def test_light_tails_are_reported():
    with pytest.warns(mc.SamplingWarning, match="cannot be trusted"):
        particles = mc.importance_sample(conjugate(3), dist.Normal(0.0, 0.25), progress=False)
    assert particles.pareto_k > 0.7
    assert weigh(conjugate(3), dist.StudentT(4.0, 0.5, 1.0)).pareto_k < 0.5


def test_a_proposal_that_misses_part_of_the_support_is_reported():
    assert "zero density" in weigh(conjugate(), dist.Uniform(0.0, 1.0)).warnings[0]


def test_weights_that_are_all_zero():
    with pytest.raises(ValueError, match="Every weight is zero"):
        weigh(mc.Target(lambda x: x - math.inf, dist.Normal(0.0, 1.0)))


def test_evaluations_are_counted_and_a_seed_repeats():
    targets = Counted(), Counted()
    options = {"method": "hamiltonian", "gradient": "exact", "num_particles": 200}
    first, second = (weigh(target, **options) for target in targets)
    assert_same_particles(first, second)
    assert first.num_evaluations == targets[0].calls


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "method='best'"),
        ({"gradient": "exact"}, "has no gradient"),
        ({"method": "gradient", "gradient": "exact"}, "is noisy"),
        ({"proposal": [0.0, 1.0]}, "pass a distribution"),
        ({"proposal": dist.Normal(0.0, 1.0)}, "each of"),
        ({"num_particles": 10**12}, "GiB"),
    ],
)
def test_bad_arguments_are_refused_before_any_evaluation(options, message):
    target = Counted(noisy=True)
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        weigh(target, **options)
    assert target.calls == 0
