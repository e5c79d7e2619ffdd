"""What is drawn must be what the kernel has learned."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from matplotlib.quiver import Quiver
from numpy.testing import assert_allclose
from torch.distributions import Dirichlet, Normal

import torchmc as mc
from torchmc import plot, toys
from torchmc.plot._kernels import _SUBSTEPS
from torchmc.surrogates import Lite, ValueRegression

OF_KERNEL_HMC = [plot.gradient_field, plot.trajectories, plot.surrogate_fit]


def exact_fit(target):
    points = target.sample(200, seed=0)
    return ValueRegression().fit(points, target(points)), points


def arrows(ax):
    (quiver,) = (artist for artist in ax.collections if isinstance(artist, Quiver))
    return np.column_stack([quiver.X, quiver.Y]), np.column_stack([quiver.U, quiver.V])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("dims", [(0, 1), (2, 0)])
def test_arrows_climb_the_marginal_of_a_gaussian_across_its_contours(dims):
    target = toys.Gaussian(3, scales=[0.1, 1.0, 30.0])
    surrogate, _ = exact_fit(target)
    # Draws with the exact moments, so that the hidden coordinate is predicted exactly.
    draws = torch.cat([target.rotation * target.scales, -target.rotation * target.scales], 1).T
    ax = plot.gradient_field(surrogate, points=draws, dims=dims)
    where, found = arrows(ax)
    precision = np.linalg.inv(target.covariance.numpy()[np.ix_(dims, dims)])
    ax.figure.canvas.draw()
    on_page = -where @ precision / ax.transData.get_matrix().diagonal()[:2]
    near = np.einsum("ni,ij,nj->n", where, precision, where)
    near = (near > 1e-6) & (near < 9)
    assert near.sum() > 5
    assert (unit(found[near]) * unit(on_page[near])).sum(1).min() > 0.99


def test_the_field_covers_the_limits_that_the_user_set():
    surrogate, points = exact_fit(toys.Gaussian())
    ax = pyplot.subplots()[1]
    ax.set(xlim=(10, 20), ylim=(-9, -7))
    where, _ = arrows(plot.gradient_field(surrogate, points=points, ax=ax))
    assert_allclose([where.min(0), where.max(0)], [[10, -9], [20, -7]], atol=0.3)


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, pd.DataFrame, torch.Tensor.float])
def test_points_come_in_any_container(convert):
    surrogate, points = exact_fit(toys.Gaussian())
    expected = arrows(plot.gradient_field(surrogate, points=points))
    found = arrows(plot.gradient_field(surrogate, points=convert(points)))
    assert_allclose(found, expected, atol=1e-3)


def test_trajectories_start_at_draws_and_obey_the_force(run):
    target = toys.Gaussian(scales=1.0)
    kernel = mc.KernelHMC(surrogate=exact_fit(target)[0], step_size=0.1, num_steps=10)
    chains = run(target, kernel, num_warmup=0)
    before = torch.get_rng_state()
    lines = plot.trajectories(chains, num_trajectories=3, num_steps=12).lines
    assert torch.equal(torch.get_rng_state(), before)
    paths = np.array([line.get_xydata()[::_SUBSTEPS] for line in lines])
    assert paths.shape == (3, 12, 2)
    assert (chains.samples.view(-1, 1, 2) - torch.tensor(paths[:, 0])).norm(dim=2).amin(
        0
    ).max() < 1e-9
    assert_allclose(np.diff(paths, 2, axis=1) / 0.1**2, -paths[:, 1:-1], atol=0.01)


def test_layered_plots_share_one_scatter_and_one_frame(named):
    ax = plot.gradient_field(named)
    limits = ax.axis()
    assert plot.trajectories(named, ax=ax) is ax
    assert [artist.get_gid() for artist in ax.collections].count("draws") == 1
    assert ax.axis() == limits


@pytest.mark.parametrize("make", [mc.Kameleon, mc.AdaptiveMetropolis, mc.RandomWalk])
def test_each_ellipse_is_one_sd_of_the_proposal_at_its_centre(run, make):
    chains = run(toys.Banana(), make())
    ax = plot.proposals(chains, num_proposals=4, dims=(1, 0))
    centers = torch.tensor(ax.collections[-1].get_offsets().data).flip(1)
    rings = torch.tensor(np.array([line.get_xydata() for line in ax.lines])).flip(2)
    zero = centers.new_zeros(4)
    proposal = chains.kernel.proposal(mc.State(centers, zero, zero, zero + 1))
    assert_allclose(proposal.log_prob(centers) - proposal.log_prob(rings.transpose(0, 1)), 0.5)


def test_a_chain_that_never_moved_can_be_drawn(run):
    kernel = mc.RandomWalk(step_size=1e9)
    chains = run(toys.Banana(), kernel, starts=[[3.0, 4.0]], num_chains=1, num_samples=5)
    assert_allclose(plot.proposals(chains).collections[-1].get_offsets(), [[3, 4]])


def test_surrogate_fit_removes_the_constant_and_reports_the_error():
    target = toys.Gaussian()
    surrogate, points = exact_fit(target)
    values = target(points) + 50 + 0.25 * (-1) ** torch.arange(200)
    values[:2] = -torch.inf
    ax = plot.surrogate_fit(surrogate, points=points, values=values)
    true, fitted = ax.collections[0].get_offsets().data.T
    assert_allclose(true, values[2:])
    assert_allclose(abs(true - fitted), 0.25, atol=0.01)
    assert ax.texts[0].get_text().endswith(" 0.25")


def test_surrogate_fit_of_chains_compares_in_unconstrained_space(named):
    true, fitted = plot.surrogate_fit(named).collections[0].get_offsets().data.T
    assert true.std() > 0.5
    assert_allclose(fitted, true, atol=0.05)


def test_coordinates_go_by_name_and_say_when_they_are_transformed(named):
    ax = plot.gradient_field(named, dims=("rate", "w[1]"))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("rate, unconstrained", "w[1]")
    expected = torch.stack([named.samples["rate"].log(), named.samples["w"][..., 1]], -1)
    assert_allclose(ax.collections[0].get_offsets().data, expected.flatten(0, 1), atol=1e-12)


def test_a_simplex_has_fewer_coordinates_than_entries(run):
    chains = run(Dirichlet(torch.ones(3)), mc.RandomWalk())
    assert plot.proposals(chains).get_xlabel() == "unconstrained coordinate 0"


def test_a_name_is_not_read_as_a_formula(run):
    prior = {r"$\broken{$": Normal(0.0, 1.0), "b": Normal(0.0, 1.0)}
    chains = run(mc.Target(lambda values: 0 * values["b"], prior), mc.RandomWalk())
    assert "broken" in plot.proposals(chains).get_xlabel()


def test_no_plot_calls_the_target(run):
    calls = []
    chains = run(lambda x: calls.append(x) or -x.square().sum(1), init=[0.0, 0.0], num_samples=10)
    count = len(calls)
    for draw in [*OF_KERNEL_HMC, plot.warmup]:
        draw(chains)
    assert len(calls) == count


@pytest.mark.parametrize("dims", [(0, 0), (0, 3), ("w[0]", "speed"), 1, (0, 1, 2), (0.0, 1.5)])
def test_bad_dims_are_answered_with_the_names(named, dims):
    with pytest.raises(ValueError, match=r"dims=.*'rate'"):
        plot.gradient_field(named, dims=dims)


@pytest.mark.parametrize("draw", OF_KERNEL_HMC)
def test_a_source_without_a_surrogate_is_explained(run, named, particles, tmp_path, draw):
    named.save(tmp_path / "run.pt")
    with pytest.raises(ValueError, match="resume=True"):
        draw(mc.load(tmp_path / "run.pt"))
    with pytest.raises(ValueError, match="KernelHMC, not RandomWalk"):
        draw(run(toys.Banana(), mc.RandomWalk(), num_warmup=0, num_samples=5))
    with pytest.raises(ValueError, match="longer warm-up"):
        draw(run(toys.Banana(), num_warmup=0, num_samples=5))
    with pytest.raises(TypeError, match="given a Particles"):
        draw(particles)


def test_other_misuse_is_explained(run, named):
    lite = Lite(bandwidth=1.0, ridge=0.1).fit(torch.randn(20, 2))
    with pytest.raises(ValueError, match="not KernelHMC"):
        plot.proposals(named)
    with pytest.raises(ValueError, match="two coordinates"):
        plot.proposals(run(toys.Gaussian(1), mc.RandomWalk(), num_warmup=0, num_samples=5))
    with pytest.raises(ValueError, match="needs `points`"):
        plot.gradient_field(lite)
    with pytest.raises(ValueError, match=r"\[N, 2\]"):
        plot.gradient_field(lite, points=torch.randn(20, 3))
    with pytest.raises(ValueError, match="finite"):
        plot.gradient_field(lite, points=[[0.0, 1.0], [1.0, np.nan]])
    with pytest.raises(ValueError, match="one per point"):
        plot.surrogate_fit(lite, points=torch.randn(20, 2), values=[1.0])
    with pytest.raises(ValueError, match="finite"):
        plot.surrogate_fit(lite, points=torch.randn(2, 2), values=[np.nan, -np.inf])
    with pytest.raises(ValueError, match="only with a surrogate"):
        plot.surrogate_fit(named, values=[1.0])


@pytest.mark.cuda
def test_results_on_the_gpu_can_be_drawn(run):
    chains = run(toys.Banana().to("cuda"))
    assert all(draw(chains).has_data() for draw in OF_KERNEL_HMC)
