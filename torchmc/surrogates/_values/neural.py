"""A small network as a term, for densities in which one parameter sets the scale of others."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from torchmc._stateful import keys
from torchmc.surrogates._emulators.network import (
    Network,
    Pace,
    forward,
    new_network,
    predict,
    train,
)
from torchmc.surrogates._values.terms import Term

_FIRST_STEPS, _LATER_STEPS = 220, 140
# A step costs about the same for any small batch, so few bold steps on large ones learn fastest.
_PACE = Pace(batch=1024, rate=0.025, ramp=10)
# Wider layers fit a typical set no better, until there are more than half as many coordinates.
_LEAST_WIDTH = 32
# Errors count by their square up to about this many nats, and by their size beyond.
_SOFT = 0.3
_WEIGHTS, _BIASES = ([f"{kind}_{layer}" for layer in range(4)] for kind in ("weight", "bias"))
_silu_backward = torch.ops.aten.silu_backward.default


class Neural(Term):
    """One feature: a `Network` that predicts a log density. Its gradient is written out.

    It runs in the precision of its weights. Single takes half the time, and rounds by far less than
    the network errs.
    """

    _keys = keys(*_WEIGHTS, *_BIASES)

    def __init__(self, network: Network | None = None) -> None:
        layers = [torch.empty(1, 0)] * len(_WEIGHTS) if network is None else network.layers
        parts = [layer[:-1].clone() for layer in layers] + [layer[-1].clone() for layer in layers]
        super().__init__(**dict(zip(_WEIGHTS + _BIASES, parts, strict=True)))

    def _parts(self) -> tuple[list[Any], list[Any]]:
        return [self._buffers[k] for k in _WEIGHTS], [self._buffers[k] for k in _BIASES]

    def size(self) -> int:
        return 1

    def cost(self) -> float:
        return 2.0

    def features(self, points: Tensor) -> Tensor:
        weights, biases = self._parts()
        return predict(weights, biases, points.to(weights[0]), squares=True).to(points)

    def add_gradient(self, total: Tensor, points: Tensor) -> Tensor:
        weights, biases = self._parts()
        (*hidden, last), (fall, inner) = weights, forward(weights, biases, points.to(weights[0]))
        fall[:, 0].fill_(-1.0)
        widths = [part.shape[1] for part in (points, *inner)]
        *direct, fall = linear(fall, last).split_with_sizes(widths, 1)
        for weight, before, own in zip(hidden[::-1], inner[::-1], direct[::-1], strict=True):
            fall = torch.addmm(own, _silu_backward(fall, before), weight.t())
        return total.addcmul_(fall, self.coefficients, value=-1)

    def moved(self, matrix: Tensor, shift: Tensor) -> Network:
        """The network for new points, from which `points @ matrix + shift` gives the old."""
        (weights, biases), dim = self._parts(), len(matrix)
        matrix, shift = matrix.to(weights[0]), shift.to(weights[0])
        for reader in 0, -1:
            own, rest = weights[reader][:dim], weights[reader][dim:]
            weights[reader] = torch.cat([matrix @ own, rest])
            biases[reader] = biases[reader] + shift @ own
        layers = [torch.cat([w, b[None]]).float() for w, b in zip(weights, biases, strict=True)]
        return Network(layers, squares=True)


def fit_neural(points: Tensor, values: Tensor, weights: Tensor, start: Network | None) -> Neural:
    """Train on whitened `points` `[N, D]`, going on from `start` if there is one."""
    width = max(_LEAST_WIDTH, 2 * points.shape[1])
    network = new_network(points, None, width) if start is None else start
    targets = (values + (network(points)[:, 0] - values).median()).float()

    def loss(predicted: Tensor, rows: Tensor) -> Tensor:
        return ((predicted[:, 0] - targets[rows]).square() + _SOFT**2).sqrt().mean()

    steps = _FIRST_STEPS if start is None else _LATER_STEPS
    return Neural(train(network, points, loss, weights.sqrt(), steps, _PACE))
