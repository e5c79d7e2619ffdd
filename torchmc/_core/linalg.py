"""The package's one Cholesky factorisation."""

import torch
from torch import Tensor


def try_cholesky(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factors of `matrix` `[..., D, D]`, and which `[...]` have failed. No host sync."""
    factor, info = torch.linalg.cholesky_ex(matrix)
    # CUDA reports success for a matrix with NaN. Any that is read reaches the factor's diagonal.
    return factor, (info != 0) | ~factor.diagonal(dim1=-2, dim2=-1).isfinite().all(-1)


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factors of `matrix`, which must be finite and positive definite."""
    factor, failed = try_cholesky(matrix)
    if failed.any():
        raise torch.linalg.LinAlgError("The matrix is not finite and positive definite.")
    return factor


def positive_definite(matrices: Tensor, least: float) -> Tensor:
    """Symmetric `[K, D, D]`, with the absolute values of the eigenvalues, none below `least`."""
    sizes, turns = torch.linalg.eigh((matrices + matrices.mT) / 2)
    sizes = sizes.abs().clamp(min=least)
    return turns * sizes.maximum(1e-14 * sizes.amax(1, keepdim=True))[:, None] @ turns.mT
