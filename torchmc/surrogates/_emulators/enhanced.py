"""A Gaussian process that also learns from slopes (Morris, Mitchell and Ylvisaker, 1993).

Its covariance is that of `process.py`. The metric is diagonal along the directions in which the
slopes vary, so only one length for each is left to tune.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._core.linalg import try_cholesky
from torchmc.surrogates._emulators.process import (
    INDEPENDENT_OUTPUTS,
    JITTER,
    Process,
    block_size,
    closeness_to,
    steady_cholesky,
    with_ones,
)

# The covariance is tuned on so many values and so many slopes, for at most so many steps.
_TUNING_VALUES, _TUNING_SLOPES, _TUNING_STEPS = 150, 450, 14
# The log variances from which tuning starts: see `Covariance.sizes`.
_FIRST_SIZES = 0.0, -2.0, -10.0, -6.0, -10.0


class Covariance(NamedTuple):
    """Between the values at N inputs, and then the slopes at the first K of them.

    Attributes:
        lengths: `[D]`, the rates at which correlation decays.
        sizes: The variances of the linear term, the quadratic term, the noise of values, the slack
            and the noise of slopes.
    """

    lengths: Tensor
    sizes: Tensor

    @property
    def weights(self) -> Tensor:
        """`[D]`, of the inner product whose square is the quadratic term."""
        return self.lengths.square() / self.lengths.square().sum() * self.sizes[1].sqrt()

    def across(self, others: Tensor, inputs: Tensor, count: int) -> Tensor:
        """`[n, N + K D]`, with the values at `others`, for K = `count`."""
        lengths, linear, dim = self.lengths, self.sizes[0], inputs.shape[1]
        closeness = closeness_to(others * lengths, inputs * lengths)
        weighted = others * self.weights
        inner = weighted @ inputs.T
        values = closeness.square() + linear * (1 + others @ inputs.T / dim) + inner.square()
        gaps = (others[:, None] - inputs[:count]) * lengths.square()
        slopes = 4 * closeness[:, :count, None] ** 3 * gaps + (linear / dim * others)[:, None]
        slopes = torch.addcmul(slopes, 2 * inner[:, :count, None], weighted[:, None])
        return torch.cat([values, slopes.flatten(1)], 1)

    def matrix(self, inputs: Tensor, count: int, slack: Tensor) -> Tensor:
        """`[N + K D, N + K D]`, with the noise."""
        (linear, _, noise, loose, rough), lengths = self.sizes, self.lengths
        some, dim = inputs[:count], inputs.shape[1]
        closeness, weighted = closeness_to(some * lengths, some * lengths), some * self.weights
        gaps = (some[:, None] - some) * lengths.square()
        # Of slope a at row i with slope b at row j, as `[i, j, a, b]`: two outer products, and a
        # diagonal.
        left = torch.stack([-24 * closeness[..., None] ** 4 * gaps, 2 * weighted + 0 * gaps], 3)
        both = left @ torch.stack([gaps, weighted[:, None] + 0 * gaps], 2)
        own = 4 * closeness[..., None] ** 3 * lengths.square() + linear / dim
        both = both + (own + 2 * (weighted @ some.T)[..., None] * self.weights).diag_embed()
        top = self.across(inputs, inputs, count)
        lower = [top[:, len(inputs) :].T, both.transpose(1, 2).reshape(count * dim, -1)]
        total, spare = torch.cat([top, torch.cat(lower, 1)]), loose * slack.square()
        noises = torch.cat([noise + spare, (rough + spare[:count]).repeat_interleave(dim)])
        total.diagonal().add_(noises + JITTER * total.diagonal().detach())
        return total


class EnhancedProcess:
    """Fitted to `targets` `[N, M]` at `inputs` `[N, D]`, and `slopes` `[K, D, M]` at the first K.

    Args:
        slack: As for `fit_process`.

    Attributes:
        residuals: `[N, M]`, of each row when it is left out, with its slopes.
        variances: `[N]`, that the process expects of those.
    """

    def __init__(self, inputs: Tensor, targets: Tensor, slack: Tensor, slopes: Tensor) -> None:
        (count, dim, _), size = slopes.shape, len(inputs)
        self._turn, first = _bending(slopes, slack[:count])
        inputs, slopes = inputs @ self._turn, self._turn.T @ slopes
        self._covariance = covariance = _tune(inputs, targets, slack, slopes, first)
        self._inputs, self._count = inputs, count
        self._factor = steady_cholesky(covariance.matrix(inputs, count, slack).T)
        loads = torch.cholesky_solve(torch.cat([targets, slopes.flatten(0, 1)]), self._factor)
        self._leave_out(loads)

        loads, pulls, some = loads[:size], loads[size:].view_as(slopes), inputs[:count]
        (linear, *_), lengths, weights = covariance.sizes, covariance.lengths, covariance.weights
        square = (inputs.T[:, None] * inputs.T) @ loads + 2 * torch.tensordot(some.T, pulls, 1)
        polynomial = pad(square * (weights[:, None] * weights)[..., None], (0, 0, 1, 0, 1, 0))
        polynomial[0, 0] = linear * loads.sum(0)
        polynomial[0, 1:] = linear / dim * (inputs.T @ loads + pulls.sum(0))
        self._process = Process(lengths.diag(), inputs * lengths, loads, polynomial)
        # For each anchor, the affine function that its cubed closeness multiplies.
        pulls = 4 * pulls * lengths.square()[:, None]
        self._tilts = torch.cat([-some[:, None] @ pulls, pulls], 1)

    def _leave_out(self, loads: Tensor) -> None:
        (size, dim), count = self._inputs.shape, self._count
        inverse = torch.cholesky_inverse(self._factor)
        self.variances = 1 / inverse.diagonal()[:size]
        self.residuals = loads[:size] * self.variances[:, None]
        every = torch.arange(len(loads), device=loads.device)
        blocks = torch.cat([every[:count, None], every[size:].view(count, dim)], 1)
        first = torch.linalg.inv_ex(inverse[blocks[..., None], blocks[:, None]]).inverse[:, :1]
        self.variances[:count] = first[:, 0, 0].abs()
        self.residuals[:count] = (first @ loads[blocks])[:, 0]

    def _closeness(self, turned: Tensor) -> Tensor:
        return closeness_to(turned * self._covariance.lengths, self._process.anchors[: self._count])

    def mean(self, inputs: Tensor) -> Tensor:
        """`[n, M]`. Autograd gives the derivatives."""
        turned, tilted = inputs @ self._turn, []
        for part in turned.split(max(64, 8 * block_size(inputs) // self._tilts[0].numel())):
            affine = self._closeness(part).pow(3) @ self._tilts.flatten(1)
            tilted.append(with_ones(part)[:, None] @ affine.unflatten(1, self._tilts.shape[1:]))
        return self._process(turned) + torch.cat(tilted)[:, 0]

    def linearised(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean `[n, M]` and its Jacobian `[n, D, M]`."""
        turned = inputs @ self._turn
        (mean, slopes), closeness = self._process.linearised(turned), self._closeness(turned)
        terms = torch.tensordot(with_ones(turned), self._tilts.transpose(0, 1), 1)
        gaps = (turned[:, None] - self._inputs[: self._count]) * self._covariance.lengths.square()
        slopes = slopes + torch.tensordot(closeness**3, self._tilts[:, 1:], 1)
        slopes = slopes - 6 * (closeness[..., None] ** 4 * gaps).mT @ terms
        return mean + (closeness[:, None] ** 3 @ terms)[:, 0], self._turn @ slopes

    def variance(self, inputs: Tensor) -> Tensor:
        """`[n]`, in units of the amplitude, with the noise."""
        turned, covariance = inputs @ self._turn, self._covariance
        across = covariance.across(turned, self._inputs, self._count).T
        explained = torch.linalg.solve_triangular(self._factor, across, upper=False).square().sum(0)
        linear, _, noise, *_ = covariance.sizes
        squares = turned.square()
        prior = 1 + linear * (1 + squares.mean(1)) + (squares @ covariance.weights).square()
        return (prior - explained).clamp(min=0) + JITTER * prior + noise


