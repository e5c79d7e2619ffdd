"""MALA and HMC: exact properties, closed-form posteriors, and what warm-up finds."""

import pytest
import torch
from kernels import zoo
from torch import distributions as dist
from torch.testing import assert_close

import torchmc as mc
from torchmc._targets.density import Density


def gaussian(x):
    return -0.5 * x.square().sum(1)


def regression():
    """A conjugate linear model, and the mean and covariance of its posterior."""
    inputs = (
        torch.randn(12, 3).double() @ torch.tensor([[1, 2, 0], [0, 1, 1], [0, 0, 0.3]]).double()
    )
    outputs = inputs.sum(1) + torch.randn(12)
    prior = dist.Normal(torch.zeros_like(inputs[0]), 1.0)
    target = mc.Target(lambda w: gaussian(w @ inputs.T - outputs), prior)
    covariance = (torch.eye(3) + inputs.T @ inputs).inverse()
    return target, covariance @ inputs.T @ outputs, covariance


@pytest.mark.parametrize("step_size", [0.3, 0.7, 1.0, 1.4])
def test_mala_is_exact_at_any_step_size(step_size):
    # Without the accept rule the variance would be too large by 5%, 32%, 100% and 5,000%.
    target = mc.Target(lambda x: -0.5 * (x - 1) ** 2, dist.Normal(0.0, 1.0))
    chains = zoo.run(target, mc.MALA(step_size=step_size), num_chains=2000)
    zoo.assert_means(zoo.moments(chains.samples, 0.5, 0.5), 0.0, most_error=0.015)
    assert chains.kernel.step_size.item() == pytest.approx(step_size)


def test_mala_without_its_proposal_correction_would_be_seen(monkeypatch):
    move = mc.MALA._move
    monkeypatch.setattr(mc.MALA, "_move", lambda *args: move(*args)._replace(log_correction=0.0))
    with pytest.raises(AssertionError):
        test_mala_is_exact_at_any_step_size(0.3)


@pytest.mark.parametrize("mass", ["diagonal", "dense", "identity"])
@pytest.mark.parametrize("kind", [mc.MALA, mc.HMC])
def test_a_conjugate_regression(kind, mass):
    target, mean, covariance = regression()
    draws = zoo.run(target, kind(mass=mass), num_warmup=80 if kind is mc.HMC else 300).samples
    white = (draws - mean) @ torch.linalg.cholesky(covariance.inverse())
    products = (white[..., None] * white[..., None, :] - torch.eye(3)).flatten(2)
    zoo.assert_means(torch.cat([white, products], 2), 0.0, most_error=0.15)


@pytest.mark.parametrize("name", ["mala", "mala_diagonal"])
def test_mala_steps_by_the_proposal_that_it_shows(name):
    kernel, density, state = zoo.tuned(name, 4000)
    info = kernel.step(state, density)[1]
    new, forth = info.proposed, kernel.proposal(state)
    correction = kernel.proposal(new).log_prob(state.position) - forth.log_prob(new.position)
    assert_close(info.log_ratio, new.log_prob - state.log_prob + correction)
    white = (new.position - forth.mean) / forth.stddev
    assert zoo.worst_z(zoo.moments(white, 0, 1)) < zoo.Z


@pytest.mark.parametrize("kind", [mc.MALA, mc.HMC])
def test_a_tuned_chain_leaves_a_steep_tail(kind):
    def quartic(x):
        return -x.pow(4).sum(1)

    kernel = zoo.run(quartic, kind(), init=[0.0], num_chains=16, num_samples=1).kernel
    density = Density(target := mc.Target(quartic), target._space([0.0]))
    state = density(torch.full((64, 1), 2.5).double(), torch.ones(64).double(), grad=True)
    for _ in range(150):
        state, _ = kernel.step(state, density)
    assert state.position.abs().median() < 1


def trajectory(kernel, density, point, step, count):
    """Leapfrog from rows of `point`, positions beside momenta, with a half kick at both ends."""
    (position, momentum), beta = point.chunk(2, 1), torch.ones_like(point[:, 0])
    step = torch.full_like(point[:, :1], step)
    momentum = kernel._kick(momentum, step / 2, density.gradient(position, beta))
    position = kernel._drift(position, step, momentum)
    for _ in range(count - 1):
        position, momentum = kernel._leapfrog(position, momentum, step, beta, density)
    momentum = kernel._kick(momentum, step / 2, density.gradient(position, beta))
    return torch.cat([position, -momentum], 1)


