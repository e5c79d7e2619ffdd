"""Noticing a prior with mass closer to a bound than floating point can tell apart."""

from collections.abc import Iterator

import torch

from torchmc._core.state import State
from torchmc._spaces.space import Space

_NOTICEABLE = 0.01
# Fewer equal draws than this may be chance.
_FEWEST_TIES = 3
# How far below the typical log likelihood a pile must lie to be of no account.
_NEGLIGIBLE = 5.0


def rounded_share(space: Space, state: State) -> float:
    """The share of draws from the prior that have rounded onto a bound where that can matter.

    Such a draw has zero density, or torch has clamped it to the last number before the bound, where
    it piles up with others.
    """
    rounded = ~state.log_prior.isfinite()
    if rounded.all():
        return 1.0
    position, likelihood = state.position[~rounded], state.log_likelihood[~rounded]
    matter = torch.zeros_like(likelihood, dtype=torch.bool)
    for site in space.sites.values():
        if site.discrete:
            continue
        part = position[:, site.columns]
        at_ends = torch.cat([part == part.amin(0), part == part.amax(0)], 1)
        for pile in at_ends.T[(at_ends.sum(0) >= _FEWEST_TIES) & ~at_ends.all(0)]:
            if likelihood[pile].max() > likelihood[~pile].median() - _NEGLIGIBLE:
                matter |= pile
    return (rounded.sum() + matter.sum()).item() / len(rounded)


def bound_warnings(space: Space, share: float) -> Iterator[str]:
    """A message if `share`, from `rounded_share`, is enough to move the evidence."""
    if share >= _NOTICEABLE:
        single = space.dtype == torch.float32
        yield (
            f"{share:.0%} of the draws from the prior lie so close to a bound of its support that "
            f"{'float32' if single else 'float64'} rounds them onto it, so the evidence and the "
            "draws may be wrong. "
            + ("Run in float64, as in target.double(), or use" if single else "Use")
            + " a prior with less mass at the bound, or sample the parameter's log or logit."
        )
