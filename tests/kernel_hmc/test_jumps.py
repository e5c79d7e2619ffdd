"""The default sampler finds separate modes, and gives each its share."""

import math

import pytest
import torch
from kernels.zoo import Z, worst_z
from runs.models import assert_mean, assert_same_chains, run
from torch import distributions as dist

import torchmc as mc
from torchmc._kernels.kernel_hmc import jumps


def two_modes(share, sds):
    """At -2 and 2 in every coordinate, with `share` of the mass in the second."""

    def log_density(x):
        low, high = (
            dist.Normal(m, sd).log_prob(x).sum(1) for m, sd in zip((-2, 2), sds, strict=True)
        )
        return torch.logaddexp(low + math.log1p(-share), high + math.log(share))

    return log_density


def in_a_box(fn, dim=2):
    return mc.Target(fn, dist.Uniform(torch.full((dim,), -5.0).double(), 5.0))


def assert_share(chains, share):
    upper = (chains.samples[..., 0] > 0).double()
    assert chains.warnings == []
    assert mc.diagnostics.ess(upper) > upper.numel() / 10
    assert_mean(upper, share)


@pytest.fixture(scope="module")
def chains():
    return run(in_a_box(two_modes(0.2, (0.1, 0.4))), max_evaluations=8000)


def test_modes_are_found_from_the_prior(chains):
    assert_share(chains, 0.2)


def test_a_narrow_and_a_wide_mode_with_starts_in_both_and_no_prior():
    starts = torch.tensor([-2.0, 2.0] * 8).double()[:, None].repeat(1, 10)
    target = two_modes(0.5, (0.005, 1.0))
    chains = run(target, starts=starts, max_evaluations=8000)
    narrow = ((chains.samples + 2).abs() < 0.1).all(2).double()
    assert mc.diagnostics.ess(narrow) > 500
    assert_mean(narrow, 0.5)


def test_optima_along_one_bent_ridge_are_merged():
    """The search ends at both optima, and at the saddle between them."""

    def log_density(x):  # the dip between the optima is a quarter of a nat
        return -50 * (x[:, 1] - x[:, 0] ** 2) ** 2 - (x[:, 0] ** 2 - 1) ** 2 / 4

    chains = run(in_a_box(log_density), max_evaluations=4000)
    assert len(chains.kernel.surrogate._components()) < 3
    assert_share(chains, 0.5)


def test_a_result_of_smc_gives_the_starts():
    target = in_a_box(two_modes(0.3, (0.2, 0.2)))
    particles = mc.smc(target, num_particles=300, seed=0, progress=False)
    chains = run(target, mc.RandomWalk(step_size=1e-3), init=particles, num_warmup=0, num_samples=1)
    assert ((chains.samples.abs() - 2).abs() < 1.5).all()


def test_a_result_of_infer_spares_the_search():
    target = in_a_box(two_modes(0.3, (0.2, 0.3)), dim=1)
    posterior = mc.infer(target, seed=0, progress=False)
    assert_share(run(target, init=posterior, max_evaluations=2000), 0.3)


def drift_between_modes(kernel):
    """Step exact draws of a target with other shares and widths: the largest z-score."""
    target, count = in_a_box(two_modes(0.5, (0.12, 0.35))), 4000
    space, upper = target._space(), torch.arange(count)[:, None] % 2 == 1
    means, sds = torch.where(upper, 2.0, -2.0), torch.where(upper, 0.35, 0.12)

    def evaluate(position, beta):
        values, log_prior = space.log_prior(position)
        return mc.State(position, log_prior, target(values.nan_to_num(0.0)), beta)

    start = means + sds * torch.randn(count, 2).double()
    state = evaluate(space.unconstrain(start), torch.ones(count).double())
    for _ in range(5):
        state, _ = kernel.step(state, evaluate)
    end = space.constrain(state.position)
    now = end[:, :1] > 0
    assert (now != upper).double().mean() > 0.2
    white = (end - torch.where(now, 2.0, -2.0)) / torch.where(now, 0.35, 0.12)
    return worst_z(torch.cat([now.double() - 0.5, white, white.square() - 1], 1).double())


def test_jumps_on_a_wrong_surrogate_leave_the_target_invariant(chains, monkeypatch):
    monkeypatch.setattr(chains.kernel, "shares", torch.tensor([0.1, 0.2, 0.6]).double())
    assert drift_between_modes(chains.kernel) < Z
    monkeypatch.setattr(jumps, "_rarity", lambda white: 0 * white[..., 0])
    assert drift_between_modes(chains.kernel) > Z


def test_a_run_that_is_stopped_in_the_search_and_after_it_resumes_the_same(tmp_path):
    calls = []

    def target(stop_at):
        def log_density(x):
            if sum(calls) + len(x) > stop_at:
                raise KeyboardInterrupt
            calls.append(len(x))
            return two_modes(0.4, (0.2, 0.3))(x)

        return in_a_box(log_density, dim=1)

    options = {"num_chains": 40, "num_warmup": 30, "num_samples": 3}
    saving = {"checkpoint": tmp_path / "run.pt", "resume": True}
    for stop_at in 200, 330, 1000:
        with pytest.raises(KeyboardInterrupt):
            run(target(stop_at), **saving, **options)
    resumed, paid = run(target(math.inf), **saving, **options), sum(calls)
    assert_same_chains(resumed, run(target(math.inf), **options))
    assert paid < resumed.num_evaluations + 3 * (40 + 12)  # a broken step, and a resume's checks
    assert (resumed.samples > 0).any() and (resumed.samples < 0).any()
