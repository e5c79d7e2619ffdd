"""Using no more of torch's threads than the work can keep busy.

Threads meet at the end of each operation. When other processes hold the cores, as a user's workers
do, each meeting costs a time slice of the scheduler, which is far longer than a small operation.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# An operation on this many numbers takes a thread about a millisecond.
PER_THREAD = 2**18
# A fit also factors its matrices, during which threads meet at every few columns.
PER_THREAD_IN_A_FIT = 2**23

_callers_own = ContextVar("callers_own", default=0)


@contextmanager
def threads_for(size: float, per_thread: int = PER_THREAD) -> Iterator[None]:
    """Lower the number of threads to suit tensors of `size` numbers, and restore it on exit.

    Nested in another such context, it can raise the number again, up to the caller's own. Sizes
    decide, and no clock does: the number of threads changes rounding, and so a seeded run.
    """
    before = torch.get_num_threads()
    token = _callers_own.set(_callers_own.get() or before)
    wanted = int(min(max(1, size / per_thread), _callers_own.get()))
    try:
        if wanted != before:
            torch.set_num_threads(wanted)
        yield
    finally:
        _callers_own.reset(token)
        if wanted != before:
            torch.set_num_threads(before)


@contextmanager
def one_thread() -> Iterator[None]:
    """For work whose tensors are small whatever the problem. It also decorates functions."""
    with threads_for(0):
        yield


class LargestTensor(TorchFunctionMode):
    """As a context, notes the `size` of the largest tensor that goes into or out of torch."""

    size = 0.0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():  # what runs in the end is out of sight
            self.size = math.inf
            return result
        for value in (*args, result):
            if isinstance(value, Tensor):
                # Under vmap, a tensor's own shape leaves out the batch.
                self.size = max(self.size, torch.func.debug_unwrap(value).numel())
        return result
