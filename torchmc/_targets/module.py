"""The posterior of the weights of an ordinary module."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.func import functional_call

from torchmc._core.checks import as_float_tensor
from torchmc._priors import as_proposal
from torchmc._spaces.space import Prior, sum_rows
from torchmc._targets.target import Target

_PREDICTIONS_AT_ONCE = 256


class ModuleTarget(Target):
    """Samples the trainable parameters of an `nn.Module`, such as a small network.

    Draws are a dict keyed like `module.named_parameters()`. The module is copied and put in
    evaluation mode; parameters that do not require gradients stay as they are.

    Args:
        module: Any module.
        inputs: What the module is called with. It follows the module's dtype and device; integers
            stay integers if the module takes them, as an embedding does.
        log_likelihood: From the module's output for one set of weights to the log likelihood, or
            to terms that are summed.
        prior: One `Distribution` for every weight, or a dict by parameter name; N(0, 1) where
            none is given. Other names in the dict are further parameters, such as a noise level,
            and are passed to `log_likelihood` as keywords.
        vectorized: Whether to run all chains at once under `torch.vmap`. Pass False for modules
            that it does not support, such as `nn.LSTM`.

    Example:
        >>> net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
        >>> target = ModuleTarget(net, x, lambda mean: Normal(mean, 0.1).log_prob(y))
        >>> curves = target.predict(sample(target, HMC()).samples, x_new)
    """

    inputs: Tensor

    def __init__(
        self,
        module: nn.Module,
        inputs: Any,
        log_likelihood: Callable[..., Tensor],
        *,
        prior: Prior | None = None,
        vectorized: bool = True,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module={module!r} is not a torch.nn.Module.")
        shapes = {
            k: weight.shape for k, weight in module.named_parameters() if weight.requires_grad
        }
        if not shapes:
            raise ValueError("The module has no parameter that requires gradients.")
        prior = None if prior is None else as_proposal(prior, "prior")
        given = dict(prior) if isinstance(prior, Mapping) else {}
        for name in given.keys() - shapes.keys():
            if not str(name).isidentifier():
                raise ValueError(f"The prior names {name!r}; the weights are {list(shapes)}.")
        rest = Normal(0.0, 1.0) if prior is None or isinstance(prior, Mapping) else prior
        parts = {k: _expanded(k, given.pop(k, rest), shape) for k, shape in shapes.items()}
        super().__init__(log_likelihood, parts | given)
        self.module = copy.deepcopy(module).eval().requires_grad_(False)
        self.vectorized, self._shapes = vectorized, shapes
        self.register_buffer("inputs", self._read_inputs(inputs))

    def forward(self, values: Mapping[str, Tensor]) -> Tensor:
        def one(draw: Mapping[str, Tensor]) -> Tensor:
            assert self.log_likelihood is not None
            others = {name: value for name, value in draw.items() if name not in self._shapes}
            output = self._run(draw, self.inputs)
            return _checked(self.log_likelihood(output, **others), output)

        return sum_rows(self._map(one, values))

    @torch.no_grad()
    def predict(self, samples: Mapping[str, Tensor], inputs: Any) -> Tensor:
        """The module's output at `inputs` under each draw.

        Args:
            samples: Draws with any leading axes, such as `chains.samples`.
            inputs: As in the constructor.

        Returns:
            The leading axes of `samples`, then the shape of the module's output.
        """
        name, shape = next(iter(self._shapes.items()))
        lead = samples[name].shape[: samples[name].ndim - len(shape)]
        weights = {k: self._read(k, samples[k]).reshape(-1, *s) for k, s in self._shapes.items()}
        inputs = self._read_inputs(inputs)
        outputs = self._map(lambda draw: self._run(draw, inputs), weights, _PREDICTIONS_AT_ONCE)
        return outputs.reshape(lead + outputs.shape[1:])

    def _run(self, draw: Mapping[str, Tensor], inputs: Tensor) -> Any:
        return functional_call(self.module, {name: draw[name] for name in self._shapes}, inputs)

    def _map(
        self, fn: Callable[..., Tensor], values: Mapping[str, Tensor], chunk_size: int | None = None
    ) -> Tensor:
        if self.vectorized:
            return torch.vmap(fn, chunk_size=chunk_size)(values)
        rows = zip(*values.values(), strict=True)
        return torch.stack([fn(dict(zip(values, row, strict=True))) for row in rows])

    def _read(self, name: str, value: Any) -> Tensor:
        return as_float_tensor(name, value).to(self.module.get_parameter(next(iter(self._shapes))))

    def _read_inputs(self, inputs: Any) -> Tensor:
        """Only the module can tell whether integers are measurements or indices."""
        floats = self._read("inputs", inputs)
        if not floats.isfinite().all():
            raise ValueError("inputs holds NaN or infinity; drop or fill in those entries.")
        if not isinstance(inputs, Tensor) and np.asarray(inputs).dtype.kind in "iu":
            inputs = torch.from_numpy(np.array(inputs, dtype=np.int64))
        if isinstance(inputs, Tensor) and not inputs.is_floating_point():
            with suppress(RuntimeError, ValueError):
                self.module(inputs := inputs.to(floats.device))
                return inputs
        return floats


def _checked(terms: Any, output: Any) -> Tensor:
    if not isinstance(terms, Tensor):
        raise TypeError(
            f"log_likelihood returned a {type(terms).__name__}; return a tensor of log densities, "
            "such as Normal(output, 0.1).log_prob(y)."
        )
    count = terms.shape[0] if terms.ndim == 2 else 0
    shape = getattr(output, "shape", None)
    if count > 1 and terms.shape == (count, count) and shape in ((count, 1), (count,)):
        raise ValueError(
            f"log_likelihood turned an output of shape {list(shape)} into {count} x {count} terms, "
            "pairing every output with every observation. Give both the same shape; if the pairs "
            "are meant, return their sum."
        )
    return terms


def _expanded(name: str, prior: Any, shape: torch.Size) -> Any:
    batch = shape[: len(shape) - len(prior.event_shape)]
    try:
        if (
            batch + prior.event_shape
            == torch.broadcast_shapes(shape, prior.batch_shape + prior.event_shape)
            == shape
        ):
            return prior.expand(batch)
    except RuntimeError:
        pass
    raise ValueError(
        f"The prior of {name!r} has shape {list(prior.batch_shape + prior.event_shape)}, which "
        f"does not broadcast to {list(shape)}."
    )
