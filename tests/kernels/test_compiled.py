"""What is compiled, when, and that it changes nothing but the speed."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from kernels import zoo
from torch.distributions import Normal
from torch.testing import assert_close

import torchmc as mc
from torchmc._mcmc import compiled

SIZES = {"num_chains": 8, "num_warmup": 40, "num_samples": 6}


@pytest.fixture
def graphs(monkeypatch, unshielded):
    """The graphs that reach the C++ compiler. It is slow, so they run as they were traced."""
    seen = []
    monkeypatch.setattr(
        compiled, "_inductor", lambda traced, _: seen.append(traced) or traced.graph
    )
    return seen


def gaussian(x):
    return -0.5 * x.square().sum(1)


def both_ways(target, kernel, **options):
    runs = [zoo.run(target, kernel, compile=mode, **SIZES | options) for mode in (False, True)]
    assert_close(runs[1].samples, runs[0].samples, rtol=1e-6, atol=1e-6)
    assert runs[1].num_evaluations == runs[0].num_evaluations
    return runs[1]


def test_machine_code_gives_the_same_draws_and_reports_nan(unshielded):
    def walled(x):
        return torch.where(x[:, 0] > 1, torch.nan, gaussian(x))

    kernel = mc.HMC(step_size=0.7, num_steps=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "compile=True")
        chains = both_ways(walled, kernel, init=[0.0, 0.0], num_warmup=0, num_samples=30)
    assert any("NaN" in message for message in chains.warnings)


def test_tuning_hmc_compiles_each_piece_once(graphs):
    both_ways(gaussian, mc.HMC(), init=[5.0, 0.1])
    assert len(graphs) == 4  # launch, leapfrog and landing in warm-up; then the whole step


def test_a_long_trajectory_is_not_unrolled(graphs):
    both_ways(gaussian, mc.HMC(step_size=0.1, num_steps=40), init=[1.0], num_warmup=0)
    assert len(graphs) == 3
    assert max(len(traced.graph.graph.nodes) for traced in graphs) < 200


@pytest.mark.parametrize("surrogate", [None, mc.surrogates.Lite()])
def test_a_surrogate_trajectory_is_compiled_once_around_a_black_box(graphs, surrogate):
    target = mc.BlackBox(lambda x: -0.5 * (x @ x), Normal(torch.zeros(2).double(), 3.0))
    both_ways(target, mc.KernelHMC(surrogate=surrogate))
    assert len(graphs) == 1


def test_a_random_scan_stays_random(graphs):
    kernel = mc.Gibbs({0: mc.RandomWalk(), 1: mc.RandomWalk()}, scan="random")
    both_ways(gaussian, kernel, init=[0.0, 0.0])
    assert len(graphs) == 2


@pytest.mark.parametrize("kernel", [mc.HMC(), mc.KernelHMC()])
def test_a_short_run_is_not_even_traced(monkeypatch, kernel):
    monkeypatch.setattr(compiled.Compiler, "_build", lambda *_, **__: pytest.fail("traced"))
    chains = mc.sample(gaussian, kernel, init=[0.0, 0.0], num_warmup=40, num_samples=100, seed=0)
    assert chains.accepted.any()


def test_a_long_run_is_compiled_and_stays_so_when_it_resumes(graphs, monkeypatch, tmp_path):
    monkeypatch.setattr(compiled, "_CALLS_THAT_PAY", 50)
    options = {"init": [0.0], "num_warmup": 0, "checkpoint": tmp_path / "run.pt", "resume": True}
    zoo.run(gaussian, mc.RandomWalk(), num_samples=60, **options)
    zoo.run(gaussian, mc.RandomWalk(), num_samples=61, **options)
    assert len(graphs) == 2


def numpy_proposal(state):
    return Normal(state.position, np.random.uniform(0.5, 2))


@pytest.mark.parametrize(
    ("target", "kernel", "reason"),
    [
        (mc.Target(gaussian, noisy=True), mc.RandomWalk(), "noisy"),
        (lambda x: gaussian(x) + 0 * torch.randn(len(x)), mc.RandomWalk(), "draws random"),
        (lambda x: gaussian(x) if x.max() < 99 else 0, mc.RandomWalk(), "reads a tensor's value"),
        (gaussian, mc.MetropolisHastings(numpy_proposal), "changes from call to call"),
    ],
)
def test_what_a_graph_would_freeze_is_left_alone(graphs, target, kernel, reason):
    with pytest.warns(UserWarning, match=f"compile=True has no effect.*{reason}"):
        both_ways(target, kernel, init=[0.0], num_warmup=0)
    assert not graphs


def test_a_machine_without_a_compiler_still_samples(tmp_path):
    script = (
        "import torchmc as mc\n"
        "chains = mc.sample(lambda x: -x.square().sum(1), mc.RandomWalk(), init=[0.0],\n"
        "                   num_warmup=0, num_samples=20, compile=True, progress=False)\n"
        "assert chains.accepted.any()"
    )
    bare = {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | bare, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "compiling failed" in done.stderr
