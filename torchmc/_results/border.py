"""Whether the points at which a model fails lie against its posterior's mass, or its mode."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchmc._core.rng import seeded
from torchmc._core.weights import effective_size, evenly_spaced
from torchmc._evaluations.call import describe
from torchmc._learn.covariance import cholesky_or
from torchmc._spaces.space import Values, by_name
from torchmc._targets.costly import CostlyTarget
from torchmc._targets.density import Density
from torchmc._targets.simulator import Simulator, is_random
from torchmc._targets.target import Target

_NUM_DRAWS = 1000
# A draw's neighbourhood is the ball round it that holds this share of the draws.
_NEIGHBOURHOOD = 0.1
# Among copies of a few draws that ball would be a point, so it grows to hold this many, up to half.
_FEWEST_NEIGHBOURS = 5
# A point borders on the mass if this share of the neighbourhoods hold it. One on a wall through
# the bulk is in about 5% of them, and in one dimension this is reached 3 sd from a normal's mean.
_BORDER = 0.015
# Each round evens out a mode that is about ten times as narrow as the gaps between modes.
_ROUNDS = 3
# Correlations from fewer draws than this fit those draws alone, and make other points seem far.
_DRAWS_PER_AXIS = 10
# An optimiser that a wall has stopped crowds its calls against it. So a failure borders on a mode
# if it is among this share of the calls that are nearest, and within so many of the calls' sd.
_CROWD, _TOUCHING = 0.2, 0.1


def nearness(draws: Tensor, points: Tensor) -> Tensor:
    """`[K]`: for each of `points` `[K, D]`, the share of `draws` `[N, D]` that have it nearby.

    It goes by the ranks of distances, so it needs no scale, and follows bends and separate modes.
    """
    distinct = effective_size(draws.unique(dim=0, return_counts=True)[1].log())
    share = min(0.5, max(_NEIGHBOURHOOD, _FEWEST_NEIGHBOURS / distinct))
    spread, count = draws.std(0), max(2, round(share * len(draws)))
    both = (torch.cat([draws, points]) - draws.mean(0)) / spread.where(spread > 0, 1e-9)
    identity = torch.ones_like(spread).diag()
    damping = min(1.0, _DRAWS_PER_AXIS * len(spread) / len(draws))
    for _ in range(_ROUNDS):
        # Distances are taken in the shape that the posterior has locally.
        draws = both[: len(draws)]
        neighbours = torch.cdist(draws, draws).argsort(1)[:, [count // 2, count - 1]]
        steps = (draws[neighbours] - draws[:, None]).flatten(0, 1)
        shape = steps.T @ steps / len(steps) + 1e-9 * identity
        root = cholesky_or(shape.lerp(shape * identity, damping), identity)
        both = torch.linalg.solve_triangular(root, both.T, upper=False).T
    distances = torch.cdist(both[: len(draws)], both)
    radii = distances[:, : len(draws)].kthvalue(count, 1, keepdim=True).values
    return (distances[:, len(draws) :] <= radii).double().mean(0)


def border_warnings(density: Density, samples: Values, weights: Tensor) -> Iterator[str]:
    """A message if failed calls border on the draws `[N, ...]`, with a point and its cause."""
    target, space = density.target, density.space
    if not isinstance(target, CostlyTarget) or len(weights) < 2 or not weights.sum() > 0:
        return
    if is_random(target):  # the chance of a failure is part of the law that it learns
        return
    rows = evenly_spaced(weights, _NUM_DRAWS)
    values = {name: part[rows] for name, part in by_name(samples).items()}
    failed, causes = _failures(density, target, values)
    if not causes:
        return
    # The fast parameters have no part in a failure. Any values do, and their columns are dropped.
    lent = {k: part[:1].expand(len(causes), *part.shape[1:]) for k, part in values.items()}
    lent |= {k: torch.from_numpy(array).to(values[k]) for k, array in failed.items()}
    sites = [space.sites[name] for name in failed]
    slow = {i: site.discrete for site in sites for i in range(space.dim)[site.columns]}
    draws, points = (
        space.unconstrain(space._pack(part)).double().cpu()[:, [*slow]] for part in (values, lent)
    )
    draws, inside = draws[draws.isfinite().all(1)], points.isfinite().all(1)
    if len(draws) < 2:
        return
    # Whole numbers are spread as far as the next ones, or none would have a neighbour but itself.
    with seeded(0, draws.device):
        draws = draws + draws.new_tensor([*slow.values()]) * (2 * torch.rand_like(draws) - 1)
    near, row = (nearness(draws, points.where(inside[:, None], 0.0)) * inside).max(0)
    if near >= _BORDER:
        yield _message(target, "the posterior's mass", failed, causes, int(row))


def mode_warnings(target: Target, mode: Values) -> Iterator[str]:
    """A message if failed calls border on the point at which an optimiser has ended."""
    if not isinstance(target, CostlyTarget):
        return
    archive, start = target.archive, _first_row(target)
    failed, causes = target._ledger.failures.find(archive, start)
    if not causes:
        return
    layout, made = archive._layout("points"), archive._read(start, outputs=False)
    calls, centre = layout.pack(made.points, made.status.shape), layout.pack(target._on_host(mode))
    spread = np.where(calls.std(0) > 0, calls.std(0), 1.0)
    to_calls, to_failed = (
        np.linalg.norm((points - centre) / spread, axis=1)
        for points in (calls, layout.pack(failed, (len(causes),)))
    )
    if to_failed.min() <= min(_TOUCHING, np.quantile(to_calls, _CROWD)):
        yield _message(target, "the mode", failed, causes, int(to_failed.argmin()))


def _message(
    target: CostlyTarget, place: str, failed: dict[str, np.ndarray], causes: list[str], row: int
) -> str:
    point = describe({name: array[row] for name, array in failed.items()})
    count = target._ledger.failures.count
    counted = f" ({count:,} calls failed)" if count else ""
    return (
        f"The model fails right beside {place}, as at {point}: {causes[row].rstrip('.')}. A "
        f"failure counts as zero density, so the result is cut off there{counted}. If that is "
        "meant, say so in the prior or return a log likelihood of -inf; if not, mend the model."
    )


def _first_row(target: CostlyTarget) -> int:
    return 0 if target._reuses else target._ledger.start


def has_unplaced_nan(density: Density) -> bool:
    """Whether the run has met NaN that its archive cannot place, near the mass or far from it."""
    target, tally = density.target, density.tally
    if not tally.fault_counts[0]:
        return False
    if isinstance(target, Simulator):  # no archive holds the fast parameters
        return not target._outputs_give_nan(density.space.constrain(tally.fault_points[:1]))
    return not target._account().get("num_failed")


def _failures(
    density: Density, target: CostlyTarget, draws: dict[str, Tensor]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Points `[N, ...]` at which the model failed, and the cause at each."""
    start = _first_row(target)
    failed, causes = target._ledger.failures.find(target.archive, start)
    if isinstance(target, Simulator) and not has_unplaced_nan(density):
        more = target._unexplained(start, {name: draws[name][:1] for name in target._fast})
        failed = {name: np.concatenate([part, more[name]]) for name, part in failed.items()}
        cause = "The likelihood of its outputs is NaN, or a law with impossible parameters."
        causes += [cause] * len(next(iter(more.values())))
    return failed, causes
