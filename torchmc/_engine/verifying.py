"""The calls that compare a model's derivatives with differences, before any is used.

A difference over a step equals the mean of the slopes at its ends, to third order. Noise spoils
short steps and curvature long ones, but neither gives the same error at two lengths.
"""

from collections.abc import Callable, Generator

import torch
from torch import Tensor

from torchmc._engine.coordinates import TURN
from torchmc._engine.derivatives import Derivatives, Jacobians
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.model import Model
from torchmc._engine.optimiser import Asking

# The draws from the prior that come first, and show the size of each output.
FIRST_DRAWS = 16
# Steps in prior sds. Each is tried only for what the earlier ones have left in doubt.
_STEPS = 1e-3, 1e-2, 1e-5, 1e-1
_MOST_GROUPS, _MOST_BASES = 8, 3
# Two errors are the same if they differ by less than this share.
_SAME = 0.2
# Slopes under this share of the largest, and outputs under its square, may be mere rounding.
_SLIGHT = 1e-3


def verify(model: Model, evaluated: Callable[[], Evaluated]) -> Asking:
    """Settle whether the derivatives are used, once some call has had density.

    Raises:
        ValueError: If they are the user's, and wrong. Autograd's are then only left unused.
    """
    derivatives = model.derivatives
    if derivatives is None or derivatives.is_right is not None:
        return
    table = evaluated()
    table = table.take(table.log_density.isfinite())
    if derivatives.autograd:
        derivatives.autograd.is_on = bool(len(table.points))
    for row in table.log_density.argsort(descending=True)[:_MOST_BASES]:
        point = table.points[row, None]
        inward = torch.where(point > model.coordinates.bounded * TURN / 2, -1.0, 1.0)
        direction = inward * (1 + torch.rand_like(point)) / 2
        # A fresh call, since a stored one may have no derivatives, or those of older code.
        base = yield point + _STEPS[0] * direction
        if base.failed.any():
            continue
        slopes = derivatives.along(base, direction, model.coordinates, model.values)
        if derivatives.autograd and not slopes.nan_to_num(0.0).any():
            break
        if slopes.isfinite().all():
            comparison = _Comparison(model, derivatives, base, direction, table.outputs)
            return derivatives.settle((yield from comparison.run()))
    if len(table.points):
        derivatives.settle(False)


class _Comparison:
    """Steps from `base` along parts of `direction` `[1, D]`, given some `outputs` `[N, M]`."""

    def __init__(
        self,
        model: Model,
        derivatives: Derivatives,
        base: Evaluated,
        direction: Tensor,
        outputs: Tensor,
    ) -> None:
        self._model, self._derivatives = model, derivatives
        self._base, self._direction = base, direction
        outputs = outputs.nan_to_num(0.0, 0.0, 0.0)
        spread = (outputs - outputs.median(0).values).abs().median(0).values
        self._scale = spread.maximum(_SLIGHT**2 * outputs.abs().median(0).values.max() + 1e-150)

    def _moves(self, groups: list[Tensor]) -> Tensor:
        masks = [torch.zeros_like(self._direction).index_fill(1, group, 1.0) for group in groups]
        return torch.cat(masks) * self._direction

    def _slopes(self, groups: list[Tensor], step: float) -> Generator[Tensor, Evaluated, Tensor]:
        """`[2, K, M]`, by a difference and as stated, when each of `groups` of columns moves."""
        model, base, moves = self._model, self._base, self._moves(groups)
        ends = yield base.points + step * moves
        if ends.failed.all():
            return base.outputs.new_full((2, len(groups), len(self._scale)), torch.nan)
        first, last = (
            self._derivatives.along(rows, moves, model.coordinates, model.values)
            for rows in (base, ends)
        )
        both = torch.stack(
            [(ends.outputs - base.outputs) / step, (first[0] + last.diagonal().T) / 2]
        )
        return both.masked_fill(~base.outputs.isfinite(), 0.0) / self._scale

    def run(self) -> Generator[Tensor, Evaluated, bool]:
        """Whether they are right, or at least not shown to be wrong."""
        groups = list(self._model.slow.tensor_split(min(len(self._model.slow), _MOST_GROUPS)))
        errors = self._scale.new_full((len(_STEPS), len(groups), len(self._scale)), torch.nan)
        doubted, floor = list(range(len(groups))), 0.0
        for index, step in enumerate(_STEPS):
            both = yield from self._slopes([groups[k] for k in doubted], step)
            floor = floor or _SLIGHT * both[1].nan_to_num(0.0, 0.0, 0.0).abs().max().item()
            errors[index, doubted] = both[0] - both[1]
            allowed = self._derivatives.tolerance * both.abs().amax((0, 2)).clamp(min=floor)
            agrees = (both[0] - both[1]).abs().amax(1) <= allowed
            if not (doubted := [k for k, ok in zip(doubted, agrees, strict=True) if not ok]):
                return True
        errors = errors[:, doubted]
        sizes = errors.abs().amax(2)
        same = ((errors[:, None] - errors).abs().amax(3) < _SAME * sizes).sum(0) > 1
        if not same.any():
            return True
        if self._derivatives.autograd is None:
            index, worst = divmod(int(sizes.where(same, 0.0).argmax()), len(doubted))
            yield from self._refuse(groups[doubted[worst]], _STEPS[index])
        return False

    def _refuse(self, columns: Tensor, step: float) -> Asking:
        """Find the worst of `columns` by bisection, and raise."""
        derivatives = self._derivatives
        assert isinstance(derivatives, Jacobians)
        while True:
            halves = list(columns.chunk(2))
            both = yield from self._slopes(halves, step)
            errors = (both[0] - both[1]).abs().nan_to_num(0.0)
            half, output = divmod(int(errors.argmax()), errors.shape[1])
            if len(columns := halves[half]) == 1:
                break
        ends = self._base.points + step * self._moves([columns[:0], columns])
        before, after = derivatives.flat(self._model.values(ends))
        entry = int((after - before).abs().argmax())
        found, stated = both[:, half, output] * self._scale[output] * step / (after - before)[entry]
        archive, parameter = derivatives.archive, "".join(derivatives.layout.locate(entry))
        name, index = archive._layout("outputs").locate(output)
        archive._forget_jacobians()
        raise ValueError(
            f"The simulator's Jacobian is wrong: it gives {stated:.4g} for the slope of "
            f"{name or 'outputs'}{index} in {parameter} at {parameter}="
            f"{before[entry]:.6g}, where a difference gives {found:.4g}. It must be in the "
            "parameters as `simulate` gets them, and not in their logs; and a solver must be exact "
            f"enough for the two to agree within {derivatives.tolerance:.0%}. The archive keeps "
            "the outputs so far, without their Jacobians."
        )
