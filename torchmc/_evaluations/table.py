"""Evaluations as users hold them: in a pandas table, or in arrays."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchmc._core.labels import Labels, labels_of, reordered
from torchmc._evaluations.evaluation import STATUSES, Columns
from torchmc._evaluations.layout import BARE, Layout, numbers
from torchmc._spaces.space import UNNAMED

_VALUE, _OUTPUTS = "log_likelihood", "outputs"
_NOTES = ("status", "seconds", "seed", "message")
_ENTRY = re.compile(r"(.*)\[(\d+(?:, ?\d+)*)\]", re.DOTALL)

Arrays = dict[str, np.ndarray]


class Given(NamedTuple):
    points: Arrays
    values: list[float]
    outputs: Arrays
    derived: Arrays
    status: list[str]


def to_frame(columns: Columns, outputs: Layout, *, simulates: bool) -> Any:
    """The table that `Archive.to_pandas` describes."""
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_pandas() needs pandas: pip install pandas") from error

    results = {} if simulates else {_VALUE: columns.values}
    if columns.outputs is not None:
        results = outputs.unpack(columns.outputs)
    taken: set[str] = set()
    frames = [
        pandas.DataFrame(
            array.reshape(len(array), math.prod(array.shape[1:])),
            columns=_labels(unused(name or _OUTPUTS, taken), array.shape[1:]),
            copy=False,
        )
        for part in (columns.points, results, columns.derived)
        for name, array in part.items()
    ]
    notes = (
        pandas.Categorical(columns.status, STATUSES),
        columns.seconds,
        pandas.array(columns.seeds, dtype="Int64"),
        pandas.array(columns.messages, dtype="string"),
    )
    names = [unused(name, taken) for name in _NOTES]
    return pandas.concat([*frames, pandas.DataFrame(dict(zip(names, notes, strict=True)))], axis=1)


def unused(name: str, taken: set[str]) -> str:
    """Add underscores to `name` until it is free, and take it."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _labels(name: str, shape: tuple[int, ...]) -> list[str]:
    if not shape:
        return [name]
    return [f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(shape)]


def from_user(
    points: Any,
    values: Any,
    outputs: Any,
    derived: Any,
    expected: Layout | None,
    known: Mapping[str, Layout],
) -> Given:
    """Check the arguments of `Archive.add`, given the parameters and other layouts if known."""
    status = None
    rows = labels_of(points) or next(filter(None, map(labels_of, _parts(points))), [])
    points, values, outputs, derived = (
        _in_order(name, part, rows[:1])
        for name, part in {
            "points": points,
            _VALUE: values,
            _OUTPUTS: outputs,
            "derived": derived,
        }.items()
    )
    if hasattr(points, "columns"):
        table = _Table(points)
        if expected is None:
            expected = Layout.of(table.leading_parameters(), 1)
        points = table.take(expected.shapes, "parameter")
        if values is None and outputs is None:
            values, outputs = table.results(known["outputs"])
        elif _are_names(outputs):
            outputs = table.take(outputs, "output")
        if derived is None:
            derived = [name for name in known["derived"].shapes if table.has(name)]
        if _are_names(derived):
            derived = table.take(derived, "quantity")
        status = table.status()
    elif not isinstance(points, Mapping):
        points = _from_matrix(_array("points", points), expected)
    if (values is None) == (outputs is None):
        raise ValueError(
            "Pass either `log_likelihood` (for a BlackBox) or `outputs` (for a Simulator), or a "
            "DataFrame with columns of that name. For a dict of outputs, list its names: "
            "outputs=['height', 'flow']."
        )
    points = _arrays("points", points)
    if outputs is not None:
        named = isinstance(outputs, Mapping) or set(getattr(outputs, "columns", [0])) == set(
            known["outputs"].shapes
        )
        outputs = _arrays("outputs", outputs) if named else {BARE: _array("outputs", outputs)}
    outputs, derived = outputs or {}, _arrays("derived", {} if derived is None else derived)
    count = len(next(iter(points.values()), ()))
    values = np.full(count, math.nan) if values is None else _array(_VALUE, values)
    lengths = {len(a) for a in (*points.values(), values, *outputs.values(), *derived.values())}
    if lengths != {count} or values.size != count:
        raise ValueError(
            f"Each array needs one row per evaluation, but their lengths are {sorted(lengths)}"
            + ("." if values.size == len(values) else f", and {_VALUE} is {list(values.shape)}.")
        )
    layout = Layout.of(points, 1)
    if expected is not None and layout.shapes != expected.shapes:
        raise ValueError(f"Each of the points has {layout}, but the parameters are {expected}.")
    if not _finite(points, count).all() or (values == math.inf).any():
        raise ValueError(f"The points must be finite, and no {_VALUE} may be +inf; drop such rows.")
    ok = _finite(outputs, count).all(1) if outputs else ~np.isnan(values.ravel())
    found = np.where(ok, "ok", "failed")
    if status is not None:
        # A run is "ok" with gaps in outputs that its likelihood ignored.
        told = np.isin(status, STATUSES[1:]) | (status == "ok") & _finite(outputs, count).any(1)
        found = np.where(told, status, found)
    return Given(points, values.ravel().tolist(), outputs, derived, found.tolist())


