"""Toy targets with exact samplers and known normalisers, for trying and testing samplers.

Each is an unnormalised log density, from points `[..., dim]` to `[...]`. It knows its `dim`, so
`mc.sample` needs no `init`. Its `log_normalizer` is the log of the integral of `exp(toy(x))`, and
`toy.sample(num_samples, seed=None)` returns exact, independent draws `[num_samples, dim]`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchmc._core.checks import as_float_tensor, check_int, check_positive
from torchmc._core.rng import seeded
from torchmc._spaces.space import Space
from torchmc._targets.target import Target

__all__ = ["Banana", "Flower", "Funnel", "Gaussian", "Mixture"]

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class _Toy(Target):
    """What the toys share: a dimension, a normaliser and an exact sampler."""

    log_normalizer: float

    def __init__(self, dim: int, minimum: int = 1) -> None:
        super().__init__()
        self.dim = check_int("dim", dim, minimum=minimum)

    def forward(self, values: Any) -> Tensor:
        points = values if isinstance(values, Tensor) else as_float_tensor("points", values)
        if points.shape[-1:] != (self.dim,):
            raise ValueError(
                f"The points have shape {list(points.shape)}; the last axis must be {self.dim} "
                f"long for this {type(self).__name__}."
            )
        return self._log_density(points if points.is_floating_point() else points.double())

    def sample(self, num_samples: int, *, seed: int | None = None) -> Tensor:
        """Return exact, independent draws `[num_samples, dim]`."""
        shape = (check_int("num_samples", num_samples), self.dim)
        dtype, device = self._placement()
        with seeded(seed, device):
            return self._from_noise(torch.randn(shape, dtype=dtype, device=device))

    def _space(self, init: Any = None) -> Space:
        return super()._space([0.0] * self.dim if init is None else init)

    def _log_density(self, points: Tensor) -> Tensor:
        raise NotImplementedError

    def _from_noise(self, noise: Tensor) -> Tensor:
        """Turn standard normal `noise` `[N, dim]`, which may be overwritten, into draws."""
        raise NotImplementedError


class Banana(_Toy):
    """A twisted Gaussian: `x0 ~ N(0, variance)`, `x1 ~ N(twist * (x0^2 - variance), 1)`.

    Further coordinates are standard normal, and every coordinate has mean zero.

    Example:
        >>> draws = Banana(8, twist=0.1).sample(1000, seed=0)
    """

    def __init__(self, dim: int = 2, *, twist: float = 0.03, variance: float = 100.0) -> None:
        super().__init__(dim, minimum=2)
        self.twist, self.variance = float(twist), check_positive("variance", variance)
        self.log_normalizer = self.dim * _HALF_LOG_2PI + 0.5 * math.log(self.variance)

    def _log_density(self, points: Tensor) -> Tensor:
        square = points[..., 0].square()
        across = points[..., 1] - self.twist * (square - self.variance)
        return -0.5 * (square / self.variance + across.square() + points[..., 2:].square().sum(-1))

    def _from_noise(self, noise: Tensor) -> Tensor:
        noise[:, 0] *= math.sqrt(self.variance)
        noise[:, 1] += self.twist * (noise[:, 0].square() - self.variance)
        return noise


class Flower(_Toy):
    """A wavy ring: `exp(-(r - radius - amplitude * cos(petals * angle))^2 / 2)`.

    `r` and `angle` are the polar form of the first two coordinates. The rest are standard normal.
    """

    def __init__(
        self, dim: int = 2, *, radius: float = 10.0, amplitude: float = 6.0, petals: int = 6
    ) -> None:
        super().__init__(dim, minimum=2)
        self.radius, self.amplitude = check_positive("radius", radius), float(amplitude)
        self.petals = check_int("petals", petals)
        # The radial integral has a closed form, and an even grid is exact for smooth cycles.
        ridge = self._ridge(torch.arange(1024).double() * (2 * math.pi / 1024 / self.petals))
        radial = ridge * math.sqrt(2 * math.pi) * torch.special.ndtr(ridge)
        area = 2 * math.pi * (radial + (-0.5 * ridge.square()).exp()).mean().item()
        self.log_normalizer = math.log(area) + (self.dim - 2) * _HALF_LOG_2PI

    def _ridge(self, angle: Tensor) -> Tensor:
        return self.radius + self.amplitude * torch.cos(self.petals * angle)

    def _log_density(self, points: Tensor) -> Tensor:
        x, y = points[..., 0], points[..., 1]
        across = torch.hypot(x, y) - self._ridge(torch.atan2(y, x))
        return -0.5 * (across.square() + points[..., 2:].square().sum(-1))

    def _from_noise(self, noise: Tensor) -> Tensor:
        # Rejection supplies the polar Jacobian r, which passes this bound with probability 1e-23.
        bound = self.radius + abs(self.amplitude) + 10
        found = noise[:0, :2]
        while len(found) < len(noise):
            angle = 2 * math.pi * torch.rand_like(noise[:, 0])
            r = self._ridge(angle) + torch.randn_like(angle)
            draws = torch.stack([r * angle.cos(), r * angle.sin()], 1)
            found = torch.cat([found, draws[bound * torch.rand_like(r) < r]])
        noise[:, :2] = found[: len(noise)]
        return noise


class Funnel(_Toy):
    """Neal's funnel: `x0 ~ N(0, scale^2)`, and the rest are normal with variance `exp(x0)`."""

    def __init__(self, dim: int = 2, *, scale: float = 3.0) -> None:
        super().__init__(dim, minimum=2)
        self.scale = check_positive("scale", scale)
        self.log_normalizer = self.dim * _HALF_LOG_2PI + math.log(self.scale)

    def _log_density(self, points: Tensor) -> Tensor:
        height, spread = points[..., 0], points[..., 1:].square().sum(-1)
        rest = spread * torch.exp(-height) + (self.dim - 1) * height
        return -0.5 * ((height / self.scale).square() + rest)

    def _from_noise(self, noise: Tensor) -> Tensor:
        noise[:, 0] *= self.scale
        noise[:, 1:] *= torch.exp(noise[:, :1] / 2)
        return noise


