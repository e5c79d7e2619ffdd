"""A kernel with its adapter: the part of a run that `sample` and the Pyro bridge share."""

import copy
import math

import torch

from torchmc._core.state import Evaluate, Info, State, select
from torchmc._core.stateful import Stateful, keys
from torchmc._core.threads import threads_for
from torchmc._kernels.base import Kernel, Phase
from torchmc._kernels.kernel_hmc import KernelHMC
from torchmc._kernels.kernel_hmc.frontier import Frontier
from torchmc._kernels.kernel_hmc.scoreboard import MixtureInfo
from torchmc._kernels.metropolis import Move, metropolis, with_threshold
from torchmc._learn.leash import Leash
from torchmc._learn.modes import ModeSearch
from torchmc._learn.noise import NoiseGauge
from torchmc._learn.survey import Survey
from torchmc._mcmc.compiled import Compiler
from torchmc._mcmc.seams import Seams, turned, turned_state
from torchmc._targets.density import Density, Traits

# The sd of a log likelihood's estimate beyond which chains begin to stick.
MAX_NOISE = 1.8
# The survey starts when this share of warm-up is over, and may take as many steps as this share.
_SURVEY_FROM, _SURVEY_SHARE = 0.55, 0.2
# The search for modes may take this share of a warm-up of fixed length, or add this to any other.
_SEARCH_SHARE, _SEARCH_EXTRA = 0.35, 0.8


def bind_kernel(kernel: Kernel | None, traits: Traits) -> Kernel:
    """Copy the user's kernel, or make the default, and check it against the target."""
    if kernel is None:
        kernel = KernelHMC()
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel={kernel!r} is not a kernel; pass an instance such as KernelHMC().")
    kernel = copy.deepcopy(kernel).to(traits.space.device)
    kernel._bind(traits)
    return kernel


