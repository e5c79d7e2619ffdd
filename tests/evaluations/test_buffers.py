"""Compiled code often returns one buffer from every call. No result may depend on that."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pytest
import torch
from runs.models import quietly, run
from torch import distributions as dist

import torchmc as mc

PRIOR = dist.Normal(torch.zeros(2, dtype=torch.float64), 3.0)
BOX, START = ([-3.0, -3.0], [3.0, 3.0]), [2.0, -1.0]


def overwriting(fn):
    """Like `fn`, but every result of one shape is written over the last."""
    buffers = {}

    def keep(place, result):
        if isinstance(result, tuple):
            return tuple(keep((place, i), part) for i, part in enumerate(result))
        if isinstance(result, dict):
            return {name: keep((place, name), part) for name, part in result.items()}
        if isinstance(result, torch.Tensor):
            buffer = buffers.setdefault((place, result.shape), torch.empty_like(result.detach()))
            return buffer.copy_(result.detach())
        buffer = buffers.setdefault((place, np.shape(result)), np.array(result))
        buffer[...] = result
        return buffer

    return lambda *arguments: keep(0, fn(*arguments))


def fresh(fn):
    def call(*arguments):
        with torch.no_grad():
            return fn(*arguments)

    return call


def bowl(x):
    return ((x - 1) ** 2).sum(-1)


def peak(x):
    return -2 * bowl(x)


def in_numpy(x):
    return torch.as_tensor(bowl(x.detach().numpy()))


def walk(target):
    return run(target, mc.RandomWalk(), num_chains=4, num_warmup=5, num_samples=10)


def weigh(target):
    return quietly(mc.importance_sample, target, num_particles=40).log_weights


def on_a_thread(wrap):
    with ThreadPoolExecutor(1) as pool:
        return weigh(mc.BlackBox(wrap(peak), PRIOR, executor=pool))


def simulator(simulate, **options):
    return mc.Simulator(simulate, lambda outputs, x: -outputs["y"].square(), PRIOR, **options)


def filtered(wrap):
    step = wrap(lambda x: 0.5 * x)
    return mc.ParticleFilter(
        [0.3, 0.1, -0.4],
        dist.Normal(0.0, 1.0),
        initial=lambda theta: dist.Normal(theta, 1.0),
        transition=lambda theta, x, t: dist.Normal(step(x), 0.5),
        emission=lambda theta, x, t: dist.Normal(x, 0.3),
        num_particles=10,
    )


def in_pyro(wrap):
    fn, prior = wrap(lambda x: -in_numpy(x)), pyro.distributions.Normal(torch.zeros(2), 3.0)
    return walk(
        mc.PyroTarget(
            lambda: pyro.factor("y", torch.as_tensor(fn(pyro.sample("x", prior.to_event(1)))))
        )
    )


CASES = {
    "sample": lambda wrap: walk(mc.BlackBox(wrap(peak), PRIOR)).samples,
    "derived": lambda wrap: walk(mc.BlackBox(wrap(lambda x: (0.0, {"y": x})), PRIOR)).derived,
    "process": lambda wrap: walk(mc.BlackBox(wrap(peak), PRIOR, executor=1)).samples,
    "thread": on_a_thread,
    "vectorized": lambda wrap: walk(mc.BlackBox(wrap(peak), PRIOR, vectorized=True)).samples,
    "simulator": lambda wrap: weigh(simulator(wrap(lambda x: {"y": x - 1}))),
    "torch": lambda wrap: walk(mc.Target(wrap(peak), PRIOR)).samples,
    "torch smc": lambda wrap: (
        quietly(mc.smc, mc.Target(wrap(peak), PRIOR), num_particles=40).samples
    ),
    "signed": lambda wrap: walk(mc.SignedTarget(wrap(lambda x: (x[:, 0], peak(x))), PRIOR)).signs,
    "cube": lambda wrap: walk(mc.BlackBox(peak, mc.UnitCube(wrap(lambda u: 4 * u), 2))).samples,
    "filter": lambda wrap: walk(filtered(wrap)).samples,
    "pyro": lambda wrap: in_pyro(wrap).samples,
    "roulette": lambda wrap: mc.russian_roulette(wrap(lambda j: torch.ones(3) / 2**j), min_terms=3),
    "minimize": lambda wrap: mc.minimize(wrap(in_numpy), START, record_path=True).path,
    "constraint": lambda wrap: mc.minimize(wrap(in_numpy), START, ineq=wrap(lambda x: x[..., 0])).x,
    "simplex": lambda wrap: (
        mc.minimize(wrap(in_numpy), START, method="direct_search", max_iterations=15).x
    ),
    "anneal": lambda wrap: (
        mc.anneal(wrap(in_numpy), bounds=BOX, num_chains=8, num_steps=10, polish=False, seed=0).x
    ),
    "find_map": lambda wrap: mc.optimize.find_map(mc.BlackBox(wrap(peak), PRIOR), init=START).x,
    "integrate": lambda wrap: (
        mc.integrate(wrap(in_numpy), bounds=BOX, num_points=256, chunk_size=16, seed=0).value
    ),
    "rejection": lambda wrap: (
        mc.rejection_sample(
            mc.Target(wrap(peak), PRIOR), log_bound=0.0, num_samples=5, chunk_size=64, seed=0
        ).samples
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_buffer_gives_what_fresh_results_give(name):
    results = []
    for wrap in (fresh, overwriting):
        torch.manual_seed(0)
        results.append(CASES[name](wrap))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_smc_is_right_on_a_model_that_returns_one_array():
    target = mc.BlackBox(overwriting(lambda a: [-2 * (a - 1) ** 2]), dist.Normal(0.0, 3.0))
    found = quietly(mc.smc, target, num_particles=300)
    exact = math.log(0.5 / math.sqrt(9.25)) - 0.5 / 9.25
    assert abs(found.log_evidence - exact) < 4 * found.log_evidence_error < 0.5
    assert found.samples.std() == pytest.approx(0.493, abs=4 * 0.493 / math.sqrt(2 * found.ess))


def test_abc_copies_a_simulators_buffer():
    values = iter([0.0, 100.0])
    simulate = overwriting(lambda x: torch.tensor([next(values)], dtype=torch.float64))
    target = mc.abc_target(simulate, [0.0], bandwidth=1.0, num_simulations=2)
    assert target(torch.zeros(1, 1)).exp().item() == pytest.approx(0.5 / math.sqrt(2 * math.pi))


def test_a_model_may_overwrite_what_it_is_given():
    def simulate(p):
        p["w"] *= 2
        return p["w"]

    def likelihood(outputs, p):
        outputs += p["w"].mul_(-1)
        return outputs

    target = mc.Simulator(simulate, likelihood, {"w": PRIOR})
    values = {"w": torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.float64)}
    outputs = 2 * values["w"]
    for _ in range(2):
        assert target(values).tolist() == target._log_likelihood(outputs, values).tolist() == [3, 7]
    assert target.archive.to_pandas().iloc[0, :4].tolist() == [1, 2, 2, 4]
