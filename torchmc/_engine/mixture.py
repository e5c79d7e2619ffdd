"""A density to propose from: a mixture of Student t laws, each bent by a triangular map.

A component's map subtracts from each principal coordinate a quadratic in the wider ones, and so
follows a curved ridge (Parno and Marzouk, 2018). It is fitted by one Cholesky factorisation.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Gamma

from torchmc._core.linalg import try_cholesky
from torchmc._core.weights import merge_copies

# The widest axes along which a component can bend, and the sds past which it goes on straight.
_BENT_AXES, _BENT_REACH = 6, 4.0
_MAX_COMPONENTS = 40
_BLOCK = 2**20


class Mixture(NamedTuple):
    """K components. Each takes `x` to a standard t as `(x - centre) @ linear + squares @ bend`.

    Attributes:
        log_shares: `[K]`.
        centres: `[K, D]`.
        linears: `[K, D, D]`.
        axes: `[K, D, R]`, from `x - centre` to the coordinates whose products are the squares.
        bends: `[K, F, D]`, with a first row for a constant.
    """

    log_shares: Tensor
    centres: Tensor
    linears: Tensor
    axes: Tensor
    bends: Tensor

    @property
    def dof(self) -> float:
        """Tails heavier than a Gaussian's, at the same small cost in any dimension."""
        return 2.0 * self.centres.shape[1] + 4

    def latents(self, points: Tensor) -> Tensor:
        """`[K, N, D]`, each point as each component sees it."""
        offsets = points - self.centres[:, None]
        return torch.baddbmm(offsets @ self.linears, _squares(offsets @ self.axes), self.bends)

    def log_joint(self, points: Tensor) -> Tensor:
        """`[K, N]`, the log share plus the log density of each component."""
        dof, dim = self.dof, points.shape[1]
        constant = math.lgamma((dof + dim) / 2) - math.lgamma(dof / 2)
        peaks = self.log_shares + torch.linalg.slogdet(self.linears).logabsdet
        peaks = peaks + constant - dim / 2 * math.log(dof * math.pi)
        parts = points.split(max(64, _BLOCK // self.centres.numel() // 8))
        radii = torch.cat([self.latents(part).square_().sum(2) for part in parts], 1)
        return (peaks[:, None] - (dof + dim) / 2 * (radii / dof).log1p()).nan_to_num(-math.inf)

    def log_prob(self, points: Tensor) -> Tensor:
        return self.log_joint(points).logsumexp(0)

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """For each of `points`, a draw of the component `[N]` that it came from, and its latent."""
        logits = self.log_joint(points)
        members = (logits - torch.empty_like(logits).exponential_().log()).argmax(0)
        latents = torch.empty_like(points)
        for index in members.unique().tolist():
            one = Mixture(*(part[index, None] for part in self))
            latents[members == index] = one.latents(points[members == index])[0]
        return members, latents

    def place(self, members: Tensor, latents: Tensor) -> Tensor:
        """The points `[N, D]` that have `latents` in the components `members` `[N]`."""
        points, inverses = torch.empty_like(latents), torch.linalg.inv(self.linears)
        for index in members.unique().tolist():
            rows = (members == index).nonzero()[:, 0]
            plain, bend = latents[rows] @ inverses[index], self.bends[index] @ inverses[index]
            leading = start = plain @ self.axes[index]
            pull = bend @ self.axes[index]
            for _ in range(pull.shape[1]):  # each pass settles one more axis
                leading = torch.addmm(start, _squares(leading), pull, alpha=-1)
            points[rows] = self.centres[index] + plain - _squares(leading) @ bend
        return points

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Components `[N]` and latents `[N, D]` of independent draws."""
        members = torch.multinomial(self.log_shares.exp(), count, replacement=True)
        noise = torch.randn(
            count, self.centres.shape[1], dtype=torch.float64, device=members.device
        )
        return members, noise / _precisions(self.dof, self.dof + 0 * noise[:, 0]).sqrt()

    def sample(self, count: int) -> Tensor:
        return self.place(*self.draw(count))

    def scaled(self, scales: Tensor) -> "Mixture":
        """The law of `scales * x`, for `scales` `[D]`, or `[K, D]` for each component its own."""
        linears, axes = self.linears / scales[..., None], self.axes / scales[..., None]
        return self._replace(centres=self.centres * scales, linears=linears, axes=axes)

    def widened(self, factor: float) -> "Mixture":
        """With the same ridges, and latents that spread `factor` times as far."""
        return self._replace(linears=self.linears / factor, bends=self.bends / factor)

    def step(self, latents: Tensor, size: float | Tensor) -> Tensor:
        """A Crank-Nicolson step that is reversible for the t law (Kamatani, 2018)."""
        precisions = _precisions(self.dof + latents.shape[1], self.dof + latents.square().sum(1))
        return (1 - size**2) ** 0.5 * latents + size * torch.randn_like(latents) / precisions.sqrt()


def _precisions(shape: float, rates: Tensor) -> Tensor:
    return Gamma(torch.full_like(rates, shape / 2), rates / 2, validate_args=False).sample()[
        :, None
    ]


def _squares(leading: Tensor) -> Tensor:
    """`[..., F]`: a one, and then the products of `[..., R]`, ordered by their later factor."""
    leading = leading.clamp(-_BENT_REACH, _BENT_REACH)
    products = [leading[..., : i + 1] * leading[..., i, None] for i in range(leading.shape[-1])]
    return torch.cat([leading.new_ones(*leading.shape[:-1], 1), *products], -1)


def gaussians(centres: Tensor, precisions: Tensor) -> Mixture:
    """Straight components in equal shares."""
    (count, dim), rank = centres.shape, min(centres.shape[1] - 1, _BENT_AXES)
    sizes, turns = torch.linalg.eigh(precisions)
    roots = turns * sizes.maximum(1e-15 * sizes[:, -1:]).sqrt()[:, None]
    bends = centres.new_zeros(count, 1 + rank * (rank + 1) // 2, dim)
    shares = centres.new_full((count,), -math.log(count))
    return Mixture(shares, centres, roots, roots[..., :rank], bends)


def blend(parts: Sequence[tuple[float, Mixture | None]]) -> Mixture:
    """The mixture of those mixtures that exist, in proportion to their weights."""
    weighted = [
        m._replace(log_shares=m.log_shares + math.log(w)) for w, m in parts if m is not None
    ]
    shares, *rest = (torch.cat(column) for column in zip(*weighted, strict=True))
    return Mixture(shares.log_softmax(0), *rest)


def fit_mixture(start: Mixture, points: Tensor, weights: Tensor, *, split: bool) -> Mixture:
    """Stochastic EM from `start`, which stands if the points are too few.

    Args:
        split: Whether to first halve the components with the most weight, across their widest axes.
    """
    rows, weights = merge_copies(points, weights)
    points, mixture = points[rows], start
    for sweep in range(3 if split else 1):
        logits = mixture.log_joint(points)
        members = (logits - torch.empty_like(logits).exponential_().log()).argmax(0)
        groups = [(members == index).nonzero()[:, 0] for index in members.unique().tolist()]
        groups = sorted(groups, key=len, reverse=True)[:_MAX_COMPONENTS]
        if split and not sweep:
            groups.sort(key=lambda group: -weights[group].square().sum().item())
            for index, group in enumerate(groups[: _MAX_COMPONENTS - len(groups)]):
                if len(group) > 8 * (points.shape[1] + start.bends.shape[1]) + 40:
                    offsets = points[group] - points[group].mean(0)
                    side = offsets @ torch.linalg.eigh(offsets.T @ offsets).eigenvectors[:, -1] > 0
                    groups[index] = group[side]
                    groups.append(group[~side])
        fits = [fit for group in groups if (fit := _component(points[group], weights[group]))]
        if not fits:
            break
        shares, *rest = (torch.stack(column) for column in zip(*fits, strict=True))
        # A small component gets more than its due, so that it can be learned.
        mixture = Mixture((shares / shares.sum() + 0.1 / len(fits)).log().log_softmax(0), *rest)
    return mixture


def _component(points: Tensor, weights: Tensor) -> tuple[Tensor, ...] | None:
    """The mass and the parameters of one component; None if its points are too few."""
    dim, mass = points.shape[1], weights.sum()
    weights, rank = weights / mass, min(dim - 1, _BENT_AXES)
    count = 1 / weights.square().sum().item()
    if not count > 2 * dim + 6:
        return None
    centre = weights @ points
    offsets = points - centre
    sizes, turn = torch.linalg.eigh(offsets.T * weights @ offsets)
    whitening = (turn * sizes.clamp(min=1e-14 * sizes[-1]).rsqrt()).flip(1)
    white = offsets @ whitening
    squares = _squares(white[:, :rank])
    # Each coordinate stands after the squares of those before it, and is regressed on all of them.
    size, index = squares.shape[1], torch.arange(dim, device=points.device)
    places = 1 + index + index.clamp(max=rank) * (index.clamp(max=rank) + 1) // 2
    is_square = torch.ones(size + dim, dtype=torch.bool, device=points.device)
    is_square[places] = False
    columns = points.new_empty(len(points), size + dim)
    columns[:, places], columns[:, is_square] = white, squares
    gram = columns.T * weights @ columns
    # With few points to a coefficient the squares are penalised, and the spread is widened.
    penalty = (2 * len(gram) / count) ** 4
    gram.diagonal()[1:] += 1e-12 + penalty * is_square[1:]
    factor, failed = try_cholesky(gram)
    if failed:
        return None
    eye = torch.eye(len(gram)).to(gram)
    rows = torch.linalg.solve_triangular(factor, eye, upper=False)[places].T
    rows = rows / (1 + (places + 1) / count).to(rows)
    return mass, centre, whitening @ rows[places], whitening[:, :rank], rows[is_square]
