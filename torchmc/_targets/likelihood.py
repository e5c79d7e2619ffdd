"""A simulator's likelihood: written for one point, and run on many at once."""

import math
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchmc._core.distributions import tensors_of
from torchmc._core.labels import Labels, labels_of
from torchmc._core.validity import compact, no_validation
from torchmc._evaluations.layout import BARE, Layout, numbers
from torchmc._targets.pairing import Place, called, pair_off

# With no likelihood, the law of every number has to be learned.
MAX_DATA = 2000


class Likelihood:
    """The user's function of outputs and parameters, with the data that its law is to explain."""

    def __init__(self, fn: Callable[[Any, Any], Any], data: Any) -> None:
        self.fn = fn
        self.columns = [str(name) for name in getattr(data, "columns", ())]
        self.data: dict[str, Tensor] | None = None
        self.labels: dict[str, Labels] = {}
        if data is not None:
            parts = data if isinstance(data, Mapping) else {BARE: data}
            self.data = {name: _observations(name, part) for name, part in parts.items()}
            self.labels = {name: own for name, part in parts.items() if (own := labels_of(part))}
        self._cast: dict[Any, dict[str, Tensor]] = {}
        # The labels of the latest outputs, and the orders that pair them with the data.
        self._paired: tuple[Any, dict[Place, list[int]]] = None, {}

    def arranged(self, layout: Layout, outputs: Tensor, point: Any) -> Any:
        """From `[..., M]` to the array or the dict that `simulate` returns, in the data's order."""
        parts = layout.unpack(outputs)
        if self.labels and layout.labels:
            for (name, axis), order in self._orders(layout, outputs, point).items():
                index = torch.tensor(order, device=outputs.device)
                parts[name] = parts[name].index_select(outputs.ndim - 1 + axis, index)
        return parts.get(BARE, parts)

    def _orders(self, layout: Layout, outputs: Tensor, point: Any) -> dict[Place, list[int]]:
        seen, orders = self._paired
        if seen != layout.labels:
            labels, parts = self.labels, layout.unpack(outputs.clone())
            # A law for each column of a table is matched by name, from outputs in their own order.
            if self.columns and isinstance(self.law(parts.get(BARE, parts), point), Mapping):
                labels = dict.fromkeys(self.columns, labels[BARE][:1])
            try:
                orders = pair_off(layout.labels, labels)
            except ValueError:
                # An output that the likelihood never reads, such as a forecast, need not match.
                if BARE in parts or not (unread := self._unread(parts, point)):
                    raise
                read = {name: own for name, own in layout.labels.items() if name not in unread}
                orders = pair_off(read, labels)
            self._paired = layout.labels, orders
        return orders

    def _unread(self, outputs: Mapping[str, Tensor], point: Any) -> set[str]:
        watched = _Watched(outputs)
        self.law(watched, point)
        return watched.unread

    def law(self, outputs: Any, point: Any) -> Any:
        """What the function returns for one point."""
        with no_validation():
            return self.fn(outputs, point)

    def observed(self, law: Any, like: Tensor) -> list[tuple[str, Distribution, Tensor]]:
        """Each name with its law and its data, on the device and in the dtype of `like`."""
        laws = law if isinstance(law, Mapping) else {BARE: law}
        if self.data is None:
            raise ValueError("The likelihood returned a Distribution; pass the `data` it is for.")
        for part in laws.values():
            if not isinstance(part, Distribution):
                raise TypeError(
                    f"The likelihood returned a {type(part).__name__}. With `data`, it must return "
                    "their law, such as Normal(outputs, sd) of torch.distributions; without, a "
                    "tensor of log likelihood terms."
                )
        place = (like.device, like.dtype)
        if place not in self._cast:
            self._cast[place] = {name: part.to(*place) for name, part in self.data.items()}
        data = self._cast[place]
        if self.columns and BARE not in laws:
            data = dict(zip(self.columns, data[BARE].unbind(1), strict=True))
        if laws.keys() != data.keys():
            raise ValueError(
                f"The likelihood returned {_names(laws, 'law')}, but data is "
                f"{_names(data, 'array')}; give one law for each array of data."
            )
        return [(name, laws[name], data[name]) for name in data]

    def terms(self, outputs: Any, point: Any, like: Tensor) -> dict[str, Tensor]:
        """The log likelihood of each observation at one point; NaN where its law is invalid."""
        law = self.law(outputs, point)
        parts = law if isinstance(law, Mapping) else {BARE: law}
        if self.data is not None or any(isinstance(p, Distribution) for p in parts.values()):
            with no_validation():
                return {name: _log_prob(name, *rest) for name, *rest in self.observed(law, like)}
        for part in parts.values():
            if not isinstance(part, Tensor):
                raise TypeError(
                    f"The likelihood returned a {type(part).__name__}; it must be written in "
                    "torch, and return a tensor of log likelihood terms, or the law of `data`."
                )
        return dict(parts)

    def check_support(self, outputs: Any, point: Any, like: Tensor) -> None:
        """Refuse data that no value of the parameters could explain."""
        if self.data is None:
            return
        for name, law, data in self.observed(self.law(outputs, point), like):
            support = _support(law)
            if support is not None and not tensors_of(support) and not support.check(data).all():
                raise ValueError(
                    f"{called('data', name)} has values outside the support of a "
                    f"{type(law).__name__}, {support}. Choose another law, or give it "
                    "validate_args=False."
                )


