"""What every surrogate offers."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torchmc._checks import as_float_tensor
from torchmc._stateful import Stateful


class Surrogate(Stateful):
    """A learned, unnormalised log density with a closed-form gradient.

    Fits and evaluations run in float64 on the device of the fitted points. Before its first fit a
    surrogate is zero everywhere.
    """

    # Whether the fit needs log density values, or only draws from the density.
    _uses_values: ClassVar[bool] = False
    # The dimension of the fitted points; 0 before the first fit.
    _dim: int

    def __init__(self) -> None:
        super().__init__()
        self._keep(_dim=0)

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
        points = as_float_tensor("points", points).double()
        if points.ndim != 2 or len(points) < 2 or not points.isfinite().all():
            raise ValueError(
                f"points has shape {list(points.shape)}; pass finite numbers of shape [N, D], "
                "with N at least 2."
            )
        if self._uses_values:
            if values is None:
                raise ValueError(f"{type(self).__name__} needs the log density `values` too.")
            values = as_float_tensor("values", values).to(points)
            if values.shape != points.shape[:1]:
                raise ValueError(
                    f"values has shape {list(values.shape)}; pass one per point, [{len(points)}]."
                )
        with torch.no_grad():
            self._fit(points, values)
        self._dim = points.shape[1]
        return self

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

    def _cost(self) -> float:
        """Roughly how long `_gradient` takes on a few points, if a quadratic takes 1."""
        return 2.0

    def _fit(self, points: Tensor, values: Tensor | None) -> None:
        raise NotImplementedError

    def _log_density(self, points: Tensor) -> Tensor:
        """`[N, D]` to `[N]` in float64, unchecked and with no host sync."""
        raise NotImplementedError

    def _gradient(self, points: Tensor) -> Tensor:
        """`[N, D]` to `[N, D]` in float64, unchecked and with no host sync."""
        raise NotImplementedError
