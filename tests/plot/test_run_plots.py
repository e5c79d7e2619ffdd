"""Warm-up, temperatures, and the hand-over to ArviZ."""

import subprocess
import sys

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from torch.distributions import Normal, Uniform

import torchmc as mc
from torchmc import plot, toys

pytestmark = pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")


def test_warmup_shows_the_climb_against_evaluations(run, tmp_path):
    chains = run(toys.Gaussian(scales=1.0), mc.AdaptiveMetropolis(), init=[300.0, 300.0])
    chains.save(tmp_path / "run.pt")
    upper, lower = plot.warmup(mc.load(tmp_path / "run.pt"))
    assert len(upper.lines) == 8 and upper.get_yscale() == "function"
    evaluations, log_prob = upper.lines[0].get_data()
    assert evaluations[-1] == chains.num_evaluations - chains.log_prob.numel()
    assert log_prob[0] < -10_000 and log_prob[-1] > -20
    assert lower.lines[0].get_ydata()[0] == pytest.approx(chains.accepted.double().mean())


def test_warmup_acceptance_is_that_of_the_steps(run):
    # A step of sd s on a standard normal is accepted with probability 2 atan(2 / s) / pi.
    target = toys.Gaussian(1, scales=1.0)
    chains = run(target, mc.RandomWalk(step_size=2.0), num_warmup=700, num_samples=5)
    upper, lower = plot.warmup(chains)
    rates = lower.patches[0].get_data().values
    assert abs(rates.mean() - 0.5) < 4 * rates.std() / np.sqrt(len(rates))
    assert upper.get_yscale() == "linear"


def test_a_run_that_failed_in_warmup_can_be_looked_at(run):
    calls = iter(range(40))
    with pytest.raises(StopIteration) as failure:
        run(lambda x: 0 * next(calls) - x.square().sum(1), mc.RandomWalk(), init=[0.0, 0.0])
    assert len(plot.warmup(failure.value.chains)[0].lines) == 8
    for draw in plot.proposals, plot.trace, plot.pairs:
        with pytest.raises(ValueError, match="no draws"):
            draw(failure.value.chains)


def test_no_warmup_is_explained(run):
    with pytest.raises(ValueError, match="no warm-up"):
        plot.warmup(run(toys.Banana(), mc.RandomWalk(), num_warmup=0, num_samples=5))


def test_temperatures_follow_the_path_on_the_given_axes(particles):
    axes = pyplot.subplots(1, 2)[1]
    upper, lower = plot.temperatures(particles, axes=axes)
    assert (upper, lower) == tuple(axes)
    assert_allclose(upper.lines[0].get_ydata(), particles.path["beta"])
    assert_allclose(lower.lines[0].get_ydata(), particles.path["acceptance"])


def test_smc2_is_drawn_against_observations():
    target = mc.ParticleFilter(
        [0.3, 0.9, 1.4, 1.6, 2.5, 2.4],
        {"rho": Uniform(-1.0, 1.0)},
        initial=lambda theta: Normal(0.0, 1.0),
        transition=lambda theta, x, t: Normal(theta["rho"] * x, 0.5),
        emission=lambda theta, x, t: Normal(x, 0.3),
        num_particles=30,
    )
    particles = mc.smc2(target, num_particles=100, num_moves=2, seed=0, progress=False)
    observations, ess = plot.temperatures(particles)[0].lines[0].get_data()
    assert observations[-1] == 6
    assert_allclose(ess, particles.path["ess"])


def test_importance_sampling_has_no_temperatures(named_target):
    with pytest.raises(ValueError, match="smc or smc2"):
        plot.temperatures(mc.importance_sample(named_target, seed=0, progress=False))


def test_trace_draws_the_chosen_parameter(named):
    plot.trace(named, var_names=["rate"])
    drawn = [line.get_ydata() for ax in pyplot.gcf().axes for line in ax.lines]
    for chain in named.samples["rate"].numpy():
        assert any(np.array_equal(chain, line) for line in drawn)
    assert not any(np.array_equal(named.samples["w"][0, :, 0], line) for line in drawn)


def points_in(ax):
    """ArviZ 0.23 draws one line without segments, and 1.x a scatter for each chain."""
    parts = [line.get_xydata() for line in ax.lines] + [c.get_offsets() for c in ax.collections]
    return [point for part in parts for point in part.tolist()]


def test_pairs_takes_chains_and_particles(named, particles):
    for result, options, draws in (
        (named, {"var_names": ["w"]}, named.samples["w"].flatten(0, 1)),
        (particles, {}, particles.resample(seed=0).samples),
    ):
        plot.pairs(result, **options)
        assert draws.tolist() in map(points_in, pyplot.gcf().axes)


def test_particles_have_no_trace(particles):
    with pytest.raises(TypeError, match="draws Chains"):
        plot.trace(particles)


def test_only_plots_need_matplotlib():
    code = "import sys; sys.modules['matplotlib'] = None; import torchmc; print('ok'); torchmc.plot"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "ok"
    assert 'pip install ".[plot]"' in result.stderr
