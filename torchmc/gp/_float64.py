"""A base for modules that change device with their parent but never precision."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn


class Float64Module(nn.Module):
    """Ignores the dtype in `.to()`: covariance matrices are too ill-conditioned for float32."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)
