"""Keeping track of where a run stands, for its bar, its heartbeat and its file."""

import math
import platform
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmc._core.wording import outlook
from torchmc._diagnosis.widths import has_free_prior, prior_record
from torchmc._evaluations.call import describe
from torchmc._run.budget import Budget
from torchmc._run.job import Job
from torchmc._run.progress import Status
from torchmc._storage.heartbeat import RUNNING, Standing, this_process
from torchmc._targets.costly import CostlyTarget

_DRIVERS = {"chains": "sample", "posterior": "infer"}
# A look at a job may wait for a device, so the steps of a torch target get one only so often.
_LOOK_SECONDS = 0.2
# Calls under way are not yet counted as work, which matters until each worker has ended a few.
_CALLS_EACH = 3


class _Look(NamedTuple):
    """What the job said after a step, and how many calls the archive had by then."""

    status: Status
    num_evaluations: int
    num_written: int


class Watch:
    """The job is asked only between steps. What a costly target counts is read at any time.

    Args:
        earlier: The entry "result" of the file that is being resumed.

    Attributes:
        state: With `cause`, as in a `Standing`.
    """

    def __init__(
        self, job: Job[Any], budget: Budget, earlier: Mapping[str, Any], identity: Mapping[str, Any]
    ) -> None:
        self.state, self.cause = RUNNING, ""
        self._job, self._budget, self._seed = job, budget, identity.get("seed")
        self._driver = identity.get("driver") or _DRIVERS.get(job.kind, job.kind)
        self._process, target = this_process(), job.density.target
        self._costly = target if isinstance(target, CostlyTarget) else None
        self._ledger = None if self._costly is None else self._costly._ledger
        self._seconds_before = earlier.get("run", {}).get("standing", {}).get("seconds", 0.0)
        self._spent_before = earlier.get("num_evaluations", 0)
        self._began, self._next_look = time.monotonic(), -math.inf
        starting = Status("resuming" if earlier else "starting", 0, None)
        # A resumed run takes over its count of rows only with its first look.
        self._last = _Look(starting, self._spent_before, -1 if earlier else self._num_written())
        self._num_faults, self._num_workers = 0, 1
        self._offered = self._busy_seconds = 0.0
        self._counted, self._offered_until = self._began, 0.0

    def _num_written(self) -> int:
        return self._ledger.archive.num_written if self._ledger else 0

    def glance(self) -> None:
        """After each step, since the next may take hours."""
        if self._costly is not None or time.monotonic() >= self._next_look:
            self.look()

    def look(self) -> Status:
        """The job's status, with the estimate of what is left in its `detail`."""
        status, tally = self._job.status(), self._job.density.tally
        status = status._replace(left=0) if self._job.finished else status
        count = status.done if status.unit == "evaluations" else tally.num_evaluations
        self._last = _Look(status, int(count), self._num_written())
        self._num_faults = int(tally.fault_counts[0])
        self._next_look = time.monotonic() + _LOOK_SECONDS
        words = outlook(*self._left(self._last, self._last.num_evaluations))
        return status._replace(detail=", ".join(filter(None, (status.detail, words))))

    def _left(self, look: _Look, spent: int) -> tuple[float | None, float | None]:
        """The calls and the seconds that are still needed, at the pace since this start."""
        done, total, left = look.status.done, look.status.total, look.status.left
        if left is None and total is not None and look.status.unit == "evaluations":
            left = total - done
        elif left is None and total is not None and done:
            left = look.num_evaluations * (total - done) / done
        if left is None:
            return None, None
        left = max(left - (spent - look.num_evaluations), min(left, 1), 0)
        made = spent - self._spent_before
        return left, left * (time.monotonic() - self._began) / made if made > 0 else None

    def standing(self) -> Standing:
        """Any thread may ask for this."""
        look, ledger = self._last, self._ledger
        fresh = self._num_written() - look.num_written if look.num_written >= 0 else 0
        spent = look.num_evaluations + fresh * (self.state == RUNNING)
        calls_left, seconds_left = self._left(look, spent)
        return Standing(
            driver=self._driver,
            state=self.state,
            cause=self.cause,
            **self._process,  # type: ignore[arg-type]
            time=time.time(),
            seconds=self._seconds_before + time.monotonic() - self._began,
            place=look.status.place,
            error=look.status.error,
            num_evaluations=spent,
            max_evaluations=self._budget.max_evaluations,
            num_failed=ledger.failures.count if ledger else self._num_faults,
            num_lost=ledger.num_lost if ledger else 0,
            **self._work(spent - self._spent_before),
            calls_left=calls_left,
            seconds_left=seconds_left,
        )

    def _work(self, num_made: int) -> dict[str, Any]:
        """How busy the workers are, and have been up to the end of the latest call."""
        if self._costly is None or self._ledger is None:
            return {"num_workers": 1, "num_busy": None, "busy": None}
        workers, now = self._costly._workers, time.monotonic()
        count = self._num_workers = workers._count if workers else self._num_workers
        # A cluster may grow and shrink, so its time is summed as it goes.
        self._offered, self._counted = self._offered + count * (now - self._counted), now
        if (seconds := self._ledger.archive.seconds) > self._busy_seconds:
            self._busy_seconds, self._offered_until = seconds, self._offered
        is_known = self._offered_until and (count == 1 or num_made >= _CALLS_EACH * count)
        return {
            "num_workers": count,
            "num_busy": min(workers.num_tasks_out, count) if workers else None,
            "busy": min(self._busy_seconds / self._offered_until, 1.0) if is_known else None,
        }

    def record(self) -> dict[str, Any]:
        """The entries of a result by which it explains itself without its model."""
        run = {"standing": self.standing()._asdict(), "seed": self._seed, "versions": _versions()}
        run |= {"failures": self._failures(), "simulates": self._job.density.target._simulates}
        return {"run": run, "prior": self._prior}

    @cached_property
    def _prior(self) -> dict[str, Tensor] | None:
        space = self._job.density.space
        with suppress(Exception):  # a run needs no draws from its prior, so any may be refused
            return prior_record(space) if has_free_prior(space) else None
        return None

    def _failures(self) -> list[tuple[str, int, str]]:
        """Of the latest failed calls, each message with its count and a point."""
        if self._ledger is None or not (latest := self._ledger.failures.pack()["failed"]):
            return []
        layout, points = self._ledger.reader.layout, {why: point for point, why in latest}
        return [
            (why, count, describe(layout.unpack(np.array(points[why]))))
            for why, count in Counter(why for _, why in latest).most_common()
        ]


@cache
def _versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__), "NumPy": np.__version__}
    with suppress(metadata.PackageNotFoundError):
        found = {"torchmc": metadata.version("torchmc")} | found
    return found | {"Python": platform.python_version()}
