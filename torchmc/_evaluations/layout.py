"""Named arrays as one flat float64 vector, and back."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchmc._core.checks import unmasked
from torchmc._core.labels import Labels

# The name of outputs that are one array, not a dict.
BARE = ""


class Layout:
    """The names and shapes of some arrays, in the order in which they lie in a vector.

    Attributes:
        labels: Those of the arrays that have any, where they matter.
    """

    def __init__(
        self,
        shapes: Iterable[tuple[str, Iterable[int]]] = (),
        labels: Mapping[str, Labels] | None = None,
    ) -> None:
        self.labels = labels or {}
        self.shapes = {name: tuple(shape) for name, shape in shapes}
        self.columns: dict[str, slice] = {}
        self.size = 0
        for name, shape in self.shapes.items():
            self.columns[name] = slice(self.size, self.size + math.prod(shape))
            self.size = self.columns[name].stop

    @classmethod
    def of(cls, arrays: Mapping[str, Any], num_leading: int = 0) -> "Layout":
        return cls((name, array.shape[num_leading:]) for name, array in arrays.items())

    def pack(self, arrays: Mapping[str, np.ndarray], lead: tuple[int, ...] = ()) -> np.ndarray:
        """Return `[*lead, size]`, with NaN for the names that `arrays` lacks."""
        shape = (*lead, self.size)
        flat = np.empty(shape) if len(arrays) == len(self.shapes) else np.full(shape, math.nan)
        for name, array in arrays.items():
            columns = self.columns[name]
            flat[..., columns] = array.reshape(*lead, columns.stop - columns.start)
        return flat

    def unpack(self, flat: Any) -> dict[str, Any]:
        """Split an array or a tensor `[..., size]`."""
        lead = tuple(flat.shape[:-1])
        return {k: flat[..., self.columns[k]].reshape(lead + v) for k, v in self.shapes.items()}

    def locate(self, column: int) -> tuple[str, str]:
        """The name of an entry's array, and its index there: "[2, 0]", by any labels, or ""."""
        name = next(name for name, columns in self.columns.items() if column < columns.stop)
        index = np.unravel_index(column - self.columns[name].start, self.shapes[name])
        labels = self.labels.get(name)
        places = [labels[axis][at] if labels else str(at) for axis, at in enumerate(index)]
        return name, f"[{', '.join(places)}]" if places else ""

    def __str__(self) -> str:
        if list(self.shapes) == [BARE]:
            return f"shape {list(self.shapes[BARE])}"
        return str({name: list(shape) for name, shape in self.shapes.items()})


def numbers(value: Any, kinds: str = "fiub") -> np.ndarray:
    """Return `value` as float64, with NaN for masked entries, or raise a TypeError."""
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    elif hasattr(value, "isna") and np.asarray(value).dtype == object:  # pandas' nullable types
        value = _attempt(lambda: value.astype("Float64").to_numpy(float, na_value=math.nan), value)
    array = _attempt(lambda: np.asarray(unmasked(value)), np.array(None))
    if array.dtype.kind not in kinds:
        raise TypeError(reprlib.repr(value))
    return array.astype(np.float64, copy=False)


def _attempt(convert: Any, otherwise: Any) -> Any:
    try:
        return convert()
    except (TypeError, ValueError):  # ragged, or text
        return otherwise
