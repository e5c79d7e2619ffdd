"""Cheap steps of one random-walk chain.

A kernel's step is some thirty tensor operations, which serve any number of chains. For one chain on
a small model they cost more than the model does. A random walk's increments do not depend on where
it is, so they can be drawn in bulk, and what is left of a step is one sum and one comparison.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchmc._kernels.random_walk import RandomWalk
from torchmc._mcmc.sampler import Sampler
from torchmc._pyro.density import PointDensity
from torchmc._state import State

_BULK_NUMBERS = 2**14
_MAX_STRIDE = 8


class QuickWalk:
    """Makes the steps of a `RandomWalk` that tune nothing.

    Those are all steps after warm-up, and a growing share of the later ones in it: by then the
    tuning only averages, and neighbouring states of a walk tell it much the same.
    """

    def __init__(self, sampler: Sampler, density: PointDensity) -> None:
        self.sampler, self.density = sampler, density
        self._planned: list[tuple[Tensor, float]] = []

    @staticmethod
    def suits(sampler: Sampler) -> bool:
        return type(sampler.kernel) is RandomWalk and not sampler.density.traits.noisy

    def step(self, state: State) -> tuple[State, bool]:
        """Return the next state, and whether the proposal was accepted."""
        sampler = self.sampler
        if not self._planned:
            if sampler.warming_up:
                state, info = sampler.step(state)
                self._plan(state, self._untuned_steps())
                return state, bool(info.accepted)
            self._plan(state, max(1, min(256, _BULK_NUMBERS // self.density.space.dim)))
        increment, log_uniform = self._planned.pop()
        position = state.position + increment
        with torch.no_grad():
            prior, likelihood = self.density.at(position)
        if sampler.warming_up:
            sampler.warmup_steps += 1
        if log_uniform < prior + likelihood - state.log_prior.item() - state.log_likelihood.item():
            return self.density.state(position, prior, likelihood, state.beta), True
        return state, False

    def _untuned_steps(self) -> int:
        sampler = self.sampler
        if not sampler.warming_up or getattr(sampler.adapter, "searching", False):
            return 0
        count = _MAX_STRIDE - 1
        if sampler.adapter is not None:
            count = min(count, sampler.warmup_steps // (50 + 20 * self.density.space.dim))
        # The last step of warm-up is left to the sampler, which then fixes the tuning.
        return min(count, sampler.num_warmup - sampler.warmup_steps - 1)

    def _plan(self, state: State, count: int) -> None:
        if count:
            kernel = self.sampler.kernel
            assert isinstance(kernel, RandomWalk)
            origin = replace(state, position=torch.zeros_like(state.position))
            increments = kernel.proposal(origin).sample(torch.Size([count]))
            log_uniforms = torch.rand(count, dtype=torch.float64).log().tolist()
            self._planned = list(zip(increments.unbind(), log_uniforms, strict=True))
