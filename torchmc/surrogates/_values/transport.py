"""A transport map, from a density's own coordinates to latent ones in which it is nearly normal.

It is triangular after a linear map that is learned too (Parno and Marzouk, 2018). Each coordinate
is shifted and scaled by a small network of those before it (Papamakarios and others, 2017), which
straightens ridges and evens out funnels. Then each is given its own skew and tails (Jones and
Pewsey, 2009), and the radius is compressed, for tails that are heavy in all directions together.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad, silu

from torchmc._core.stateful import Stateful, keys
from torchmc._spaces.space import sum_last

# Far from the points that it was fitted to, a log scale must not grow until it overflows.
_MOST_LOG_SCALE = 12.0
Affine = Callable[[Tensor, Tensor], Tensor]


def affine(inputs: Tensor, matrix: Tensor) -> Tensor:
    """`inputs` times a `matrix` that has a bias in its last row, which may be its only one."""
    return torch.addmm(matrix[-1], inputs, matrix[:-1]) if matrix.shape[0] > 1 else matrix


class Layers(NamedTuple):
    """The weights of a map in which the first R coordinates act on later ones, through H units.

    Attributes:
        linear: `[D + 1, D]`.
        hidden: `[R + 1, H]`.
        head: `[H + R + 1, 2 D]`, to the shifts and the log scales.
        shapes: `[1, 2 D + 1]`, the skews, the tail weights, and that of the radius.
    """

    linear: Tensor
    hidden: Tensor
    head: Tensor
    shapes: Tensor

    def forward(self, points: Tensor, affine: Affine = affine) -> tuple[Tensor, Tensor]:
        """The latents of `points` `[N, D]`, and the log Jacobian `[N]` of all but `linear`."""
        turned, dim = affine(points, self.linear), points.shape[1]
        shifts, log_scales = self._conditionals(turned, affine)
        straight = (turned + shifts) * log_scales.exp()
        skews, powers, bend = _shapes(affine(points[:, :0], self.shapes), dim)
        angles = torch.addcmul(skews, powers, straight.asinh())
        even = (angles.sinh() - skews.sinh()) / powers
        slopes = log_scales + angles.cosh().log() - straight.square().log1p() / 2
        squares = bend * sum_last(even.square()) + 1e-20
        logs = squares.log1p()
        ratios = logs / squares
        return even * ratios.sqrt()[:, None], sum_last(slopes) + (dim / 2 - 1) * ratios.log() - logs

    def inverse(self, latents: Tensor) -> Tensor:
        """Undo `forward`, but for `linear`."""
        skews, powers, bend = _shapes(self.shapes, latents.shape[1])
        logs = bend * sum_last(latents.square()) + 1e-20
        even = latents * (logs.expm1() / logs).sqrt()[:, None]
        turned = straight = (
            (torch.addcmul(skews.sinh(), powers, even).asinh() - skews) / powers
        ).sinh()
        for _ in range(self.hidden.shape[0] - 1):  # each pass settles one more coordinate
            shifts, log_scales = self._conditionals(turned, affine)
            turned = straight / log_scales.exp() - shifts
        return turned

    def _conditionals(self, turned: Tensor, affine: Affine) -> tuple[Tensor, Tensor]:
        leading = turned[:, : self.hidden.shape[0] - 1]
        features = torch.cat([silu(affine(leading, self.hidden)), leading], 1)
        shifts, log_scales = affine(features, self.head).chunk(2, 1)
        return shifts, log_scales.clamp(-_MOST_LOG_SCALE, _MOST_LOG_SCALE)


def _shapes(raw: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    skews, powers, bend = raw.split([dim, dim, 1], 1)
    return skews, 1 + 0.95 * powers.tanh(), bend[:, 0].square() / dim


def masks(dim: int, rank: int, width: int, device: torch.device) -> Layers:
    """The weights that may differ from zero in a triangular map (Germain and others, 2015)."""
    columns, degrees = torch.arange(dim, device=device), torch.arange(width, device=device)
    leading, degrees = columns[:rank, None], degrees * rank // width
    from_units, from_leading = degrees[:, None] < columns, leading < columns
    shifts = pad(from_units, (0, 0, 0, rank + 1))  # a linear shift is already in `linear`
    log_scales = pad(torch.cat([from_units, from_leading]), (0, 0, 0, 1))
    return Layers(
        from_units.new_ones(dim + 1, dim),
        pad(leading <= degrees, (0, 0, 0, 1), value=True),
        torch.cat([shifts, log_scales], 1),
        from_units.new_ones(1, 2 * dim + 1),
    )


class Frame(Stateful):
    """Takes the logits of parameters with flat priors back to shares of their intervals.

    A model is smooth in a parameter, or in its log if that is what the prior is flat in. A logit
    would bend every ridge near the bounds.

    Attributes:
        flat: `[D]` bool, those columns; empty if there are none.
        spans: `[D]`, the log of the ratio of the bounds where the prior is flat in the log, or 0.
    """

    _keys = keys("flat spans")
    flat: Tensor
    spans: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._keep(flat=torch.empty(0, dtype=torch.bool), spans=torch.empty(0, dtype=torch.float64))

    def inward(self, points: Tensor) -> tuple[Tensor, Tensor | float]:
        """The framed `points` `[N, D]`, and the log Jacobian."""
        if not self.flat.shape[0]:
            return points, 0.0
        spans = self.spans.clamp(min=1e-30)
        logs = (points.sigmoid() * spans.expm1()).log1p()
        slopes = 2 * logsigmoid(points) - points + (spans.expm1() / spans).log() - logs
        return torch.where(self.flat, logs / spans, points), sum_last(slopes * self.flat)

    def outward(self, framed: Tensor) -> Tensor:
        """Undo `inward`; NaN past a bound."""
        if not self.flat.shape[0]:
            return framed
        spans = self.spans.clamp(min=1e-30)
        return torch.where(self.flat, ((framed * spans).expm1() / spans.expm1()).logit(), framed)
