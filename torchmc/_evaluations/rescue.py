"""A copy on disk of calls that are only in memory, for as long as their run may fail."""

import math
import os
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from torchmc._core.checks import warn_caller
from torchmc._evaluations.archive import Archive
from torchmc._evaluations.evaluation import Evaluation
from torchmc._storage.lock import sole_writer

# Calls that have cost less than this in all are cheap to make again.
_WORTH_SECONDS = 60.0
# Quick calls are copied together, so that it takes about this share of their time; but never are
# more than so many seconds of them at stake.
_COPYING_SHARE, _MOST_AT_STAKE = 0.05, 1.0
_PREFIX, _NAME = "torchmc-calls-", "evaluations.sqlite"
# The fact that marks such a file. It says how many of the run's calls came before the first row.
_FIRST = "rescued"


class Rescue:
    """Copies one run's rows of `source` into a folder of their own, once they have cost a minute.

    Attributes:
        folder: Where that folder goes, if not in the working directory.
    """

    def __init__(self, source: Archive, run: int) -> None:
        self._source, self._run = source, run
        self._copied = self._start = len(source)
        self._first = 0
        self._file: _File | None = None
        self._unsaved, self._allowance = 0.0, _WORTH_SECONDS if source.path is None else math.inf
        self._has_looked = False
        self.folder: Path | None = None

    def look_around(self) -> None:
        """Before the first call, name the files that earlier runs of such a model have left."""
        if self._has_looked:
            return
        self._has_looked, source = True, self._source
        if source.path is not None and source._database.fact(_FIRST) is not None:
            source._database.set_fact(_FIRST, None)  # it is now the user's own
        for left in self._left_behind("") if source.path is None else ():
            if left._layout("points").shapes == source._layout("points").shapes and len(left):
                warn_caller(
                    f"An earlier run that failed or was cut short has left {len(left):,} "
                    f"evaluations in {left.path}. {_advice(left.path)}"
                )

    def resume(self, run: int, num_saved: int) -> tuple[list[Evaluation], Archive | None, int]:
        """Go on with the file that an earlier part of `run` has left, if there is one.

        Returns its calls that came after the first `num_saved`, the file, and the calls in all.
        """
        self._run, self._first = run, num_saved
        left = next(self._left_behind(self._label()), None) if self._source.path is None else None
        if left is None or left.path is None:
            return [], None, num_saved
        # The rows to come must be laid out as those that the file has.
        self._source._hold_derived(left._layout("derived"))
        if left._layout("outputs").shapes:
            self._source._hold_outputs(left._layout("outputs"))
        first = left._database.fact(_FIRST)
        later = left._select("id > ?", num_saved - first)
        total = max(num_saved, first + len(left))
        self._first = total - len(left)
        self._file, self._allowance = self._open(left.path), 0.0
        return later, left, total

    def note(self, evaluations: Sequence[Evaluation]) -> None:
        """Count some calls that have just been written to the source."""
        if self._allowance < math.inf:
            self._unsaved += sum(e.seconds for e in evaluations if not math.isnan(e.seconds))
            if self._unsaved >= self._allowance:
                self._copy()

    def rewrite(self) -> None:
        """Copy this process's rows anew, after some of them have changed."""
        if self._file is not None:
            self._copied = self._start
            self._copy()

    def keep(self, error: BaseException | None = None) -> str | None:
        """Leave any file on disk, and say where: also in the `error` that has ended the run."""
        if self._file is None:
            return None
        self._file.is_kept = True
        self._copy()
        note = f"The run's evaluations are kept in {self._file.path}. {_advice(self._file.path)}"
        if error is not None and note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        return note

    def close(self) -> None:
        """End the run. Its file is removed, unless it was to be kept."""
        if self._file is not None and self._file.owner == os.getpid():
            if self._file.is_kept:
                self._copy()  # the calls that were still under way
            self._file.close()
        self._file, self._allowance = None, math.inf

    def _copy(self) -> None:
        if self._allowance == math.inf:
            return
        began, source = time.perf_counter(), self._source._database
        try:
            with source.held():
                self._file = self._file or self._open(self._new_path())
                with (copy := self._file.archive._database).transaction():
                    if self._copied == self._start:
                        copy.run("DELETE FROM evaluations WHERE id > ?", (self._file.num_found,))
                    copy.copy_from(source, self._copied, self._run)
                self._copied = len(self._source)
        except OSError as error:
            self._allowance = math.inf
            warn_caller(
                f"The run goes on, but its evaluations could not be copied to disk ({error}), and "
                "are lost if it is killed. Give the target an `archive` in a place that has room."
            )
        else:
            seconds = (time.perf_counter() - began) / _COPYING_SHARE
            self._unsaved, self._allowance = 0.0, min(seconds, _MOST_AT_STAKE)

    def _open(self, path: Path) -> "_File":
        file = _File(path)
        file.archive._database.set_fact(_FIRST, self._first)
        # Not every caller says when it is done. An uncaught exception is no good end, though.
        weakref.finalize(self, file.close, unless_crashed=True)
        return file

    def _label(self) -> str:
        return f"{self._run % 2**32:08x}-"

    def _new_path(self) -> Path:
        return Path(tempfile.mkdtemp(prefix=_PREFIX + self._label(), dir=self._places()[0]), _NAME)

    def _places(self) -> list[Path]:
        """Where such folders may be, the best place first. A cluster wipes temporary files."""
        here = [Path.cwd() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())]
        return here if self.folder in (None, *here) else [self.folder, *here]  # type: ignore[list-item]

    def _left_behind(self, label: str) -> Iterator[Archive]:
        """The files that no live run holds."""
        with suppress(FileNotFoundError):  # the working directory has been deleted
            for path in [p for f in self._places() for p in f.glob(f"{_PREFIX}{label}*/{_NAME}")]:
                try:
                    with sole_writer(path):
                        left = Archive(path)
                        is_left = left._database.fact(_FIRST) is not None
                except (OSError, ValueError):  # in use, another user's, or damaged
                    continue
                if is_left:
                    yield left


class _File:
    """The open file, which a lock marks as a live run's."""

    def __init__(self, path: Path) -> None:
        self.path, self.owner, self.is_kept = path, os.getpid(), False
        self._held = ExitStack()
        self._held.enter_context(sole_writer(path))
        self.archive = Archive(path, create=True)
        self._held.callback(self.archive._database.close)
        self.num_found, self._is_open = len(self.archive), True

    def close(self, *, unless_crashed: bool = False) -> None:
        if self._is_open and self.owner == os.getpid():
            self._is_open = False
            self._held.close()
            if not (self.is_kept or (unless_crashed and hasattr(sys, "last_value"))):
                shutil.rmtree(self.path.parent, ignore_errors=True)


def _advice(path: Path | None) -> str:
    return f"To use them, give the target archive={str(path)!r}. If not, delete that folder."
