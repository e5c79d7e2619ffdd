"""A user's full conditional, as the kernel of a Gibbs block."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.distributions import Distribution

from torchmc._core.distributions import cast_distribution
from torchmc._core.state import CONTEXT, State
from torchmc._kernels.block import Block
from torchmc._kernels.constrained import Unconstrained, conform
from torchmc._kernels.metropolis import MetropolisHastings
from torchmc._targets.density import Traits


class Conditional(MetropolisHastings):
    """Proposes from `fn(values)`, and corrects by the accept rule.

    The other blocks need the joint density at the new point anyway. An exact conditional is always
    accepted, and an inexact one, as under noise or tempering, still gives the right target.
    """

    _recorded_as = "function"

    def __init__(self, fn: Callable[[Any], Any], block: Block) -> None:
        super().__init__()
        self.fn, self.block = fn, block

    def _bind(self, traits: Traits) -> None:
        """Any parameter can have a conditional, discrete ones too."""

    def _suggest_warmup(self, dim: int, num_chains: int, max_evaluations: int | None) -> int:
        return super()._suggest_warmup(1, num_chains, max_evaluations)  # it has nothing to tune

    def proposal(self, state: State) -> Distribution:
        block, space, count = self.block, self.block.space, len(state.position)
        given = self.fn(block.whole.constrain(block.join(state.position, state.extras[CONTEXT])))
        if not isinstance(given, Mapping) and len(space.sites) == 1:
            given = dict.fromkeys(space.sites, given)
        if not isinstance(given, Mapping) or set(given) != set(space.sites):
            raise ValueError(
                f"The conditional of the block {block.key!r} must return a dict with one "
                f"Distribution for each of {list(space.sites)}."
            )
        given = cast_distribution(dict(given), space.dtype, space.device)
        parts = {k: conform(given[k], k, s, (count, *s.shape)) for k, s in space.sites.items()}
        return Unconstrained(parts, space, count, batched=True)
