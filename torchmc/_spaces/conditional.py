"""The parameters of a prior in which some refer to others."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmc._core.distributions import tensors_of
from torchmc._core.supports import Interior, NoFixedMap, bijection_onto, support_of
from torchmc._core.validity import checked_log_prob, invalid_parameters, no_validation
from torchmc._priors import Conditional, Drawing, PriorError, centre_and_scale
from torchmc._spaces.space import Site, Space, Values, sum_rows

# A prior is refused if its function gives no valid distribution at over this share of its draws.
_MOST_INVALID = 0.01


class ConditionalSpace(Space):
    """A position stands for the value itself, and not for its distance from what the parents say.

    So the parents can move while a model's inputs stay. Only if they move a bound does the map from
    position to value follow them; such a site has no `prior`. Any other holds its law at one point,
    which gives the support.
    """

    def __init__(self, parts: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> None:
        self._parts, self._like = dict(parts), torch.empty(0, dtype=dtype, device="cpu")
        self.parents: dict[str, list[str]] = {}
        self._moving: set[str] = set()
        laws = self._resolve()
        self._like = self._like.to(device)
        super().__init__({k: laws[k] for k in parts}, named=True, dtype=dtype, device=device)
        self.stated = {k: law for k, law in self.stated.items() if k not in self.parents}
        for name in self._moving:
            site, reason = self.sites[name], f"The bounds of {name!r} depend on other parameters"
            transform = site.transform if site.discrete else NoFixedMap(reason)
            self.sites[name] = replace(site, prior=None, transform=transform)
        self._order = [name for name in parts if name not in self.parents] + list(self.parents)

    def _resolve(self) -> dict[str, Distribution]:
        """Every law at the origin of unconstrained space. Running a function shows its parents."""
        laws, values = dict[str, Distribution](), dict[str, Tensor]()

        def visit(name: str, path: list[str]) -> Tensor:
            if name not in values:
                law = self._parts[name]
                if isinstance(law, Conditional):
                    law = explore(name, [*path, name])
                like = self._like
                own = Space({name: law}, named=False, dtype=like.dtype, device=like.device)
                laws[name], values[name] = law, own.constrain(like.new_zeros(own.dim))  # type: ignore[assignment]
            return values[name]

        def explore(name: str, path: list[str]) -> Distribution:
            parents: dict[str, Tensor] = {}

            def read(other: str) -> Tensor:
                self._check_reference(other, path)
                return parents.setdefault(other, visit(other, path))

            law = self._parts[name].law(read, list(self._parts), self._like)
            self.parents[name] = list(parents)
            pair = {k: torch.stack([value, value]) for k, value in parents.items()}
            bounds = self._each(name, _bounds, pair, self._like.new_zeros(2))
            # What no parent has a part in comes out of `vmap` as one row, expanded.
            if any(bound.stride(0) for bound in bounds[1:]):
                self._moving.add(name)
            return law

        for name in self._parts:
            visit(name, [])
        return laws

    def _check_reference(self, name: str, path: list[str]) -> None:
        if not isinstance(name, str) or name not in self._parts:
            raise PriorError(
                f"The prior of {path[-1]!r} refers to {name!r}, but the parameters are "
                f"{list(self._parts)}."
            )
        if name in path:
            cycle = " -> ".join(map(repr, [*path[path.index(name) :], name]))
            raise PriorError(
                f"The priors refer to each other in a cycle: {cycle}. Give one of them a prior "
                "that does not depend on the rest."
            )

    def _each(
        self, name: str, fn: Callable[..., Any], values: Mapping[str, Tensor], rows: Tensor
    ) -> Any:
        """`fn(law, row)` for each of `rows` `[C, ...]`, with the law that `values` give `name`."""

        def one(parents: dict[str, Tensor], row: Tensor) -> Any:
            return fn(self._law(name, parents), row)

        parents = {parent: values[parent] for parent in self.parents[name]}
        with no_validation():
            return torch.vmap(one)(parents, rows)

    def _law(self, name: str, parents: Mapping[str, Tensor]) -> Any:
        return self._parts[name].law(parents.__getitem__, list(self._parts), self._like)

    @property
    def has_prior(self) -> bool:
        return True

    def _follows(self, name: str) -> bool:
        """Whether the map from position to value depends on the parents."""
        return name in self._moving and not self.sites[name].discrete

    def _values(self, position: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The values of `position` `[C, D]`, and the log Jacobians `[C]` of the maps that move."""
        values, jacobians = {}, {}
        for name in self._order:
            site = self.sites[name]
            free = site.free(position)
            if not self._follows(name):
                values[name] = site.constrain(free)
            elif len(position):
                values[name], jacobians[name] = self._each(name, _mapped, values, free)
            else:
                values[name] = position.new_empty(0, *site.shape)
        return {name: values[name] for name in self.sites}, jacobians

    def constrain(self, position: Tensor) -> Values:
        values, lead = self._values(position.reshape(-1, self.dim))[0], position.shape[:-1]
        return {name: values[name].reshape(lead + site.shape) for name, site in self.sites.items()}

    def unconstrain(self, values: Values) -> Tensor:
        parts = self._unpack(values)
        free = [self._free(name, parts) for name in self.sites]
        return torch.cat([part.reshape(len(part), -1) for part in free], dim=1)

    def _free(self, name: str, values: Mapping[str, Tensor]) -> Tensor:
        value = values[name].to(self.dtype)
        if self._follows(name):
            return self._each(name, _unmapped, values, value)
        return self.sites[name].transform.inv(value)

    def log_prior(self, position: Tensor, *, jacobian: bool = True) -> tuple[Values, Tensor]:
        values, jacobians = self._values(position)
        total, inside = position.new_zeros(len(position)), position.isfinite().all(1)
        for name, site in self.sites.items() if len(position) else ():
            value, free = values[name], site.free(position)
            if name in self.parents:
                total = total + self._each(name, _log_prob, values, value)
            else:
                total = total + sum_rows(site.prior.log_prob(value))  # type: ignore[union-attr]
            if site.prior is not None:
                inside = inside & site.contains(value)
            if jacobian:
                total = total + (jacobians[name] if name in jacobians else _fixed(site, free))
        return values, torch.where(inside & total.isfinite(), total, -math.inf)

    def log_jacobian(self, position: Tensor) -> Tensor:
        return sum(self._values(position)[1].values(), super().log_jacobian(position))

    def independent_columns(self) -> list[int]:
        return []

    def sample_prior(self, count: int) -> Tensor:
        values: dict[str, Tensor] = {}
        for name in self._order:
            given = name in self.parents
            values[name] = (
                self._draw_given(name, count, values) if given else self._draw_site(name, count)
            )
        return self.unconstrain(values)

    def _draw_given(self, name: str, count: int, values: Mapping[str, Tensor]) -> Tensor:
        def one(parents: dict[str, Tensor], _: Any = None) -> Tensor:
            law = self._law(name, parents)
            with Drawing():
                return law.rsample() if law.has_rsample else law.sample()

        parents = {parent: values[parent] for parent in self.parents[name]}
        with no_validation(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            try:
                draws = torch.vmap(one, randomness="different")(parents, self._like.new_ones(count))
            except RuntimeError:  # some laws draw by rejection, in a loop that cannot be batched
                rows = range(count)
                draws = torch.stack([one({k: v[i] for k, v in parents.items()}) for i in rows])
        invalid = self._each(name, _is_invalid, values, draws)
        if invalid.sum() > max(_MOST_INVALID * count, 1):
            row = int(invalid.long().argmax())
            example = ", ".join(f"{k}={value[row].tolist()}" for k, value in parents.items())
            raise PriorError(
                f"The prior of {name!r} has parameters that are not allowed, such as a scale that "
                f"is not positive, at {invalid.double().mean():.0%} of the prior's draws, as at "
                f"{example}. Give those parameters priors that keep them in range."
            )
        return draws

    def _check_inside(self, argument: str, parts: dict[str, Tensor], position: Tensor) -> None:
        for name in self._moving:
            if not self.sites[name].free(position).isfinite().all():
                raise ValueError(
                    f"{argument} gives {name!r} the value {parts[name].squeeze(0).tolist()}, which "
                    f"must lie strictly within the bounds that {self.parents[name]} give it."
                )
        super()._check_inside(argument, parts, position)

    def members(self) -> list[str]:
        """The continuous parameters with fixed bounds that have parents and no children."""
        found, origin = [], self._like.new_zeros(1, self.dim)
        for name, parents in self.parents.items():
            site, is_parent = self.sites[name], any(name in p for p in self.parents.values())
            plain = site.shape == site.free_shape and site.period is None and not site.discrete
            if parents and plain and not is_parent and name not in self._moving:
                with suppress(NotImplementedError):
                    self.centres_and_scales([name], origin)
                    found.append(name)
        return found

    def centres_and_scales(self, names: list[str], position: Tensor) -> tuple[Tensor, Tensor]:
        """`[C, K]` each, of the positions of these `members` given the parents in `position`."""
        values = self._values(position)[0]
        pairs = [
            self._each(k, lambda law, _: centre_and_scale(law), values, position) for k in names
        ]
        centres, scales = (
            torch.cat([part.reshape(len(part), -1) for part in parts], 1)
            for parts in zip(*pairs, strict=True)
        )
        return centres, scales


def _fixed(site: Site, free: Tensor) -> Tensor:
    return sum_rows(site.transform.log_abs_det_jacobian(free, site.transform(free)))


def _bounds(law: Distribution, row: Tensor) -> list[Tensor]:
    """`row`, since `vmap` needs a result, and the tensors that fix the support of `law`."""
    support = support_of(law)
    if hasattr(law, "parts"):
        return [row, *(bound for part in law.parts for bound in _bounds(part, row)[1:])]
    return [row, *tensors_of(support if support.is_discrete else bijection_onto(law))]


def _mapped(law: Distribution, free: Tensor) -> tuple[Tensor, Tensor]:
    transform = bijection_onto(law)
    value = transform(free)
    return value, transform.log_abs_det_jacobian(free, value).sum()


def _unmapped(law: Distribution, value: Tensor) -> Tensor:
    """NaN outside the support, where the map would clamp."""
    return bijection_onto(law).inv(value).where(Interior(law)(value[None])[0], math.nan)


def _log_prob(law: Distribution, value: Tensor) -> Tensor:
    return checked_log_prob(law, value).sum()


def _is_invalid(law: Distribution, draw: Tensor) -> Tensor:
    wrong = invalid_parameters(law)
    found = (law.log_prob(draw).isnan() & ~draw.isinf().any()).any()
    return found if wrong is None else found | wrong.any()
