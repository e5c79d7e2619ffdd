"""The parameters of a Pyro model, and its density on flat positions."""

import functools
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from itertools import takewhile
from typing import Any

import pyro
import torch
from pyro.distributions import ImproperUniform
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints
from torch.overrides import TorchFunctionMode

from torchmc._core.distributions import tensors_of
from torchmc._core.rng import own_stream, seeded
from torchmc._core.supports import NoFixedMap, base_constraint
from torchmc._pyro.audit import check_enumeration
from torchmc._pyro.run import Choose, Run, replay
from torchmc._pyro.sites import Message, parameters_of
from torchmc._pyro.survey import Start, Survey, check_inside, find_moving
from torchmc._spaces.space import Site, Space, Values, by_name

# The distribution of each site, and its map from unconstrained space, in the model's order.
Laws = dict[str, tuple[Distribution, Transform]]
# Maps one row, and whether it runs under vmap, to some tensors.
RowFunction = Callable[[Tensor, bool], tuple[Tensor, ...]]
# Random points to try for one at which the model's covariances are positive definite.
_LOOKS = 20
# A prior that takes either of two likely branches is the same in so many draws once in 128.
_LAW_DRAWS = 8


class _AllDrawn(BaseException):
    """Ends a run after its last latent site, before the costly part of the model."""


