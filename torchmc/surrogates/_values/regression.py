"""Kernel ridge regression on log density values."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchmc._checks import check_int, check_memory
from torchmc._space import sum_last
from torchmc._stateful import keys
from torchmc._threads import PER_THREAD_IN_A_FIT, threads_for
from torchmc.surrogates._base import Surrogate
from torchmc.surrogates._values.chart import Chart
from torchmc.surrogates._values.cloud import Cloud, quadratic_size
from torchmc.surrogates._values.models import GOOD_ENOUGH, Model
from torchmc.surrogates._values.neural import Neural
from torchmc.surrogates._values.ridges import Ridges
from torchmc.surrogates._values.scaled import Scaled
from torchmc.surrogates._values.selection import Selection
from torchmc.surrogates._values.student import Student
from torchmc.surrogates._values.tails import Tails
from torchmc.surrogates._values.terms import Bends, Gaussian, Polynomial, Quadratic, Radial
from torchmc.surrogates._values.trained import (
    FEWEST_TO_TRAIN,
    NEURAL,
    RIDGES,
    best_trained,
    held_out,
    trainable,
)
from torchmc.surrogates._values.walls import Walls

# Beyond the points seen, the density falls as |u|^-4 along each whitened axis.
_TAIL_POWER = 4.0
_FIRST_WIDTH = 2.0
# Training takes seconds. It is tried only on an error above this many nats, beyond any noise,
_WORTH_TRAINING = 0.08
# or, with no trained term yet, on this smaller one,
_WORTH_REFINING = 0.02
# and where it has failed, not again until there are this many times as many points. The same goes
# for the search for scales, and that among kernels once there are enough points to make it slow.
_RETRY_GROWTH = 1.8
# Noise is measured only to a tenth, so a perfect quartic often seems to fall short. One that has
# won is spared its rivals likewise, unless its error grows by more than this factor.
_CHANCE = 1.03
# A fit with a smaller error has found the true form. It stands while it misses no point by more.
_EXACT, _STILL_EXACT = 1e-5, 1e-3
# What files call each kind of term.
_SCALED, _STUDENT = "Scaled", "Student"
_TERM_KEYS: dict[Any, str] = {
    Quadratic: "Quadratic",
    Bends: "Bends",
    Radial: "Radial",
    Polynomial: "Polynomial",
    Gaussian: "Gaussian",
    Student: _STUDENT,
    Scaled: _SCALED,
    Ridges: RIDGES,
    Neural: NEURAL,
}


class _Terms(nn.ModuleDict):
    _keys = keys(*_TERM_KEYS.values())


class ValueRegression(Surrogate):
    """A log density fitted to its own values by weighted ridge regression.

    The fit is a quadratic plus whichever of these lower its leave-one-out error: splines along
    each coordinate, terms for heavy tails and for funnels, and a Gaussian or quartic kernel in a
    learned metric. Where those fall short, it trains splines along learned directions, or a small
    network. Points far below the typical value count for little, and values of `-inf` teach it flat
    walls. Unlike score matching it needs no draws from the density, only points where it is known.

    Args:
        max_centers: The most centres that the kernel term may use.

    Attributes:
        error: The typical error of the fit at points that were left out of it, in nats.

    Example:
        >>> points = torch.randn(200, 2)
        >>> surrogate = ValueRegression().fit(points, -points.cosh().sum(1))
        >>> slope = surrogate.gradient([0.5, 0.0])
    """

    _keys = keys(
        "error _active _walled _width _rank _bending _centre _whitening _low _high _terms _walls",
        "_trained_on _barren_on _unscaled_on _quartic_on _tails _chart",
    )
    _uses_values, _uses_autograd = True, False
    error: float
    _active: list[str]
    _walled: bool
    _width: float
    _rank: int
    _trained_on: int
    _barren_on: int
    _unscaled_on: int
    _quartic_on: int
    _bending: Tensor
    _centre: Tensor
    _whitening: Tensor
    _low: Tensor
    _high: Tensor

    def __init__(self, *, max_centers: int = 500) -> None:
        super().__init__()
        self.max_centers = check_int("max_centers", max_centers)
        empty = torch.empty(0, dtype=torch.float64)
        self._keep(error=math.nan, _active=[], _walled=False, _width=_FIRST_WIDTH, _rank=0)
        self._keep(_bending=empty, _centre=empty, _whitening=empty, _low=empty, _high=empty)
        self._keep(_trained_on=0, _barren_on=0, _unscaled_on=0, _quartic_on=0)
        self._terms: Any = _Terms({key: kind() for kind, key in _TERM_KEYS.items()})
        self._walls, self._tails, self._chart = Walls(), Tails(), Chart()

    def _check_size(self, dim: int, device: torch.device, count: int) -> None:
        width = min(quadratic_size(dim), count) + 8 * dim + self.max_centers
        remedy = "Fit to fewer points. To sample this many parameters, use HMC, MALA or Gibbs."
        check_memory(f"A fit to {count:,} points", 24 * count * width, device, remedy)

    def _fit(self, points: Tensor, values: Tensor | None) -> None:
        self._check_size(points.shape[1], points.device, len(points))
        self._dim = 0
        for _ in range(2):  # the second search starts from the metric that the first one learned
            self.refit(points, values)

    def refit(
        self, points: Any, values: Any = None, *, level: float | None = None, margin: float = 0.1
    ) -> Self:
        """Fit again, going on from the metric learned so far. See `Surrogate.refit`."""
        self._forget_chart()
        self._refit(points, values, level=level, margin=margin)
        return self

    def _refit_evened(self, points: Tensor, values: Tensor, **options: Any) -> None:
        (self._refit if self._chart.fitted else self.refit)(points, values, **options)

    def _forget_chart(self) -> None:
        if self._chart.fitted:
            self._move_to(Chart())

    def _move_to(self, chart: Chart) -> None:
        """Change coordinates. From one chart of a funnel to the next, the fit is a fair start."""
        if (chart.knee > 0).tolist() != (self._chart.knee > 0).tolist():
            self._dim = 0
        self._chart = chart

    @torch.no_grad()
    def _refit(self, points: Any, values: Any, *, level: float | None, margin: float) -> None:
        points, values = self._training_set(points, values)
        finite = values[values.isfinite()]
        if len(finite) < 2 or (values == math.inf).any():
            raise ValueError("values must hold at least two finite log densities, and no +inf.")
        if points.shape[1] != self._dim:
            self._bending, self._width, self._rank = points.new_empty(0), _FIRST_WIDTH, 0
            self._active, self.error = [], math.nan
            self._trained_on = self._barren_on = self._unscaled_on = self._quartic_on = 0
        level = finite.quantile(0.75).item() if level is None else level
        with threads_for(len(points) * quadratic_size(points.shape[1]), PER_THREAD_IN_A_FIT):
            cloud = Cloud.of(points, values, level, self._span)
            if not self._stands(cloud, points[cloud.kept]):
                self._adopt(*self._choose(cloud, held_out(points[cloud.kept])), margin)

    def _stands(self, cloud: Cloud, raw: Tensor) -> bool:
        """Whether an exact fit foresaw every value, and still holds twice as far out."""
        if not self.error < _EXACT or len(cloud.void) or self._walled:
            return False
        least, most = (self._log_density(raw) - cloud.values).aminmax()
        far = 2 * (raw[cloud.depths <= 2] - self._centre) @ self._whitening
        return bool(most - least < _STILL_EXACT) and far.equal(far.clamp(self._low, self._high))

    def _choose(self, cloud: Cloud, held: Tensor) -> tuple[Selection, Model]:
        (count, dim), possible = cloud.points.shape, trainable(cloud)
        # A trained term that has won goes on. It spares the search among kernels, and until the
        # next retry among splines, unless noise may have hidden what they can do.
        kinds = [kind for kind in possible if kind in self._active]
        noise, due = self._noise, count >= _RETRY_GROWTH * self._trained_on and not self._passing
        spared = bool(kinds) and not noise
        if kinds:
            due &= self.error > _WORTH_TRAINING + noise
        resting = _rests(self._barren_on, count)
        selection = self._selection(cloud, 0 if spared or resting else self.max_centers)
        model = selection.quadratic() if spared and not due else self._search(selection)
        if selection.barren and count >= FEWEST_TO_TRAIN and not noise:
            self._barren_on = count
        if due and possible and (kinds or model.error > _WORTH_REFINING + noise):
            kinds, self._trained_on = possible, count
        if kinds:
            starts = {
                kind: self._terms[kind].moved(
                    torch.linalg.solve(cloud.whitening, self._whitening),
                    (cloud.centre - self._centre) @ self._whitening,
                )
                for kind in kinds
                if kind in self._active
            }
            model = best_trained(kinds, cloud, held, selection.plain, model, starts)
        if cloud.dense and count < 6 * quadratic_size(dim) and model.error > 0.1:
            # With few points per coefficient, correlations may add more noise than they remove.
            other = self._selection(cloud.uncoupled(), 0)
            if (simpler := other.run()).beats(model, by=0.0):
                return other, simpler
        return selection, model

    def _search(self, selection: Selection) -> Model:
        cloud, start, scaled = selection.cloud, selection.cloud.axes[:, :0], None
        if _SCALED in self._active:
            change = torch.linalg.solve(cloud.whitening, self._whitening)
            start = change @ self._terms[_SCALED].directions
        count = len(cloud.points)
        # Scales take fewer points than a trained term, so they have had their chance by then.
        wanting = not (self.error < GOOD_ENOUGH or self._learns_fast)
        if cloud.dense and (start.numel() or (wanting and not _rests(self._unscaled_on, count))):
            scaled = selection.scaled(start)
        if scaled is not None and scaled.error < GOOD_ENOUGH:
            return scaled
        spared = self._rank and _rests(self._quartic_on, count)
        model = selection.run(self._noise, _CHANCE * self.error if spared else 0.0)
        if not selection.spared:
            won = selection.rank and isinstance(model.terms[-1], Polynomial)
            self._quartic_on = count if won and self._noise else 0
        if scaled is not None and scaled.beats(model, by=0.1):
            return scaled
        self._unscaled_on = self._unscaled_on if scaled is None else count
        return model

    def _adopt(self, selection: Selection, model: Model, margin: float) -> None:
        cloud = selection.cloud
        terms = {_TERM_KEYS[type(term)]: term for term in model.assigned()}
        self._terms.update(terms)
        self._active, self.error, self._dim = list(terms)[1:], model.error, len(cloud.centre)
        self._bending, self._width, self._rank = selection.bending, selection.width, selection.rank
        self._centre, self._whitening = cloud.centre, cloud.whitening

        seen = cloud.within(2)
        # A scale's own density is seldom normal, and often exponential down the neck.
        axes = [cloud.axes @ self._chart.axis.T] if self._chart.fitted else []
        if RIDGES in terms:
            axes.append(self._terms[RIDGES].axes())
        if axes:
            self._tails.fit(torch.cat(axes, 1), self._sum_of_terms, seen, margin)

        # An accurate fit holds beyond the points, until its error has grown as a quartic's may.
        error = max(model.error, _EXACT / 10)
        if _SCALED in terms:
            self._terms[_SCALED].extend(error)
            # A funnel's mouth lies far below its neck, and yet holds much of the mass.
            seen = cloud.points[(cloud.depths <= 2) | (model.solution.misses < GOOD_ENOUGH)]
        # Beside a logarithm, only the quadratic's errors grow.
        power = 2 if self._active == [_STUDENT] else 4
        margin += min(0.01 / error, 0.5 * error ** (-1 / power))
        low, high = seen.amin(0).clamp(max=-0.5), seen.amax(0).clamp(min=0.5)
        self._low, self._high = low - margin * (high - low) / 2, high + margin * (high - low) / 2

        self._walled = False
        void = cloud.void[self._log_density(cloud.void) > -2 * cloud.unit]
        self._walls.fit(cloud.within(3), (void - cloud.centre) @ cloud.whitening, cloud.axes)
        self._walled = len(self._walls.offsets) > 0

    def _selection(self, cloud: Cloud, max_centers: int) -> Selection:
        bending = torch.eye(len(cloud.axes)).to(cloud.axes)
        if len(self._bending):
            change = torch.linalg.solve(cloud.whitening, self._whitening)
            bending = change @ self._bending @ change.T
        return Selection(cloud, bending, self._width, self._rank, max_centers)

    @property
    def _learns_fast(self) -> bool:
        return bool({RIDGES, NEURAL} & set(self._active))

    @property
    def _has_tails(self) -> bool:
        return RIDGES in self._active or (self._chart.fitted and len(self._tails.falls) > 0)

    @property
    def _is_quadratic(self) -> bool:
        return not self._active

    def _scales(self) -> Tensor | None:
        if _SCALED not in self._active:
            return None
        term = self._terms[_SCALED]
        directions = self._whitening @ term.directions
        return torch.cat([(term.offsets - self._centre @ directions)[None], directions])

    def _even(self) -> Chart | None:
        return self._chart if self._chart.fitted else None

    def _degrees(self) -> float:
        if _STUDENT not in self._active:
            return math.inf
        degrees = -2 * self._terms[_STUDENT].coefficients.item() - self._dim
        return degrees if degrees > 0 else math.inf  # then the quadratic makes the tails

    def _cost(self) -> float:
        return 1 + 0.3 * self._walled + sum(self._terms[name].cost() for name in self._active)

    def _sum_of_terms(self, white: Tensor) -> Tensor:
        total = self._terms["Quadratic"].value(white)
        for name in self._active:
            total = total + self._terms[name].value(white)
        return total

    def _slope_of_terms(self, white: Tensor) -> Tensor:
        terms = self._terms
        total = terms["Quadratic"].gradient(white)
        for name in self._active:
            total = terms[name].add_gradient(total, white)
        return total

    def _log_density(self, points: Tensor) -> Tensor:
        white = (points - self._centre).mm(self._whitening)
        inside, height = white.clamp(self._low, self._high), self._sum_of_terms
        total = self._tails.value(height, inside) if self._has_tails else height(inside)
        beyond = sum_last((white / inside).nan_to_num_(1.0, math.inf).log())
        total = total.sub(beyond, alpha=_TAIL_POWER)
        return total + self._walls.value(white) if self._walled else total

    def _gradient(self, points: Tensor) -> Tensor:
        whitening = self._whitening
        white = (points - self._centre).mm(whitening)
        inside, slope = white.clamp(self._low, self._high), self._slope_of_terms
        total = self._tails.gradient(slope, inside) if self._has_tails else slope(inside)
        total = total.where(white == inside, white.reciprocal().mul_(-_TAIL_POWER))
        if self._walled:
            total = self._walls.add_gradient(total, white)
        return torch.nn.functional.linear(total, whitening)


def _rests(failed_on: int, count: int) -> bool:
    """Whether a search that failed on so many points is not yet worth repeating on `count`."""
    return failed_on <= count < _RETRY_GROWTH * failed_on
