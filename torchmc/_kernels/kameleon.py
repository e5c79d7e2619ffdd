"""Kameleon: a random walk whose covariance follows the local shape of earlier draws."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal

from torchmc._core.checks import as_float_tensor, check_choice, check_int, check_positive
from torchmc._core.linalg import try_cholesky
from torchmc._core.state import Evaluate, Info, State, shift_ratio
from torchmc._core.stateful import keys
from torchmc._kernels.base import Adapter, Phase
from torchmc._kernels.walk import Walk, WalkAdapter
from torchmc._learn.covariance import cholesky_or, shrunk_covariance
from torchmc.surrogates._points import distinct, spread, typical_distances
from torchmc.surrogates._radial import Radial, square_distances

# The automatic exploration, as a fraction of a typical step.
_EXPLORATION = 0.2
# The fractions of warm-up at which the points are renewed. The rest settles the scale.
_REFITS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


class Kameleon(Walk):
    """Kernel adaptive Metropolis-Hastings (Sejdinovic et al.).

    With points `z` from the chains' history, let row a of `M(x)` be `2 grad_x k(x, z_a)`, less the
    mean of the rows. The proposal is

        y ~ N(x, exploration^2 I + scale^2 M(x)^T M(x)),

    which lines up with the points near `x`. It is asymmetric, so both of its densities enter the
    acceptance ratio. Until it has points the kernel is adaptive Metropolis.

    Args:
        adaptation: "warmup" freezes the tuning when warm-up ends. "vanishing" goes on refitting,
            with a probability that falls to zero.
        points: `[N, D]` in unconstrained space, to keep instead of learning from the history.
        num_points: How many points to keep from the history.
        bandwidth: The length scale of the Gaussian `k`. By default it follows the median distance
            between the points.
        scale: By default, tuned to the best acceptance rate.
        exploration: By default a fifth of a typical step, or 0.2 if `scale` is given.
        whiten: Whether all of this happens where the points have unit covariance.

    Example:
        >>> chains = sample(toys.Banana(), Kameleon())
    """

    _keys = keys("_origin _frame _unframe _centers _bandwidth _gain")
    _symmetric = False
    # x = _origin + _frame @ u, and `_centers` holds the points' u in units of the bandwidth.
    _origin: Tensor
    _frame: Tensor
    _unframe: Tensor
    _centers: Tensor
    _bandwidth: Tensor
    # What brings the points' part of the covariance to a mean variance of 1.
    _gain: Tensor

    def __init__(
        self,
        *,
        adaptation: str = "warmup",
        points: Any = None,
        num_points: int = 500,
        bandwidth: float | None = None,
        scale: float | None = None,
        exploration: float | None = None,
        whiten: bool = True,
    ) -> None:
        super().__init__()
        self.adaptation = check_choice("adaptation", adaptation, ("warmup", "vanishing"))
        self.num_points = check_int("num_points", num_points, minimum=2)
        self._given_bandwidth, self._given_scale, self._given_exploration = (
            None if value is None else check_positive(name, value)
            for name, value in zip(
                ("bandwidth", "scale", "exploration"), (bandwidth, scale, exploration), strict=True
            )
        )
        self._whiten = bool(whiten)
        self._given_points = None if points is None else as_float_tensor("points", points)
        given = self._given_points
        if given is not None and not (
            given.ndim == 2 and given.isfinite().all() and (given != given[:1]).any()
        ):
            raise ValueError(
                f"points has shape {list(given.shape)}; pass finite numbers of shape [N, D], with "
                "at least two different rows."
            )

    @property
    def points(self) -> Tensor:
        """`[N, D]`, the points in use, in unconstrained space."""
        return self._origin + self._bandwidth * self._centers @ self._frame.T

    def setup(self, state: State) -> None:
        super().setup(state)
        position = state.position
        dim = position.shape[1]
        eye = torch.eye(dim, dtype=torch.float64, device=position.device)
        self._keep(
            _origin=eye.new_zeros(dim),
            _frame=eye,
            _unframe=eye.clone(),
            _centers=eye.new_zeros(0, dim),
            _bandwidth=eye.new_ones(()),
            _gain=eye.new_ones(()),
        )
        if self._given_points is None:
            return
        points = self._given_points.to(eye)
        if points.shape[1] != dim:
            raise ValueError(
                f"points has shape {list(points.shape)}; the target has {dim} unconstrained "
                f"coordinates, so pass [N, {dim}]."
            )
        self.scale_tril.copy_(cholesky_or(shrunk_covariance(points), self.scale_tril))
        self._set_points(points)

    def _set_points(self, points: Tensor) -> None:
        """Propose from `points` `[N, D]`, whitened by the present `scale_tril`."""
        points = points.double()
        if (points == points[0]).all():
            return
        if self._whiten:
            self._frame = self.scale_tril.to(points, copy=True)
            eye = torch.eye(points.shape[1]).to(points)
            self._unframe = torch.linalg.solve_triangular(self._frame, eye, upper=False)
        self._origin = points.mean(0)
        centers = (points - self._origin) @ self._unframe.T
        median, _ = typical_distances(distinct(centers, 500).points)
        # Distances grow as sqrt(D) while bends do not, but too narrow a kernel sees few points.
        automatic = median * max(0.4, points.shape[1] ** -0.5)
        self._bandwidth = centers.new_tensor(self._given_bandwidth or automatic)
        self._centers = centers / self._bandwidth
        probes = self._centers[spread(len(centers), 64, centers.device)]
        # Unwhitened, `scale` still counts in units of the target's spread.
        unit = (self._unframe @ self.scale_tril.double()).square().sum()
        variance = self._rows(probes).square().sum() / len(probes)
        self._gain = (unit / variance.clamp(min=1e-100)).sqrt()

    def _rows(self, x: Tensor) -> Tensor:
        """M, `[C, N, D]`, at `x` `[C, D]` in the coordinates of `_centers`."""
        centers = self._centers
        weights = Radial(1.0).derivative(square_distances(x, centers)) * (2 / self._bandwidth)
        rows = weights[..., None] * (centers - x[:, None])
        return rows - rows.mean(1, keepdim=True)

    def proposal(self, state: State) -> Distribution:
        position = state.position
        if not len(self._centers):
            return super().proposal(state)
        step = self.scale.double()
        scale = self._given_scale or step * self._gain
        exploration = self._given_exploration or _EXPLORATION * (1.0 if self._given_scale else step)
        rows = self._rows((position - self._origin) @ self._unframe.T / self._bandwidth)
        floor = exploration * torch.eye(position.shape[1], dtype=rows.dtype, device=rows.device)
        root, failed = try_cholesky(scale**2 * (rows.mT @ rows) + floor.square())
        # Any fallback that depends on the position alone keeps the ratio right.
        root = torch.where(failed[:, None, None], floor, root)
        tril = (self._frame @ root).to(position.dtype)
        return MultivariateNormal(position, scale_tril=tril, validate_args=False)

    def _overfits(self, dim: int, count: int) -> bool:
        return True

    def _adapter(self) -> Adapter | None:
        fixed = self._given_points is not None
        if fixed and self._given_scale is not None:
            return None
        return KameleonAdapter(fixed=fixed, noisy=self._noisy)


class KameleonAdapter(WalkAdapter[Kameleon]):
    """Adaptive Metropolis, beside a reservoir of past states that becomes the kernel's points.

    Args:
        fixed: Whether the user gave the points, so that only the scale is left to tune.
        noisy: Whether the target's values are estimates.
    """

    _keys = keys("reservoir noise_bias num_seen num_refits num_followed")
    reservoir: Tensor
    noise_bias: float
    num_seen: int
    num_refits: int
    num_followed: int

    def __init__(self, *, fixed: bool, noisy: bool) -> None:
        super().__init__(dense=True, noisy=noisy)
        self.fixed = fixed

    def setup(self, kernel: Kameleon, state: State) -> None:
        super().setup(kernel, state)
        reservoir = state.position[:1].repeat(kernel.num_points, 1)
        self._keep(reservoir=reservoir, noise_bias=0.0, num_seen=0, num_refits=0, num_followed=0)

    def step(
        self, kernel: Kameleon, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        self.noise_bias = phase.noise_bias
        if self.fixed:
            return Adapter.step(self, kernel, state, evaluate, phase)
        new, info = super().step(kernel, state, evaluate, phase)
        if not self.searching:
            self._remember(new.position)
            due = sum(phase.progress >= start for start in _REFITS)
            if due > self.num_refits:
                self.num_refits = due
                kernel._set_points(self.reservoir)
                self.control.count = min(self.control.count, 100)
        return new, info

    def update(self, kernel: Kameleon, old: State, new: State, info: Info) -> None:
        if kernel._given_scale is None or not len(kernel._centers):
            super().update(kernel, old, new, info)

    def refit(self, kernel: Kameleon, population: State) -> None:
        super().refit(kernel, population)
        if not self.fixed:
            points = population.position
            kernel._set_points(points[spread(len(points), kernel.num_points, points.device)])

    def follow(self, kernel: Kameleon, old: State, new: State, info: Info) -> None:
        self.update(kernel, old, new, shift_ratio(info, self.noise_bias))
        if self.fixed:
            return
        self._remember(new.position)
        self.num_followed += 1
        self.moments.update(new.position, 2 / (self.num_seen + 30 + 10 * len(kernel.scale_tril)))
        if torch.rand(()) < 0.1 * self.num_followed**-0.25:
            self._set_shape(kernel, self.moments.covariance)
            kernel._set_points(self.reservoir)

    def _remember(self, position: Tensor) -> None:
        """Replace slots at a rate that weights step t by t, and so forgets the start."""
        self.num_seen += 1
        slots = self.reservoir
        replaced = torch.rand_like(slots[:, :1]) < 2 / (self.num_seen + 1)
        chains = torch.randint(len(position), (len(slots),), device=slots.device)
        self.reservoir = torch.where(replaced, position[chains], slots)
