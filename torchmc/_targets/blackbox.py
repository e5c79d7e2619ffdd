"""A target that is a NumPy function."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._space import UNNAMED, Prior, Space, Values, by_name
from torchmc._targets.target import Target


class BlackBox(Target):
    """A log likelihood that torch cannot see into: an ODE solver, a simulator, compiled code."""

    _differentiable = False

    def __init__(
        self,
        fn: Callable[..., Any],
        prior: Prior | None = None,
        noisy: bool = False,
        vectorized: bool = False,
        executor: Executor | None = None,
        reject_on: tuple[type[Exception], ...] = (),
    ) -> None:
        super().__init__(None, prior, noisy)
        self.fn, self.vectorized, self.reject_on = fn, vectorized, reject_on

    def _placement(self, init: Any = None) -> tuple[torch.dtype, torch.device]:
        return torch.float64, super()._placement(init)[1]

    def forward(self, values: Values) -> Tensor:
        named = isinstance(values, dict)
        arrays = {k: v.detach().cpu().numpy().copy() for k, v in by_name(values).items()}
        first = next(iter(by_name(values).values()))
        if self.vectorized:
            results = self.fn(arrays if named else arrays[UNNAMED])
        else:
            rows = [{k: v[i] for k, v in arrays.items()} for i in range(len(first))]
            results = [self._call(row if named else row[UNNAMED]) for row in rows]
        return torch.as_tensor(np.asarray(results, dtype=np.float64), device=first.device)

    def _call(self, point: Any) -> float:
        try:
            return float(self.fn(point))
        except self.reject_on:
            return -math.inf

    def _likelihood(
        self, space: Space, values: Values, inside: Tensor
    ) -> tuple[Tensor, Mapping[str, Tensor], int]:
        count = int(inside.sum())
        if count == len(inside):
            return self(values), {}, count
        result = torch.full(inside.shape, -math.inf, dtype=space.dtype, device=space.device)
        if count:
            rows = {name: value[inside] for name, value in by_name(values).items()}
            result[inside] = self(rows if space.named else rows[UNNAMED])
        return result, {}, count
