"""The interfaces of a kernel and of whatever tunes it."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from torchmc._core.state import Evaluate, Info, State, shift_ratio
from torchmc._core.stateful import Stateful, keys
from torchmc._learn.searching import Modes
from torchmc._targets.density import Density, Traits


class Kernel(Stateful):
    """A Markov transition that moves C chains at once and leaves the target invariant.

    A kernel holds tuning only: no target and no chain state. Drivers work on a copy, so one
    kernel can be used for any number of runs.

    Attributes:
        needs_grad: Whether `state.grad` must be available.
    """

    needs_grad = False
    # "warmup" freezes the tuning when warm-up ends; "vanishing" keeps the adapter following.
    adaptation = "warmup"
    # Whether MCMC keeps the uniform number of its test after warm-up. That pays for bold moves.
    _carries_threshold = False

    def setup(self, state: State) -> None:
        """Allocate buffers to suit the shape, dtype and device of the first state."""

    def step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        """Move every chain once, changing neither `state` nor the kernel.

        Args:
            state: The current state.
            evaluate: `evaluate(position, state.beta)` returns the `State` of `position`.
        """
        raise NotImplementedError

    def _bind(self, traits: Traits) -> None:
        """Refuse a target that this kernel cannot sample, before any evaluation."""
        name = type(self).__name__
        discrete = [key for key, site in traits.space.sites.items() if site.discrete]
        if discrete:
            raise ValueError(
                f"{name} moves continuous parameters only, and {discrete[0]!r} is discrete. Use "
                "Gibbs with a full conditional for it, or sum it out."
            )
        if self.needs_grad and (traits.noisy or not traits.differentiable):
            fault = "is noisy" if traits.noisy else "has no gradient"
            raise ValueError(
                f"{name} follows the target's gradient, and this target {fault}. Use KernelHMC, "
                "which learns a gradient from the target's values."
            )
        self._noisy = traits.noisy

    def _adapter(self) -> "Adapter | None":
        """A new adapter for this kernel, or None if it has nothing to tune."""
        return None

    def _takes_modes(self) -> bool:
        """Whether its adapter can `begin_at` several modes, and it then moves between them."""
        return False

    def _keeps_modes(self) -> bool:
        """Whether it has found those modes to be separate."""
        return False

    def _cost(self) -> int:
        """The most evaluations per chain that the next step can make."""
        return 1

    def _overfits(self, dim: int, count: int) -> bool:
        """Whether a refit to `count` particles remembers each well enough to bias its own moves."""
        return 10 * dim**2 > count  # as a covariance does

    def _for_particles(self) -> "Kernel":
        """The kernel that SMC runs in place of this one."""
        return self

    def _suggest_moves(self, dim: int) -> float:
        """How many moves each particle of SMC should be able to make, in all its stages."""
        # A walk needs of the order of `dim` moves per stage, or the evidence comes out too low.
        return 30 + (7 * dim if self.needs_grad else 4 * dim**2)

    def _warnings(self) -> list[str]:
        """What the user should be told about the tuning, once the run is over."""
        return []

    def _suggest_chains(self, dim: int, max_evaluations: int | None) -> int:
        """How many chains to run if the user does not say."""
        return 4

    def _suggest_warmup(self, dim: int, num_chains: int, max_evaluations: int | None) -> int:
        """How many warm-up steps to allow if the user does not say."""
        if max_evaluations is not None:
            return max_evaluations // (4 * num_chains)
        return max(1000, min(30 * dim * dim, 20_000) // num_chains)


K = TypeVar("K", bound=Kernel)


@dataclass(frozen=True)
class Phase:
    """Where warm-up stands.

    Attributes:
        progress: The fraction of warm-up already spent, in [0, 1).
        num_steps: The planned length of warm-up.
        noise_bias: How far the estimator's noise alone lowers the log acceptance ratio. Adding it
            back keeps step sizes from shrinking in pursuit of an unreachable acceptance rate.
        noise: The standard deviation of the estimator's log, as far as it has been measured.
        doubled: Whether `num_steps` is twice the first plan, in a run that is no longer for it.
    """

    progress: float
    num_steps: int
    noise_bias: float = 0.0
    noise: float = 0.0
    doubled: bool = False


class Adapter(Stateful, Generic[K]):
    """Tunes one kernel. Freezing the kernel means that the driver stops calling its adapter.

    MCMC drivers call `step` during warm-up, `finish` at its end and `follow` afterwards. SMC and
    annealing own their schedule, and call `update` after each move and `refit` between stages.
    """

    _keys = keys("done")
    # Set once more warm-up would be wasted. Heeded only if the user did not fix its length.
    done: bool

    def __init__(self) -> None:
        super().__init__()
        self._keep(done=False)

    def connect(self, kernel: K, density: Density) -> None:
        """Before `setup`, in plain MCMC only: see what else the target has to learn from."""

    def setup(self, kernel: K, state: State) -> None:
        """Allocate, once, after `kernel.setup`."""

    def begin_at(self, kernel: K, state: State, modes: Modes) -> None:
        """After `setup`, if the kernel takes modes: learn of those on which the chains now are."""

    def step(self, kernel: K, state: State, evaluate: Evaluate, phase: Phase) -> tuple[State, Info]:
        """Make one warm-up step. It need not leave the target invariant.

        It may cost no more than `kernel._cost()` evaluations per chain.
        """
        new, info = kernel.step(state, evaluate)
        self.update(kernel, state, new, shift_ratio(info, phase.noise_bias))
        return new, info

    def update(self, kernel: K, old: State, new: State, info: Info) -> None:
        """Learn from one step, cheaply."""

    def refit(self, kernel: K, population: State) -> None:
        """Retune to an equally weighted population from the current, perhaps tempered, target."""

    def still_arriving(self, state: State) -> bool:
        """Whether the chains were still finding the typical set, or learning fast, at the end."""
        return False

    def finish(self, kernel: K, state: State) -> None:
        """Fix the final tuning, without evaluating the target."""

    def follow(self, kernel: K, old: State, new: State, info: Info) -> None:
        """See a step after warm-up. Called only for kernels with `adaptation="vanishing"`."""
