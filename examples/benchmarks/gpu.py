"""Run the CUDA tests, and then time some jobs on the GPU beside the CPU of the same machine.

Every job is in float64. A model that is not in torch runs on the host, and `infer`'s own work on
the device. With `--device cpu` it skips the tests and times the CPU against itself.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import hierarchies
import torch
from generated_problems import log_likelihood, problem
from hmc import log_density, ours
from random_simulators import TASKS, observe
from scipy import stats
from torch.distributions import Normal

import torchmc as mc
from torchmc._mcmc.sampler import Sampler, bind_kernel
from torchmc._targets.density import Density
from torchmc.bridges import petab
from torchmc.surrogates._emulators.process import fit_process


def default_kernel(device, quick):
    count = 16 if quick else 4096
    dim, fn = log_density("logistic", lambda t: t.to(device), torch.nn.functional.logsigmoid)
    position = 0.1 * torch.randn(count, dim, dtype=torch.float64).to(device)
    target = mc.Target(fn)
    density = Density(target, target._space(position[0]))
    state = density(position, torch.ones_like(position[:, 0]))
    kernel = bind_kernel(None, density.traits)
    sampler = Sampler(kernel, density, state, num_warmup=100, compile=not quick)
    while sampler.warming_up:
        state, _ = sampler.step(state)
    label = f"Default kernel, a step of {count:,} chains, logistic regression"
    return label, lambda: sampler.step(state)


def hmc_step(device, quick):
    count = 4 if quick else 4096
    run = ours("logistic", count, compile=not quick, device=device)
    return f"HMC, 10 leapfrogs of {count:,} chains, logistic regression", lambda: run(1)


def lite_fit(device, quick):
    count, dim = (100, 5) if quick else (2000, 30)
    points = torch.randn(count, dim, dtype=torch.float64).to(device)
    estimator = mc.surrogates.Lite(num_centers=count, bandwidth=dim**0.5, ridge=0.01)
    return f"Lite fit, {count:,} points in {dim} dimensions", lambda: estimator.fit(points)


def emulator_fit(device, quick):
    count, dim, width = (50, 3, 4) if quick else (3000, 20, 64)
    inputs = torch.randn(count, dim, dtype=torch.float64).to(device)
    outputs = (inputs @ torch.randn(dim, width).to(inputs) / dim**0.5).sin() / width**0.5
    label = f"Emulator fit, {count:,} runs with {dim} parameters and {width} outputs"
    return label, lambda: fit_process(inputs, outputs, inputs.new_zeros(count))


def glass_estimate(device, quick):
    count = 2 if quick else 256
    target = mc.gp.GPClassification(*mc.gp.load_glass(whiten=True)).to(device)
    values = {name: prior.sample([count]) for name, prior in target.prior.items()}
    return f"Glass estimate, {count} chains", lambda: target(values)


def generated(device, quick, *, as_values=False):
    simulate, data, draws, *_ = problem("curved", 2 if quick else 0)
    prior = [stats.norm()] * draws.shape[1]
    if as_values:
        return mc.BlackBox(log_likelihood(simulate, data), prior).to(device)
    return mc.Simulator(simulate, lambda y, _: Normal(y, 1.0), prior, data=data).to(device)


def seepage(device, quick, *, in_torch=False):
    """A field: the heads in a column of layers, whose log resistances are unknown."""
    cells, every = (66, 22) if quick else (400, 20)

    def heads(logs):
        drops = (0.3 * logs).exp().cumsum(-1)
        return drops[..., every // 2 :: every] / drops[..., -1:]

    prior = Normal(torch.zeros(cells, dtype=torch.float64), 1.0)
    return mc.Simulator(
        heads if in_torch else lambda logs: heads(torch.from_numpy(logs)).numpy(),
        lambda y, _: Normal(y, 0.003),
        prior,
        data=heads(prior.sample()),
        **({"backend": "torch"} if in_torch else {}),
    ).to(device)


def hierarchy(device, quick):
    return hierarchies.simulator(hierarchies.colonies()).to(device)


def random_simulator(device, quick):
    task = TASKS["two_moons" if quick else "slcp"]
    return mc.Simulator(task.simulate, prior=task.prior, data=observe(task, 1)).to(device)


def published(device, quick):
    return petab.load(Path(__file__).parents[1] / "viral_load" / "problem.yaml").to(device)


# For each kind of model, its maker and its budget.
MODELS = {
    "a simulator": (generated, None),
    "a log likelihood": (partial(generated, as_values=True), None),
    "a field": (seepage, None),
    "a field in torch": (partial(seepage, in_torch=True), None),
    "a hierarchy": (hierarchy, None),
    "a random simulator": (random_simulator, 1000),
    "a PEtab model": (published, None),
}


def fit(name, device, quick):
    make, budget = MODELS[name]
    model = make(device, quick)
    options = {"max_evaluations": 100, "unsearched": 1} if quick else {"max_evaluations": budget}
    return mc.infer(model, seed=0, progress=False, **options), model


def infer(name, device, quick):
    return f"`infer` on {name}", partial(fit, name, device, quick)


def after_the_run(device, quick):
    posterior, model = fit("a simulator", device, quick)

    def run():
        mc.predict(posterior, model)
        mc.reweight(posterior, model, model.prior)
        mc.diagnose(posterior, model)
        with tempfile.TemporaryDirectory() as folder:
            mc.report(posterior, model, Path(folder, "report.html"))

    return "`predict`, `reweight`, `diagnose` and `report`", run


JOBS = default_kernel, hmc_step, lite_fit, emulator_fit, glass_estimate
JOBS += (*(partial(infer, name) for name in MODELS), after_the_run)
# A job is repeated until it has run so often, or for so many seconds.
REPEATS, ENOUGH = 5, 2.0


def measure(job, device, quick):
    """The job's label, and its best time in seconds. The first call compiles or captures."""
    torch.manual_seed(0)
    label, run = job(device, quick)
    times = []
    while len(times) < 2 or not (quick or len(times) > REPEATS or sum(times[1:]) > ENOUGH):
        start = time.perf_counter()
        run()
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return label, min(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default cuda; with --quick, cpu if there is no GPU")
    parser.add_argument("--quick", action="store_true", help="tiny jobs, and no tests")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", mc.SamplingWarning)
    found = torch.cuda.is_available()
    device = options.device or ("cpu" if options.quick and not found else "cuda")
    if device != "cpu" and not found:
        parser.error("torch finds no CUDA device; --device cpu times the CPU against itself.")

    status = 0
    if device != "cpu" and not (options.quick or options.no_tests):
        tests = [sys.executable, "-m", "pytest", "-q", "-m", "cuda"]
        status = subprocess.run(tests, cwd=Path(__file__).resolve().parents[2]).returncode

    card = "CPU again" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"| Job | CPU, {torch.get_num_threads()} threads (ms) | {card} (ms) | Ratio |")
    print("|---|--:|--:|--:|")
    for job in JOBS:
        (label, cpu), (_, gpu) = (measure(job, where, options.quick) for where in ("cpu", device))
        print(f"| {label} | {1e3 * cpu:,.1f} | {1e3 * gpu:,.1f} | {cpu / gpu:.1f} |", flush=True)
    sys.exit(status)


if __name__ == "__main__":
    main()
