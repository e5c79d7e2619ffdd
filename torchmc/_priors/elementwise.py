"""What the library's own distributions share."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints


class Elementwise(Distribution):
    """Independent scalars, drawn through `icdf` and so from torch's random stream.

    Attributes:
        like: An empty tensor of the dtype and device of the draws.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    def __init__(self, shape: tuple[int, ...], like: Tensor) -> None:
        super().__init__(torch.Size(shape), validate_args=False)
        self.like = like.new_empty(0)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape, like = self._extended_shape(sample_shape), self.like
        unit = torch.rand(shape, dtype=like.dtype, device=like.device)
        return self.icdf(unit.clamp_min(torch.finfo(like.dtype).eps / 4))

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        twin = copy.copy(self)
        twin._batch_shape = torch.broadcast_shapes(self.batch_shape, batch_shape)
        return twin

    def _broadcast(self, value: Any) -> Tensor:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            value = torch.as_tensor(value, dtype=self.like.dtype, device=self.like.device)
        if value.shape[value.ndim - len(self.batch_shape) :] == self.batch_shape:
            return value
        return value.expand(np.broadcast_shapes(value.shape, self.batch_shape))


def between(lower: Tensor, upper: Tensor) -> constraints.Constraint | None:
    """The real numbers between two bounds; None if a bound is infinite in some entries only."""
    has_lower, has_upper = lower.isfinite(), upper.isfinite()
    if has_lower.any() != has_lower.all() or has_upper.any() != has_upper.all():
        return None
    if has_lower.all():
        return (
            constraints.interval(lower, upper)
            if has_upper.all()
            else constraints.greater_than(lower)
        )
    return constraints.less_than(upper) if has_upper.all() else constraints.real


def with_derivatives(
    value: Tensor, result: Tensor, slope: Callable[[], Tensor], bend: Tensor | None = None
) -> Tensor:
    """`result`, for which autograd finds these first and second derivatives in `value`."""
    if not value.requires_grad:
        return result
    zero = (value - value.detach()).nan_to_num(0.0)
    result = result + zero * slope().nan_to_num(0.0, 0.0, 0.0)
    if bend is not None:
        result = result + 0.5 * zero.square() * bend.nan_to_num(0.0, 0.0, 0.0)
    return result.to(value.dtype)
