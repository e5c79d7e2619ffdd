"""Argument checks whose messages give the bad value and the remedy."""

import inspect
import math
import warnings
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

_BLOCK = 2**20


def check_int(name: str, value: Any, *, minimum: int = 1) -> int:
    """Return `value` as an int. Whole floats such as 2e4 are accepted."""
    whole = isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer())
    if isinstance(value, bool) or not whole:
        raise TypeError(f"{name}={value!r} is not a whole number; pass an int >= {minimum}.")
    if value < minimum:
        raise ValueError(f"{name}={value!r} is too small; pass an int >= {minimum}.")
    return int(value)


def check_positive(name: str, value: Any) -> float:
    """Return `value` as a positive, finite float."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} is not a number; pass a positive float.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value!r} is out of range; pass a positive, finite number.")
    return float(value)


def check_fraction(name: str, value: Any) -> float:
    """Return `value` as a float strictly between 0 and 1."""
    if check_positive(name, value) >= 1:
        raise ValueError(f"{name}={value!r} is out of range; pass a number between 0 and 1.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown; choose one of {sorted(choices)}.")
    return value


def rows_at_once(width: int) -> int:
    """How many rows of `width` numbers to work on together, so that temporaries stay small."""
    return max(1, _BLOCK // width)


def check_memory(what: str, num_bytes: float, device: torch.device, remedy: str) -> None:
    """Refuse an allocation that is larger than the memory of `device`."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = psutil.virtual_memory().total
        # Some clusters hold a job to its share of a node by `ulimit -v`.
        limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if psutil.LINUX else -1
        total = min(total, limit) if limit > 0 else total
    if num_bytes > total:
        raise MemoryError(
            f"{what} would need {num_bytes / 2**30:,.1f} GiB, and {device} has "
            f"{total / 2**30:,.1f} GiB. {remedy}"
        )


def as_float_tensor(name: str, value: Any) -> Tensor:
    """Convert a user's tensor, array, list, number or pandas object to a floating tensor.

    A floating tensor keeps its dtype and device; everything else becomes float64. What is masked
    or missing becomes NaN.
    """
    if isinstance(value, Tensor) and not value.is_complex():
        return value.detach() if value.is_floating_point() else value.double()
    try:
        if isinstance(value, Tensor) or np.iscomplexobj(value := unmasked(value)):
            raise TypeError("these are complex; pass real and imaginary parts apart.")
        return torch.from_numpy(np.array(value, dtype=np.float64, order="C"))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must hold numbers in a regular shape (a tensor, array or list): {error}"
        ) from error


def unmasked(value: Any) -> Any:
    """Put NaN where entries are masked or missing: a conversion would take the number beneath."""
    if isinstance(value, list | tuple):
        plain = set(map(type, value)) <= {float, int}
        return value if plain else [unmasked(part) for part in value]
    if hasattr(value, "isna") and hasattr(value, "to_numpy"):  # pandas
        array, missing = value.to_numpy(), np.asarray(value.isna())
    elif hasattr(value, "filled") and hasattr(value, "mask"):  # NumPy or Astropy
        array = np.asarray(value)
        missing = np.broadcast_to(value.mask, array.shape)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        array, missing = value, np.isnat(value)
    else:
        return value
    if array.dtype.kind not in "fiubmMO" or not missing.any():
        return array
    return np.where(missing, math.nan, array.astype(float) if array.dtype.kind in "mM" else array)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep in the library this is called."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torchmc", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
