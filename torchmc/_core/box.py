"""Boxes, and calls of users' functions that take points along the last axis."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._core.checks import as_float_tensor, unmasked

# The most points that a user's function sees at once, unless the user says otherwise.
CHUNK_SIZE = 2**14


@dataclass(frozen=True)
class Box:
    """Lower and upper bounds, each of shape `[n]`."""

    lower: Tensor
    upper: Tensor

    def clamp(self, x: Tensor) -> Tensor:
        return torch.clamp(x, self.lower, self.upper)

    def from_unit(self, unit: Tensor) -> Tensor:
        """Map points of the unit cube into the box."""
        return self.clamp(torch.lerp(self.lower, self.upper, unit.to(self.lower)))


def as_box(bounds: Any, *, like: Tensor | None = None, finite: bool = False) -> Box:
    """Read `bounds=(lower, upper)`, or SciPy's `Bounds`.

    With `like`, points of shape `[..., n]`, the box takes their size, dtype and device.
    Without, it follows the first bound that is a tensor, and is float64 if neither is.
    """
    if bounds is None and like is not None:
        bounds = (None, None)
    labelled = isinstance(bounds, Box) or (hasattr(bounds, "lb") and hasattr(bounds, "ub"))
    if labelled:
        bounds = (bounds.lower, bounds.upper) if isinstance(bounds, Box) else (bounds.lb, bounds.ub)
    elif hasattr(bounds, "to_numpy"):  # iterating over a data frame gives its labels
        bounds = bounds.to_numpy()
    if isinstance(bounds, Mapping | set) or not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(
            f"bounds={bounds!r} is not a pair; pass (lower, upper), each a number or one value per "
            "coordinate. For a list of (low, high) pairs, pass tuple(zip(*pairs))."
        )
    if isinstance(bounds, list) and all(isinstance(v, tuple) and len(v) == 2 for v in bounds):
        raise ValueError(
            f"bounds={bounds!r} is ambiguous; pass the tuple (lower, upper). If these are "
            f"(low, high) pairs, one per coordinate, that is {tuple(zip(*bounds, strict=True))!r}; "
            f"otherwise it is {tuple(bounds)!r}."
        )
    given = list(bounds)
    lower, upper = _side(given[0], -math.inf), _side(given[1], math.inf)
    if like is None:
        tensors = [side for side in given if isinstance(side, Tensor)]
        model = as_float_tensor("bounds", tensors[0]) if tensors else lower
        size = max(lower.numel(), upper.numel(), 1)
    else:
        model, size = like, like.shape[-1]
    if any(side.ndim > 1 or side.numel() not in (1, size) for side in (lower, upper)):
        raise ValueError(
            f"bounds have shapes {list(lower.shape)} and {list(upper.shape)}; pass (lower, upper), "
            f"each a number or {size} values, one per coordinate."
        )
    square = lower.shape == upper.shape == (2,) and not labelled
    lower, upper = lower.to(model).expand(size), upper.to(model).expand(size)
    empty = ~(lower <= upper) | lower.isposinf() | upper.isneginf()
    if empty.any():
        i = int(empty.nonzero()[0])
        raise ValueError(
            f"bounds leave no room for coordinate {i}: lower is {lower[i]:g} and upper is "
            f"{upper[i]:g}. Pass (lower, upper) with lower <= upper."
            + " For (low, high) pairs, one per coordinate, pass tuple(zip(*pairs))."
            * square
        )
    if finite and not (upper - lower).isfinite().all():
        raise ValueError(
            f"bounds must be finite here, but lower={lower.tolist()} and upper={upper.tolist()}."
        )
    if square:
        _refuse_if_pairs(bounds, Box(lower, upper), like)
    return Box(lower, upper)


def _refuse_if_pairs(bounds: Any, box: Box, starts: Tensor | None) -> None:
    """Refuse 2 x 2 `bounds` that may be SciPy's (low, high) pairs, one for each coordinate."""
    (low_0, high_0), (low_1, high_1) = bounds
    low = _side([low_0, low_1], -math.inf).to(box.lower)
    high = _side([high_0, high_1], math.inf).to(box.lower)
    if not (low < high).all() or (torch.equal(low, box.lower) and torch.equal(high, box.upper)):
        return
    # A tuple of two lists or arrays is the documented form, and is doubted only for a reason.
    documented = isinstance(bounds, tuple) and not any(isinstance(v, tuple) for v in bounds)
    odd = bool((box.lower == box.upper).any())
    if starts is not None:
        odd |= torch.equal(starts.clamp(low, high), starts) > torch.equal(box.clamp(starts), starts)
    if odd or not documented:
        raise ValueError(
            "bounds is ambiguous. If its two parts are the lower and the upper bounds, pass "
            f"scipy.optimize.Bounds({box.lower.tolist()}, {box.upper.tolist()}). If each is a "
            f"(low, high) pair, pass scipy.optimize.Bounds({low.tolist()}, {high.tolist()})."
        )


def _side(side: Any, missing: float) -> Tensor:
    if side is None:
        side = missing
    elif isinstance(side, list | tuple):
        side = [missing if v is None else v.item() if isinstance(v, Tensor) else v for v in side]
    return as_float_tensor("bounds", side)


def call_on_points(name: str, fn: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """Call `fn` on the rows of `x`, and return a real tensor that has one row for each."""
    if not callable(fn):
        raise TypeError(f"{name}={fn!r} is not callable; pass a function of a tensor of points.")
    convention = (
        f"{name} was given points as one {x.dtype} tensor of shape {list(x.shape)}, a point per "
        "row: read coordinates as x[..., 0] and reduce with dim=-1."
    )
    try:
        out = fn(x)
    except Exception as error:
        error.add_note(convention)
        raise
    if out is None:
        raise TypeError(f"{name} returned None; return one value per point.")
    if isinstance(out, list | tuple) and out and all(getattr(p, "ndim", 0) == 1 for p in out):
        out = torch.stack([torch.as_tensor(part, device=x.device) for part in unmasked(out)], -1)
    elif not isinstance(out, Tensor):
        out = torch.from_numpy(np.array(unmasked(out)))
    if out.is_complex():
        raise TypeError(f"{name} returned complex values; return real ones.")
    if out.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"{name} returned shape {list(out.shape)}, not a row per point. {convention}"
        )
    # A copy, since compiled code often returns one buffer from every call.
    return out.to(x.device, copy=True)


def call_scalar(name: str, fn: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """Call `fn` on the rows of `x`, and return one number for each, with shape `[len(x)]`."""
    out = call_on_points(name, fn, x)
    if out.numel() != len(x):
        raise ValueError(
            f"{name} returned shape {list(out.shape)} for points of shape {list(x.shape)}; return "
            "one number per point, for example with .sum(-1)."
        )
    return out.reshape(len(x))
