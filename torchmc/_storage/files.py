"""One versioned file of tensors and primitives, written atomically."""

import copy
import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._storage.lock import sole_writer
from torchmc._storage.migrations import VERSION, migrate

FORMAT = "torchmc"

PathLike = str | os.PathLike[str]


def as_path(name: str, path: Any) -> Path:
    """Return `path` in absolute form, so that a target may change the working directory."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"{name}={path!r} is not a path; pass a file name such as 'run.pt'.")
    return Path(path).expanduser().resolve()


def snapshot(value: Any) -> Any:
    """Copy nested dicts of tensors on their device, several times faster than `copy.deepcopy`."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, Mapping):
        return {key: snapshot(part) for key, part in value.items()}
    return copy.copy(value)


def plain(value: Any) -> Any:
    """Convert `value` to CPU tensors and primitives, which load without running pickled code."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        # torch.save writes the whole storage behind a view.
        return value.clone() if value.untyped_storage().nbytes() > value.nbytes else value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain(key): plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [plain(part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(
        f"A {type(value).__name__} cannot be saved; keep state in tensors, numbers and strings."
    )


def write_file(path: Path, kind: str, contents: Mapping[str, Any]) -> None:
    """Replace `path` in one step: a reader, or a crash, sees the old file or the new one."""
    contents = plain({"format": FORMAT, "version": VERSION, "kind": kind, **contents})
    temporary = _temporary(path)
    try:
        with temporary.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def save_file(path: PathLike, kind: str, contents: Mapping[str, Any]) -> None:
    """Write a result to a user's path, unless that is the checkpoint of a live run."""
    path = as_path("path", path)
    with sole_writer(path):
        write_file(path, kind, contents)


def read_file(path: Path) -> dict[str, Any]:
    """Read a file onto the CPU and in the present format, or say what is wrong."""
    foreign = f"{path} was not written by torchmc; check the path."
    with path.open("rb") as file:
        try:
            # torch.load does not verify the archive's checksums.
            if zipfile.ZipFile(file).testzip() is not None:
                raise zipfile.BadZipFile("wrong checksum")
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            # torch's own message advises loading the file unsafely.
            raise ValueError(foreign) from None
        except Exception as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a torchmc file. Check the path, restore "
                "a copy, or move the file away to start afresh."
            ) from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise ValueError(foreign)
    if contents.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has format version {contents.get('version')}, from a newer torchmc; this "
            f"release reads up to version {VERSION}. Upgrade torchmc."
        )
    return migrate(contents)


def _temporary(path: Path) -> Path:
    # A fixed name, so that killed runs do not leave a growing pile behind.
    return path.with_name(path.name + ".tmp")
