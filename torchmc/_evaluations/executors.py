"""Whatever users pass as `executor=`, as a `concurrent.futures.Executor` of a known size."""

import os
from collections.abc import Callable
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from multiprocessing.pool import Pool, ThreadPool
from numbers import Integral
from queue import SimpleQueue
from typing import Any

from torchmc._core.checks import check_int
from torchmc._evaluations.guard import NO_FORK, Child, InChild, Model

# More processes than this on one machine is a slip, and would exhaust its file descriptors.
_MAX_PROCESSES = 256


def check_executor(executor: Any, timeout: float | None) -> Any:
    """Return `executor` if calls can be made on it."""
    if _is_dask(executor) and hasattr(executor, "get_executor"):
        executor = executor.get_executor()
    if isinstance(executor, Integral):
        executor = check_int("executor", executor)
        if executor > max(_MAX_PROCESSES, os.cpu_count() or 1):
            raise ValueError(
                f"executor={executor} is too many processes for one machine; pass at most "
                f"{_MAX_PROCESSES}, or an executor of Dask or MPI."
            )
    elif not isinstance(executor, Executor | Pool | None):
        raise TypeError(
            f"executor={executor!r} cannot make calls; pass a number of processes, a "
            "concurrent.futures.Executor, a multiprocessing.Pool, or client.get_executor() of Dask."
        )
    if not hasattr(os, "fork"):
        if timeout is not None and uses_local_processes(executor):
            raise ValueError(NO_FORK)
        if isinstance(executor, int):
            raise ValueError(
                f"This system cannot fork a process, which executor={executor} needs; pass a "
                "ProcessPoolExecutor or a ThreadPoolExecutor."
            )
    return executor


def uses_local_processes(executor: Any) -> bool:
    """Whether calls with a timeout are known to go to processes on this machine."""
    local = isinstance(executor, int | ProcessPoolExecutor | Pool | None)
    return local and not isinstance(executor, ThreadPool)


def count_workers(executor: Any) -> int:
    """How many calls run at once. An executor that does not tell is taken to fill this machine."""
    present = count_present(executor)
    return max(1, (os.cpu_count() or 1) if present is None else present)


def count_present(executor: Any) -> int | None:
    """How many calls can run at present, if the executor tells."""
    if executor is None or isinstance(executor, int):
        return executor or 1
    if _is_dask(executor):
        return sum(executor._client.nthreads().values())
    for name in ("num_workers", "max_workers", "_max_workers", "_processes"):
        if isinstance(count := getattr(executor, name, None), int):
            return max(1, count)
    return None


def replaces_workers(executor: Any) -> bool:
    """Whether a Dask cluster is known to ask for new workers when it has lost some."""
    adaptive = getattr(executor._client.cluster, "_adaptive", None)
    return getattr(adaptive, "periodic_callback", None) is not None


def is_death(error: BaseException) -> bool:
    """Whether an executor's `error` means that a worker's process has ended."""
    return isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"


def _is_dask(executor: Any) -> bool:
    return any(kind.__module__.startswith("distributed.") for kind in type(executor).__mro__)


def submit_to_pool(pool: Pool, task: Callable[[], Any]) -> Future:
    """`Executor.submit` for a `multiprocessing.Pool`, whose tasks cannot be cancelled."""
    future: Future = Future()
    future.set_running_or_notify_cancel()
    pool.apply_async(task, callback=future.set_result, error_callback=future.set_exception)
    return future


class Forks:
    """Processes of our own, which inherit the model, so that it need not pickle.

    Each makes its calls in a child. Replacing that child is then a fork of a quiet process, and
    never of this one, where another thread may be in the middle of a matrix product.
    """

    def __init__(self, count: int, model: Model, timeout: float | None) -> None:
        self._children = [Child(InChild(model, timeout)) for _ in range(count)]
        self._idle: SimpleQueue[Child] = SimpleQueue()
        for child in self._children:
            self._idle.put(child)
        self._threads = ThreadPoolExecutor(count, "torchmc")

    def submit(self, calls: list[tuple[Any, Any]]) -> Future:
        return self._threads.submit(_ask_each, self._idle, calls)

    def close(self) -> None:
        if os.getpid() != self._children[0].owner:
            return
        for child in self._children:
            child.end()
        self._threads.shutdown(wait=False, cancel_futures=True)


def _ask_each(idle: SimpleQueue[Child], calls: list[tuple[Any, Any]]) -> list[bytes]:
    child = idle.get()
    try:
        answers = [child.ask(point, seed) for point, seed in calls]
    finally:
        idle.put(child)
    if child.ended:
        raise BrokenExecutor("A worker process was killed from outside.")
    return answers