class Sampler(Stateful):
    """Steps a bound kernel, adapting it during warm-up and no longer.

    Args:
        num_warmup: The planned number of warm-up steps.
        flexible: Whether the adapter may end warm-up sooner, or once double it.
        warmup_evaluations: If given, warm-up also ends before the count of evaluations passes it.
        compile: True, False or "auto".
        origin: Of the starts, as `ModeSearch` takes it.

    Attributes:
        size: The most numbers in a tensor of one step, if known. It sets the number of threads.
        stale: Whether it comes from a file that holds evaluations, but no fit to them.
    """

    _keys = keys(
        "kernel adapter tally noise leash search survey compiler seams frontier",
        "warming_up warmup_steps num_warmup doubled tuned_since size stale",
    )
    warming_up: bool
    warmup_steps: int
    num_warmup: int
    doubled: bool
    tuned_since: float
    size: float
    stale: bool

    def __init__(
        self,
        kernel: Kernel,
        density: Density,
        state: State,
        *,
        num_warmup: int,
        flexible: bool = False,
        warmup_evaluations: int | None = None,
        compile: bool | str = False,
        origin: str = "user",
    ) -> None:
        super().__init__()
        self.kernel, self.density, self.tally = kernel, density, density.tally
        self.flexible, self.warmup_evaluations = flexible, warmup_evaluations
        self.noise = NoiseGauge(state.log_likelihood) if density.traits.noisy else None
        self.seams = Seams(density.space, state) if density.space.circles else None
        self.frontier = Frontier(state)
        self._keep(warming_up=True, warmup_steps=0, num_warmup=num_warmup, doubled=False)
        self._keep(size=math.inf, stale=False)
        share = kernel._takes_modes() * (_SEARCH_EXTRA if flexible else _SEARCH_SHARE)
        whole_steps = (num_warmup - 3) * len(state.position)  # its last steps are partly idle
        allowance = share * min(whole_steps, warmup_evaluations or math.inf)
        self.search = ModeSearch(density, state, int(allowance), origin)
        self._begin_tuning(state, compile, 0.0)
        surveyed = self.adapter is not None and num_warmup and Survey.suits(density.space, state)
        self.survey = Survey(density.space, state, noisy=density.traits.noisy) if surveyed else None
        self._finish_if_due(state)

    def _begin_tuning(self, state: State, compile: bool | str, progress: float) -> None:
        """Set up all that depends on the coordinates, with `progress` of warm-up spent."""
        kernel, density = self.kernel, self.density
        kernel.setup(state)
        self.adapter = kernel._adapter()
        if self.adapter is not None:
            self.adapter.connect(kernel, density)
            self.adapter.setup(kernel, state)
        opaque = density.traits.differentiable is False and density.space.has_prior
        self.leash = Leash(density.space, state) if opaque else None
        self.compiler = Compiler(kernel, density, compile)
        self._keep(tuned_since=progress)

    @torch.no_grad()
    def refresh(self, state: State) -> None:
        """After `restore`, fit what the file lacked, unless warm-up has yet to."""
        if self.stale and not self.warming_up and self.adapter is not None:
            self.adapter.finish(self.kernel, state)
        self.stale = False

    @torch.no_grad()
    def step(self, state: State, steps_left: int = 0) -> tuple[State, Info]:
        """Move every chain once. `steps_left`, if known, tells whether compiling would pay."""
        with threads_for(self.size):
            return self._step(state, steps_left)

    def _step(self, state: State, steps_left: int) -> tuple[State, Info]:
        if self.warming_up:
            state = self._clear_of_seams(state) if self.warmup_steps == 0 else state
            with self.compiler.warming_up(steps_left):
                new, info = self._warmup_step(state)
            self.warmup_steps += 1
            new = self._clear_of_seams(new)
            self._finish_if_due(new)
            return new, info
        state = with_threshold(state) if self.kernel._carries_threshold else state
        new, info = self.compiler.step(state, steps_left)
        if self.seams is not None:
            self.seams.note(new)
        if isinstance(info, MixtureInfo):
            self.frontier.note(new, info)
        if self.kernel.adaptation == "vanishing" and self.adapter is not None:
            self.adapter.follow(self.kernel, state, new, info)
        return new, info

    def _clear_of_seams(self, state: State) -> State:
        if self.seams is None:
            return state
        last = self.flexible and self.adapter is not None and self.adapter.done
        turn = self.seams.move(state, self.warmup_steps, self._progress(), now=last)
        if turn is None:
            return state
        state = turned_state(state, turn)
        self._begin_tuning(state, self.compiler.mode, self._progress())
        if self.survey is not None:
            self.survey.remap(lambda points: turned(points, turn), state)
        return state

    def _progress(self) -> float:
        progress = self.warmup_steps / self.num_warmup
        if self.warmup_evaluations is not None:
            progress = max(progress, self.tally.num_evaluations / self.warmup_evaluations)
        return progress

    def _warmup_step(self, state: State) -> tuple[State, Info]:
        left = 1 - self.tuned_since
        progress = max(0.0, self._progress() - self.tuned_since) / left
        evaluate = self.density if self.leash is None else self.leash.around(state, self.density)
        if not self.search.done:
            return self._search_step(state, evaluate)
        # The survey looks for new leads now and then, and leaves the last steps to the adapter.
        due = _SURVEY_FROM <= progress < 1 - _SURVEY_SHARE and self.warmup_steps % 5 == 0
        if self.survey is not None and self.survey.has_work(self._survey_steps, look=due):
            self.survey.step(state, evaluate, self._survey_steps)
            return _no_move(state)
        if self.noise is not None and self.noise.is_due(self.warmup_steps):
            new, info = metropolis(state, Move(self.density(state.position, state.beta)))
            self.noise.update(info)
            # Heavy noise holds chains ever longer on ever luckier estimates, which tuning would
            # take for too long a step. So until late in warm-up they give those up now and then.
            paired = not self.noise.is_due(self.warmup_steps + 1)
            if paired and self.noise.sd > MAX_NOISE and progress < 0.85:
                new = select(info.proposed.log_prob > -math.inf, info.proposed, new)
            return new, info
        if self.adapter is None:
            return self.kernel.step(state, self.density)
        bias, sd = (0.0, 0.0) if self.noise is None else (self.noise.bias, self.noise.sd)
        phase = Phase(progress, math.ceil(left * self.num_warmup), bias, sd, self.doubled)
        new, info = self.adapter.step(self.kernel, state, evaluate, phase)
        if self.survey is not None:
            self.survey.watch(state, new, info)
        return new, info

    def _search_step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        state = self.search.step(state, evaluate)
        if self.search.done:
            self.num_warmup += self.flexible * self.warmup_steps
            self._begin_tuning(state, self.compiler.mode, self._progress())
            if self.adapter is not None and self.search.modes is not None:
                self.adapter.begin_at(self.kernel, state, self.search.modes)
        return _no_move(state)

    @property
    def _survey_steps(self) -> int:
        return 0 if self.search.found else int(_SURVEY_SHARE * self.num_warmup)

    def _finish_if_due(self, state: State) -> None:
        due = self.warmup_steps >= self.num_warmup
        if self.flexible and self.adapter is not None:
            if due and not self.doubled and self.adapter.still_arriving(state):
                most = (self.warmup_evaluations or math.inf) / len(state.position)
                self.num_warmup = int(max(self.num_warmup, min(2 * self.num_warmup, most)))
                due, self.doubled, self.tuned_since = (
                    False,
                    True,
                    self.tuned_since * self.warmup_steps / self.num_warmup,
                )
            if self.adapter.done:
                due |= not (self.survey and self.survey.has_work(self._survey_steps, look=True))
        if self.warmup_evaluations is not None:
            after_next = self.tally.num_evaluations + len(state.position) * self.kernel._cost()
            due |= after_next > self.warmup_evaluations
        if due:
            self.warming_up = False
            if self.seams is not None:
                self.seams.forget()
            if self.adapter is not None and self.warmup_steps:
                self.adapter.finish(self.kernel, state)


def _no_move(state: State) -> tuple[State, Info]:
    stayed = torch.zeros_like(state.beta, dtype=torch.bool)
    return state, Info(stayed, torch.full_like(state.beta, -math.inf), state)
