"""Whether float32 is fine enough for a prior's parameters, and for the draws.

torch makes float32 of Python's numbers, which keeps seven digits: a Julian date is then rounded to
a quarter of a day. What was lost cannot be seen afterwards, but whether it would matter can.
"""

import math
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmc._core.distributions import cast_distribution, map_tensors, tensors_of
from torchmc._core.rng import seeded
from torchmc._core.supports import support_of, within
from torchmc._spaces.space import Space, sum_rows

# How many draws are looked at, and how many different ones it takes to show a spread.
NUM_DRAWS, FEWEST_POINTS = 500, 20
# The most by which rounding to float32 changes a number, as a share of it.
_ROUNDING = 2.0**-24
# Rounding a prior matters if it may move this share of the mass,
_MOVED_MASS = 0.03
# and rounding a draw if it may reach this share of an sd.
_DRAW_SDS = 0.15
# Neither can happen to values that rounding moves by less than this share of their sd.
_HARMLESS_SDS = 1e-3
# A large parameter, such as a network's weights, is judged by fewer draws.
_MAX_ENTRIES = 2**18
_CPU = torch.device("cpu")


def coarse_priors(priors: Mapping[str, Distribution]) -> list[str]:
    """A message if the shape of a prior, as its user made it, is lost in float32."""
    for name, prior in priors.items():
        if _in_float32(prior):
            size = (prior.batch_shape + prior.event_shape).numel()
            count = min(NUM_DRAWS, max(8, _MAX_ENTRIES // max(1, size)))
            with seeded(0, _CPU), suppress(NotImplementedError):  # an improper prior has no draws
                draws = cast_distribution(prior, torch.float64, _CPU).sample((count,))
                if message := _rounded_prior(name, prior, draws):
                    return [message]
    return []


def coarse_posterior(space: Space, draws: Mapping[str, Tensor]) -> list[str]:
    """A message if float32 has shaped the equally weighted `draws` `[N, ...]`."""
    for name, site in space.sites.items():
        # Other sites have entries that are constant by design.
        if site.shape != site.free_shape or site.discrete or draws[name].is_meta:
            continue
        values, prior = draws[name].cpu(), space.stated.get(name)
        if values.dtype == torch.float32 and (location := _narrowest(values, _DRAW_SDS)):
            return [
                f"The draws of {name!r} lie near {location:.10g}, where float32 has a precision of "
                f"only {_gap(location):.2g}: too coarse for their spread, so they may be wrong. "
                "Give the prior, the data and `init` as float64, or subtract a reference value "
                "from the parameter."
            ]
        if prior is not None and (message := _rounded_prior(name, prior, values.double())):
            return [message]
    return []


def _in_float32(prior: Distribution) -> bool:
    return any(_is_rounded(t) for t in tensors_of(prior))


def _gap(location: float) -> float:
    return 2.0 ** (math.frexp(location)[1] - 24)


def _narrowest(values: Tensor, sds: float) -> float | None:
    """The mean of an entry that rounding may move by more than `sds` of its sd, if there is one."""
    sd, mean = torch.std_mean(values.double().reshape(len(values), -1), 0)
    found = mean[_ROUNDING * mean.abs() > sds * sd]
    return found[found.abs().argmax()].item() if len(found) else None


def _rounded_prior(name: str, prior: Distribution, draws: Tensor) -> str | None:
    location = _narrowest(draws, _HARMLESS_SDS)
    if location is None or not _in_float32(prior) or support_of(prior).is_discrete:
        return None

    def log_prob(factor: float) -> Tensor:
        nudged = map_tensors(prior, lambda t: t.double() * factor if _is_rounded(t) else t)
        law = cast_distribution(nudged, torch.float64, _CPU)
        inside = within(law, draws, draws.shape[:1])
        return sum_rows(law.log_prob(draws)).where(inside, -math.inf)

    ratios = torch.stack([log_prob(1 + _ROUNDING), log_prob(1 - _ROUNDING)]) - log_prob(1.0)
    shares = ratios.nan_to_num(0.0, 0.0, -math.inf).softmax(1).nan_to_num(0.0)
    if (1 / len(draws) - shares).clamp_min(0).sum(1).max() > _MOVED_MASS:
        return (
            f"The prior of {name!r} was made in float32, whose precision near {location:.10g} is "
            f"only {_gap(location):.2g}: rounding its parameters may have changed the result. "
            "torch turns Python's numbers into float32, so make the prior from float64 tensors or "
            "take it from scipy.stats, or subtract a reference value from the parameter."
        )
    return None


def _is_rounded(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and not tensor.is_meta
