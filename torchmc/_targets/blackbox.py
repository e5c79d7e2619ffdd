"""A target that is a NumPy function."""

import inspect
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._rng import borrowed_host_streams, own_stream
from torchmc._space import UNNAMED, Prior, Space, Values, by_name
from torchmc._targets.call import call, describe
from torchmc._targets.target import Target
from torchmc._targets.workers import Workers

_CPU = torch.device("cpu")


class BlackBox(Target):
    """A log likelihood that torch cannot see into: an ODE solver, a simulator, compiled code.

    The density is `prior(point) * exp(fn(point))`; without a prior, `fn` is the whole log density.
    `fn` gets float64 copies, and is never called outside the prior's support.

    Args:
        fn: From one point (a NumPy array, or a dict of them) to a float. A masked value is NaN.
        prior: A `Distribution` or a dict of them. It gives names, shapes and supports.
        noisy: Whether `exp(fn(point))` is a random, unbiased estimate of the likelihood. Each call
            then has a seed of its own. It starts the global streams of NumPy, `random` and torch,
            and a `numpy.random.Generator` that is passed to `fn` if it has a parameter `rng`.
        vectorized: Whether `fn` takes points `[N, ...]` and returns `[N]`.
        executor: A `concurrent.futures.Executor` on which to make the calls. You own it, and
            its workers get `fn` and its data once per run.
        reject_on: Exception types that mean zero density. Any other ends the run.

    Example:
        >>> prior = {"rate": torch.distributions.Gamma(2.0, 1.0)}
        >>> target = BlackBox(lambda p: scipy.stats.poisson.logpmf(7, 3 * p["rate"]), prior)
    """

    _differentiable = False

    def __init__(
        self,
        fn: Callable[..., Any],
        prior: Prior | None = None,
        noisy: bool = False,
        vectorized: bool = False,
        executor: Executor | None = None,
        reject_on: type[Exception] | Iterable[type[Exception]] = (),
    ) -> None:
        super().__init__(None, prior, noisy)
        if not callable(fn):
            raise TypeError(f"fn={fn!r} is not callable; pass a function from a point to a float.")
        if executor is not None and not isinstance(executor, Executor):
            raise TypeError(
                f"executor={executor!r} is not a concurrent.futures.Executor; pass one such as "
                "ProcessPoolExecutor(), or client.get_executor() for Dask."
            )
        self.fn, self.vectorized, self.executor = fn, bool(vectorized), executor
        self.reject_on = _check_reject_on(reject_on)
        self._takes_rng = _takes_rng(fn, self.noisy)
        self._workers: Workers | None = None

    def _placement(self, init: Any = None) -> tuple[torch.dtype, torch.device]:
        return torch.float64, super()._placement(init)[1]

    def _space(self, init: Any = None) -> Space:
        # A run is beginning, and the function's data may have changed since the last one.
        self._workers = None
        return super()._space(init)

    def forward(self, values: Values) -> Tensor:
        """Return `fn` at each of `values` `[C, ...]`, as float64 `[C]` on their device."""
        batch = _Batch(values)
        with own_stream(_CPU), borrowed_host_streams():
            results = self._evaluate(batch) if batch.count else []
        return torch.from_numpy(np.array(results, dtype=np.float64)).to(batch.device)

    def _likelihood(
        self, space: Space, values: Values, inside: Tensor
    ) -> tuple[Tensor, Mapping[str, Tensor], int]:
        count = int(inside.sum())
        if count == len(inside):
            return self(values), {}, count
        result = torch.full(inside.shape, -math.inf, dtype=space.dtype, device=space.device)
        rows = {name: value[inside] for name, value in by_name(values).items()}
        result[inside] = self(rows if space.named else rows[UNNAMED]).to(result)
        return result, {}, count

    def _evaluate(self, batch: "_Batch") -> Sequence[float] | np.ndarray:
        seeds: list[Any] = [None] * batch.count
        if self.noisy or self.executor is not None:
            seeds = torch.randint(2**62, (batch.count,), device="cpu").tolist()
        # If a batch raises, only calls for single points can tell which of them to reject. For a
        # noisy function that second try would bias the estimate.
        if self.vectorized and self.executor is None and not (self.noisy and self.reject_on):
            try:
                result = call(self.fn, self._takes_rng, (), batch.whole(), seeds[0])
            except self.reject_on:
                pass
            else:
                return _checked(result, batch, 0, batch.count)
        model = partial(call, self.fn, self._takes_rng, self.reject_on)
        points = batch.points(keep_axis=self.vectorized)
        if self.executor is None:
            results = [model(point, seed) for point, seed in zip(points, seeds, strict=True)]
        else:
            if self._workers is None or self._workers.executor is not self.executor:
                self._workers = Workers(self.executor, model, noisy=self.noisy)
            results = self._workers.map(points, seeds)
        return [
            result if isinstance(result, float) else _checked(result, batch, row, 1)[0]
            for row, result in enumerate(results)
        ]


