"""Choosing Kameleon's points and scale."""

from typing import Any

import torch
from torch import Tensor

from torchmc._adapt.base import Adapter, Phase
from torchmc._adapt.walk import WalkAdapter
from torchmc._state import Evaluate, Info, State, shift_ratio
from torchmc.surrogates._points import spread

# The fractions of warm-up at which the points are renewed. The rest settles the scale.
_REFITS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


class KameleonAdapter(WalkAdapter):
    """Adaptive Metropolis, beside a reservoir of past states that becomes the kernel's points.

    Args:
        fixed: Whether the user gave the points, so that only the scale is left to tune.
        noisy: Whether the target's values are estimates.
    """

    reservoir: Tensor
    noise_bias: float
    num_seen: int
    num_refits: int
    num_followed: int

    def __init__(self, *, fixed: bool, noisy: bool) -> None:
        super().__init__(dense=True, noisy=noisy)
        self.fixed = fixed

    def setup(self, kernel: Any, state: State) -> None:
        super().setup(kernel, state)
        reservoir = state.position[:1].repeat(kernel.num_points, 1)
        self._keep(reservoir=reservoir, noise_bias=0.0, num_seen=0, num_refits=0, num_followed=0)

    def step(
        self, kernel: Any, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        self.noise_bias = phase.noise_bias
        if self.fixed:
            return Adapter.step(self, kernel, state, evaluate, phase)
        new, info = super().step(kernel, state, evaluate, phase)
        if not self.searching:
            self._remember(new.position)
            due = sum(phase.progress >= start for start in _REFITS)
            if due > self.num_refits:
                self.num_refits = due
                kernel._set_points(self.reservoir)
                self.control.count = min(self.control.count, 100)
        return new, info

    def update(self, kernel: Any, old: State, new: State, info: Info) -> None:
        if kernel._given_scale is None or not len(kernel._centers):
            super().update(kernel, old, new, info)

    def refit(self, kernel: Any, population: State) -> None:
        super().refit(kernel, population)
        if not self.fixed:
            points = population.position
            kernel._set_points(points[spread(len(points), kernel.num_points, points.device)])

    def follow(self, kernel: Any, old: State, new: State, info: Info) -> None:
        self.update(kernel, old, new, shift_ratio(info, self.noise_bias))
        if self.fixed:
            return
        self._remember(new.position)
        self.num_followed += 1
        self.moments.update(new.position, 2 / (self.num_seen + 30 + 10 * len(kernel.scale_tril)))
        if torch.rand(()) < 0.1 * self.num_followed**-0.25:
            self._set_shape(kernel, self.moments.covariance)
            kernel._set_points(self.reservoir)

    def _remember(self, position: Tensor) -> None:
        """Replace slots at a rate that weights step t by t, and so forgets the start."""
        self.num_seen += 1
        slots = self.reservoir
        replaced = torch.rand_like(slots[:, :1]) < 2 / (self.num_seen + 1)
        chains = torch.randint(len(position), (len(slots),), device=slots.device)
        self.reservoir = torch.where(replaced, position[chains], slots)
