"""Each score-matching estimator as the surrogate of KernelHMC."""

import math
from functools import partial

import pytest
import torch

import torchmc as mc
from torchmc import toys
from torchmc.surrogates import Finite, Full, Lite, Nystrom

pytestmark = pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")

# Small, so that the many fits are quick.
ESTIMATORS = {
    "Lite": partial(Lite, num_centers=40),
    "Finite": partial(Finite, num_features=40),
    "Nystrom": partial(Nystrom, num_centers=15),
    "Full": partial(Full, num_points=60),
}
TARGET = toys.Gaussian(3)

every_estimator = pytest.mark.parametrize("make", ESTIMATORS.values(), ids=list(ESTIMATORS))


def run(kernel, **options):
    options = {"num_chains": 32, "num_warmup": 120, "num_samples": 100, **options}
    return mc.sample(TARGET, kernel, seed=0, progress=False, compile=False, **options)


def check_draws(chains):
    """The right spread, and moves that only a gradient of the right sign can make."""
    per_chain = -2 * TARGET(chains.samples).mean(1)
    assert abs(per_chain.mean() - 3) < 4.5 * per_chain.std() / math.sqrt(len(per_chain))
    white = chains.samples @ TARGET.rotation / TARGET.scales
    # The mean squared jump is 2 for independent draws, and 0.35 for the best random walk.
    assert white.diff(dim=1).square().mean() > 0.6


def field(chains):
    return chains.kernel.surrogate.gradient(TARGET.sample(5, seed=1))


@pytest.mark.parametrize(
    ("make", "adaptation"),
    [*((make, "warmup") for make in ESTIMATORS.values()), (ESTIMATORS["Finite"], "vanishing")],
)
def test_it_is_learned_in_warmup_and_afterwards_only_on_request(make, adaptation):
    kernel = mc.KernelHMC(surrogate=make(), adaptation=adaptation)
    # Refits come at random. There is none in 100 steps once in 8 runs, and in 900 once in 1,000.
    num_samples = 900 if adaptation == "vanishing" else 100
    short, long = run(kernel, num_samples=1), run(kernel, num_samples=num_samples)
    check_draws(long)
    assert torch.equal(field(short), field(long)) == (adaptation == "warmup")
    assert not kernel.surrogate.fitted


@every_estimator
def test_one_fitted_beforehand_is_kept(make):
    surrogate = make().fit(TARGET.sample(500, seed=2))
    chains = run(mc.KernelHMC(surrogate=surrogate, adaptation="vanishing"))
    check_draws(chains)
    assert torch.equal(field(chains), surrogate.gradient(TARGET.sample(5, seed=1)))


@every_estimator
def test_the_plain_algorithm_learns_it_too(make):
    check_draws(run(mc.KernelHMC(surrogate=make(), step_size=(0.02, 0.1), num_steps=(10, 20))))


@pytest.mark.parametrize("plain", [{}, {"step_size": 0.05, "num_steps": 8}], ids=["tuned", "plain"])
def test_a_fit_to_another_density_leaves_the_draws_exact(plain):
    surrogate = Lite(num_centers=20, base="gaussian").fit(0.8 * TARGET.sample(200, seed=2) + 0.05)
    kernel, count = run(mc.KernelHMC(surrogate=surrogate, **plain), num_samples=1).kernel, 2000
    assert plain or kernel.num_leaps
    beta = torch.ones(count, dtype=torch.float64)

    def evaluate(position, beta):
        return mc.State(position, 0 * beta, TARGET(position), beta)

    first = state = evaluate(TARGET.sample(count), beta)
    for _ in range(15):
        state, _ = kernel.step(state, evaluate)
    assert (state.position != first.position).double().mean() > 0.8
    assert abs(-2 * state.log_prob.mean() - 3) < 4 * math.sqrt(6 / count)


@every_estimator
def test_a_resumed_run_goes_on_refitting_as_an_unbroken_one(make, tmp_path):
    kernel = mc.KernelHMC(surrogate=make(bandwidth=2.0), adaptation="vanishing")
    sizes = {"num_chains": 16, "num_warmup": 60}
    saved = {"checkpoint": tmp_path / "run.pt", "resume": True, **sizes}
    run(kernel, num_samples=10, **saved)
    resumed, unbroken = run(kernel, num_samples=50, **saved), run(kernel, num_samples=50, **sizes)
    assert torch.equal(resumed.samples, unbroken.samples)


def test_a_size_beyond_memory_is_refused_before_any_evaluation():
    def target(x):
        pytest.fail("The target was evaluated.")

    with pytest.raises(MemoryError, match="Nystrom or Lite"):
        mc.sample(target, mc.KernelHMC(surrogate=Full(num_points=5000)), init=[0.0] * 200)
