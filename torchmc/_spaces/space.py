"""The map between named, constrained values and one flat real vector."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution, Transform, constraints
from torch.distributions.transforms import identity_transform

from torchmc._core.checks import as_float_tensor
from torchmc._core.distributions import cast_distribution
from torchmc._core.supports import Interior, NoFixedMap, bijection_onto, support_of, unwrapped
from torchmc._priors import Period, Turned, moved_inside, off_the_seam, period_of

Values = Tensor | dict[str, Tensor]
# A distribution of torch or SciPy, a list of scalar ones, a dict of those and of functions that
# return them, or a `UnitCube`.
Prior = Any

UNNAMED = "x"


def sum_rows(tensor: Tensor) -> Tensor:
    """Sum over everything but the leading axis."""
    return tensor if tensor.ndim == 1 else tensor.flatten(1).sum(1)


def sum_last(tensor: Tensor) -> Tensor:
    """`tensor.sum(-1)` as a product, which on many short rows takes a fifth of the time."""
    return tensor.matmul(tensor.new_ones(tensor.shape[-1]))


def all_rows(mask: Tensor) -> Tensor:
    """Logical and over everything but the leading axis."""
    return mask if mask.ndim == 1 else mask.flatten(1).all(1)


def by_name(values: Values) -> dict[str, Tensor]:
    """View values as a dict; a bare tensor is called "x"."""
    return values if isinstance(values, dict) else {UNNAMED: values}


@dataclass(frozen=True)
class Site:
    """One named parameter.

    Attributes:
        shape: Of the constrained value.
        free_shape: Of the unconstrained value; a 3-simplex has 2 free entries.
        transform: From unconstrained to constrained. A discrete site keeps its values as they are.
        columns: Where the site lies in the flat vector.
        period: The two ends of a periodic parameter, NaN in entries that are not; else None.
    """

    shape: torch.Size
    free_shape: torch.Size
    transform: Transform
    columns: slice
    prior: Distribution | None = None
    discrete: bool = False
    period: Period | None = None

    @cached_property
    def contains(self) -> Interior:
        """From values `[C, ...]` to whether each lies strictly inside the prior's support."""
        assert self.prior is not None
        return Interior(self.prior)

    def free(self, position: Tensor) -> Tensor:
        """This site's part of `position` `[..., D]`, in its own shape."""
        if not self.free_shape:
            return position[..., self.columns.start]
        return position[..., self.columns].reshape(position.shape[:-1] + self.free_shape)

    def constrain(self, free: Tensor) -> Tensor:
        """Map to the constrained value. Categories are integers, so that they can index."""
        is_category = isinstance(unwrapped(self.prior), dist.Categorical)
        return free.long() if is_category else self.transform(free)


