"""Whole jobs on a device, each of which checks its answer.

`python -m devices.jobs [names]`, in `tests`, runs them on the stand-in and prints what it noted.
After the name "default", it is torch's default device.
"""

import json
import math
import sys
import tempfile
import traceback
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from kernels import zoo
from random_data.counts import briefly
from runs.models import quietly
from torch import distributions as dist

import torchmc as mc
from torchmc._core.linalg import try_cholesky
from torchmc._targets.density import Density

# Under this prior, each of the two coordinates is seen once as 1 with an sd of 1.
PRIOR = dist.Normal(torch.zeros(2).double(), 1.0)
MEAN, SD, LOG_EVIDENCE = 0.5, math.sqrt(0.5), -0.5 - math.log(2)
# For the jobs of `infer` that are about something other than its search.
NO_SEARCH = {"tolerance": 0.2, "unsearched": 1}


def seen_at_one(x):
    return -0.5 * ((x - 1) ** 2).sum(-1)


def simulator(**options):
    prior = {"x": PRIOR, "unused": dist.Gamma(2.0, 2.0)}
    return mc.Simulator(lambda p: 2 * p["x"], lambda y, _: seen_at_one(y / 2), prior, **options)


def assert_posterior(result, device, size):
    draws = result.samples["x"] if isinstance(result.samples, dict) else result.samples
    assert draws.device.type == device.type
    for name, row in result.summary().items():
        assert name == "unused" or abs(row["mean"] - MEAN) < 4 * SD / math.sqrt(size), row
    if not isinstance(result, mc.Chains):
        assert abs(result.log_evidence - LOG_EVIDENCE) < 4 * result.log_evidence_error + 0.01 < 0.6


