"""Fitting a transport map, and ridge functions of its latents, to values of a log density.

The model is `log|J(x)| - |z|^2 / 2 + g(z)` at `z = T(x)`. Unlike maximum likelihood, regression
needs no draws, and its error is that of the values, not of a sample. With some hundreds of weights,
Levenberg-Marquardt reaches in tens of steps what gradient descent does not in thousands.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from torchmc._core.linalg import try_cholesky
from torchmc._spaces.space import sum_last
from torchmc.surrogates._values.cloud import GOOD_ENOUGH, relevance
from torchmc.surrogates._values.ridges import Ridges, gram
from torchmc.surrogates._values.transport import Affine, Layers, affine, masks

# A step takes a time that grows as the square of the weights, and the linear map alone has D^2.
_MOST_WEIGHTS = 1500
# Up to this many dimensions every coordinate acts on all later ones. Beyond, ever fewer do.
FULL_RANK = 12
# Training stops when two steps in a row lower the loss by less than this share.
_LEAST_GAIN = 0.01
_STEPS, _TRIES = 14, 6


class Network(NamedTuple):
    """The map's `layers`, and the `units` `[D + 1, U]` and `gains` `[U + 1, 1]` of the ridges."""

    layers: Layers
    units: Tensor
    gains: Tensor

    def __call__(self, points: Tensor, affine: Affine = affine) -> Tensor:
        latents, log_volume = self.layers.forward(points, affine)
        ridges = affine(softplus(affine(latents, self.units)), self.gains)[:, 0]
        return log_volume + ridges - sum_last(latents.square()) / 2

    @classmethod
    def of(cls, layers: Layers, ridges: Ridges) -> "Network":
        units = torch.cat([ridges.directions, ridges.offsets[None]])
        return cls(layers, units, torch.cat([ridges.gains, ridges.constant[None]])[:, None])

    def ridges(self) -> Ridges:
        """The log density of the latents, less that of the linear map's volume."""
        units, gains = self.units.double(), self.gains[:, 0].double()
        eye = torch.eye(len(units) - 1).to(units)
        return Ridges(gains[-1], 0 * eye[0], -eye, units[:-1], units[-1], gains[:-1])

    def matrices(self) -> list[Tensor]:
        return [*self.layers, self.units, self.gains]


