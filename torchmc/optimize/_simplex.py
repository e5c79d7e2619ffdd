"""Nelder and Mead's direct search, one simplex per start."""

import torch
from torch import Tensor

from torchmc.optimize._merit import Merit
from torchmc.optimize._problem import largest, magnitude
from torchmc.optimize._run import Run


def simplex_search(run: Run, rows: Tensor, merit: Merit, edge: Tensor | None = None) -> None:
    """Minimise `merit` from its values alone, to the precision of the dtype.

    A simplex can flatten against a bound or a ridge short of the minimum, so each is rebuilt
    until that brings no gain. With `edge`, a relative size for every start, the search is a rough
    one: simplices begin at that size and stop at a thousandth of it.
    """
    if not len(rows):
        return
    finest = run.problem.eps**0.75
    if edge is None:
        edge, resolution = torch.full_like(run.floor, 0.1), torch.full_like(run.floor, finest)
    else:
        resolution = (edge / 1000).clamp(min=finest)
    value = merit.value(run.x[rows], rows)
    while len(rows):
        origin = run.x[rows]
        lowest = _contract(run, rows, merit, value, edge, resolution)
        travelled = largest((run.x[rows] - origin) / magnitude(origin))
        again = (value - lowest > run.noise(rows, lowest)) & (travelled > 100 * resolution[rows])
        again &= run.has_budget(rows) & ~run.diverged(rows, lowest)
        rows, value = rows[again], lowest[again]


def _contract(
    run: Run, rows: Tensor, merit: Merit, value: Tensor, edge: Tensor, resolution: Tensor
) -> Tensor:
    """Build simplices at `rows`, run them down to `resolution`, and return their lowest values."""
    box, x = run.problem.box, run.x[rows]
    n = x.shape[1]
    # Gao and Han's coefficients, which keep the simplex in shape as the dimension grows.
    size = max(n, 2)
    expansion, contraction, shrinkage = 1 + 2 / size, 0.75 - 0.5 / size, 1 - 1 / size

    def evaluate(vertices: Tensor, owners: Tensor) -> Tensor:
        return merit.value(vertices.flatten(0, 1), owners.repeat_interleave(n)).view(-1, n)

    edge = edge[rows, None] * torch.minimum(magnitude(x), box.upper - box.lower)
    others = x[:, None] + torch.diag_embed(torch.where(x + edge <= box.upper, edge, -edge))
    simplex = torch.cat([x[:, None], others], 1)
    values = torch.cat([value[:, None], evaluate(others, rows)], 1)
    lowest, place = value.clone(), torch.arange(len(rows), device=rows.device)
    while True:
        values, order = values.sort(dim=1, stable=True)
        simplex = simplex.take_along_dim(order[..., None], 1)
        best = simplex[:, 0]
        run.advance(rows, best)
        lowest[place] = values[:, 0]
        going = (
            largest(largest((simplex - best[:, None]) / magnitude(best)[:, None]))
            > resolution[rows]
        )
        going &= values[:, -1] - values[:, 0] > run.problem.eps * values[:, 0].abs()
        going &= run.has_budget(rows) & ~run.diverged(rows, values[:, 0])
        if not going.all():
            rows, place, simplex, values = rows[going], place[going], simplex[going], values[going]
            if not len(rows):
                return lowest

        centre, worst = simplex[:, :-1].mean(1), values[:, -1]
        away = centre - simplex[:, -1]
        new = box.clamp(centre + away)
        new_value = merit.value(new, rows)
        expand, contract = new_value < values[:, 0], new_value >= values[:, -2]
        shrink = torch.zeros_like(expand)
        retry = (expand | contract).nonzero()[:, 0]
        if len(retry):
            inward = torch.where(new_value < worst, contraction, -contraction)
            reach = torch.where(expand, expansion, inward)[:, None]
            second = box.clamp(centre + reach * away)[retry]
            second_value = merit.value(second, rows[retry])
            better = second_value < torch.minimum(new_value, worst)[retry]
            new[retry[better]], new_value[retry[better]] = second[better], second_value[better]
            shrink[retry] = contract[retry] & ~better
        improved = new_value < worst
        simplex[improved, -1], values[improved, -1] = new[improved], new_value[improved]
        if shrink.any():
            others = torch.lerp(simplex[shrink, :1], simplex[shrink, 1:], shrinkage)
            simplex[shrink, 1:], values[shrink, 1:] = others, evaluate(others, rows[shrink])
