"""The result of `infer`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from torchmc._kernels.base import Kernel
from torchmc._results.derived import cost
from torchmc._results.particles import Particles
from torchmc._spaces.space import Values

KIND = "posterior"


class Mode(NamedTuple):
    """A region of the posterior that lies apart from the others.

    Attributes:
        share: Of the posterior's mass.
        point: The best that was evaluated there, in the form of `init`.
        log_prob: The log of prior times likelihood at that point.
    """

    share: float
    point: Values
    log_prob: float


class Posterior(Particles):
    """`Particles` from `infer`, with their modes and a measured error.

    `path` has a row for each look at a check: `num_evaluations`, `error` and `log_evidence`.
    There is no `kernel` and no `pareto_k`.

    Attributes:
        error: At 95%, bounds the error of all marginal probabilities, and of any one joint event.
            It is measured on fresh evaluations, and holds if no mode was missed.
        unsearched: At 95%, the largest share of the prior that a missed mode's basin could have.
        converged: Whether `error` is within the tolerance, and the search for modes is finished.
        exact: Whether every draw is a real evaluation with its importance weight. If not, the
            draws are a surrogate's, with weights that correct it by the real evaluations.
        modes: Largest first; each has a `share` of the mass, a best `point` and its `log_prob`.
        log_likelihood: `[draw]`, real or the surrogate's as the draws are. None for a Pyro model.
    """

    error: float
    unsearched: float
    converged: bool
    exact: bool
    modes: list[Mode]
    log_likelihood: Tensor | None

    _kind = KIND

    def _take_own(self, result: Mapping[str, Any], kernel: Kernel | None) -> None:
        self.error = result["error"]
        self.unsearched = result["unsearched"]
        self.converged = result["converged"]
        self.exact = result["exact"]
        self.log_likelihood = result["log_likelihood"]
        self._unlearned: list[str] = result["unlearned"]
        self.modes = [
            Mode(share, point if result["named"] else next(iter(point.values())), log_prob)
            for share, point, log_prob in (
                (mode["share"], mode["point"], mode["log_prob"]) for mode in result["modes"]
            )
        ]

    def _caption(self) -> list[str]:
        source = "weighted real evaluations" if self.exact else "draws of a surrogate"
        state = "converged" if self.converged else "not converged"
        shares = ", ".join(f"{mode.share:.0%}" for mode in self.modes)
        return [
            f"{len(self.log_weights):,} {source}, from {cost(self)}",
            f"error: {self.error:.3f} in a probability ({state})",
            *([f"{len(self.modes)} modes: {shares}"] if len(self.modes) > 1 else []),
            *self._verdict(),
        ]
