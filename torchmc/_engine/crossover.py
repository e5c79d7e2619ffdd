"""Better starts for a search, put together from the blocks of other starts."""

from collections.abc import Generator

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._core.checks import rows_at_once
from torchmc._engine.evaluated import Evaluated, joined
from torchmc._engine.model import Model

# The rows that a start may take a block from. Few enough that starts still differ.
_DONORS = 24
_PASSES = 2


def crossed(
    model: Model, rows: Evaluated, donors: Evaluated
) -> Generator[Tensor, Evaluated, Evaluated]:
    """`rows`, with each block from whichever of some `donors` suits it best. Each costs one call.

    Among many subjects, some always start badly. But their outputs can be combined at no cost.
    """
    tried = [_crossed(model, rows.take(slice(i, i + 1)), donors) for i in range(len(rows.points))]
    found = yield torch.cat(tried)
    better = found.log_density > rows.log_density
    places = torch.arange(len(better), device=better.device)
    return joined([rows, found]).take(places + len(better) * better)


def _crossed(model: Model, row: Evaluated, donors: Evaluated) -> Tensor:
    """`[1, D]`. Shared parameters make the borrowed outputs only a guess."""
    assert model.blocks is not None
    _, of_columns, of_outputs = model.blocks
    blocks = torch.arange(model.blocks.num_blocks).to(of_columns)[:, None, None]
    for _ in range(_PASSES):
        some = donors.take(torch.randperm(len(donors.points), device=blocks.device)[:_DONORS])
        points, outputs, heights = (
            torch.cat([row.points, some.points]),
            torch.cat([row.outputs, some.outputs]),
            [],
        )
        for part in blocks.split(rows_at_once(outputs.numel())):
            trials = (
                points.where(of_columns == part, row.points),
                outputs.where(of_outputs == part, row.outputs),
            )
            heights.append(model.log_density(*(trial.flatten(0, 1) for trial in trials)))
        # The last choice, for the columns of no block, is the row's own.
        best = pad(torch.cat(heights).view(len(blocks), -1).argmax(1), (0, 1))
        points, outputs = (
            points.gather(0, best[None, of_columns]),
            outputs.gather(0, best[None, of_outputs]),
        )
        row = model.with_best_fast(row._replace(points=points, outputs=outputs))
    return row.points
