"""`smc` against closed forms, with every kind of move."""

import math

import numpy as np
import pytest
import torch
from runs.models import Counted
from scipy import special, stats
from smc.problems import (
    assert_centred,
    assert_evidence,
    assert_same_particles,
    conjugate,
    conjugate_answers,
    from_wide_start,
    moments,
    smc,
)
from torch import distributions as dist

import torchmc as mc

MOVES = {
    "default": None,
    "RandomWalk": mc.RandomWalk(),
    "AdaptiveMetropolis": mc.AdaptiveMetropolis(),
    "Independent": mc.Independent(dist.StudentT(4.0, 0.8, 0.6)),
    "Gibbs": mc.Gibbs({0: mc.RandomWalk(), 1: mc.AdaptiveMetropolis()}),
    "Kameleon": mc.Kameleon(num_points=40),
    "KernelHMC": mc.KernelHMC(),
    "MALA": mc.MALA(),
    "HMC": mc.HMC(),
}
TWO = torch.tensor(2.0)
CASES = [(name, 0.0) for name in MOVES] + [(name, 0.8) for name in list(MOVES)[:-2]]


@pytest.fixture
def unchecked(monkeypatch):
    """As with hundreds of parameters: no search, and no check to make up for a faulty move."""
    for limit in "search.MOST_DIM", "closing._MOST_DIM":
        monkeypatch.setattr(f"torchmc._smc.{limit}", 0)


@pytest.mark.parametrize(("name", "noise"), CASES)
def test_every_move_gives_the_evidence_and_the_posterior(name, noise, unchecked):
    target, answers = conjugate(2, sd=0.4, noise=noise), conjugate_answers(2, sd=0.4)
    runs = [smc(target, MOVES[name], num_particles=300, num_moves=5, seed=s) for s in range(8)]
    assert_evidence(runs, answers[0])
    assert_centred([moments(run) for run in runs], answers[1:])
    assert all(run.path["acceptance"].min() > 0.1 for run in runs)


def test_a_move_that_redraws_the_kept_estimate_fails_that_check(unchecked):
    class Redrawing(mc.RandomWalk):
        def step(self, state, evaluate):
            return super().step(evaluate(state.position, state.beta), evaluate)

    target = conjugate(2, sd=0.4, noise=0.8)
    runs = [smc(target, Redrawing(), num_particles=300, num_moves=5, seed=s) for s in range(8)]
    with pytest.raises(AssertionError):
        assert_centred([moments(run) for run in runs], conjugate_answers(2, sd=0.4)[1:])


def test_kernel_hmc_with_a_score_matching_surrogate():
    kernel, target = mc.KernelHMC(surrogate=mc.surrogates.Lite()), conjugate(2, sd=0.4)
    runs = [smc(target, kernel, num_particles=200, num_moves=3, seed=s) for s in range(3)]
    assert_evidence(runs, conjugate_answers(2, sd=0.4)[0])
    assert runs[0].kernel.surrogate.fitted and not kernel.surrogate.fitted


def test_kernel_hmc_is_refitted_at_each_stage():
    # On a Gaussian the fit is exact, but only for the temperature at which it was made.
    particles = smc(conjugate(5, sd=0.1), mc.KernelHMC(), num_particles=300)
    assert len(particles.path["beta"]) > 5
    assert particles.path["acceptance"].min() > 0.8


def test_adaptive_metropolis_has_a_scale_for_each_particle():
    scales = smc(conjugate(2, sd=0.1), mc.AdaptiveMetropolis(), num_particles=300).kernel.scale
    assert scales.unique().numel() == 300
    assert 0.5 < scales.median() / (2.38 / math.sqrt(2)) < 2


def test_gibbs_moves_follow_the_tempered_target(unchecked):
    def posterior(values):  # exact at beta = 1 only, so the accept rule must correct it
        return dist.Normal(torch.full_like(values[:, 0], 0.5), math.sqrt(0.5))

    for update in mc.RandomWalk(), posterior:
        kernel = mc.Gibbs({0: update})
        runs = [smc(conjugate(), kernel, final_beta=0.5, num_moves=5, seed=s) for s in range(8)]
        assert_centred([moments(run) for run in runs], (1 / 3, 2 / 3))
        assert runs[0].path["beta"][-1] == 0.5


