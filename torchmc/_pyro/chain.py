"""One chain under Pyro's driver."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchmc._kernels.base import Kernel
from torchmc._mcmc.sampler import Sampler
from torchmc._mcmc.start import start_at
from torchmc._pyro.space import ModelSpace
from torchmc._pyro.survey import Start
from torchmc._pyro.workers import Params
from torchmc._state import State
from torchmc._targets.density import Density

_START_TRIES = 100


class Chain:
    """Keeps the state of one chain, and converts it to and from Pyro's dict of parameters.

    That dict is unconstrained, except for a site whose support depends on others. The driver maps
    each site back on its own, so such a site is handed over already constrained.
    """

    def __init__(self, density: Density, kernel: Kernel, start: Start, num_warmup: int) -> None:
        assert isinstance(density.space, ModelSpace)
        self.density, self.space = density, density.space
        self.state = self._start(start, kernel.needs_grad)
        self.sampler = Sampler(kernel, density, self.state, num_warmup=num_warmup)
        self.divergences: list[int] = []
        self.num_steps = self.num_accepted = 0
        dtypes = {latent.dtype for latent in self.space.layout.latents.values()}
        self._dtype = torch.float64 if torch.float64 in dtypes else torch.float32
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

    def _convert(self) -> None:
        space = self.space
        # A copy, so that a hook that edits its values cannot reach the state.
        row = self.state.position[0].to(self._dtype, copy=True)
        self.params = {name: site.free(row) for name, site in space.sites.items()}
        if space.moving:
            values = space.moving_values(self.state.position[0])
            self.params.update({name: values[name].to(row) for name in space.moving})

    def move_to(self, params: Mapping[str, Tensor]) -> None:
        """Go to `params`, unless the chain is there: a noisy estimate must never be redrawn."""
        ours, space = self.params, self.space
        if params.keys() != ours.keys():
            raise ValueError(f"params has the names {sorted(params)}; expected {sorted(ours)}.")
        if all(params[k] is v or torch.equal(params[k].to(v), v) for k, v in ours.items()):
            return
        position = space.join({name: value.detach() for name, value in params.items()})[None]
        if space.moving:
            values = space.constrain(position) | {k: params[k][None] for k in space.moving}
            position = space.unconstrain(values)
        self.state = start_at(self.density, position, grad=self.sampler.kernel.needs_grad)
        self._convert()

    def step(self) -> None:
        """Advance `params` by one step."""
        sampler, warming_up = self.sampler, self.sampler.warming_up
        old = self.state
        self.state, info = sampler.step(old)
        if not torch.equal(self.state.position, old.position):
            self._convert()
        self.density.raise_on_infinite()
        if warming_up and not sampler.warming_up:
            self.num_steps = self.num_accepted = 0
            return
        if not warming_up and info.diverged is not None and info.diverged:
            self.divergences.append(self.num_steps)
        self.num_steps += 1
        self.num_accepted += bool(info.accepted)

    @property
    def acceptance_rate(self) -> float:
        """So far in this phase; NaN before its first step."""
        return self.num_accepted / self.num_steps if self.num_steps else math.nan


class Draws:
    """The draws of one chain, in a buffer that doubles as it fills."""

    def __init__(self, like: Params, transforms: Mapping[str, Callable[..., Any]]) -> None:
        self._shapes = {name: value.shape for name, value in like.items()}
        self._transforms = dict(transforms)
        row = torch.cat([value.reshape(-1) for value in like.values()])
        self._rows, self._count = row.new_empty(64, len(row)), 0

    def append(self, params: Params) -> None:
        if self._count == len(self._rows):
            self._rows = torch.cat([self._rows, torch.empty_like(self._rows)])
        torch.cat([params[name].reshape(-1) for name in self._shapes], out=self._rows[self._count])
        self._count += 1

    def constrained(self) -> Params:
        """`[draw, ...]` for each site."""
        sizes = [shape.numel() for shape in self._shapes.values()]
        parts = self._rows[: self._count].clone().split(sizes, dim=1)
        return {
            name: self._transforms[name].inv(part.reshape(self._count, *shape))
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }
