"""A kernel's options as plain values, under the names by which users pass them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from torchmc._core.stateful import Stateful

_MOST_LISTED = 32


def describe(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Entries such as `("kernel.step_size", 0.1)`. Functions and unknown objects have none."""
    parts: dict[Any, Any] = {}
    if isinstance(value, Tensor):
        yield key, _numbers(value)
    elif _is_plain(value):
        yield key, _plain(value)
    elif isinstance(value, Mapping):
        yield key, sorted(map(str, value))
        parts = dict(value)
    elif isinstance(value, list | tuple | nn.ModuleList):
        yield f"len({key})", len(value)
        parts = dict(enumerate(value))
    elif isinstance(value, Stateful):
        # A class that users never see says what they passed to get it.
        yield key, getattr(value, "_recorded_as", type(value).__name__)
        parts = _arguments(value)
    elif isinstance(value, Distribution | Transform):
        yield key, type(value).__name__
        parts = _parameters(value)
    elif hasattr(value, "columns"):  # a block of Gibbs
        yield from describe(key, value.columns)
    for name, part in parts.items():
        yield from describe(f"{key}.{name}", part)


def _arguments(module: Stateful) -> dict[str, Any]:
    """What the constructor was given: the attribute `_given_x`, `_x` or `x` for its argument x."""
    found: dict[str, Any] = {
        name: part for name, part in module.named_children() if name == "kernels"
    }
    for kind in type(module).__mro__:
        if "__init__" not in vars(kind):
            continue
        _, *parameters = inspect.signature(vars(kind)["__init__"]).parameters.items()
        for name, parameter in parameters:
            keys = [key for key in (f"_given_{name}", f"_{name}", name) if hasattr(module, key)]
            held = [getattr(module, k) for k in keys if not inspect.ismethod(getattr(module, k))]
            if held or parameter.default is None:
                found[name] = held[0] if held else None
        # The constructors further up than one of the library's are no concern of users.
        if kind.__module__.startswith("torchmc."):
            break
    return found


def _parameters(value: Distribution | Transform) -> dict[str, Any]:
    names = {*vars(value), "mixture_distribution", "component_distribution"}
    with suppress(NotImplementedError):
        names.update(getattr(value, "arg_constraints", ()))
    # These follow from `scale_tril`, with rounding that differs between machines.
    names -= {"covariance_matrix", "precision_matrix"}
    return {k: getattr(value, k) for k in sorted(names) if k[0] != "_" and hasattr(value, k)}


def _numbers(tensor: Tensor) -> Any:
    """The values, or if they are many, the shape and two weighted sums."""
    if tensor.numel() <= _MOST_LISTED:
        return tensor.tolist()
    flat = tensor.detach().cpu().double().flatten()
    weighted = flat * torch.linspace(1, 2, len(flat), dtype=flat.dtype, device="cpu")
    return [list(tensor.shape), weighted.relu().sum().item(), (-weighted).relu().sum().item()]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def _plain(value: Any) -> Any:
    """Strip subclasses such as NumPy's float64, which a file may not hold."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return next((kind(value) for kind in (bool, int, float, str) if isinstance(value, kind)), None)
