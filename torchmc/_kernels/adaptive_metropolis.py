"""Random-walk Metropolis with a learned covariance."""

from torchmc._kernels.base import Adapter
from torchmc._kernels.walk import Walk, WalkAdapter


class AdaptiveMetropolis(Walk):
    """Adaptive Metropolis (Haario, Saksman and Tamminen): `y ~ N(x, scale^2 * covariance)`.

    Warm-up learns the covariance from all chains together and steers `scale` towards the best
    acceptance rate. Both are then frozen.

    Example:
        >>> chains = sample(target, AdaptiveMetropolis(), init=[0.0, 0.0])
    """

    def __init__(self) -> None:
        super().__init__()

    def _adapter(self) -> Adapter | None:
        return WalkAdapter(dense=True, noisy=self._noisy)
