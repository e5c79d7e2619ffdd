"""Draws of a `Simulator`'s result with their outputs, and the laws that those give the data."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Normal

from torchmc._analysis.draws import as_seen, outputs_at, space_of, spread_rows, take
from torchmc._core.weights import evenly_spaced
from torchmc._results import Chains, Particles
from torchmc._spaces.space import Values
from torchmc._targets.simulator import Simulator


class CannotCheck(Exception):
    """Says why a fit cannot be checked."""


def even_rows(result: Chains | Particles, count: int) -> Tensor:
    """About `count` draws of equal weight, with chains laid end to end. Nothing is random."""
    if isinstance(result, Chains):
        rows = spread_rows(result, count).flatten()
        return rows[:: max(len(rows) // count, 1)]
    return evenly_spaced(result.weights, count)


def highest_rows(result: Chains | Particles, count: int) -> Tensor:
    """Up to `count` draws of the highest density, among which to look for the likeliest."""
    heights = result.log_prob.flatten().nan_to_num(-math.inf, -math.inf, -math.inf)
    top, rows = heights.topk(min(count, len(heights)))
    return rows[top.isfinite()]


class Simulated(NamedTuple):
    """Points `[N, ...]` and their outputs `[N, M]`, with a model that can read those."""

    model: Simulator
    values: dict[str, Tensor]
    outputs: Tensor

    @classmethod
    def at(cls, result: Chains | Particles, model: Simulator, rows: Tensor) -> "Simulated":
        draws = take(result, rows, space_of(model).device)
        try:
            outputs, layout = outputs_at(result, model, draws)
        except ValueError:
            raise CannotCheck("neither the result nor the archive has the draws' outputs") from None
        return cls(model._reading(layout), draws.values, outputs.double())

    def take(self, rows: Any) -> "Simulated":
        return Simulated(
            self.model, {k: v[rows] for k, v in self.values.items()}, self.outputs[rows]
        )

    def log_likelihood(self) -> Tensor:
        return self.model._log_likelihood(self.outputs, self._seen(self.values))

    def laws(self, row: int) -> list[tuple[str, Any, Tensor]]:
        """Each name with its law and its data."""
        if self.model._observations.data is None:
            return self.take([row] * 3)._normal_laws()
        # Copies, since the likelihood may change what it is given.
        point = self._seen({name: part[row].clone() for name, part in self.values.items()})
        law = self.model._law(self.outputs[row].clone(), point)
        return self.model._observations.observed(law, self.outputs)

    def _seen(self, values: dict[str, Tensor]) -> Values:
        return values if self.model._named else as_seen(values, space_of(self.model))

    def _normal_laws(self) -> list[tuple[str, Any, Tensor]]:
        """From three copies of a draw. A sum of squares in the outputs shows its data and noise."""
        outputs = self.outputs[0]
        size = outputs.abs() + outputs.abs().nanmean() + 1e-100
        steps = torch.rand_like(self.outputs).add(1) * size.nan_to_num(0.0, 0.0, 0.0)
        steps[0] = 0
        slopes = torch.zeros_like(steps)
        with torch.enable_grad(), suppress(RuntimeError):  # the terms may have no gradient
            moved = (self.outputs + steps).requires_grad_()
            [slopes] = torch.autograd.grad(
                self._replace(outputs=moved).log_likelihood().sum(), moved
            )
        first, second = ((slopes[0] - slopes[1:]) / steps[1:]).nan_to_num(0.0)
        if self.model.noisy or not ((first > 0).any() and first.allclose(second, 1e-6, 0)):
            raise CannotCheck(
                "the likelihood returns terms that are no sum of squares of the outputs; let it "
                "return a Distribution, and pass `data`"
            )
        data = (outputs + slopes[0] / first).where(first > 0, math.nan)
        columns = torch.stack([outputs, first.where(first > 0, 1.0).rsqrt(), data])
        return [
            (name, Normal(mean, sd, validate_args=False), data)
            for name, (mean, sd, data) in self.model._output_layout.unpack(columns).items()
            if data.isfinite().any()
        ]
