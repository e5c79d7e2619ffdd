"""HMC beside blackjax and Pyro's NUTS, in float64. With no argument, every table is printed.

steps    one steady-state step of 10 leapfrogs, against blackjax
nuts     ESS per second against Pyro's NUTS, start to finish
chains   the cost of a draw as the chains grow in number

Times are CPU seconds, the compiler's included, with torch on one thread. JAX has no such setting,
so hold the process to one core: `taskset -c 0 python hmc.py`.
"""

import argparse
import os
import tempfile
import time
import warnings

import torch

import torchmc as mc
from torchmc._mcmc.sampler import Sampler, bind_kernel
from torchmc._targets.density import Density

NUM_STEPS, STEP_SIZE = 10, 0.05


def regression_data():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(1000, 25, generator=generator, dtype=torch.float64)
    weights = 0.3 * torch.randn(25, generator=generator, dtype=torch.float64)
    return inputs, torch.bernoulli((inputs @ weights).sigmoid(), generator=generator)


def log_density(name, convert, log_sigmoid):
    """The dimension, and one formula over the last axis that serves both torch and JAX."""
    if name == "banana":

        def banana(x):
            across = x[..., 1] - 0.03 * (x[..., 0] ** 2 - 100)
            return -0.5 * (x[..., 0] ** 2 / 100 + across**2 + (x[..., 2:] ** 2).sum(-1))

        return 8, banana
    inputs, labels = regression_data()
    signed = convert((inputs * (2 * labels - 1)[:, None]).T.contiguous())
    return 25, lambda w: log_sigmoid(w @ signed).sum(-1) - 0.5 * (w**2).sum(-1)


def ours(name, num_chains, *, compile, device="cpu"):
    """A function that makes `count` steps with the sampler inside `mc.sample`, keeping them."""
    dim, fn = log_density(name, lambda t: t.to(device), torch.nn.functional.logsigmoid)
    position = torch.zeros(num_chains, dim, dtype=torch.float64, device=device)
    target = mc.Target(fn)
    density = Density(target, target._space(position[0]))
    kernel = bind_kernel(mc.HMC(step_size=STEP_SIZE, num_steps=NUM_STEPS), density.traits)
    state = density(position, torch.ones_like(position[:, 0]), grad=True)
    sampler = Sampler(kernel, density, state, num_warmup=0, compile=compile)

    def run(count):
        nonlocal state
        draws = position.new_empty(count, num_chains, dim)
        for draw in draws:
            state, _ = sampler.step(state)
            draw.copy_(state.position)

    return run


def blackjax_hmc(name, num_chains):
    import blackjax
    import jax

    jax.config.update("jax_enable_x64", True)
    dim, fn = log_density(name, lambda t: jax.numpy.asarray(t.numpy()), jax.nn.log_sigmoid)
    hmc = blackjax.hmc(fn, STEP_SIZE, jax.numpy.ones(dim), NUM_STEPS)
    start = jax.vmap(hmc.init)(jax.numpy.zeros((num_chains, dim)))

    def step(state, key):
        state, _ = jax.vmap(hmc.step)(jax.random.split(key, num_chains), state)
        return state, state.position

    scan = jax.jit(lambda state, keys: jax.lax.scan(step, state, keys))
    return lambda count: jax.block_until_ready(
        scan(start, jax.random.split(jax.random.key(0), count))
    )


def clock():
    return time.process_time() + os.times().children_user + os.times().children_system


def seconds(run, *args):
    start = clock()
    run(*args)
    return clock() - start


