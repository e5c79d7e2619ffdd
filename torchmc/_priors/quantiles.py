"""`cdf` and `icdf` of any prior with independent entries, including those that torch lacks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution

from torchmc._core.supports import unwrapped
from torchmc._priors.elementwise import with_derivatives


def cdf(prior: Distribution, value: Tensor) -> Tensor:
    """The probability below `value`, entry by entry; NotImplementedError if there is no formula."""
    prior = unwrapped(prior)
    if isinstance(prior, dist.VonMises):
        centred = _Twin("vonmises", prior.concentration)
        return centred.cdf(value - prior.loc) - centred.cdf(-math.pi - prior.loc)
    return _with_quantiles(prior).cdf(value)


def icdf(prior: Distribution, probability: Tensor) -> Tensor:
    """The inverse of `cdf`."""
    prior = unwrapped(prior)
    if isinstance(prior, dist.VonMises):
        centred = _Twin("vonmises", prior.concentration)
        angle = prior.loc + centred.icdf((probability + centred.cdf(-math.pi - prior.loc)) % 1)
        return (angle + math.pi) % math.tau - math.pi
    return _with_quantiles(prior).icdf(probability)


def _with_quantiles(prior: Any) -> Any:
    if isinstance(prior, dist.Gamma):
        return _Twin("gamma", prior.concentration, 0, 1 / prior.rate)
    if isinstance(prior, dist.InverseGamma):
        return _Twin("invgamma", prior.concentration, 0, prior.rate)
    if isinstance(prior, dist.Beta):
        return _Twin("beta", prior.concentration1, prior.concentration0)
    if isinstance(prior, dist.StudentT):
        return _Twin("t", prior.df, prior.loc, prior.scale)
    return prior


class _Twin:
    """A family of SciPy's with torch's parameters. Freezing it would take a millisecond."""

    def __init__(self, name: str, *parameters: Any) -> None:
        from scipy import stats

        self.family = getattr(stats, name)
        self.parameters = [torch.as_tensor(p).double().numpy(force=True) for p in parameters]

    def _call(self, method: str, value: Tensor) -> Tensor:
        result = getattr(self.family, method)(value.double().numpy(force=True), *self.parameters)
        return torch.as_tensor(result).to(value)

    def cdf(self, value: Tensor) -> Tensor:
        return with_derivatives(value, self._call("cdf", value), lambda: self._call("pdf", value))

    def icdf(self, value: Tensor) -> Tensor:
        point = self._call("ppf", value)
        return with_derivatives(value, point, lambda: 1 / self._call("pdf", point))
