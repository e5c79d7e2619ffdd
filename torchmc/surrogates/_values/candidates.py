"""The three ways to fit one mode, from the cheapest, and the choice on held-out points."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc.surrogates._values.cloud import GOOD_ENOUGH, Cloud, quadratic_size, whiten
from torchmc.surrogates._values.pursuit import distinct_axes, pursue
from torchmc.surrogates._values.ridges import LeastSquares, Ridges, splines
from torchmc.surrogates._values.training import (
    FULL_RANK,
    Lesson,
    Network,
    free_weights,
    train,
    untrained,
)
from torchmc.surrogates._values.transport import Frame, Layers

# The error that a perfect fit shows, in standard deviations of the noise.
_ERROR_OF_NOISE = 0.75
_HOLD_ONE_IN, _MOST_ROWS = 10, 5000
# Training can end in a poor optimum, so above this error in nats it starts afresh as well, each
# time that the points have grown by this factor; at three times that error, each time.
_POOR, _RETRY_GROWTH = 0.1, 1.8
# The most error that a map may have, over its rival's. It reaches into tails and eases the moves,
# but in many dimensions it is slow, and is kept only where it has found the density's form.
_TO_WIN, _TO_WIN_IF_WIDE = 1.3, 0.4
# Projection pursuit takes so many points for each coefficient of a quadratic, up to so many.
_POINTS_TO_PURSUE, _MOST_TO_PURSUE = 4, 2000
# Each of its ridges gets a spline with so many knots, and soft bends, which leave no ripples.
_NUM_KNOTS, _SHARPNESS = 6, 0.4


class Candidate(NamedTuple):
    """A map and a regressor of values that are given from their typical level.

    Attributes:
        error: At points that were left out.
        linear: `[D + 1, D]`, from framed points less `centre`, with a bias.
        layers: Those of a trained map, if there is more than `linear`.
        units: `[1 + D, K]`, those of projection pursuit if that made the fit, along `axes`.
    """

    error: float
    centre: Tensor
    linear: Tensor
    ridges: Ridges
    layers: Layers | None = None
    units: Tensor | None = None
    axes: Tensor | None = None


class Contest:
    """Candidates for a `cloud`, whose raw `points` are `[N, D]`.

    Args:
        last: The fit from which training goes on.
        trained_on: The number of points when training last started afresh. `best` updates it.
    """

    def __init__(
        self,
        cloud: Cloud,
        points: Tensor,
        last: Candidate | None,
        trained_on: int,
        noise: float,
        most_units: int,
    ) -> None:
        self.cloud, self.points, self.last, self.trained_on = cloud, points, last, trained_on
        self.floor, self.most_units = _ERROR_OF_NOISE * noise, most_units
        # The mask goes by the points' digits, and so is the same at each refit.
        self.held = (points.frexp().mantissa.sum(1) * 2**20).long() % _HOLD_ONE_IN == 0

    def best(self, frame: Frame) -> Candidate:
        cloud, last, (count, dim) = self.cloud, self.last, self.points.shape
        fit, size = LeastSquares(cloud), quadratic_size(dim)
        best, misses = self._linear(cloud, *fit.best(self.most_units))
        if cloud.dense and count < 6 * size and best.error > _POOR:
            # With few points per coefficient, correlations may add more noise than they remove.
            simple = cloud.uncoupled()
            other = self._linear(simple, *LeastSquares(simple).best(self.most_units))
            best, misses = other if other[0].error < best.error else (best, misses)
        # On a grid of round numbers, no points or all are held out.
        testable = _HOLD_ONE_IN < self.held.sum() < count / 2
        if not (testable and best.error > 2 * GOOD_ENOUGH + self.floor):
            return best
        rival, wide = cloud.error(misses, self.held).item(), dim > FULL_RANK
        many = wide and cloud.dense and size <= min(count / _POINTS_TO_PURSUE, _MOST_TO_PURSUE)
        if many and (pursued := self._pursued(fit)).error < 0.9 * rival:
            best, rival = pursued, pursued.error
            if last is not None and last.units is not None:
                return best
        # What a plain quadratic leaves may be noise, which a map would only learn by heart.
        share = _TO_WIN_IF_WIDE if wide else _TO_WIN if len(best.ridges.gains) else 0.9
        mapped = self._mapped(frame, rival)
        least = min(self.floor, rival)
        return mapped if mapped and mapped.error - least < share * (rival - least) else best

    @staticmethod
    def _linear(cloud: Cloud, ridges: Ridges, misses: Tensor) -> tuple[Candidate, Tensor]:
        linear = pad(cloud.whitening, (0, 0, 0, 1))
        return Candidate(cloud.error(misses).item(), cloud.centre, linear, ridges), misses

    def _pursued(self, fit: LeastSquares) -> Candidate:
        cloud, start = self.cloud, None
        if self.last is not None and (units := self.last.units) is not None:
            moved = self._last_linear(cloud.centre, cloud.whitening) @ units[1:]
            start = torch.cat([units[:1] + moved[-1:], moved[:-1]])
        units = pursue(cloud, self.held, fit.basis, start)
        axes = distinct_axes(units[1:])[:, : max(1, self.most_units // _NUM_KNOTS)]
        profiles = splines(axes, cloud.within(2), _NUM_KNOTS, _SHARPNESS)
        found, misses = self._linear(cloud, *fit.solve(*profiles))
        return found._replace(error=cloud.error(misses, self.held).item(), units=units, axes=axes)

    def _mapped(self, frame: Frame, rival: float) -> Candidate | None:
        cloud, last, (count, dim) = self.cloud, self.last, self.points.shape
        free = free_weights(dim, self.most_units, self.points.device)
        if free is None or count < sum(int(mask.sum()) for mask in free.matrices()) / 2:
            return None
        framed, log_volume = frame.inward(self.points)
        centre, whitening, axes = whiten(framed, cloud.weights)
        white, rows = (framed - centre) @ whitening, (~self.held).nonzero()[-_MOST_ROWS:, 0]
        shift = (cloud.weights * log_volume).sum() / cloud.weights.sum()
        targets = cloud.values - log_volume + shift
        inputs, wanted, heights = (x[rows].float() for x in (white, targets, cloud.values))
        lesson = Lesson(inputs, wanted, heights, cloud.unit)

        def error(network: Network) -> float:
            return cloud.error(targets - network(white.float()), self.held).item()

        trained = []
        if last is not None and last.layers is not None:
            layers = last.layers._replace(linear=self._last_linear(centre, whitening))
            trained.append(train(Network.of(layers, last.ridges), free, lesson))
        least, wide = min([rival, *map(error, trained)]) - self.floor, dim > FULL_RANK
        growth = 1.0 if least > 3 * _POOR and not wide else _RETRY_GROWTH
        resting = self.trained_on <= count < growth * self.trained_on
        if not resting and (least > _POOR or not (trained or wide)):
            orders, self.trained_on = _orders(white, cloud.weights, axes)[wide:], count
            start = min(
                (train(untrained(free, order), free, lesson) for order in orders), key=error
            )
            trained.append(start if wide and error(start) > rival else train(start, free, lesson))
        if (best := min(trained, key=error, default=None)) is None:
            return None
        layers, ridges = Layers(*(part.double() for part in best.layers)), best.ridges()
        linear = torch.cat([whitening @ layers.linear[:-1], layers.linear[-1:]])
        ridges = ridges._replace(constant=ridges.constant - shift)
        return Candidate(error(best), centre, linear, ridges, layers._replace(linear=linear))

    def _last_linear(self, centre: Tensor, whitening: Tensor) -> Tensor:
        """The linear map of the last fit, for points that are whitened anew."""
        assert self.last is not None
        matrix, bias = self.last.linear[:-1], self.last.linear[-1:]
        moved = bias + (centre - self.last.centre) @ matrix
        return torch.cat([torch.linalg.solve(whitening, matrix), moved])


def _orders(white: Tensor, weights: Tensor, axes: Tensor) -> list[Tensor]:
    """Two guesses `[D, D]` at directions in which each depends only on those before it.

    A thin direction is likelier to depend on the wide ones than they on it. And one that bends or
    scales the others takes part in more third moments than they do.
    """
    tame = white / (1 + white.square().mean(1, keepdim=True) / 9).sqrt()
    thirds = torch.stack([(tame.T * (weights * column)) @ tame for column in tame.T]).flatten(1)
    return [torch.linalg.eigh(x).eigenvectors.flip(1) for x in (axes, thirds @ thirds.T)]
