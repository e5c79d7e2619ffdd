"""A copy of the draws that outlives the driver, and the worker processes."""

import os
import pickle
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch.distributions import Transform

from torchmc._pyro.workers import Params


class DrawFolder:
    """A private temporary folder with one file per chain, removed when its kernel is.

    A file is the one place that a worker, even a killed one, and its parent can both reach. It also
    leaves `StreamingMCMC` its constant memory.
    """

    def __init__(self) -> None:
        self.path = Path(tempfile.gettempdir(), f"torchmc-{uuid.uuid4().hex}")
        weakref.finalize(self, _remove, self.path, os.getpid())

    def open(self, like: Params, transforms: Mapping[str, Transform]) -> "DrawFile":
        """Begin the file of a chain whose unconstrained draws look `like` this."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        return DrawFile(self.path / f"{time.time_ns():020}-{os.getpid()}", like, transforms)

    def read(self) -> list[Params]:
        """The constrained draws of each chain, `[draw, ...]` by site, in the order they began."""
        return [_read(path) for path in sorted(self.path.glob("*")) if path.stat().st_size]


class DrawFile:
    """A pickled header, and then the raw bytes of one draw after another."""

    def __init__(self, path: Path, like: Params, transforms: Mapping[str, Transform]) -> None:
        self._names = list(like)
        self._file = path.open("xb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._file.write(pickle.dumps((like, {name: transforms[name] for name in like})))
        self._last: Params | None = None
        self._row = b""

    def append(self, params: Params) -> None:
        if params is not self._last:
            self._row = b"".join(params[name].numpy(force=True).tobytes() for name in self._names)
            self._last = params
        self._file.write(self._row)


def _read(path: Path) -> Params:
    with path.open("rb") as file:
        like, transforms = pickle.load(file)
        data = file.read()
    arrays = {name: value.numpy(force=True) for name, value in like.items()}
    row = np.dtype([(name, array.dtype, array.shape) for name, array in arrays.items()])
    # A worker that was killed may have left half a row.
    rows = np.frombuffer(data, row, count=len(data) // row.itemsize)
    return {
        name: transforms[name].inv(torch.from_numpy(rows[name].copy()).to(value.device))
        for name, value in like.items()
    }


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker inherits the finaliser
        shutil.rmtree(path, ignore_errors=True)
