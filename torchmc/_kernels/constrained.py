"""Proposals that users state over constrained values, seen from unconstrained space."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import (
    Distribution,
    Independent,
    Normal,
    TransformedDistribution,
    constraints,
)

from torchmc._core.distributions import map_tensors
from torchmc._core.supports import support_of, within
from torchmc._priors import fold, folded_log_prob
from torchmc._spaces.space import Site, Space


def draw(distribution: Distribution, shape: Any = ()) -> Tensor:
    """`distribution.sample(shape)`, but `Normal.sample` reads its scale back from the device."""
    base: Any = distribution
    while type(base).sample in (Independent.sample, TransformedDistribution.sample):
        base = base.base_dist
    if type(base).sample is Normal.sample:
        return distribution.rsample(shape).detach()
    return distribution.sample(shape) if shape else distribution.sample()


def to_free(site: Site, value: Tensor, dtype: torch.dtype) -> Tensor:
    """Map `value` `[C, ...]` to this site's columns; rows outside its support become NaN.

    A NaN position has zero density. Some inverse transforms would clamp such a value instead.
    """
    value = value.to(dtype)
    if site.period is not None:
        value = fold(value, site.period)
    free = site.transform.inv(value).reshape(len(value), -1)
    if site.prior is None:
        return free
    return torch.where(site.contains(value)[:, None], free, math.nan)


def joint_log_prob(distribution: Distribution, value: Tensor, lead: torch.Size) -> Tensor:
    """The log density summed over all but the axes `lead`, and `-inf` outside the support.

    There torch either raises or, without validation, often returns a finite number.
    """
    if distribution._validate_args:
        distribution = map_tensors(distribution, Tensor.detach, validate=False)
    total = distribution.log_prob(value).reshape(*lead, -1).sum(-1)
    return torch.where(within(distribution, value, lead), total, -math.inf)


def conform(distribution: Any, name: str, site: Site, shape: tuple[int, ...]) -> Distribution:
    """Check a proposal for `site`, and broadcast it so that its draws have `shape`."""
    if not isinstance(distribution, Distribution):
        raise TypeError(
            f"The proposal for {name!r} is a {type(distribution).__name__}; it must be a "
            "torch.distributions.Distribution, not a draw from one."
        )
    if support_of(distribution).is_discrete != site.discrete:
        kind = "discrete" if site.discrete else "continuous"
        raise ValueError(
            f"{name!r} is {kind}, and its proposal, a {type(distribution).__name__}, is not. "
            "A parameter is discrete if its prior is."
        )
    batch, event = distribution.batch_shape, distribution.event_shape
    if batch + event == shape:
        return distribution
    wanted = shape[: len(shape) - len(event)]
    fits = all(size in (1, goal) for size, goal in zip(batch[::-1], wanted[::-1], strict=False))
    if wanted + tuple(event) != shape or len(batch) > len(wanted) or not fits:
        raise ValueError(
            f"The proposal for {name!r} draws shape {list(batch + event)}; expected {list(shape)}."
        )
    return distribution.expand(torch.Size(wanted))


class Unconstrained(Distribution):
    """Independent distributions over the sites of `space`, as one over positions `[C, D]`.

    Args:
        batched: Whether each part has a leading chain axis, or is shared by all chains.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]
    support = constraints.real_vector

    def __init__(
        self, parts: Mapping[str, Distribution], space: Space, num_chains: int, *, batched: bool
    ) -> None:
        self.parts, self.space, self.batched = parts, space, batched
        super().__init__(torch.Size([num_chains]), torch.Size([space.dim]), validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        columns = []
        for name, site in self.space.sites.items():
            value = draw(self.parts[name], shape[: -2 if self.batched else -1])
            columns.append(to_free(site, value.reshape(-1, *site.shape), self.space.dtype))
        return torch.cat(columns, 1).view(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        lead, finite = value.shape[:-1], value.isfinite().all(-1)
        position = torch.where(finite[..., None], value, 0.0)
        total = torch.zeros_like(position[..., 0])
        for name, site in self.space.sites.items():
            free = site.free(position)
            point = site.transform(free)
            jacobian = site.transform.log_abs_det_jacobian(free, point).reshape(*lead, -1).sum(-1)
            if site.period is None:
                total = total + joint_log_prob(self.parts[name], point, lead) + jacobian
            else:
                total = total + folded_log_prob(self.parts[name], point, site.period) + jacobian
        return torch.where(finite, total, -math.inf)
