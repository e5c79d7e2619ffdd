"""An append-only side file for draws, so that a save costs the same however long the run."""

import io
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc._storage.files import plain, read_file

# Tensors that grow along axis 1, all to the same length.
Rows = dict[str, Tensor]

_HEADER = 8


class Extent(NamedTuple):
    """The part of a journal that counts. Bytes past it come from a save that never finished."""

    num_rows: int = 0
    num_bytes: int = 0
    checksum: int = 0


def blank_like(later: Tensor, length: int) -> Tensor:
    """NaN for the `length` rows that came before a key first appeared."""
    return later.new_full((len(later), length, *later.shape[2:]), torch.nan)


def journal_path(path: Path) -> Path:
    return path.with_name(path.name + ".draws")


def append_rows(path: Path, extent: Extent, rows: Rows) -> Extent:
    """Write `rows` after `extent` in the journal of the checkpoint `path`."""
    buffer = io.BytesIO()
    torch.save(plain(rows), buffer)
    record = buffer.tell().to_bytes(_HEADER, "little") + buffer.getvalue()
    with journal_path(path).open("r+b" if extent.num_bytes else "wb") as file:
        file.seek(extent.num_bytes)
        file.write(record)
        file.flush()
        os.fsync(file.fileno())
    return Extent(
        extent.num_rows + next(iter(rows.values())).shape[1],
        extent.num_bytes + len(record),
        zlib.crc32(record, extent.checksum),
    )


def read_with_rows(path: Path) -> dict[str, Any]:
    """Read a file, and put the rows of its journal, if it has one, in front of its own."""
    contents = read_file(path)
    extent = Extent(**contents.get("journal", {}))
    if not extent.num_bytes:
        return contents
    journal = journal_path(path)
    data = journal.read_bytes()[: extent.num_bytes] if journal.exists() else b""
    if len(data) < extent.num_bytes or zlib.crc32(data) != extent.checksum:
        raise ValueError(
            f"{path} is an unfinished run whose first {extent.num_rows:,} draws are in {journal}, "
            "and that file is missing, truncated or from another run. Keep the two together."
        )
    parts, stream = [], io.BytesIO(data)
    while size := int.from_bytes(stream.read(_HEADER), "little"):
        parts.append(torch.load(io.BytesIO(stream.read(size)), weights_only=True))
    parts.append(contents["rows"])
    for part in parts:
        length = next(iter(part.values())).shape[1]
        part |= {k: blank_like(v, length) for k, v in parts[-1].items() if k not in part}
    contents["rows"] = {key: torch.cat([part[key] for part in parts], 1) for key in parts[-1]}
    return contents
