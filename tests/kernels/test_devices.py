"""Targets and whole runs away from the CPU. Meta tensors fail on a stray device or a host read."""

import pytest
import torch
from kernels import zoo
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close

import torchmc as mc
from torchmc._mcmc.tracing import flatten
from torchmc._targets.density import Density

PRIOR = Normal(torch.zeros(2).double(), 1.0)
SIZES = {"num_chains": 64, "num_warmup": 150, "num_samples": 150}


def seen_at_one(x):
    return -0.5 * ((x - 1) ** 2).sum(-1)


TARGETS = {
    "function": lambda: mc.Target(seen_at_one, PRIOR),
    "module": lambda: mc.ModuleTarget(nn.Linear(2, 1), torch.ones(3, 2), seen_at_one),
    "signed": lambda: mc.SignedTarget(lambda x: x.sum(1) + torch.randn_like(x[:, 0]), PRIOR),
    "abc": lambda: mc.abc_target(torch.normal, [1, 1], PRIOR, bandwidth=1, in_torch=True),
}


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", TARGETS)
def test_targets_follow_their_device(name, device):
    target = TARGETS[name]().to(device)
    space = target._space()
    position = torch.zeros(4, space.dim, dtype=space.dtype, device=device)
    state = Density(target, space)(position, position[:, 0] + 1, grad=not target.noisy)
    flatten(state, tensors := [], [])
    assert {tensor.device.type for tensor in tensors} == {device}


@pytest.fixture
def replays(monkeypatch):
    made, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: made.append(g) or replay(g))
    return made


@pytest.mark.cuda
@pytest.mark.parametrize("name", zoo.KERNELS)
def test_a_whole_run_with_replayed_steps(name, replays):
    chains = zoo.run(zoo.make_target(device="cuda"), zoo.KERNELS[name](), compile=True, **SIZES)
    assert len(replays) == (0 if name == "gibbs_random" else SIZES["num_samples"])
    assert chains.samples["loc"].is_cuda
    zoo.assert_means(zoo.statistics(chains.samples), 0.0, most_error=0.15)


@pytest.mark.cuda
def test_a_replay_draws_what_the_plain_step_does(unshielded, replays):
    target, kernel = TARGETS["function"]().cuda(), mc.HMC(step_size=0.3, num_steps=3)
    plain, fast = (zoo.run(target, kernel, compile=mode) for mode in (False, True))
    assert len(replays) == 100
    assert_close(fast.samples, plain.samples)


@pytest.mark.cuda
@pytest.mark.parametrize("surrogate", [None, mc.surrogates.Lite()])
def test_a_numpy_black_box_with_a_surrogate_on_the_gpu(surrogate):
    chains = zoo.run(mc.BlackBox(seen_at_one, PRIOR).cuda(), mc.KernelHMC(surrogate=surrogate))
    assert chains.kernel.surrogate.fitted
    assert all(buffer.is_cuda for buffer in chains.kernel.buffers())
    zoo.assert_means(zoo.moments(chains.samples, 0.5, 0.5), 0.0, most_error=0.05)


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", [None, mc.HMC(), mc.KernelHMC()])
def test_smc_on_the_gpu(kernel):
    target, options = TARGETS["function"]().cuda(), {"num_particles": 1000, "progress": False}
    runs = [mc.smc(target, kernel, seed=seed, **options) for seed in range(16)]
    assert runs[0].samples.is_cuda
    # Each of two observations has the density N(1; 0, 2), less the constant left out above.
    exact = 2 * (-0.25 - 0.5 * torch.tensor(2.0).log())
    assert zoo.worst_z(torch.tensor([float(run.log_evidence) for run in runs]) - exact) < zoo.Z
