"""Importance proposals that follow a gradient.

Each is tuned on earlier weighted draws and then fixed, so its weights are valid for any gradient
field, however wrong. Each returns draws `[N, D]` and what to subtract from their log densities.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._core.linalg import try_cholesky
from torchmc._core.weights import log_mean_exp
from torchmc._engine.mixture import Mixture
from torchmc._smc.fitting import Cloud, choose_mixture, make_cloud, round_fit, widths_of

# From positions `[N, D]` to the gradient of the log density there, in float64.
Field = Callable[[Tensor], Tensor]

_MAX_CENTRES = 500
_WIDTHS = (0.1, 0.2, 0.35, 0.5, 0.7, 1.0)
_DRIFTS = (0.25, 0.5, 1.0)
_SAFE_SHARES = (0.1, 0.3, 0.6)


class Outline(NamedTuple):
    """What earlier draws show of the target.

    Attributes:
        halves: The draws, in two parts: one to build on and one to judge by.
        centre: `[D]`, their mean.
        factor: `[D, D]`, the Cholesky factor of their covariance.
        mixture: A heavy-tailed fit to them.
    """

    halves: tuple[Cloud, Cloud]
    centre: Tensor
    factor: Tensor
    mixture: Mixture

    @classmethod
    def of(cls, cloud: Cloud) -> "Outline":
        first, second = (make_cloud(*[part[i::2] for part in cloud]) for i in range(2))
        points, dim = cloud.resample(4 * len(cloud.points)), cloud.points.shape[1]
        unit, covariance = widths_of(points), points.T.cov(correction=0).view(dim, dim)
        damping = min(1.0, (dim / len(points)) ** 2)
        factor, failed = try_cholesky(covariance.lerp(covariance.diag().diag(), damping))
        mixture = choose_mixture(first, second, [round_fit(points)], unit)
        return cls((first, second), points.mean(0), unit.diag() if failed else factor, mixture)

    def whiten(self, points: Tensor) -> Tensor:
        offsets = points - self.centre
        return torch.linalg.solve_triangular(self.factor.T, offsets, upper=True, left=False)


def langevin_draws(outline: Outline, field: Field, count: int) -> tuple[Tensor, Tensor]:
    """Gradient importance sampling: `q = mean_j N(x_j + drift * S g(x_j), width^2 * S)`.

    The `x_j` are earlier draws and `S` is their covariance. Weights use the whole of `q`, and a
    share of the draws comes from a heavy-tailed fit, which keeps their variance finite. Width,
    drift and share are those under which the held-out draws are most likely.
    """
    (build, judge), factor = outline.halves, outline.factor
    dim = len(factor)
    starts = build.resample(min(_MAX_CENTRES, count))
    white, push = outline.whiten(starts), field(starts) @ factor

    def centres(width: float, drift: float) -> Tensor:
        shift = drift * width**2 * push
        # Far out the gradient is huge, and an untamed step would overshoot.
        return white + shift / (shift.norm(dim=1, keepdim=True) / math.sqrt(dim)).clamp(min=1)

    def log_local(points: Tensor, width: float, drift: float) -> Tensor:
        means, parts = centres(width, drift), outline.whiten(points).split(4096)
        kernels = [log_mean_exp(-0.5 * (torch.cdist(part, means) / width) ** 2) for part in parts]
        volume = factor.diagonal().log().sum() + dim * math.log(width * math.sqrt(2 * math.pi))
        return torch.cat(kernels) - volume

    def blend(local: Tensor, safe: Tensor, share: float) -> Tensor:
        return torch.logaddexp(local + math.log1p(-share), safe + math.log(share))

    held_out, scores = judge.resample(_MAX_CENTRES), {}
    safe = outline.mixture.log_prob(held_out)
    for width, drift in itertools.product(_WIDTHS, _DRIFTS):
        local = log_local(held_out, width, drift)
        for share in _SAFE_SHARES:
            scores[width, drift, share] = blend(local, safe, share).mean().item()
    width, drift, share = max(scores, key=scores.__getitem__)

    means = centres(width, drift)[torch.randint(len(starts), (count,), device=starts.device)]
    draws = outline.centre + (means + width * torch.randn_like(means)) @ factor.T
    draws = torch.where(torch.rand_like(draws[:, :1]) < share, outline.mixture.sample(count), draws)
    return draws, blend(log_local(draws, width, drift), outline.mixture.log_prob(draws), share)


def hamiltonian_draws(
    outline: Outline, field: Field, count: int, num_steps: int
) -> tuple[Tensor, Tensor]:
    """Hamiltonian importance sampling: start hot, and cool along a leapfrog trajectory.

    Position and momentum are drawn too wide by a factor `c`. Each of the `L` steps then shrinks
    the momentum by `a = c^(-2 / L)`, so the map has Jacobian `a^(D L)` and the weight is
    `p(x_L) N(m_L) a^(D L) / (q(x_0) r(m_0))`.
    """
    factor, dim = outline.factor, len(outline.factor)
    # The mean of g g^T is the mean curvature, whose largest value limits the step.
    probes = field(outline.halves[0].resample(100)) @ factor
    stiffness = torch.linalg.matrix_norm(probes, 2).item() / math.sqrt(len(probes))
    size = min(math.pi / 2 / num_steps, 0.5 / max(stiffness, 1e-12))
    # Cooling reaches the positions only over a quarter of a period, so a short path starts cooler.
    widening = 1 + min(1.0, size * num_steps) / (2 + dim)
    cooling = widening ** (-2 / num_steps)
    start = outline.mixture.widened(widening)
    position = start.sample(count)
    noise = torch.randn_like(position)
    log_start = start.log_prob(position) - noise.square().sum(1) / 2 - dim * math.log(widening)
    momentum = widening * noise
    for _ in range(num_steps):
        position = position + size / 2 * momentum @ factor.T
        momentum = cooling * (momentum + size * field(position) @ factor)
        position = position + size / 2 * momentum @ factor.T
    log_jacobian = dim * num_steps * math.log(cooling)
    return position, log_start + momentum.square().sum(1) / 2 - log_jacobian
