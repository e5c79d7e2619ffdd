"""SciPy's distributions as torch's."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution, constraints

from torchmc._core.checks import as_float_tensor
from torchmc._priors.elementwise import Elementwise, between, with_derivatives
from torchmc._priors.families import FAMILIES

# Where a formula in torch must agree with SciPy before it is used.
_PROBES = (0.001, 0.3, 0.5, 0.8, 0.999)
# As a share of the spread: the fourth root of the rounding error, which suits second differences.
_STEP = 1e-4


def is_scipy(value: Any) -> bool:
    """Whether `value` comes from `scipy.stats`, which is too slow to import for asking."""
    return any(kind.__module__.startswith("scipy.stats") for kind in type(value).__mro__)


def from_scipy(label: str, law: Any) -> Distribution:
    """Convert a distribution of `scipy.stats`, or say why that cannot be done."""
    kind = type(law).__name__
    if kind == "multivariate_normal_frozen":
        return dist.MultivariateNormal(_tensor(law.mean), _tensor(law.cov))
    if kind == "dirichlet_frozen":
        return dist.Dirichlet(_tensor(law.alpha))
    if callable(law) and getattr(law, "numargs", 1) == 0 and not _is_listed(law):
        law = law()  # a histogram, a table or a user's own density has nothing to freeze
    if callable(law) and hasattr(law, "rvs"):
        raise TypeError(
            f"{label} is a family of distributions; call it with its parameters, as in "
            "scipy.stats.norm(0, 1)."
        )
    if not (hasattr(law, "support") and (hasattr(law, "ppf") or hasattr(law, "icdf"))):
        raise TypeError(
            f"{label} is SciPy's {kind.removesuffix('_frozen')}. Of its multivariate "
            "distributions, only multivariate_normal and dirichlet are supported; use one of "
            "torch.distributions, or a UnitCube."
        )
    name, parameters = family_of(law)
    if name == "vonmises":
        if np.any(parameters["scale"] != 1):
            raise ValueError(f"{label} is a vonmises with a scale; an angle needs scale=1.")
        return dist.VonMises(_tensor(parameters["loc"]), _tensor(parameters["kappa"]))
    return FromScipy(law, label)


def family_of(law: Any) -> tuple[str | None, dict[str, Any]]:
    """The name and parameters of a frozen distribution, if its family is one of SciPy's own."""
    family = getattr(law, "dist", None)
    if family is None or not _is_listed(family):
        return None, {}
    shapes = family.shapes.replace(",", " ").split() if family.shapes else []
    names = [*shapes, "loc", *(["scale"] if hasattr(family, "pdf") else [])]
    given = {"loc": 0, "scale": 1, **dict(zip(names, law.args, strict=False)), **law.kwds}
    return family.name, {name: given[name] for name in names}


def _is_listed(family: Any) -> bool:
    from scipy import stats

    return type(family) is type(getattr(stats, str(getattr(family, "name", "")), None))


def _tensor(value: Any) -> Tensor:
    return as_float_tensor("A SciPy distribution's parameters", value)


