"""The result of an MCMC run."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchmc._space import Values


@dataclass(frozen=True)
class Chains:
    """Draws `[chain, draw, ...]` in constrained space."""

    samples: Values
    accepted: Tensor
    num_evaluations: int
    kernel: Any
