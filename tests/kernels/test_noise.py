"""A noisy estimate is made once per proposal and kept, so the draws are exact."""

from dataclasses import replace

import pytest
import torch
from kernels import zoo
from torch.distributions import Normal

import torchmc as mc
from torchmc._kernels.block import Block
from torchmc._mcmc.sampler import Sampler

NAMES = ("a", "b")
KERNELS = {
    "random_walk": mc.RandomWalk,
    "adaptive_metropolis": mc.AdaptiveMetropolis,
    "own_proposal": lambda: mc.MetropolisHastings(zoo.drifting),
    "independent": lambda: mc.Independent(dict.fromkeys(NAMES, Normal(0.3, 1.0))),
    "kameleon": mc.Kameleon,
    "kernel_hmc": mc.KernelHMC,
    "gibbs": lambda: mc.Gibbs({"a": mc.RandomWalk(), "b": lambda _: Normal(0.5, 0.5**0.5)}),
}


class Noisy(mc.Target):
    """Each parameter is N(0, 1) and seen once at 1. The sd of the noise rises with `a`."""

    def __init__(self):
        super().__init__(prior=dict.fromkeys(NAMES, Normal(0.0, 1.0)), noisy=True)
        self.calls = 0
        self.double()

    def forward(self, values):
        a, b = values["a"], values["b"]
        self.calls += len(a)
        sd = 0.3 + 1.2 * (2 * (a - 0.5)).sigmoid()
        return -0.5 * ((a - 1) ** 2 + (b - 1) ** 2) + sd * torch.randn_like(a) - sd**2 / 2


def errors(chains):
    return zoo.moments(torch.stack([chains.samples[name] for name in NAMES], -1), 0.5, 0.5)


@pytest.mark.parametrize("name", KERNELS)
def test_one_call_per_proposal_and_the_exact_posterior(name):
    target, kernel = Noisy(), KERNELS[name]()
    chains = zoo.run(target, kernel, num_warmup=80, num_samples=150)
    zoo.assert_means(errors(chains), 0.0, most_error=0.08)
    proposals = 2 if name == "gibbs" else 1
    assert target.calls == chains.num_evaluations <= 64 * (1 + 230 * proposals)
    stayed = ~chains.accepted[:, 1:]
    assert stayed.any()
    assert not chains.log_prob.diff()[stayed].any()


@pytest.mark.parametrize("name", ["adaptive_metropolis", "gibbs"])
def test_a_run_in_pieces_never_redraws_an_estimate(name, tmp_path):
    whole, target = Noisy(), Noisy()
    expected = zoo.run(whole, KERNELS[name](), num_warmup=40, num_samples=30)
    for length in 1, 2, 15, 30:
        options = {"num_samples": length, "checkpoint": tmp_path / "run.pt", "resume": True}
        chains = zoo.run(target, KERNELS[name](), num_warmup=40, **options)
    assert target.calls == whole.calls
    assert torch.equal(chains.log_prob, expected.log_prob)
    assert torch.equal(errors(chains), errors(expected))


def test_redrawing_the_estimate_at_each_step_would_be_seen(monkeypatch):
    step = Sampler.step

    def redrawing(self, state, steps_left):
        return step(self, self.density(state.position, state.beta), steps_left)

    monkeypatch.setattr(Sampler, "step", redrawing)
    chains = zoo.run(Noisy(), mc.RandomWalk(), num_warmup=80, num_samples=150)
    assert zoo.worst_z(zoo.chain_errors(errors(chains), 0.0)) > zoo.Z


def test_redrawing_the_estimate_between_blocks_would_be_seen(monkeypatch):
    widen, target = Block.widen, Noisy()

    def redrawing(self, state):
        state = widen(self, state)
        return replace(state, log_likelihood=target(self.whole.constrain(state.position)))

    monkeypatch.setattr(Block, "widen", redrawing)
    chains = zoo.run(target, KERNELS["gibbs"](), num_warmup=80, num_samples=150)
    assert zoo.worst_z(zoo.chain_errors(errors(chains), 0.0)) > zoo.Z


@pytest.mark.parametrize(
    "kernel", [mc.MALA(), mc.HMC(), mc.Gibbs({"a": mc.RandomWalk(), "b": mc.HMC()})]
)
def test_gradient_kernels_refuse_noise_before_any_call(kernel):
    target = Noisy()
    with pytest.raises(ValueError, match=r"is noisy\. Use KernelHMC"):
        zoo.run(target, kernel)
    assert target.calls == 0
