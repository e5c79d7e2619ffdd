"""The independence sampler."""

import math
from collections.abc import Mapping

from torch import Tensor
from torch.distributions import Distribution

from torchmc._core.distributions import cast_distribution, map_tensors
from torchmc._core.state import State
from torchmc._kernels.constrained import Unconstrained, conform
from torchmc._kernels.metropolis import MetropolisHastings
from torchmc._priors import as_proposal, is_prior
from torchmc._spaces.space import UNNAMED, Prior, Space, by_name
from torchmc._targets.density import Traits


class Independent(MetropolisHastings):
    """Proposes from one fixed distribution `q`, whatever the current point.

    It accepts with probability `min(1, w(y) / w(x))`, where `w = p / q`. `q` must cover the
    target's support, and should have heavier tails. Draws outside the support are rejected.

    Args:
        distribution: Over constrained values, like a prior: a distribution, or a dict with one
            for each name. Each is broadcast to its parameter's shape.

    Example:
        >>> chains = sample(target, Independent(torch.distributions.StudentT(4.0, 0.5, 1.0)))
    """

    def __init__(self, distribution: Prior) -> None:
        super().__init__()
        if callable(distribution) and not is_prior(distribution):
            raise TypeError(
                f"distribution={distribution!r} is not a Distribution or a dict of them; for a "
                "proposal that depends on the state use MetropolisHastings."
            )
        distribution = as_proposal(distribution)
        named, parts = isinstance(distribution, Mapping), by_name(distribution)
        self._named, self._parts = named, map_tensors(parts, Tensor.detach)
        self._given_distribution = self._parts if named else self._parts[UNNAMED]
        self._space: Space | None = None

    def _bind(self, traits: Traits) -> None:
        self._use(traits.space)

    def _use(self, space: Space) -> None:
        parts = self._parts
        if not self._named and len(space.sites) == 1:
            parts = dict(zip(space.sites, parts.values(), strict=True))
        if set(parts) != set(space.sites):
            raise ValueError(
                f"Independent needs a dict with one distribution for each of {list(space.sites)}."
            )
        parts = cast_distribution(parts, space.dtype, space.device)
        self._parts = {k: conform(parts[k], k, s, tuple(s.shape)) for k, s in space.sites.items()}
        self._space = space

    def setup(self, state: State) -> None:
        position = state.position
        if self._space is None:
            shape = {UNNAMED: position.shape[1:]}
            self._use(Space(shape, named=False, dtype=position.dtype, device=position.device))
        outside = self.proposal(state).log_prob(position) == -math.inf
        if not position.is_meta and outside.any():
            assert self._space is not None
            raise ValueError(
                f"The proposal has zero density at {self._space.describe(position[outside][0])}, "
                "where the target has not. Give Independent a distribution that covers the "
                "target's support."
            )

    def proposal(self, state: State) -> Distribution:
        if self._space is None:
            self.setup(state)
        assert self._space is not None
        return Unconstrained(self._parts, self._space, len(state.position), batched=False)
