"""PEtab's tables as rows of text, and errors that say where in them the fault is."""

import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from petab.v1 import is_valid_identifier


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Put `place` before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    except RecursionError:
        raise ValueError(f"{place}: A formula refers to itself, or is nested too deeply.") from None


@dataclass
class Row:
    """One line of a table. A cell that is empty, NaN or in no column reads as ""."""

    place: str
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        if column not in self.cells and column.lower() in map(str.lower, self.cells):
            raise ValueError(f"The column {column} must be written in just that case.")
        text = self.cells.get(column, "")
        return "" if text.lower() in ("nan", "n/a") or text == "NA" else text

    def required(self, column: str) -> str:
        if not self[column]:
            raise ValueError(f"{column} is missing.")
        return self[column]

    def identifier(self, column: str) -> str:
        if not is_valid_identifier(name := self.required(column)):
            raise ValueError(f"{column} {name!r} must be letters, digits and underscores.")
        return name

    def choice(self, column: str, allowed: Iterable[str], default: str = "") -> str:
        if (word := self[column] or default) not in allowed:
            raise ValueError(f"{column} is {word!r}, but must be one of {', '.join(allowed)}.")
        return word

    def items(self, column: str) -> list[str]:
        return [part.strip() for part in self[column].split(";")] if self[column] else []

    def number(self, column: str, default: float | None = None) -> float:
        if default is not None and not self[column]:
            return default
        return _number(column, self.required(column))

    def numbers(self, column: str) -> list[float]:
        return [_number(column, text) for text in self.items(column)]


def _number(column: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise ValueError(f"{column} holds {text!r}, which is not a number such as 1.5 or 2e-3.")
    return value


def read_rows(folder: Path, files: str | Sequence[str] | None, *columns: str) -> list[Row]:
    """The rows of all `files`, each of which must have these `columns`."""
    names = [files] if isinstance(files, str) else files or []
    return [row for name in names for row in _read_table(folder, name, columns)]


def _read_table(folder: Path, name: str, columns: Sequence[str]) -> Iterator[Row]:
    with blaming(name), open(folder / name, encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter="\t", strict=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in line]) for line in reader]
        except csv.Error as error:
            raise ValueError(
                f"A quotation mark is out of place by line {reader.line_num}."
            ) from error
        (_, header), *lines = [(index, line) for index, line in lines if any(line)] or [(0, [])]
        if missing := [column for column in columns if column not in header]:
            raise ValueError(
                f"The column {missing[0]} is missing from {header}. The first line must name the "
                "columns, with tabs between them."
            )
        if twice := [column for column in header if column and header.count(column) > 1]:
            raise ValueError(f"The column {twice[0]} comes twice.")
    for index, line in lines:
        place = f"{name}, line {index}"
        if any(line[len(header) :]):
            raise ValueError(f"{place}: There are more cells than columns.")
        yield Row(place, {k: v for k, v in zip_longest(header, line, fillvalue="") if k})


def by_identifier(rows: list[Row], column: str) -> dict[str, Row]:
    found: dict[str, Row] = {}
    for row in rows:
        with blaming(row.place):
            first = found.setdefault(row.identifier(column), row)
            if first.cells != row.cells:
                raise ValueError(f"{column} {row[column]!r} is already defined in {first.place}.")
    return found
