"""From a prior as users have it to torch's distributions."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.distributions import Distribution, Uniform

from torchmc._core.checks import warn_caller
from torchmc._core.distributions import integer_parameters
from torchmc._core.supports import support_of, unwrapped
from torchmc._priors.conditional import Conditional, is_function
from torchmc._priors.from_scipy import FromScipy, family_of, from_scipy, is_scipy
from torchmc._priors.stacked import Stacked
from torchmc._priors.unit_cube import UnitCube

_FORMS = "pass a distribution of torch or SciPy, a list of scalar ones, or a dict of those by name"


def is_prior(value: Any) -> bool:
    """Whether `value` is meant as a prior, and not as a function."""
    return isinstance(value, Distribution | UnitCube | Mapping | list | tuple) or is_scipy(value)


def as_prior(prior: Any, what: str = "prior") -> Any:
    """Return None, a `UnitCube`, a `Distribution`, or a dict of those and of `Conditional`s.

    Messages say `what`.
    """
    if prior is None or isinstance(prior, UnitCube):
        return prior
    if not hasattr(prior, "keys"):
        return as_distribution(f"The {what}", prior)
    prior = dict(prior)
    for name in prior:
        if not isinstance(name, str):
            raise TypeError(
                f"The {what} has the key {name!r}, but names must be strings. For parameters "
                "without names, pass a list of distributions."
            )
    return {str(name): _as_part(str(name), part, what) for name, part in prior.items()}


def _as_part(name: str, part: Any, what: str) -> Distribution | Conditional:
    if isinstance(part, Conditional):
        part = part.given
    if any(map(is_function, part if isinstance(part, list | tuple) else [part])):
        return Conditional(name, part)
    return as_distribution(f"The {what} of {name!r}", part)


def is_conditional(prior: Any) -> bool:
    """Whether a part of what `as_prior` has returned refers to other parameters."""
    return isinstance(prior, Mapping) and any(isinstance(p, Conditional) for p in prior.values())


def as_proposal(proposal: Any, what: str = "proposal") -> Any:
    """Return a `Distribution` or a dict of them, from any form of a prior that has a density."""
    if proposal is None or isinstance(proposal, UnitCube):
        raise TypeError(f"The {what} is {proposal!r}, which has no density; {_FORMS}.")
    if is_conditional(proposal := as_prior(proposal, what)):
        raise TypeError(f"The {what} cannot refer to other parameters here; {_FORMS}.")
    return proposal


def as_distribution(label: str, part: Any) -> Distribution:
    """Convert the prior of one parameter, which messages call `label`."""
    if isinstance(part, Distribution):
        check_parameters(label, part)
        return part
    if is_scipy(part):
        return from_scipy(label, part)
    if isinstance(part, np.ndarray) and part.ndim == 1:
        part = part.tolist()
    if isinstance(part, list | tuple) and part:
        return _stack(label, part)
    if isinstance(part, UnitCube):
        raise TypeError(f"{label} is a UnitCube, which can only be the whole of a prior.")
    if isinstance(part, type) and issubclass(part, Distribution):
        raise TypeError(f"{label} is the class {part.__name__}; call it with its parameters.")
    hint = " For a transform of the unit cube, pass UnitCube(transform, dim)." * callable(part)
    kind = "empty" if isinstance(part, list | tuple) else f"a {type(part).__name__}"
    raise TypeError(f"{label} is {kind}; {_FORMS}.{hint}")


def check_parameters(label: str, law: Distribution) -> None:
    """Refuse an infinite width, and warn of parameters that torch may have cut to integers."""
    core = unwrapped(law)
    width = core.high - core.low if isinstance(core, Uniform) else vars(core).get("scale")
    if isinstance(width, Tensor) and not width.is_meta and width.isinf().any():
        raise ValueError(
            f"{label} is improper: a {type(core).__name__} of infinite width. Give it a finite "
            "one; or, for `sample` alone, use pyro.distributions.ImproperUniform."
        )
    for group in integer_parameters(law):
        if len(group) > 1 and any(not any(tensor.stride()) for tensor in group):
            warn_caller(
                f"{label} has integer tensors as parameters: {law}. torch cuts a Python float "
                "beside an integer tensor to a whole number, so make the tensors floats."
            )


def _stack(label: str, given: Sequence[Any]) -> Distribution:
    """Entries of one SciPy family, or that repeat one object, are then evaluated together."""
    converted: dict[int, Distribution] = {}
    groups: dict[Hashable, list[int]] = {}
    for index, entry in enumerate(given):
        if id(entry) not in converted:
            converted[id(entry)] = _scalar(f"Entry {index} of {label[0].lower()}{label[1:]}", entry)
        groups.setdefault(_kind(converted[id(entry)]), []).append(index)
    if len({support_of(part).is_discrete for part in converted.values()}) > 1:
        raise ValueError(
            f"{label} lists both discrete and continuous distributions, which cannot share a "
            "vector; pass a dict that gives them separate names."
        )
    parts = [_merge([converted[id(given[i])] for i in group]) for group in groups.values()]
    return Stacked(parts, list(groups.values()))


def _scalar(label: str, entry: Any) -> Distribution:
    if isinstance(entry, int | float):
        raise TypeError(
            f"{label} is the number {entry!r}; {_FORMS}. For bounds, use "
            "scipy.stats.uniform(low, high - low)."
        )
    part = as_distribution(label, entry)
    if shape := part.batch_shape + part.event_shape:
        raise ValueError(
            f"{label} has shape {list(shape)}, but a list takes scalar distributions; pass a dict "
            "for parameters of other shapes."
        )
    return part


def _kind(part: Distribution) -> Hashable:
    if isinstance(part, FromScipy) and part.name is not None:
        return part.name, bool(part.lower.isfinite()), bool(part.upper.isfinite())
    return id(part)


def _merge(parts: list[Any]) -> Distribution:
    if all(part is parts[0] for part in parts):
        return parts[0]
    rows = [family_of(part.law)[1] for part in parts]
    return FromScipy(parts[0].law.dist(**{k: np.array([row[k] for row in rows]) for k in rows[0]}))