def sample(device):
    """The default kernel, through a checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        saving = {"checkpoint": Path(folder, "run.pt"), "resume": True, "compile": False}
        for count in 5, 15:
            target = mc.Target(seen_at_one, PRIOR).to(device)
            chains = quietly(
                mc.sample, target, num_chains=16, num_warmup=40, num_samples=count, **saving
            )
    assert chains.kernel.surrogate.fitted
    assert_posterior(chains, device, 80)


def tuned(log_density, init, device, **sizes):
    """The default kernel after a warm-up on `log_density`, with a density and a state."""

    def density(position, beta):
        return mc.State(position, torch.zeros_like(beta), log_density(position), beta)

    target = mc.Target(log_density).to(device)
    chains = quietly(mc.sample, target, init=init, num_samples=2, compile=False, **sizes)
    return chains.kernel, density, density(chains.samples[:, -1], chains.log_prob[:, 0] * 0 + 1)


@cache
def tuned_to_a_funnel(device):
    def funnel(x):
        return -0.5 * (x[:, 0] ** 2 + (x[:, 1:] / x[:, :1].exp()).square().sum(1)) - 3 * x[:, 0]

    kernel, density, state = tuned(funnel, [0.0] * 4, device, num_chains=64, num_warmup=20)
    assert kernel.surrogate._learns_fast
    return kernel, density, state


@cache
def tuned_to_two_modes(device):
    """After a search from a flat prior."""
    prior = dist.Uniform(torch.full((1,), -4.0).double(), 4.0)
    target = mc.Target(lambda x: -8 * (x[:, 0].abs() - 2).square(), prior).to(device)
    chains = quietly(mc.sample, target, num_chains=100, num_warmup=12, num_samples=2, compile=False)
    assert len(chains.kernel.leaps) == 2
    density, position = Density(target, target._space()), chains._positions[:, -1]
    return chains.kernel, density, density(position, position[:, 0] * 0 + 1)


def sample_a_simulator(device):
    target = simulator(fast=["unused"]).to(device)
    chains = quietly(mc.sample, target, num_chains=16, num_warmup=10, num_samples=10)
    assert_posterior(chains, device, 50)


def smc(device):
    """The default move, on a model that stays on the host, and again on its archive."""
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(2):
            target = mc.BlackBox(seen_at_one, PRIOR, vectorized=True, archive=Path(folder, "a"))
            particles = quietly(mc.smc, target.to(device), max_evaluations=900, seed=seed)
            assert_posterior(particles, device, 40)


def smc_with_a_kernel(device):
    target = mc.Target(seen_at_one, PRIOR).to(device)
    particles = quietly(mc.smc, target, mc.AdaptiveMetropolis(), num_particles=300, num_moves=2)
    assert_posterior(particles, device, 100)


def importance_sample(device):
    target, sizes = mc.Target(seen_at_one, PRIOR), {"num_particles": 200, "num_generations": 2}
    particles = quietly(mc.importance_sample, target.to(device), method="gradient", **sizes)
    assert_posterior(particles, device, 60)


def infer_from_outputs(device):
    target = simulator(fast=["unused"]).to(device)
    assert_posterior(posterior := quietly(mc.infer, target, tolerance=0.1), device, 200)
    assert mc.diagnose(posterior, target).chi_square < 0.5


def infer_in_torch(device):
    def simulate(x):
        assert x.device.type == device.type
        return 2 * x

    target = mc.Simulator(simulate, lambda y, _: seen_at_one(y / 2), PRIOR, backend="torch")
    assert_posterior(quietly(mc.infer, target.to(device), **NO_SEARCH), device, 200)
    assert target.archive.jacobian(-1).tolist() == [[2, 0], [0, 2]]


def infer_a_field(device):
    """The mean of 65 cells, which has an sd of 1, is seen once as 1 with that sd."""
    weights = np.full((1, 65), 65**-0.5)
    prior = dist.Normal(torch.zeros(65).double(), 1.0)
    target = mc.Simulator(lambda x: weights @ x, lambda y, _: seen_at_one(y), prior).to(device)
    posterior = quietly(mc.infer, target, **NO_SEARCH)
    assert posterior.samples.device.type == device.type
    assert abs(posterior.expectation().sum() * 65**-0.5 - MEAN) < 4 * SD / 60**0.5


def score_a_petab_model(device):
    from torchmc.bridges import petab

    model = petab.load(Path(__file__).parents[2] / "examples/viral_load/problem.yaml")
    point = {name: torch.tensor([value]).double() for name, value in model.nominal.items()}
    on_host = float(model(point))
    found = model.to(device)({name: value.to(device) for name, value in point.items()})
    assert found.device.type == device.type and math.isclose(found, on_host)


def infer_with_no_likelihood(device):
    def simulate(x, rng):  # eight noisy looks at each coordinate, from runs that sometimes fail
        return rng.normal(x, 8**0.5, (8, 2)) if rng.random() < 0.9 else math.nan

    data = 1 + 8**0.5 * np.array([[1.0, -1.0], [-1.0, 1.0]] * 4)
    model = mc.Simulator(simulate, prior=PRIOR, data=data).to(device)
    with briefly(steps=2):
        posterior = quietly(mc.infer, model, max_evaluations=90, seed=0)
    assert posterior.samples.device.type == device.type
    assert (posterior.expectation() - MEAN).abs().max() < 1.5 * SD
    assert mc.predict(posterior, model).replicates.device.type == device.type


def infer_a_hierarchy(device):
    """Three members, each seen once as 1 with an sd of 1, about a mean with that sd too."""
    prior = {"mean": dist.Normal(0.0, 1.0), "x": lambda p: dist.Normal(p["mean"] * np.ones(3), 1.0)}
    target = mc.Simulator(lambda p: p["x"], lambda y, _: seen_at_one(y), prior).to(device)
    posterior = quietly(mc.infer, target, **NO_SEARCH)
    assert posterior.samples["x"].device.type == device.type
    assert abs(posterior.expectation()["mean"] - 0.6) < 0.25


def infer_from_values(device):
    target = mc.Target(seen_at_one, PRIOR).to(device)
    assert_posterior(quietly(mc.infer, target, tolerance=0.15, exact=True), device, 60)


def check_the_fit(device):
    """Counts that lie past the prior's bound, under laws with a formula and without one."""

    def laws(y, _):
        return {"counts": dist.Poisson(y), "grades": dist.Categorical(torch.cat([y, y]))}

    data = {"counts": [20] * 5, "grades": [0, 1]}
    target = mc.Simulator(lambda x: x[None], laws, dist.Uniform(0.0, 4.0), data=data).to(device)
    result = quietly(mc.importance_sample, target, method="plain", num_particles=2000)
    assert "upper bound, 4" in mc.diagnose(result, target).warnings[1]
    with tempfile.TemporaryDirectory() as folder:
        assert "upper bound, 4" in mc.report(result, target, Path(folder, "run.html")).read_text()


def surrogate(kind, device):
    points = torch.randn(150, 2, dtype=torch.float64).to(device)
    values = [seen_at_one(points + 1)] if kind is mc.surrogates.ValueRegression else []
    slopes = kind().fit(points, *values).gradient(points)
    assert (slopes + points).square().mean() < 0.5  # a flat fit gives 1


def gp_classification(device):
    inputs = np.random.default_rng(0).normal(size=(24, 2))
    target = mc.gp.GPClassification(inputs, inputs[:, 0] > 0).to(device)
    chains = quietly(mc.sample, target, mc.RandomWalk(), num_warmup=3, num_samples=3)
    chances = target.predict_proba([[1.0, 0.0], [-1.0, 0.0]], chains, max_draws=2)[:, 1]
    assert chances[0] > 0.5 > chances[1]


def cholesky_of_nan(device):
    """The fallback is taken, though the device reports no failure."""
    identity = torch.eye(2, device=device)
    assert try_cholesky(torch.stack([identity, identity * math.nan]))[1].tolist() == [False, True]


