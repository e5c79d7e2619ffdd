"""A Pyro model as a target."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from torchmc._core.distributions import map_tensors
from torchmc._core.rng import seeded
from torchmc._pyro.gradient import HasGradient
from torchmc._pyro.space import ModelSpace
from torchmc._pyro.survey import Start
from torchmc._spaces.space import Space
from torchmc._targets.target import Target, Terms


class PyroTarget(Target):
    """The posterior of a Pyro model, for `sample`, `smc` and the other native drivers.

    The parameters are the continuous latent sites. Their densities make the prior; observed sites
    and factors make the likelihood. Discrete sites with a finite support are summed out. All chains
    share one run of the model, under `torch.vmap`, unless it takes values out of torch or branches
    on them; then it is run once per chain.

    Args:
        model: A function or module with Pyro statements, written for one point.
        *args: Passed to the model.
        noisy: Whether the likelihood is a random, unbiased estimate. Draw its noise with torch or
            NumPy, or with `pyro.sample` inside `poutine.block()`.
        **kwargs: Passed to the model.

    Example:
        >>> def model(y):
        ...     mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        ...     pyro.sample("y", dist.Normal(mean, 1.0), obs=y)
        >>> chains = sample(PyroTarget(model, torch.tensor(1.0)))
    """

    _differentiable: Any

    def __init__(
        self, model: Callable[..., Any], *args: Any, noisy: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(noisy=noisy)
        if not callable(model):
            raise TypeError(f"model={model!r} is not callable; pass a Pyro model.")
        self.model, self.args, self.kwargs = model, args, kwargs

    def forward(self, values: Any) -> Tensor:
        """Return the log likelihood `[C]` of a dict of constrained `values` `[C, ...]`."""
        space = self._space({name: value[0] for name, value in values.items()})
        return space.densities(space.unconstrain(values))[1]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.args, self.kwargs = map_tensors((self.args, self.kwargs), fn)
        return super()._apply(fn, recurse)

    def _space(self, init: Any = None) -> ModelSpace:
        if init is not None and not hasattr(init, "keys"):
            raise TypeError("init must be a dict from the names of the model's sites to values.")
        # Drivers ask before they seed, and the look must leave no mark on the run.
        with seeded(0, self._moved.device):
            return self._space_from(Start({} if init is None else dict(init)))

    def _space_from(self, start: Start) -> ModelSpace:
        moved = self._moved
        space = ModelSpace(
            functools.partial(self.model, *self.args, **self.kwargs),
            start,
            noisy=self.noisy,
            dtype=moved.dtype if moved.dtype in (torch.float32, torch.float64) else None,
            device=None if moved.device.type == "cpu" else moved.device,
        )
        self._differentiable, self._observed = HasGradient(space), space.observed
        return space

    def _terms(self, space: Space, position: Tensor, *, jacobian: bool = True) -> Terms:
        assert isinstance(space, ModelSpace)
        log_prior, log_likelihood = space.densities(position, jacobian=jacobian)
        return Terms(log_prior, log_likelihood, {}, space.take_runs())
