"""Hamiltonian moves on a learned gradient."""

from collections.abc import Callable
from typing import Any

from torchmc._core.checks import check_choice, check_int, check_positive
from torchmc._kernels.base import Adapter
from torchmc._kernels.kernel_hmc.adapter import SurrogateAdapter
from torchmc._kernels.kernel_hmc.dynamics import Dynamics
from torchmc._learn.learner import history_size
from torchmc._targets.density import Traits
from torchmc.surrogates._base import Surrogate
from torchmc.surrogates._values.cloud import quadratic_size
from torchmc.surrogates._values.regression import ValueRegression


class KernelHMC(Dynamics):
    """Hamiltonian Monte Carlo for targets with no gradient, at one evaluation per move.

    It starts as adaptive Metropolis, fits a surrogate `f` to its history, and then proposes the
    end `y` of a few Hamiltonian moves that each leave `exp(f)` invariant. The real target `p`
    decides, with probability `min(1, p(y) exp(f(x)) / (p(x) exp(f(y))))`, so the draws are exact
    however poor the surrogate is. If it does not help, the kernel goes back to the random walk.

    Args:
        surrogate: An estimator from `torchmc.surrogates`; `ValueRegression()` by default, or for
            a `Simulator` an emulator of its outputs. One that is already fitted, to unconstrained
            points, is kept as it is.
        adaptation: "warmup" freezes everything when warm-up ends. "vanishing" goes on refitting
            with a probability that falls to zero.
        step_size: With `num_steps`, gives plain kernel HMC (Strathmann and others): one untuned
            trajectory with unit mass. Each is a number, or a range `(low, high)` to draw from.
        num_steps: The number of leapfrog steps of that trajectory.

    Example:
        >>> chains = sample(BlackBox(log_density), KernelHMC(), init=[0.0, 0.0])
    """

    def __init__(
        self,
        *,
        surrogate: Surrogate | None = None,
        adaptation: str = "warmup",
        step_size: float | tuple[float, float] | None = None,
        num_steps: int | tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(surrogate, Surrogate | None):
            raise TypeError(
                f"surrogate={surrogate!r} is not an estimator; pass an instance from "
                "torchmc.surrogates, such as Lite()."
            )
        if (step_size is None) != (num_steps is None):
            raise ValueError("Give both step_size and num_steps, or neither to have them tuned.")
        self.surrogate = ValueRegression() if surrogate is None else surrogate
        self._may_emulate = surrogate is None
        self.adaptation = check_choice("adaptation", adaptation, ("warmup", "vanishing"))
        self.plain = step_size is not None
        self._carries_threshold = not self.plain
        if self.plain:
            self.step_size = _range("step_size", step_size, check_positive)
            self.num_steps = _range("num_steps", num_steps, check_int)

    def _bind(self, traits: Traits) -> None:
        super()._bind(traits)
        space = traits.space
        self._frozen = self.surrogate.fitted
        self._may_emulate &= traits.has_outputs and not (traits.noisy or self._frozen)
        if not self._frozen:
            self.surrogate._check_size(space.dim, space.device, history_size(space.dim))
        elif self.surrogate._dim not in (0, space.dim):
            raise ValueError(
                f"The surrogate was fitted in {self.surrogate._dim} dimensions, and the target has "
                f"{space.dim}. Fit it to unconstrained points of this target, or pass it unfitted."
            )

    def _warnings(self) -> list[str]:
        if self.plain or (self.num_leaps and self.shares[0] < 0.5):
            return self.unexplored * [
                "Warm-up ended while it was still finding mass beyond the points that it knew, so "
                "the draws may miss a tail or an arm of a ridge. Raise max_evaluations or "
                "num_warmup."
            ]
        return [
            "The surrogate did not help, so KernelHMC moved as adaptive Metropolis. A longer "
            "warm-up may help, as may parameters in which the log density is smoother."
        ]

    def _adapter(self) -> Adapter | None:
        if self.plain and self._frozen:
            return None
        return SurrogateAdapter(noisy=self._noisy)

    def _takes_modes(self) -> bool:
        own = self._may_emulate or type(self.surrogate) is ValueRegression
        return own and not (self.plain or self._frozen)

    def _keeps_modes(self) -> bool:
        return len(self._components()) > 1

    def _overfits(self, dim: int, count: int) -> bool:
        return not self.surrogate.uses_values

    def _suggest_moves(self, dim: int) -> float:
        return 30 + 7 * dim

    def _suggest_chains(self, dim: int, max_evaluations: int | None) -> int:
        if max_evaluations is None:
            return 8
        # Chains share the fit and the time per leapfrog step, so more are better until they
        # become too short to judge, or spend too much on the first steps of warm-up.
        shortest, most = 400, 48
        if self._may_emulate:  # it needs few steps to learn, and makes slow ones
            shortest, most = 150, 32
        elif self._noisy:  # designs reach the tails more slowly, and lucky estimates hold chains
            shortest = 500
        elif dim <= 10:  # those steps are few, and a jump forgets the start
            shortest, most = 300, 64
        return max(4, min(most, max_evaluations // shortest))

    def _suggest_warmup(self, dim: int, num_chains: int, max_evaluations: int | None) -> int:
        needed = int(1.5 * quadratic_size(dim)) + 30 * dim + 500
        if max_evaluations is None:
            return max(100, max(needed, min(4000, 500 * dim + 1000)) // num_chains)
        share = min(max_evaluations // 4, 12_000 + 2 * needed)
        return max(share, min(needed, int(0.45 * max_evaluations))) // num_chains


def _range(name: str, value: Any, check: Callable[[str, Any], Any]) -> tuple[Any, Any]:
    ends = value if isinstance(value, tuple | list) else (value, value)
    if len(ends) != 2 or check(name, ends[0]) > check(name, ends[1]):
        raise ValueError(f"{name}={value!r} is not a range; pass a number or (low, high).")
    return check(name, ends[0]), check(name, ends[1])
