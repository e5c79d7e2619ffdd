"""Catching a function that mixes up the rows of a batch, as `x.sum()` for `x.sum(-1)` does.

The result often has the right shape, and then nothing else would show the mistake. Evaluating a
row in another batch does, but costs calls, so that is done only after a suspicious operation.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_REDUCTIONS = {
    *("sum", "nansum", "prod", "mean", "nanmean", "median", "std", "var", "logsumexp"),
    *("min", "max", "amin", "amax", "norm", "linalg_norm", "linalg_vector_norm"),
}
# Well above the rounding by which two batches can differ in float32.
_TOLERANCE = 1e-4


class Reductions(TorchFunctionMode):
    """Notes whether anything is reduced over a leading axis of `count` entries.

    Attributes:
        first: The name of the first such operation, or None.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.lead = (count,)
        self.first: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", None)
        if name in _REDUCTIONS and args and isinstance(result, Tensor):
            given = args[0]
            if given.is_floating_point() and given.shape[:1] == self.lead != result.shape[:1]:
                self.first = self.first or name
        return result


def check_repeated(first: float, again: float, operation: str, point: str) -> None:
    """Refuse a target whose value at `point` depends on the other rows of its batch."""
    if not math.isclose(first, again, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE):
        raise ValueError(
            f"The target mixes up the points of a batch: at {point} it gives {first:.6g} in one, "
            f"and {again:.6g} in another. It is given all chains at once, on the first axis, and "
            f"takes a {operation}() over that; reduce over other axes only, as in x.sum(dim=-1). "
            "If it draws random numbers, pass noisy=True."
        )
