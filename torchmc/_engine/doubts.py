"""Points that a surrogate rules out on weak grounds, where its own draws would never go.

A check sees the real posterior only where the surrogate has mass. So one parameter of each of its
draws is drawn again from the prior, as in a Metropolis-within-Gibbs step. That reaches the far end
of any plateau along a parameter, which is where a model that has saturated keeps its mass.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._engine.surrogate import Surrogate

# Steps along each parameter, which resolve a percent of the mass, and the most that are evaluated.
_STEPS, _MOST = 100, 24
# A fall of so many nats rules a step out, and a miss of as many shows that this was wrong.
_NATS = 3.0
# Far from its rows a regression's errors have heavy tails, so it is doubted within so many sds.
_SDS = 5.0


class Doubts(NamedTuple):
    """Where steps end `[N, D]`, and the log densities `[N]` there.

    Attributes:
        predicted: The surrogate's.
        needed: That at which a step is sure to be accepted.
    """

    points: Tensor
    predicted: Tensor
    needed: Tensor

    def missed(self, real: Tensor) -> float:
        """The chance of a step into mass that the surrogate lacks, which is less than that mass."""
        accepted = (real - self.needed).clamp(max=0).exp()
        return accepted[real > self.predicted + _NATS].sum().item() / _STEPS


def doubts_of(surrogate: Surrogate, draws: Tensor) -> Doubts | None:
    """The most doubtful steps from the `draws` `[N, D]` of `surrogate`, if there are any."""
    model, log_density = surrogate.model, surrogate.at(1.0)
    if not len(columns := model.independent_slow):
        return None
    columns = columns.repeat_interleave(_STEPS)[:, None]
    starts = draws[torch.randint_like(columns[:, 0], len(draws))]
    ends = starts.scatter(1, columns, model.draw_prior(len(starts)).gather(1, columns))
    predicted = log_density(ends)
    needed = log_density(starts) - model.log_prior(starts) + model.log_prior(ends)
    sds = (needed - predicted) / surrogate.sd(ends)
    rows = ((needed - predicted > _NATS) & (sds < _SDS)).nonzero()[:, 0]
    rows = rows[sds[rows].argsort()[:_MOST]]
    return Doubts(ends[rows], predicted[rows], needed[rows]) if len(rows) else None
