"""A simulator of many parameters, seen only along the few directions that its data inform.

With the prior standard normal, the other directions keep their prior (Cui and others, 2014). They
are held at zero while the outputs are learned, and drawn for the check, which so sees what the
subspace leaves out.
"""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchmc._core.checks import rows_at_once
from torchmc._engine.coordinates import Coordinates
from torchmc._engine.discrepancy import Discrepancy
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.model import Model, OutputModel
from torchmc._engine.optimiser import Asking
from torchmc._engine.whitening import Whitening
from torchmc._spaces.space import Space, by_name

# A point is in the subspace if the rest of it is shorter than this, which allows for float32.
_ROUNDING = 1e-3


class SubspaceModel(OutputModel):
    """Its points have the coordinates along `basis` `[W, R]`, and then the columns not whitened.

    Attributes:
        full: The model of all the parameters.
    """

    def __init__(self, full: Model, whitening: Whitening, basis: Tensor) -> None:
        vars(self).update(vars(full))
        self.full, self.whitening, self.basis = full, whitening, basis
        self._discrepancy: Discrepancy | None = None
        every, rank = torch.arange(full.dim, device=basis.device), basis.shape[1]
        self._kept = every[~torch.isin(every, whitening.columns)]
        self._own = Coordinates(*(part[self._kept] for part in full.coordinates))
        plain = (part.new_zeros(rank) for part in full.coordinates)
        standard = Coordinates(*plain)._replace(scale=basis.new_ones(rank))
        self.coordinates = Coordinates(*map(torch.cat, zip(standard, self._own, strict=True)))
        is_fast = torch.cat([standard.flat, torch.isin(self._kept, full.fast)])
        self.dim, self.fast, self.slow = (
            len(is_fast),
            *(m.nonzero()[:, 0] for m in (is_fast, ~is_fast)),
        )
        self.independent = list(range(rank))
        space, self._rest = full.space, None
        if len(self._kept):
            priors = {k: v for k, v in space.stated.items() if k not in whitening.names}
            self._rest = Space(priors, named=True, dtype=space.dtype, device=space.device)
        self._is_read: bool | None = None

    def with_discrepancy(self, discrepancy: Discrepancy) -> Self:
        twin = copy.copy(self)
        twin._discrepancy = discrepancy
        return twin

    def _position(self, normal: Tensor, points: Tensor) -> Tensor:
        position = points.new_empty(len(points), self.full.dim)
        if len(points):
            position[:, self.whitening.columns] = self.whitening.position(normal)
        position[:, self._kept] = self._own.position(points[:, self.basis.shape[1] :])[0]
        return position

    def position(self, points: Tensor) -> Tensor:
        return self._position(self.normal(points), points).to(self.space.dtype)

    def normal(self, points: Tensor, *, spread: bool = False) -> Tensor:
        """`[N, W]`. If `spread`, the other directions have a prior draw that each point seeds."""
        along = points[:, : self.basis.shape[1]]
        if not spread:
            return along @ self.basis.T
        noise = np.empty((len(points), len(self.basis)))
        for row, seed in zip(noise, points.numpy(force=True).copy().view(np.uint32), strict=True):
            np.random.default_rng(seed).standard_normal(out=row)
        rest = torch.from_numpy(noise).to(points)
        return rest.addmm_(along - rest @ self.basis, self.basis.T)

    def lifted(self, normal: Tensor, points: Tensor) -> Tensor:
        """Points of the full model, from `normal` and from the other columns of `points`."""
        lifted = self.full.coordinates.points(self._position(normal, points))
        lifted[:, self._kept] = points[:, self.basis.shape[1] :]
        return lifted

    def drawn(self, points: Tensor) -> tuple[Tensor, Tensor]:
        position, size = points.new_empty(len(points), self.full.dim), rows_at_once(self.full.dim)
        log_jacobian = self.log_prior(points)
        for part, found, volume in zip(
            points.split(size), position.split(size), log_jacobian.split(size), strict=True
        ):
            found[:] = self._position(self.normal(part, spread=True), part)
            volume -= self.space.log_prior(found.to(self.space.dtype))[1]
        return position, log_jacobian

    def whitened(self, points: Tensor) -> Tensor:
        """`[N, W]`, for `points` of the full model."""
        return self.whitening.normal(self.full.coordinates.position(points)[0])

    def projected(self, rows: Evaluated) -> tuple[Evaluated, Tensor]:
        """Rows of the full model as rows of this one, and `[N]` bool, those in the subspace."""
        normal = self.whitened(rows.points)
        along = normal @ self.basis
        points = torch.cat([along, rows.points[:, self._kept]], 1)
        values = rows.log_density - self.full.log_prior(rows.points) + self.log_prior(points)
        values = values.where(rows.log_density.isfinite(), rows.log_density)
        within = normal.addmm_(along, self.basis.T, alpha=-1).norm(dim=1) < _ROUNDING
        return rows._replace(points=points, log_density=values), within

    def relayed(self, asking: Asking) -> Asking:
        """`asking`, which is about this model, as questions to the full one."""
        with suppress(StopIteration):
            points = next(asking)
            while True:
                rows = yield self.lifted(self.normal(points), points)
                points = asking.send(self.projected(rows)[0]._replace(points=points))

    def draw_prior(self, count: int) -> Tensor:
        along = torch.randn(
            count, self.basis.shape[1], dtype=torch.float64, device=self.slow.device
        )
        if self._rest is None:
            return along
        rest = self._own.points(self._rest.sample_starts(count).double())
        return torch.cat([along, rest.nan_to_num(0.0, 0.0, 0.0)], 1)

    def _prior(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The values of the sites that are not whitened, and the log prior."""
        along, rest = points.tensor_split([self.basis.shape[1]], 1)
        total = -(along.square() + math.log(math.tau)).sum(1) / 2
        if self._rest is None:
            return {}, total
        position, log_jacobian = self._own.position(rest)
        values, log_prior = self._rest.log_prior(position.to(self.space.dtype))
        return by_name(values), total + log_prior + log_jacobian

    def log_prior(self, points: Tensor) -> Tensor:
        return self._prior(points)[1]

    def log_volume(self, points: Tensor) -> Tensor:
        stated = self.space.log_prior(self.position(points), jacobian=False)[1]
        return self.log_prior(points) - stated

    def terms(self, points: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Few likelihoods read a whole field, and the others are spared its cost."""
        values, log_prior = self._prior(points)
        if self._discrepancy is not None:
            outputs = self._discrepancy(outputs)
        if self._is_read is None:
            self._test_reading(points, outputs, values)
        if self._is_read is False:
            return log_prior, self._without_field(values, outputs)
        return log_prior, self._simulated(self.values(points), outputs)

    def _without_field(self, values: dict[str, Tensor], outputs: Tensor) -> Tensor:
        return self._simulated(
            dict.fromkeys(self.whitening.names, outputs[:, :0]) | values, outputs
        )

    @torch.no_grad()
    def _test_reading(self, points: Tensor, outputs: Tensor, values: Mapping[str, Tensor]) -> None:
        real = self._simulated(self.values(points[:8]), outputs[:8])
        if real.isfinite().any():
            self._is_read = True
            with suppress(Exception):  # whatever a likelihood raises for want of a parameter
                some = {name: value[:8] for name, value in values.items()}
                self._is_read = not self._without_field(some, outputs[:8]).equal(real)