def optimise(device):
    start = torch.tensor([2.0, -1.0], dtype=torch.float64, device=device)
    best = mc.minimize(lambda x: (x - 0.5).abs().sum(-1), start, method="direct_search")
    assert best.converged  # at a kink
    assert (best.x - 0.5).abs().max() < 1e-3
    best = mc.minimize(lambda x: x.square().sum(-1), start, ineq=lambda x: 1 - x.sum(-1))
    assert (best.x - 0.5).abs().max() < 1e-3
    best = mc.optimize.find_map(mc.Target(seen_at_one, PRIOR).to(device), num_starts=2, seed=0)
    assert (best.x - MEAN).abs().max() < 1e-3


def search_and_integrate(device):
    box = torch.full((2,), -4.0, dtype=torch.float64, device=device), 6.0
    best = mc.anneal(lambda x: -seen_at_one(x), bounds=box, num_chains=16, num_steps=20, seed=0)
    assert (best.x - 1).abs().max() < 1e-3
    area = mc.integrate(lambda x: seen_at_one(x).exp(), bounds=box, num_points=4096, seed=0)
    assert abs(area.value - 2 * math.pi) < 0.1


def analyse(device):
    def simulate(p):
        return {"seen": p["x"], "later": math.inf if p["x"][0] > 1 else 0.0}

    def likelihood(outputs, _):
        return dist.Normal(outputs["seen"], 1.0)

    model = mc.Simulator(simulate, likelihood, {"x": PRIOR}, data=[1.0, 1.0]).to(device)
    posterior = quietly(mc.infer, model, tolerance=0.1, unsearched=1, exact=True)
    median = mc.predict(posterior, model, num_samples=100, seed=0).band()["seen"][1]
    assert (median - MEAN).abs().max() < 0.5
    same = mc.reweight(posterior, model, {"x": PRIOR}, seed=0)
    assert abs(mc.compare({"a": posterior, "b": same})["a"]["probability"] - 0.5) < 1e-6


def sum_out_in_pyro(device):
    import pyro

    def model(seen):
        side = pyro.sample("side", pyro.distributions.Bernoulli(seen * 0 + 0.5))
        x = pyro.sample("x", pyro.distributions.Normal(seen * 0, 1.0))
        pyro.sample("y", pyro.distributions.Normal(x + 0 * side, 1.0), obs=seen)

    target = mc.PyroTarget(model, torch.ones((), dtype=torch.float64, device=device))
    assert abs(target({"x": torch.ones(1, dtype=torch.float64, device=device)}) + 0.919) < 1e-3


SURROGATES = "Lite", "Finite", "Nystrom", "Full", "ValueRegression"
JOBS = {name: partial(surrogate, getattr(mc.surrogates, name)) for name in SURROGATES} | {
    job.__name__: job
    for job in (
        *(sample, tuned_to_a_funnel, sample_a_simulator, smc, smc_with_a_kernel, importance_sample),
        *(tuned_to_two_modes, infer_from_outputs, infer_from_values, gp_classification),
        check_the_fit,
        infer_in_torch,
        *(cholesky_of_nan, optimise, search_and_integrate, analyse, sum_out_in_pyro),
        infer_with_no_likelihood,
        *(infer_a_hierarchy, infer_a_field, score_a_petab_model),
    )
}


# These run a second time, with the device as torch's default.
AS_DEFAULT = "ValueRegression", "sample", "gp_classification", "optimise", "sum_out_in_pyro"


def steps(device):
    """Every tuned kernel makes a step after warm-up. Only these steps are watched."""
    for name in zoo.KERNELS:
        kernel, density, state = zoo.tuned(name, 8, device=device)
        yield name, partial(kernel.step, state, density)
    kernel, density, state = tuned_to_a_funnel(device)
    yield "step in a funnel", partial(kernel.step, state, density)
    kernel, density, state = tuned_to_two_modes(device)
    yield "step between modes", partial(kernel.step, state, density)


def faults(device):
    """What the stand-in is there to catch."""
    ones = torch.ones(2, device=device)
    dist.Normal(ones, ones, validate_args=False).sample() + torch.ones(2)


def main(names):
    from devices import stand_in

    def watch(name, job):
        stand_in.errors.clear(), stand_in.syncs.clear(), torch.manual_seed(0)
        try:
            job()
        except Exception:
            stand_in.errors[traceback.format_exc()] += 1
        print(json.dumps({"name": name, "errors": stand_in.errors, "syncs": stand_in.syncs}))

    torch.set_num_threads(1)
    suffix = ""
    for name in names or [*JOBS, "faults", "steps", "default", *AS_DEFAULT]:
        if name == "default":
            torch.set_default_device(stand_in.DEVICE)
            suffix = " by default"
        elif name == "steps":
            for kernel, step in steps(stand_in.DEVICE):
                watch(kernel, step)
        else:
            watch(name + suffix, partial((JOBS | {"faults": faults})[name], stand_in.DEVICE))


if __name__ == "__main__":
    main(sys.argv[1:])