def test_a_discrete_parameter_needs_gibbs():
    prior = {"on": dist.Bernoulli(0.5), "x": dist.Normal(0.0, 1.0)}
    target = mc.Target(lambda v: dist.Normal(v["x"] + 2 * v["on"], 1.0).log_prob(TWO), prior)
    with pytest.raises(ValueError, match="'on' is discrete"):
        smc(target)
    kernel = mc.Gibbs({"on": lambda v: dist.Bernoulli(0.5 + 0 * v["x"]), "x": mc.RandomWalk()})
    runs = [smc(target, kernel, num_particles=400, num_moves=4, seed=s) for s in range(8)]
    off, on = stats.norm.pdf([2, 0], 0, math.sqrt(2)) / 2
    assert_evidence(runs, math.log(off + on))
    assert_centred([run.samples["on"].double().mean() for run in runs], on / (off + on))


def test_separate_modes_get_their_mass():
    masses = [0.7, 0.25, 0.05]
    toy = mc.toys.Mixture([[-8, 0, 0], [8, 3, 0], [0, -8, 5]], weights=masses, scale=0.3)
    runs = [smc(from_wide_start(toy, 8.0), num_particles=600, seed=s) for s in range(4)]
    nearest = [torch.cdist(run.samples, toy.means).argmin(1) for run in runs]
    shares = np.array([modes.bincount(minlength=3) / 600 for modes in nearest])
    # As close as independent draws would be.
    errors = np.sqrt(np.multiply(masses, np.subtract(1, masses)) / (4 * 600))
    assert (abs(shares.mean(0) - masses) < 4 * errors).all()
    assert_evidence(runs, toy.log_normalizer)


def test_modes_of_different_widths():
    modes = dist.Normal(torch.tensor([-3.0, 3.0]).double(), torch.tensor([1.0, 0.1]).double())
    prior = dist.Uniform(torch.full((2,), -10.0).double(), 10.0)
    target = mc.Target(lambda x: modes.log_prob(x[..., None]).sum(1).logsumexp(1), prior)
    runs = [smc(target, seed=s) for s in range(4)]
    assert_evidence(runs, math.log(2 / 400))
    share = np.mean([(run.samples[:, 0] > 2).double().mean() for run in runs])
    assert abs(share - 0.5) < 4 * 0.5 / math.sqrt(4000)


def test_constrained_parameters_of_a_black_box():
    counts = np.array([7, 2, 1])
    prior = {"shares": dist.Dirichlet(torch.ones(3)), "rate": dist.Gamma(2.0, 1.0)}

    def log_likelihood(v):
        return counts @ np.log(v["shares"]) + 7 * np.log(v["rate"]) - 3 * v["rate"]

    particles = smc(mc.BlackBox(log_likelihood, prior), num_particles=300)
    of_shares = math.log(2) + special.gammaln(counts + 1).sum() - special.gammaln(13)
    assert_evidence([particles], of_shares + special.gammaln(9) - 9 * math.log(4))
    assert particles.samples["shares"].shape == (300, 3) and not particles.warnings


def test_a_likelihood_that_is_zero_on_most_of_the_prior():
    target = mc.Target(lambda x: torch.where(x > 1.5, 0.0, -math.inf), dist.Normal(0.0, 1.0))
    particles = smc(target)
    assert_evidence([particles], stats.norm.logsf(1.5))
    assert particles.samples.min() > 1.5


def test_scales_far_apart():
    scales = torch.tensor([1e-6, 1e6]).double()
    target = mc.Target(lambda x: -0.5 * (x / scales).square().sum(1), dist.Normal(0.0, 10 * scales))
    particles = smc(target)
    assert_evidence([particles], -math.log(101))
    ratios = particles.samples.std(0) / scales / math.sqrt(100 / 101)
    assert (ratios - 1).abs().max() < 4 / math.sqrt(2 * 1000)


def test_a_distribution_alone_has_evidence_one():
    particles = smc(dist.Gamma(2.0, 1.0), num_particles=100)
    assert particles.log_evidence == pytest.approx(0, abs=1e-6)
    assert particles.samples.dtype == torch.float32


def test_each_stage_keeps_the_asked_share_of_the_sample(unchecked):
    path = smc(conjugate(3, sd=0.1), num_particles=200, ess_fraction=0.8, num_moves=2).path
    assert path["ess"][:-1].tolist() == pytest.approx([160] * (len(path["ess"]) - 1), abs=1)
    assert (path["beta"].diff() > 0).all() and path["beta"][-1] == 1
    assert path["num_evaluations"].diff().unique().tolist() == [400]


@pytest.mark.parametrize("name", ["default", "AdaptiveMetropolis", "Gibbs", "HMC"])
@pytest.mark.parametrize("budget", [300, 2500])
def test_the_budget_is_used_and_never_passed(name, budget):
    gibbs = mc.Gibbs({key: mc.RandomWalk() for key in "ab"})
    target = Counted(noisy=name != "HMC")
    particles = smc(target, gibbs if name == "Gibbs" else MOVES[name], max_evaluations=budget)
    assert 0.5 * budget < particles.num_evaluations == target.calls <= budget
    assert particles.path["beta"][-1] == 1


