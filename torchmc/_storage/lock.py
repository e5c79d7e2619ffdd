"""One writer at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Claim `path`, or refuse if a live run has. The system drops a dead process's claim."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory; pass the name of a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the directory {path.parent} first.")
    marker = path.with_name(path.name + ".lock")
    lock = FileLock(marker, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError(
            f"{path} is in use by a run that is still going. Wait for it to end, or choose "
            "another path. load() can read the file meanwhile."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes no open file
            marker.unlink()
        lock.release()
