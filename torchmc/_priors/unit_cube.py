"""A prior in the form that nested samplers take."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from torchmc._core.checks import as_float_tensor, check_int

_BISECTIONS = 60
_PROBES = 64
# So many passes over the probes miss a random choice of chance 0.02 once in 10,000 times.
_PASSES = 4
# As a share of the spread: how far a solver that starts from its last answer may differ.
_HARMLESS = 1e-5
# Normal scores beyond this are 0 or 1 in float64.
_REACH = 8.2


class UnitCube:
    """A prior given by a function from the unit cube to the parameters.

    Samplers move in the cube. The model, the archive and the draws get the function's result.

    Args:
        transform: From a NumPy vector in `(0, 1)^dim` to `dim` numbers: a vector, or a dict of
            numbers and arrays. It may change its argument, but must not be random.
        dim: The number of parameters; or their names, which turn the vector into a dict.
        periodic: The positions, or names, of parameters whose two ends are one point.
        vectorized: Whether `transform` takes `[N, dim]`, and returns values that lead with N. By
            default it is tried on a batch, as `[N, dim]` and as `[dim, N]`, and is given batches
            for as long as that agrees with calling it point by point.

    Example:
        >>> def transform(u):
        ...     return [10 * u[0], scipy.stats.norm.ppf(u[1]), 2 * np.pi * u[2]]
        >>> prior = UnitCube(transform, ["mass", "offset", "phase"], periodic=["phase"])
    """

    def __init__(
        self,
        transform: Callable[[np.ndarray], Any],
        dim: int | Sequence[str],
        *,
        periodic: Iterable[int | str] = (),
        vectorized: bool | None = None,
    ) -> None:
        if not callable(transform):
            raise TypeError(f"transform={transform!r} is not callable; pass a function.")
        self._transform = transform
        # The axis along which `transform` takes and returns many points, if it can.
        self._batch_axis = 0 if vectorized else None
        self._names = _check_names(dim) if isinstance(dim, Iterable) else None
        self._dim = check_int("dim", dim) if self._names is None else len(self._names)
        self._named, first = self._call(np.full((1, self._dim), 0.5), self._batch_axis)
        self._shapes = {name: part.shape[1:] for name, part in first.items()}
        centre = self._join(first)
        if not np.isfinite(centre).all():
            raise ValueError(f"transform returned {centre[0].tolist()} at the cube's centre.")
        self._periodic = self._positions(periodic)
        self._on_trial, self._num_batches = False, 0
        # Tails too, where a transform may branch. The batch is never square.
        shape = _PROBES + (self._dim == _PROBES - 1), self._dim
        unit = 1 / (1 + np.exp(-np.random.default_rng(0).logistic(scale=2.0, size=shape)))
        with warnings.catch_warnings(action="ignore"):
            wanted = self._check_steady(unit)
            if vectorized is None:
                self._try_batches(unit, wanted)

    def _check_steady(self, unit: np.ndarray) -> np.ndarray:
        """The results at `unit`, or a refusal if they change from call to call."""
        first, *others = (
            np.concatenate([self._forward(row) for row in unit[:, None]]) for _ in range(_PASSES)
        )
        slack = _HARMLESS * np.nanmedian(abs(first - np.nanmedian(first, 0)), 0)
        if (varies := ~_same(np.stack(others), first, slack).all((0, 1))).any():
            owners = np.array(self._owners() if self._named else range(self._dim))
            raise ValueError(
                f"The prior's transform is random: at one point of the cube it gave different "
                f"values for the parameters {list(dict.fromkeys(owners[varies].tolist()))}. It "
                "must depend on its argument alone: give each random choice an axis of its own."
            )
        return first

    def _try_batches(self, unit: np.ndarray, wanted: np.ndarray) -> None:
        """Most transforms work on a batch as they stand, and are then a hundred times quicker."""
        for self._batch_axis in (0, -1):
            with suppress(Exception):
                found = np.concatenate([self._forward(unit[:1]), self._forward(unit[1:])])
                if _same(found, wanted).all():
                    self._on_trial = True
                    return
        self._batch_axis = None

    def _owners(self) -> list[str]:
        """The name of each axis's parameter."""
        return [name for name, shape in self._shapes.items() for _ in range(int(np.prod(shape)))]

    def _positions(self, periodic: Any) -> list[int]:
        owners = self._owners()
        found: set[int] = set()
        for key in [periodic] if isinstance(periodic, str | Integral) else periodic:
            if self._named and key in owners:
                found |= {index for index, owner in enumerate(owners) if owner == key}
            elif (
                isinstance(key, Integral) and not isinstance(key, bool) and key in range(self._dim)
            ):
                found.add(int(key))
            else:
                raise ValueError(
                    f"periodic lists {key!r}; pass positions from 0 to {self._dim - 1}"
                    + (f", or names among {list(self._shapes)}." if self._named else ".")
                )
        return sorted(found)

    def _call(self, unit: np.ndarray, axis: int | None) -> tuple[bool, dict[str, np.ndarray]]:
        """Whether the results have names, and each of them with a row for each of `unit`."""
        try:
            given = unit.copy() if axis is None else [np.moveaxis(unit, 0, axis).copy()]
            results = [_copied(self._transform(part)) for part in given]
        except Exception as error:
            error.add_note(f"The prior's transform was given dim={self._dim} numbers in (0, 1).")
            raise

        def gather(parts: list[np.ndarray]) -> np.ndarray:
            return np.stack(parts) if axis is None else np.moveaxis(parts[0], axis, 0)

        if isinstance(results[0], dict):
            return True, {key: gather([result[key] for result in results]) for key in results[0]}
        values = self._join({"x": gather(results)})
        if self._names is None:
            return False, {"x": values}
        return True, dict(zip(self._names, values.T, strict=True))

    def _join(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        values = np.concatenate([part.reshape(len(part), -1) for part in parts.values()], 1)
        if values.shape[1] != self._dim:
            raise ValueError(
                f"transform returned {values.shape[1]} numbers for a cube of dim={self._dim}; it "
                "must return one for each axis. Compute derived quantities in the model."
            )
        return values

    def _forward(self, unit: np.ndarray) -> np.ndarray:
        """`[N, dim]`, the results side by side."""
        if not len(unit):
            return unit
        if not self._on_trial:
            return self._results(unit, self._batch_axis)
        if len(unit) > 1:
            # It may branch on a whole batch where no probe went, so one row of each is repeated.
            self._num_batches += 1
            row = [self._num_batches % len(unit)]
            with suppress(Exception):
                found = self._results(unit, self._batch_axis)
                if _same(found[row], self._results(unit[row], None)).all():
                    return found
            self._on_trial, self._batch_axis = False, None
        return self._results(unit, None)

    def _results(self, unit: np.ndarray, axis: int | None) -> np.ndarray:
        parts = self._call(unit, axis)[1]
        return self._join({name: parts[name] for name in self._shapes})

    def _inverse(self, values: np.ndarray) -> np.ndarray:
        """The points of the cube `[N, dim]` that give `values`; NaN where none is found."""
        from scipy import optimize, special

        def at(scores: np.ndarray) -> np.ndarray:
            return self._forward(special.ndtr(scores.clip(-_REACH, _REACH)))

        # Most transforms treat each axis on its own, and then one bisection serves all axes.
        steps = np.eye(self._dim)
        above, below = at(steps), at(-steps)
        rising, scale = np.diag(above >= below), np.abs(above - below).max(0)
        scores, width = np.zeros_like(values), _REACH
        for _ in range(_BISECTIONS):
            width /= 2
            scores += np.where((at(scores) < values) == rising, width, -width)

        def solved(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
            return (abs(at(found) - wanted) <= 1e-7 * scale + 1e-12 * abs(wanted)).all(1)

        # Bisection ends on the edge of a step, such as those of a parameter that is rounded.
        inward = scores + np.where(rising, 1e-9, -1e-9)
        scores = np.where(
            solved(inward, values)[:, None] > solved(scores, values)[:, None], inward, scores
        )
        for row in np.flatnonzero(~solved(scores, values) & np.isfinite(values).all(1)):
            wanted = values[row : row + 1]
            scores[row] = optimize.least_squares(
                lambda z, y=wanted: np.nan_to_num((at(z[None]) - y)[0] / (scale + (scale == 0))),
                np.zeros(self._dim),
                method="lm",
            ).x
        return np.where(solved(scores, values)[:, None], special.ndtr(scores), np.nan)

    def __repr__(self) -> str:
        name = getattr(self._transform, "__name__", type(self._transform).__name__)
        return f"UnitCube({name}, {self._names or self._dim})"


def _same(found: np.ndarray, wanted: np.ndarray, slack: Any = 0.0) -> np.ndarray:
    return np.isclose(found, wanted, rtol=1e-9, atol=slack, equal_nan=True)


def _copied(result: Any) -> Any:
    if result is None:
        raise TypeError("transform returned None; it must return the parameters.")
    if isinstance(result, Mapping):
        return {str(key): _copied(part) for key, part in result.items()}
    if type(result) is np.ndarray and result.dtype == np.float64:
        return result.copy()
    return as_float_tensor("The result of transform", result).double().numpy(force=True).copy()


def _check_names(names: Any) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    if not listed or len(set(listed)) < len(listed) or not all(isinstance(n, str) for n in listed):
        raise ValueError(f"dim={names!r} must be a number of parameters, or distinct names.")
    return [str(name) for name in listed]