def _bending(slopes: Tensor, slack: Tensor) -> tuple[Tensor, Tensor]:
    """The axes `[D, D]` along which `slopes` vary, and a first log length `[D]` for each."""
    weights = (1 + slack[:, None, None]) ** -2
    offsets = (slopes - (weights * slopes).sum(0) / weights.sum()) * weights
    offsets = offsets.transpose(0, 1).flatten(1)
    sizes, turn = torch.linalg.eigh(offsets @ offsets.T)
    # A ridge's slopes vary as the square of its rate.
    lengths = (sizes / sizes[-1].clamp(min=1e-300)).clamp(min=1e-10) ** 0.25
    return turn, (lengths / lengths.norm() / 4).log()


def _tune(
    inputs: Tensor, targets: Tensor, slack: Tensor, slopes: Tensor, first: Tensor
) -> Covariance:
    """That of the highest marginal likelihood, under a weak prior about the `first` log lengths."""
    dim, count = inputs.shape[1], min(len(slopes), _TUNING_SLOPES // inputs.shape[1])
    rest = slice(count, None, math.ceil(len(inputs) / _TUNING_VALUES))
    inputs, targets, slack = (torch.cat([x[:count], x[rest]]) for x in (inputs, targets, slack))
    targets = torch.cat([targets, slopes[:count].flatten(0, 1)])
    stiffness = torch.cat([first.new_full((6,), 0.2), torch.ones_like(first)])
    stiffness /= min(targets.shape[1], INDEPENDENT_OUTPUTS) * len(targets)
    least = 1e6

    def unpack(settings: Tensor) -> Covariance:
        sizes = (first.new_tensor(_FIRST_SIZES) + 3 * settings[:5]).clamp(-28, 14)
        return Covariance((first + settings[5] + settings[6:]).clamp(-12, 6).exp(), sizes.exp())

    def loss(trial: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal least
        settings = first.new_tensor(trial).requires_grad_()
        with torch.enable_grad():
            matrix = unpack(settings).matrix(inputs, count, slack)
        factor, failed = try_cholesky(matrix.detach().T)
        if failed:
            return least + 10, 0 * trial
        loads, penalty = torch.cholesky_solve(targets, factor), stiffness * settings.detach()
        squares = (loads * targets).sum() + 1e-30
        value = squares.log() / 2 + factor.diagonal().log().mean() + penalty @ settings.detach() / 2
        by_matrix = torch.cholesky_inverse(factor).T
        by_matrix.addmm_(loads / squares, loads.T, beta=0.5 / len(targets), alpha=-0.5)
        slope = torch.autograd.grad(matrix, settings, by_matrix)[0] + penalty
        if not (value + slope.sum()).isfinite():
            return least + 10, 0 * trial
        least = min(least, value.item())
        return value.item(), slope.numpy(force=True)

    limits = {"maxiter": _TUNING_STEPS, "maxfun": _TUNING_STEPS + 4, "ftol": 1e-3}
    best = scipy.optimize.minimize(
        loss, np.zeros(6 + dim), jac=True, method="L-BFGS-B", options=limits
    )
    return unpack(first.new_tensor(best.x))
