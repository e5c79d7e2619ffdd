"""An external program as a model. Like `call`, this travels to workers by value."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from torchmc._evaluations.guard import tie

cloudpickle.register_pickle_by_value(sys.modules[__name__])

# {{name}}, {{name[1, 2]}} or {{name:12.5e}}. Single braces and dollars are common in input files.
_SLOT = re.compile(r"\{\{\s*([^{}\[\]:\"]+?)\s*(?:\[([\d,\s]+)\])?\s*(?::([^{}]*))?\}\}")
# Fortran prints 1.5D+03, and drops the letter from an exponent of three digits: 1.5-300.
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])(?:[dD](?=[-+]?\d)|(?=[-+]\d{3}(?!\S)))")
_STREAMS = ("torchmc.stdin", "torchmc.stdout", "torchmc.stderr")
_STDERR_BYTES = 2000


class Program:
    """An executable, as the function of a `Simulator` or a `BlackBox`.

    Each call runs in a new folder, with no shell, and in a process group that the target's
    `timeout` ends as a whole. An exit status other than 0 raises `subprocess.CalledProcessError`
    with the end of stderr, which the archive keeps too. A call that is killed from outside, by
    SIGKILL or SIGTERM, is counted as lost.

    In `command`, `stdin` and the templates, `{{rate}}` stands for a parameter at full precision,
    `{{w[0]}}` for an entry, and `{{rate:12.5e}}` for a Python format. An array gives its entries
    with spaces between, or as separate arguments. A parameter without a name is `{{x}}`. Under
    `noisy=True`, `{{seed}}` is a fresh integer.

    Args:
        command: The executable and its arguments. A `Path` is made absolute; any other relative
            path is within the call's folder.
        read: From a finished call to the model's result. The call has the attributes `stdout`
            (text), `folder` (a `Path`) and `point`. By default, the numbers in `stdout`.
        stdin: The text of the standard input.
        templates: For each file to write into the call's folder, the path of its template.
        folder: Where to make the calls' folders, of which those of failed calls are then left.
            By default they are temporary.
        env: Environment variables to add.

    Example:
        >>> simulate = Program(
        ...     ["./solver", "--rate", "{{rate}}"],
        ...     lambda call: np.loadtxt(call.folder / "heads.txt"),
        ...     templates={"input.nml": "input.template"},
        ... )
    """

    def __init__(
        self,
        command: Sequence[Any],
        read: Callable[[Any], Any] | None = None,
        *,
        stdin: str = "",
        templates: Mapping[str, str | os.PathLike[str]] | None = None,
        folder: str | os.PathLike[str] | None = None,
        env: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(command, str | bytes | os.PathLike) or not len(command):
            raise TypeError(
                f"command={command!r} must be a list such as ['./solver', '{{{{rate}}}}']; there "
                "is no shell to split it."
            )
        if not (read is None or callable(read)):
            raise TypeError(f"read={read!r} is not callable; pass a function of the finished call.")
        if not isinstance(stdin, str) or not isinstance(templates, Mapping | None):
            raise TypeError("stdin must be text, and templates a dict from file names to paths.")
        words = [os.path.abspath(w) if isinstance(w, os.PathLike) else str(w) for w in command]
        executable = shutil.which(os.path.expanduser(words[0]))
        if executable is None:
            raise FileNotFoundError(
                f"{words[0]!r} is no executable file, here or on the PATH. For one in the current "
                "folder, write './name'."
            )
        self._executable, self._arguments = os.path.abspath(executable), words[1:]
        self._read, self._env = read, {name: str(value) for name, value in (env or {}).items()}
        self._folder = None if folder is None else Path(folder).expanduser().resolve()
        self._files = {_STREAMS[0]: stdin}
        for name, path in (templates or {}).items():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(f"templates names {name!r}, which is outside the call's folder.")
            self._files[name] = Path(path).read_bytes().decode(errors="surrogateescape")
        if not any(map(_SLOT.search, [*self._arguments, *self._files.values()])):
            raise ValueError(
                "No parameter would reach the program; write {{name}} in its arguments, in `stdin` "
                "or in a template."
            )

    def __call__(self, point: Any, rng: np.random.Generator | None = None) -> Any:
        values = dict(point) if isinstance(point, Mapping) else {"x": point}
        if rng is not None:
            values.setdefault("seed", rng.integers(1, 2**31))
        command = [self._executable]
        for word in self._arguments:
            alone = _SLOT.fullmatch(word)
            command += _entries(alone, values) if alone else [_filled(word, values)]
        files = {name: _filled(text, values) for name, text in self._files.items()}
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
        folder, keep = Path(tempfile.mkdtemp(prefix="call-", dir=self._folder)), False
        try:
            for name, text in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(text.encode(errors="surrogateescape"))
            self._run(command, folder)
            stdout = (folder / _STREAMS[1]).read_text(errors="replace")
            call = SimpleNamespace(stdout=stdout, folder=folder, point=point)
            return (self._read or _numbers_in_stdout)(call)
        except Exception as error:
            if keep := self._folder is not None:
                error.add_note(f"The call's files are in {folder}.")
            if stderr := _tail(folder / _STREAMS[2]):
                error.add_note(f"The program's stderr ends with:\n{stderr}")
            raise
        finally:
            if not keep:
                shutil.rmtree(folder, ignore_errors=True)

    def _run(self, command: list[str], folder: Path) -> None:
        deadline = getattr(threading.current_thread(), "torchmc_deadline", None)
        lifeline, held = os.pipe()
        # Files, not pipes: no amount of output can block it, and no stray child can hold us up.
        with (
            open(lifeline),
            open(held, "w"),
            open(folder / _STREAMS[0], "rb") as stdin,
            open(folder / _STREAMS[1], "wb") as stdout,
            open(folder / _STREAMS[2], "wb") as stderr,
            subprocess.Popen(
                command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=folder,
                env={**os.environ, "PWD": str(folder), **self._env},
                start_new_session=True,
                pass_fds=[lifeline] if os.name == "posix" else [],
            ) as process,
        ):
            try:
                tie(lifeline, process.pid)
                status = process.wait(deadline and max(0.0, deadline - time.perf_counter()))
            finally:
                with suppress(AttributeError, ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
        if status:
            raise subprocess.CalledProcessError(status, command, stderr=_tail(folder / _STREAMS[2]))


def _entries(slot: re.Match[str], values: Mapping[str, Any]) -> list[str]:
    name, index, form = slot.groups()
    if name not in values:
        hint = " A seed needs noisy=True." if name == "seed" else ""
        raise KeyError(f"{slot[0]} names no parameter; the program gets {list(values)}.{hint}")
    value = np.asarray(values[name])
    if index:
        value = value[tuple(map(int, index.split(",")))]
    return [format(entry, form or "") for entry in value.ravel().tolist()]


def _filled(text: str, values: Mapping[str, Any]) -> str:
    return _SLOT.sub(lambda slot: " ".join(_entries(slot, values)), text)


def _numbers_in_stdout(call: Any) -> np.ndarray:
    try:
        words = _FORTRAN_EXPONENT.sub("e", call.stdout).split()
        return np.array(words, dtype=np.float64)
    except ValueError as error:
        raise ValueError(f"The program printed more than numbers ({error}); pass `read`.") from None


def _tail(path: Path) -> str:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - _STDERR_BYTES))
        return file.read().decode(errors="replace").strip()
    return ""