def test_a_seed_repeats_the_run_and_leaves_the_streams_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (smc(Counted(noisy=True), num_particles=50, seed=s) for s in (1, 1, 2))
    assert_same_particles(first, again)
    assert first.log_evidence != other.log_evidence
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


def test_the_progress_bar(capsys):
    particles = smc(conjugate(), num_particles=50, progress=True)
    shown = capsys.readouterr().err
    assert "100%" in shown and f"{particles.num_evaluations:,} evaluations" in shown
    smc(conjugate(), num_particles=50)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("target", "kernel", "options", "message"),
    [
        (conjugate(noise=4.0), None, {"num_particles": 100}, "standard deviation near"),
        (conjugate(5, sd=0.01), None, {"max_evaluations": 500}, "effective size of"),
    ],
)
def test_a_doubtful_run_warns(target, kernel, options, message):
    with pytest.warns(mc.SamplingWarning) as caught:
        mc.smc(target, kernel, seed=0, progress=False, **options)
    assert any(message in str(w.message) and w.filename == __file__ for w in caught)


def test_moves_that_go_nowhere_are_reported(unchecked):
    particles = smc(conjugate(2, sd=0.1), mc.RandomWalk(step_size=1e-6), num_moves=2)
    assert any("almost where" in message for message in particles.warnings)


@pytest.mark.parametrize(("dim", "sd", "budget"), [(5, 0.01, 300), (2, 0.001, 150)])
def test_a_population_that_collapses_ends_with_a_warning(dim, sd, budget):
    for seed in range(4):
        particles = smc(conjugate(dim, sd=sd), max_evaluations=budget, seed=seed)
        error = abs(particles.log_evidence - conjugate_answers(dim, sd=sd)[0])
        assert particles.warnings or error < 4 * particles.log_evidence_error


def test_a_missing_or_improper_prior_is_refused():
    class Flat(dist.Distribution):
        arg_constraints, support = {}, dist.constraints.real

        def log_prob(self, value):
            return torch.zeros_like(value)

    for target in lambda x: -x.square(), mc.toys.Banana(), mc.Target(lambda x: -x * x, Flat()):
        with pytest.raises(ValueError, match="proper prior"):
            smc(target)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_particles": 3}, "num_particles=3"),
        ({"num_particles": 10**12}, "GiB"),
        ({"num_moves": 0}, "num_moves=0"),
        ({"ess_fraction": 1}, "ess_fraction=1"),
        ({"final_beta": 0}, "final_beta=0"),
        ({"max_evaluations": 150, "num_particles": 100}, "cannot pay"),
        ({"seed": -1}, "seed=-1"),
        ({"resume": True}, "checkpoint="),
        ({"kernel": mc.HMC()}, "is noisy"),
        ({"kernel": "HMC"}, "kernel="),
    ],
)
def test_bad_arguments_are_refused_before_any_evaluation(options, message):
    target = Counted(noisy=True)
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        smc(target, **options)
    assert target.calls == 0


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["default", "AdaptiveMetropolis", "Kameleon", "KernelHMC"])
def test_on_cuda(name):
    particles = smc(conjugate(2, sd=0.4).to("cuda"), MOVES[name])
    assert particles.samples.is_cuda and particles.resample(10).samples.is_cuda
    assert_evidence([particles], conjugate_answers(2, sd=0.4)[0])


@pytest.mark.parametrize(
    ("prior", "warns"),
    [(dist.Beta(0.1, 0.1), True), (dist.Beta(0.5, 0.5), False), (dist.Gamma(0.01, 1.0), False)],
)
def test_prior_draws_that_round_onto_a_bound_are_reported(prior, warns, tmp_path):
    # The Gamma's draws round too, but to where the likelihood is nil.
    target = mc.Target(lambda x: 20 * x.log(), prior)
    for _ in "fresh", "resumed":
        found = smc(target, num_particles=200, checkpoint=tmp_path / "run.pt", resume=True)
        assert any("rounds them" in w and "target.double()" in w for w in found.warnings) == warns


def test_a_function_of_one_point_is_pointed_to_black_box():
    with pytest.raises(TypeError, match=r"pass BlackBox\(fn, prior\)"):
        smc(mc.Target(lambda x: -np.sum(x**2), dist.Normal(0.0, 1.0)))


def test_a_missing_prior_is_told_from_other_errors():
    class Broken(mc.Target):
        def _space(self, init=None):
            raise ValueError("no prior experience")

    with pytest.raises(ValueError, match="experience"):
        smc(Broken())
    with pytest.raises(ValueError, match=r"start from the prior.*PyroTarget"):
        smc(lambda: None)
