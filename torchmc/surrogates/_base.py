"""What every surrogate offers."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torchmc._core.checks import as_float_tensor
from torchmc._core.stateful import Stateful, keys
from torchmc._core.threads import PER_THREAD_IN_A_FIT, threads_for
from torchmc.surrogates._component import Component
from torchmc.surrogates._values.cloud import depths_below, quadratic_size

# In the units of `depths_below`. A fit without weights would be ruled by deeper points.
_DEEPEST = 2
# The centres or features of a default estimator, each of which meets every coordinate of a point.
_TYPICAL_WIDTH = 500


class Surrogate(Stateful):
    """A learned, unnormalised log density and its gradient.

    Fits and evaluations run on the device of the fitted points, and but for networks in float64.
    Before its first fit a surrogate is zero everywhere.

    For an estimator of your own, override `fit` and `log_density`, and set `uses_values = True` if
    it needs no draws. Override `gradient` unless autograd can find it, and `refit` if one fit can
    start from the last. Keep the fit in buffers, so that checkpoints hold it.

    Attributes:
        error: The fit's own estimate of its typical error, in nats. NaN if it has none.
    """

    _keys = keys("_dim")
    error = math.nan
    _uses_values: ClassVar[bool] = False
    # Samplers set these before a refit: the part of `error` that more effort would not remove, and
    # how far below the typical log density their draws reach.
    _noise = _span = 0.0
    # Whether `_gradient` may call on autograd.
    _uses_autograd = True
    # The dimension of the fitted points; 0 before the first fit.
    _dim: int

    def __init__(self) -> None:
        super().__init__()
        self._keep(_dim=0)

    @property
    def uses_values(self) -> bool:
        """Whether the fit takes any points with their log densities, rather than draws."""
        return self._uses_values

    @property
    def fitted(self) -> bool:
        """Whether `fit` has been called."""
        return self._dim > 0

    def fit(self, points: Any, values: Any = None) -> Self:
        """Fit to `points` `[N, D]`, replacing any earlier fit.

        Args:
            points: Draws from the density, in chain order if they come from a chain. A fit to
                values takes any points.
            values: `[N]`, the log density at each point. Score matching ignores it.
        """
        points, values = self._training_set(points, values)
        with torch.no_grad(), threads_for(points.numel() * _TYPICAL_WIDTH, PER_THREAD_IN_A_FIT):
            self._fit(points, values)
        self._dim = points.shape[1]
        return self

    def refit(
        self, points: Any, values: Any = None, *, level: float | None = None, margin: float = 0.1
    ) -> Self:
        """Fit again as points accumulate, going on from what has been learned. Samplers call this.

        By default it calls `fit`, leaving out the points of negligible density if `level` is given.

        Args:
            points: `[N, D]`, all of them, old and new.
            values: `[N]`, the log density at each point.
            level: The typical log density of a draw, at which the fit matters most.
            margin: How far beyond the points the fit may be believed, in half-widths of their box.
        """
        points = as_float_tensor("points", points)
        if level is not None and values is not None:
            values, dim = as_float_tensor("values", values).to(points), points.shape[-1]
            near = depths_below(level, values, dim, quadratic_size(dim))[0] <= _DEEPEST
            points, values = points[near], values[near]
        self.fit(points, values)
        self._dim = points.shape[1]
        return self

    def error_at(self, points: Any, values: Any) -> float:
        """The mean absolute error, in nats and up to a constant, at points that the fit never saw.

        Args:
            points: `[N, D]`.
            values: `[N]`, the true log densities. Those that are not finite are left out.
        """
        fitted = torch.as_tensor(self.log_density(self._query(points)))
        values = _one_each(values, fitted)
        residuals = (values - fitted)[values.isfinite()]
        return (residuals - residuals.median()).abs().mean().item()

    def forward(self, points: Any) -> Tensor:
        """The same as `log_density`, so that a fitted surrogate can serve as a target."""
        return self.log_density(points)

    def log_density(self, points: Any) -> Tensor:
        """The unnormalised log density `[...]` at `points` `[..., D]`."""
        points = self._query(points)
        if not self.fitted:
            return points.new_zeros(points.shape[:-1])
        flat = self._log_density(points.reshape(-1, self._dim).double())
        return flat.view(points.shape[:-1]).to(points.dtype)

    def gradient(self, points: Any) -> Tensor:
        """The gradient `[..., D]` of the log density at `points` `[..., D]`."""
        points = self._query(points)
        if not self.fitted:
            return torch.zeros_like(points)
        flat = self._gradient(points.reshape(-1, self._dim).double())
        return flat.reshape(points.shape).to(points.dtype)

    def _training_set(self, points: Any, values: Any) -> tuple[Tensor, Any]:
        points = as_float_tensor("points", points).double()
        if points.ndim != 2 or len(points) < 2 or not points.isfinite().all():
            raise ValueError(
                f"points has shape {list(points.shape)}; pass finite numbers of shape [N, D], "
                "with N at least 2."
            )
        if self.uses_values and values is None:
            raise ValueError(f"{type(self).__name__} needs the log density `values` too.")
        return points, _one_each(values, points[:, 0]) if self.uses_values else values

    def _query(self, points: Any) -> Tensor:
        if not (isinstance(points, Tensor) and points.is_floating_point()):
            points = as_float_tensor("points", points)
            points = points.to(next(self.buffers(), points).device)
        if self.fitted and points.shape[-1:] != (self._dim,):
            raise ValueError(
                f"points has shape {list(points.shape)}; the last axis must be {self._dim} long, "
                "as in the fit."
            )
        return points

    def _check_size(self, dim: int, device: torch.device, count: int) -> None:
        """Refuse a fit to `count` points that could not be held in memory."""

    def _begin(
        self, centres: Tensor, roots: Tensor, heights: Tensor, flat: Tensor, spans: Tensor
    ) -> None:
        """Before any fit, take in the `Modes` of a search. Refits keep a part for each."""

    def _merge(self, draws: Tensor) -> None:
        """Before a refit, drop a part whose `draws` `[N, D]` show it to be no separate mode."""

    def _polish(self, typical: Tensor) -> None:
        """Prepare a fit that is meant to be the last for long use around `typical` points."""

    @property
    def _learns_fast(self) -> bool:
        """Whether the fit is of a kind that many more points would clearly improve."""
        return False

    def _components(self) -> Sequence[Component]:
        """The parts whose densities add up to this one."""
        return [Unmapped(self)]

    def _offsets(self, points: Tensor) -> Tensor:
        """`[N]`. Less these, typical `points` have like log densities, in any mode or neck."""
        return points.new_zeros(len(points))

    def _cost(self) -> float:
        """Roughly how long `_gradient` takes on a few points, if a quadratic takes 1."""
        return 2.0

    def _fit(self, points: Tensor, values: Tensor | None) -> None:
        if type(self).fit is Surrogate.fit:
            raise NotImplementedError(f"{type(self).__name__} must override fit(points, values).")

    def _log_density(self, points: Tensor) -> Tensor:
        """`[N, D]` to `[N]` in float64, unchecked and with no host sync."""
        if type(self).log_density is Surrogate.log_density:
            raise NotImplementedError(f"{type(self).__name__} must override log_density(points).")
        return torch.as_tensor(self.log_density(points)).to(points)

    def _gradient(self, points: Tensor) -> Tensor:
        """`[N, D]` to `[N, D]` in float64, unchecked and with no host sync."""
        if type(self).gradient is not Surrogate.gradient:
            return torch.as_tensor(self.gradient(points)).to(points)
        with torch.enable_grad():
            leaf = points.detach().requires_grad_()
            return torch.autograd.grad(self._log_density(leaf).sum(), leaf)[0]


class Unmapped(Component):
    """A whole surrogate, in its own coordinates."""

    level = 0.0

    def __init__(self, surrogate: Surrogate) -> None:
        self.surrogate, self.uses_autograd = surrogate, surrogate._uses_autograd

    def height(self, latents: Tensor, points: Tensor) -> Tensor:
        return self.surrogate._log_density(latents)

    def slope(self, latents: Tensor) -> Tensor:
        return self.surrogate._gradient(latents)

    def cost(self) -> float:
        return self.surrogate._cost()


def _one_each(values: Any, like: Tensor) -> Tensor:
    values = as_float_tensor("values", values).to(like)
    if values.shape != like.shape:
        raise ValueError(
            f"values has shape {list(values.shape)}; pass one per point, {list(like.shape)}."
        )
    return values
