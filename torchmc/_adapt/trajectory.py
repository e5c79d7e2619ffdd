"""Warm-up of the length of a Hamiltonian trajectory."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmc._adapt.base import Phase
from torchmc._adapt.gradient import AVERAGE_FROM, GradientAdapter
from torchmc._state import Evaluate, Info, State

# The squared jump grows as time^2 in free flight and as time^1 in diffusion. On a Gaussian its
# exponent falls to about this value soon after a quarter period, when draws are independent.
_EXPONENT = 1.2
_QUARTER_PERIOD = math.pi / 2


@dataclass(frozen=True)
class TrajectoryInfo(Info):
    """`heading` `[C, D]` is the whitened move that one more leapfrog step would make."""

    heading: Tensor | None = None


class TrajectoryAdapter(GradientAdapter):
    """Also tunes `num_steps`: trajectories lengthen for as long as they still get somewhere.

    The exponent `d log E[jump^2] / d log duration` is estimated from all chains, once for the
    whole jump and once along the widest direction of the draws, which would otherwise be lost
    among many narrow ones. The larger of the two is steered to a fixed value.
    """

    age: int
    duration: float
    durations: list[float]
    centre: Tensor
    widest: Tensor
    jumps: Tensor

    def setup(self, kernel: Any, state: State) -> None:
        super().setup(kernel, state)
        position = state.position.double()
        self._keep(
            age=0,
            duration=_QUARTER_PERIOD,
            durations=[],
            centre=position.mean(0),
            widest=torch.randn_like(position[0]),
            jumps=position.new_zeros(2, 2),
        )

    def step(
        self, kernel: Any, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        new, info = super().step(kernel, state, evaluate, phase)
        if phase.progress >= AVERAGE_FROM:
            self.durations.append(self.duration)
        return new, info

    def update(self, kernel: Any, old: State, new: State, info: Info) -> None:
        super().update(kernel, old, new, info)
        assert isinstance(info, TrajectoryInfo) and info.heading is not None
        self.age += 1
        gain = min(0.3, len(new.position) ** 0.3 / (self.age + 10) ** 0.7)
        direction = self._track_widest(new.position.double())
        jump = self.metric.whiten(info.proposed.position - old.position)
        pair = torch.stack([jump, 2 * kernel.num_steps * info.heading.double()])
        terms = torch.stack([(pair * jump).sum(2), (pair @ direction) * (jump @ direction)])
        self.jumps.lerp_((terms * info.accept_prob).nan_to_num(0.0, 0.0, 0.0).mean(2), 2 * gain)
        exponents = [slope / size for size, slope in self.jumps.tolist() if size > 0]
        if exponents:
            self.duration *= math.exp(gain * max(-1.0, min(1.0, max(exponents) - _EXPONENT)))
        # Beyond half a period of the widest direction the exponent is mostly noise.
        self.duration = min(self.duration, math.pi * max(1.0, self.widest.norm().item()) ** 0.5)
        self._set_steps(kernel)

    def finish(self, kernel: Any, state: State) -> None:
        super().finish(kernel, state)
        if self.durations:
            self.duration = sum(self.durations) / len(self.durations)
        self._set_steps(kernel)

    def _rescaled(self, kernel: Any, stretch: Tensor) -> None:
        super()._rescaled(kernel, stretch)
        if (growth := stretch.max().item()) > 1.5:
            self.age, self.duration = 0, max(_QUARTER_PERIOD, self.duration / growth)
        self._set_steps(kernel)

    def _track_widest(self, position: Tensor) -> Tensor:
        """One step of a running power iteration on the covariance of the whitened draws."""
        gain = 4 / (self.age + 3)
        self.centre.lerp_(position.mean(0), gain)
        white = self.metric.whiten(position - self.centre)
        direction = torch.nn.functional.normalize(self.widest, dim=0, eps=1e-300)
        self.widest.lerp_((white @ direction) @ white / len(white), gain)
        return direction

    def _set_steps(self, kernel: Any) -> None:
        step_size = kernel.step_size.item()
        # Early on the step is tiny for want of a good factor, and long trajectories are wasted.
        most = min(kernel.max_steps, 2 + self.count // 2)
        # A learned factor leaves no direction narrower than a standard normal.
        least = _QUARTER_PERIOD if self.learn_factor else 0.5 * step_size
        # A duration that cannot be realised gets no feedback, and would drift without end.
        self.duration = min(max(self.duration, least), max(3.0, 1.5 * most * step_size))
        kernel.num_steps = max(1, min(most, math.ceil(self.duration / step_size - 0.15)))
