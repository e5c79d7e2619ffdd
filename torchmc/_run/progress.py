"""The progress bar."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tqdm import tqdm

_REDRAW_SECONDS = 0.1
_SHARE_ONLY = "{desc} {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"


class Status(NamedTuple):
    """Where a run stands.

    Attributes:
        place: A few words, such as "warm-up" or "beta = 0.3". Messages quote them too.
        done: How many of `unit` lie behind.
        total: How many there will be, if that is known.
        unit: Such as "steps"; None shows a percentage alone.
        detail: Text for the end of the line.
    """

    place: str
    done: float
    total: float | None
    unit: str | None = None
    detail: str = ""


@contextmanager
def progress_bar(status: Callable[[], Status], *, enabled: bool) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. It calls `status` only when the bar redraws."""
    if not enabled:
        yield lambda: None
        return
    first, next_redraw = status(), 0.0

    def redraw() -> None:
        nonlocal next_redraw
        place, done, bar.total, _, detail = status()
        bar.set_description_str(place, refresh=False)
        bar.set_postfix_str(detail, refresh=False)
        bar.update(max(0, done - bar.n))
        next_redraw = time.monotonic() + _REDRAW_SECONDS

    with tqdm(
        desc=first.place,
        initial=first.done,
        total=first.total,
        unit=f" {first.unit}",
        bar_format=None if first.unit else _SHARE_ONLY,
        dynamic_ncols=True,
        miniters=0,
    ) as bar:
        yield lambda: redraw() if time.monotonic() >= next_redraw else None
        redraw()
