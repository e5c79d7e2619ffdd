"""The first look at a model: its sites, and what it does with their values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from pyro.distributions import Delta, Unit
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor
from torch.distributions import Distribution, Transform

from torchmc._core.checks import as_float_tensor
from torchmc._core.distributions import integer_parameters, map_tensors, tensors_of
from torchmc._core.supports import is_plain_transformed
from torchmc._core.validity import beyond_bounds, bounded_parameters, invalid_parameters
from torchmc._priors import Turned, check_parameters, moved_inside, off_the_seam, period_of
from torchmc._pyro.run import Layout, Run
from torchmc._pyro.sites import (
    Latent,
    Message,
    bijection,
    is_masked,
    off_the_bounds,
    parameters_of,
    same_support,
    support_of,
    unwrap,
)
from torchmc._pyro.watch import Watch
from torchmc._targets.observed import fingerprint


@dataclass(frozen=True)
class Start:
    """Chooses where each site starts. The model is run nowhere else if the user has said where.

    Attributes:
        argument: The name under which the user gave `values`.
        free: Whether `values` are unconstrained. A periodic value is always an angle.
        strategy: One of Pyro's functions from a site to its constrained value, or to None.
    """

    values: Mapping[str, Any] = field(default_factory=dict)
    argument: str = "init"
    free: bool = False
    strategy: Callable[[Message], Tensor | None] | None = None

    def choose(self, site: Message, latent: Latent, transform: Transform) -> Tensor:
        """The unconstrained start of a site."""
        name = site["name"]
        label, value = f"{self.argument}[{name!r}]", self.values.get(name)
        if value is None and self.strategy is not None:
            label, value = f"The value of init_strategy for {name!r}", self.strategy(site)
        if value is None:
            return _moderate(site, latent, transform)
        free = self.free and name in self.values
        value = as_float_tensor(label, value).to(latent.device, latent.dtype)
        shape = latent.free_shape if free else latent.shape
        if value.shape != shape:
            space = "in unconstrained space" if free else "for one point"
            raise ValueError(
                f"{label} has shape {list(value.shape)}; expected {list(shape)} {space}."
            )
        if latent.period is not None:
            value = off_the_seam(value, latent.period)
        elif free:
            return value
        value = moved_inside(unwrap(site["fn"]), value)
        check_inside(label, site, value)
        return transform.inv(value)


def check_inside(label: str, site: Message, value: Tensor) -> None:
    """Refuse a user's constrained value unless it is strictly inside the site's support."""
    support = support_of(site["fn"])
    if not (off_the_bounds(support, value) and support.check(value).all()):
        raise ValueError(
            f"{label} is {value.tolist()}, which has zero density: it must be finite and strictly "
            f"inside {support}."
        )


def _moderate(site: Message, latent: Latent, transform: Transform) -> Tensor:
    """Draw from U(-2, 2), or from the prior if that finds the first draw implausible.

    A vague prior's own draws are absurd, and U(-2, 2) is absurd under a prior such as N(1000, 1).
    """
    fn = site["fn"]
    uniform = 4 * torch.rand(latent.free_shape, dtype=latent.dtype, device=latent.device) - 2
    try:
        drawn = transform.inv(fn.sample().to(uniform).expand(latent.shape))
    except NotImplementedError:
        return uniform

    def score(free: Tensor) -> Tensor:
        value = transform(free)
        total = fn.log_prob(value).sum() + transform.log_abs_det_jacobian(free, value).sum()
        return total.nan_to_num(-math.inf, -math.inf, -math.inf)

    return uniform if score(uniform) >= score(drawn) - 2 * uniform.numel() else drawn


class Survey(Run):
    """A run that learns the layout as it goes.

    Args:
        dtype: The dtype of every site, if not that of its prior.
        device: Likewise.
    """

    def __init__(
        self, start: Start, dtype: torch.dtype | None, device: torch.device | None
    ) -> None:
        super().__init__(Layout(), self._choose, batched=True)
        self.start, self.dtype, self.device = start, dtype, device
        self.watch = Watch()

    def look(self, model: Callable[[], object]) -> Layout:
        """Run the model and describe it."""
        with self.watch:
            self.execute(model)
        layout = self.layout
        if not layout.latents:
            raise ValueError(
                "The model has no continuous latent site, so there is nothing to sample."
            )
        unknown = sorted(set(self.start.values) - set(layout.latents))
        if unknown:
            raise ValueError(
                f"{self.start.argument} names {unknown}, but the model's continuous latent sites "
                f"are {sorted(layout.latents)}."
            )
        layout.guarded.update(k for k, site in self._sites.items() if self._may_be_invalid(site))
        frames = [frame for site in self._sites.values() for frame in site["cond_indep_stack"]]
        depths = [-frame.dim for frame in frames if frame.vectorized]
        # Batch axes that no plate declares must be kept clear of enumeration too.
        depth = max(depths + [term.ndim for _, term in self.terms])
        return replace(layout, plate_depth=depth, reads=self.watch.reads, cuts=self.watch.cuts)

    def observed(self) -> dict[str, Any] | None:
        """The fingerprint of the data, unless a factor, a mask or a scale leaves them in doubt."""
        sites = [site for site, _ in self._likelihoods]
        for site in sites:
            weighed = is_masked(site) or torch.is_tensor(site["scale"]) or site["scale"] != 1
            unseen = site["value"].is_meta or isinstance(unwrap(site["fn"]), Unit | Delta)
            if weighed or unseen or self.watch.is_derived(site["value"]):
                return None
        # Values that have left torch may have gone into the data, as in a residual.
        values, doubtful = [site["value"] for site in sites], self.watch.reads
        return fingerprint(values, count_only=doubtful) if sites else None

    def _may_be_invalid(self, site: Message) -> bool:
        invalid = invalid_parameters(site["fn"])
        if invalid is None:
            return False
        with self.watch:  # some parameters are computed when they are asked for
            parameters = bounded_parameters(site["fn"])
        return self.watch.reads or self.watch.is_derived(parameters) or bool(invalid.any())

    @property
    def density_dtypes(self) -> set[torch.dtype]:
        """The dtypes in which the sites were scored."""
        return {term.dtype for _, term in self.terms}

    def _choose(self, site: Message, transform: Transform) -> Tensor:
        with self.watch.paused():
            free = self.start.choose(site, self.layout.latents[site["name"]], transform).clone()
        self.watch.mark(free)
        return free

    def _needs_copy(self, site: Message) -> bool:
        name, fn = site["name"], site["fn"]
        if site["value"] is None and isinstance(fn, Distribution):
            with self.watch.paused():
                check_parameters(f"The prior of {name!r}", fn)
            foreign = site["cond_indep_stack"] and not isinstance(fn, TorchDistributionMixin)
            if foreign or integer_parameters(fn):
                self.layout.copied.add(name)
        while fn is not None and not getattr(fn, "_validate_args", False):
            fn = getattr(fn, "base_dist", None)
        if fn is not None:
            self.layout.copied.add(name)
        return name in self.layout.copied

    def _supply(self, site: Message) -> None:
        name, fn = site["name"], site["fn"]
        if not isinstance(fn, Distribution):
            raise TypeError(
                f"The site {name!r} samples from a {type(fn).__name__}, which has no support and "
                "density. Use one of Pyro's distributions; or, for noise, draw it inside "
                "poutine.block()."
            )
        if isinstance(unwrap(fn), Delta):
            return
        with self.watch.paused():
            if is_masked(site) and self.observed_twin(site) is None:
                self.layout.improper.append(name)
            if fn.has_enumerate_support:
                self.layout.discrete.append(name)
                _check_declared(site)
                site["value"] = fn.sample()
                self.watch.mark(site["value"])
                return
            self.layout.latents[name] = self._describe(site)
        super()._supply(site)

    def _describe(self, site: Message) -> Latent:
        name, fn = site["name"], site["fn"]
        support = support_of(fn)
        if support.is_discrete:
            raise ValueError(
                f"The site {name!r} is discrete, and a {type(unwrap(fn)).__name__} has no finite "
                "support to sum over. Truncate it to a Categorical, or sum it out by hand."
            )
        given = self.start.values.get(name)
        try:
            like = fn.sample()
        except NotImplementedError:
            like = torch.empty(0) if given is None else as_float_tensor(name, given)
            self.layout.improper.append(name)
        dtype, device = like.dtype, like.device
        if self.start.free and isinstance(given, Tensor):
            # Pyro's kernels hand the model these very tensors.
            dtype, device = torch.promote_types(dtype, given.dtype), given.device
        moving = self.watch.is_derived(parameters_of(support))
        if tensors_of(support):
            support = map_tensors(support, Tensor.detach)
        shape = fn.batch_shape + fn.event_shape
        transform = bijection(name, support)
        dtype, device = self.dtype or dtype, self.device or device
        overstated = is_plain_transformed(unwrap(fn))
        period = None if moving else period_of(unwrap(fn), shape)
        if period is not None:
            transform = Turned(transform, period, dtype, device)
        fixed = not (self.watch.reads or self.watch.is_derived(tensors_of(fn)))
        stated = map_tensors(fn, Tensor.detach) if fixed else None
        return Latent(shape, dtype, device, support, transform, moving, overstated, period, stated)

    def _observe(self, site: Message) -> None:
        super()._observe(site)
        with self.watch.paused():
            fn, value = site["fn"], site["value"]
            if not (self.watch.reads or self.watch.is_derived(value)):
                _check_complete(site, self.terms[-1][1])
            # Whatever may depend on the latent values must be checked at each point.
            if self.watch.reads or is_plain_transformed(unwrap(fn)):
                return
            beyond = beyond_bounds(fn, value)
            if beyond is not None and site["mask"] is not None:
                beyond = beyond & site["mask"]
            if beyond is not None:
                if self.watch.is_derived([value, site["mask"], parameters_of(fn.support)]):
                    return
                if beyond.any():
                    raise ValueError(
                        f"The data of the site {site['name']!r} lie outside its support, "
                        f"{fn.support}."
                    )
            self.layout.checked.add(site["name"])


def _check_complete(site: Message, log_prob: Tensor) -> None:
    value = site["value"]
    # Under a mask, and for some of Pyro's distributions, NaN in the data does no harm.
    if not value.is_meta and value.isnan().any() and log_prob.isnan().any():
        raise ValueError(
            f"The data of the site {site['name']!r} have {int(value.isnan().sum())} values that "
            "are NaN or masked. Drop them, or leave them out with poutine.mask."
        )


def _check_declared(site: Message) -> None:
    declared = {frame.dim for frame in site["cond_indep_stack"]}
    shape = site["fn"].batch_shape
    if any(shape[axis] > 1 and axis not in declared for axis in range(-len(shape), 0)):
        raise ValueError(
            f"The discrete site {site['name']!r} has a batch axis that no plate declares, so it "
            "cannot be summed out. Put it in a pyro.plate."
        )


def find_moving(first: Layout, second: Layout) -> Layout:
    """Mark the sites whose support differs between two looks at a model."""
    latents = dict(first.latents)
    for name, other in second.latents.items():
        if name in latents and not same_support(latents[name].support, other.support):
            latents[name] = replace(latents[name], moving=True)
    return replace(first, latents=latents)
