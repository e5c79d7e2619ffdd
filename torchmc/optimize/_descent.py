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
    aim = run.aim * run.floor if aim is None else aim
    while len(rows):
        rows = _until_flat(run, rows, merit, direction, aim)
        if not len(rows):
            return
        # Looking for saddles only now costs one Hessian for all starts.
        at = merit.at(run.x[rows], rows)
        step = direction.escape(at, _free(run, at, aim[rows])[0])
        new, moved = _line_search(run, rows, merit, at, step, escaping=True)
        rows = rows[moved]
        run.advance(rows, new.x[moved])


def _free(run: Run, at: Iterate, aim: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coordinates that no bound holds, and the size of the projected gradient."""
    box, scale = run.problem.box, magnitude(at.x)
    room = torch.where(at.grad > 0, at.x - box.lower, box.upper - at.x) / scale
    # Weighing by the size of x keeps a slow fall such as -log(x) from passing as flat.
    slopes = at.grad.abs() * scale
    error = largest(slopes * (room > 1e-20))
    # Holding coordinates that are about to meet a bound prevents zigzags (Bertsekas).
    near = torch.minimum(error[:, None], 1e-6 * ((box.upper - box.lower) / scale).clamp(max=1))
    return ((room > near) | (slopes <= aim[:, None])) & (box.upper > box.lower), error


def _until_flat(run: Run, rows: Tensor, merit: Merit, direction: Direction, aim: Tensor) -> Tensor:
    """Descend, and return the rows that stopped because their gradient vanished."""
    box, at = run.problem.box, merit.at(run.x[rows], rows)
    best_error = torch.full_like(run.floor, torch.inf)
    idle, flat = torch.zeros_like(run.iterations), []
    going = (at.value + at.grad.sum(1)).isfinite()
    while True:
        free, error = _free(run, at, aim[rows])
        idle[rows] *= error > 0.9 * best_error[rows]
        best_error[rows] = torch.minimum(best_error[rows], error)
        going &= run.has_budget(rows) & ~run.diverged(rows, at.value)
        flat.append(rows[going & (error <= aim[rows])])
        going &= (error > aim[rows]) & (idle[rows] < _PATIENCE)
        if not going.all():
            rows, at, free = rows[going], at[going], free[going]
        if not len(rows):
            return torch.cat(flat)

        step, scale = direction.propose(at, free, rows).nan_to_num(0, 0, 0), magnitude(at.x)
        step = torch.where(free, step, box.clamp(at.x + step) - at.x)
        step = step * (_LONGEST_STEP / largest(step / scale)).clamp(max=1)[:, None]
        if run.radius is not None:
            step = step / largest(step / run.radius[rows]).clamp(min=1)[:, None]
        new, going = _line_search(run, rows, merit, at, step)
        direction.learn(at, new, rows)
        idle[rows] = (idle[rows] + 1) * (at.value - new.value <= run.noise(rows, at.value))
        if run.radius is not None:
            # A step that widens the radius is progress, even if rounding hides its gain.
            idle[rows] *= largest((new.x - at.x) / run.radius[rows]) < 0.75
        run.advance(rows[going], new.x[going])
        at = new


def _line_search(
    run: Run, rows: Tensor, merit: Merit, at: Iterate, step: Tensor, *, escaping: bool = False
) -> tuple[Iterate, Tensor]:
    """Backtrack along the projected path. Return the new iterates, and which of them moved."""
    new = at[torch.arange(len(rows), device=rows.device)]
    moved = torch.zeros_like(rows, dtype=torch.bool)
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
        good = rise < -noise[todo] if escaping else armijo | level
        good = (good & trial.grad.sum(1).isfinite()) | trial.value.isneginf()
        if len(todo) == len(rows) and good.all():
            return trial, good
        new[todo[good]] = trial[good]
        moved[todo[good]] = True
        parabola = -slope / (2 * (rise - slope))
        length[todo] *= torch.where(rise.isfinite(), parabola, 0.5).nan_to_num(0.5).clamp(0.1, 0.5)
        todo = todo[~good]
        if not len(todo):
            break
    return new, moved
