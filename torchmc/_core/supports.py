"""Where a distribution really has its mass, which torch does not always declare."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import ComposeTransform, Distribution, Transform, biject_to, constraints
from torch.distributions.transforms import identity_transform

_RANGES = (
    type(constraints.real),
    constraints.greater_than,
    constraints.greater_than_eq,
    constraints.less_than,
    constraints.interval,
    constraints.half_open_interval,
)


def base_constraint(support: constraints.Constraint) -> constraints.Constraint:
    """Strip the wrappers that only regroup a constraint's axes."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def unwrapped(distribution: Any) -> Any:
    """Strip the wrappers that only regroup a distribution's axes."""
    while isinstance(distribution, dist.Independent):
        distribution = distribution.base_dist
    return distribution


def is_plain_transformed(fn: Any) -> bool:
    """Whether `fn` takes its support from its last transform, and so forgets that of its base."""
    return (
        isinstance(fn, dist.TransformedDistribution)
        and type(fn).support is dist.TransformedDistribution.support
    )


def is_angle(distribution: Any) -> bool:
    """Whether the density repeats every 2 pi. Such distributions declare all reals as support."""
    distribution = unwrapped(distribution)
    if isinstance(distribution, dist.MixtureSameFamily):
        return is_angle(distribution.component_distribution)
    of_pyro = type(distribution).__name__ in ("SineBivariateVonMises", "SineSkewed")
    return of_pyro or isinstance(distribution, dist.VonMises)


def support_of(distribution: Distribution) -> constraints.Constraint:
    """The declared support; all real numbers if there is none, and one turn for an angle."""
    if is_angle(distribution):
        turn, event_dim = constraints.interval(-math.pi, math.pi), len(distribution.event_shape)
        return constraints.independent(turn, event_dim) if event_dim else turn
    with suppress(NotImplementedError):
        if (support := distribution.support) is not None and not constraints.is_dependent(support):
            return support
    return constraints.independent(constraints.real, len(distribution.event_shape))


def bijection_onto(distribution: Any) -> Transform:
    """A map from real numbers onto the support; NotImplementedError if there is none."""
    distribution = unwrapped(distribution)
    if hasattr(distribution, "_bijection"):
        return distribution._bijection()
    if is_plain_transformed(distribution) and all(t.bijective for t in distribution.transforms):
        return ComposeTransform([bijection_onto(distribution.base_dist), *distribution.transforms])
    if not isinstance(distribution.support, constraints.Constraint):
        raise NotImplementedError
    support = support_of(distribution)
    if base_constraint(support) is constraints.real:
        return identity_transform
    transform = biject_to(support)
    parts = getattr(transform, "parts", [])
    return _Stretched(parts) if type(support) in _RANGES and len(parts) == 2 else transform


class _Stretched(ComposeTransform):
    """torch's exponential or logistic map and its affine one, with a much quicker Jacobian."""

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        head: Any = self.parts[0]
        scale = vars(self.parts[1])["scale"]
        stretch = scale.abs().log() if isinstance(scale, Tensor) else math.log(abs(scale))
        return head.log_abs_det_jacobian(x, None) + stretch


def within(distribution: Distribution, value: Tensor, lead: torch.Size) -> Tensor:
    """Whether `value` lies in the support and in that of every base, for each entry of `lead`."""
    inside = support_of(distribution).check(value).reshape(*lead, -1).all(-1)
    if isinstance(distribution, dist.Independent):
        return inside & within(distribution.base_dist, value, lead)
    if isinstance(distribution, dist.TransformedDistribution) and is_plain_transformed(
        distribution
    ):
        value = ComposeTransform(distribution.transforms).inv(value)
        return inside & within(distribution.base_dist, value, lead)
    return inside


class Interior:
    """Tests values `[C, ...]` for lying in a support, and off its bounds if it is continuous.

    A continuous value meets a bound only by rounding.
    """

    def __init__(self, distribution: Distribution) -> None:
        support = support_of(distribution)
        base = constraints.real if support.is_discrete else base_constraint(support)
        self.lower = getattr(base, "lower_bound", -math.inf)
        self.upper = getattr(base, "upper_bound", math.inf)
        self.further = None if _is_range(unwrapped(distribution)) else distribution

    def __call__(self, value: Tensor) -> Tensor:
        inside = (value > self.lower) & (value < self.upper)
        inside = inside.flatten(1).all(1) if inside.ndim > 1 else inside
        if self.further is None:
            return inside
        return inside & within(self.further, value, value.shape[:1])


def _is_range(distribution: Any) -> bool:
    """Whether all that lies between the declared bounds is in the support."""
    if hasattr(distribution, "_bijection"):
        return all(_is_range(unwrapped(part)) for part in distribution.parts)
    kind = type(base_constraint(support_of(distribution)))
    return kind in _RANGES and not is_plain_transformed(distribution)


class NoFixedMap(Transform):
    """Stands for the map of a site that has none of its own, and refuses to be used."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason

    def _call(self, x: Tensor) -> Tensor:
        raise ValueError(
            f"{self.reason}, so it cannot take a proposal over constrained values. Move it with a "
            "kernel such as KernelHMC or RandomWalk."
        )

    _inverse = _call
