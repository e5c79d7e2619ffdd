"""The interface between a kernel and whatever tunes it."""

from dataclasses import dataclass
from typing import Any

from torchmc._state import Evaluate, Info, State, shift_ratio
from torchmc._stateful import Stateful


@dataclass(frozen=True)
class Phase:
    """Where warm-up stands.

    Attributes:
        progress: The fraction of warm-up already spent, in [0, 1).
        num_steps: The planned length of warm-up.
        noise_bias: How far the estimator's noise alone lowers the log acceptance ratio. Adding it
            back keeps step sizes from shrinking in pursuit of an unreachable acceptance rate.
    """

    progress: float
    num_steps: int
    noise_bias: float = 0.0


class Adapter(Stateful):
    """Tunes one kernel. Freezing the kernel means that the driver stops calling its adapter.

    MCMC drivers call `step` during warm-up, `finish` at its end and `follow` afterwards. SMC and
    annealing own their schedule, and call `update` after each move and `refit` between stages.
    """

    # Set once more warm-up would be wasted. Heeded only if the user did not fix its length.
    done: bool

    def __init__(self) -> None:
        super().__init__()
        self._keep(done=False)

    def setup(self, kernel: Any, state: State) -> None:
        """Allocate, once, after `kernel.setup`."""

    def step(
        self, kernel: Any, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        """Make one warm-up step. It need not leave the target invariant.

        It may cost no more than `kernel._cost()` evaluations per chain.
        """
        new, info = kernel.step(state, evaluate)
        self.update(kernel, state, new, shift_ratio(info, phase.noise_bias))
        return new, info

    def update(self, kernel: Any, old: State, new: State, info: Info) -> None:
        """Learn from one step, cheaply."""

    def refit(self, kernel: Any, population: State) -> None:
        """Retune to an equally weighted population from the current, perhaps tempered, target."""

    def still_arriving(self, state: State) -> bool:
        """Whether the chains were still finding the typical set as warm-up ran out."""
        return False

    def finish(self, kernel: Any, state: State) -> None:
        """Fix the final tuning, without evaluating the target."""

    def follow(self, kernel: Any, old: State, new: State, info: Info) -> None:
        """See a step after warm-up. Called only for kernels with `adaptation="vanishing"`."""
