"""A table of evaluations in standard coordinates."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc.surrogates._emulators.outputs import has_failed


class Evaluated(NamedTuple):
    """Points and what came back.

    Attributes:
        points: `[N, D]`.
        log_density: `[N]`; `-inf` for a failed run, and NaN where no answer came.
        outputs: `[N, M]`: a simulator's outputs, else the value as one column. If it failed,
            some are not finite.
        derived: `[N, K]`, the derived quantities side by side; NaN where there are none.
        derivatives: `[N, P]`, from which `Model.slopes` finds a row's; None if no row has any.
    """

    points: Tensor
    log_density: Tensor
    outputs: Tensor
    derived: Tensor
    derivatives: Tensor | None = None

    @property
    def failed(self) -> Tensor:
        """`[N]` bool."""
        return has_failed(self.outputs, self.log_density)

    def find(self, points: Tensor, columns: Tensor) -> Tensor:
        """`[n]`, the rows that hold `points` `[n, D]`, which must be there, in these `columns`."""
        keys, order = fingerprints(self.points, columns).sort()
        return order[torch.searchsorted((keys[1:] + keys[:-1]) / 2, fingerprints(points, columns))]

    def take(self, rows: Tensor | slice) -> "Evaluated":
        parts: Any = (None if part is None else part[rows] for part in self)
        return Evaluated(*parts)


def fingerprints(points: Tensor, columns: Tensor) -> Tensor:
    """`[N]`, numbers that tell `points` apart by these `columns`, and so can index them."""
    return points[:, columns] @ torch.arange(1, len(columns) + 1).to(points).sin()


def joined(parts: list[Evaluated]) -> Evaluated:
    """One table. Rows that came before the outputs' size or a derived name was known get NaN."""

    def padded(blocks: list[Tensor]) -> Tensor:
        width = max(block.shape[1] for block in blocks)
        return torch.cat([pad(b, (0, width - b.shape[1]), value=math.nan) for b in blocks])

    points, log_density, outputs, derived, _ = map(list, zip(*parts, strict=True))
    table = Evaluated(torch.cat(points), torch.cat(log_density), padded(outputs), padded(derived))
    if all(part.derivatives is None for part in parts):
        return table
    blocks = [
        part.points[:, :0] if part.derivatives is None else part.derivatives for part in parts
    ]
    return table._replace(derivatives=padded(blocks))