class ModelSpace(Space):
    """The continuous latent sites of a model, in sorted order.

    Args:
        model: With its arguments bound.
        start: Where to take the first look at it.
        dtype: The dtype of every site, if not that of its prior.
        device: Likewise.

    Attributes:
        first: `[D]`, the point of the first look.
        observed: The fingerprint of the data, if they are known.
        unmapped: The sites whose map changes during a run, so that Pyro's driver cannot apply it.
    """

    def __init__(
        self,
        model: Callable[[], object],
        start: Start,
        *,
        noisy: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.model, self.noisy, self._default_device = model, noisy, device
        self._runs = 0
        self._vectorised: dict[str, bool] = {}
        survey = self._look(start, dtype, device)
        latents = self.layout.latents
        dtypes = {latent.dtype for latent in latents.values()} | survey.density_dtypes
        devices = [latent.device for latent in latents.values()]
        super().__init__(
            {name: latents[name].shape for name in sorted(latents)},
            named=True,
            dtype=torch.float64 if torch.float64 in dtypes else torch.float32,
            device=next((d for d in devices if d.type != "cpu"), devices[0]),
        )
        self.stated = {k: s.stated for k, s in latents.items() if s.stated is not None}
        self.first, self.observed = self.join(survey.free), survey.observed()
        self.moving = [name for name, latent in latents.items() if latent.moving]
        self.unmapped = [*self.moving, *self.periods]

    def _look(self, start: Start, dtype: torch.dtype | None, device: torch.device | None) -> Survey:
        with torch.no_grad(), self._running():
            for tries_left in reversed(range(1 if start.values else _LOOKS)):
                survey = Survey(start, dtype, device)
                self._runs += 1
                try:
                    self.layout = survey.look(self.model)
                    break
                except torch.linalg.LinAlgError:
                    if not tries_left:
                        raise
            later = list(self.layout.latents.values())[1:]
            if self.layout.reads and any(_could_move(s.support) and not s.moving for s in later):
                # Bounds that pass through Python numbers show their dependence only by changing.
                nudged = {k: v + 0.01 * (1 + torch.rand_like(v)) for k, v in survey.free.items()}
                self._runs += 1
                second = Survey(Start(nudged, free=True), dtype, device).look(self.model)
                self.layout = find_moving(self.layout, second)
            if self.layout.discrete and not self.noisy:
                self._runs += check_enumeration(self.model, self.layout, survey.free)
        return survey

    def _site(self, name: str, part: Any) -> Site:
        latent = self.layout.latents[name]
        columns = slice(self.dim, self.dim + latent.free_shape.numel())
        # A site has no prior of its own, since it may depend on others. This one holds its support.
        flat = ImproperUniform(constraints.real if latent.moving else latent.support, (), part)
        transform = latent.transform
        if latent.moving:
            transform = NoFixedMap(f"The support of {name!r} depends on other sites")
        return Site(latent.shape, latent.free_shape, transform, columns, flat, period=latent.period)

    def _running(self) -> AbstractContextManager[Any]:
        """The setting in which the model runs, at no cost if it holds already."""
        if self._default_device is None and not Distribution._validate_args:
            return nullcontext()
        stack = ExitStack()
        # Validation would raise where a proposal should be rejected, and it defeats vmap.
        stack.enter_context(pyro.validation_enabled(False))
        stack.enter_context(self._default_device or nullcontext())
        return stack

    def take_runs(self) -> int:
        """How many runs of the model have not been reported yet; under vmap, one for each row."""
        runs, self._runs = self._runs, 0
        return runs

    def views(self, row: Tensor) -> dict[str, Tensor]:
        """Each site's part of `row` `[D]`, in its unconstrained shape."""
        return {
            name: row[site.columns].view(site.free_shape)
            if site.free_shape
            else row[site.columns.start]
            for name, site in self.sites.items()
        }

    def split(self, row: Tensor) -> dict[str, Tensor]:
        """The unconstrained value of each site, in the site's dtype, from `row` `[D]`."""
        latents = self.layout.latents
        return {
            name: part if part.dtype == latents[name].dtype else part.to(latents[name].dtype)
            for name, part in self.views(row).items()
        }

    def join(self, free: Mapping[str, Tensor]) -> Tensor:
        """`[D]`, from unconstrained values. Sites that a run did not reach are zero."""
        parts = [
            free[name].reshape(-1) if name in free else torch.zeros(site.free_shape.numel())
            for name, site in self.sites.items()
        ]
        return torch.cat([part.to(self.device, self.dtype) for part in parts])

    def run(self, choose: Choose, **options: Any) -> Run:
        """Run the model once; the caller counts the run."""
        return Run(self.layout, choose, **options).execute(self.model)

    def _map(
        self, job: str, fn: RowFunction, rows: Tensor, *, counted: bool = True
    ) -> tuple[Tensor, ...]:
        """Apply `fn` to each row: in one run under vmap if the model allows, else one by one."""
        with self._running():
            if len(rows) > 1 and self._vectorised.get(job, not (counted and self.layout.reads)):
                try:
                    batched = torch.vmap(fn, (0, None), randomness="different")
                    if counted and self.noisy and job not in self._vectorised:
                        self._check_noise(job, batched, rows)
                    results = batched(rows, True)
                except torch.linalg.LinAlgError:  # of some rows, which the loop rejects
                    self._runs += counted
                except Exception:
                    # The loop raises the error again if it is the model's own.
                    if self._vectorised.get(job):
                        raise
                    self._vectorised[job] = False
                    self._runs += counted
                else:
                    self._vectorised[job] = True
                    self._runs += counted * len(rows)
                    return results
            self._runs += counted * len(rows)
            if len(rows) == 1:
                return tuple(part[None] for part in fn(rows[0], False))
            return tuple(map(torch.stack, zip(*[fn(row, False) for row in rows], strict=True)))

    def _check_noise(self, job: str, batched: RowFunction, rows: Tensor) -> None:
        if job == "density":
            _, twins = batched(self.first.expand(2, -1), True)
            self._runs += 1
            if not twins[0] != twins[1]:
                raise RuntimeError("Noise from outside torch would be shared by all rows.")
            self._runs += 1

    def density(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """The log prior and the log likelihood of one finite point `[D]`, unchecked."""
        self._runs += 1
        with self._running(), own_stream(self.device):
            return self.run(replay(self.split(row))).densities(row, jacobian=True)

    def densities(self, position: Tensor, *, jacobian: bool = True) -> tuple[Tensor, Tensor]:
        """The log prior and the log likelihood, each `[C]`, of `position` `[C, D]`."""

        def evaluate(row: Tensor, batched: bool) -> tuple[Tensor, Tensor]:
            run = self.run(replay(self.split(row)), batched=batched)
            return run.densities(row, jacobian=jacobian)

        # A proposal that has overflowed is outside every support, the real line included.
        finite = position.nan_to_num(0.0, 0.0, 0.0)
        log_prior, log_likelihood = self._map("density", evaluate, finite)
        log_prior = log_prior.to(position).nan_to_num(-math.inf, -math.inf, -math.inf)
        log_prior = torch.where((finite == position).all(1), log_prior, -math.inf)
        return log_prior, log_likelihood.to(position)

    def log_prior(self, position: Tensor, *, jacobian: bool = True) -> tuple[Values, Tensor]:
        with torch.no_grad(), seeded(0, self.device):
            return self.constrain(position), self.densities(position, jacobian=jacobian)[0]

    def free_log_prior(self, position: Tensor) -> None:
        return None

    def independent_columns(self) -> list[int]:
        return []

    def sample_prior(self, count: int) -> Tensor:
        return self._draw(count, skipped=(), laws={})

    @torch.no_grad()
    def sample_starts(self, count: int) -> Tensor:
        """The model runs only as far as it must: costly code may come before its last sites."""
        laws = self._last_laws
        if len(laws) < len(self.sites):
            draws = self._draw(count, skipped=laws, laws={})
        else:
            draws = self.first.new_zeros(count, self.dim)
        for name, (law, transform) in laws.items():
            value = law.sample(torch.Size([count])).to(self.layout.latents[name].dtype)
            free = transform.inv(value).clamp(-_HUGE, _HUGE)
            draws[:, self.sites[name].columns] = free.reshape(count, -1).to(draws)
        return draws

    @functools.cached_property
    def _last_laws(self) -> Laws:
        """The model's last sites, as far back as their priors are the same in several draws."""
        if self.layout.discrete:  # a rare value of one may lead to another prior
            return {}
        seen: list[Laws] = [{} for _ in range(_LAW_DRAWS)]
        for laws in seen:
            self._draw(1, skipped=(), laws=laws)
        first, *others = seen

        def is_steady(name: str) -> bool:
            return all(_same_law(first[name][0], laws[name][0]) for laws in others)

        return {name: first[name] for name in takewhile(is_steady, reversed(first))}

    @torch.no_grad()
    def _draw(self, count: int, skipped: Collection[str], laws: Laws) -> Tensor:
        """Prior draws, with zeros for the `skipped` last sites. It notes the others' `laws`."""
        if self.layout.improper:
            raise NotImplementedError(f"{self.layout.improper[0]!r} has a flat or masked prior")

        # The sites draw from a stream apart from the model's, in case the model reseeds its own.
        with own_stream(self.device):
            stream = torch.get_rng_state()

        def draw(zero: Tensor, batched: bool) -> tuple[Tensor]:
            def choose(site: Message, transform: Transform) -> Tensor:
                nonlocal stream
                models = torch.get_rng_state()
                torch.set_rng_state(stream)
                with _NoisePerRow(zero) if batched else nullcontext():
                    value = site["fn"].sample()
                stream = torch.get_rng_state()
                torch.set_rng_state(models)
                free = transform.inv(value.to(self.layout.latents[site["name"]].dtype))
                drawn[site["name"]] = free.clamp(-_HUGE, _HUGE)
                laws[site["name"]] = site["fn"], transform
                if len(drawn) + len(skipped) == len(self.sites):
                    raise _AllDrawn
                return drawn[site["name"]]

            drawn: dict[str, Tensor] = {}
            with suppress(_AllDrawn):
                self.run(choose, batched=batched, scored=False)
            return (self.join(drawn),)

        with own_stream(self.device), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return self._map("prior", draw, self.first.new_zeros(count))[0]

    @torch.no_grad()
    def draw_start(self, start: Start) -> Tensor:
        """`[D]`, another point chosen as that of the first look was."""

        def choose(site: Message, transform: Transform) -> Tensor:
            return start.choose(site, self.layout.latents[site["name"]], transform)

        self._runs += 1
        with self._running(), own_stream(self.device):
            return self.join(self.run(choose, scored=False).free)

    def constrain(self, position: Tensor) -> dict[str, Tensor]:
        values = {}
        for name, site in self.sites.items():
            latent = self.layout.latents[name]
            values[name] = latent.transform(site.free(position).to(latent.dtype)).to(latent.dtype)
        if self.moving and position.numel():
            values.update(self.moving_values(position))
        return values

    def moving_values(self, position: Tensor) -> dict[str, Tensor]:
        """The values of the sites whose support depends on others, from `position` `[..., D]`.

        The model is run only as far as the last of them, so this counts as no evaluation.
        """

        def follow(row: Tensor, batched: bool) -> tuple[Tensor, ...]:
            choose = replay(self.split(row))
            run = self.run(choose, batched=True, scored=False, last=self.moving[-1])
            return tuple(run.values[name] for name in self.moving)

        with seeded(0, self.device):
            found = self._map("constrain", follow, position.reshape(-1, self.dim), counted=False)
        return {
            name: value.reshape(position.shape[:-1] + value.shape[1:])
            for name, value in zip(self.moving, found, strict=True)
        }

    def unconstrain(self, values: Values) -> Tensor:
        latents, parts = self.layout.latents, by_name(values)
        if not self.moving:
            return super().unconstrain(parts)

        def choose(index: int, site: Message, transform: Transform) -> Tensor:
            name = site["name"]
            value = parts[name][index].to(latents[name].dtype)
            if latents[name].moving:
                check_inside(f"The value of {name!r}", site, value)
            return transform.inv(value)

        with seeded(0, self.device), self._running():
            runs = [
                self.run(functools.partial(choose, index), scored=False, last=self.moving[-1])
                for index in range(len(parts[self.moving[0]]))
            ]
        rest = {k: s.transform.inv(parts[k]) for k, s in latents.items() if not s.moving}
        rows = [{k: v[i] for k, v in rest.items()} | run.free for i, run in enumerate(runs)]
        return torch.stack([self.join(row) for row in rows])


# Stands for the infinite image of a prior draw that has rounded onto a bound.
_HUGE = 1e30


def _same_law(first: Distribution, second: Distribution) -> bool:
    ours, theirs = tensors_of(first), tensors_of(second)
    alike = type(first) is type(second) and len(ours) == len(theirs)
    return alike and all(map(torch.equal, ours, theirs))


def _could_move(support: constraints.Constraint) -> bool:
    shared = (constraints.positive, constraints.nonnegative, constraints.unit_interval)
    return base_constraint(support) not in shared and bool(parameters_of(support))


class _NoisePerRow(TorchFunctionMode):
    """Lets distributions draw under vmap, which refuses to fill a tensor that all rows share."""

    def __init__(self, zero: Tensor) -> None:
        super().__init__()
        self.zero = zero

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.normal_, Tensor.uniform_, Tensor.cauchy_, Tensor.exponential_):
            args = (args[0] + self.zero.to(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))
