"""The parameters of a `UnitCube` prior."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal

from torchmc._core.supports import NoFixedMap
from torchmc._priors import INSET, Periodic, Turned, UnitCube, as_distribution
from torchmc._spaces.space import UNNAMED, Space, Values

# Small for a first difference, and large enough for a difference of differences.
_STEP = 1e-4
_EDGE = 2.0**-53


class CubeSpace(Space):
    """Positions are the normal scores of a point in the cube, or logits on a periodic axis.

    The user's transform is a NumPy function, so derivatives come from differences of it, which
    cost no evaluation of the model. A site's columns are the axes in the places of its entries.
    """

    def __init__(self, cube: UnitCube, dtype: torch.dtype, device: torch.device) -> None:
        shapes = {name: torch.Size(shape) for name, shape in cube._shapes.items()}
        super().__init__(shapes, named=cube._named, dtype=dtype, device=device)
        self.cube = cube
        normal, turn = Normal(0.0, 1.0), Periodic(0, 1)
        axes = [turn if axis in cube._periodic else normal for axis in range(self.dim)]
        prior = as_distribution("The cube", axes)
        self._axes = Space({UNNAMED: prior}, named=False, dtype=dtype, device=device)
        self._is_turn = torch.tensor([axis is turn for axis in axes], device=device)
        low, high = torch.from_numpy(self._ends())
        self._turns = (high - low).to(device)
        for name, site in self.sites.items():
            ends = low[site.columns].view(site.shape), high[site.columns].view(site.shape)
            self.sites[name] = replace(
                site,
                transform=NoFixedMap(f"{name!r} comes from a UnitCube"),
                period=None if ends[0].isnan().all() else ends,
            )

    def _ends(self) -> np.ndarray:
        ends = np.full((2, self.dim), math.nan)
        for axis in self.cube._periodic:
            unit = np.full((2, self.dim), 0.5)
            unit[:, axis] = 0, 1
            low, high = ends[:, axis] = np.sort(self.cube._forward(unit)[:, axis])
            if not 0 < high - low < math.inf:
                raise ValueError(
                    f"Axis {axis} of the UnitCube is periodic, but takes parameter {axis} from "
                    f"{low} to {high}. It must cover one whole turn of that parameter."
                )
        return ends

    @property
    def has_prior(self) -> bool:
        return True

    @property
    def circles(self) -> list[tuple[slice, Turned]]:
        return self._axes.circles

    def _unit(self, position: Tensor) -> Tensor:
        axes = self._axes.sites[UNNAMED].transform(position).double().nan_to_num(0.0)
        unit = torch.where(self._is_turn, axes, 0.5 * torch.erfc(-axes / math.sqrt(2)))
        return unit.clamp(1e-300, 1 - _EDGE)

    def _values(self, position: Tensor) -> Tensor:
        unit = self._unit(position).reshape(-1, self.dim).numpy(force=True)
        return torch.from_numpy(self.cube._forward(unit)).to(position.device).view(position.shape)

    def _split(self, values: Tensor) -> Values:
        return self._pack({k: site.free(values).to(self.dtype) for k, site in self.sites.items()})

    def constrain(self, position: Tensor) -> Values:
        return self._split(_Differences.apply(position.double(), self._values, self._turns))

    def unconstrain(self, values: Values) -> Tensor:
        parts = self._unpack(values)
        flat = torch.cat([parts[k].reshape(len(parts[k]), -1) for k in self.sites], 1).double()
        unit = torch.from_numpy(self.cube._inverse(flat.numpy(force=True))).to(self.device)
        axes = torch.where(self._is_turn, unit, torch.special.ndtri(unit))
        return self._axes.unconstrain(axes)

    def log_prior(self, position: Tensor, *, jacobian: bool = True) -> tuple[Values, Tensor]:
        flat = _Differences.apply(position.double(), self._values, self._turns)
        total = self._axes.log_prior(position)[1]
        if not jacobian:
            total = total - _Differences.apply(position.double(), self._log_volume, None).to(total)
        inside = flat.isfinite().all(1) & total.isfinite()
        return self._split(flat), total.where(inside, -math.inf)

    def free_log_prior(self, position: Tensor) -> Tensor:
        return self._axes.log_prior(position)[1]

    def log_jacobian(self, position: Tensor) -> Tensor:
        return self._log_volume(position.double()).to(position)

    def _log_volume(self, position: Tensor) -> Tensor:
        return torch.linalg.slogdet(_jacobian(self._values, position, self._turns)).logabsdet

    def independent_columns(self) -> list[int]:
        return list(range(self.dim))

    def sample_prior(self, count: int) -> Tensor:
        return self._axes.sample_prior(count)

    def fingerprint(self, position: Tensor) -> Tensor:
        # Every transform has the same density in the cube, so its results must tell.
        values, log_prior = self._values(position).asinh(), super().fingerprint(position)
        return log_prior + values @ torch.arange(1, self.dim + 1).to(values)

    def read(self, argument: str, values: Any, count: int | None = None) -> Tensor:
        position = super().read(argument, values, count)
        # Far out on an axis that ends at a bound, the values no longer change. A tail's still do.
        edge = -torch.special.ndtri(position.new_tensor(INSET))
        for axis in ((position.abs() > edge).any(0) & ~self._is_turn).nonzero()[:, 0].tolist():
            inner, outer = position.clone(), position.clone()
            inner[:, axis] = position[:, axis].clamp(-edge, edge)
            outer[:, axis] += position[:, axis].sign()
            found, before, beyond = self._values(torch.stack([position, inner, outer]))
            at_bound = (beyond - found).abs().amax(1) <= INSET * (found - before).abs().amax(1)
            position = torch.where(at_bound[:, None], inner, position)
        return position

    def _check_inside(self, argument: str, parts: dict[str, Tensor], position: Tensor) -> None:
        if not position.isfinite().all():
            given = {name: value.squeeze(0).tolist() for name, value in parts.items()}
            raise ValueError(
                f"No point inside the unit cube was found that the prior's transform takes to "
                f"{argument}={given if self.named else given[UNNAMED]}. Pass values that the prior "
                "allows, or none."
            )


def _jacobian(fn: Callable[[Tensor], Tensor], point: Tensor, turns: Tensor | None) -> Tensor:
    """`[*fn(point).shape, D]`, for an `fn` that treats each row of `point` `[..., D]` apart.

    Args:
        turns: The period of each result, or NaN; a jump by that much is no change.
    """
    dim = point.shape[-1]
    steps = _STEP * torch.eye(dim).to(point).view(dim, *[1] * (point.ndim - 1), dim)
    above, below = fn(torch.stack([point + steps, point - steps]))
    change = above - below
    if turns is not None:
        change = change - (turns * (change / turns).round()).nan_to_num(0.0)
    return (change / (2 * _STEP)).movedim(0, -1)


class _Differences(torch.autograd.Function):
    """A function that autograd cannot see into, with derivatives of any order."""

    @staticmethod
    def forward(ctx: Any, point: Tensor, fn: Callable[[Tensor], Tensor], turns: Any) -> Tensor:
        ctx.fn, ctx.turns = fn, turns
        ctx.save_for_backward(point)
        return fn(point)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (point,) = ctx.saved_tensors
        jacobian = _Differences.apply(point, lambda x: _jacobian(ctx.fn, x, ctx.turns), None)
        terms = grad[..., None] * jacobian
        return terms.reshape(*point.shape[:-1], -1, point.shape[-1]).sum(-2), None, None
