"""Values, Jacobians and Hessians of a user's function, for a batch of points."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from torchmc._core.box import CHUNK_SIZE, Box

# Batching backward passes saves overhead and costs memory: the most points times passes at once.
_MAX_BATCH = 2**13


class Function:
    """A map from `[B, n]` to `[B, m]`, called in the user's dtype and reported in float64.

    Derivatives come from autograd until it turns out not to reach the input, and from finite
    differences after that. Reading a missing graph as a zero gradient would make every point look
    optimal.
    """

    def __init__(
        self, fn: Callable[[Tensor], Tensor], box: Box, dtype: torch.dtype, *, autograd: bool
    ) -> None:
        self.fn, self.box, self.dtype, self.autograd = fn, box, dtype, autograd
        self.eps = torch.finfo(dtype).eps
        self.num_evaluations = 0

    def _call(self, x: Tensor) -> Tensor:
        self.num_evaluations += len(x)
        out = self.fn(x.to(self.dtype, copy=True))
        if out.is_floating_point():
            self.eps = max(self.eps, torch.finfo(out.dtype).eps)
        return out.reshape(len(x), out.shape[1:].numel()).double()

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([self._call(chunk) for chunk in x.split(CHUNK_SIZE)])

    def linearize(self, x: Tensor, step: float | None = None) -> tuple[Tensor, Tensor]:
        """Return values `[B, m]` and the Jacobian `[B, m, n]`; `step` is for finite differences."""
        if self.autograd:
            with torch.enable_grad():
                leaf = x.clone().requires_grad_()
                try:
                    out = self._call(leaf)
                    jacobian = _jacobian(out, leaf)
                except RuntimeError as error:
                    if not _lacks_derivative(error):
                        raise
                    jacobian = None
            if jacobian is not None:
                return out.detach(), jacobian
            self.autograd = False
        out = self(x)
        return out, self._differences(self, x, out, step or self.eps ** (1 / 3))

    def hessian(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return the Hessians `[B, n, n]` of the outputs summed with `weights` `[B, m]`."""
        if self.autograd:
            with torch.enable_grad():
                leaf = x.clone().requires_grad_()
                try:
                    total = (self._call(leaf) * weights).sum()
                    (grad,) = torch.autograd.grad(total, leaf, create_graph=True)
                    hessian = _jacobian(grad, leaf)
                    return x.new_zeros(*x.shape, x.shape[1]) if hessian is None else hessian
                except RuntimeError as error:
                    if not _lacks_derivative(error):
                        raise

        def gradient(points: Tensor) -> Tensor:
            repeated = weights.repeat_interleave(len(points) // len(x), 0)
            return (repeated[..., None] * self.linearize(points)[1]).sum(1)

        return self._differences(gradient, x, gradient(x), self.eps**0.25)

    def _differences(
        self, fn: Callable[[Tensor], Tensor], x: Tensor, centre: Tensor, step: float
    ) -> Tensor:
        """Differentiate the parabola through three points, all of them within the bounds."""
        lower, upper = self.box.lower, self.box.upper
        h = torch.minimum(step * x.abs().clamp(min=1), (upper - lower) / 4)
        first = torch.where(x + h <= upper, h, -2 * h)
        second = torch.where(x - h >= lower, -h, 2 * h)
        # Rounding the nodes first keeps the offsets exact in float32.
        origin = x.to(self.dtype).double()
        nodes = (x[:, None] + torch.stack([first, second], 1)).to(self.dtype).double()
        columns, index = [], torch.arange(x.shape[1], device=x.device)
        for block in index.split(max(1, 2**18 // x.numel())):
            points = torch.where(block[:, None] == index, nodes[:, :, None], x[:, None, None])
            rise = fn(points.flatten(0, 2)).unflatten(0, points.shape[:3]) - centre[:, None, None]
            a, b = (nodes - origin[:, None])[..., block, None].unbind(1)
            slope = (b * rise[:, 0] / a - a * rise[:, 1] / b) / (b - a)
            columns.append(torch.where(a * b * (b - a) != 0, slope, 0))
        return torch.cat(columns, 1).mT


def _jacobian(out: Tensor, leaf: Tensor) -> Tensor | None:
    """Differentiate each column of `out`, or return None if no graph leads to `leaf`."""
    if not (out.requires_grad and out.shape[1]):
        return None
    # Points do not interact, so one pass gives a row of the Jacobian at all of them.
    pull_back = partial(torch.autograd.grad, out, leaf, retain_graph=True, allow_unused=True)
    seeds = torch.eye(out.shape[1]).to(out)[:, None].expand(-1, len(out), -1)
    passes = min(16, len(seeds), _MAX_BATCH // max(len(out), 1))
    if passes > 2:
        # Not every backward function can be batched; the loop below meets any other error again.
        with suppress(RuntimeError):
            blocks = [pull_back(part, is_grads_batched=True)[0] for part in seeds.split(passes)]
            return None if blocks[0] is None else torch.cat(blocks).transpose(0, 1)
    rows = [pull_back(seed)[0] for seed in seeds]
    return None if rows[0] is None else torch.stack(rows, 1)


def _lacks_derivative(error: RuntimeError) -> bool:
    signs = ("requires grad", "require grad", "derivative for", "differentiate twice")
    return any(sign in str(error) for sign in signs)
