"""The results of calls as a few numbers, on the scale on which the likelihood sees them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._core.weights import systematic
from torchmc.surrogates._emulators.outputs import always_positive

_MAX_RANK = 64
# Principal components are dropped below this many sds of the data's noise, or of the first one.
_NEGLIGIBLE = 1e-3
# Rows that show the principal components, and the likelihood's curvature.
_BASIS_ROWS, _CURVATURE_ROWS = 400, 64


class Encoding(NamedTuple):
    """A warp of each output, and then a PCA.

    Attributes:
        knees: `[M]`. A positive output is regressed in its log above this size, and plainly below
            it, where its relative error no longer matters. Zero for any other output.
        centre: `[M]`.
        scale: `[M]`.
        basis: `[R, M]`, with orthonormal rows.
        least: The sd under which a principal component was dropped.
    """

    knees: Tensor
    centre: Tensor
    scale: Tensor
    basis: Tensor
    least: float = 0.0

    def in_blocks(self, outputs: Tensor, blocks: Tensor) -> tuple["Encoding", list[int]]:
        """With a PCA for each of the `blocks` `[M]` of `outputs`; and how many codes each has."""
        offsets, bases = (_warp(outputs, self.knees) - self.centre) / self.scale, []
        for block in blocks.unique():
            own = _components(offsets[:, blocks == block], self.least)
            bases.append(own.new_zeros(len(own), len(blocks)))
            bases[-1][:, blocks == block] = own
        return self._replace(basis=torch.cat(bases)), [len(basis) for basis in bases]

    def encode(self, outputs: Tensor) -> Tensor:
        """`[N, M]` to `[N, R]`. A gap, which the likelihood does not read, counts as typical."""
        offsets = (_warp(outputs, self.knees) - self.centre) / self.scale
        return offsets.nan_to_num(0.0, 0.0, 0.0) @ self.basis.T

    def encode_slopes(self, outputs: Tensor, slopes: Tensor) -> Tensor:
        """From `slopes` `[N, S, M]` of `outputs` to those `[N, S, R]` of their codes."""
        rates = torch.where(self.knees > 0, 1 / outputs.hypot(self.knees), 1.0) / self.scale
        return slopes * rates.nan_to_num(0.0, 0.0, 0.0)[:, None] @ self.basis.T

    def decode(self, codes: Tensor) -> Tensor:
        """`[N, R]` to `[N, M]`."""
        warped = torch.addmm(self.centre, codes, self.basis * self.scale)
        if not self.knees.any():
            return warped
        grown = warped.clamp(1e-9, 700).exp_()
        return torch.where(self.knees > 0, (grown - 1 / grown).mul_(self.knees / 2), warped)


def _warp(outputs: Tensor, knees: Tensor) -> Tensor:
    return torch.where(knees > 0, (outputs / knees).asinh(), outputs)


def _moments(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean and sd of each column, over its finite entries."""
    shares = weights[:, None] * values.isfinite()
    shares, values = shares / shares.sum(0).clamp(min=1e-300), values.nan_to_num(0.0, 0.0, 0.0)
    mean = (shares * values).sum(0)
    spread = (shares.sqrt() * (values - mean)).norm(dim=0)
    # A column that is constant, but for rounding, must not be blown up to the size of the rest.
    return mean, torch.maximum(spread, 1e-12 * mean.abs()).clamp(1e-150, 1e150)


def encode_values(values: Tensor, weights: Tensor, dim: int) -> Encoding:
    """For log likelihoods `[N, 1]`, which get the spread of a standard normal's log density."""
    mean, spread = _moments(values, weights)
    return Encoding(0 * mean, mean, spread * (2 / dim) ** 0.5, torch.ones_like(mean)[None])


def encode_outputs(
    outputs: Tensor, weights: Tensor, log_likelihood: Callable[[Tensor, Tensor], Tensor] | None
) -> Encoding:
    """For `outputs` `[N, M]`. Under `weights`, their codes have mean 0 and total variance 1.

    Args:
        log_likelihood: From numbers of rows, and outputs for them, to `[n]`. Each output counts in
            units of its curvature. Without it, or where it has none, each counts by its own sd.
    """
    positive, weights = always_positive(outputs), weights / weights.sum()
    some = systematic(weights, _CURVATURE_ROWS)
    typical = outputs[some].nanmedian(0).values.nan_to_num(0.0, 0.0, 0.0)
    spread = (outputs[some] - typical).abs().nanmedian(0).values.nan_to_num(0.0, 0.0, 0.0)
    noise = torch.full_like(typical, torch.inf)
    if log_likelihood is not None:
        steps = torch.where(positive, spread.minimum(outputs[some] / 2), spread)
        noise = curvature(lambda rows: log_likelihood(some, rows), outputs[some], steps).rsqrt()
    knees = torch.where(noise.isfinite(), noise / 3, typical / 100).clamp(min=1e-150) * positive
    warped = _warp(outputs, knees)
    centre, spread = _moments(warped, weights)
    gains = spread * torch.where(positive, typical.hypot(knees), 1.0) / noise
    # An output whose likelihood has no curvature may still decide it, as a bound does.
    # One with gaps is not read at all, and its jumps would spoil the fit of the rest.
    unknown = torch.where(outputs[weights > 0].isfinite().all(0), 0.1 if gains.any() else 1.0, 0.0)
    gains = torch.where(gains > 0, gains, unknown).clamp(1e-6, 1e12)
    scale = spread / gains * gains.norm()
    least = _NEGLIGIBLE / gains.norm().clamp(min=1).item()
    return Encoding(knees, centre, scale, _components((warped - centre) / scale, least), least)


def _components(offsets: Tensor, least: float) -> Tensor:
    """`[R, M]`, the directions in which `offsets` `[N, M]` have an sd of at least `least`."""
    rows = torch.linspace(0, len(offsets) - 1, min(len(offsets), _BASIS_ROWS)).long()
    offsets = offsets[rows.to(offsets.device)].nan_to_num(0.0, 0.0, 0.0)
    offsets /= offsets.norm(dim=1, keepdim=True).clamp(min=1) * len(rows) ** 0.5
    _, sizes, basis = torch.linalg.svd(offsets, full_matrices=False)
    return basis[: int((sizes > least).sum().clamp(1, _MAX_RANK))].clone()


def curvature(log_likelihood: Callable[[Tensor], Tensor], outputs: Tensor, steps: Tensor) -> Tensor:
    """`[M]`, the Hessian's diagonal as Hutchinson (1989) estimates it, by secants of `steps`."""
    steps = steps * torch.randn_like(outputs).sign()
    slopes = []
    for sign in 1, -1:
        with torch.enable_grad():
            moved = (outputs + sign * steps).requires_grad_()
            total = log_likelihood(moved).nan_to_num(0.0, 0.0, 0.0).sum() + 0 * moved.sum()
        slopes.append(torch.autograd.grad(total, moved)[0])
    sizes = ((slopes[0] - slopes[1]) / (2 * steps)).abs().nan_to_num(torch.nan, torch.nan)
    return sizes.where(sizes > 0, torch.nan).nanmedian(0).values.nan_to_num(0.0)