class FromScipy(Elementwise):
    """A univariate SciPy distribution, frozen or new-style, continuous or discrete.

    A common family is computed in torch. Any other calls SciPy on the host, and takes the
    derivatives of its log density from differences.
    """

    def __init__(self, law: Any, label: str = "The distribution") -> None:
        self.law = law
        self._inverse = "ppf" if hasattr(law, "ppf") else "icdf"
        with np.errstate(all="ignore"):
            self.lower, self.upper = torch.broadcast_tensors(*map(_tensor, law.support()))
            median = _tensor(getattr(law, self._inverse)(0.5))
        if (self.lower.isnan() | ~median.isfinite()).any():
            raise ValueError(
                f"{label} has parameters that SciPy does not allow, such as a scale that is not "
                f"positive, or is improper: {family_of(law)[1] or law}."
            )
        super().__init__(median.shape, median)
        # A new-style distribution has both `pdf` and `pmf`, whichever kind it is.
        kinds = {kind.__name__ for kind in type(law).__mro__}
        self.discrete = "DiscreteDistribution" in kinds or not hasattr(law, "pdf")
        self._density = "logpmf" if self.discrete else "logpdf"
        self._support = self._find_support(label)
        probes = _tensor(_PROBES).reshape(-1, *[1] * median.ndim).expand(-1, *median.shape)
        points = self._call(self._inverse, probes)
        self.spread = points[3] - points[1]
        self._exact: set[str] = set()
        self.name, parameters = family_of(law)
        if self.name in FAMILIES:
            *self.shapes, self.loc, self.scale = map(_tensor, parameters.values())
            self._adopt_formulas(probes, points)

    def _find_support(self, label: str) -> constraints.Constraint:
        if self.discrete:
            atoms = getattr(getattr(self.law, "dist", None), "xk", 0)
            if np.any(np.mod(atoms, 1)) or self.lower.nan_to_num().frac().any():
                raise ValueError(
                    f"{label} takes values that are not whole numbers; give their index a "
                    "Categorical prior, and look the value up in the model."
                )
            return constraints.integer_interval(self.lower, self.upper)
        if (support := between(self.lower, self.upper)) is None:
            raise ValueError(
                f"{label} is bounded in some entries and not in others; pass a list with one "
                "distribution for each."
            )
        return support

    def _adopt_formulas(self, probes: Tensor, points: Tensor) -> None:
        """Use each formula that gives SciPy's numbers, which extreme parameters can prevent."""
        log_prob = self._call("logpdf", points)
        self.constant = torch.zeros_like(points[0])
        self.constant = (log_prob - self._formula("log_density", points))[2]
        checks: dict[str, tuple[Tensor, Tensor, Any]] = {
            "log_density": (points, log_prob, 1.0),
            "cdf": (points, self._call("cdf", points), 1.0),
            "icdf": (probes, points, self.spread),
        }
        for method, (given, wanted, unit) in checks.items():
            if getattr(FAMILIES[str(self.name)], method) is not None:
                error = (self._formula(method, given) - wanted).abs()
                if (error <= 1e-9 * unit + 1e-13 * wanted.abs()).all():
                    self._exact.add(method)

    def _formula(self, method: str, value: Tensor) -> Tensor:
        formula = getattr(FAMILIES[str(self.name)], method)
        if method == "icdf":
            shapes = [shape.to(value.dtype) for shape in self.shapes]
            return self.loc + self.scale * formula(value, *shapes)
        result = formula((value - self.loc) / self.scale, *self.shapes)
        return result + self.constant if method == "log_density" else result

    def _call(self, method: str, value: Tensor) -> Tensor:
        with np.errstate(all="ignore"):
            result = getattr(self.law, method)(value.detach().cpu().double().numpy())
        return _tensor(result).to(value)

    @property
    def support(self) -> constraints.Constraint:
        return self._support

    def sample(self, sample_shape: Any = ()) -> Tensor:
        if "icdf" in self._exact or not hasattr(self.law, "rvs"):
            return super().sample(sample_shape)
        # For many families SciPy finds each quantile by a search, but has a quick way to draw.
        stream = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
        draws = self.law.rvs(size=tuple(self._extended_shape(sample_shape)), random_state=stream)
        return _tensor(draws).to(self.like)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._broadcast(value)
        if "log_density" in self._exact:
            result = self._formula("log_density", value)
            if self._support is constraints.real:
                return result
            return result.where((value >= self.lower) & (value <= self.upper), -math.inf)
        if self.discrete or not value.requires_grad:
            return self._call(self._density, value)
        point = value.detach().double()
        room = torch.minimum(point - self.lower, self.upper - point)
        step = _STEP * torch.minimum(self.spread, room)
        below, at, above = self._call("logpdf", torch.stack([point - step, point, point + step]))
        slope, bend = (above - below) / (2 * step), (above - 2 * at + below) / step**2
        return with_derivatives(value, at, lambda: slope, bend)

    def cdf(self, value: Tensor) -> Tensor:
        value = self._broadcast(value)
        if "cdf" in self._exact:
            return self._formula("cdf", value.clamp(self.lower, self.upper))
        result = self._call("cdf", value)
        return with_derivatives(value, result, lambda: self._call(self._density, value).exp())

    def icdf(self, value: Tensor) -> Tensor:
        value = self._broadcast(value)
        if "icdf" in self._exact:
            return self._formula("icdf", value).clamp(self.lower, self.upper)
        point = self._call(self._inverse, value)
        return with_derivatives(value, point, lambda: (-self._call(self._density, point)).exp())

    def __repr__(self) -> str:
        name, parameters = family_of(self.law)
        arguments = ", ".join(f"{key}={value}" for key, value in parameters.items())
        return f"{name}({arguments})" if name else repr(self.law)
