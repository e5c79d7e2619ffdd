"""Chains in worker processes. Pyro uses them only if it sees a core to spare."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro_bridge.models import Counted, drive, gaussian, two_scales, walk

import torchmc as mc

FORKED = {"num_chains": 2, "mp_context": "fork"}

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def _spare_cores(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 3)


def test_forked_chains_differ_within_and_between_seeds_and_repeat():
    runs = []
    for seed in 0, 1, 0:
        pyro.set_rng_seed(seed)
        mcmc = drive(walk(gaussian), initial_params={"x": torch.zeros(2)}, **FORKED)
        runs.append(mcmc.get_samples(group_by_chain=True)["x"])
    assert len(torch.cat(runs[:2]).unique(dim=0)) == 4
    assert torch.equal(runs[0], runs[2])


def test_spawned_chains_take_a_closure_and_their_own_starts():
    calls = torch.zeros(())

    def model():
        calls.add_(1)
        a = pyro.sample("a", dist.Uniform(0.0, 1.0))
        pyro.sample("b", dist.Uniform(0.0, a))

    kernel = mc.PyroKernel(model, mc.RandomWalk(step_size=1e-4))
    starts = {"a": torch.tensor([-1.0, 1.0]), "b": torch.zeros(2)}
    mcmc = drive(kernel, initial_params=starts, num_chains=2, mp_context="spawn")
    draws = mcmc.get_samples(group_by_chain=True)
    torch.testing.assert_close(draws["a"][:, -1], starts["a"].sigmoid(), atol=0.01, rtol=0)
    torch.testing.assert_close(draws["b"], draws["a"] / 2, atol=0.01, rtol=0)
    assert list(mcmc.diagnostics()["model evaluations"].values()) == [32, 32]
    assert [len(chain["a"]) for chain in kernel.rescue()] == [20, 20]
    # Only the parent's own look for the transforms: the workers did not share this tensor.
    assert calls == 1


def test_a_workers_draws_can_be_rescued():
    kernel = walk(Counted(two_scales, fail_at=12 + 8))
    with pytest.raises(RuntimeError, match="gave up"):
        drive(kernel, **FORKED)
    longest = max(kernel.rescue(), key=lambda chain: len(chain["a"]))
    assert len(longest["a"]) == 7
    assert (longest["a"] > 10).all()


def test_workers_refuse_bounds_that_the_parent_would_get_wrong():
    mcmc = drive(walk(lambda upper: pyro.sample("x", dist.Uniform(0.0, upper))), 1.0, **FORKED)
    # Pyro kills its workers after a run, and one may die holding the lock of a queue.
    sampler = mcmc.sampler
    sampler.result_queue, sampler.log_queue = sampler.ctx.Queue(), sampler.ctx.Queue()
    with pytest.raises(ValueError, match="support of 'x' has changed since the last run"):
        mcmc.run(100.0)