@pytest.mark.parametrize("name", ["hmc", "hmc_diagonal"])
def test_a_trajectory_is_an_involution_that_keeps_volume_and_nearly_energy(name):
    kernel, density, state = zoo.tuned(name, 1)
    start = torch.cat([state.position, torch.randn_like(state.position)], 1)

    def move(point, count=8):
        return trajectory(kernel, density, point, 0.4 / count, count)

    def energy(point):
        return -gaussian(point[:, 2:]) - density(point[:, :2], state.beta).log_prob

    assert_close(move(move(start)), start)
    nudge = 1e-6 * torch.eye(4).double()
    jacobian = (move(start + nudge) - move(start - nudge)) / 2e-6
    assert jacobian.det().abs().item() == pytest.approx(1, abs=1e-6)
    coarse, fine = (energy(move(start, count)) - energy(start) for count in (32, 64))
    assert (coarse / fine).item() == pytest.approx(4, rel=0.05)


def test_warm_up_finds_a_dense_mass_matrix_and_nearly_independent_draws():
    rotation = torch.linalg.qr(torch.randn(10, 10).double()).Q
    whitener = rotation * torch.logspace(-2, 2, 10)
    chains = zoo.run(lambda x: gaussian(x @ whitener), mc.HMC(), init=[1.0] * 10, num_chains=32)
    sizes = torch.linalg.svdvals(whitener.T @ chains.kernel.factor)
    assert sizes.max() / sizes.min() < 1.5
    assert chains.kernel.num_steps <= 4
    assert mc.diagnostics.ess(chains.samples).min() > 0.4 * 3200
    assert not chains.diverged.any()


def test_trajectories_lengthen_to_cross_what_the_mass_matrix_misses():
    scales = torch.tensor([1.0, 1.0, 10.0]).double()
    chains = zoo.run(lambda x: gaussian(x / scales), mc.HMC(mass="identity"), init=scales)
    assert 8 < chains.kernel.num_steps * chains.kernel.step_size < 32
    short = mc.HMC(mass="identity", max_steps=3)
    assert zoo.run(lambda x: gaussian(x / scales), short, init=scales).kernel.num_steps == 3


@pytest.mark.parametrize("rate", [0.6, 0.95])
def test_the_step_size_meets_the_target_acceptance(rate):
    chains = zoo.run(gaussian, mc.HMC(target_accept=rate, num_steps=3), init=[0.0] * 20)
    assert chains.accepted.double().mean().item() == pytest.approx(rate, abs=0.04)


def test_given_tuning_is_kept_and_divergences_are_rejected():
    kernel = mc.HMC(step_size=3.0, num_steps=7)
    chains = zoo.run(gaussian, kernel, init=[1.0], num_warmup=5, num_samples=10)
    assert (chains.kernel.step_size, chains.kernel.num_steps, chains.kernel.factor) == (3, 7, 1)
    assert chains.num_evaluations == 64 * (1 + 15 * 7) + zoo.ROW_CHECK
    assert chains.diverged.any()
    assert not (chains.diverged & chains.accepted).any()


@pytest.mark.parametrize("kind", [mc.MALA, mc.HMC])
def test_a_black_box_is_refused_before_any_call(kind):
    with pytest.raises(ValueError, match=r"no gradient\. Use KernelHMC"):
        zoo.run(mc.BlackBox(pytest.fail), kind(), init=[0.0])


@pytest.mark.parametrize(
    ("kernel", "num_chains"),
    [(mc.HMC(), 1), (mc.MALA(step_size=0.5), 4), (mc.Gibbs({0: mc.HMC(), 1: mc.RandomWalk()}), 4)],
)
def test_a_detached_target_is_refused(kernel, num_chains):
    with pytest.raises(ValueError, match=r"no gradient.*Use KernelHMC"):
        zoo.run(lambda x: gaussian(x.detach()), kernel, init=[1.0, 1.0], num_chains=num_chains)


def test_flat_likelihoods_and_starts_at_the_modes_are_not_refused():
    def far_apart(x):
        return torch.logaddexp(gaussian(x - 50), gaussian(x + 50) - 1)

    assert zoo.run(dist.Normal(0.0, 1.0), mc.HMC(), num_warmup=5, num_samples=2).accepted.any()
    options = {"starts": [[-50.0], [50.0]], "num_chains": 2, "num_warmup": 5, "num_samples": 5}
    assert zoo.run(far_apart, mc.HMC(), **options).accepted.any()


@pytest.mark.parametrize(
    "options",
    [
        {"step_size": 0},
        {"num_steps": 2.5},
        {"mass": "full"},
        {"target_accept": 1},
        {"max_steps": 0},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))}="):
        mc.HMC(**options)


def test_a_dense_mass_matrix_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="mass='diagonal'"):
        zoo.run(
            gaussian, mc.HMC(mass="dense"), init=torch.zeros(10**6), num_chains=1, num_samples=1
        )
