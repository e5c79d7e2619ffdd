"""The priors registered on a gpytorch covariance, as distributions of its constrained values."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import LogNormalPrior
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints, transforms

from torchmc._core.distributions import cast_distribution
from torchmc._core.rng import seeded
from torchmc._core.supports import base_constraint

# log(length scale ** 2) ~ N(0, variance 5)
_DEFAULT_LOG_SD = math.sqrt(5) / 2
_MIN_MASS = 1e-3
_MASS_DRAWS = 2**17


class Hyperparameter(NamedTuple):
    """A parameter of a covariance: its path, its constrained value and that value's bounds."""

    path: str
    value: Tensor
    lower: Tensor
    upper: Tensor

    @property
    def name(self) -> str:
        """The attribute that holds the constrained value, such as "base_kernel.lengthscale"."""
        owner, dot, leaf = self.path.rpartition(".")
        return owner + dot + leaf.removeprefix("raw_")

    @property
    def shape(self) -> torch.Size:
        """Without the leading axes of length 1 that gpytorch adds for broadcasting."""
        shape = self.value.shape
        while len(shape) > 1 and shape[0] == 1:
            shape = shape[1:]
        return shape


def hyperparameters(kernel: Kernel) -> Iterator[Hyperparameter]:
    """List the parameters of `kernel`, each once even if it is shared."""
    for path, raw, constraint in kernel.named_parameters_and_constraints():
        value, infinity = raw.detach().clone(), raw.new_tensor(math.inf)
        if constraint is None:
            yield Hyperparameter(path, value, -infinity, infinity)
        else:
            bounds = constraint.lower_bound, constraint.upper_bound
            yield Hyperparameter(path, constraint.transform(value), *bounds)


def read_priors(kernel: Kernel) -> dict[str, Distribution]:
    """Map names to priors, for a float64 `kernel` on the CPU.

    If none is registered, the length scales get the default prior.
    """
    # gpytorch ties a prior to a function of the module, not to a parameter. Giving every
    # parameter a value of its own reveals which one that function reads, and how.
    probe = copy.deepcopy(kernel)
    with seeded(0, torch.device("cpu")):
        for raw in probe.parameters():
            raw.uniform_(0.2, 0.8)
    parameters = list(hyperparameters(probe))
    priors: dict[str, Distribution] = {}
    seen = set()
    for label, module, prior, closure, _ in probe.named_priors():
        if (key := (id(module), label.rpartition(".")[2])) in seen:
            continue
        seen.add(key)
        parameter, transform = _identify(label, prior.transform(closure(module)), parameters)
        if parameter.name in priors:
            raise ValueError(f"The covariance has two priors on {parameter.name!r}; keep one.")
        priors[parameter.name] = HyperparameterPrior(prior, parameter, transform)
    return priors or _default_priors(parameters)


def _default_priors(parameters: list[Hyperparameter]) -> dict[str, Distribution]:
    prior = LogNormalPrior(*torch.tensor([0, _DEFAULT_LOG_SD], dtype=torch.float64))
    lengths = [p for p in parameters if p.name.rpartition(".")[2] == "lengthscale"]
    if not lengths:
        raise ValueError(
            "The covariance has no prior and no length scale, so there is nothing to sample. "
            f"Register a prior on one of {[p.name for p in parameters]}."
        )
    return {p.name: HyperparameterPrior(prior, p, transforms.identity_transform) for p in lengths}


def _identify(
    label: str, quantity: Tensor, parameters: list[Hyperparameter]
) -> tuple[Hyperparameter, Transform]:
    """Find the parameter, and the increasing map from `quantity` to its constrained value."""
    for parameter in parameters:
        if parameter.value.numel() != quantity.numel():
            continue
        for transform in _candidate_maps(parameter):
            mapped = transform(quantity.reshape(parameter.shape))
            if torch.allclose(mapped, parameter.value, rtol=1e-9, atol=0):
                return parameter, transform
    raise ValueError(
        f"The prior {label!r} is not on one hyperparameter, its raw value, its log, its square or "
        "its square root, so it defines no density that can be sampled. Register it on one of "
        f"{[p.name for p in parameters]}."
    )


def _candidate_maps(parameter: Hyperparameter) -> Iterator[Transform]:
    lower, upper = _bounds(parameter)
    yield transforms.identity_transform
    yield transforms.ExpTransform()
    yield transforms.PowerTransform(lower.new_tensor(0.5))
    yield transforms.PowerTransform(lower.new_tensor(2.0))
    for warp, width in (
        (transforms.SoftplusTransform(), 1.0),
        (transforms.SigmoidTransform(), upper - lower),
    ):
        yield transforms.ComposeTransform([warp, transforms.AffineTransform(lower, width)])


