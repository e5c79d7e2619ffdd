"""Moving `torch.distributions` objects between devices and dtypes, which torch cannot do."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint


def map_tensors(value: Any, fn: Callable[[Tensor], Tensor], *, validate: bool = True) -> Any:
    """Copy a distribution, or a dict of them, with `fn` applied to every tensor inside.

    `validate=False` also turns off argument validation, which reads values back to the host.
    """
    copies: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor):
            return fn(item)
        if isinstance(item, dict):
            return {key: visit(part) for key, part in item.items()}
        if type(item) in (list, tuple):
            return type(item)(visit(part) for part in item)
        if not isinstance(item, Distribution | Transform | Constraint | nn.Module):
            return item
        if id(item) not in copies:  # a transform and its inverse refer to each other
            twin = copies[id(item)] = copy.copy(item)
            # From the original, since a copy of an inverse transform forgets what it inverts.
            vars(twin).update(visit(dict(vars(item if isinstance(item, Transform) else twin))))
            if isinstance(getattr(twin, "_inv", None), weakref.ref):
                twin._inv = None  # type: ignore[union-attr]
            if hasattr(twin, "_after_cast"):
                twin._after_cast()
            if isinstance(twin, Distribution) and not validate:
                twin._validate_args = False
        return copies[id(item)]

    return visit(value)


def cast_distribution(value: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Copy a distribution to `dtype` and `device`, detached and with validation off."""
    return map_tensors(
        value,
        lambda t: t.detach().to(device, dtype if t.is_floating_point() else None),
        validate=False,
    )


def tensors_of(value: Any) -> list[Tensor]:
    """List the tensors inside a distribution or a dict of them."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found
