"""Gaussian process regression of many outputs, with one covariance and one factorisation."""

import math
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from torchmc._core.linalg import try_cholesky

# The fewest and the most rows and steps for tuning the covariance. The cost is cubic in the rows,
# and the metric has D * D entries. Under half of the rows miss the detail that all would resolve.
_TUNING_ROWS, _TUNING_STEPS = (280, 760), (20, 60)
# Outputs of one model are far from independent, so they count as no more than this many.
INDEPENDENT_OUTPUTS = 8
# Relative to a row's prior variance. It keeps the factorisation stable in float64.
JITTER = 1e-11
# Entries of the cross-covariance held at once, few enough to stay in a CPU's cache.
_CPU_BLOCK, _GPU_BLOCK = 2**17, 2**26


class Process(NamedTuple):
    """The posterior mean of a process: a quadratic plus a rational quadratic term.

    Attributes:
        metric: `[D, D]`, from inputs to the units in which correlation decays.
        anchors: `[N, D]`, the training inputs in those units.
        loads: `[N, M]`, the weight of each anchor.
        polynomial: `[D + 1, D + 1, M]`, a quadratic form in the inputs and a leading one.
    """

    metric: Tensor
    anchors: Tensor
    loads: Tensor
    polynomial: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        """Predict `[N, M]` at `inputs` `[N, D]`. Autograd gives the derivatives."""
        return self.predict(inputs)[0]

    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and the distance `[N]` to the nearest anchor."""
        block = block_size(inputs)
        right = _padded(self.anchors, right=True).T.contiguous()
        local, nearest = [], []
        for part in _padded(inputs @ self.metric).split(max(64, block // len(self.anchors))):
            spans = part @ right
            local.append(spans.pow(-2) @ self.loads)
            nearest.append(spans.detach().amin(1))
        trend = [
            (part[:, None] @ (part @ self.polynomial.flatten(1)).unflatten(1, (part.shape[1], -1)))
            for part in with_ones(inputs).split(max(64, 8 * block // self.polynomial[0].numel()))
        ]
        return torch.cat(local) + torch.cat(trend)[:, 0], (torch.cat(nearest) - 1).relu().sqrt()

    def linearised(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction `[N, M]` and its Jacobian `[N, D, M]`, at a tenth of autograd's cost."""
        scaled, ones = inputs @ self.metric, with_ones(inputs)
        closeness = closeness_to(scaled, self.anchors)
        squares = closeness.square()
        moments = (
            with_ones(self.anchors @ self.metric.T)[..., None] * self.loads[:, None]
        ).flatten(1)
        pulls = (closeness.mul_(squares) @ moments).view(*ones.shape, -1)
        local = pulls[:, 1:] - (scaled @ self.metric.T)[..., None] * pulls[:, :1]
        both = self.polynomial + self.polynomial.transpose(0, 1)
        trend = (ones @ both.flatten(1)).view_as(pulls)
        return squares @ self.loads + (ones[:, None] @ trend)[:, 0] / 2, 4 * local + trend[:, 1:]


class Fit(NamedTuple):
    """A process with what its errors are known by. Variances are in units of its amplitude.

    Attributes:
        residuals: `[N, M]`, of each training row when it is left out.
        variances: `[N]`, that the process expects of those.
        inputs: `[N, D]`, the training inputs.
        factor: `[N, N]`, the Cholesky factor of their covariance.
        sizes: The variances of the linear term, the quadratic term, the noise and the slack.
    """

    process: Process
    residuals: Tensor
    variances: Tensor
    inputs: Tensor
    factor: Tensor
    sizes: Tensor

    def variance(self, inputs: Tensor) -> Tensor:
        """The predictive variance `[n]` at `inputs` `[n, D]`, with the noise."""
        (linear, square, noise, _), dim = self.sizes, inputs.shape[1]
        spans = _padded(self.process.anchors) @ _padded(inputs @ self.process.metric, right=True).T
        inner, own = self.inputs @ inputs.T / dim, inputs.square().sum(1) / dim
        across = spans.pow(-2) + linear * (1 + inner) + square * inner.square()
        explained = torch.linalg.solve_triangular(self.factor, across, upper=False).square().sum(0)
        prior = 1 + linear * (1 + own) + square * own.square()
        return (prior - explained).clamp(min=0) + JITTER * prior + noise


