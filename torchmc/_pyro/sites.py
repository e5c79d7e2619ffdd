"""What one sample statement contributes: its support, its map to real space and its density."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from pyro.distributions import MaskedDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Transform, biject_to, constraints
from torch.distributions.constraints import Constraint
from torch.distributions.transforms import identity_transform

from torchmc._core.supports import base_constraint, is_angle
from torchmc._core.validity import beyond_bounds, invalid_parameters, rule_out
from torchmc._priors import Period

# Pyro's messages are typed as dicts whose every entry is optional.
Message = Any

_WRAPPERS = (dist.Independent, MaskedDistribution, ExpandedDistribution)


@dataclass(frozen=True)
class Latent:
    """A continuous latent site.

    Attributes:
        transform: From unconstrained to constrained.
        moving: Whether the support depends on other sites. If so, `support` and `transform` are
            only those of the first run.
        overstated: Whether the declared support may be larger than the true one.
        period: The two ends, if the site is periodic.
        stated: Its prior, if that depends on no other site.
    """

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    support: Constraint
    transform: Transform
    moving: bool = False
    overstated: bool = False
    period: Period | None = None
    stated: dist.Distribution | None = None

    @property
    def free_shape(self) -> torch.Size:
        return torch.Size(self.transform.inverse_shape(self.shape))


def support_of(fn: Any) -> Constraint:
    """The support of a distribution; for a mixture, the union of its components' supports."""
    support = fn.support
    core = unwrap(fn)
    if is_angle(core):
        return constraints.interval(-math.pi, math.pi)
    if isinstance(core, dist.MixtureSameFamily):
        support = support_of(core.component_distribution)
        if any(isinstance(bound, Tensor) for bound in parameters_of(support)):
            return constraints.real
    return support


def bijection(name: str, support: Constraint) -> Transform:
    """The map from real space onto `support`, which is the one that Pyro's own kernels use."""
    if base_constraint(support) is constraints.real:
        return identity_transform
    try:
        transform = biject_to(base_constraint(support))
    except NotImplementedError as error:
        raise ValueError(
            f"torch has no map from real vectors onto {support}, the support of the site "
            f"{name!r}. Reparameterise the site."
        ) from error
    parts: list[Transform] = getattr(transform, "parts", [])
    # torch follows `exp` by `0 + 1 * x` for positive values, which triples the cost.
    if len(parts) == 2 and all(type(p) is float for p in parameters_of(support)):
        head, tail = parts
        if isinstance(tail, dist.AffineTransform) and (tail.loc, tail.scale) == (0, 1):
            return head
    return transform


def parameters_of(support: Any) -> list[Any]:
    """The bounds that define a support, at any depth."""
    if isinstance(support, Constraint):
        support = [
            v for k, v in vars(support).items() if k.endswith(("bound", "constraint", "seq"))
        ]
    if isinstance(support, list | tuple):
        return [leaf for part in support for leaf in parameters_of(part)]
    return [support]


def same_support(first: Constraint, second: Constraint) -> bool:
    """Whether two supports are the same set. This reads from the device."""
    if first is second:
        return True
    ours, theirs = parameters_of(first), parameters_of(second)
    return (
        type(base_constraint(first)) is type(base_constraint(second))
        and len(ours) == len(theirs)
        and all(bool(torch.as_tensor(a == b).all()) for a, b in zip(ours, theirs, strict=True))
    )


def off_the_bounds(support: Constraint, value: Tensor | float) -> Tensor | bool:
    """Whether a transformed value is inside its support, and has not rounded onto its edge."""
    base = base_constraint(support)
    lower, upper = getattr(base, "lower_bound", -math.inf), getattr(base, "upper_bound", math.inf)
    if base is constraints.simplex:
        lower = 0.0
    inside = (value > lower) & (value < upper)
    return inside.all() if isinstance(inside, Tensor) else inside


def unwrap(fn: Any) -> Any:
    """Strip the wrappers that only reshape or mask a distribution."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def is_masked(site: Message) -> bool:
    """Whether a mask may remove part of the site's density."""
    fn, core = site["fn"], unwrap(site["fn"])
    while fn is not core:
        if isinstance(fn, MaskedDistribution) and fn._mask is not True:
            return True
        fn = fn.base_dist
    return site["mask"] is not None and site["mask"] is not True


def weigh(log_prob: Tensor, scale: Any, mask: Any) -> Tensor:
    """Apply a site's scale and mask; Pyro's function is slow to find that there are none."""
    plain = mask is None and isinstance(scale, float) and scale == 1
    return log_prob if plain else scale_and_mask(log_prob, scale, mask)


def score(site: Message, *, check: bool, guard: bool) -> Tensor:
    """The site's log density before masks and scales.

    It is `-inf` beyond the site's bounds with `check`, and at invalid parameters with `guard`.
    """
    fn, value = site["fn"], site["value"]
    log_prob = fn.log_prob(value, *site["args"], **site["kwargs"])
    if check:
        log_prob = rule_out(log_prob, beyond_bounds(fn, value))
    return rule_out(log_prob, invalid_parameters(fn)) if guard else log_prob
