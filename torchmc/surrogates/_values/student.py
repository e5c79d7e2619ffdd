"""The log of a quadratic: Student's t, and a regression whose noise level is integrated out.

Such tails reach far past the last points, where a kernel or a network can only guess.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchmc._stateful import keys
from torchmc.surrogates._values.cloud import Cloud
from torchmc.surrogates._values.models import Base, Model, try_term
from torchmc.surrogates._values.terms import Term

_EMPTY = torch.empty(0, dtype=torch.float64)
# The first guesses at the squared radius of the core, per dimension.
_CORES = 0.1, 0.5
# The best of those must take this share off the error of the quadratic, for any steps to be tried.
_PROMISING = 0.2
# Gauss-Newton steps go on while each leaves at most this share of the error, up to so many.
_PROGRESS, _MOST_STEPS = 0.9, 12
# No step scales the form by more than this along any axis, so it stays positive.
_MOST_CHANGE = 4.0
_EXACT = 1e-7


class Student(Term):
    """`log |[1, u] R|^2`, where the `root` `R` is `[1 + D, 1 + D]` and invertible."""

    _keys = keys("root")
    root: Tensor

    def __init__(self, root: Tensor = _EMPTY) -> None:
        super().__init__(root=root)

    def size(self) -> int:
        return 1

    def mapped(self, points: Tensor) -> Tensor:
        return torch.addmm(self.root[0], points, self.root[1:])

    def features(self, points: Tensor) -> Tensor:
        return self.mapped(points).square().sum(1, keepdim=True).log()

    def add_gradient(self, total: Tensor, points: Tensor) -> Tensor:
        mapped = self.mapped(points)
        rates = self.coefficients / mapped.square().sum(1, keepdim=True)
        return total.addmm_(mapped * rates, self.root[1:].t(), alpha=2)


def find_student(cloud: Cloud, plain: Base) -> Model | None:
    """`plain` with a `Student` term, or None if the tails do not look heavy."""
    if plain.spare < 2 * plain.terms[0].size():
        return None
    dim = len(cloud.axes)
    guesses = [cloud.points.new_tensor([(core * dim) ** 0.5] + [1] * dim).diag() for core in _CORES]
    fits = [(try_term(cloud, plain, Student(guess)), guess) for guess in guesses]
    best, root = min(fits, key=lambda fit: fit[0].error)
    if best.error > (1 - _PROMISING) * plain.regression.solve().error:
        return None
    for _ in range(_MOST_STEPS):
        before = best.error
        if before < _EXACT or not best.solution.coefficients[-1] < 0:
            break
        reshaped = _reshaped(cloud, plain, Student(root))
        model = try_term(cloud, plain, Student(reshaped))
        if model.error < before:
            best, root = model, reshaped
        if not model.error < _PROGRESS * before:
            break
    return best if best.solution.coefficients[-1] < 0 else None


def _reshaped(cloud: Cloud, base: Base, term: Student) -> Tensor:
    """The root after one Gauss-Newton step."""
    units = normalize(term.mapped(cloud.points), dim=1)
    rows, columns = torch.triu_indices(*term.root.shape, device=units.device)
    features = torch.cat([term.features(cloud.points), units[:, rows] * units[:, columns]], 1)
    solved = base.regression.solve_with(features).coefficients[-features.shape[1] :]
    upper = torch.zeros_like(term.root).index_put_((rows, columns), solved[1:] / solved[0])
    spectrum, axes = torch.linalg.eigh(((upper + upper.T) / 2).nan_to_num(0.0, 0.0, 0.0))
    return term.root @ axes * spectrum.exp().clamp(1 / _MOST_CHANGE, _MOST_CHANGE).sqrt()
