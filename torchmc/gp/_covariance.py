"""Dense covariance matrices from a gpytorch kernel, for a batch of hyperparameter values."""

import copy
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from gpytorch import kernels
from linear_operator import to_dense
from torch import Tensor

from torchmc._core.rng import seeded
from torchmc.gp._distance import Distance
from torchmc.gp._float64 import Float64Module
from torchmc.gp._priors import hyperparameters, read_priors

_JITTER = 1e-6
_MIN_VARIANCE = 1e-12


class Covariance(Float64Module):
    """A private float64 copy of a gpytorch kernel, as a function of its constrained values.

    Args:
        kernel: It is left unchanged.
        inputs: A few rows `[M, D]`, to try the kernel on.

    Attributes:
        priors: For each hyperparameter that is sampled. The others keep their values.
    """

    def __init__(self, kernel: kernels.Kernel, inputs: Tensor) -> None:
        super().__init__()
        if not isinstance(kernel, kernels.Kernel):
            raise TypeError(
                f"covariance={kernel!r} is not a gpytorch kernel; pass an instance such as "
                "gpytorch.kernels.MaternKernel()."
            )
        if kernel.batch_shape:
            raise ValueError(
                f"The covariance has batch_shape {list(kernel.batch_shape)}; build it without "
                "one, as chains are batched for you."
            )
        self.kernel = copy.deepcopy(kernel).to("cpu", torch.float64).requires_grad_(False)
        self.priors = read_priors(self.kernel)
        self._hyperparameters = {p.name: p for p in hyperparameters(self.kernel)}
        self._slots = _slots(self.kernel)
        self._parts = [part for part in self.kernel.modules() if isinstance(part, kernels.Kernel)]
        _hold_constrained_values(self.kernel)
        self._distance = Distance()
        for part in self._parts:
            if type(part).covar_dist is kernels.Kernel.covar_dist:
                part.covar_dist = self._distance
        self._batches = self._try_out(inputs.cpu())

    def _try_out(self, inputs: Tensor) -> bool:
        """Check that the kernel fits `inputs`, and find out whether it handles batches."""
        with seeded(0, inputs.device):
            values = {name: prior.sample((3,)) for name, prior in self.priors.items()}
        looped = self._loop(values, inputs, inputs)
        if looped.shape != (3, len(inputs), len(inputs)):
            raise ValueError(
                f"The covariance gives a matrix of shape {list(looped.shape[1:])} for "
                f"{len(inputs)} points; it must have one output per input."
            )
        try:
            batched = self._evaluate(values, inputs, inputs, (3,))
        except (RuntimeError, IndexError, ValueError):
            return False
        return batched.shape == looped.shape and torch.allclose(batched, looped)

    def check_bounds(self, argument: str, values: Mapping[str, Tensor]) -> None:
        """Refuse values that break the kernel's constraints, such as logs passed by mistake."""
        for name, value in values.items():
            _, _, lower, upper = self._hyperparameters[name]
            # A float32 draw can round to just beyond a bound.
            slack = 1e-6 * (value := value.cpu()).abs()
            if not ((value + slack >= lower) & (value - slack <= upper)).all():
                raise ValueError(
                    f"{argument}[{name!r}] has a value outside its constraint, from "
                    f"{lower.tolist()} to {upper.tolist()}; pass constrained values, not logs."
                )

    def gram(self, values: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
        """K `[C, N, N]`. Its jitter is part of the model, the same whatever the matrix."""
        matrix = self.between(values, inputs, inputs).contiguous()
        matrix.diagonal(dim1=1, dim2=2).mul_(1 + _JITTER).add_(_MIN_VARIANCE)
        return matrix

    def between(self, values: Mapping[str, Tensor], left: Tensor, right: Tensor) -> Tensor:
        """Covariances `[C, N, M]` of `left` `[N, D]` with `right` `[M, D]`."""
        if not self._batches:
            return self._loop(values, left, right)
        return self._evaluate(values, left, right, (len(next(iter(values.values()))),))

    def _loop(self, values: Mapping[str, Tensor], left: Tensor, right: Tensor) -> Tensor:
        points = (dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True))
        return torch.stack([self._evaluate(point, left, right, ()) for point in points])

    def _evaluate(
        self, values: Mapping[str, Tensor], left: Tensor, right: Tensor, batch: tuple[int, ...]
    ) -> Tensor:
        for part in self._parts:
            part.batch_shape = torch.Size(batch)
        self._distance.same_points = left is right
        points = _select(self.kernel, left.expand(*batch, -1, -1), right.expand(*batch, -1, -1))
        # `functional_call` fails to put back the parameters of a part that is used twice.
        originals = [module._parameters[leaf] for module, leaf, _ in self._slots]
        try:
            for (module, leaf, name), own in zip(self._slots, originals, strict=True):
                shape = (*batch, *own.shape)
                value = values[name].reshape(shape) if name in values else own.expand(shape)
                module._parameters[leaf] = value
            # gpytorch is lazy, so the result must be made dense while the values are in place.
            return _dense(self.kernel, *points)
        finally:
            for (module, leaf, _), own in zip(self._slots, originals, strict=True):
                module._parameters[leaf] = own


def _slots(kernel: kernels.Kernel) -> list[tuple[Any, str, str]]:
    """Each place that holds a parameter: the module, the attribute and the name users know."""
    names = {id(kernel.get_parameter(p.path)): p.name for p in hyperparameters(kernel)}
    return [
        (module, leaf, names[id(parameter)])
        for module in kernel.modules()
        for leaf, parameter in module.named_parameters(recurse=False)
    ]


def _hold_constrained_values(kernel: kernels.Kernel) -> None:
    """Make raw and constrained values the same, and drop the priors, which may not pickle."""
    for parameter in list(hyperparameters(kernel)):
        kernel.get_parameter(parameter.path).copy_(parameter.value)
    for constraint in kernel.constraints():
        constraint._transform = None
    for module in list(kernel.modules()):
        for name in list(getattr(module, "_priors", ())):
            del module._priors[name], module._modules[name]


def _select(kernel: kernels.Kernel, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    if kernel.active_dims is None:
        return left, right
    columns = kernel.active_dims.reshape(-1)
    return left.index_select(-1, columns), right.index_select(-1, columns)


def _dense(kernel: kernels.Kernel, left: Tensor, right: Tensor) -> Tensor:
    """Combine parts as dense matrices: gpytorch's own products can be low-rank approximations."""
    if type(kernel) is kernels.ScaleKernel:
        return kernel.outputscale[..., None, None] * _dense(kernel.base_kernel, left, right)
    if type(kernel) in (kernels.AdditiveKernel, kernels.ProductKernel):
        combine = operator.add if type(kernel) is kernels.AdditiveKernel else operator.mul
        return reduce(combine, (_dense(k, *_select(k, left, right)) for k in kernel.kernels))
    if kernel.ard_num_dims not in (None, left.shape[-1]):
        raise ValueError(
            f"The {type(kernel).__name__} has ard_num_dims={kernel.ard_num_dims}, but it is given "
            f"{left.shape[-1]} input columns; make them equal."
        )
    return to_dense(kernel.forward(left, right))
