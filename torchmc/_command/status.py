"""`torchmc status`. It takes no lock and writes nothing."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchmc._core.wording import duration, outlook
from torchmc._storage.heartbeat import (
    FAILED,
    FINISHED,
    RUNNING,
    SILENCE,
    Standing,
    read_heartbeat,
)


def status_lines(path: Path) -> Iterator[str]:
    """Those that a live run's heartbeat gives come first, before its checkpoint is read."""
    for name, words in _rows(path):
        yield f"{name:<13}{words}"


def _rows(path: Path) -> Iterator[tuple[str, str]]:
    beat = read_heartbeat(path)
    if beat is not None and beat.is_alive:
        yield from _standing(beat, _alive(beat))
        if beat.error or beat.driver == "infer" or not path.exists():
            yield "error", beat.error or "not measured yet"
        else:
            yield "error", f"{_accuracy(_load(path))}, at the latest save"
        return
    result = _load(path)
    if (run := result._contents["result"].get("run")) is None:
        yield "state", "not recorded: the file is of an earlier release, or was reweighted"
        yield "evaluations", _counts(result, None)
    else:
        saved = Standing(**run["standing"])
        latest = beat if beat is not None and beat.time > saved.time else saved
        if latest.state != RUNNING:  # a step that was cut short is no part of the result
            counts = "num_evaluations", "num_failed", "num_lost"
            latest = latest._replace(**{key: getattr(result, key) for key in counts})
        yield from _standing(latest._replace(num_busy=None), _ended(latest, beat is not None))
    yield "error", _accuracy(result)
    yield from (("warning", message) for message in result.warnings)


def _load(path: Path) -> Any:
    path.stat()  # so that a wrong path is refused before the wait for torch
    from torchmc._results import load

    return load(path)


def _alive(beat: Standing) -> str:
    words, age = f"running on {beat.host}, as process {beat.pid}", time.time() - beat.time
    if age > SILENCE:
        return f"{words}, but silent for {duration(age)}: suspended, or in a call that blocks"
    return words if beat.is_local else f"{words}; last heard from {duration(age)} ago"


def _ended(last: Standing, has_heartbeat: bool) -> str:
    when = f"on {last.host}, {duration(time.time() - last.time)} ago"
    if last.state == FINISHED:
        return f"finished {when}"
    if last.state == FAILED:
        words = f"stopped {when}, by {last.cause}"
    elif last.state != RUNNING:
        words = f"stopped {when}, by its time limit"
    elif not has_heartbeat:
        words = f"not running from this file, which was saved {when}"
    elif last.is_local:
        words = f"not running: killed {when}"
    else:
        words = f"probably killed {when}, when it was last heard from"
    return f"{words}; resume=True goes on"


def _standing(standing: Standing, state: str) -> Iterator[tuple[str, str]]:
    yield "run", f"{standing.driver}, for {duration(standing.seconds)}"
    yield "state", state
    if standing.state != FINISHED:
        yield "phase", standing.place
    yield "evaluations", _counts(standing, standing.max_evaluations)
    yield "workers", _workers(standing)
    if standing.state != FINISHED:
        yield "remaining", outlook(standing.calls_left, standing.seconds_left) or "not known yet"


def _counts(source: Any, limit: int | None) -> str:
    budget = f" of at most {limit:,}" if limit else ""
    return (
        f"{source.num_evaluations:,} done{budget}, {source.num_failed:,} failed, "
        f"{source.num_lost:,} lost"
    )


def _workers(standing: Standing) -> str:
    count, now, share = standing.num_workers, standing.num_busy, standing.busy
    words = f"{count:,}" if now is None else f"{now:,} of {count:,} busy now"
    return words if share is None else f"{words}; in the model {share:.0%} of the time"


def _accuracy(result: Any) -> str:
    from torchmc._results.accuracy import accuracy

    return accuracy(result)