def measure(runs, count, repeats=5):
    """For each run, the seconds of getting ready and the best microseconds per step."""
    # Taking turns spreads any drift in the machine's speed over all the runs.
    rounds = [[seconds(run, count) for run in runs] for _ in range(1 + repeats)]
    return [(t[0] - min(t), 1e6 * min(t) / count) for t in zip(*rounds, strict=True)]


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def steady_state(quick):
    own, peer = ("Eager (us)", "Compiled (us)", "Compiling (s)"), ("blackjax (us)", "Its jit (s)")
    header("Target", "Chains", *own, *peer, "blackjax / compiled")
    for name in "banana", "logistic":
        for num_chains in (4,) if quick else (4, 256):
            count = 2 if quick else 1000 if name == "banana" else 1000 // num_chains + 5
            [(_, eager)] = measure([ours(name, num_chains, compile=False)], min(count, 20))
            if quick:
                row(name, num_chains, f"{eager:,.0f}", *["-"] * 5)
                continue
            runs = [ours(name, num_chains, compile=True), blackjax_hmc(name, num_chains)]
            (ready, compiled), (jit, other) = measure(runs, count)
            cells = f"{eager:,.0f}", f"{compiled:,.0f}", f"{ready:.1f}", f"{other:,.0f}"
            row(name, num_chains, *cells, f"{jit:.1f}", f"{other / compiled:.2f}")


def against_nuts(quick):
    import pyro
    import pyro.distributions as dist
    from pyro.infer import MCMC, NUTS

    inputs, labels = regression_data()
    prior = dist.Normal(torch.zeros_like(inputs[0]), 1.0).to_event(1)
    _, fn = log_density("logistic", lambda t: t, torch.nn.functional.logsigmoid)
    length = 20 if quick else 1000

    def model():
        weights = pyro.sample("weights", prior)
        pyro.sample("labels", dist.Bernoulli(logits=inputs @ weights).to_event(1), obs=labels)

    def nuts():
        pyro.set_rng_seed(0)
        mcmc = MCMC(NUTS(model), length, warmup_steps=length // 2, disable_progbar=True)
        with pyro.validation_enabled(False):
            mcmc.run()
        return mcmc.get_samples(group_by_chain=True)["weights"]

    def hmc(num_chains):
        sizes = {"num_chains": num_chains, "num_warmup": 20 if quick else None}
        return mc.sample(
            fn, mc.HMC(), init=[0.0] * 25, num_samples=length, seed=0, progress=False, **sizes
        ).samples

    header("Sampler", "Chains", "Seconds", "Least bulk ESS", "ESS/s", "Ratio to NUTS")
    rates = []
    runs = [("Pyro NUTS", nuts), ("HMC, defaults", lambda: hmc(None))]
    for label, run in runs if quick else [*runs, ("HMC", lambda: hmc(128))]:
        start = clock()
        draws = run()
        spent = clock() - start
        ess = mc.diagnostics.ess(draws).min().item()
        rates.append(ess / spent)
        cells = f"{spent:.1f}", f"{ess:,.0f}", f"{rates[-1]:,.0f}", f"{rates[-1] / rates[0]:.1f}"
        row(label, len(draws), *cells)


def growth(quick):
    header("Chains", "Banana, eager (draws/s)", "Gain", "Logistic, eager (draws/s)", "Gain")
    first = None
    for num_chains in (1, 16) if quick else (1, 4, 16, 64, 256, 1024, 4096):
        runs = [ours(name, num_chains, compile=False) for name in ("banana", "logistic")]
        count = 1 if quick else max(1, min(20, 1000 // num_chains))
        rates = [1e6 * num_chains / cost for _, cost in measure(runs, count, repeats=3)]
        first = first or rates
        cells = [(f"{r:,.0f}", f"{r / one:.1f}") for r, one in zip(rates, first, strict=True)]
        row(f"{num_chains:,}", *cells[0], *cells[1])


TABLES = {"steps": steady_state, "nuts": against_nuts, "chains": growth}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", choices=TABLES, nargs="?")
    parser.add_argument("--quick", action="store_true", help="tiny runs, with nothing compiled")
    options = parser.parse_args()
    if options.quick:
        warnings.simplefilter("ignore", mc.SamplingWarning)
    torch.set_num_threads(1)
    # The clock would miss the time of a pool of compilers.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # An empty cache, so that the time of compiling is that of a first run.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for name in [options.table] if options.table else TABLES:
            TABLES[name](options.quick)


if __name__ == "__main__":
    main()
