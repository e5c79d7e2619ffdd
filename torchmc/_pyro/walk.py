"""Cheap steps of one random-walk chain.

A kernel's step is some thirty tensor operations, which serve any number of chains. For one chain on
a small model they cost more than the model does. A random walk's increments do not depend on where
it is, so they can be drawn in bulk, and what is left of a step is one sum and one comparison.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchmc._core.state import Info, State, take
from torchmc._kernels.base import Phase
from torchmc._kernels.random_walk import RandomWalk
from torchmc._kernels.walk import WalkAdapter
from torchmc._mcmc.sampler import Sampler
from torchmc._pyro.density import PointDensity

_BULK_NUMBERS = 2**14
_MAX_BLOCK = 24


class QuickWalk:
    """Makes the steps of a `RandomWalk` in blocks, within which its tuning is fixed.

    In warm-up the adapter learns from each block at once, as if its steps were so many chains.
    """

    def __init__(self, sampler: Sampler, density: PointDensity) -> None:
        self.sampler, self.density = sampler, density
        self._planned: list[tuple[Tensor, float]] = []
        self._walked: list[tuple[Tensor, float]] = []
        self._num_blocks = self._paid_ahead = 0

    @staticmethod
    def suits(sampler: Sampler) -> bool:
        plain = sampler.seams is None and not sampler.density.traits.noisy
        return plain and type(sampler.kernel) is RandomWalk

    def step(self, state: State) -> tuple[State, bool]:
        """Return the next state, and whether the proposal was accepted."""
        sampler = self.sampler
        if self._paid_ahead:
            self._paid_ahead -= 1
            return state, False
        if not (self._planned or self._plan(state)):
            if getattr(sampler.adapter, "stage", None) == "ascent":
                return self._climb(state)
            state, info = sampler.step(state)
            return state, bool(info.accepted)
        increment, log_uniform = self._planned.pop()
        position = state.position + increment
        with torch.no_grad():
            prior, likelihood = self.density.at(position)
        log_ratio = prior + likelihood - state.log_prior.item() - state.log_likelihood.item()
        accepted = log_uniform < log_ratio
        if accepted:
            state = self.density.state(position, prior, likelihood, state.beta)
        if sampler.warming_up:
            sampler.warmup_steps += 1
            self._walked.append((state.position, log_ratio))
            if not self._planned:
                self._tune(state)
        return state, accepted

    def _climb(self, state: State) -> tuple[State, bool]:
        """Make several steps' evaluations of the ascent at once, on copies of the chain."""
        sampler = self.sampler
        count = max(1, min(_MAX_BLOCK, sampler.num_warmup // 2 - sampler.warmup_steps))
        self._paid_ahead = count - 1
        sampler.warmup_steps += count - 1
        first = torch.zeros(count, dtype=torch.long, device=state.beta.device)
        copies, info = sampler.step(take(state, first))
        return take(copies, first[:1]), bool(info.accepted[0])

    def _plan(self, state: State) -> bool:
        """Draw the next block, unless the next step is one that the sampler must make."""
        sampler, kernel = self.sampler, self.sampler.kernel
        assert isinstance(kernel, RandomWalk)
        count = max(1, min(256, _BULK_NUMBERS // self.density.space.dim))
        if sampler.warming_up:
            # Blocks start short, while the step may still be far off. The last step of warm-up is
            # left to the sampler, which then fixes the tuning.
            left = sampler.num_warmup - sampler.warmup_steps - 1
            if not left or getattr(sampler.adapter, "searching", False):
                return False
            self._num_blocks += 1
            count = min(count, left, _MAX_BLOCK, math.ceil(self._num_blocks / 2))
        origin = replace(state, position=torch.zeros_like(state.position))
        increments = kernel.proposal(origin).sample(torch.Size([count]))
        log_uniforms = torch.rand(count, dtype=torch.float64).log().tolist()
        self._planned = list(zip(increments.unbind(), log_uniforms, strict=True))
        return True

    def _tune(self, state: State) -> None:
        sampler, adapter = self.sampler, self.sampler.adapter
        positions, log_ratios = zip(*self._walked, strict=True)
        self._walked = []
        if isinstance(adapter, WalkAdapter):
            # It reads only the positions and the ratios.
            block = replace(state, position=torch.cat(positions))
            log_ratio = state.beta.new_tensor(log_ratios)
            adapter.update(sampler.kernel, block, block, Info(log_ratio > 0, log_ratio, block))
            phase = Phase(sampler.warmup_steps / sampler.num_warmup, sampler.num_warmup)
            adapter._track_covariance(sampler.kernel, block, phase)
