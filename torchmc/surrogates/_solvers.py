"""Solvers for the positive semi-definite systems of score matching."""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from torchmc._core.linalg import try_cholesky

_JITTER = 1e-12
_TOLERANCE = 1e-6
_PATIENCE = 10
_MAX_ITERATIONS = 1000


def stable_cholesky(matrix: Tensor) -> Tensor:
    """Factor `matrix` with the least jitter that overcomes rounding."""
    diagonal = matrix.diagonal().clone()
    for power in range(6):
        matrix.diagonal().add_(diagonal.mean() * _JITTER * 100**power)
        factor, failed = try_cholesky(matrix)
        matrix.diagonal().copy_(diagonal)
        if not failed:
            return factor
    raise ValueError("The fit overflowed; use whiten=True, or a bandwidth that suits the points.")


def solve(matrix: Tensor, vector: Tensor) -> Tensor:
    """Solve directly. Refinement undoes the jitter, except where `matrix` is singular."""
    factor = stable_cholesky(matrix)
    solution = _substitute(factor, vector)
    for _ in range(2):
        residual = vector - matrix @ solution
        refined = solution + _substitute(factor, residual)
        # It diverges if rounding has left `matrix` indefinite.
        solution = refined if (vector - matrix @ refined).norm() < residual.norm() else solution
    return solution


def solve_path(matrix: Tensor, penalty: Tensor, ridges: Tensor, vectors: Tensor) -> Tensor:
    """Solve `(matrix + ridge * penalty) x = vector` for each ridge: `[R, M]`, NaN on failure."""
    systems = torch.addcmul(matrix, ridges[:, None, None], penalty)
    diagonal = systems.diagonal(dim1=1, dim2=2)
    diagonal += _JITTER * diagonal.mean(1, keepdim=True)
    factors, failed = try_cholesky(systems)
    solutions = _substitute(factors, vectors.expand(len(ridges), -1))
    return torch.where(failed[:, None], math.nan, solutions)


def _substitute(factor: Tensor, vector: Tensor) -> Tensor:
    # Unlike cholesky_solve, this does not copy the factor.
    half = torch.linalg.solve_triangular(factor, vector[..., None], upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0]


def conjugate_gradient(
    multiply: Callable[[Tensor], Tensor],
    vector: Tensor,
    ridge: float,
    columns: Tensor,
    index: Tensor,
) -> Tensor:
    """Solve `(A + ridge * I) x = vector`, where `multiply(x) = A @ x`.

    `columns = A[:, index]` give a low-rank approximation of A, which is the preconditioner.
    """
    root = torch.linalg.solve_triangular(stable_cholesky(columns[index]), columns.T, upper=False)
    basis, singular, _ = torch.linalg.svd(root.T, full_matrices=False)
    # Products with A are only this accurate, and the iteration breaks down on anything finer.
    ridge = max(ridge, 1e-13 * singular[0].item() ** 2)
    spectrum = singular.square() + ridge
    shrink = spectrum[-1] / spectrum - 1

    solution, residual = torch.zeros_like(vector), vector.clone()
    direction, previous = torch.zeros_like(vector), vector.new_ones(())
    gains: list[float] = []
    for _ in range(_MAX_ITERATIONS):
        guess = residual + basis @ (shrink * (residual @ basis))
        current = residual @ guess
        if not current > 0:
            return solution
        direction = guess + current / previous * direction
        image = multiply(direction) + ridge * direction
        length = current / (direction @ image)
        solution += length * direction
        residual -= length * image
        previous = current
        # The fall in the loss measures the change in the fitted gradient. The residual does not:
        # it lingers in directions that have no effect on the function.
        gains.append((length * current).item())
        if sum(gains[-_PATIENCE:]) < _TOLERANCE * sum(gains):
            return solution
    warnings.warn(
        f"Conjugate gradients had not settled after {_MAX_ITERATIONS} iterations; raise the "
        "ridge, or use solver='cholesky'.",
        RuntimeWarning,
        stacklevel=2,
    )
    return solution
