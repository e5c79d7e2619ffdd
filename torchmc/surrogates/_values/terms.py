"""The families of functions that `ValueRegression` adds up. Each is linear in its coefficients.

All take whitened points `[N, D]`. `add_gradient` runs in the innermost loop of `KernelHMC`, so
`assign` folds the coefficients into matrices that leave it as few operations as possible.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from torchmc._space import sum_last
from torchmc._stateful import Stateful, keys

_EMPTY = torch.empty(0, dtype=torch.float64)


class Term(Stateful):
    _keys = keys("coefficients")
    coefficients: Tensor

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        self._keep(coefficients=_EMPTY, **buffers)

    def features(self, points: Tensor) -> Tensor:
        raise NotImplementedError

    def assign(self, coefficients: Tensor) -> Tensor:
        """Take this term's coefficients from the front, and return the others."""
        size = self.size()
        self.coefficients = coefficients[:size].clone()
        self._fold()
        return coefficients[size:]

    def size(self) -> int:
        raise NotImplementedError

    def cost(self) -> float:
        """Roughly how long `add_gradient` takes on a few points, if a quadratic fit takes 1."""
        return 0.4 + self.size() / 250

    def _fold(self) -> None:
        pass

    def value(self, points: Tensor) -> Tensor:
        return self.features(points) @ self.coefficients

    def add_gradient(self, total: Tensor, points: Tensor) -> Tensor:
        raise NotImplementedError


class Quadratic(Term):
    """`c + b.u + u.H.u / 2`, over the products of coordinates listed in `pairs` `[2, P]`."""

    _keys = keys("pairs slope hessian")
    pairs: Tensor
    slope: Tensor
    hessian: Tensor

    def __init__(self, pairs: Tensor = _EMPTY) -> None:
        super().__init__(pairs=pairs, slope=_EMPTY, hessian=_EMPTY)

    def size(self) -> int:
        return 2 + int(self.pairs.max()) + self.pairs.shape[1]

    def features(self, points: Tensor) -> Tensor:
        # Whole columns are quick to copy, and are the layout that LAPACK wants.
        columns = pad(points, (1, 0), value=1.0).T.contiguous()
        linear = torch.arange(len(columns), device=points.device)
        first, second = torch.cat([torch.stack([0 * linear, linear]), self.pairs + 1], 1)
        return columns.index_select(0, first).mul_(columns.index_select(0, second)).T

    def _fold(self) -> None:
        dim = int(self.pairs.max()) + 1
        self.slope = self.coefficients[1 : 1 + dim]
        upper = self.slope.new_zeros(dim, dim)
        upper[self.pairs[0], self.pairs[1]] = self.coefficients[1 + dim :]
        self.hessian = upper + upper.T

    def value(self, points: Tensor) -> Tensor:
        mean_slope = torch.addmm(self.slope, points, self.hessian, alpha=0.5)
        return sum_last(mean_slope * points) + self.coefficients[0]

    def gradient(self, points: Tensor) -> Tensor:
        return torch.addmm(self.slope, points, self.hessian)


class Bends(Term):
    """`softplus(u.w - b)`: splines along single directions, for skew, heavy tails and kinks."""

    _keys = keys("directions offsets back")
    directions: Tensor
    offsets: Tensor
    back: Tensor

    def __init__(self, directions: Tensor = _EMPTY, offsets: Tensor = _EMPTY) -> None:
        super().__init__(directions=directions, offsets=offsets, back=_EMPTY)

    @classmethod
    def along(cls, directions: Tensor, points: Tensor, num_knots: int) -> "Bends":
        """Place knots at quantiles of `points` along each column of `directions` `[D, K]`."""
        spread = torch.linspace(-2.7, 2.7, num_knots + 2).to(points)
        knots = (points @ directions).quantile(torch.special.ndtr(spread), dim=0)
        sharpness = 4 / (knots[2:] - knots[:-2]).clamp(min=1e-2)
        weights = directions[:, None, :] * sharpness
        return cls(weights.flatten(1), -(knots[1:-1] * sharpness).flatten())

    def size(self) -> int:
        return len(self.offsets)

    def features(self, points: Tensor) -> Tensor:
        return softplus(torch.addmm(self.offsets, points, self.directions), threshold=40)

    def _fold(self) -> None:
        self.back = (self.directions * self.coefficients).T.contiguous()

    def add_gradient(self, total: Tensor, points: Tensor) -> Tensor:
        return total.addmm_(
            torch.addmm(self.offsets, points, self.directions).sigmoid_(), self.back
        )


class Radial(Term):
    """`log(a + |u|^2)` for a few `a`: tails that are heavy in all directions together."""

    _keys = keys("offsets")
    offsets: Tensor

    def __init__(self, offsets: Tensor = _EMPTY) -> None:
        super().__init__(offsets=offsets)

    def size(self) -> int:
        return len(self.offsets)

    def features(self, points: Tensor) -> Tensor:
        return (points.square().sum(1, keepdim=True) + self.offsets).log()

    def add_gradient(self, total: Tensor, points: Tensor) -> Tensor:
        slopes = self.coefficients / (points.square().sum(1, keepdim=True) + self.offsets)
        return total.addcmul_(points, slopes.sum(1, keepdim=True), value=2)


class Polynomial(Term):
    """`(1 + u.G.z)^4` over centres `z`. It follows a curved ridge well beyond the points seen."""

    _keys = keys("directions back")
    directions: Tensor
    back: Tensor

    def __init__(self, centres: Tensor = _EMPTY, metric: Tensor = _EMPTY) -> None:
        super().__init__(directions=metric @ centres.t(), back=_EMPTY)

    def size(self) -> int:
        return self.directions.shape[1]

    def features(self, points: Tensor) -> Tensor:
        return (points @ self.directions).add_(1.0).square_().square_()

    def _fold(self) -> None:
        self.back = 4 * (self.directions * self.coefficients).T.contiguous()

    def add_gradient(self, total: Tensor, points: Tensor) -> Tensor:
        return total.addmm_((points @ self.directions).add_(1.0).pow_(3), self.back)


class Gaussian(Term):
    """`exp(-(u - z).G.(u - z) / 2)` over centres `z`."""

    _keys = keys("metric directions offsets back")
    metric: Tensor
    directions: Tensor
    offsets: Tensor
    back: Tensor

    def __init__(self, centres: Tensor = _EMPTY, metric: Tensor = _EMPTY) -> None:
        directions = metric @ centres.t()
        offsets = -0.5 * (directions * centres.t()).sum(0)
        super().__init__(metric=metric, directions=directions, offsets=offsets, back=_EMPTY)

    def size(self) -> int:
        return len(self.offsets)

    def _bumps(self, points: Tensor) -> tuple[Tensor, Tensor]:
        mapped = points @ self.metric
        exponent = torch.addmm(self.offsets, points, self.directions)
        return exponent.sub_((mapped * points).sum(1, keepdim=True), alpha=0.5).exp_(), mapped

    def features(self, points: Tensor) -> Tensor:
        return self._bumps(points)[0]

    def _fold(self) -> None:
        self.back = (self.directions * self.coefficients).T.contiguous()

    def add_gradient(self, total: Tensor, points: Tensor) -> Tensor:
        bumps, mapped = self._bumps(points)
        total.addmm_(bumps, self.back)
        return total.addcmul_(mapped, (bumps @ self.coefficients).unsqueeze_(1), value=-1)
