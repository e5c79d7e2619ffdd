"""Regressions with a predictive variance: a Gaussian process, and a network for more rows."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from torchmc.surrogates._emulators.enhanced import EnhancedProcess
from torchmc.surrogates._emulators.network import Network, Pace, new_network, train
from torchmc.surrogates._emulators.process import fit_process

# Rows whose results are this many times further out than the typical ones are not learned.
MOST_SLACK = 30.0
# One row in so many is never trained on, and so shows a network's error.
_HELD_OUT = 10
# A network's training takes a number of steps and one more for every few rows, up to a limit.
_LEAST_STEPS, _ROWS_PER_STEP, _MOST_STEPS = 400, 2, 4000
# Long steps and decay keep a network of outputs smooth, at a third of the error on held-out rows.
_SMOOTHING = Pace(256, 0.025, 30, 0.07)
# But where held-out rows are missed by under the first of these times the error of the others,
# decay is what holds the fit back, and it falls by a factor. Over the second, it rises again.
_GAPS, _DECAY_FACTOR, _LEAST_DECAY = (1.5, 3.0), 3.0, 1e-3
# The usual and the most numbers that a process takes as slopes, each at the cost of a row.
_SLOPES = 900, 2400


class Training(NamedTuple):
    """Rows to learn from.

    Attributes:
        inputs: `[N, F]`, whitened.
        targets: `[N, R]`.
        slack: `[N]`, zero for a row that matters, and larger for one that may be fitted loosely.
        rows: `[N]`, their places in the table.
    """

    inputs: Tensor
    targets: Tensor
    slack: Tensor
    rows: Tensor


class Regression(ABC):
    """A fit, with its errors on rows that it was not fitted to.

    Attributes:
        tested: `[n]`, the places of those rows in the training set.
        residuals: `[n, R]`, their targets less the predictions.
        variances: `[n]`, what `variance` expected of them.
    """

    tested: Tensor
    residuals: Tensor
    variances: Tensor

    @abstractmethod
    def mean(self, inputs: Tensor) -> Tensor:
        """`[N, R]`."""

    @abstractmethod
    def linearised(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of outputs `[N, R]`, and its Jacobian `[N, F, R]`."""

    @abstractmethod
    def variance(self, inputs: Tensor) -> Tensor:
        """`[N]`, up to a factor that the `residuals` show."""


class ProcessRegression(Regression):
    """A Gaussian process, tested by leaving each row out."""

    # Its cost is cubic in the rows.
    most_rows = 900

    def __init__(self, data: Training) -> None:
        self._fit = fit_process(data.inputs, data.targets, data.slack, most_rows=400)
        self.tested = torch.arange(len(data.rows), device=data.rows.device)
        self.residuals, self.variances = self._fit.residuals, self._fit.variances

    def mean(self, inputs: Tensor) -> Tensor:
        return self._fit.process(inputs)

    def linearised(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self._fit.process.linearised(inputs)

    def variance(self, inputs: Tensor) -> Tensor:
        return self._fit.variance(inputs)


class SlopeRegression(EnhancedProcess, Regression):
    """A process that also learns `slopes` `[K, F, R]`, which are those of the first K rows."""

    def __init__(self, data: Training, slopes: Tensor) -> None:
        super().__init__(data.inputs, data.targets, data.slack, slopes)
        self.tested = torch.arange(len(data.rows), device=data.rows.device)

    @staticmethod
    def most_slopes(dim: int) -> int:
        """The rows whose slopes it takes. A quadratic needs those of more than `dim`."""
        return min(max(_SLOPES[0] // dim, 2 * dim), _SLOPES[1] // dim)


class NetworkRegression(Regression):
    """A network, with the variance of a linear model on its units (Snoek and others, 2015).

    Args:
        start: A network to train further, or a new one.
        decay: The `next_decay` of the fit before.
    """

    def __init__(self, data: Training, start: Network, decay: float = _SMOOTHING.decay) -> None:
        held = data.rows % _HELD_OUT == 0
        inputs, targets, slack, _ = (part[~held] for part in data)
        weights, wanted = 1 / (1 + slack), targets.float()
        scales = weights.float()

        def loss(found: Tensor, rows: Tensor) -> Tensor:
            # The norm itself has no scale to tune, and lets a few wild rows be missed.
            return ((found - wanted[rows]).square().sum(1) + 1e-10).sqrt() @ scales[rows]

        steps = min(_LEAST_STEPS + int(weights.sum()) // _ROWS_PER_STEP, _MOST_STEPS)
        if start.squares:
            self.network = train(start, inputs, loss, weights, steps)
        else:
            pace = _SMOOTHING._replace(decay=decay)
            self.network = train(start, inputs, loss, weights, steps + _LEAST_STEPS, pace)
        units = self.network.units(inputs) * weights[:, None] ** 2
        sizes, turn = torch.linalg.eigh(units.T @ units)
        self._whitening = turn * (sizes + 1e-7 * sizes[-1]).rsqrt()
        self.tested = held.nonzero()[:, 0]
        residuals = data.targets - self.mean(data.inputs)
        self.residuals, self.variances = residuals[held], self.variance(data.inputs[held])
        misses, close = residuals.norm(dim=1), data.slack == 0
        gap = (misses[close & held].mean() / misses[close & ~held].mean()).item()
        factor = _DECAY_FACTOR ** ((gap > _GAPS[1]) - (gap < _GAPS[0]))
        self.next_decay = min(max(factor * decay, _LEAST_DECAY), _SMOOTHING.decay)

    def mean(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def linearised(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.linearised(inputs)

    def variance(self, inputs: Tensor) -> Tensor:
        return (self.network.units(inputs) @ self._whitening).square().sum(1)


def fit_classifier(inputs: Tensor, labels: Tensor) -> Network:
    """A network for the log odds of `labels` `[N]` bool at whitened `inputs`."""
    signs = (2 * labels[:, None] - 1).float()
    start = new_network(inputs, 1, width=16)
    # Small first weights grow along few directions, and a boundary seldom depends on many.
    start.layers[0][:-1] *= 0.1

    def loss(found: Tensor, rows: Tensor) -> Tensor:
        return softplus(-signs[rows] * found).mean()

    return train(
        start, inputs, loss, torch.ones_like(inputs[:, 0]), _LEAST_STEPS, Pace(256, 0.02, 20)
    )


def carried_over(network: Network, inputs: Tensor, targets: Tensor) -> Network:
    """The same function in new units.

    Args:
        inputs: `[F + 1, F]`, the affine map from new inputs to the old, with its shift last.
        targets: `[R + 1, R']`, the same from old targets to the new.
    """
    (first, *middle, head), size = (layer.double() for layer in network.layers), inputs.shape[1]
    first = inputs @ first[:-1] + pad(first[-1:], (0, 0, size, 0))
    direct = inputs @ head[:size]
    head = torch.cat([direct[:-1], head[size:-1], head[-1:] + direct[-1:]])
    if network.squares:
        gain = targets[0, 0].abs()
        head = torch.cat([head[:, :1] * gain, head[:, 1:] * gain.sqrt()], 1)
        head[-1, 0] += targets[1, 0]
    else:
        head = head @ targets[:-1]
        head[-1] += targets[-1]
    return network._replace(layers=[layer.float() for layer in (first, *middle, head)])