def fit_process(
    inputs: Tensor, targets: Tensor, slack: Tensor, *, most_rows: int = _TUNING_ROWS[1]
) -> Fit:
    """Fit to `targets` `[N, M]`, centred and on one scale, at roughly whitened `inputs` `[N, D]`.

    The metric, the size of each term and the noise maximise the marginal likelihood.

    Args:
        slack: `[N]`, zero for a row that matters, and larger for one that may be fitted loosely.
        most_rows: On which to tune.
    """
    count, dim = inputs.shape
    size = min(count, max(_TUNING_ROWS[0] + dim**2, count // 2), most_rows)
    rows = torch.linspace(0, count - 1, size, device=inputs.device).round().long()
    settings = _tune(inputs[rows], targets[rows], slack[rows])
    metric, sizes = (part.to(inputs.device) for part in _unpack(settings, dim))
    scaled = inputs @ metric
    covariance = _covariance(closeness_to(scaled, scaled), _inner(inputs), slack, sizes)
    factor = steady_cholesky(covariance.T)
    loads = torch.cholesky_solve(targets, factor)
    variances = 1 / torch.cholesky_inverse(factor).diagonal()
    padded = with_ones(inputs)
    gains = torch.empty(dim + 1, dim + 1, dtype=inputs.dtype, device=inputs.device)
    gains[1:, 1:], gains[0, 1:], gains[1:, 0] = sizes[1] / dim**2, sizes[0] / dim, 0.0
    gains[0, 0] = sizes[0]
    moments = (padded.T[:, None] * padded.T) @ loads
    process = Process(metric, scaled, loads, gains[..., None] * moments)
    return Fit(process, loads * variances[:, None], variances, inputs, factor, sizes)


def steady_cholesky(covariance: Tensor) -> Tensor:
    """The factor, after adding to the diagonal of `covariance` as much as that needs."""
    factor, failed = try_cholesky(covariance)
    jitter = JITTER
    while failed and jitter < 1:
        jitter *= 100
        covariance.diagonal().mul_(1 + jitter)
        factor, failed = try_cholesky(covariance)
    return factor


def block_size(inputs: Tensor) -> int:
    return _CPU_BLOCK if inputs.device.type == "cpu" else _GPU_BLOCK


def with_ones(inputs: Tensor) -> Tensor:
    return torch.cat([torch.ones_like(inputs[:, :1]), inputs], 1)


def _padded(points: Tensor, *, right: bool = False) -> Tensor:
    """Rows such that a left one times a right one is one plus their squared distance."""
    norms = points.square().sum(1, keepdim=True)
    if right:
        return torch.cat([-2 * points, torch.ones_like(norms), 1 + norms], 1)
    return torch.cat([points, norms, torch.ones_like(norms)], 1)


def _unpack(settings: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The metric, and the variances of the linear term, the quadratic, noise and slack."""
    shear = settings[5 + dim :].view(dim, dim)
    lengths = (settings[4] + settings[5 : 5 + dim]).clamp(-12, 6).exp() / math.sqrt(16 * dim)
    eye = torch.eye(dim, dtype=settings.dtype, device=settings.device)
    start = settings.new_tensor([0.0, -2.0, -10.0, -6.0])
    return (eye + shear) * lengths, (start + 3 * settings[:4]).clamp(-28, 14).exp()


def _inner(inputs: Tensor) -> Tensor:
    """`[N, N]`: one plus this is the linear term's covariance, and its square the quadratic's."""
    return inputs @ (inputs.T / inputs.shape[1])


def closeness_to(scaled: Tensor, anchors: Tensor) -> Tensor:
    """`[n, N]`, the root of the rational quadratic term."""
    return (_padded(scaled) @ _padded(anchors, right=True).T).reciprocal_()


def _covariance(closeness: Tensor, inner: Tensor, slack: Tensor, sizes: Tensor) -> Tensor:
    total = torch.addcmul(sizes[0], sizes[1], inner).mul_(inner).add_(sizes[0])
    total.addcmul_(closeness, closeness)
    total.diagonal().mul_(1 + JITTER).add_(sizes[2] + sizes[3] * slack.square())
    return total


def _misfit(
    inputs: Tensor, targets: Tensor, slack: Tensor, inner: Tensor, metric_and_sizes: Tensor
) -> Tensor | None:
    """The negative log marginal likelihood per row, and then its gradient; None if singular."""
    (count, dim), sizes = inputs.shape, metric_and_sizes[-4:]
    scaled = inputs @ metric_and_sizes[:-4].view(dim, dim)
    closeness = closeness_to(scaled, scaled)
    # The transpose is the same matrix, in the layout that LAPACK wants.
    factor, failed = try_cholesky(_covariance(closeness, inner, slack, sizes).T)
    if failed:
        return None
    loads = torch.cholesky_solve(targets, factor)
    squares = (loads * targets).sum() + 1e-30
    value = squares.log() / 2 + factor.diagonal().log().mean()
    slope = torch.cholesky_inverse(factor).T
    slope.addmm_(loads / squares, loads.T, beta=0.5 / count, alpha=-0.5)
    pulls = closeness.pow_(3).mul_(slope)
    by_metric = 8 * inputs.T @ (pulls @ scaled - pulls.sum(1, keepdim=True) * scaled)
    by_noise, constant = [slope.trace(), slope.diagonal() @ slack.square()], slope.sum()
    by_trend = [constant + slope.mul_(inner).sum(), slope.mul_(inner).sum()]
    return torch.cat([value[None], by_metric.flatten(), torch.stack(by_trend + by_noise)])


def _tune(inputs: Tensor, targets: Tensor, slack: Tensor) -> Tensor:
    """The best settings. They stay on the host, where the optimiser's small steps are cheap."""
    (count, dim), worth = inputs.shape, min(targets.shape[1], INDEPENDENT_OUTPUTS)
    # A weak prior: sizes may change by orders of magnitude, and the metric may turn a little.
    stiffness = torch.full((5 + dim + dim**2,), 4.0 * dim, dtype=torch.float64, device="cpu")
    stiffness[:5], stiffness[5 : 5 + dim] = 0.2, 1.0
    least, inner = 1e6, _inner(inputs)

    def loss(trial: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal least
        settings = torch.tensor(trial, device="cpu", requires_grad=True)
        with torch.enable_grad():
            unpacked = torch.cat([part.flatten() for part in _unpack(settings, dim)])
        found = _misfit(inputs, targets, slack, inner, unpacked.detach().to(inputs))
        if found is None or not found.isfinite().all():
            return least + 10, 0 * trial
        found, penalty = found.cpu().double(), stiffness * settings.detach() / (worth * count)
        slope = torch.autograd.grad(unpacked, settings, found[1:])[0] + penalty
        least = min(least, value := (found[0] + penalty @ settings.detach() / 2).item())
        return value, slope.numpy()

    steps = min(_TUNING_STEPS[0] + dim**2 // 10, _TUNING_STEPS[1])
    limits = {"maxiter": steps, "maxfun": steps + steps // 4, "ftol": 1e-4}
    start = np.zeros(len(stiffness))
    best = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=limits).x
    return torch.from_numpy(best).to(inputs.dtype)