def _parts(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, Mapping) else ()


def _in_order(name: str, value: Any, rows: Labels) -> Any:
    """An array or a dict of them, with labelled rows in the order of the points' `rows`."""
    if isinstance(value, Mapping):
        return {key: _in_order(f"{name}[{key!r}]", part, rows) for key, part in value.items()}
    return reordered(name, value, "the points", rows)


def _are_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)


def _finite(arrays: Arrays, count: int) -> np.ndarray:
    return np.isfinite(Layout.of(arrays, 1).pack(arrays, (count,)))


def _array(name: str, value: Any) -> np.ndarray:
    try:
        array = numbers(value)
    except TypeError as error:
        raise TypeError(f"{name} must hold numbers in a regular shape, not {error}.") from None
    if not array.ndim:
        raise ValueError(f"{name} is one number; pass an array with one row per evaluation.")
    return array


def _arrays(name: str, parts: Any) -> Arrays:
    if not (hasattr(parts, "keys") and all(isinstance(key, str) for key in parts)):
        raise TypeError(f"{name} must be a dict from names to arrays.")
    return {key: _array(f"{name}[{key!r}]", parts[key]) for key in parts}


def _from_matrix(matrix: np.ndarray, expected: Layout | None) -> Arrays:
    if expected is None:
        return {UNNAMED: matrix}
    if math.prod(matrix.shape[1:]) != expected.size:
        raise ValueError(
            f"points has shape {list(matrix.shape)}; expected [N, {expected.size}], for {expected}."
        )
    return expected.unpack(matrix.reshape(len(matrix), expected.size))


class _Table:
    """A DataFrame's columns, with those of one array gathered. Each can be taken once."""

    def __init__(self, frame: Any) -> None:
        self.frame, self._taken = frame, set[str]()
        self._entries: dict[str, dict[tuple[int, ...], Any]] = {}
        self._plain = {str(label): label for label in frame.columns}
        for label in frame.columns:
            match = _ENTRY.fullmatch(str(label))
            name, index = (match[1], match[2].split(",")) if match else (str(label), [])
            self._entries.setdefault(name, {})[tuple(map(int, index))] = label

    def has(self, name: str) -> bool:
        label = unused(name, set(self._taken))
        return label in self._plain or label in self._entries

    def take(self, names: Iterable[str], what: str) -> Arrays:
        arrays = {}
        for name in names:
            label = unused(name or _OUTPUTS, self._taken)
            entries = self._entries.get(label)
            if label in self._plain:
                entries = {(): self._plain[label]}
            shape = tuple(np.max(list(entries), axis=0) + 1) if entries else ()
            if not entries or len(entries) != math.prod(shape):
                raise ValueError(
                    f"The table lacks a column for the {what} {label!r}; it has "
                    f"{list(self._entries)[:30]}. The entries of an array go in columns such as "
                    f"'{label}[0]'."
                )
            block = self.frame[[entries[index] for index in sorted(entries)]]
            arrays[name] = _array(f"The column {label!r}", block).reshape(len(block), *shape)
        return arrays

    def leading_parameters(self) -> Arrays:
        """With no target to say otherwise, the columns before the results."""
        names = list(self._entries)
        stop = min((names.index(n) for n in (_VALUE, _OUTPUTS) if n in names), default=len(names))
        return _Table(self.frame).take(names[:stop], "parameter")

    def results(self, outputs: Layout) -> tuple[Any, Any]:
        if outputs.shapes or self.has(_OUTPUTS):
            return None, self.take(outputs.shapes or [BARE], "output")
        return (self.take([_VALUE], "result")[_VALUE] if self.has(_VALUE) else None), None

    def status(self) -> np.ndarray | None:
        label = unused(_NOTES[0], self._taken)
        return np.asarray(self.frame[label], dtype=str) if label in self._plain else None
