"""Every kernel, and a skewed, correlated target with exact draws to try them on."""

import functools

import torch
from scipy import stats
from torch.distributions import Gamma, Laplace, Normal, StudentT

import torchmc as mc
from torchmc._mcmc.sampler import Sampler, bind_kernel
from torchmc._targets.density import Density

# A correct kernel passes a two-sided test at this many standard errors all but 7 times in 10^6.
Z = 4.5


def rough_conditional(values):
    return Laplace(0.8 * values["rate"], values["rate"] ** -0.5, validate_args=False)


def drifting(state):
    centre = 0.8 * state.position + 0.3
    return Laplace(centre, torch.full_like(centre, 0.6), validate_args=False)


def lite():
    return mc.KernelHMC(surrogate=mc.surrogates.Lite())


# Evaluations that show, once, that a target with a gradient keeps the rows of a batch apart.
ROW_CHECK = 2
KERNELS = {
    "random_walk": mc.RandomWalk,
    "uniform_walk": lambda: mc.RandomWalk(step_distribution="uniform"),
    "adaptive_metropolis": mc.AdaptiveMetropolis,
    "own_proposal": lambda: mc.MetropolisHastings(drifting),
    "independent": lambda: mc.Independent(
        {"loc": StudentT(4.0, 1.0, 1.5), "rate": Gamma(1.5, 0.8)}
    ),
    "mala": mc.MALA,
    "mala_diagonal": lambda: mc.MALA(mass="diagonal"),
    "hmc": mc.HMC,
    "hmc_diagonal": lambda: mc.HMC(mass="diagonal", num_steps=3),
    "gibbs": lambda: mc.Gibbs({"loc": rough_conditional, "rate": mc.HMC(num_steps=2)}),
    "gibbs_random": lambda: mc.Gibbs({"loc": mc.MALA(), "rate": lite()}, scan="random"),
    "kameleon": lambda: mc.Kameleon(),
    "kernel_hmc": lambda: mc.KernelHMC(),
    "kernel_hmc_lite": lite,
}


def log_likelihood(values):
    """With the prior: rate ~ Gamma(4, 2), and loc ~ N(rate, 1 / rate)."""
    loc, rate = values["loc"], values["rate"]
    return 2.5 * rate.log() - rate - 0.5 * rate * (loc - rate) ** 2 + loc**2 / 18


def make_target(fn=log_likelihood, dtype=torch.float64, device="cpu"):
    prior = {"loc": Normal(0.0, 3.0), "rate": Gamma(2.0, 1.0)}
    return mc.Target(fn, prior).to(device, dtype)


def exact_draws(count):
    rate = Gamma(torch.tensor(4.0).double(), 2.0).sample([count])
    return {"loc": rate + torch.randn_like(rate) / rate.sqrt(), "rate": rate}


def statistics(values):
    """`[..., 5]`, each of mean zero under the target."""
    loc, rate = values["loc"].double().cpu(), values["rate"].double().cpu()
    a = torch.as_tensor(stats.norm.ppf(stats.gamma.cdf(rate, 4, scale=0.5)))
    b = (loc - rate) * rate.sqrt()
    return torch.stack([a, b, a**2 - 1, b**2 - 1, a * b], -1)


def moments(draws, mean, variance):
    """`[..., 2]`, each of mean zero if `draws` have this mean and variance."""
    white = (draws - mean) / variance**0.5
    return torch.stack([white, white**2 - 1], -1)


def worst_z(errors):
    """The largest mean of independent rows `[N, ...]`, in standard errors."""
    return (errors.mean(0).abs() / errors.std(0) * len(errors) ** 0.5).max().item()


def chain_errors(values, expected):
    """One independent error for each chain of `[chain, draw, ...]`."""
    return values.double().mean(1).cpu() - torch.as_tensor(expected, dtype=torch.float64)


def assert_means(values, expected, *, most_error):
    """Check the mean of `[chain, draw, ...]`, and that the check was a sharp one."""
    errors = chain_errors(values, expected)
    assert worst_z(errors) < Z
    assert errors.std(0).max() / len(errors) ** 0.5 < most_error


def run(target, kernel, **options):
    sizes = {"num_chains": 64, "num_warmup": 100, "num_samples": 100}
    return mc.sample(target, kernel, seed=0, progress=False, **sizes | options)


def bind(name, count, fn=log_likelihood, dtype=torch.float64, device="cpu"):
    """An untuned kernel, its density, and a state of `count` exact draws."""
    target = make_target(fn, dtype, device)
    density = Density(target, target._space())
    kernel = bind_kernel(KERNELS[name](), density.traits)
    position = density.space.unconstrain({k: v.to(device) for k, v in exact_draws(count).items()})
    state = density(position, torch.ones_like(position[:, 0]), grad=kernel.needs_grad)
    kernel.setup(state)
    return kernel, density, state


@functools.cache
def tuning(name, dtype=torch.float64):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        kernel, density, state = bind(name, 16, dtype=dtype)
        sampler = Sampler(kernel, density, state, num_warmup=80)
        while sampler.warming_up:
            state, _ = sampler.step(state)
    return kernel


def tuned(name, count, fn=log_likelihood, dtype=torch.float64, device="cpu"):
    """As `bind`, with the tuning of a warm-up loaded."""
    kernel, density, state = bind(name, count, fn, dtype, device)
    kernel.load_state_dict(tuning(name, dtype).state_dict())
    return kernel, density, state
