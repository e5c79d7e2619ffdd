"""Spreading calls over any `concurrent.futures.Executor`, sending the model to a worker once."""

import io
import math
import pickle
import uuid
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from functools import cache, cached_property, partial
from queue import SimpleQueue
from typing import Any

import cloudpickle
import numpy as np

import torchmc._targets.call as call

cloudpickle.register_pickle_by_value(call)

Calls = list[tuple[Any, int]]

# Dask spends milliseconds on each task, so quicker calls are grouped into tasks this long.
_TASK_SECONDS = 0.15


class Workers:
    """Evaluates one model on an executor.

    An executor cannot address its workers, and may gain or replace some at any time. So tasks go
    out without the model, and one that a worker hands back is sent again, this time with it.

    Args:
        model: A partial of `call.call` that takes a point and a seed.
        noisy: Whether the model draws random numbers.
    """

    def __init__(self, executor: Executor, model: partial, *, noisy: bool) -> None:
        self.executor, self.model, self.noisy = executor, model, noisy
        self.token = uuid.uuid4().hex
        self._num_workers, self._seconds_per_call = 1, math.inf

    def map(self, points: Sequence[Any], seeds: Sequence[int]) -> list[Any]:
        """Return the model's results in the order of `points`, or raise the first error."""
        calls = list(zip(points, seeds, strict=True))
        num_tasks = self._num_tasks(len(calls))
        reports = self._run([calls[task::num_tasks] for task in range(num_tasks)])
        # A count that could fall would make fewer tasks, and so keep itself low.
        self._num_workers = max(self._num_workers, len({report["worker"] for report in reports}))
        self._seconds_per_call = sum(report["seconds"] for report in reports) / len(calls)
        results: list[Any] = [None] * len(calls)
        for task, report in enumerate(reports):
            results[task::num_tasks] = report["results"]
        return results

    def _num_tasks(self, num_calls: int) -> int:
        """One per call, unless the last batch's calls were so quick that tasks cost more."""
        per_worker = num_calls * self._seconds_per_call / self._num_workers / _TASK_SECONDS
        # Two tasks per known worker leave some over for workers that have not been seen.
        return min(num_calls, self._num_workers * math.ceil(max(2, min(per_worker, num_calls))))

    def _run(self, tasks: list[Calls]) -> list[dict[str, Any]]:
        finished: SimpleQueue[Future] = SimpleQueue()
        pending: dict[Future, tuple[int, int]] = {}
        reports: list[dict[str, Any]] = [{}] * len(tasks)
        # For each worker, how many parcels had gone out once its own last one had.
        num_parcels, supplied = 0, dict[Any, int]()

        def submit(task: int, parcel: bytes | None) -> None:
            future = self.executor.submit(_Task(self, parcel, tasks[task]))
            pending[future] = task, num_parcels
            future.add_done_callback(finished.put)

        try:
            for task in range(len(tasks)):
                submit(task, None)
            while pending:
                future = finished.get()
                task, parcels_before = pending.pop(future)
                report = reports[task] = future.result()
                if "lacking" not in report:
                    continue
                if parcels_before < supplied.get(report["lacking"], 0):
                    submit(task, None)  # a parcel for that worker has gone out since
                else:
                    supplied[report["lacking"]] = num_parcels = num_parcels + 1
                    submit(task, self._parcel)
        except BrokenExecutor as error:
            error.add_note(
                f"A worker died, perhaps at {call.describe(tasks[task][0][0])}. Resume with a new "
                "executor."
            )
            raise
        finally:
            for future in pending:
                future.cancel()
        return reports

    @cached_property
    def _parcel(self) -> bytes:
        """The model as bytes. Threads never ask for it, so their model need not pickle."""
        try:
            model = self.model
            if self.noisy:
                model = partial(call.call_copy, model, _generators_of(model))
            return cloudpickle.dumps(partial(call.call_each, model))
        except Exception as error:
            raise TypeError(
                f"The function cannot be sent to worker processes: {error}. Create locks, open "
                "files and library handles inside the function, or use a ThreadPoolExecutor."
            ) from error


class _Task:
    """Calls the model itself in a thread; once pickled, it becomes a call of `call.serve`."""

    __name__ = "torchmc"

    def __init__(self, workers: Workers, parcel: bytes | None, calls: Calls) -> None:
        self.workers, self.parcel, self.calls = workers, parcel, calls

    def __call__(self) -> dict[str, Any]:
        noisy = self.workers.noisy
        calls = [(point, seed if noisy else None) for point, seed in self.calls]
        return call.call_each(self.workers.model, calls)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_Serve(), self.workers.token, self.parcel, self.calls)

    def __dask_tokenize__(self) -> str:
        # Dask would otherwise pickle each task several times, to look for an equal one.
        return uuid.uuid4().hex


class _Serve:
    """Unpickles as `call.serve`, by value even where the executor uses the standard pickle."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (_pickled_serve(),)


@cache
def _pickled_serve() -> bytes:
    return cloudpickle.dumps(call.serve)


def _generators_of(model: partial) -> list[np.random.BitGenerator]:
    """The NumPy generators that are pickled along with `model`."""
    found = []

    class Finder(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, np.random.BitGenerator):
                found.append(value)
            return super().reducer_override(value)

    Finder(io.BytesIO()).dump(model)
    return found
