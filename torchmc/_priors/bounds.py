"""A start that lies on a bound of its prior, which no unconstrained position reaches."""

import math
from contextlib import suppress

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution, constraints

from torchmc._core.supports import base_constraint, is_plain_transformed, support_of, unwrapped
from torchmc._priors.quantiles import icdf
from torchmc._priors.stacked import Stacked

# The share of the prior that is left outside a moved start. Much nearer to the bound, the map to
# unconstrained space is so flat that an optimiser sees no slope.
INSET = 1e-4
# A bound may have been stated in float32, or computed from a width or a logarithm.
_ROUNDING = 4 * torch.finfo(torch.float32).eps


def moved_inside(prior: Distribution, value: Tensor) -> Tensor:
    """`value`, with each entry that lies on a bound of a continuous `prior` moved just inside."""
    prior = unwrapped(prior)
    if isinstance(prior, Stacked):
        return prior.columns.map(moved_inside, prior.parts, value)
    if base_constraint(support_of(prior)) is constraints.simplex:
        on_edge = (value == 0).any(-1, keepdim=True) & (value >= 0).all(-1, keepdim=True)
        return value.where(~on_edge, (1 - INSET) * value + INSET / value.shape[-1])
    low, high = _ends(prior, value)
    precision = torch.finfo(value.dtype)
    for bound, inward in (low, 1), (high, -1):
        depth, spacing = inward * (value - bound), precision.eps * bound.abs() + precision.tiny
        near = (depth <= 2 * spacing) & (depth >= -_ROUNDING * bound.abs() - spacing)
        if (near := near & bound.isfinite()).any():
            step = _step(prior, bound, high - low).maximum(4 * spacing)
            value = value.where(~near | (depth < -step), bound + inward * step)
    return value


def _ends(prior: Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    prior = unwrapped(prior)
    if isinstance(prior, dist.TransformedDistribution) and is_plain_transformed(prior):
        chain = dist.ComposeTransform(prior.transforms)
        if chain.bijective and not chain.domain.event_dim:
            first, second = (chain(end).to(like) for end in _ends(prior.base_dist, like))
            return first.minimum(second), first.maximum(second)
    support = base_constraint(support_of(prior))
    low, high = (
        torch.as_tensor(getattr(support, side, end), dtype=like.dtype, device=like.device)
        for side, end in (("lower_bound", -math.inf), ("upper_bound", math.inf))
    )
    return low, high


def _step(prior: Distribution, bound: Tensor, width: Tensor) -> Tensor:
    """A share of the width alone would be decades, at the foot of a log-uniform prior."""
    with suppress(NotImplementedError):
        tails = [icdf(prior, torch.full_like(bound, p)).to(bound) for p in (INSET, 1 - INSET)]
        return (torch.stack(tails) - bound).abs().amin(0).fmin(INSET * width)
    return INSET * width.nan_to_num(posinf=1.0)
