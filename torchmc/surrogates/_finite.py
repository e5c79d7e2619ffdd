"""The finite estimator: random Fourier features, with an online update."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from torchmc._core.checks import as_float_tensor, check_int
from torchmc._core.rng import seeded
from torchmc._core.stateful import keys
from torchmc.surrogates._expansion import Expansion
from torchmc.surrogates._points import Sample
from torchmc.surrogates._radial import Radial
from torchmc.surrogates._solvers import solve, stable_cholesky


class Finite(Expansion):
    """Score matching with random features (Strathmann et al., "KMC finite").

    `f(x) = sqrt(2 / M) sum_j theta_j cos(omega_j . x + phase_j)`, with frequencies drawn from the
    spectrum of the covariance. A fit costs `O(M^2 N)`, and `update` adds a point in `O(M^2 D)`,
    however many came before. The features are periodic, so the gradient does not fade away from
    the points.

    Args:
        num_features: M.
        seed: Fixes the features, which are then the same in every fit.
        bandwidth: As for `Lite`, like `ridge`, `covariance`, `shape`, `base` and `whiten`.

    Example:
        >>> surrogate = Finite().fit(torch.randn(500, 2))
        >>> surrogate = surrogate.update(torch.randn(10, 2))
    """

    _keys = keys("_basis _coefficients _linear _system _inverse _total_weight _drift")
    _remedy = "Lower num_features, or use Lite."
    # Sums over all the points so far: b, and C with the ridge on its diagonal.
    _linear: Tensor
    _system: Tensor
    _inverse: Tensor
    _total_weight: float
    # The rank by which `_inverse` has been updated since it was computed.
    _drift: int

    def __init__(
        self,
        *,
        num_features: int = 500,
        seed: int = 0,
        bandwidth: float | None = None,
        ridge: float | None = None,
        covariance: str = "gaussian",
        shape: float = 2.0,
        base: str = "flat",
        whiten: bool = True,
    ) -> None:
        super().__init__(bandwidth, ridge, covariance, shape, base, whiten)
        self.num_features = check_int("num_features", num_features)
        self.seed = check_int("seed", seed, minimum=0)
        self._declare("_basis", "_coefficients", "_linear", "_system", "_inverse")
        self._keep(_total_weight=0.0, _drift=0)

    @torch.no_grad()
    def update(self, points: Any, *, weights: Any = None) -> Self:
        """Add `points` `[N, D]`, or one point `[D]`, to the fit.

        The whitening, the bandwidth and the penalty's weight against the summed loss stay as
        `fit` left them, so `ridge` falls as points arrive.

        Args:
            points: Further draws.
            weights: `[N]`, not negative. Each point of `fit` had weight 1.
        """
        if not self.fitted:
            raise RuntimeError("Call fit before update: it sets the whitening and the bandwidth.")
        points = self._query(points).reshape(-1, self._dim).to(self._mean)
        weights = as_float_tensor("weights", [1] * len(points) if weights is None else weights)
        weights = weights.to(points).reshape(-1)
        if not points.isfinite().all():
            raise ValueError("points holds NaN or infinity; pass finite numbers.")
        if len(weights) != len(points) or not weights.sqrt().isfinite().all():
            raise ValueError(f"weights must be {len(points)} finite numbers, none negative.")
        if len(points):
            self._absorb(Sample(self._whitened(points), weights))
        return self

    def _absorb(self, sample: Sample) -> None:
        assert self.ridge is not None
        linear, quadratic = self._moments(self._basis, sample, self._radial)
        self._linear, self._system = self._linear + linear, self._system + quadratic
        total = self._total_weight + sample.weights.sum().item()
        self.ridge, self._total_weight = self.ridge * self._total_weight / total, total
        self._drift += sample.points.numel()
        if len(self._inverse) and self._drift < self.num_features:
            frequencies, angles = self._angles(self._basis, sample.points, self._radial)
            sines = angles.sin() * (2 / self.num_features * sample.weights[:, None]).sqrt()
            columns = (sines.T[:, :, None] * frequencies[:, None]).flatten(1)
            image = self._inverse @ columns
            core = columns.T @ image
            core.diagonal().add_(1)
            self._inverse = self._inverse - image @ torch.linalg.solve(core, image.T)
        else:
            # By now the updates have cost as much as this, which clears their rounding errors.
            self._inverse = torch.cholesky_inverse(stable_cholesky(self._system))
            self._drift = 0
        rough = -self._inverse @ self._linear
        self._coefficients = rough - self._inverse @ (self._system @ rough + self._linear)

    def _size(self, dim: int, count: int) -> int:
        return self.num_features

    def _choose_basis(self, points: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Each row is a frequency for unit bandwidth and a phase, the same on every device."""
        total = self.num_features
        with seeded(self.seed, torch.device("cpu")):
            frequencies = torch.randn(total, points.shape[1], dtype=torch.float64)
            phases = 2 * math.pi * torch.rand(total, 1, dtype=torch.float64)
            if self._shape is not None:
                shape = torch.full_like(phases, self._shape)
                frequencies *= torch.distributions.Gamma(shape, shape).sample().sqrt()
        basis = torch.cat([frequencies, phases], 1)[:size].to(points)
        return basis, torch.full((size,), -1, device=points.device)

    @staticmethod
    def _angles(basis: Tensor, points: Tensor, radial: Radial) -> tuple[Tensor, Tensor]:
        frequencies = basis[:, :-1] / radial.bandwidth
        return frequencies, torch.addmm(basis[:, -1], points, frequencies.T)

    def _block_moments(self, basis: Tensor, block: Sample, radial: Radial) -> tuple[Tensor, Tensor]:
        frequencies, angles = self._angles(basis, block.points, radial)
        norm, sines = 2 / len(basis), angles.sin()
        terms = -angles.cos() * frequencies.square().sum(1)
        if self._gaussian_base:
            terms += sines * (angles - basis[:, -1])
        quadratic = (sines.T * (norm * block.weights) @ sines).mul_(frequencies @ frequencies.T)
        return math.sqrt(norm) * block.weights @ terms, quadratic

    def _penalty(self, basis: Tensor, radial: Radial, fraction: float = 1.0) -> Tensor:
        return basis.new_ones(len(basis)).diag()

    def _solve_basis(self, sample: Sample, count: int) -> Tensor:
        assert self.ridge is not None
        linear, system = self._moments(self._basis, sample, self._radial)
        system.diagonal().add_(self.ridge)
        self._linear, self._system = linear.mul_(count), system.mul_(count)
        self._inverse, self._total_weight = system.new_empty(0), float(count)
        return solve(self._system, -self._linear)

    def _value(self, points: Tensor) -> Tensor:
        _, angles = self._angles(self._basis, points, self._radial)
        return math.sqrt(2 / self.num_features) * (angles.cos() @ self._coefficients)

    def _score(self, points: Tensor) -> Tensor:
        frequencies, angles = self._angles(self._basis, points, self._radial)
        return -math.sqrt(2 / self.num_features) * (angles.sin() * self._coefficients @ frequencies)
