"""A proposal for a hierarchy: the population from a mixture, and then each subject given that.

Few numbers are fitted, however many subjects there are and however their basins combine.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._core.weights import systematic
from torchmc._engine.coordinates import TURN
from torchmc._engine.hierarchy import Hierarchy
from torchmc._engine.mixture import Mixture, blend
from torchmc._engine.subjects import Basin, Given, Subject, fit_basin, improved, standard

# The likelihood's slopes are taken at so many draws, and at this many more for each column.
_SLOPE_DRAWS, _SLOPE_DRAWS_PER_COLUMN = 150, 3
# The share of the draws in which some subject explores, and those in which the population comes
# from a law of twice the width, or from one like its prior.
_EXPLORING, _BROAD, _ANYWHERE = 0.3, 0.12, 0.04
# The likelihood's dependence on the population is extrapolated for so many sds.
_REACH = 5.0

# A value `[J, K]` in each basin of a subject, and the tempered log likelihood `[J]` there.
Seeds = tuple[Tensor, Tensor]


class Pooled(NamedTuple):
    """A law of points `[N, D]`, for the likelihood to the power `beta`.

    Attributes:
        top: `[T]`, the columns of the population: all that belong to no subject.
        population: Their law.
        anywhere: A law like their prior.
        moments: `[2, T]`, their means and sds.
    """

    hierarchy: Hierarchy
    top: Tensor
    population: Mixture
    anywhere: Mixture
    moments: Tensor
    subjects: list[Subject]
    beta: float

    @property
    def _defended(self) -> Mixture:
        main = self.population
        broad = main._replace(linears=main.linears / 2, bends=main.bends / 2)
        return blend([(1 - _BROAD - _ANYWHERE, main), (_BROAD, broad), (_ANYWHERE, self.anywhere)])

    def _terms(self, points: Tensor) -> Tensor:
        scores = (points[:, self.top] - self.moments[0]) / self.moments[1]
        return pad(scores.clamp(-_REACH, _REACH), (0, 1), value=1.0)

    def _each(self, points: Tensor) -> Iterator[tuple[Subject, Tensor, Given]]:
        """Each subject, its columns, and what the population in `points` says of it."""
        (centres, scales), terms = self.hierarchy.given(points), self._terms(points)
        for subject in self.subjects:
            at, power = subject.places, self.beta * terms[:, -1:]
            given = Given(terms, centres[:, at], scales[:, at], power)
            yield subject, self.hierarchy.columns[at], given

    def sample(self, count: int) -> Tensor:
        size = len(self.top) + sum(len(subject.places) for subject in self.subjects)
        points = self.moments.new_zeros(count, size)
        points[:, self.top] = self._defended.sample(count)
        for subject, columns, given in self._each(points):
            points[:, columns] = subject.sample(given)
        return points

    def log_prob(self, points: Tensor) -> Tensor:
        total = self._defended.log_prob(points[:, self.top])
        for subject, columns, given in self._each(points):
            total += subject.log_prob(points[:, columns], given)
        return total.nan_to_num(-math.inf, -math.inf, -math.inf)

    def fitted(
        self, points: Tensor, weights: Tensor, slopes: Callable[[Tensor], Tensor], fast: Tensor
    ) -> "Pooled":
        """With the population and the subjects' likelihoods fitted to weighted `points`.

        Args:
            slopes: From points to the gradients `[n, D]` of the log likelihood.
            fast: The columns that may hold a noise level.
        """
        tops = points[:, self.top]
        mean = weights @ tops
        moments = torch.stack([mean, (weights @ (tops - mean).square()).sqrt().clamp(min=1e-12)])
        new = self._replace(population=improved(self.population, tops, weights), moments=moments)
        new = new._with_basins(points, weights, slopes, fast[torch.isin(fast, self.top)])
        subjects = [
            s.reweighted(points[:, at], given, weights) for s, at, given in new._each(points)
        ]
        return new._replace(subjects=subjects)

    def _with_basins(
        self, points: Tensor, weights: Tensor, slopes: Callable[[Tensor], Tensor], levels: Tensor
    ) -> "Pooled":
        """One batch of slopes serves the first basin of every subject, the next the second."""
        count = _SLOPE_DRAWS + _SLOPE_DRAWS_PER_COLUMN * points.shape[1]
        some, fits = points[systematic(weights, count)], [list[Basin]() for _ in self.subjects]
        for index in range(max(len(subject.seeds) for subject in self.subjects)):
            those = [
                (subject, self.hierarchy.columns[subject.places], basins)
                for subject, basins in zip(self.subjects, fits, strict=True)
                if index < len(subject.seeds)
            ]
            for subject, columns, _ in those:
                some[:, columns] = subject.typical(index, points[:, columns], weights, count)
            # The same subjects under the noise levels of other draws show how those scale a slope.
            both = some.repeat(2, 1)
            both[count:, levels] = some[:, levels].roll(count // 2, 0)
            terms, found = (fn(both).unflatten(0, (2, -1)) for fn in (self._terms, slopes))
            for subject, columns, basins in those:
                latent = (
                    subject.basins[index].latent if subject.basins else standard(some[0, columns])
                )
                basins.append(
                    fit_basin(some[:, columns], terms, found[..., columns], latent, len(fits))
                )
        subjects = [s._replace(basins=b) for s, b in zip(self.subjects, fits, strict=True)]
        return self._replace(subjects=subjects)

    def mended(self, points: Tensor, weights: Tensor) -> "Pooled":
        """See `Subject.mended`."""
        subjects = [s.mended(points[:, at], given, weights) for s, at, given in self._each(points)]
        return self._replace(subjects=subjects)

    def plain(self) -> "Pooled":
        """See `Subject.plain`."""
        return self._replace(subjects=[subject.plain() for subject in self.subjects])


def unfitted(
    hierarchy: Hierarchy, top: Tensor, groups: list[Tensor], seeds: list[Seeds], bounded: Tensor
) -> Pooled:
    """A start for `fitted`, with a subject for each group of places."""
    spare, middle = _EXPLORING / max(len(groups), 3), bounded[top].double() * TURN / 2
    subjects = [
        Subject(places, values, [], heights - heights.max(), spare)
        for places, (values, heights) in zip(groups, seeds, strict=True)
    ]
    anywhere = standard(middle)._replace(centres=middle[None])
    return Pooled(hierarchy, top, anywhere, anywhere, middle, subjects, 1.0)
