"""One chain under Pyro's driver."""

import math
from collections import deque
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchmc._core.state import State
from torchmc._kernels.base import Kernel
from torchmc._mcmc.sampler import Sampler
from torchmc._mcmc.start import start_at
from torchmc._pyro.density import PointDensity
from torchmc._pyro.survey import Start
from torchmc._pyro.walk import QuickWalk
from torchmc._results.border import border_warnings
from torchmc._spaces.precision import FEWEST_POINTS, NUM_DRAWS, coarse_posterior, coarse_priors
from torchmc._spaces.space import by_name
from torchmc._targets.costly import CostlyTarget

_START_TRIES = 100


class Chain:
    """Keeps the state of one chain, and converts it to and from Pyro's dict of parameters.

    That dict is unconstrained, except for a site that is periodic or whose support depends on
    others. The driver maps each site back in one fixed way, so those are handed over constrained.
    """

    @torch.no_grad()
    def __init__(self, density: Any, kernel: Kernel, start: Start, num_warmup: int) -> None:
        self.density, self.space = density, density.space
        self.state = self._start(start, kernel.needs_grad)
        self.sampler = Sampler(kernel, density, self.state, num_warmup=num_warmup)
        quick = isinstance(density, PointDensity) and QuickWalk.suits(self.sampler)
        self._walk = QuickWalk(self.sampler, density) if quick else None
        self.divergences: list[int] = []
        self._recent: deque[Tensor] = deque(maxlen=NUM_DRAWS)
        self.num_steps = self.num_accepted = self.longest_stay = self._stay = 0
        self._convert()
        self.initial_params = dict(self.params)

    def _start(self, start: Start, grad: bool) -> State:
        space, position = self.space, self.space.first[None]
        fixed = set(start.values) == set(space.sites) and not space.noisy
        for _ in range(0 if fixed else _START_TRIES - 1):
            state = self.density(position, position.new_ones(1), grad=grad)
            self.density.raise_on_infinite()
            if state.log_prob > -math.inf:
                return state
            position = space.draw_start(start)[None]
        return start_at(self.density, position, grad=grad)

    @cached_property
    def _dtype(self) -> torch.dtype:
        dtypes = {latent.dtype for latent in self.space.layout.latents.values()}
        return torch.float64 if torch.float64 in dtypes else torch.float32

    def _convert(self) -> None:
        space = self.space
        # A copy, so that a hook that edits its values cannot reach the state.
        row = self._row = self.state.position[0].to(self._dtype, copy=True)
        self._version = row._version
        self.params = space.views(row)
        if space.unmapped:
            values = space.constrain(self.state.position[0])
            self.params.update({name: values[name].to(row) for name in space.unmapped})

    def move_to(self, params: Mapping[str, Tensor]) -> None:
        """Go to `params`, unless the chain is there: a noisy estimate must never be redrawn."""
        if self._row._version != self._version:
            self._convert()
        ours = self.params
        if params.keys() != ours.keys():
            raise ValueError(f"params has the names {sorted(params)}; expected {sorted(ours)}.")
        if not all(params[k] is v or torch.equal(params[k].to(v), v) for k, v in ours.items()):
            self._restart(params)

    @torch.no_grad()
    def _restart(self, params: Mapping[str, Tensor]) -> None:
        space = self.space
        position = space.join(params)[None]
        if space.unmapped:
            values = space.constrain(position) | {k: params[k][None] for k in space.unmapped}
            position = space.unconstrain(values)
        self.state = start_at(self.density, position, grad=self.sampler.kernel.needs_grad)
        self._convert()

    def step(self) -> None:
        """Advance `params` by one step."""
        old, warming_up = self.state, self.sampler.warming_up
        if self._walk is not None:
            self.state, accepted = self._walk.step(old)
        else:
            self.state, info = self.sampler.step(old)
            accepted = bool(info.accepted)
            if not warming_up and info.diverged is not None and info.diverged:
                self.divergences.append(self.num_steps)
        if self.state is not old and not torch.equal(self.state.position, old.position):
            self._convert()
        self.density.raise_on_infinite()
        self.num_steps += 1
        self.num_accepted += accepted
        if not warming_up:
            if accepted:
                self._recent.append(self.state.position)
            self._stay = 0 if accepted else self._stay + 1
            self.longest_stay = max(self.longest_stay, self._stay)
        elif not self.sampler.warming_up:
            self.num_steps = self.num_accepted = 0

    @torch.no_grad()
    def precision_warnings(self) -> list[str]:
        """A message if float32 is too coarse for a prior, or for the latest draws."""
        space = self.space
        messages = coarse_priors(space.stated)
        if messages or len(self._recent) < FEWEST_POINTS:
            return messages
        return coarse_posterior(space, by_name(space.constrain(torch.cat(list(self._recent)))))

    @torch.no_grad()
    def failure_warnings(self) -> list[str]:
        """A message if the model's failures border on the latest draws."""
        if not (self._recent and isinstance(self.density.target, CostlyTarget)):
            return []
        positions = torch.cat(list(self._recent))
        draws, weights = self.space.constrain(positions), torch.ones_like(positions[:, 0])
        return list(border_warnings(self.density, draws, weights))

    @property
    def acceptance_rate(self) -> float:
        """So far in this phase; NaN before its first step."""
        return self.num_accepted / self.num_steps if self.num_steps else math.nan
