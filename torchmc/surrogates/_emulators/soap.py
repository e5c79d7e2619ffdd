"""Adam in the eigenbasis of each layer's gradients: SOAP, of Vyas and others (2024).

A regression that must be accurate to a part in a thousand takes Adam alone many times longer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOMENTUM, _MEMORY = 0.9, 0.98
_STEPS_PER_BASIS = 40


class Soap:
    """Updates matrices in place."""

    def __init__(self, matrices: Sequence[Tensor]) -> None:
        self.layers, self.count = [_Layer(matrix.detach()) for matrix in matrices], 0

    def step(self, gradients: Sequence[Tensor], rate: float) -> None:
        turn = self.count % _STEPS_PER_BASIS == 0 or self.count in (4, 12)
        self.count += 1
        rate *= (1 - _MEMORY**self.count) ** 0.5 / (1 - _MOMENTUM**self.count)
        for layer, gradient in zip(self.layers, gradients, strict=True):
            layer.step(gradient.nan_to_num(0.0, 0.0, 0.0), rate, turn)


class _Layer:
    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix
        self.mean, self.square = torch.zeros_like(matrix), torch.zeros_like(matrix)
        self.grams = [matrix.new_zeros(size, size) for size in matrix.shape]
        self.bases = [torch.eye(size).to(matrix) for size in matrix.shape]

    def step(self, gradient: Tensor, rate: float, turn: bool) -> None:
        self.grams[0].addmm_(gradient, gradient.T, beta=_MEMORY)
        self.grams[1].addmm_(gradient.T, gradient, beta=_MEMORY)
        if turn:
            self._turn()
        left, right = self.bases
        turned = left.T @ gradient @ right
        self.mean.lerp_(turned, 1 - _MOMENTUM)
        self.square.lerp_(turned.square_(), 1 - _MEMORY)
        self.matrix.addmm_(left @ (self.mean / (self.square + 1e-20).sqrt_()), right.T, alpha=-rate)

    def _turn(self) -> None:
        """Move to the present eigenvectors, and take the moments along."""
        bases = []
        for gram in self.grams:
            scaled = (gram / (gram.trace() + 1e-30)).nan_to_num_(0.0, 0.0, 0.0).double()
            scaled.diagonal().add_(1e-9)
            bases.append(torch.linalg.eigh(scaled).eigenvectors.float())
        left, right = bases[0].T @ self.bases[0], self.bases[1].T @ bases[1]
        self.mean = left @ self.mean @ right
        self.square = left.square() @ self.square @ right.square()
        self.bases = bases
