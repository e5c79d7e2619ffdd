"""Models that torch scores without complaint, and wrongly."""

import math

import pytest
import torch
from torch import distributions as dist

import torchmc as mc

PRIOR = {"shift": dist.Normal(0.0, 3.0), "parts": dist.Normal(torch.zeros(3), 1.0)}


def sample_briefly(target):
    start = {"shift": 1.0, "parts": [1.0, 2.0, 3.0]}
    return mc.sample(target, mc.RandomWalk(), init=start, num_warmup=0, num_samples=1, seed=0)


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, torch.std, torch.linalg.norm])
@pytest.mark.parametrize(
    "driver", [sample_briefly, mc.smc, mc.importance_sample, mc.optimize.find_map]
)
def test_a_reduction_over_the_chains_is_refused(driver, reduce):
    torch.manual_seed(0)
    target = mc.Target(lambda v: -((v["shift"] + reduce(v["parts"])) ** 2), PRIOR)
    with pytest.raises(ValueError, match=r"mixes up the points of a batch.*dim=-1"):
        driver(target)


def test_a_harmless_reduction_costs_two_counted_evaluations():
    rows = []

    def stable(values):
        rows.append(len(values["shift"]))
        top = values["parts"].max()
        return (values["parts"] - top).logsumexp(-1) + top

    draws = mc.importance_sample(mc.Target(stable, PRIOR), num_particles=1000, seed=0)
    assert draws.num_evaluations == sum(rows) == 1002


def walk(a, x, t):
    return dist.Normal(x, 1.0)


@pytest.mark.parametrize(
    ("transition", "emission", "seen"),
    [
        (lambda a, x, t: dist.Normal(x, a), walk, 1.0),
        (lambda a, x, t: dist.Laplace(x, a), walk, 1.0),
        (walk, lambda a, x, t: dist.Poisson(a * x.exp()), 0.0),
        (walk, lambda a, x, t: dist.Pareto(1 - a, x.exp()), 1.0),
    ],
)
def test_a_particle_filter_gives_no_mass_to_impossible_laws(transition, emission, seen):
    target = mc.ParticleFilter(
        [seen, seen], initial=lambda a: walk(a, 0.0, 0), transition=transition, emission=emission
    )
    possible, impossible = target(torch.tensor([0.5, -0.5], dtype=torch.float64))
    assert possible.isfinite() and not impossible > -math.inf