class Gaussian(_Toy):
    """A Gaussian with mean zero, whose principal axes are rotated at random.

    Args:
        dim: The number of coordinates.
        scales: The standard deviations along the axes: a number or `[dim]`. By default they rise
            geometrically from 0.1 to 1.
        seed: Fixes the rotation.
    """

    rotation: Tensor
    scales: Tensor

    def __init__(self, dim: int = 2, *, scales: Any = None, seed: int = 0) -> None:
        super().__init__(dim)
        if scales is None:
            scales = torch.logspace(-1, 0, self.dim, dtype=torch.float64)
        scales = as_float_tensor("scales", scales).double()
        if scales.shape not in ((), (self.dim,)) or not scales.log().isfinite().all():
            raise ValueError(f"scales={scales.tolist()}; pass one positive number, or {self.dim}.")
        with seeded(seed, torch.device("cpu")):
            rotation = torch.linalg.qr(torch.randn(self.dim, self.dim, dtype=torch.float64)).Q
        self.register_buffer("rotation", rotation.to(scales))
        self.register_buffer("scales", scales.expand(self.dim).clone())
        self.log_normalizer = self.dim * _HALF_LOG_2PI + self.scales.log().sum().item()

    @property
    def covariance(self) -> Tensor:
        """`[dim, dim]`."""
        return self.rotation * self.scales.square() @ self.rotation.T

    def _log_density(self, points: Tensor) -> Tensor:
        return -0.5 * (points @ (self.rotation / self.scales).to(points)).square().sum(-1)

    def _from_noise(self, noise: Tensor) -> Tensor:
        return noise * self.scales @ self.rotation.T


class Mixture(_Toy):
    """Round Gaussian modes: `sum_k weights[k] * exp(-|x - means[k]|^2 / (2 * scale^2))`.

    Args:
        means: `[K, dim]`.
        weights: `[K]`, each mode's share of the mass, in any units. Equal by default.
        scale: The standard deviation of every mode.
    """

    means: Tensor
    weights: Tensor

    def __init__(
        self, means: Any = ((-4.0, 0.0), (4.0, 0.0)), *, weights: Any = None, scale: float = 1.0
    ) -> None:
        means = as_float_tensor("means", means).double()
        if means.ndim != 2 or not means.isfinite().all():
            raise ValueError(f"means has shape {list(means.shape)}; pass finite numbers [K, dim].")
        super().__init__(means.shape[1])
        weights = as_float_tensor("weights", [1] * len(means) if weights is None else weights)
        if weights.shape != means.shape[:1] or not weights.log().isfinite().all():
            raise ValueError(f"weights={weights.tolist()}; pass {len(means)} positive numbers.")
        self.register_buffer("means", means)
        self.register_buffer("weights", weights.to(means) / weights.to(means).sum())
        self.scale = check_positive("scale", scale)
        self.log_normalizer = self.dim * (_HALF_LOG_2PI + math.log(self.scale))

    def _log_density(self, points: Tensor) -> Tensor:
        square = (points[..., None, :] - self.means.to(points)).square().sum(-1)
        return torch.logsumexp(self.weights.log().to(points) - square / (2 * self.scale**2), -1)

    def _from_noise(self, noise: Tensor) -> Tensor:
        modes = torch.multinomial(self.weights, len(noise), replacement=True)
        return self.means[modes].to(noise) + self.scale * noise
