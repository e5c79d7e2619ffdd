"""A small network that learns its own directions, for more rows than a process can take."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from torchmc.surrogates._emulators.soap import Soap

_WIDTH, _DEPTH, _BATCH = 64, 3, 256
_BLOCK = 4096


class Network(NamedTuple):
    """Hidden layers that all feed a linear head, as the inputs do. It works in float32.

    For a log density the head gives residuals, and the prediction is one more output less half
    their sum of squares. That is exact for a Gaussian, bends with a curved valley, and falls
    away from the data rather than inventing peaks there.

    Attributes:
        layers: Weights, with the bias in the last row.
        squares: Whether the prediction is such a log density.
    """

    layers: list[Tensor]
    squares: bool

    def __call__(self, inputs: Tensor) -> Tensor:
        """Predict `[N, M]` at `inputs` `[N, D]`. Autograd gives the derivatives."""
        parts = inputs.float().split(_BLOCK if inputs.device.type == "cpu" else 256 * _BLOCK)
        return torch.cat([self.forward(part) for part in parts]).to(inputs.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        seen = [inputs]
        for layer in self.layers[:-1]:
            seen.append(silu(torch.addmm(layer[-1], seen[-1], layer[:-1])))
        head = torch.addmm(self.layers[-1][-1], torch.cat(seen, 1), self.layers[-1][:-1])
        return head[:, :1] - head[:, 1:].square().sum(1, True) / 2 if self.squares else head


def new_network(inputs: Tensor, num_outputs: int | None) -> Network:
    """An untrained network for whitened `inputs`; a standard normal log density if no outputs."""
    dim, device = inputs.shape[1], inputs.device
    sizes = [dim, *[_WIDTH] * _DEPTH]
    layers = [
        torch.randn(size + 1, _WIDTH, dtype=torch.float32, device=device) / math.sqrt(size + 1)
        for size in sizes[:-1]
    ]
    head = layers[0].new_zeros(sum(sizes) + 1, num_outputs or dim + 9)
    if num_outputs is None:
        head.normal_(std=0.01)
        head[:dim] += pad(torch.eye(dim, device=device), (1, 8))
    return Network([*layers, head], num_outputs is None)


def train(
    network: Network,
    inputs: Tensor,
    loss: Callable[[Tensor, Tensor], Tensor],
    shares: Tensor,
    num_steps: int,
) -> Network:
    """Return a trained copy of `network`.

    Args:
        loss: From predictions and the numbers of their rows to a scalar.
        shares: `[N]`, in proportion to which rows are drawn.
    """
    trained = Network([layer.clone().requires_grad_() for layer in network.layers], network.squares)
    optimiser, inputs = Soap(trained.layers), inputs.float()
    batches = torch.multinomial(shares, num_steps * _BATCH, replacement=True).view(num_steps, -1)
    for step, rows in enumerate(batches):
        with torch.enable_grad():
            value = loss(trained.forward(inputs[rows]), rows)
        rate = 5e-3 * min((step + 1) / 30, 1.0) * (1 - step / num_steps)
        optimiser.step(torch.autograd.grad(value, trained.layers), rate)
    return Network([layer.detach() for layer in trained.layers], network.squares)
