"""Line-search descent within bounds, each start with its own step and its own stopping."""

import torch
from torch import Tensor

from torchmc.optimize._directions import Direction
from torchmc.optimize._merit import Iterate, Merit
from torchmc.optimize._problem import largest, magnitude
from torchmc.optimize._run import Run

_LONGEST_STEP = 10.0
_PATIENCE = 8


def descend(
    run: Run, rows: Tensor, merit: Merit, direction: Direction, aim: Tensor | None = None
) -> None:
    """Move `rows` downhill until the projected gradient is below `aim` `[B]`, or progress ends."""
    if not len(rows):
        return
    box = run.problem.box
    aim = run.aim * run.floor if aim is None else aim
    at = merit.at(run.x[rows], rows)
    best_error = torch.full_like(run.floor, torch.inf)
    idle = torch.zeros_like(run.iterations)
    going = (at.value + at.grad.sum(1)).isfinite()
    while True:
        going &= run.has_budget(rows) & ~run.diverged(rows, at.value) & (idle[rows] < _PATIENCE)
        if not going.all():
            rows, at = rows[going], at[going]
        if not len(rows):
            return
        scale = magnitude(at.x)
        room = torch.where(at.grad > 0, at.x - box.lower, box.upper - at.x) / scale
        # Weighing by the size of x keeps a slow fall such as -log(x) from passing as flat.
        error = largest(at.grad * scale * (room > 0))
        idle[rows] *= error > 0.9 * best_error[rows]
        best_error[rows] = torch.minimum(best_error[rows], error)
        # Holding coordinates that are about to meet a bound prevents zigzags (Bertsekas).
        near = torch.minimum(error[:, None], 1e-6 * ((box.upper - box.lower) / scale).clamp(max=1))
        free = (room > near) | (at.grad.abs() * scale <= aim[rows, None])
        free &= box.upper > box.lower
        flat = error <= aim[rows]
        step = torch.zeros_like(at.x)
        if flat.any():
            step[flat] = direction.escape(at[flat], free[flat])
        if not flat.all():
            step[~flat] = direction.propose(at[~flat], free[~flat], rows[~flat])
        step = torch.where(room > 0, step, step * free).nan_to_num(0, 0, 0)
        step = torch.where(free, step, step.clamp(-scale, scale))
        step = step * (_LONGEST_STEP / largest(step / scale)).clamp(max=1)[:, None]

        new, going = _line_search(run, rows, merit, at, step, flat)
        direction.learn(at, new, rows)
        idle[rows] = (idle[rows] + 1) * (at.value - new.value <= run.noise(rows, at.value))
        run.advance(rows[going], new.x[going])
        at = new


def _line_search(
    run: Run, rows: Tensor, merit: Merit, at: Iterate, step: Tensor, flat: Tensor
) -> tuple[Iterate, Tensor]:
    """Backtrack along the projected path. Return the new iterates, and which of them moved."""
    new = at[torch.arange(len(rows), device=rows.device)]
    moved = torch.zeros_like(flat)
    length = torch.ones_like(at.value)
    noise = run.noise(rows, at.value)
    todo = step.any(1).nonzero()[:, 0]
    for _ in range(50):
        origin = at.x[todo]
        x = run.problem.box.clamp(origin + length[todo, None] * step[todo])
        distinct = ((x - origin).abs() > run.problem.eps / 2 * origin.abs()).any(1)
        todo, x, shift = todo[distinct], x[distinct], (x - origin)[distinct]
        if not len(todo):
            break
        trial = merit.at(x, rows[todo])
        rise, slope = trial.value - at.value[todo], (at.grad[todo] * shift).sum(1)
        armijo = (rise < 0) & (rise <= 1e-4 * slope)
        # Near the minimum, values differ by rounding alone, while slopes still tell.
        level = (rise <= noise[todo]) & ((trial.grad * shift).sum(1) <= -0.8 * slope) & (slope < 0)
        good = torch.where(flat[todo], rise < -noise[todo], armijo | level)
        good = (good & trial.grad.sum(1).isfinite()) | trial.value.isneginf()
        new[todo[good]] = trial[good]
        moved[todo[good]] = True
        parabola = -slope / (2 * (rise - slope))
        length[todo] *= torch.where(rise.isfinite(), parabola, 0.5).nan_to_num(0.5).clamp(0.1, 0.5)
        todo = todo[~good]
    return new, moved