def _bounds(parameter: Hyperparameter) -> Tensor:
    sides = [side.expand_as(parameter.value) for side in (parameter.lower, parameter.upper)]
    return torch.stack(sides).reshape(2, *parameter.shape)


class HyperparameterPrior(Distribution):
    """The law of `transform(q)` with q ~ `prior`, cut to the parameter's bounds and normalised.

    A prior with fewer entries than the parameter is repeated independently.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, prior: Any, parameter: Hyperparameter, transform: Transform) -> None:
        super().__init__(event_shape=parameter.shape, validate_args=False)
        self.base = cast_distribution(prior, torch.float64, torch.device("cpu"))
        self.base._transform = None
        self.transform = transform
        block = prior.batch_shape + prior.event_shape
        trailing = {parameter.shape[k:].numel() for k in range(len(parameter.shape) + 1)}
        if block.numel() not in trailing:
            raise ValueError(
                f"The prior on {parameter.name!r} has shape {list(block)}, which does not fit the "
                f"parameter's {list(parameter.shape)}."
            )
        self.layout = torch.Size([parameter.shape.numel() // block.numel(), *block])
        self.lower, self.upper = self._intersect(parameter)
        self.bounded_below = bool(self.lower.isfinite().all())
        self.bounded_above = bool(self.upper.isfinite().all())
        mass = self._mass()
        if not mass.min() > _MIN_MASS:
            raise ValueError(
                f"The prior on {parameter.name!r} has almost no mass inside its constraint, from "
                f"{parameter.lower.tolist()} to {parameter.upper.tolist()}; widen one of them."
            )
        self.log_mass = mass.log().sum()

    def _intersect(self, parameter: Hyperparameter) -> tuple[Tensor, Tensor]:
        support = base_constraint(self.base.support)
        lower, upper = _bounds(parameter)

        def image(side: str, default: float) -> Tensor:
            bound = torch.as_tensor(getattr(support, side, default), dtype=torch.float64)
            floor = getattr(self.transform.domain, "lower_bound", -math.inf)
            return self.transform(bound.expand(self.layout).reshape(lower.shape).clamp_min(floor))

        lower = lower.maximum(image("lower_bound", -math.inf))
        return lower, upper.minimum(image("upper_bound", math.inf))

    def _mass(self) -> Tensor:
        """The probability that each independent part of the prior lies within the bounds."""
        if (self.lower >= self.upper).any():
            return torch.zeros(())
        edges = self.transform.inv(torch.stack([self.lower, self.upper])).reshape(2, *self.layout)
        try:
            below, above = torch.where(edges.isinf(), edges > 0, self.base.cdf(edges))
        except NotImplementedError:
            with seeded(0, edges.device):
                draws = self.base.sample((_MASS_DRAWS, 1))
            return torch.stack(
                [self._within(draws, *pair).double().mean((0, 1)) for pair in edges.unbind(1)]
            )
        return above - below

    def _within(self, blocks: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        inside = (blocks > lower) & (blocks < upper)
        return inside.all(-1, keepdim=True) if self.base.event_shape else inside

    @property
    def support(self) -> constraints.Constraint:
        entry: constraints.Constraint = constraints.real
        if self.bounded_below and self.bounded_above:
            entry = constraints.interval(self.lower, self.upper)
        elif self.bounded_below:
            entry = constraints.greater_than(self.lower)
        elif self.bounded_above:
            entry = constraints.less_than(self.upper)
        return constraints.independent(entry, len(self.event_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        lead = value.shape[: value.ndim - len(self.event_shape)]
        quantity = self.transform.inv(value)
        density = self.base.log_prob(quantity.reshape(lead + self.layout))
        stretch = self.transform.log_abs_det_jacobian(quantity, value)
        total = density.reshape(*lead, -1).sum(-1) - stretch.reshape(*lead, -1).sum(-1)
        return total - self.log_mass

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        lower, upper = self.lower.reshape(self.layout), self.upper.reshape(self.layout)
        blocks = lower.new_full((*sample_shape, *self.layout), math.nan)
        while not (done := self._within(blocks, lower, upper)).all():
            fresh = self.base.sample((*sample_shape, self.layout[0])).reshape(shape)
            blocks = torch.where(done, blocks, self.transform(fresh).reshape(blocks.shape))
        return blocks.reshape(shape)
