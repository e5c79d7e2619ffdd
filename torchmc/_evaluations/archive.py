"""Every evaluation of one model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchmc._evaluations.database import INDEX, Database
from torchmc._evaluations.evaluation import NOTHING, Columns, Evaluation
from torchmc._evaluations.layout import Layout
from torchmc._evaluations.table import from_user, to_frame
from torchmc._storage.files import PathLike, as_path

_FIELDS = "point, value, status, seconds, seed, message, derived"
_INSERT = f"INSERT INTO evaluations ({_FIELDS}, outputs, run, jacobian) VALUES (?{', ?' * 9})"
# SQLite stores NaN as NULL. Python would seek an adapter for None, as for bytes, in every row.
_NULL = math.nan
_KEYS_PER_QUERY = 500
_CHUNK_BYTES = 2**24
# Two points this close, relative to the size of each parameter, differ by rounding alone.
_ROUNDING = 1e-13
_ANOTHER = "It belongs to another model; choose another path for this one."


class Archive:
    """The evaluations of one model, in an SQLite file or in memory.

    A `BlackBox` or `Simulator` has one as its attribute `archive`. Open it by its path to look at
    it without the model, also while a run writes to it. Looking changes nothing.

    Args:
        path: The file, or a folder that holds it as `evaluations.sqlite`. Without a path the
            archive is in memory; pass it as `archive=` to let several runs or targets share it.
        create: Whether to make the file, and its folders, if there is none.

    Attributes:
        path: The file, or None.

    Example:
        >>> table = Archive("runs/model").to_pandas()
        >>> table.nlargest(5, "log_likelihood")
    """

    def __init__(self, path: PathLike | None = None, *, create: bool = False) -> None:
        self.path: Path | None = None if path is None else as_path("archive", path)
        if self.path is not None:
            if self.path.is_dir():
                self.path /= "evaluations.sqlite"
            if not (create or self.path.exists()):
                raise FileNotFoundError(f"There is no archive {self.path}; create=True makes one.")
            self.path.parent.mkdir(parents=True, exist_ok=True)
        self._database = Database(self.path)
        self._layouts: dict[str, Layout] = {}
        # The parameters of the target that uses this archive, in its order, and whether it
        # returns outputs.
        self._expected: Layout | None = None
        self._simulates: bool | None = None
        self._has_added = False

    def __len__(self) -> int:
        return self._database.run("SELECT max(id) FROM evaluations")[0][0] or 0

    def __repr__(self) -> str:
        return f"Archive({len(self):,} evaluations, {self.path or 'in memory'})"

    def to_pandas(self, *, outputs: bool = True) -> Any:
        """One row per evaluation, in the order in which they returned.

        The columns are the parameters, `log_likelihood` or a simulator's outputs, the derived
        quantities, `status`, `seconds`, `seed` and `message`. An array has a column for each entry,
        such as `w[0]`. A name that an earlier column has taken gets a trailing underscore.

        Args:
            outputs: Whether to include a simulator's outputs, which may be many.
        """
        columns = self._read(outputs=outputs)
        simulates = bool(self._database.fact("simulates"))
        return to_frame(columns, self._layout("outputs"), simulates=simulates)

    def jacobian(self, row: int) -> np.ndarray | None:
        """`[M, S]`, the Jacobian that came with a row of `to_pandas`; None if none did.

        Its rows and columns are that table's outputs and parameters, in the same order.
        """
        return self._jacobian("id = ?", range(len(self))[row] + 1)

    def add(
        self, points: Any, log_likelihood: Any = None, *, outputs: Any = None, derived: Any = None
    ) -> None:
        """Add N evaluations that were made elsewhere. The next run repeats one, to check them.

        Args:
            points: A dict of arrays `[N, ...]`, an array `[N, D]` in the prior's order, or a
                DataFrame with the columns that `to_pandas` gives. Leave out fast parameters.
            log_likelihood: `[N]`, for a `BlackBox`: what its function returns, without the prior.
                NaN is a failed call. By default the DataFrame's column of this name.
            outputs: For a `Simulator`: an array `[N, ...]` or a dict of them; or the names of
                the DataFrame's columns that make up that dict. By default, as in this archive.
            derived: A dict of arrays `[N, ...]`, or names of the DataFrame's columns.
        """
        stored = self._layout("points") if len(self) else None
        known = {name: self._layout(name) for name in ("outputs", "derived")}
        given = from_user(points, log_likelihood, outputs, derived, self._expected or stored, known)
        simulates = bool(given.outputs)
        if self._simulates not in (None, simulates):
            wanted = "outputs" if self._simulates else "log_likelihood"
            raise ValueError(f"This archive's target needs `{wanted}` for each point.")
        count = len(given.status)
        try:
            with self._database.transaction():
                layout = self._hold(Layout.of(given.points, 1), simulates=simulates)
                flat = None
                if simulates:
                    flat = self._hold_outputs(Layout.of(given.outputs, 1)).pack(
                        given.outputs, (count,)
                    )
                self._hold_derived(Layout.of(given.derived, 1))
                self._database.set_fact("unchecked", len(self))
                evaluations = [
                    Evaluation(
                        *(point.tobytes(), layout, None, math.nan, status, given.values[row]),
                        flat[row] if flat is not None and status in ("ok", "failed") else None,
                        {name: part[row] for name, part in given.derived.items()},
                    )
                    for row, (point, status) in enumerate(
                        zip(layout.pack(given.points, (count,)), given.status, strict=True)
                    )
                ]
                self._write(evaluations)
        except BaseException:
            self._layouts.clear()
            raise
        self._has_added = True

    def _layout(self, part: str) -> Layout:
        """That of the stored "points", "outputs" or "derived"; empty if there are none."""
        self._layouts[part] = Layout(self._database.fact(part) or ())
        return self._layouts[part]

    def _set_layout(self, part: str, layout: Layout) -> Layout:
        self._database.set_fact(part, list(layout.shapes.items()))
        self._layouts[part] = layout
        return layout

    def _hold(self, layout: Layout, *, simulates: bool, noisy: bool | None = None) -> Layout:
        """Get ready for points of `layout`, and return their stored order; or refuse them."""
        database, where = self._database, f"The archive {self.path or 'in memory'}"
        if not len(self):
            with database.transaction():
                if not len(self):
                    database.set_fact("simulates", simulates)
                    database.set_fact("noisy", bool(noisy))
                    if self._layout("points").shapes != layout.shapes:
                        self._set_layout("points", layout)
                    return self._layout("points")
        stored = self._layout("points")
        if stored.shapes != layout.shapes:
            raise ValueError(f"{where} has the parameters {stored}, not {layout}. {_ANOTHER}")
        if database.fact("simulates") != simulates:
            kinds = ["log likelihoods", "a simulator's outputs"]
            raise ValueError(
                f"{where} holds {kinds[not simulates]}, not {kinds[simulates]}. {_ANOTHER}"
            )
        if noisy is False and database.fact("noisy"):
            raise ValueError(f"{where} holds noisy values; pass noisy=True, or another path.")
        return stored

    def _hold_outputs(self, layout: Layout) -> Layout:
        """The stored order of outputs, which the first ones decide."""
        stored = self._layouts.get("outputs")
        if stored is None or not stored.shapes:
            with self._database.transaction():
                stored = self._layout("outputs")
                if not stored.shapes:
                    stored = self._set_layout("outputs", layout)
        if stored.shapes != layout.shapes:
            raise ValueError(f"The outputs have {layout}, and earlier ones had {stored}.")
        return stored

    def _hold_derived(self, layout: Layout) -> None:
        """New names go to the end, so that earlier rows are merely shorter."""
        if layout.shapes.items() <= self._layouts.get("derived", Layout()).shapes.items():
            return
        with self._database.transaction():
            stored = self._layout("derived").shapes
            for name, shape in layout.shapes.items():
                if stored.get(name, shape) != shape:
                    raise ValueError(
                        f"The derived quantity {name!r} has shape {list(shape)}, and earlier ones "
                        f"had {list(stored[name])}."
                    )
            self._set_layout("derived", Layout({**stored, **layout.shapes}.items()))

    def _write(self, evaluations: Sequence[Evaluation], run: int | None = None) -> None:
        derived = self._layouts.get("derived") or self._layout("derived")
        rows = [
            (
                *(bytearray(e.key), e.value, e.status, e.seconds),
                _NULL if e.seed is None else e.seed,
                _NULL if e.message is None else e.message,
                derived.pack(e.derived).tobytes() if derived.size else _NULL,
                _NULL if e.outputs is None else e.outputs.tobytes(),
                _NULL if run is None else run,
                _NULL if e.jacobian is None else e.jacobian.tobytes(),
            )
            for e in evaluations
        ]
        outputs = self._layouts.get("outputs")
        self._database.run_each(_INSERT, rows, 1 + 8 * (outputs.size if outputs else 0))
        for evaluation in evaluations:
            evaluation.jacobian = None

    def _jacobian(self, condition: str, argument: Any) -> np.ndarray | None:
        if not self._database.has_column("jacobian"):
            return None
        query = f"SELECT jacobian FROM evaluations WHERE {condition} AND jacobian IS NOT NULL"
        found = self._database.run(f"{query} ORDER BY id DESC LIMIT 1", (argument,))
        size = self._layout("outputs").size
        return np.frombuffer(found[0][0]).reshape(size, -1).copy() if found else None

    def _jacobian_at(self, key: bytes) -> np.ndarray | None:
        if self.path is None:
            self._database.run(INDEX)
        return self._jacobian("point = ?", key)

    def _forget_jacobians(self) -> None:
        self._database.run("UPDATE evaluations SET jacobian = NULL WHERE jacobian IS NOT NULL")

    def _retract(self, evaluations: Sequence[Evaluation]) -> None:
        """Give the last row without density at each point the status that its call has now."""
        if self.path is None:
            self._database.run(INDEX)
        self._database.run_each(
            "UPDATE evaluations SET status = ?, value = NULL, message = ? WHERE id = (SELECT "
            "max(id) FROM evaluations WHERE point = ? AND (status = 'failed' OR value = ?))",
            [(e.status, e.message, bytearray(e.key), -math.inf) for e in evaluations],
        )

    def _find(self, keys: Sequence[bytes], start: int = 0) -> dict[bytes, tuple[int, Evaluation]]:
        """For each point whose result is known from row `start` on, its last row."""
        if self.path is None:
            self._database.run(INDEX)
        rows = []
        for first in range(0, len(keys), _KEYS_PER_QUERY):
            some = keys[first : first + _KEYS_PER_QUERY]
            rows += self._database.run(
                f"SELECT max(id), {_FIELDS}, outputs FROM evaluations WHERE +id > ? AND status IN "
                f"('ok', 'failed') AND point IN ({', '.join('?' * len(some))}) GROUP BY point",
                (start, *some),
            )
        layouts = [self._layout(part) for part in ("points", "derived")] if rows else []
        return {row[1]: (row[0] - 1, _evaluation(row[1:], *layouts)) for row in rows}

    def _outputs_at(self, points: Mapping[str, np.ndarray]) -> np.ndarray:
        """`[N, M]`, the latest outputs at each of `points`; NaN where there are none.

        A result's draws are mapped from free coordinates anew, which can change their last bits.
        """
        from scipy.spatial import KDTree

        layout, count = self._layout("points"), len(next(iter(points.values())))
        wanted, back = np.unique(layout.pack(points, (count,)), axis=0, return_inverse=True)
        outputs = np.full((len(wanted), self._layout("outputs").size), math.nan)
        scale = np.abs(wanted).max(0, initial=np.finfo(np.float64).tiny)
        stored, gaps = wanted.copy(), np.full(len(wanted), math.inf)
        for columns in self._chunks(outputs=False):
            answered = np.isin(columns.status, ("ok", "failed"))
            rows = layout.pack(columns.points, (len(answered),))[answered]
            rows = rows[(np.abs(rows) <= 2 * scale).all(1)]
            gap, nearest = KDTree(rows / scale).query(
                wanted / scale, distance_upper_bound=_ROUNDING
            )
            closer = gap < gaps
            stored[closer], gaps[closer] = rows[nearest[closer]], gap[closer]
        keys = [row.tobytes() for row in stored]
        found = self._find(keys)
        for row, key in enumerate(keys):
            if key in found and found[key][1].outputs is not None:
                outputs[row] = found[key][1].outputs
        return outputs[back.ravel()]

    def _select(self, condition: str, *arguments: Any) -> list[Evaluation]:
        query = f"SELECT {_FIELDS}, outputs FROM evaluations WHERE {condition} ORDER BY id"
        rows = self._database.run(query, arguments)
        layouts = [self._layout(part) for part in ("points", "derived")]
        return [_evaluation(row, *layouts) for row in rows]

    def _row(self, row: int) -> Evaluation:
        return self._select("id = ?", row + 1)[0]

    def _latest(self, limit: int) -> tuple[list[int], np.ndarray, np.ndarray]:
        """The rows, points and values of the last calls that runs made and that came back.

        A value is not finite where there is no density, and 0 for a simulator's outputs.
        """
        found = self._database.run(
            "SELECT id - 1, point, CASE status WHEN 'ok' THEN coalesce(value, 0) END FROM "
            "evaluations WHERE status IN ('ok', 'failed') AND seconds IS NOT NULL ORDER BY id DESC "
            "LIMIT ?",
            (limit,),
        )
        rows, keys, values = ([row[field] for row in reversed(found)] for field in range(3))
        points = np.frombuffer(b"".join(keys)).reshape(len(rows), self._layout("points").size)
        return rows, points, np.array(values, dtype=np.float64)

    def _latest_seeded(self) -> Evaluation | None:
        """The last good call that had a seed to itself. Those of a batch share one."""
        rows = self._select(
            "id = (SELECT id FROM evaluations e WHERE status = 'ok' AND coalesce(value, 0) > "
            "-1e300 AND seed IS NOT NULL AND NOT EXISTS (SELECT 1 FROM evaluations WHERE id IN "
            "(e.id - 1, e.id + 1) AND seed = e.seed) ORDER BY id DESC LIMIT 1)"
        )
        return rows[0] if rows else None

    def _best(self, start: int, limit: int) -> Evaluation | None:
        """The highest, or else the first, of the next `limit` rows that are "ok"."""
        rows = self._select(
            "id = (SELECT id FROM (SELECT id, value FROM evaluations WHERE id > ? AND status = "
            "'ok' AND coalesce(value, 0) BETWEEN -1e300 AND 1e300 LIMIT ?) ORDER BY value DESC, id "
            "LIMIT 1)",
            *(start, limit),
        )
        return rows[0] if rows else None

    def _read(self, start: int = 0, limit: int | None = None, *, outputs: bool = True) -> Columns:
        """The rows from `start` on, at most `limit` of them."""
        stop = len(self) if limit is None else min(len(self), start + limit)
        count = max(0, stop - start)
        parts = ("points", "derived", "outputs")
        layouts = [
            self._layout(part) if outputs or part != "outputs" else Layout() for part in parts
        ]
        blocks = [np.full((count, layout.size), math.nan) for layout in layouts]
        values, status, seconds, seeds, messages = plain = [], [], [], [], []  # type: ignore[var-annotated]
        query = f"SELECT {_FIELDS}, {'outputs' if outputs else 'NULL'} FROM evaluations"
        step = self._chunk_rows(outputs)
        for first in range(start, stop, step):
            rows = self._database.run(
                f"{query} WHERE id > ? AND id <= ? ORDER BY id", (first, min(stop, first + step))
            )
            point, *fields, derived, output = zip(*rows, strict=True)
            for column, field in zip(plain, fields, strict=True):
                column.extend(field)
            for block, blobs in zip(blocks, (point, derived, output), strict=True):
                _fill(block[first - start :][: len(rows)], blobs)
        return Columns(
            layouts[0].unpack(blocks[0]),
            np.array(values, dtype=np.float64),
            blocks[2] if layouts[2].shapes else None,
            layouts[1].unpack(blocks[1]),
            np.array(status, dtype="U7"),
            np.array(seconds, dtype=np.float64),
            seeds,
            messages,
        )

    def _chunks(
        self, start: int = 0, stop: int | None = None, *, outputs: bool = True
    ) -> Iterator[Columns]:
        """The rows from `start` to `stop`, a few megabytes at a time."""
        step, stop = self._chunk_rows(outputs), len(self) if stop is None else stop
        for first in range(start, stop, step):
            yield self._read(first, min(step, stop - first), outputs=outputs)

    def _chunk_rows(self, outputs: bool) -> int:
        parts = ("points", "derived", "outputs") if outputs else ("points", "derived")
        # Python's objects for one row take about as much as a hundred numbers.
        return 1 + _CHUNK_BYTES // 8 // (100 + sum(self._layout(part).size for part in parts))


def _fill(block: np.ndarray, blobs: Sequence[bytes | None]) -> None:
    if not block.size:
        return
    blank = block[0].tobytes()
    whole = (blob + blank[len(blob) :] if blob else blank for blob in blobs)
    block[:] = np.frombuffer(b"".join(whole)).reshape(block.shape)


def _evaluation(row: Sequence[Any], points: Layout, derived: Layout) -> Evaluation:
    key, value, status, seconds, seed, message, blob, outputs = row
    flat = np.frombuffer(blob or b"")
    known: Mapping[str, np.ndarray] = {
        name: flat[columns].reshape(derived.shapes[name])
        for name, columns in derived.columns.items()
        if columns.stop <= len(flat)
    }
    value, seconds = (math.nan if number is None else number for number in (value, seconds))
    outputs = None if outputs is None else np.frombuffer(outputs)
    return Evaluation(key, points, seed, seconds, status, value, outputs, known or NOTHING, message)
