"""Random-walk Metropolis with a learned covariance."""

import math

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal

from torchmc._adapt.base import Adapter
from torchmc._adapt.scale_search import guess_scales
from torchmc._adapt.walk import WalkAdapter, check_walk_size
from torchmc._kernels.metropolis import MetropolisHastings
from torchmc._state import State
from torchmc._targets.density import Traits


class AdaptiveMetropolis(MetropolisHastings):
    """Adaptive Metropolis (Haario, Saksman and Tamminen): `y ~ N(x, scale^2 * covariance)`.

    Warm-up learns the covariance from all chains together and steers `scale` towards the best
    acceptance rate. Both are then frozen.

    Example:
        >>> chains = sample(target, AdaptiveMetropolis(), init=[0.0, 0.0])
    """

    _symmetric = True
    scale: Tensor
    scale_tril: Tensor

    def __init__(self) -> None:
        super().__init__()

    def _bind(self, traits: Traits) -> None:
        super()._bind(traits)
        check_walk_size(traits.space.dim, traits.space.device)

    def setup(self, state: State) -> None:
        position = state.position
        self._keep(
            scale=position.new_full((), 2.38 / math.sqrt(position.shape[1])),
            scale_tril=torch.diag(guess_scales(position)),
        )

    def proposal(self, state: State) -> Distribution:
        self._setup_if_new(state)
        return MultivariateNormal(
            state.position, scale_tril=self.scale * self.scale_tril, validate_args=False
        )

    def _adapter(self) -> Adapter | None:
        return WalkAdapter(dense=True, noisy=self._noisy)
