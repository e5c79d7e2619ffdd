"""Hamiltonian Monte Carlo with the target's own gradient."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch import distributions as dist

from torchmc._core.checks import check_int
from torchmc._core.state import Evaluate, Info, State
from torchmc._core.stateful import keys
from torchmc._kernels.base import Adapter, Phase
from torchmc._kernels.gradient import AVERAGE_FROM, GradientAdapter, GradientKernel
from torchmc._kernels.metropolis import Move, metropolis
from torchmc._learn.metric import apply, apply_transposed
from torchmc._targets.density import gradient_of

# An error in the energy beyond this marks a trajectory as divergent.
_DIVERGENCE = 1000.0
# The squared jump grows as time^2 in free flight and as time^1 in diffusion. On a Gaussian its
# exponent falls to about this value soon after a quarter period, when draws are independent.
_EXPONENT = 1.2
_QUARTER_PERIOD = math.pi / 2


@dataclass(frozen=True)
class TrajectoryInfo(Info):
    """`heading` `[C, D]` is the whitened move that one more leapfrog step would make."""

    heading: Tensor | None = None


class HMC(GradientKernel):
    """Hamiltonian Monte Carlo, tuned across chains.

    A step draws a momentum `p ~ N(0, I)`, takes `num_steps` leapfrog steps and accepts the end
    point with probability `min(1, exp(-change in energy))`. Every chain takes the same number of
    steps, so all advance in one tensor; each draws its own step size, from 0.5 to 1.5 times
    `step_size`, so that no trajectory keeps returning to its start. One in twenty is smaller still,
    which lets a chain leave a stiff region. A trajectory whose energy rises by more than 1,000 is
    reported as divergent.

    Args:
        step_size: The typical leapfrog step. By default warm-up tunes it.
        num_steps: Leapfrog steps, and so evaluations, per draw. By default warm-up tunes it.
        mass: "diagonal" or "dense", both learned in warm-up, or "identity". "auto" is dense up to
            100 dimensions and diagonal beyond, or the identity if `step_size` is given.
        target_accept: The acceptance rate to which the step size is tuned. Raise it to be rid of
            divergences.
        max_steps: The limit on a tuned `num_steps`.

    Example:
        >>> chains = sample(lambda x: -x.square().sum(1), HMC(), init=[0.0, 0.0])
    """

    _keys = keys("num_steps")
    _pieces = ("_launch", "_leapfrog", "_land")
    num_steps: int

    def __init__(
        self,
        *,
        step_size: float | None = None,
        num_steps: int | None = None,
        mass: str = "auto",
        target_accept: float = 0.8,
        max_steps: int = 256,
    ) -> None:
        super().__init__(step_size, mass, target_accept)
        self._num_steps = None if num_steps is None else check_int("num_steps", num_steps)
        self.max_steps = check_int("max_steps", max_steps)
        self._keep(num_steps=self._num_steps or 1)

    def proposal(self, state: State) -> dist.Distribution:
        """The distribution of the whitened momentum; an end point has no density of its own."""
        zeros = torch.zeros_like(state.position)
        momentum = dist.Normal(zeros, torch.ones_like(zeros), validate_args=False)
        return dist.Independent(momentum, 1, validate_args=False)

    def step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        position, momentum, step, kinetic = self._launch(state)
        for _ in range(self.num_steps - 1):
            position, momentum = self._leapfrog(position, momentum, step, state.beta, evaluate)
        new, info, heading = self._land(state, position, momentum, step, kinetic, evaluate)
        return new, TrajectoryInfo(**vars(info), heading=heading)

    def _launch(self, state: State) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Draw momenta and step sizes, kick by half a step and drift by a whole one."""
        jitter = torch.rand_like(state.beta)[:, None]
        # torch draws single-precision normals several times faster, and 1e-7 is accurate enough.
        momentum = torch.randn_like(state.position, dtype=torch.float32).to(state.position)
        step = self.step_size * torch.minimum(0.5 + jitter, 10 * jitter)
        kinetic = 0.5 * momentum.square().sum(1)
        momentum = self._kick(momentum, 0.5 * step, state.grad)
        return self._drift(state.position, step, momentum), momentum, step, kinetic

    def _leapfrog(
        self, position: Tensor, momentum: Tensor, step: Tensor, beta: Tensor, evaluate: Evaluate
    ) -> tuple[Tensor, Tensor]:
        momentum = self._kick(momentum, step, gradient_of(evaluate, position, beta))
        return self._drift(position, step, momentum), momentum

    def _land(
        self,
        state: State,
        position: Tensor,
        momentum: Tensor,
        step: Tensor,
        kinetic: Tensor,
        evaluate: Evaluate,
    ) -> tuple[State, Info, Tensor]:
        """Kick by the last half step, and accept or reject."""
        proposed = evaluate(position, state.beta, grad=True)
        momentum = self._kick(momentum, 0.5 * step, proposed.grad)
        correction = kinetic - 0.5 * momentum.square().sum(1)
        diverged = ~(proposed.log_prob - state.log_prob + correction > -_DIVERGENCE)
        return *metropolis(state, Move(proposed, correction, diverged)), step * momentum

    def _kick(self, momentum: Tensor, step: Tensor, grad: Tensor) -> Tensor:
        return momentum.addcmul(step, apply_transposed(self.factor, grad))

    def _drift(self, position: Tensor, step: Tensor, momentum: Tensor) -> Tensor:
        return position.addcmul(step, apply(self.factor, momentum))

    def _adapter(self) -> Adapter | None:
        tuning = self._tuning()
        if self._num_steps is None:
            return TrajectoryAdapter(**tuning)
        return GradientAdapter(**tuning) if any(tuning.values()) else None

    def _cost(self) -> int:
        return self.num_steps

    def _suggest_chains(self, dim: int, max_evaluations: int | None) -> int:
        # Autograd's overhead is paid per batch, so on a small model more chains are nearly free.
        return 32 if max_evaluations is None and dim <= 100 else 4

    def _suggest_warmup(self, dim: int, num_chains: int, max_evaluations: int | None) -> int:
        steps = max(200, min(1000, 8000 // num_chains))
        if max_evaluations is None:
            return steps
        return min(steps, max_evaluations // (16 * num_chains))


class TrajectoryAdapter(GradientAdapter[HMC]):
    """Also tunes `num_steps`: trajectories lengthen for as long as they still get somewhere.

    The exponent `d log E[jump^2] / d log duration` is estimated from all chains, once for the
    whole jump and once along the widest direction of the draws, which would otherwise be lost
    among many narrow ones. The larger of the two is steered to a fixed value.
    """

    _keys = keys("age duration durations centre widest jumps")
    age: int
    duration: float
    durations: list[float]
    centre: Tensor
    widest: Tensor
    jumps: Tensor

    def setup(self, kernel: HMC, state: State) -> None:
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
        self, kernel: HMC, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        new, info = super().step(kernel, state, evaluate, phase)
        if phase.progress >= AVERAGE_FROM:
            self.durations.append(self.duration)
        return new, info

    def update(self, kernel: HMC, old: State, new: State, info: Info) -> None:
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

    def finish(self, kernel: HMC, state: State) -> None:
        super().finish(kernel, state)
        if self.durations:
            self.duration = sum(self.durations) / len(self.durations)
        self._set_steps(kernel)

    def _rescaled(self, kernel: HMC, stretch: Tensor) -> None:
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

    def _set_steps(self, kernel: HMC) -> None:
        step_size = kernel.step_size.item()
        # Early on the step is tiny for want of a good factor, and long trajectories are wasted.
        most = min(kernel.max_steps, 2 + self.count // 2)
        # A learned factor leaves no direction narrower than a standard normal.
        least = _QUARTER_PERIOD if self.learn_factor else 0.5 * step_size
        # A duration that cannot be realised gets no feedback, and would drift without end.
        self.duration = min(max(self.duration, least), max(3.0, 1.5 * most * step_size))
        kernel.num_steps = max(1, min(most, math.ceil(self.duration / step_size - 0.15)))
