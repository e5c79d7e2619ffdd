"""A prior that is a function of other parameters: written for one point, and run on many."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from torchmc._core.distributions import map_tensors
from torchmc._core.supports import bijection_onto, unwrapped
from torchmc._core.validity import no_validation
from torchmc._priors.from_scipy import family_of, from_scipy, is_scipy
from torchmc._priors.operand import as_operand, beside
from torchmc._priors.scipy_family import ScipyFamily, with_tensors
from torchmc._priors.stacked import Stacked

_HOW = (
    "It gets one argument, a dict of the other parameters, as in "
    "lambda p: Normal(p['mean'], p['sd']), and runs under torch.vmap. Use arithmetic, indexing, "
    "torch and NumPy's elementwise functions; no `if`, `math`, float(), np.array or np.full of "
    "parameters. For a vector, multiply by np.ones(n)."
)
# The probability below one sd under the mean of a normal.
_ONE_SD = 0.158655


def is_function(part: Any) -> bool:
    """Whether `part` of a prior is a function that returns its distribution."""
    return callable(part) and not (isinstance(part, type | Distribution) or is_scipy(part))


class Conditional:
    """The prior of `name`: a function of a dict of parameters, or a list with such functions."""

    def __init__(self, name: str, given: Any) -> None:
        self.name, self.given = name, given

    def law(self, read: Callable[[str], Tensor], names: Sequence[str], like: Tensor) -> Any:
        """The distribution at one point, whose values `read` gives by their `names`."""
        try:
            with no_validation():
                return self._converted(self.given, _Point(read, names), like)
        except Exception as error:
            if not isinstance(error, PriorError):
                error.add_note(f"This came from the prior of {self.name!r}. {_HOW}")
            raise

    def _converted(self, part: Any, point: Mapping[str, Tensor], like: Tensor) -> Distribution:
        part = part(point) if is_function(part) else part
        if isinstance(part, list | tuple) and part:
            return self._stacked(part, point, like)
        if is_scipy(part):
            if family_of(part)[0] is not None:
                return with_tensors(part, like)
            part = from_scipy(f"The prior of {self.name!r}", part)
        if not isinstance(part, Distribution):
            raise PriorError(
                f"The prior of {self.name!r} is a function, and must return a distribution of "
                "torch or SciPy, or a list of scalar ones. Compute a quantity that follows from "
                "other parameters in the model."
            )
        return map_tensors(part, lambda tensor: beside(like, tensor), validate=False)

    def _stacked(self, given: Sequence[Any], point: Mapping[str, Tensor], like: Tensor) -> Any:
        groups: dict[int, list[int]] = {}
        for index, entry in enumerate(given):
            groups.setdefault(id(entry), []).append(index)
        parts = [self._converted(given[first], point, like) for first, *_ in groups.values()]
        if any(part.batch_shape + part.event_shape for part in parts):
            raise PriorError(
                f"The prior of {self.name!r} is a list, which takes scalar distributions. For "
                "other shapes, return one distribution, as in Normal(mean, sd).expand([12, 3])."
            )
        if len(parts) == 1:
            return parts[0].expand(torch.Size([len(given)]))
        return Stacked(parts, list(groups.values()))

    def __repr__(self) -> str:
        return f"Conditional({self.given!r})"


class PriorError(ValueError):
    """A prior's function is wrong, in a way that the message explains."""


class _Point(Mapping[str, Tensor]):
    def __init__(self, read: Callable[[str], Tensor], names: Sequence[str]) -> None:
        self._read, self._names = read, names

    def __getitem__(self, name: str) -> Tensor:
        return as_operand(self._read(name).clone())

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def centre_and_scale(law: Any) -> tuple[Tensor, Tensor]:
    """Of a normal that is like each entry of `law` in unconstrained space.

    Raises:
        NotImplementedError: If it has neither a scale nor moments.
    """
    shape, law = law.batch_shape + law.event_shape, unwrapped(law)
    if isinstance(law, Stacked):
        pairs = zip(map(centre_and_scale, law.parts), law.columns.sizes, strict=True)
        centre, scale = law.columns.join([torch.stack(p)[:, None].expand(2, n) for p, n in pairs])
    elif isinstance(law, ScipyFamily):
        ends = (law.icdf(law.like.new_full((), share)) for share in (_ONE_SD, 1 - _ONE_SD))
        low, high = map(bijection_onto(law).inv, ends)
        centre, scale = (high + low) / 2, (high - low).abs() / 2
    elif isinstance(law, dist.Normal | dist.LogNormal | dist.StudentT | dist.Cauchy):
        centre, scale = law.loc, law.scale
    else:
        transform = bijection_onto(law)
        centre = transform.inv(law.mean)
        scale = law.stddev / transform.log_abs_det_jacobian(centre, law.mean).exp()
    return centre.expand(shape), scale.expand(shape)


class Drawing(TorchFunctionMode):
    """Lets `sample` run under `vmap`, which cannot fill one empty tensor for many points."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.new:
            return torch.rand(args[1], dtype=args[0].dtype, device=args[0].device)
        return (torch.rand if func is torch.empty else func)(*args, **(kwargs or {}))
