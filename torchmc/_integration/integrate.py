"""Monte Carlo and randomised quasi-Monte Carlo integration."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import scipy
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from torchmc._core.box import CHUNK_SIZE, call_on_points
from torchmc._core.checks import check_choice, check_fraction, check_int
from torchmc._core.rng import seeded
from torchmc._integration.domains import Domain, Law, Region
from torchmc._results import SamplingWarning

# More replicates would make the error bar steadier, and the estimate worse.
_MIN_REPLICATES = 8
# If one point has this share of a sum of more than so many, their spread shows no error.
_MOST_SHARE, _FEW_POINTS = 0.5, 100


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Integral:
    """An estimate of an integral.

    Attributes:
        value: the estimate, with the shape that the integrand has at one point.
        error: its standard error. `value ± 2 * error` holds the integral about 95% of the time.
        num_points: the points at which the integrand was evaluated.
        method: `"sobol"` or `"monte_carlo"`.
    """

    value: Tensor
    error: Tensor
    num_points: int
    method: str
    _freedom: int

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Return the ends of Student's confidence interval, for each entry of `value`."""
        quantile = scipy.special.stdtrit(self._freedom, (1 + check_fraction("level", level)) / 2)
        half = self.error * float(quantile) / _student_sd(self._freedom)
        return self.value - half, self.value + half

    def __repr__(self) -> str:
        pairs = zip(
            self.value.flatten()[:10].tolist(), self.error.flatten()[:10].tolist(), strict=True
        )
        entries = [_with_error(*pair) for pair in pairs] + ["..."] * (self.value.numel() > 10)
        shown = f"[{', '.join(entries)}]" if self.value.ndim else entries[0]
        return f"Integral({shown}, by {self.method} with {self.num_points:,} points)"


def _with_error(value: float, error: float) -> str:
    """Show the digits of `value` down to the second one of `error`."""
    digits = 12
    if 0 < error < math.inf and 0 < abs(value) < math.inf:
        digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2
    return f"{value:.{min(max(digits, 1), 15)}g} ± {error:.2g}"


def _student_sd(freedom: int) -> float:
    return math.sqrt(freedom / (freedom - 2))


