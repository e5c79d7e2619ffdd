"""Spreading calls over any `concurrent.futures.Executor`, sending the model to a worker once."""

import io
import pickle
import uuid
from collections.abc import Generator, Sequence
from concurrent.futures import Executor, Future
from functools import cache, cached_property, partial
from queue import SimpleQueue
from typing import Any

import cloudpickle
import numpy as np

from torchmc._targets import call

cloudpickle.register_pickle_by_value(call)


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

    def submit_all(
        self, points: Sequence[Any], seeds: Sequence[int]
    ) -> Generator[tuple[int, Future], None, None]:
        """Yield each point's index and finished future, in any order. Closing cancels the rest.

        The result of a future is a pair, whose second entry is the model's value.
        """
        finished: SimpleQueue[Future] = SimpleQueue()
        pending: dict[Future, tuple[int, int]] = {}
        # For each worker, how many parcels had gone out once its own last one had.
        num_parcels, supplied = 0, dict[str, int]()

        def submit(row: int, parcel: bytes | None) -> None:
            future = self.executor.submit(_Task(self, parcel, points[row], seeds[row]))
            pending[future] = row, num_parcels
            future.add_done_callback(finished.put)

        try:
            for row in range(len(points)):
                submit(row, None)
            while pending:
                future = finished.get()
                row, parcels_before = pending.pop(future)
                worker = None if future.exception() else future.result()[0]
                if worker is None:
                    yield row, future
                elif parcels_before < supplied.get(worker, 0):
                    submit(row, None)  # a parcel for that worker has gone out since
                else:
                    supplied[worker] = num_parcels = num_parcels + 1
                    submit(row, self._parcel)
        finally:
            for future in pending:
                future.cancel()

    @cached_property
    def _parcel(self) -> bytes:
        """The model as bytes. Threads never ask for it, so their model need not pickle."""
        try:
            if not self.noisy:
                return cloudpickle.dumps(self.model)
            generators = _generators_of(self.model)
            return cloudpickle.dumps(partial(call.call_copy, self.model, generators))
        except Exception as error:
            raise TypeError(
                f"The function cannot be sent to worker processes: {error}. Create locks, open "
                "files and library handles inside the function, or use a ThreadPoolExecutor."
            ) from error


class _Task:
    """Calls the model itself in a thread; once pickled, it becomes a call of `call.serve`."""

    __name__ = "torchmc"

    def __init__(self, workers: Workers, parcel: bytes | None, point: Any, seed: int) -> None:
        self.workers, self.parcel, self.point, self.seed = workers, parcel, point, seed

    def __call__(self) -> tuple[None, Any]:
        return None, self.workers.model(self.point, self.seed if self.workers.noisy else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_Serve(), self.workers.token, self.parcel, self.point, self.seed)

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
