"""A prior of independent parameters as one table, since a search asks it thousands of times.

Going through the distributions costs dozens of tensor operations for each parameter; the table
takes a dozen for all of them. Wherever it is not accurate, the distributions answer.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchmc._learn.coordinates import TURN

# Takes points `[N, D]` to `[N, K]`.
Exact = Callable[[Tensor], Tensor]

# It reaches this many prior sds to both sides, in cells of this width.
_REACH, _CELL = 8.0, 1 / 64
_TOLERANCE = 1e-7
_TESTS = 64
# From the values at -1, 0, 1 and 2 to the coefficients of the cubic through them.
_CUBIC = [[0, 6, 0, 0], [-2, -3, 6, -1], [3, -6, 3, 0], [-1, 3, -3, 1]]


class Table:
    """A function of each coordinate apart, or the sum of such, by cubic interpolation.

    Args:
        exact: The function. Its result is `[N, D]`, or if `summed`, `[N, 1]`.
        periodic: `[D]` bool.
        rounding: The relative precision of `exact`.
    """

    def __init__(self, exact: Exact, periodic: Tensor, rounding: float, *, summed: bool) -> None:
        self._exact, self._periodic, self._summed = exact, periodic, summed
        self._cubics: Tensor | None = None
        dim, count = len(periodic), round(2 * _REACH / _CELL)
        centre = periodic.double() * TURN / 2
        grid = torch.arange(-2, 2 * count + 3).to(centre) * _CELL / 2 - _REACH
        if summed:
            level = exact(centre[None])[0, 0] * (dim - 1) / dim
            axes = torch.eye(dim, device=centre.device).bool()
            lines = torch.where(axes[:, None], grid[:, None], centre)
            values = exact(lines.flatten(0, 1)).view(dim, -1) - level
        else:
            values = exact(grid[:, None].expand(-1, dim)).T
        cubics = values[:, ::2].unfold(1, 4, 1) @ values.new_tensor(_CUBIC).T / 6
        middles = values[:, 3:-3:2]
        scale = 1.0 if summed else cubics[..., 1].abs() / _CELL
        allowed = _TOLERANCE * scale + 10 * rounding * middles.abs()
        good = (cubics @ values.new_tensor([1, 0.5, 0.25, 0.125]) - middles).abs() <= allowed
        cubics = cubics.where(good[..., None], torch.nan).flatten(0, 1)
        self._first = count * torch.arange(dim, device=centre.device)

        # Parameters that depend on each other show at any point off the axes.
        points = centre + torch.arange(_TESTS * dim).to(centre).square().sin().view(-1, dim)
        found, wanted = self._interpolate(cubics, points), exact(points)
        if not (
            (found - wanted).abs()
            > 100 * (_TOLERANCE + rounding * dim) * wanted.std(0).clamp(min=summed)
        ).any():
            self._cubics = cubics if found.isfinite().all(1).any() else None

    def __call__(self, points: Tensor) -> Tensor:
        if self._cubics is None:
            return self._exact(points)
        found = self._interpolate(self._cubics, points)
        if (unknown := found.isnan().any(1)).any():
            found[unknown] = self._exact(points[unknown])
        return found

    def _interpolate(self, cubics: Tensor, points: Tensor) -> Tensor:
        place = (torch.where(self._periodic, points % TURN, points) + _REACH) / _CELL
        cell = place.nan_to_num(0.0).floor().clamp(0, len(cubics) // len(self._first) - 1)
        share = place - cell
        share = share.where((share - 0.5).abs() <= 0.5, torch.nan)
        a, b, c, d = cubics[cell.long() + self._first].unbind(2)
        found = torch.addcmul(a, share, torch.addcmul(b, share, torch.addcmul(c, share, d)))
        return found.sum(1, keepdim=True) if self._summed else found