class Lesson(NamedTuple):
    """What to train on, in float32.

    Attributes:
        points: `[N, D]`, whitened.
        targets: `[N]`, their log densities.
        heights: `[N]`, how far each is above the typical level, which with `unit` gives its weight.
    """

    points: Tensor
    targets: Tensor
    heights: Tensor
    unit: float

    def weighed(self, fitted: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted residuals, and how fast they fall as `fitted` rises.

        Where the fit is too high its own weight counts: mass that it invents draws proposals,
        however deep the real value lies.
        """
        residuals = (self.targets - fitted).nan_to_num(1e3, 1e3, -1e3).clamp(max=1e3)
        higher = self.heights - residuals.clamp(max=0)
        roots, excess = (
            relevance(higher, self.unit),
            self._squashed(higher) - self._squashed(self.heights),
        )
        return (roots * residuals.relu() - excess).clamp(min=-1e3), roots

    def _squashed(self, heights: Tensor) -> Tensor:
        """The integral of `relevance`."""
        return heights.relu() + self.unit * (heights.clamp(max=0) / self.unit).atan()


def _network(matrices: list[Tensor]) -> Network:
    return Network(Layers(*matrices[:-2]), *matrices[-2:])


def free_weights(dim: int, most_units: int, device: torch.device) -> Network | None:
    """The masks of the network that suits `dim`; None if even a small one is too large."""
    rank = max(1, min(dim - 1, FULL_RANK**3 // dim**2))
    layers = masks(dim, rank, max(2 * rank + 2, 20 * (dim <= FULL_RANK)), device)
    room = (_MOST_WEIGHTS - sum(int(mask.sum()) for mask in layers)) // (dim + 2)
    if (count := min(FULL_RANK, most_units, room)) < 1:
        return None
    return Network(
        layers, *(layers.linear.new_ones(shape) for shape in [(dim + 1, count), (count + 1, 1)])
    )


def untrained(free: Network, linear: Tensor) -> Network:
    """A standard normal density, after the map `linear` `[D, D]`."""
    hidden, units = (
        torch.randn_like(mask, dtype=torch.float32) * mask
        for mask in (free.layers.hidden, free.units)
    )
    hidden[:-1] /= free.layers.hidden[:-1].sum(0).sqrt()
    units[:-1] /= math.sqrt(len(linear))
    head, shapes, gains = (0 * mask.float() for mask in (*free.layers[2:], free.gains))
    shapes[0, -1], gains[-1] = 0.3, len(linear) / 2  # at zero, the first would have no gradient
    return Network(Layers(pad(linear.float(), (0, 0, 0, 1)), hidden, head, shapes), units, gains)


def train(start: Network, free: Network, lesson: Lesson) -> Network:
    """Levenberg-Marquardt with geodesic acceleration (Transtrum and Sethna, 2012), in float32."""
    problem, typical = _Problem(free, lesson), lesson.heights > -lesson.unit
    theta, damping, idle = problem.flat(start), 1e-2, 0
    misses = (lesson.targets - problem.network(theta)(lesson.points))[typical]
    theta[-1] += misses.nanmedian().nan_to_num(0.0, 0.0, 0.0)
    for _ in range(_STEPS):
        residuals, rows = problem.linearised(theta)
        scale = 3 * residuals[typical].abs().median().item() + 1e-5
        trust, decay = _trust(residuals / scale), problem.decays * (scale / 2) ** 2
        square = gram(rows.mul_(trust)).double()
        pull = (rows @ (residuals * trust) - decay * theta).double()
        before = _loss(residuals, scale) + decay @ theta.square()
        for _ in range(_TRIES):
            ridge = decay + damping * len(residuals) + 2e-6 * square.diagonal()
            factor, failed = try_cholesky((square + ridge.diag()).T)
            step = torch.cholesky_solve(pull[:, None], factor)[:, 0].float()
            # The second derivative along the step, from a point a third of the way.
            bends = 6 * (
                3 * (residuals - problem.residuals(theta + step / 3)) * trust - step @ rows
            )
            turn = torch.cholesky_solve((rows @ bends).double()[:, None], factor)[:, 0].float() / 2
            trial = theta + step - (turn if turn.norm() < step.norm() else 0)
            after = _loss(problem.residuals(trial), scale) + decay @ trial.square()
            if not failed and after < before:
                theta, damping = trial, damping / 4
                break
            damping *= 5
        idle = 0 if before - after > min(_LEAST_GAIN * before.item(), 10 * scale**2) else idle + 1
        if idle > 1 or residuals.abs().mean() < GOOD_ENOUGH / 4:
            break
    return problem.network(theta)


def _loss(residuals: Tensor, scale: float) -> Tensor:
    """Squares up to `scale`. Beyond, a fit that is too low counts for more: it holds chains."""
    squares = (residuals / scale).square()
    losses = torch.where(residuals > 0, 2 * ((1 + squares).sqrt() - 1), squares.log1p())
    return scale**2 * losses.sum()


def _trust(residuals: Tensor) -> Tensor:
    """The roots of the weights with which least squares descends `_loss`."""
    roots = (1 + residuals.square()).rsqrt()
    return roots.sqrt().where(residuals > 0, roots)


class _Problem:
    """Weighted residuals as a function of one vector, which holds the weights that are free.

    Attributes:
        decays: The precision of each weight's prior: 1, but none on the linear map and the level.
    """

    def __init__(self, free: Network, lesson: Lesson) -> None:
        self._lesson, self._masks = lesson, free.matrices()
        self._places = [mask.nonzero().T for mask in self._masks]
        self._sizes = [places.shape[1] for places in self._places]
        self.decays = lesson.points.new_ones(sum(self._sizes))
        self.decays[: self._sizes[0]] = self.decays[-1] = 0

    def flat(self, network: Network) -> Tensor:
        return torch.cat(
            [m[mask].float() for m, mask in zip(network.matrices(), self._masks, strict=True)]
        )

    def network(self, theta: Tensor) -> Network:
        parts = zip(self._masks, theta.split(self._sizes), strict=True)
        return _network(
            [theta.new_zeros(mask.shape).masked_scatter_(mask, part) for mask, part in parts]
        )

    def residuals(self, theta: Tensor) -> Tensor:
        return self._lesson.weighed(self.network(theta)(self._lesson.points))[0]

    def linearised(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The residuals `[N]`, and the weighted fit's Jacobian `[P, N]`.

        For each point, the slope by a matrix is its input times the slope by its output.
        """
        inputs, outputs = [], []

        def recording(seen: Tensor, matrix: Tensor) -> Tensor:
            inputs.append(pad(seen.detach(), (0, 1), value=1.0).T.contiguous())
            outputs.append(affine(seen, matrix).expand(len(seen), -1).clone().requires_grad_())
            return outputs[-1]

        with torch.enable_grad():
            fitted = self.network(theta)(self._lesson.points, recording)
            residuals, roots = self._lesson.weighed(fitted.detach())
            slopes = torch.autograd.grad(fitted, outputs, roots)
        rows = theta.new_empty(len(theta), len(fitted))
        for block, seen, slope, places in zip(
            rows.split(self._sizes), inputs, slopes, self._places, strict=True
        ):
            seen, slope = (x.nan_to_num(0.0, 0.0, 0.0) for x in (seen, slope.T.contiguous()))
            torch.index_select(seen, 0, places[0], out=block).mul_(slope.index_select(0, places[1]))
        return residuals, rows
