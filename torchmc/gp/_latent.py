"""A Gaussian approximation to the posterior of the latent function, and what it gives.

Latents are multiplied by their labels throughout, so every likelihood term is F(f_i) and the
labels appear only in the signs of the prior covariance K.
"""

import math

import torch
from torch import Tensor

from torchmc._core.linalg import try_cholesky
from torchmc.gp._links import Link

# Any precision gives an unbiased estimate, and a positive one can be divided by.
_MIN_PRECISION = 1e-12


class LatentGaussian:
    """Q(f), proportional to N(f; 0, K) exp(shift'f - f'Sf / 2) with S = diag(precision).

    Everything goes through B = I + S^1/2 K S^1/2, whose eigenvalues are at least 1, so K is never
    inverted.

    Args:
        gram: K, `[C, N, N]`.
        precision: `[C, N]`.
        shift: `[C, N]`.

    Attributes:
        mean: `[C, N]`; NaN where B could not be factored.
        weights: `K^-1 mean`, `[C, N]`.
    """

    def __init__(self, gram: Tensor, precision: Tensor, shift: Tensor) -> None:
        self.gram, self.shift = gram, shift
        self.precision = precision.clamp_min(_MIN_PRECISION)
        self._root = root = self.precision.sqrt()[..., None]
        matrix = (gram * root).mul_(root.mT)
        matrix.diagonal(dim1=1, dim2=2).add_(1)
        self._factor, failed = _cholesky(matrix)
        weights = root * self._solve(shift[..., None] / root)
        self.weights = weights[..., 0].masked_fill_(failed[:, None], math.nan)
        self.mean = (self.weights[:, None] @ gram)[:, 0]

    def _half_solve(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._factor, columns, upper=False)

    def _solve(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._factor.mT, self._half_solve(columns), upper=True)

    def explained_variance(self, cross: Tensor) -> Tensor:
        """Prior minus posterior variance `[C, M]` of points with covariances `[C, N, M]` to f."""
        return self._half_solve(self._root * cross).square_().sum(1)

    def log_evidence(self, link: Link, num_draws: int) -> Tensor:
        """The log of an unbiased importance-sampling estimate of p(labels), `[C]`.

        Draws come in pairs mirrored about the mean, which halves the linear algebra and cancels
        the skewness of the true posterior to first order.
        """
        prior_factor, failed = _cholesky(self.gram)
        noise = self.gram.new_empty(2, len(self.gram), (num_draws + 1) // 2, self.gram.shape[-1])
        # On a CPU this is twice as fast as `randn`, whose float64 path is not vectorised.
        first, second = noise.uniform_(-1, 1).erfinv_().mul_(math.sqrt(2))
        root = self._root.mT
        # With a ~ N(0, K) and e ~ N(0, I), B^-1 (S^1/2 a + e) - e is S^1/2 times a centred draw.
        observed = torch.addcmul(second, root, first @ prior_factor.mT)
        scaled = self._solve(observed.mT).mT - second
        offset, mean = scaled / root, self.mean[:, None]
        even, odd = scaled.square().sum(-1) / 2, (offset * self.weights[:, None]).sum(-1)
        above = link.log_prob(mean + offset).sum(-1) + even - odd
        below = link.log_prob(mean - offset).sum(-1) + even + odd
        log_mean = torch.cat([above, below], 1)[:, :num_draws].logsumexp(1) - math.log(num_draws)
        log_diagonal = self._factor.diagonal(dim1=1, dim2=2).log()
        constant = (self.weights * self.mean / 2 + log_diagonal).sum(1)
        return (log_mean - constant).masked_fill_(failed, math.nan)


def _cholesky(matrix: Tensor) -> tuple[Tensor, Tensor]:
    # The transpose of a symmetric matrix is the same matrix in the layout that LAPACK wants.
    return try_cholesky(matrix.mT)