class Space:
    """Names, shapes, supports and priors of the parameters, on one dtype and device.

    Args:
        parts: For each name its prior, or just its shape if it is unconstrained and has none.
        named: Whether users see a dict. If not, there is one part and they see its tensor.

    Attributes:
        stated: The priors in the precision in which the user made them.
        hint: What may have been misread, for a note on an error in the first evaluation.
        parents: For each prior that is a function of other parameters, their names.
    """

    hint = ""
    parents: Mapping[str, list[str]] = MappingProxyType({})

    def __init__(
        self,
        parts: Mapping[str, Distribution | torch.Size],
        *,
        named: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.named, self.dtype, self.device = named, dtype, device
        self.sites: dict[str, Site] = {}
        self.stated = {k: part for k, part in parts.items() if isinstance(part, Distribution)}
        self.dim = 0
        for name, part in parts.items():
            self.sites[name] = self._site(name, part)
            self.dim = self.sites[name].columns.stop
        if self.dim == 0:
            raise ValueError("The target has no parameters; `init` or the prior is empty.")

    def _site(self, name: str, part: Distribution | torch.Size) -> Site:
        prior, discrete = None, False
        transform: Transform = identity_transform
        if isinstance(part, Distribution):
            prior = cast_distribution(part, self.dtype, self.device)
            shape = prior.batch_shape + prior.event_shape
            try:
                discrete = prior.support.is_discrete
                if not discrete:
                    transform = bijection_onto(prior)
            except (NotImplementedError, AttributeError) as error:
                raise ValueError(
                    f"torch has no map from real vectors onto the support of {name!r}, a "
                    f"{type(part).__name__}. Reparameterise it, or declare its `support`."
                ) from error
        else:
            shape = part
        free_shape = torch.Size(transform.inverse_shape(shape))
        columns = slice(self.dim, self.dim + free_shape.numel())
        period = None if prior is None else period_of(prior, shape)
        if period is not None:
            transform = Turned(transform, period, self.dtype, self.device)
        return Site(shape, free_shape, transform, columns, prior, discrete, period)

    @property
    def periods(self) -> dict[str, Period]:
        """The ends of each periodic parameter, by name."""
        return {name: site.period for name, site in self.sites.items() if site.period is not None}

    @property
    def circles(self) -> list[tuple[slice, Turned]]:
        """The columns and the map of each site that has periodic entries."""
        maps = [(site.columns, site.transform) for site in self.sites.values()]
        return [(columns, turned) for columns, turned in maps if isinstance(turned, Turned)]

    @property
    def has_prior(self) -> bool:
        return all(site.prior is not None for site in self.sites.values())

    def columns(self, names: Iterable[str]) -> list[int]:
        """Where these parameters lie in the flat vector."""
        return [column for name in names for column in range(self.dim)[self.sites[name].columns]]

    def _pack(self, values: dict[str, Tensor]) -> Values:
        return values if self.named else next(iter(values.values()))

    def _unpack(self, values: Any) -> Mapping[str, Any]:
        return values if self.named else {next(iter(self.sites)): values}

    def constrain(self, position: Tensor) -> Values:
        """Map `[..., D]` to the values that users see."""
        return self._pack({k: s.constrain(s.free(position)) for k, s in self.sites.items()})

    def unconstrain(self, values: Values) -> Tensor:
        """Map values with one leading axis to `[C, D]`."""
        parts = self._unpack(values)
        free = [s.transform.inv(parts[k].to(self.dtype)) for k, s in self.sites.items()]
        return torch.cat([part.reshape(len(part), -1) for part in free], dim=1)

    def log_prior(self, position: Tensor, *, jacobian: bool = True) -> tuple[Values, Tensor]:
        """Return the constrained values of `position` `[C, D]` and their log prior `[C]`.

        The log prior is `-inf` wherever a value is not finite or has rounded out of its support.
        """
        values, total = {}, position.new_zeros(len(position))
        inside = position.isfinite().all(1)
        for name, site in self.sites.items():
            free = site.free(position)
            value = values[name] = site.constrain(free)
            if site.prior is None:
                continue
            if site.discrete or site.transform is not identity_transform:
                inside = inside & site.contains(value)
            total = total + sum_rows(site.prior.log_prob(value))
            if jacobian and site.transform is not identity_transform:
                total = total + sum_rows(site.transform.log_abs_det_jacobian(free, value))
        return self._pack(values), torch.where(inside & total.isfinite(), total, -math.inf)

    def free_log_prior(self, position: Tensor) -> Tensor | None:
        """The log prior `[C]` alone, as cheaply as can be; None if it takes a run of the model."""
        return self.log_prior(position)[1]

    def log_jacobian(self, position: Tensor) -> Tensor:
        """`[C]`, of `constrain`, as far as it is known without a run of the model."""
        total = position.new_zeros(len(position))
        for site in self.sites.values():
            if not isinstance(site.transform, NoFixedMap):
                free = site.free(position)
                total += sum_rows(site.transform.log_abs_det_jacobian(free, site.transform(free)))
        return total

    def sample_prior(self, count: int) -> Tensor:
        """Draw `[count, D]` from the prior; NotImplementedError if it is missing or improper."""
        return self.unconstrain(
            self._pack({name: self._draw_site(name, count) for name in self.sites})
        )

    def _draw_site(self, name: str, count: int) -> Tensor:
        if (prior := self.sites[name].prior) is None:
            raise NotImplementedError(f"{name!r} has no prior")
        try:
            return prior.sample(torch.Size([count]))
        except NotImplementedError as error:
            kind = type(unwrapped(prior)).__name__
            raise NotImplementedError(f"{name!r}, a {kind}, has no draws") from error

    def independent_columns(self) -> list[int]:
        """Those that are known to be independent of all the others under the prior."""
        priors = {name: unwrapped(site.prior) for name, site in self.sites.items()}
        return self.columns([k for k, prior in priors.items() if prior and not prior.event_shape])

    def sample_starts(self, count: int) -> Tensor:
        """As `sample_prior`, for uses that need no exact draws, and so may have cheaper ones."""
        return self.sample_prior(count)

    def sample_proper_prior(self, count: int, remedy: str, *, exact: bool = True) -> Tensor:
        """As `sample_prior`, where nothing else will do: a ValueError ends with `remedy`."""
        try:
            for name, site in self.sites.items():
                # Pyro's `mask(False)` can be sampled, but has a flat density.
                if getattr(unwrapped(site.prior), "_mask", True) is False:
                    raise NotImplementedError(f"{name!r} is masked")
            return self.sample_prior(count) if exact else self.sample_starts(count)
        except NotImplementedError as error:
            raise ValueError(
                f"This needs draws from the prior, which is missing or improper ({error}). {remedy}"
            ) from error

    def face(self, position: Tensor) -> Tensor:
        """Turn each circle so that its seam lies opposite the point `[D]`; return its new position.

        All other positions change their meaning.
        """
        position = position.clone()
        for columns, circle in self.circles:
            part = position[columns].view_as(circle.offset)
            circle.offset.add_(circle.periodic * (part.sigmoid() - 0.5)).remainder_(1)
            part.masked_fill_(circle.periodic, 0.0)
        return position

    def fingerprint(self, position: Tensor) -> Tensor:
        """For each of `position` `[C, D]`, a number that changes with the prior."""
        return self.log_prior(position)[1]

    def read(self, argument: str, values: Any, count: int | None = None) -> Tensor:
        """Check a user's constrained point (or `count` of them) and return it as `[C, D]`.

        A value on a bound of its prior is moved just inside.
        """
        if self.named and hasattr(values, "keys"):
            if set(values.keys()) != set(self.sites):
                raise ValueError(
                    f"{argument} has the names {list(values.keys())}, but the parameters are "
                    f"{sorted(self.sites)}; give a value for each."
                )
        elif self.named:
            raise TypeError(f"{argument} must be a dict with the names {list(self.sites)}.")
        given, parts = self._unpack(values), {}
        lead = () if count is None else (count,)
        for name, site in self.sites.items():
            label = f"{argument}[{name!r}]" if self.named else argument
            value = as_float_tensor(label, given[name]).to(self.device, self.dtype)
            if value.shape != (*lead, *site.shape):
                raise ValueError(
                    f"{label} has shape {list(value.shape)}; expected {[*lead, *site.shape]}. "
                    "`init` is one point, and `starts` has one point per chain."
                )
            if site.period is not None:
                value = off_the_seam(value, site.period)
            if site.prior is not None and not site.discrete:
                value = moved_inside(self.stated.get(name, site.prior), value)
            parts[name] = value if lead else value[None]
        position = self.unconstrain(self._pack(parts))
        self._check_inside(argument, parts, position)
        return position

    def _check_inside(self, argument: str, parts: dict[str, Tensor], position: Tensor) -> None:
        for name, site in self.sites.items():
            support = constraints.real if site.prior is None else support_of(site.prior)
            value = parts[name]
            inside = site.prior is None or site.contains(value).all()
            if not (inside and site.free(position).isfinite().all()):
                raise ValueError(
                    f"{argument} gives {name!r} the value {value.squeeze(0).tolist()}, which has "
                    f"zero density: it must be finite and within its prior's support, {support}."
                )

    def describe(self, position: Tensor) -> str:
        """Format one point `[D]` in constrained space, for a message."""
        values = by_name(self.constrain(position.detach()))
        return ", ".join(
            f"{name}={value.tolist() if value.numel() <= 20 else value}"
            for name, value in values.items()
        )
