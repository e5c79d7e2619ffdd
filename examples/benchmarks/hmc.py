"""HMC beside blackjax and Pyro's NUTS.

python examples/benchmarks/hmc.py banana     steady-state step against blackjax
python examples/benchmarks/hmc.py logistic   the same on a 1000 x 25 logistic regression
python examples/benchmarks/hmc.py nuts       ESS per second against Pyro, start to finish
python examples/benchmarks/hmc.py chains     cost of a draw as the chains grow in number
python examples/benchmarks/hmc.py chains --device cuda    4,096 chains against the CPU
"""

import argparse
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
        draws = []
        for _ in range(count):
            state, _ = sampler.step(state)
            draws.append(state.position)
        torch.stack(draws)[-1, 0, 0].item()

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


def measure(run, count, clock, repeats=3):
    """Seconds spent on getting ready, and microseconds per step in the best of a few runs."""
    times = []
    for _ in range(1 + repeats):
        start = clock()
        run(count)
        times.append(clock() - start)
    best = min(times[1:])
    return max(0.0, times[0] - best), 1e6 * best / count


def steady_state(options):
    name, clock = options.table, options.clock
    print(f"{name}: one step of {NUM_STEPS} leapfrogs in float64")
    print("chains  eager us  compiled us  compile s  blackjax us  compile s  blackjax / ours")
    for num_chains in (4,) if options.quick else (4, 256):
        count = 2 if options.quick else 500 if name == "banana" else 1000 // num_chains + 5
        _, eager = measure(ours(name, num_chains, compile=False), min(count, 20), clock)
        if options.quick:
            print(f"{num_chains:6} {eager:9.0f}")
            continue
        ready, compiled = measure(ours(name, num_chains, compile=True), count, clock)
        peer_ready, peer = measure(blackjax_hmc(name, num_chains), count, clock)
        print(
            f"{num_chains:6} {eager:9.0f} {compiled:12.0f} {ready:10.1f} {peer:12.0f} "
            f"{peer_ready:10.1f} {peer / compiled:16.2f}"
        )


def against_nuts(options):
    import pyro
    import pyro.distributions as dist
    from pyro.infer import MCMC, NUTS

    inputs, labels = regression_data()
    prior = dist.Normal(torch.zeros_like(inputs[0]), 1.0).to_event(1)
    _, fn = log_density("logistic", lambda t: t, torch.nn.functional.logsigmoid)
    length = 20 if options.quick else 1000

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
        sizes = {"num_chains": num_chains, "num_warmup": 20 if options.quick else None}
        return mc.sample(
            fn, mc.HMC(), init=[0.0] * 25, num_samples=length, seed=0, progress=False, **sizes
        ).samples

    print("logistic regression, 1000 x 25: smallest bulk ESS, warm-up and all overhead included")
    print("sampler           chains  seconds      ESS    ESS/s   ratio")
    rates = []
    runs = [("Pyro NUTS", nuts), ("HMC, defaults", lambda: hmc(None))]
    for label, run in runs if options.quick else [*runs, ("HMC", lambda: hmc(128))]:
        start = options.clock()
        draws = run()
        seconds = options.clock() - start
        ess = mc.diagnostics.ess(draws).min().item()
        rates.append(ess / seconds)
        print(
            f"{label:17} {len(draws):6} {seconds:8.1f} {ess:8.0f} {rates[-1]:8.0f} "
            f"{rates[-1] / rates[0]:7.1f}"
        )


def growth(options):
    clock = options.clock
    if options.device != "cpu":
        _, cpu = measure(ours("logistic", 4096, compile=True), 2, clock)
        _, gpu = measure(ours("logistic", 4096, compile=True, device=options.device), 50, clock)
        print(f"logistic regression, 4,096 chains, on {torch.cuda.get_device_name()}")
        print(f"CPU {cpu:.0f} us, GPU {gpu:.0f} us per step: {cpu / gpu:.1f} times faster")
        return
    print(f"uncompiled, {NUM_STEPS} leapfrogs: us per draw, and the gain over one chain")
    print("chains    banana    gain  logistic    gain")
    first = None
    for num_chains in (1, 16) if options.quick else (1, 4, 16, 64, 256, 1024, 4096):
        count = 1 if options.quick else max(1, min(20, 1000 // num_chains))
        costs = [
            measure(ours(name, num_chains, compile=False), count, clock)[1] / num_chains
            for name in ("banana", "logistic")
        ]
        first = first or costs
        cells = [f"{cost:9.1f} {one / cost:7.1f}" for cost, one in zip(costs, first, strict=True)]
        print(f"{num_chains:6}", *cells)


TABLES = {"banana": steady_state, "logistic": steady_state, "nuts": against_nuts, "chains": growth}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", choices=TABLES, nargs="?")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="time the CPU, not the wall clock")
    parser.add_argument("--quick", action="store_true", help="tiny runs, with nothing compiled")
    options = parser.parse_args()
    options.table = options.table or ("nuts" if options.device == "cpu" else "chains")
    options.clock = time.process_time if options.cpu_time else time.perf_counter
    if options.quick:
        warnings.simplefilter("ignore", mc.SamplingWarning)
    TABLES[options.table](options)
