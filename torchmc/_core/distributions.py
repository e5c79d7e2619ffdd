"""Moving `torch.distributions` objects between devices and dtypes, which torch cannot do."""

import copy
import copyreg
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, ExpTransform, Transform, constraints
from torch.distributions.constraints import Constraint

# torch's copy or pickle of an inverse transform forgets what it inverts, and fails when used. That
# would break every target, kernel or module that holds a Gumbel, say.
copyreg.pickle(
    type(ExpTransform().inv), lambda inverse: (object.__new__, (type(inverse),), vars(inverse))
)

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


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
            # From the original, since a copy of a transform drops some of its attributes.
            vars(twin).update(visit(dict(vars(item if isinstance(item, Transform) else twin))))
            if isinstance(getattr(twin, "_inv", None), weakref.ref):
                twin._inv = None  # type: ignore[union-attr]
            if after_cast := getattr(twin, "_after_cast", None):
                after_cast()
            if isinstance(twin, Distribution) and not validate:
                twin._validate_args = False
        return copies[id(item)]

    return visit(value)


def cast_distribution(value: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Copy a distribution to `dtype` and `device`, detached and with validation off."""
    whole = {id(tensor) for group in integer_parameters(value) for tensor in group}
    return map_tensors(
        value,
        lambda t: t.detach().to(device, dtype if t.is_floating_point() or id(t) in whole else None),
        validate=False,
    )


def integer_parameters(value: Any) -> list[list[Tensor]]:
    """For each distribution inside `value`, the real parameters that were given as integers.

    torch takes those, and then cannot draw.
    """
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [group for part in parts for group in integer_parameters(part)]
    if not isinstance(value, Distribution):
        return []
    own = {k: v for k, v in vars(value).items() if isinstance(v, Tensor) and v.dtype in _INTEGERS}
    declared = value.arg_constraints if own and declares_parameters(value) else {}
    group = [own[k] for k, rule in declared.items() if k in own and not _is_whole(rule)]
    return [group] * bool(group) + integer_parameters(vars(value))


def declares_parameters(law: Distribution) -> bool:
    """Whether `law.arg_constraints` can be asked for; a user's own class may not have any."""
    own = type(law).arg_constraints is not Distribution.arg_constraints
    return own or "arg_constraints" in vars(law)


def _is_whole(rule: Constraint) -> bool:
    return not constraints.is_dependent(rule) and rule.is_discrete


def tensors_of(value: Any) -> list[Tensor]:
    """List the tensors inside a distribution or a dict of them."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found