@torch.no_grad()
def integrate(
    f: Callable[[Tensor], Any],
    *,
    bounds: Any = None,
    distribution: Any = None,
    num_points: int = 2**16,
    method: str | None = None,
    chunk_size: int = CHUNK_SIZE,
    seed: int | None = None,
) -> Integral:
    """Estimate the integral of `f` over a box, or its expectation under a distribution.

    `"monte_carlo"` averages independent points. `"sobol"` averages 8 to 15 independently scrambled
    Sobol sets, which is far more accurate for a smooth `f`. The standard error comes from the
    spread of those R averages, times `sqrt((R - 1) / (R - 3))` because they are few. Both assume
    that `f` has a finite variance, and cannot know of a peak that no point has met.

    Args:
        f: maps points `[N, n]`, or draws `[N, ...]` of `distribution`, to `[N]` or `[N, ...]`. If
            it returns booleans, the result is a volume, by hit or miss, or a probability.
        bounds: `(lower, upper)`, each a number or `[n]`. Tensors set the dtype and device, which
            are otherwise float64 on the CPU. An infinite side suits an `f` with a scale near 1.
        distribution: instead of `bounds`: one of torch or SciPy, or a list of scalar ones.
        num_points: the most evaluations. Sobol sets have a power of two as their size, so up to a
            ninth of any other number goes unused.
        method: by default `"sobol"`, unless `distribution` has no inverse CDF.
        chunk_size: the most points that exist at once; memory does not grow with `num_points`.
        seed: makes the estimate repeatable, and leaves the global random state alone.

    Warns:
        SamplingWarning: If one point outweighs all the others, or `f` is zero at all of them.

    Example:
        >>> disc = integrate(lambda x: x.norm(dim=-1) < 1, bounds=([-1, -1], [1, 1]), seed=0)
        >>> round(disc.value.item(), 1)
        3.1
    """
    if (bounds is None) == (distribution is None):
        raise ValueError("Pass either bounds=(lower, upper) or a distribution.")
    domain: Domain = Region(bounds) if distribution is None else Law(distribution)
    num_points = check_int("num_points", num_points, minimum=_MIN_REPLICATES)
    chunk_size = check_int("chunk_size", chunk_size)
    method = _choose(method, domain)
    integrand, moments = _Integrand(f), _Moments()
    with seeded(seed, domain.device):
        if method == "monte_carlo":
            for first in range(0, num_points, chunk_size):
                moments.add(integrand(*domain.draw(min(chunk_size, num_points - first))))
        else:
            size = 2 ** min((num_points // _MIN_REPLICATES).bit_length() - 1, SobolEngine.MAXBIT)
            num_points -= num_points % size
            for _ in range(num_points // size):
                moments.add(_sobol_mean(integrand, domain, size, chunk_size)[None])
    freedom = moments.count - 1
    error = (moments.squares / (freedom * moments.count)).sqrt() * _student_sd(freedom)
    if integrand.hit_weight is not None:
        # With no hit in N tries, the chance of one may still be 3 / N.
        error = torch.where(error == 0, 1.5 * integrand.hit_weight / num_points, error)
    elif num_points > _FEW_POINTS and integrand.is_unseen:
        warnings.warn(
            f"Of {num_points:,} points, one outweighs all the others or none has any weight, so "
            "the integral may be far outside its stated error. Narrow the bounds to where f has "
            "its mass, shift and scale it along an infinite side, or raise num_points.",
            SamplingWarning,
            stacklevel=3,
        )
    value = moments.mean.to(domain.dtype)
    error = torch.hypot(error, moments.mean * torch.finfo(domain.dtype).eps / 2).to(domain.dtype)
    return Integral(
        value=value, error=error, num_points=num_points, method=method, _freedom=freedom
    )


def _choose(method: str | None, domain: Domain) -> str:
    possible = domain.dim is not None and domain.dim <= SobolEngine.MAXDIM
    if method is None:
        return "sobol" if possible else "monte_carlo"
    if check_choice("method", method, ("sobol", "monte_carlo")) == "sobol" and not possible:
        raise ValueError(
            f"method='sobol' needs at most {SobolEngine.MAXDIM:,} coordinates, and bounds or a "
            "distribution with an inverse CDF; use 'monte_carlo'."
        )
    return method


class _Integrand:
    """The user's function times the points' weights, checked and in float64."""

    def __init__(self, f: Callable[[Tensor], Any]) -> None:
        self.f = f
        self.hit_weight: Tensor | None = None
        self._total = self._largest = torch.zeros((), dtype=torch.float64)

    @property
    def is_unseen(self) -> bool:
        """Whether too few points have met the mass of some entry, or none that of any."""
        return bool((self._largest > _MOST_SHARE * self._total).any() or not self._total.any())

    def __call__(self, x: Tensor, weights: Tensor) -> Tensor:
        out = call_on_points("f", self.f, x)
        if out.dtype == torch.bool:
            self.hit_weight = weights.mean()
        terms = out.double() * weights.view(-1, *[1] * (out.ndim - 1))
        if not terms.sum().isfinite():
            row = int(terms.reshape(len(x), -1).sum(1).isfinite().long().argmin())
            raise ValueError(
                f"f returned {out[row].tolist()} at {x[row].tolist()}, where the weight is "
                f"{weights[row]:g}; their product must be finite."
            )
        sizes = terms.abs()
        self._total = self._total + sizes.sum(0)
        self._largest = sizes.amax(0).maximum(self._largest.to(sizes))
        return terms


def _sobol_mean(integrand: _Integrand, domain: Domain, size: int, chunk_size: int) -> Tensor:
    engine = SobolEngine(domain.dim, scramble=True)
    half_cell = 0.5 ** (SobolEngine.MAXBIT + 1)
    total: Any = 0
    for first in range(0, size, chunk_size):
        unit = engine.draw(min(chunk_size, size - first), dtype=torch.float64)
        if first == 0:
            # The engine rounds its first point to float32.
            unit[0] = engine.shift.double() * 2 * half_cell
        # Cell centres are unbiased for a linear f, and never 0 or 1.
        total = total + integrand(*domain.from_unit(unit.to(domain.device) + half_cell)).sum(0)
    return total / size


class _Moments:
    """A running mean and sum of squared deviations, safe against a large offset (Chan et al.)."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.squares = torch.zeros((), dtype=torch.float64)

    def add(self, terms: Tensor) -> None:
        mean = terms.mean(0)
        shift, share = mean - self.mean, len(terms) / (self.count + len(terms))
        self.squares = self.squares + (terms - mean).square().sum(0) + shift**2 * self.count * share
        self.mean = self.mean + share * shift
        self.count += len(terms)
