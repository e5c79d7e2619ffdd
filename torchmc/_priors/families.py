"""SciPy's common families in torch, where they are quick, differentiable and on any device."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtri, xlog1py, xlogy

Formula = Callable[..., Tensor]


class Family(NamedTuple):
    """Functions of the standardised value (or a probability), then SciPy's shape parameters.

    `log_density` may leave out a constant, which is taken from SciPy.
    """

    log_density: Formula
    cdf: Formula | None = None
    icdf: Formula | None = None


def _ndtr(x: Tensor) -> Tensor:
    # torch.special.ndtr loses the lower tail.
    return 0.5 * torch.erfc(-x * math.sqrt(0.5))


def _bell(x: Tensor, *_: Tensor) -> Tensor:
    return -0.5 * x.square()


def _truncated_cdf(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    # An interval in the upper tail is mirrored into the lower, where probabilities keep digits.
    sign = 1 - 2 * (a > 0).to(x.dtype)
    start = _ndtr(sign * a)
    return (_ndtr(sign * x) - start) / (_ndtr(sign * b) - start)


def _truncated_icdf(p: Tensor, a: Tensor, b: Tensor) -> Tensor:
    sign = 1 - 2 * (a > 0).to(p.dtype)
    return sign * ndtri((1 - p) * _ndtr(sign * a) + p * _ndtr(sign * b))


FAMILIES = {
    "uniform": Family(torch.zeros_like, lambda x: x, lambda p: p),
    "norm": Family(_bell, _ndtr, ndtri),
    "truncnorm": Family(_bell, _truncated_cdf, _truncated_icdf),
    "halfnorm": Family(
        _bell, lambda x: torch.erf(x * math.sqrt(0.5)), lambda p: math.sqrt(2) * torch.erfinv(p)
    ),
    "lognorm": Family(
        lambda x, s: _bell(x.log() / s) - x.log(),
        lambda x, s: _ndtr(x.log() / s),
        lambda p, s: (s * ndtri(p)).exp(),
    ),
    "loguniform": Family(
        lambda x, a, b: -x.log(),
        lambda x, a, b: (x.log() - a.log()) / (b.log() - a.log()),
        lambda p, a, b: torch.lerp(a.log(), b.log(), p).exp(),
    ),
    "expon": Family(torch.neg, lambda x: -torch.expm1(-x), lambda p: -torch.log1p(-p)),
    "cauchy": Family(
        lambda x: -x.square().log1p(),
        lambda x: torch.atan2(torch.ones_like(x), -x) / math.pi,
        lambda p: -1 / torch.tan(math.pi * p),
    ),
    "halfcauchy": Family(
        lambda x: -x.square().log1p(),
        lambda x: 2 / math.pi * x.atan(),
        lambda p: torch.tan(math.pi / 2 * p),
    ),
    "logistic": Family(
        lambda x: -2 * torch.logaddexp(x / 2, -x / 2), torch.sigmoid, torch.special.logit
    ),
    "weibull_min": Family(
        lambda x, c: xlogy(c - 1, x) - x**c,
        lambda x, c: -torch.expm1(-(x**c)),
        lambda p, c: (-torch.log1p(-p)) ** (1 / c),
    ),
    "laplace": Family(lambda x: -x.abs()),
    "gamma": Family(lambda x, a: xlogy(a - 1, x) - x),
    "chi2": Family(lambda x, df: xlogy(df / 2 - 1, x) - x / 2),
    "invgamma": Family(lambda x, a: -(a + 1) * x.log() - 1 / x),
    "beta": Family(lambda x, a, b: xlogy(a - 1, x) + xlog1py(b - 1, -x)),
    "t": Family(lambda x, df: -(df + 1) / 2 * (x.square() / df).log1p()),
    "powerlaw": Family(lambda x, a: xlogy(a - 1, x)),
    "pareto": Family(lambda x, b: -(b + 1) * x.log()),
}
FAMILIES["reciprocal"] = FAMILIES["loguniform"]