class Observations(Likelihood):
    """Data with no likelihood. The outputs are data too, and must pair off with them."""

    data: dict[str, Tensor]

    def __init__(self, data: Any) -> None:
        if data is None or (isinstance(data, Mapping) and not data):
            raise TypeError(
                "A Simulator needs a `likelihood`, or else the `data` that its random outputs are "
                "to be compared with."
            )
        super().__init__(_no_law, data)
        if (size := self.flattened()[0].size) > MAX_DATA:
            raise ValueError(
                f"data has {size:,} numbers, and with no likelihood the limit is {MAX_DATA:,}. Bin "
                "or summarise them, in `simulate` too."
            )

    def flattened(self) -> tuple[Layout, Tensor]:
        """The layout of the data, and all their numbers `[M]`."""
        layout = Layout(Layout.of(self.data).shapes.items(), self.labels)
        return layout, torch.cat([part.flatten() for part in self.data.values()])

    def order(self, outputs: Layout) -> list[int]:
        """For each number of the data, its place among the `outputs`; or a refusal."""
        places = outputs.unpack(torch.arange(outputs.size, device="cpu"))
        by_column = bool(self.columns) and set(self.columns) == set(places)
        labels = dict.fromkeys(self.columns, self.labels[BARE][:1]) if by_column else self.labels
        for (name, axis), order in pair_off(outputs.labels, labels).items():
            places[name] = places[name].movedim(axis, 0)[order].movedim(0, axis)
        if by_column and len({part.shape for part in places.values()}) == 1:
            places = {BARE: torch.stack([places[name] for name in self.columns], -1)}
        # One number may come bare or in a list.
        found, wanted = (
            {name: part.shape if part.numel() > 1 else () for name, part in parts.items()}
            for parts in (places, self.data)
        )
        if found != wanted:
            raise ValueError(
                f"The simulator's outputs have {outputs}, but data has {self.flattened()[0]}. With "
                "no likelihood, it must return data of the same names and shapes as the observed."
            )
        return torch.cat([places[name].flatten() for name in self.data]).tolist()


def _no_law(outputs: Any, point: Any) -> NoReturn:
    raise TypeError("This Simulator has no likelihood.")


class _Watched(UserDict[str, Tensor]):
    """A dict that knows which of its entries have not been read."""

    def __init__(self, parts: Mapping[str, Tensor]) -> None:
        super().__init__(parts)
        self.unread = set(parts)

    def __getitem__(self, name: str) -> Tensor:
        self.unread.discard(name)
        return super().__getitem__(name)


def _observations(name: Any, data: Any) -> Tensor:
    try:
        tensor = torch.from_numpy(numbers(data).copy())
    except TypeError as error:
        raise TypeError(
            f"{called('data', name)} must hold numbers in a regular shape, not {error}."
        ) from None
    if not tensor.numel():
        raise ValueError(f"{called('data', name)} is empty.")
    if not tensor.isfinite().all():
        raise ValueError(
            f"{called('data', name)} has {int((~tensor.isfinite()).sum())} values that are NaN, "
            "masked or infinite. Drop missing observations from it, and from the outputs in the "
            "likelihood, or in `simulate` if there is none."
        )
    return tensor


def _names(parts: Mapping[str, Any], noun: str) -> str:
    return f"one {noun}" if BARE in parts else f"a dict of {list(parts)}"


def _log_prob(name: str, law: Any, data: Any) -> Tensor:
    shape = law.batch_shape + law.event_shape
    # Data [T, 1] and a law [T] would broadcast to T * T terms, and to a wrong answer.
    pairs = zip(reversed(shape), reversed(data.shape), strict=False)
    if math.prod(shape[: max(0, len(shape) - data.ndim)]) > 1 or any(
        size not in (1, wanted) for size, wanted in pairs
    ):
        raise ValueError(
            f"The likelihood's law has shape {list(shape)}, but {called('data', name)} has shape "
            f"{list(data.shape)}; reshape one of them."
        )
    terms = law.log_prob(data)
    if (support := _support(law)) not in (None, constraints.real):
        terms = torch.where(support.check(data), terms, -math.inf)
    if checks := list(_argument_checks(law)):
        # A sum is several times quicker than a choice for each term.
        terms = terms + torch.where(reduce(torch.logical_and, checks), 0.0, math.nan)
    return terms


def _support(law: Distribution) -> Any:
    """The support to hold the data to, unless the user has turned validation off."""
    if vars(law).get("_validate_args") is False:
        return None
    try:
        return None if constraints.is_dependent(law.support) else law.support
    except NotImplementedError:
        return None


def _argument_checks(law: Distribution) -> Iterator[Tensor]:
    """What validation would have asserted, as tensors. A negative rate can give a finite value."""
    for part in vars(law).values():
        if isinstance(part, Distribution):
            yield from _argument_checks(part)
    try:
        rules = law.arg_constraints
    except NotImplementedError:
        return
    for name, rule in rules.items():
        value = vars(law).get(name)
        if not isinstance(value, Tensor) or constraints.is_dependent(rule):
            continue
        # Whatever is NaN shows in the terms, and a matrix has been factorised already.
        if rule is not constraints.real and rule.event_dim < 2:
            yield rule.check(value if rule.event_dim or tensors_of(rule) else compact(value)).all()
