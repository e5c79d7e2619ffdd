"""The MCMC driver."""

from typing import Any

import torch
from tqdm.auto import tqdm

from torchmc._kernels.base import Kernel
from torchmc._mcmc.sampler import Sampler, bind_kernel
from torchmc._mcmc.start import start_from_prior, start_near
from torchmc._results.chains import Chains
from torchmc._rng import seeded
from torchmc._targets.density import Density
from torchmc._targets.target import as_target


def sample(
    target: Any,
    kernel: Kernel | None = None,
    *,
    init: Any = None,
    num_samples: int | None = None,
    num_warmup: int | None = None,
    num_chains: int | None = None,
    max_evaluations: int | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Chains:
    """Draw from `target` by MCMC."""
    target = as_target(target)
    space = target._space(init)
    density = Density(target, space)
    kernel = bind_kernel(kernel, density.traits)
    num_chains = num_chains or kernel._suggest_chains(space.dim, max_evaluations)
    flexible = num_warmup is None
    if num_warmup is None:
        num_warmup = kernel._suggest_warmup(space.dim, num_chains, max_evaluations)
    grad = kernel.needs_grad
    with seeded(seed, space.device):
        if init is None:
            state = start_from_prior(
                density, num_chains, grad=grad, max_evaluations=max_evaluations
            )
        else:
            state = start_near(density, space.read("init", init), num_chains, grad=grad)
        sampler = Sampler(
            kernel,
            density,
            state,
            num_warmup=num_warmup,
            flexible=flexible,
            warmup_evaluations=max_evaluations and max_evaluations // 2,
        )
        while sampler.warming_up:
            state, _ = sampler.step(state)
        if max_evaluations is not None:
            left = max_evaluations - density.tally.num_evaluations
            affordable = left // (num_chains * kernel._cost())
            num_samples = min(num_samples or affordable, affordable)
        positions, accepted = [], []
        for _ in tqdm(range(num_samples or 1000), disable=not progress):
            state, info = sampler.step(state)
            positions.append(state.position)
            accepted.append(info.accepted)
        density.raise_on_infinite()
    return Chains(
        space.constrain(torch.stack(positions, 1)),
        torch.stack(accepted, 1),
        density.tally.num_evaluations,
        kernel,
    )
