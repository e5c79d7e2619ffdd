"""The width of each parameter's posterior, against that of its prior."""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from torchmc._core.rng import aside
from torchmc._priors.quantiles import icdf
from torchmc._results.summary import flatten
from torchmc._spaces.space import Site, Space, by_name

LEVELS = np.linspace(0, 1, 41)
# A width leaves out so many of the widest gaps between those quantiles: a tenth of the mass.
_DROPPED = 4
# Of the prior's draws, a few are kept whole, to tell which combinations it fixes itself.
_DRAWS, _KEPT = 1000, 32
MOST_ENTRIES = 2000
# A position at which a bounded parameter is at its bound.
_FAR = 1000.0
# A prior is one of the log if its quantiles are more skewed than this, and their logs less so.
_SKEW = 0.2


def has_free_prior(space: Space) -> bool:
    """Whether the prior can be had without runs of the model, as that of Pyro cannot."""
    origin = torch.zeros(1, space.dim, dtype=space.dtype, device=space.device)
    return space.free_log_prior(origin) is not None


def prior_record(space: Space) -> dict[str, Tensor] | None:
    """`quantiles` `[41, K]`, some `draws` and `bounds` `[2, K]`; None if the prior has no draws."""
    if space.dim > MOST_ENTRIES:
        return None
    with aside(0, space.device), torch.no_grad(), np.errstate(all="ignore"):
        try:
            positions = space.sample_proper_prior(_DRAWS, "", exact=False)
        except ValueError:
            return None
        draws = flatten(space.constrain(positions), 1)[1]
        far = torch.full_like(positions[:1], _FAR)
        ends = by_name(space.constrain(torch.cat([-far, far])))
    found, first = torch.from_numpy(quantiles(draws.numpy())), 0
    for name, site in space.sites.items():
        columns = slice(first, first := first + site.shape.numel())
        if name in space.stated:  # or its prior refers to other parameters
            with suppress(NotImplementedError):
                found[1:-1, columns] = _exact_quantiles(site, far)
        if site.discrete or site.shape != site.free_shape:
            ends[name] = torch.full_like(ends[name], math.nan, dtype=torch.float64)
        elif site.period is not None:
            ends[name] = ends[name].where(site.period[0].isnan().to(space.device), math.nan)
    return {
        "quantiles": found,
        "draws": draws[:_KEPT].clone(),
        "bounds": flatten(ends, 1)[1].sort(0).values,
    }


def _exact_quantiles(site: Site, like: Tensor) -> Tensor:
    """`[39, K]`, at the inner `LEVELS`. Users know their priors, and would notice a sample's."""
    if site.prior is None or site.discrete or site.period is not None:
        raise NotImplementedError
    levels = like.new_tensor(LEVELS[1:-1]).view(-1, *[1] * len(site.shape))
    return icdf(site.prior, levels.expand(-1, *site.shape)).reshape(len(levels), -1).cpu()


def quantiles(draws: np.ndarray) -> np.ndarray:
    """`[41, ...]` at the `LEVELS`, of `draws` `[N, ...]`."""
    return np.sort(draws, 0)[(LEVELS * (len(draws) - 1)).round().astype(int)]


def width(ends: np.ndarray) -> np.ndarray:
    """From `quantiles`, the size of the smallest set with 90% of the mass. It may have pieces."""
    return np.sort(np.diff(ends, axis=0), 0)[:-_DROPPED].sum(0)


def in_logs(prior: Mapping[str, Tensor]) -> np.ndarray:
    """`[K]` bool, the entries whose prior is flat or normal in the log, and not in the value."""

    def skew(low: np.ndarray, middle: np.ndarray, high: np.ndarray) -> np.ndarray:
        return abs(high + low - 2 * middle) / (high - low)

    ends = prior["quantiles"].numpy()
    three = ends[[2, 20, -3]]
    return (ends[0] > 0) & (skew(*three) > _SKEW) & (skew(*np.log(three)) < _SKEW)


def width_ratios(ends: np.ndarray, prior: Mapping[str, Tensor]) -> np.ndarray:
    """`[K]`, from the posterior's `quantiles`. Whole numbers have no width, and go by their sd."""
    both = np.stack([ends, prior["quantiles"].numpy()], 1)
    is_whole = (both == both.round()).all((0, 1))
    both = np.where(in_logs(prior) & ~is_whole, np.log(both), both)
    after, before = np.where(is_whole, both[1:-1].std(0), width(both))
    return after / before
