"""The posterior of a `Simulator`, with an emulator in the place of its costly part."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor

from torchmc._core.state import Evaluate, State
from torchmc._core.stateful import keys
from torchmc._spaces.space import Space
from torchmc._targets.density import Density
from torchmc._targets.simulator import Simulator
from torchmc.surrogates._base import Surrogate
from torchmc.surrogates._component import Component
from torchmc.surrogates._emulators.outputs import (
    Codec,
    always_positive,
    fit_codec,
    has_failed,
    without_gaps,
)
from torchmc.surrogates._emulators.process import Process, fit_process
from torchmc.surrogates._values.cloud import Cloud
from torchmc.surrogates._values.regression import ValueRegression
from torchmc.surrogates._values.walls import Walls

# The key in `State.extras` of a simulator's outputs `[C, M]`.
OUTPUTS = "outputs"
# A process learns a metric with D x D entries, which beyond this costs more than it saves.
_MAX_SLOW = 40
_MAX_ROWS, _MAX_NUMBERS = 1000, 2**23
# Outputs that autograd holds at once.
_BLOCK = 2**21
# How many free values a guide is fitted to, and the error in nats up to which it may steer.
_GUIDE_POINTS, _GUIDE_ERROR = 2000, 0.1
_PARTS = "metric anchors loads polynomial logged centre scale basis origin whitening low high"


def table_size(num_outputs: int) -> int:
    """How many simulations a fit can draw on."""
    return max(200, min(_MAX_ROWS, _MAX_NUMBERS // num_outputs))


class EmulatedPosterior(Surrogate):
    """The true prior, times the true likelihood of outputs that a Gaussian process predicts.

    The process sees the slow parameters only, so the fit is exact in the fast ones. Beyond a wide
    box around the points seen, a spring pulls trajectories back.

    Autograd through a prior and a likelihood takes milliseconds. So where a regression on the
    emulated values follows them closely, it is `guided`, and that regression gives the map and the
    gradient. One process does not serve separate modes; there the guide learns the real values.

    Attributes:
        table: `[N, S + M]`, the slow coordinates and the outputs of the latest simulations.
    """

    _keys = keys("table error walls guide guided", _PARTS)
    _uses_values = True
    table: Tensor
    guided: bool
    anchors: Tensor
    origin: Tensor
    whitening: Tensor
    low: Tensor
    high: Tensor
    simulator: Simulator

    def __init__(self, simulator: Simulator, space: Space) -> None:
        super().__init__()
        # As a submodule the simulator would be saved with the tuning.
        vars(self)["simulator"] = simulator
        self.space, self.walls, self.guide = space, Walls(), ValueRegression()
        self.guide._noise = _GUIDE_ERROR / 3  # a better guide is not worth training for
        self.slow = torch.tensor(space.columns(simulator._slow), device=space.device)
        empty = torch.empty(0, dtype=torch.float64, device=space.device)
        self._keep(table=empty, **dict.fromkeys(_PARTS.split(), empty))
        self._keep(error=math.nan, guided=False)

    @property
    def _has_modes(self) -> bool:
        """Also true until the first process, if the guide began with modes that have merged."""
        return self.guide.fitted and not len(self.anchors)

    def _begin(self, *modes: Tensor) -> None:  # type: ignore[override]
        self.guide._begin(*modes)
        self._dim = self.guide._dim

    def _merge(self, draws: Tensor) -> None:
        self.guide._merge(draws)

    def add(self, position: Tensor, outputs: Tensor) -> None:
        """Note simulations, with NaN `outputs` for those that failed."""
        rows = torch.cat([position[:, self.slow], outputs], 1)
        self.table = torch.cat([self.table, rows])[-table_size(outputs.shape[1]) :]

    def recording(self, evaluate: Evaluate) -> Evaluate:
        """`evaluate`, with each simulation that it makes added to the table."""

        def recorded(position: Tensor, beta: Tensor, *, grad: bool = False) -> State:
            state = evaluate(position, beta, grad=grad)
            inside = state.position[state.log_prior.isfinite()]
            size = self.simulator.archive._layout("outputs").size
            for point, result in zip(inside, self.simulator._ledger.latest, strict=False):
                if result.status == "ok":
                    self.add(point[None], point.new_tensor(result.outputs)[None])
                elif result.status == "failed" and size:
                    self.add(point[None], point.new_full((1, size), math.nan))
            return state

        return recorded

    def refit(
        self, points: Any, values: Any = None, *, level: float | None = None, margin: float = 0.1
    ) -> Self:
        """Fit to the table. The best of `points` lends the fast parameters that rank its rows."""
        if len(self.guide._components()) > 1:
            self.error = self.guide.refit(points, values, level=level, margin=margin).error
            return self
        if len(self.table) < len(self.slow) + 2:
            return self
        slow, outputs = _distinct(self.table, len(self.slow))
        position = points[values.argmax()].repeat(len(slow), 1).index_copy(1, self.slow, slow)
        heights = self._posterior(position, outputs)
        level = heights.max().item() - len(self.slow) / 2
        if heights.isfinite().sum() < len(self.slow) + 2:
            return self
        failed = slow[has_failed(outputs, heights)]
        cloud = Cloud.of(slow, heights, level)
        outputs, position = outputs[cloud.kept], position[cloud.kept]
        outputs = without_gaps(outputs, cloud.depths <= 1, partial(self._posterior, position))
        codec = fit_codec(outputs, cloud.weights, always_positive(outputs))
        codes = codec.encode(outputs)
        process, residuals, *_ = fit_process(cloud.points, codes, (cloud.depths - 1).clamp(min=0))
        misses = self._posterior(position, codec.decode(codes - residuals)) - cloud.values - level
        self.error = misses[cloud.depths <= 1].abs().nanmedian().item()
        seen = cloud.within(2)
        low, high = seen.amin(0).clamp(max=-0.5), seen.amax(0).clamp(min=0.5)
        # Outputs extrapolate far better than a log density does.
        reach = (1 + margin) * (high - low) / 2
        self._keep(**process._asdict(), **codec._asdict(), low=low - reach, high=high + reach)
        self.origin, self.whitening, self._dim = cloud.centre, cloud.whitening, points.shape[1]
        self.walls.fit(cloud.within(3), (failed - self.origin) @ self.whitening, cloud.axes)
        self.guided = False
        return self

    def _polish(self, typical: Tensor) -> None:
        """Fit the guide, around `typical` points `[N, D]`."""
        if self._has_modes:
            return
        rows = torch.randint(len(typical), (3, _GUIDE_POINTS), device=typical.device)
        first, second, third = typical[rows]
        points = first + (second - third) * 0.8 * torch.rand_like(first[:, :1])
        values = self._log_density(points)
        if values.isfinite().sum() > len(values) / 2:
            level = self._log_density(typical[-self._block_size :]).median().item()
            self.guided = self.guide.refit(points, values, level=level).error < _GUIDE_ERROR

    @property
    def _block_size(self) -> int:
        return max(1, _BLOCK // max(self.table.shape[-1], 1))

    def _blocks(self, points: Tensor) -> tuple[Tensor, ...]:
        return points.split(self._block_size)

    def _posterior(self, position: Tensor, outputs: Tensor, *, emulated: bool = False) -> Tensor:
        values, log_prior = self.space.log_prior(position)
        return log_prior + self.simulator._log_likelihood(outputs, values, emulated=emulated)

    def _components(self) -> Sequence[Component]:
        if self._has_modes:
            return self.guide._components()
        return [_Guided(self)] if self.guided else super()._components()

    def _offsets(self, points: Tensor) -> Tensor:
        return self.guide._offsets(points) if self._has_modes else super()._offsets(points)

    def _cost(self) -> float:
        return 6.0  # it is more, but fewer leapfrog steps would waste simulations

    def _log_density(self, points: Tensor) -> Tensor:
        if self._has_modes:
            return self.guide._log_density(points)
        return torch.cat([self._emulate(part) for part in self._blocks(points)])

    def _emulate(self, points: Tensor) -> Tensor:
        white = (points[:, self.slow] - self.origin) @ self.whitening
        process = Process(*[getattr(self, name) for name in Process._fields])
        codec = Codec(*[getattr(self, name) for name in Codec._fields])
        spring = (white - white.clamp(self.low, self.high)).square().sum(1)
        total = self._posterior(points, codec.decode(process(white)), emulated=True) - 2 * spring
        return total + self.walls.value(white) if self.walls.fitted else total

    def _gradient(self, points: Tensor) -> Tensor:
        slopes = [Surrogate._gradient(self, part) for part in self._blocks(points)]
        return torch.cat(slopes).nan_to_num(0.0, 0.0, 0.0)


class _Guided(Component):
    """The emulator's density, in the latents and along the gradient of its guide."""

    level = 0.0

    def __init__(self, emulator: EmulatedPosterior) -> None:
        self.emulator, (self.guide,) = emulator, emulator.guide._components()

    def latent(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self.guide.latent(points)

    def real(self, latents: Tensor) -> Tensor:
        return self.guide.real(latents)

    def height(self, latents: Tensor, points: Tensor) -> Tensor:
        return self.emulator._log_density(points) - self.guide.latent(points)[1]

    def is_wild(self, steps: Tensor) -> Tensor:
        return self.guide.is_wild(steps)

    def slope(self, latents: Tensor) -> Tensor:
        return self.guide.slope(latents)

    def cost(self) -> float:
        return self.emulator._cost()


def emulator_for(density: Density) -> EmulatedPosterior | None:
    """None unless the target is a simulator with few enough slow parameters."""
    target, space = density.target, density.space
    suits = isinstance(target, Simulator) and len(space.columns(target._slow)) <= _MAX_SLOW
    return EmulatedPosterior(cast(Simulator, target), space) if suits else None


def _distinct(table: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The table's two parts, without the repeats that moves of fast parameters make."""
    slow, rows = table[:, :width].unique(dim=0, return_inverse=True)
    return slow, table.new_empty(len(slow), table.shape[1] - width).index_copy(
        0, rows, table[:, width:]
    )