class _Batch:
    """Points on the host. The function gets copies, which it may keep or change."""

    def __init__(self, values: Values) -> None:
        self.named, tensors = isinstance(values, dict), by_name(values)
        first = next(iter(tensors.values()))
        self.count, self.device = len(first), first.device
        self.arrays = {name: value.numpy(force=True) for name, value in tensors.items()}

    def whole(self) -> Any:
        copies = {name: array.copy() for name, array in self.arrays.items()}
        return copies if self.named else copies[UNNAMED]

    def points(self, *, keep_axis: bool) -> list[Any]:
        columns = [(a[:, None] if keep_axis else a).copy() for a in self.arrays.values()]
        if not self.named:
            return list(columns[0])
        return [dict(zip(self.arrays, row, strict=True)) for row in zip(*columns, strict=True)]

    def describe(self, row: int) -> str:
        return describe({name: array[row] for name, array in self.arrays.items()})


def _unmasked(result: Any) -> Any:
    """Put NaN at masked entries, which a conversion would replace by the number beneath."""
    if isinstance(result, np.ma.MaskedArray) and result.dtype.kind in "fiu":
        return np.ma.filled(result.astype(np.float64), math.nan)
    return result


def _checked(result: Any, batch: _Batch, row: int, count: int) -> np.ndarray:
    """Return `result` as `count` floats, or name what it is instead."""
    if isinstance(result, Tensor):
        result = result.numpy(force=True)
    try:
        array = np.asarray(_unmasked(result))
    except ValueError:  # ragged, like a log density with extras
        array = np.array(None)
    numeric = array.dtype.kind in "fiu"
    if numeric and (array.shape == (count,) or array.size == count == 1):
        return array.reshape(count)
    got = f"shape {list(array.shape)}" if numeric else reprlib.repr(result)
    if count == 1:
        where, wanted = "at", "one float, such as the sum over all observations"
    else:
        where, wanted = f"for {count} points, the first being", f"{count} floats, one per point"
    raise (ValueError if numeric else TypeError)(
        f"The target returned {got} {where} {batch.describe(row)}; it must return {wanted}."
    )


def _check_reject_on(reject_on: Any) -> tuple[type[Exception], ...]:
    types = tuple(reject_on) if isinstance(reject_on, Iterable) else (reject_on,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in types):
        raise TypeError(
            f"reject_on={reject_on!r} must list exception types, such as (FloatingPointError,)."
        )
    return types


def _takes_rng(fn: Callable[..., Any], noisy: bool) -> bool:
    """Whether `fn` has a parameter `rng` that the user has not filled with a generator."""
    try:
        parameter = inspect.signature(fn).parameters.get("rng")
    except ValueError:  # compiled code often has no signature
        return False
    if parameter is not None and parameter.default is parameter.empty and not noisy:
        raise ValueError("fn takes `rng`, so its values are random; pass noisy=True.")
    return noisy and parameter is not None and parameter.default in (None, parameter.empty)
