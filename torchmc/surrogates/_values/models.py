"""Terms with their joint solution, and what one more term can be tried on."""

from typing import NamedTuple

from torchmc.surrogates._values.cloud import Cloud
from torchmc.surrogates._values.least_squares import LeastSquares, Solution
from torchmc.surrogates._values.terms import Term

# An error, in nats, that costs about 1% of acceptance; no richer model is tried below it.
GOOD_ENOUGH = 0.015


class Model(NamedTuple):
    """Terms, the quadratic first, and their joint solution."""

    terms: list[Term]
    solution: Solution

    @property
    def error(self) -> float:
        return self.solution.error

    def beats(self, other: "Model", by: float) -> bool:
        return self.error < (1 - by) * other.error - 0.002

    def assigned(self) -> list[Term]:
        rest = self.solution.coefficients
        for term in self.terms:
            rest = term.assign(rest)
        return self.terms


class Base(NamedTuple):
    """Unpenalised terms, on which one more can be tried."""

    terms: list[Term]
    regression: LeastSquares

    @property
    def spare(self) -> int:
        """The effective number of points less the number of coefficients."""
        return int(self.regression.root_weights.sum()) - self.regression.basis.shape[1]


def try_term(cloud: Cloud, base: Base, term: Term) -> Model:
    """Fit `base` and `term` together."""
    return Model([*base.terms, term], base.regression.solve_with(term.features(cloud.points)))
