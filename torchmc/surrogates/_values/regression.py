"""Regression on log density values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchmc._core.checks import check_int, check_memory
from torchmc._core.stateful import keys
from torchmc._core.threads import PER_THREAD_IN_A_FIT, threads_for
from torchmc.surrogates._base import Surrogate
from torchmc.surrogates._component import Component
from torchmc.surrogates._values.cloud import quadratic_size
from torchmc.surrogates._values.mode import Hints, ModeFit

# A point teaches each mode that explains at least this share of its density.
_LEAST_SHARE = 0.02
# Two parts are one mode if this share of the smaller one's draws might as well be the other's. For
# two copies it is a half. It takes so many draws to tell.
_OVERLAP, _FEWEST_DRAWS = 0.2, 10


class ValueRegression(Surrogate):
    """A log density fitted to its own values by weighted regression.

    The fit is a quadratic plus splines along each coordinate. Where that falls short, it is a
    learned transport map, which straightens ridges and funnels, and a sum of ridge functions in
    the mapped space. Points far below the typical value count for little, and values of `-inf`
    teach it flat walls. Unlike score matching it needs no draws from the density, only points
    where it is known.

    Args:
        max_centers: The most ridge functions that a fit may use.

    Attributes:
        error: The typical error of the fit at points that were left out of it, in nats.

    Example:
        >>> points = torch.randn(200, 2)
        >>> surrogate = ValueRegression().fit(points, -points.cosh().sum(1))
        >>> slope = surrogate.gradient([0.5, 0.0])
    """

    _keys = keys("error _modes")
    _uses_values = True
    error: float

    def __init__(self, *, max_centers: int = 500) -> None:
        super().__init__()
        self.max_centers = check_int("max_centers", max_centers)
        self._keep(error=math.nan)
        self._modes: Any = nn.ModuleList([ModeFit()])

    def _make_room(self, saved: Mapping[str, Any]) -> None:
        if "modes" in saved:
            self._resize(len(saved["modes"]))

    def _resize(self, count: int) -> None:
        self._modes = nn.ModuleList(ModeFit() for _ in range(count)).to(
            self._modes[0].centre.device
        )

    def _check_size(self, dim: int, device: torch.device, count: int) -> None:
        width = min(quadratic_size(dim), count) + 8 * dim
        remedy = "Fit to fewer points. To sample this many parameters, use HMC, MALA or Gibbs."
        check_memory(f"A fit to {count:,} points", 24 * count * width, device, remedy)

    def _begin(
        self, centres: Tensor, roots: Tensor, heights: Tensor, flat: Tensor, spans: Tensor
    ) -> None:
        self._resize(len(centres))
        for mode, *gaussian in zip(self._modes, centres, roots, heights, strict=True):
            if flat.any():
                mode.frame._keep(flat=flat, spans=spans)
            if len(centres) > 1:
                mode.begin(*gaussian)
                self._dim = centres.shape[1]

    def _fit(self, points: Tensor, values: Tensor | None) -> None:
        self._check_size(points.shape[1], points.device, len(points))
        self._resize(1)
        for _ in range(2):  # the second goes on training
            self.refit(points, values)

    @torch.no_grad()
    def refit(
        self, points: Any, values: Any = None, *, level: float | None = None, margin: float = 0.1
    ) -> Self:
        """Fit again, going on from the map learned so far. See `Surrogate.refit`."""
        points, values = self._training_set(points, values)
        if values.isfinite().sum() < 2 or (values == math.inf).any():
            raise ValueError("values must hold at least two finite log densities, and no +inf.")
        dim, hints = points.shape[1], Hints(self._noise, self._span, self.max_centers)
        if self._dim not in (0, dim):
            self._resize(1)
        self.to(points.device)
        with threads_for(len(points) * quadratic_size(dim), PER_THREAD_IN_A_FIT):
            if len(self._modes) > 1:
                self._refit_modes(points, values, margin, hints._replace(span=0.0))
            else:
                level = _usual_level(values) if level is None else level
                self._modes[0].refit(points, values, level, margin, hints)
        errors = [mode.error for mode in self._modes if not math.isnan(mode.error)]
        self._dim, self.error = dim, sum(errors) / len(errors) if errors else math.nan
        return self

    def _merge(self, draws: Tensor) -> None:
        """A search ends at several points of one bent ridge, or down one funnel's neck."""
        while len(self._modes) > 1:
            shares = self._log_parts(draws)[0].softmax(0).nan_to_num(0.0)
            sizes, order = shares.sum(1).sort(stable=True)
            common = (shares[order] @ shares[order].T).triu(1).amax(1)
            overlap, row = (common / sizes.clamp(min=_FEWEST_DRAWS)).max(0)
            if overlap < _OVERLAP:
                return
            del self._modes[int(order[row])]

    def _refit_modes(self, points: Tensor, values: Tensor, margin: float, hints: Hints) -> None:
        """One round of EM: each part learns the share of the density that it now explains."""
        for mode, log_shares in zip(
            self._modes, self._log_parts(points)[0].log_softmax(0), strict=True
        ):
            rows, own = log_shares > math.log(_LEAST_SHARE), values + log_shares
            mostly = own[(log_shares > math.log(0.5)) & own.isfinite()]
            if len(mostly) > 1.3 * quadratic_size(points.shape[1]) + 10:
                mode.refit(points[rows], own[rows], _usual_level(mostly), margin, hints)

    def _components(self) -> Sequence[Component]:
        return list(self._modes)

    def _log_parts(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """`[K, N]` each: the log density of each part, and what that exceeds its `height` by."""
        parts = [mode.locate(points)[1:] for mode in self._modes]
        heights, offsets = (torch.stack(column) for column in zip(*parts, strict=True))
        return (heights + offsets).nan_to_num(-math.inf, -math.inf, -math.inf), offsets

    def _offsets(self, points: Tensor) -> Tensor:
        parts, offsets = self._log_parts(points)
        return offsets.gather(0, parts.argmax(0, keepdim=True))[0]

    @property
    def _learns_fast(self) -> bool:
        return any(mode.mapped or len(mode.units) for mode in self._modes)

    @property
    def _uses_autograd(self) -> bool:  # type: ignore[override]
        return self._modes[0].mapped or len(self._modes) > 1

    def _cost(self) -> float:
        return 8.0 if self._uses_autograd else self._modes[0].cost()

    def _log_density(self, points: Tensor) -> Tensor:
        return self._log_parts(points)[0].logsumexp(0)

    def _gradient(self, points: Tensor) -> Tensor:
        if self._uses_autograd:
            return super()._gradient(points)
        mode = self._modes[0]
        return mode.slope(mode.latent(points)[0]).mm(mode.linear[:-1].t())


def _usual_level(values: Tensor) -> float:
    return values[values.isfinite()].quantile(0.75).item()
