"""What torch's validation would refuse, as masks that need no look from the host.

Without validation, torch scores impossible values and parameters by formulas that do not hold
there, often with a finite result. Only bounds are checked: fractional counts and soft labels are in
common use, and score sensibly.
"""

import functools
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution, constraints
from torch.distributions.utils import lazy_property

from torchmc._core.distributions import declares_parameters, tensors_of
from torchmc._core.supports import base_constraint, is_plain_transformed

# Validation has one switch for all threads, and the last to leave `no_validation` sets it back.
_SWITCH = threading.Lock()
_earlier: list[bool] = []


def checked_log_prob(law: Any, value: Tensor) -> Tensor:
    """`law.log_prob(value)`, and `-inf` where the value or a parameter is out of bounds."""
    log_prob = rule_out(law.log_prob(value), beyond_bounds(law, value))
    return rule_out(log_prob, invalid_parameters(law))


def rule_out(log_prob: Tensor, mask: Tensor | None) -> Tensor:
    return log_prob if mask is None else torch.where(mask, -math.inf, log_prob)


def beyond_bounds(law: Any, value: Tensor) -> Tensor | None:
    """Where `value` lies beyond the bounds of `law`, by batch entry; None if it has no bounds."""
    if is_plain_transformed(law):
        for transform in reversed(law.transforms):
            value = transform.inv(value)
    elif not _only_wraps(law):
        return _outside(law.support, value) if _has_support(law) else None
    return _seen_from(law, law.base_dist, beyond_bounds(law.base_dist, value))


def invalid_parameters(law: Any) -> Tensor | None:
    """Where `law` has a parameter that it does not allow, by batch entry; None if it cannot."""
    masks = [_breaks(constraint, value) for constraint, value in _own_parameters(law)]
    masks += [_seen_from(law, part, invalid_parameters(part)) for part in _parts(law)]
    found = [mask for mask in masks if mask is not None]
    return functools.reduce(torch.logical_or, found) if found else None


def bounded_parameters(law: Any) -> list[Tensor]:
    """The tensors that `invalid_parameters` looks at."""
    own = [value for _, value in _own_parameters(law)]
    return own + [value for part in _parts(law) for value in bounded_parameters(part)]


def _only_wraps(law: Any) -> bool:
    of_pyro = {"MaskedDistribution", "ExpandedDistribution"}
    return isinstance(law, dist.Independent) or type(law).__name__ in of_pyro


def _has_support(law: Any) -> bool:
    return isinstance(law, Distribution) and type(law).support is not Distribution.support


def _parts(law: Any) -> list[Distribution]:
    if isinstance(law, dist.MixtureSameFamily):
        return [law.mixture_distribution, law.component_distribution]
    return [law.base_dist] if isinstance(getattr(law, "base_dist", None), Distribution) else []


def _own_parameters(law: Any) -> Iterator[tuple[constraints.Constraint, Tensor]]:
    # The commonest family needs no check: the logarithm of its scale gives NaN.
    if not isinstance(law, Distribution) or isinstance(law, dist.Normal) or _only_wraps(law):
        return
    for name, constraint in law.arg_constraints.items() if declares_parameters(law) else ():
        unused = name not in vars(law) and isinstance(getattr(type(law), name, None), lazy_property)
        base = base_constraint(constraint)
        bounded = hasattr(base, "lower_bound") or hasattr(base, "upper_bound")
        if not unused and (bounded or base is constraints.simplex):
            value = getattr(law, name, None)
            if isinstance(value, Tensor):
                yield constraint, value


def _breaks(constraint: constraints.Constraint, value: Tensor) -> Tensor | None:
    if constraint is constraints.simplex:
        return (value < 0).any(-1)
    if constraint.is_discrete:
        return _outside(constraint, value)
    if not (constraint.event_dim or tensors_of(constraint)):
        value = compact(value)
    # NaN is a fault to report, and shows in the log density.
    faulty = value.isnan()
    faulty = faulty.flatten(-constraint.event_dim).any(-1) if constraint.event_dim else faulty
    return ~(constraint.check(value) | faulty)


def compact(value: Tensor) -> Tensor:
    """Undo broadcasting, by which one scale has become as many as there are data."""
    return value[tuple(slice(None if stride else 1) for stride in value.stride())]


def _outside(support: Any, value: Tensor) -> Tensor | None:
    if support is constraints.boolean:
        return (value < 0) | (value > 1)
    lower, upper = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    if lower is None:
        return None if upper is None else value > upper
    return value < lower if upper is None else (value < lower) | (value > upper)


def _seen_from(law: Any, part: Distribution, mask: Tensor | None) -> Tensor | None:
    """Turn a mask over the batch of `part` into one over that of `law`, which holds it."""
    if mask is None:
        return None
    count = len(law.event_shape) - len(part.event_shape)
    if isinstance(law, dist.MixtureSameFamily):
        count = int(part is law.component_distribution)
    if (count := min(count, mask.ndim)) > 0:
        mask = mask.flatten(-count).any(-1)
    return mask & getattr(law, "_mask", True)


@contextmanager
def no_validation() -> Iterator[None]:
    """Validation branches on values, which `vmap` cannot do, and reads them from the device."""
    with _SWITCH:
        _earlier.append(Distribution._validate_args)
        Distribution._validate_args = False
    try:
        yield
    finally:
        with _SWITCH:
            Distribution._validate_args = _earlier.pop()
