"""What MALA and HMC share: a step size and a mass matrix, and their warm-up."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from torchmc._core.checks import check_choice, check_fraction, check_memory, check_positive
from torchmc._core.state import (
    CONTEXT,
    LIKELIHOOD_GRAD,
    PRIOR_GRAD,
    Evaluate,
    Info,
    State,
    map_state,
    take,
)
from torchmc._core.stateful import keys
from torchmc._kernels.base import Adapter, Phase
from torchmc._kernels.metropolis import MetropolisHastings
from torchmc._learn.metric import Metric
from torchmc._learn.scale import AcceptanceControl
from torchmc._learn.scale_search import guess_scales
from torchmc._learn.stragglers import regroup

_DENSE_UP_TO = 100
# Fractions of warm-up: the last window of the metric, and the start of the final averages.
_LAST_WINDOW = (0.45, 0.8)
AVERAGE_FROM = 0.86
_PATIENCE = 20
# For this fraction of warm-up each chain climbs by itself, into whatever mode is nearest.
_OWN_CLIMB = 0.2


class GradientKernel(MetropolisHastings):
    """A kernel that follows the gradient in whitened coordinates `z`, where `x = factor @ z`.

    Attributes:
        step_size: `[]`, in whitened coordinates.
        factor: `[D, D]`, or `[D]` if diagonal. The inverse mass matrix is `factor @ factor.T`.
    """

    _keys = keys("step_size factor")
    needs_grad = True
    _fixed_shapes = True
    step_size: Tensor
    factor: Tensor

    def __init__(self, step_size: float | None, mass: str, target_accept: float) -> None:
        super().__init__()
        self._step_size = None if step_size is None else check_positive("step_size", step_size)
        self.target_accept = check_fraction("target_accept", target_accept)
        self.mass = check_choice("mass", mass, ("auto", "diagonal", "dense", "identity"))
        if mass == "auto" and step_size is not None:
            self.mass = "identity"

    def setup(self, state: State) -> None:
        if CONTEXT not in state.extras and self._adapter() is None:
            require_gradient(self, state)
        position = state.position
        dim = position.shape[1]
        factor = torch.ones_like(position[0]) if self.mass == "identity" else guess_scales(position)
        if self.mass == "dense" or (self.mass == "auto" and dim <= _DENSE_UP_TO):
            remedy = "Pass mass='diagonal'."
            check_memory("Tuning a dense mass matrix", 128 * dim * dim, position.device, remedy)
            factor = factor.diag()
        step_size = self._step_size or 0.5 * dim**-0.25
        self._keep(step_size=position.new_full((), step_size), factor=factor)

    def _tuning(self) -> dict:
        """The arguments of this kernel's adapter."""
        return {
            "target_accept": self.target_accept if self._step_size is None else None,
            "learn_factor": self.mass != "identity",
        }


def require_gradient(kernel: GradientKernel, state: State) -> None:
    """Refuse a likelihood that differs between the rows of `state`, yet has no slope at any."""
    if LIKELIHOOD_GRAD not in state.extras or state.position.is_meta:
        return
    values = state.log_likelihood[state.log_likelihood.isfinite()]
    if not state.extras[LIKELIHOOD_GRAD].any() and not values.allclose(values[:1]):
        raise ValueError(
            f"{type(kernel).__name__} follows the target's gradient, and this target has no "
            "gradient: its value changes, but autograd finds no slope, as after detach() or a "
            "call to NumPy. Use KernelHMC, which learns a gradient from the target's values."
        )


G = TypeVar("G", bound=GradientKernel)


class GradientAdapter(Adapter[G]):
    """Tunes a kernel's `step_size` and `factor`, pooling all chains.

    The factor is refitted on windows that grow by a third each time. The last fifth of warm-up
    tunes the step size alone.

    Args:
        target_accept: The acceptance rate to aim for; None keeps the step size.
        learn_factor: Whether to tune the factor.
    """

    _keys = keys("count window hurry settled log_steps stay control metric")
    count: int
    window: int
    hurry: bool
    settled: bool
    log_steps: list[float]
    stay: Tensor

    def __init__(self, *, target_accept: float | None, learn_factor: bool) -> None:
        super().__init__()
        self.control = None if target_accept is None else AcceptanceControl(target_accept)
        self.learn_factor = learn_factor
        self._keep(count=0, window=0, hurry=False, settled=not learn_factor, log_steps=[])

    def setup(self, kernel: G, state: State) -> None:
        self.metric = Metric(kernel.factor)
        self._keep(stay=torch.zeros_like(state.beta, dtype=torch.long))

    def step(self, kernel: G, state: State, evaluate: Evaluate, phase: Phase) -> tuple[State, Info]:
        new, info = super().step(kernel, state, evaluate, phase)
        if self.count == 1:
            pair = map_state(lambda old, new: torch.cat([old[:1], new[:1]]), state, info.proposed)
            require_gradient(kernel, pair)
        self.stay = torch.where(info.accepted, 0, self.stay + 1)
        if phase.progress >= AVERAGE_FROM:
            self.log_steps.append(math.log(kernel.step_size))
        if phase.progress < _LAST_WINDOW[0] and self.count % 5 == 0:
            new = self._rescue(new)
            new = regroup(new) if phase.progress > _OWN_CLIMB else new
        if not self.settled:
            self.metric.add(new.position, new.grad)
            self.window += 1
            self.settled = phase.progress >= _LAST_WINDOW[1]
            full = self.window >= self.count // 4 and phase.progress < _LAST_WINDOW[0]
            enough = self.window >= 2 and self.metric.count >= 8
            if self.settled or (enough and (full or self.hurry)):
                self._set_factor(kernel)
        return new, info

    def update(self, kernel: G, old: State, new: State, info: Info) -> None:
        self.count += 1
        if self.control is not None:
            kernel.step_size.mul_(self.control.factor(info.accept_prob)).clamp_(1e-30, 1e30)

    def refit(self, kernel: G, population: State) -> None:
        if CONTEXT not in population.extras:
            require_gradient(kernel, population)
        if self.learn_factor:
            grad = population.grad if PRIOR_GRAD in population.extras else None
            self.metric.add(population.position, grad)
            self._set_factor(kernel)

    def finish(self, kernel: G, state: State) -> None:
        if self.control is not None and self.log_steps:
            kernel.step_size.fill_(math.exp(sum(self.log_steps) / len(self.log_steps)))

    def _set_factor(self, kernel: G) -> None:
        stretch = self.metric.refit()
        kernel.factor.copy_(self.metric.factor)
        # While the factor is still far off, a longer window would be wasted.
        self.window, self.hurry = 0, stretch.max().item() > 5
        self._rescaled(kernel, stretch)

    def _rescaled(self, kernel: G, stretch: Tensor) -> None:
        """Carry the tuning over to a factor whose principal axes grew by `stretch` `[D]`."""
        if self.control is None:
            return
        # The narrowest axes held the step back. Once they are rescaled it can grow to match.
        relief = stretch.pow(-4).mean().pow(0.25).item()
        step_size = kernel.step_size.item()
        kernel.step_size.fill_(min(step_size * relief, max(step_size, 1.0)))
        if abs(math.log(relief)) > 0.2:
            self.control.count = 0

    def _rescue(self, state: State) -> State:
        """Move chains that the shared step size has stranded onto copies of the others."""
        stuck = self.stay >= _PATIENCE
        if stuck.any() and not stuck.all():
            donors = torch.multinomial((~stuck).double(), len(stuck), replacement=True)
            own = torch.arange(len(stuck), device=stuck.device)
            state = take(state, torch.where(stuck, donors, own))
        return state
