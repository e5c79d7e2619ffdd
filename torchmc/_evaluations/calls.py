"""Submitting calls and collecting them one by one."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from torchmc._core.rng import borrowed_host_streams, own_stream
from torchmc._evaluations.call import Outcome, describe
from torchmc._evaluations.evaluation import Evaluation
from torchmc._evaluations.outage import OutageWatch
from torchmc._evaluations.reader import Reader
from torchmc._evaluations.spare import OutOfTime, Spare
from torchmc._spaces.space import UNNAMED

_CPU = torch.device("cpu")
# How often the wait for a batch is broken for a look at the clock.
_POLL_SECONDS = 1.0
# A batch may take this many times as long as the last one's calls suggest.
_MARGIN = 10

Finished = list[tuple[Any, Evaluation]]


class Job(NamedTuple):
    """A call to make. `argument` is what the function gets; it may keep or change it."""

    tag: Any
    key: bytes
    argument: Any
    seed: int | None

    @property
    def is_repeat(self) -> bool:
        return isinstance(self.tag, _Repeat)


class Calls:
    """Calls made in this process, inside `collect`. Each is archived as it returns.

    Args:
        model: A partial of `call.call` that takes a point and a seed.
        dtypes: Of each parameter, as the function expects it.
        watch: Is shown each collected evaluation, in the caller's thread, with this object.
        pay: Counts one call beyond so many pending ones, or says that the budget has no room.
    """

    def __init__(
        self,
        model: partial,
        reader: Reader,
        *,
        dtypes: Mapping[str, Any],
        named: bool,
        vectorized: bool,
        watch: Callable[["Calls", Evaluation], None],
        outages: OutageWatch,
        pay: Callable[[int], bool],
    ) -> None:
        self._outages, self._pay, self._on_trial = outages, pay, False
        outages.begin()
        self._model, self._reader, self._watch = model, reader, watch
        self._dtypes, self._named, self._vectorized = dtypes, named, vectorized
        self._queue: deque[Job] = deque()
        self._finished: Finished = []
        self._errors: deque[BaseException] = deque()
        self._num_pending = self._num_repeats = 0
        self._lock = threading.RLock()

    @property
    def num_workers(self) -> int:
        return 1

    @property
    def num_pending(self) -> int:
        """Calls that were submitted, and neither withdrawn nor collected."""
        return self._num_pending

    def submit(self, points: Mapping[str, np.ndarray], tags: Iterable[Hashable]) -> None:
        """Queue a call for each row of `points`. This never waits."""
        self._outages.require_hope()
        with own_stream(_CPU):
            self._enqueue(self._jobs(points, list(tags)))

    def collect(self, wait: bool = True, timeout: float | None = None) -> Finished:
        """The calls that have finished, with their tags; if `wait`, at least one of those pending.

        A call's exception is raised once the results that came before it have been collected.
        """
        with own_stream(_CPU), borrowed_host_streams():
            return self._collect(wait, timeout)

    def withdraw(self, count: int | None = None) -> list[Any]:
        """Drop the calls that have not started, or the last `count`, and return their tags."""
        with self._lock:
            tags: list[Any] = []
            # Repeats stand at the head of the queue.
            while self._queue and len(tags) != count and not self._queue[-1].is_repeat:
                tags.append(self._queue.pop().tag)
            self._num_pending -= len(tags)
        return tags[::-1]

    def map(self, points: Mapping[str, np.ndarray], spare: Spare) -> list[Evaluation]:
        """Evaluate every row, under the caller's own streams; or raise the first error.

        Raises:
            OutOfTime: If `spare` says so while calls are still waiting. At least one is made.
        """
        if self._reader.noisy:  # otherwise these may be the rows of a user's grid
            self._outages.require_hope()
        count = len(next(iter(points.values())))
        jobs = self._jobs(points, range(count))
        results: list[Any] = [None] * count
        if spare.kept:
            results = [spare.take(job.key, job.seed) for job in jobs]
            jobs = [job for job in jobs if results[job.tag] is None]
            for evaluation in filter(None, results):
                self._watch(self, evaluation)
        # A pool cannot always take back what it has been given.
        self._enqueue(jobs, at_once=spare.has_time(_MARGIN * self._seconds_for(len(jobs))))
        while self._num_pending:
            for row, evaluation in self._collect(True, _POLL_SECONDS):
                results[row] = evaluation
            if self._num_pending and not spare.has_time() and self._has_unstarted():
                raise OutOfTime
            self._require_workers()
        return results

    def _require_workers(self) -> None:
        """Raise if a batch that no time limit cuts short would be waited for in vain."""

    def _has_unstarted(self) -> bool:
        return bool(self._queue)

    def _seconds_for(self, count: int) -> float:
        """How long so many calls should take, if that matters for how they are sent."""
        return 0.0

    def repeat(self, earlier: Evaluation, judge: Callable[[Evaluation], None]) -> None:
        """Evaluate a point again, ahead of the queue. `judge` gets the result, and archives it."""
        points = {name: value[None] for name, value in earlier.point.items()}
        with own_stream(_CPU):
            [job] = self._jobs(points, [_Repeat(judge)])
            # Streams that happen to stand as they did before would hide a random function.
            seed = len(self._reader.archive) << 30 | 1
            job = job._replace(seed=seed if earlier.seed is None else earlier.seed)
        with self._lock:
            self._queue.appendleft(job)
            self._num_repeats += 1
        self._wake()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self.withdraw()
        try:
            while error is None and self._num_repeats:
                with borrowed_host_streams():
                    self._await_repeat()
        except BaseException as late:
            error = late
            raise
        finally:
            self._close(wait=isinstance(error, Exception))
            if not isinstance(error, OutOfTime | None):
                self._outages.abandon()

    def _await_repeat(self) -> None:
        self._advance(True, None)
        self._hand_over()
        if self._errors:
            raise self._errors.popleft()

    def _jobs(self, points: Mapping[str, np.ndarray], tags: Sequence[Any]) -> list[Job]:
        count, layout = len(tags), self._reader.layout
        if not count:
            return []
        arrays = {name: np.array(points[name], dtype) for name, dtype in self._dtypes.items()}
        packed, width = layout.pack(arrays, (count,)).tobytes(), 8 * layout.size
        keys = [packed[row * width : (row + 1) * width] for row in range(count)]
        seeds: list[Any] = [None] * count
        if self._reader.noisy or type(self) is not Calls:
            seeds = torch.randint(2**62, (count,), device="cpu").tolist()
        if self._vectorized and type(self) is Calls:  # they are put together from their keys
            return list(map(Job, tags, keys, repeat(None), seeds))
        columns = [array[:, None] if self._vectorized else array for array in arrays.values()]
        arguments: Any = columns[0]
        if self._named:
            arguments = [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]
        return list(map(Job, tags, keys, arguments, seeds))

    def _enqueue(self, jobs: list[Job], *, at_once: bool = False) -> None:
        with self._lock:
            self._queue.extend(jobs)
            self._num_pending += len(jobs)
        self._wake()

    def _wake(self) -> None:
        """Tell whoever makes the calls that there is something to do."""

    def _announce(self) -> None:
        """Under the lock, tell whoever waits that calls have finished or failed."""

    def _close(self, *, wait: bool) -> None:
        """Start no more calls, and if `wait`, keep those that are under way."""

    def _collect(self, wait: bool, timeout: float | None) -> Finished:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            if self._num_pending:
                self._advance(wait, deadline)
            finished = self._hand_over()
            # The caller might conclude from its last results, so those wait for the verdict.
            while self._on_trial and not self._num_pending:
                self._await_repeat()
            if finished:
                return finished
            if self._errors:
                error = self._errors.popleft()
                self._wake()
                raise error
            late = deadline is not None and time.monotonic() >= deadline
            if late or not (wait and self._num_pending):
                return []

    def _hand_over(self) -> Finished:
        with self._lock:
            finished, self._finished = self._finished, []
            repeats = []
            if self._num_repeats:
                repeats = [pair for pair in finished if isinstance(pair[0], _Repeat)]
                finished = [pair for pair in finished if not isinstance(pair[0], _Repeat)]
            self._num_repeats -= len(repeats)
            self._num_pending -= len(finished)
        for tag, evaluation in repeats:
            tag.judge(evaluation)
        for _, evaluation in finished:
            self._watch(self, evaluation)
        earlier = None if self._on_trial else self._outages.next_trial()
        if earlier is not None and self._pay(self._num_pending):
            self._on_trial = True
            self.repeat(earlier, partial(self._judge_trial, earlier))
        return finished

    def _judge_trial(self, earlier: Evaluation, again: Evaluation) -> None:
        self._on_trial = False
        self._outages.judge(earlier, again)

    def _advance(self, wait: bool, deadline: float | None) -> None:
        """Make the next call, which for a vectorized function is as much of the queue as fits."""
        if self._errors or not self._queue:
            return
        reject_on = self._model.args[2]
        # If a batch raises, only calls for single points can tell which of them to reject. For a
        # noisy function that second try would bias the estimate.
        count = int(min(len(self._queue), self._reader.largest_batch)) if self._vectorized else 1
        if count > 1 and not (self._reader.noisy and reject_on):
            jobs = [self._queue.popleft() for _ in range(count)]
            if not self._call_together(jobs):
                for job in jobs:
                    self._call_alone(job)
        else:
            self._call_alone(self._queue.popleft())

    def _batch(self, keys: list[bytes]) -> Any:
        """The argument of a vectorized function."""
        columns = self._reader.layout.unpack(np.frombuffer(b"".join(keys)).reshape(len(keys), -1))
        batch = {name: np.array(columns[name], dtype) for name, dtype in self._dtypes.items()}
        return batch if self._named else batch[UNNAMED]

    def _call_alone(self, job: Job) -> None:
        argument = self._batch([job.key]) if self._vectorized else job.argument
        self._keep([job], [self._model(argument, job.seed)])

    def _call_together(self, jobs: list[Job]) -> bool:
        keys = [job.key for job in jobs]
        kind, result, seconds = self._model(self._batch(keys), jobs[0].seed)
        if kind == "rejected":
            return False
        if kind == "raised":
            result.add_note(
                f"Raised at {describe(self._batch(keys))}. If it means that the density is zero "
                f"there, pass reject_on=({type(result).__name__},)."
            )
            raise result
        parts = self._reader.split(result, keys) if kind == "returned" else [result] * len(jobs)
        outcomes = [(kind, part, seconds / len(jobs)) for part in parts]
        seed = jobs[0].seed
        self._keep(jobs if seed is None else [j._replace(seed=seed) for j in jobs], outcomes, False)
        return True

    def _keep(self, jobs: Sequence[Job], outcomes: Sequence[Outcome], batched: bool = True) -> None:
        """Archive what some calls gave, and only then make it known."""
        finished, errors, fresh, starts = [], [], [], []
        seconds = [0.0 if math.isnan(outcome[2]) else outcome[2] for outcome in outcomes]
        start = time.monotonic() - sum(seconds)
        for job, outcome, duration in zip(jobs, outcomes, seconds, strict=True):
            if batched and self._vectorized and outcome[0] == "returned":
                outcome = ("returned", self._reader.split(outcome[1], [job.key])[0], outcome[2])
            evaluation, error = self._reader.read(job.key, job.seed, outcome)
            if error is None:
                finished.append((job.tag, evaluation))
            else:
                errors.append((job, error))
            if job.is_repeat:
                self._outages.note_repeat(evaluation, start)
            else:
                fresh.append(evaluation)
                starts.append(start)
            start += duration * batched
        if fresh:
            self._archive(fresh, starts)
        with self._lock:
            self._finished += finished
            for job, error in errors:
                self._fail([job], error)
            self._announce()

    def _archive(self, evaluations: list[Evaluation], starts: list[float]) -> None:
        self._outages.keep(evaluations, starts)

    def _fail(self, jobs: Sequence[Job], error: BaseException) -> None:
        with self._lock:
            repeats = sum(job.is_repeat for job in jobs)
            self._num_repeats -= repeats
            self._on_trial &= not repeats
            self._num_pending -= len(jobs) - repeats
            self._errors.append(error)
            self._announce()


class _Repeat(NamedTuple):
    judge: Callable[[Evaluation], None]
