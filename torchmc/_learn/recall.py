"""Reading what earlier runs have paid for, under this run's prior."""

import math

import torch
from torch import Tensor

from torchmc._core.state import State, map_state, take
from torchmc._learn.emulated import OUTPUTS, table_size
from torchmc._spaces.space import Space, all_rows, by_name
from torchmc._targets.costly import CostlyTarget


def recall(
    target: CostlyTarget, space: Space, like: State, capacity: int, *, stop: int | None = None
) -> State | None:
    """At most `capacity` stored evaluations, in random order; None if none has a positive density.

    The higher a point lies the likelier it is to be kept, and the archive is read in chunks. The
    values are training data: a noisy one is no fresh estimate, and the points are no draws.

    Args:
        like: Points that lend their fast parameters to a simulator's rows, in turn.
        stop: The first row that is not an earlier run's, if not the first of this call's.
    """
    lenders = by_name(space.constrain(like.position))
    kept: list[State] = []
    priorities = like.log_prob[:0]
    for columns in target.archive._chunks(0, target._ledger.start if stop is None else stop):
        turns = torch.arange(len(columns.values), device=space.device) % len(like.position)
        values = {name: value[turns] for name, value in lenders.items()}
        values |= {k: torch.from_numpy(v).to(lenders[k]) for k, v in columns.points.items()}
        position = space.unconstrain(space._pack(values))
        again, log_prior = space.log_prior(position)
        # A failed call has zero density, and of one that never came back nothing is known.
        known = torch.from_numpy((columns.status == "ok") | (columns.status == "failed"))
        outputs = (
            None if columns.outputs is None else torch.from_numpy(columns.outputs).to(position)
        )
        if outputs is None:
            likelihood = torch.from_numpy(columns.values).to(position)
        else:
            likelihood = target._log_likelihood(outputs, space._pack(values))  # type: ignore[operator]
            capacity = min(capacity, table_size(outputs.shape[1]))
        likelihood = likelihood.nan_to_num(-math.inf, -math.inf, -math.inf)
        extras = {} if outputs is None else {OUTPUTS: outputs}
        found = State(position, log_prior, likelihood, torch.ones_like(log_prior), extras)
        usable = known.to(space.device) & log_prior.isfinite()
        # The inverse of a transform may clamp a point that this prior rules out.
        for name, value in by_name(again).items():
            usable &= all_rows(torch.isclose(value, values[name], rtol=1e-6, atol=1e-12))
        found = take(found, usable)
        priorities = torch.cat([priorities, _priorities(found.log_prob, space.dim)])
        priorities, rows = priorities.topk(min(capacity, len(priorities)))
        kept = [take(map_state(lambda *parts: torch.cat(parts), *kept, found), rows)]
    if not (kept and kept[0].log_prob.isfinite().any()):
        return None
    return take(kept[0], torch.randperm(len(priorities), device=space.device))


def _priorities(log_prob: Tensor, dim: int) -> Tensor:
    """The largest of these are a sample, without replacement, that leans gently on the density."""
    return log_prob / (2 + math.sqrt(dim)) - torch.empty_like(log_prob).exponential_().log()
