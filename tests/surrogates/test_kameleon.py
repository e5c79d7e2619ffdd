import math

import pytest
import torch
from torch.testing import assert_close

import torchmc as mc
from torchmc import toys
from torchmc._core.state import State

# These runs are short on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")


def evaluator(target):
    return lambda x, beta, grad=False: State(x, torch.zeros_like(beta), target(x), beta)


def state_at(position, target=lambda x: x[:, 0]):
    return evaluator(target)(position, position.new_ones(len(position)))


def run(kernel, target=None, **options):
    options = {"num_warmup": 150, "num_samples": 20, "num_chains": 4, **options}
    return mc.sample(target or toys.Banana(), kernel, seed=0, progress=False, **options)


def test_proposal_matches_the_authors(reference):
    expected = reference["kameleon"]
    kernel = mc.Kameleon(
        points=reference["X"],
        bandwidth=math.sqrt(reference["sigma"] / 2),
        scale=math.sqrt(expected["nu2"]),
        exploration=math.sqrt(expected["gamma2"]),
        whiten=False,
    )
    state = state_at(torch.tensor(reference["queries"], dtype=torch.float64))
    kernel.setup(state)
    proposal = kernel.proposal(state)
    found = proposal.covariance_matrix, proposal.log_prob(state.position[:, None]).T
    for name, value in zip(("covariance", "log_q"), found, strict=True):
        assert_close(value, value.new_tensor(expected[name]), atol=1e-8, rtol=0)


@pytest.mark.parametrize("drop_ratio", [False, True])
def test_exact_draws_stay_exact_only_with_the_proposal_ratio(drop_ratio):
    target, count = toys.Gaussian(2, scales=1.0), 4000
    kernel = mc.Kameleon(points=target.sample(15, seed=1))
    kernel._symmetric = drop_ratio
    first = state = state_at(target.sample(count), target)
    kernel.setup(state)
    for _ in range(40):
        state, _ = kernel.step(state, evaluator(target))
    assert (state.position != first.position).double().mean() > 0.9
    error = (state.position.square().mean(0) - 1).abs().max() / math.sqrt(2 / count)
    assert (error > 4) == drop_ratio


def test_whitening_makes_the_proposal_follow_a_change_of_units():
    points = toys.Banana(3).sample(100)
    units, covariances = points.new_tensor([1e-6, 1.0, 1e6]), []
    for factor in (torch.ones_like(units), units):
        kernel, state = mc.Kameleon(points=points * factor), state_at(points[:5] * factor)
        kernel.setup(state)
        covariances.append(kernel.proposal(state).covariance_matrix / factor.outer(factor))
    assert_close(*covariances)


def test_tuned_proposals_lean_along_each_arm_of_the_banana():
    chains = run(mc.Kameleon(), num_warmup=600, num_samples=200, num_chains=16)
    arms = state_at(torch.tensor([[-12.0, 1.3], [12.0, 1.3]], dtype=torch.float64))
    covariance = chains.kernel.proposal(arms).covariance_matrix
    left, right = covariance[:, 0, 1] / (covariance[:, 0, 0] * covariance[:, 1, 1]).sqrt()
    assert left < -0.2 < 0.2 < right
    moved = (chains.samples.diff(dim=1) != 0).double().mean()
    assert 0.25 < moved < 0.45


@pytest.mark.parametrize("adaptation", ["warmup", "vanishing"])
def test_only_vanishing_adaptation_goes_on_after_warmup(adaptation):
    short, long = (run(mc.Kameleon(adaptation=adaptation), num_samples=n) for n in (5, 250))
    assert torch.equal(short.kernel.points, long.kernel.points) == (adaptation == "warmup")
    assert torch.equal(short.kernel.scale, long.kernel.scale) == (adaptation == "warmup")


def test_vanishing_adaptation_finds_the_right_spread():
    target = toys.Gaussian(3)
    kernel = mc.Kameleon(adaptation="vanishing", num_points=100)
    chains = run(kernel, target, num_samples=600, num_chains=32)
    per_chain = -2 * target(chains.samples).mean(1)
    assert abs(per_chain.mean() - 3) < 4 * per_chain.std() / math.sqrt(32)


def test_given_points_are_kept():
    points = toys.Banana().sample(50)
    chains = run(mc.Kameleon(points=points.numpy(), adaptation="vanishing"))
    assert_close(chains.kernel.points, points)


def test_refit_takes_a_population_and_survives_a_collapsed_one():
    population = state_at(toys.Banana().sample(300))
    kernel = mc.Kameleon(num_points=100)
    kernel._noisy = False
    kernel.setup(population)
    adapter = kernel._adapter()
    adapter.setup(kernel, population)
    adapter.refit(kernel, population)
    assert kernel.points.shape == (100, 2)
    assert (kernel.points[:, None] - population.position).norm(dim=2).amin(1).max() < 1e-9
    adapter.refit(kernel, state_at(population.position[:1].expand(300, 2)))
    assert kernel.proposal(population).sample().isfinite().all()


@pytest.mark.parametrize("num_warmup", [0, 3, 60])
def test_any_warmup_length_works_in_float32(num_warmup):
    samples = run(mc.Kameleon(), toys.Gaussian(1).float(), num_warmup=num_warmup).samples
    assert samples.dtype == torch.float32
    assert samples.isfinite().all() and samples.std() > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adaptation": "always"}, "vanishing"),
        ({"bandwidth": 0}, "bandwidth=0"),
        ({"points": [1.0, 2.0]}, r"shape \[2\]"),
        ({"points": [[1.0, 2.0]] * 3}, "two different rows"),
        ({"points": torch.eye(3)}, r"pass \[N, 2\]"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        run(mc.Kameleon(**options))


@pytest.mark.cuda
def test_runs_on_the_gpu():
    chains = run(mc.Kameleon(adaptation="vanishing"), toys.Banana().to("cuda"))
    assert chains.samples.is_cuda and chains.kernel.points.is_cuda
    assert chains.samples.std() > 0
