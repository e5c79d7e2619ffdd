"""What the estimators of a kernel exponential family share."""

import warnings

import torch
from torch import Tensor

from torchmc._core.checks import check_choice, check_positive
from torchmc._core.stateful import keys
from torchmc.surrogates._base import Surrogate
from torchmc.surrogates._cross_validation import NUM_FOLDS, Trial, search
from torchmc.surrogates._points import Sample, distinct, typical_distances, whitening
from torchmc.surrogates._radial import Radial


class ScoreMatching(Surrogate):
    """Minimises `mean(laplacian(f) + |grad f|^2 / 2) + ridge / 2 * penalty(f)` over the points.

    Subclasses see whitened coordinates only, and leave the base density out of `_value` and
    `_score`.
    """

    _keys = keys("bandwidth ridge _mean _whitener")
    bandwidth: float | None
    ridge: float | None
    _mean: Tensor
    _whitener: Tensor

    def __init__(
        self,
        bandwidth: float | None,
        ridge: float | None,
        covariance: str,
        shape: float,
        base: str,
        whiten: bool,
    ) -> None:
        super().__init__()
        self._given_bandwidth = (
            None if bandwidth is None else check_positive("bandwidth", bandwidth)
        )
        self._given_ridge = None if ridge is None else check_positive("ridge", ridge)
        check_choice("covariance", covariance, ("gaussian", "rational_quadratic"))
        shape = check_positive("shape", shape)
        self._shape = None if covariance == "gaussian" else shape
        self._given_base = base
        self._gaussian_base = check_choice("base", base, ("flat", "gaussian")) == "gaussian"
        self._whiten = bool(whiten)
        self._keep(bandwidth=self._given_bandwidth, ridge=self._given_ridge)
        self._declare("_mean", "_whitener")

    def _declare(self, *names: str) -> None:
        """Make the buffers that a fit fills, so that a saved fit can be loaded."""
        self._keep(**{name: torch.empty(0, dtype=torch.float64) for name in names})

    def extra_repr(self) -> str:
        tuning = {"bandwidth": self.bandwidth, "ridge": self.ridge}
        return ", ".join(f"{name}={value:.3g}" for name, value in tuning.items() if value)

    @property
    def _radial(self) -> Radial:
        assert self.bandwidth is not None
        return Radial(self.bandwidth, self._shape)

    def _fit(self, points: Tensor, values: Tensor | None) -> None:
        count, dim = points.shape
        self._check_size(dim, points.device, count)
        # An interrupted fit must not leave new coordinates with old coefficients.
        self._dim = 0
        self.to(points.device)
        self._mean = points.mean(0)
        self._whitener = whitening(points) if self._whiten else torch.eye(dim).to(points)
        if self._given_bandwidth is None or self._given_ridge is None:
            self._tune(points)
        self._solve(self._sample(points, self._point_limits(dim)[1]), count)

    def _sample(self, points: Tensor, limit: int) -> Sample:
        # Repeats are merged first: a matrix product need not round equal rows equally.
        kept, weights = distinct(points, limit)
        return Sample(self._whitened(kept), weights)

    def _tune(self, points: Tensor) -> None:
        count, dim = points.shape
        sample = self._sample(points, self._point_limits(dim)[0])
        if len(sample.points) >= NUM_FOLDS:
            self.bandwidth, self.ridge = search(
                lambda width: self._trial(sample, Radial(width, self._shape), count),
                sample.points,
                self._given_bandwidth,
            )
            return
        warnings.warn(
            f"{type(self).__name__} has {len(sample.points)} distinct points, too few to "
            "cross-validate, so its fit says little; pass more points.",
            RuntimeWarning,
            stacklevel=4,
        )
        self.bandwidth = self._given_bandwidth or typical_distances(sample.points)[0]
        self.ridge = self._given_ridge or self.bandwidth**-2

    def _ridges(self, scale: Tensor, least: int) -> Tensor:
        """The candidates: the user's ridge, or `scale` times the powers of ten from `least`."""
        if self._given_ridge is not None:
            return scale.new_full((1,), self._given_ridge)
        return scale * 10 ** torch.arange(1, least - 1, -1).to(scale)

    def _whitened(self, points: Tensor) -> Tensor:
        return (points - self._mean) @ self._whitener

    def _log_density(self, points: Tensor) -> Tensor:
        points = self._whitened(points)
        value = self._value(points)
        return value - 0.5 * points.square().sum(1) if self._gaussian_base else value

    def _gradient(self, points: Tensor) -> Tensor:
        points = self._whitened(points)
        score = self._score(points)
        return (score - points if self._gaussian_base else score) @ self._whitener.T

    def _check_size(self, dim: int, device: torch.device, count: int) -> None:
        """Refuse a fit to `count` points that memory cannot hold."""
        raise NotImplementedError

    def _point_limits(self, dim: int) -> tuple[int, int]:
        """The most distinct points for cross-validation, and for the fit."""
        raise NotImplementedError

    def _trial(self, sample: Sample, radial: Radial, count: int) -> Trial:
        """Cross-validate one bandwidth, on part of the `count` points."""
        raise NotImplementedError

    def _solve(self, sample: Sample, count: int) -> None:
        """Fit with the present bandwidth and ridge. `sample` stands for `count` points."""
        raise NotImplementedError

    def _value(self, points: Tensor) -> Tensor:
        raise NotImplementedError

    def _score(self, points: Tensor) -> Tensor:
        raise NotImplementedError
