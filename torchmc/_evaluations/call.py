"""One call of a model, in this process or in a worker.

These functions travel to workers by value and import nothing of torch or torchmc, so a worker
needs neither installed and does not spend seconds on importing them.
"""

import copy
import os
import pickle
import random
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

_MODELS_PER_WORKER = 4
# A program that got SIGKILL or SIGTERM, as for want of memory or at a job's time limit, has said
# nothing about its point. Keeping that as a failure would leave a hole in every later run.
_KILLED = (-9, -15)

# How a call ended, with what, and after how many seconds. It "returned" its result, was "rejected"
# or "raised" with an exception, or met a "timeout" or "died", with a message.
Outcome = tuple[str, Any, float]


def call(
    fn: Callable[..., Any],
    takes_rng: bool,
    reject_on: tuple[type[Exception], ...],
    timeout: float | None,
    point: Any,
    seed: int | None,
) -> Outcome:
    """Try `fn(point)`, with every global random stream started from `seed` if there is one."""
    if seed is not None:
        np.random.seed(seed % 2**32)
        random.seed(seed)
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.manual_seed(seed >> 30)
    start = time.perf_counter()
    if timeout is not None:
        # An external program that `fn` starts, however indirectly, reads this and ends by then.
        vars(threading.current_thread())["torchmc_deadline"] = start + timeout
    try:
        result = fn(point, rng=np.random.default_rng(seed)) if takes_rng else fn(point)
    except Exception as error:
        seconds = time.perf_counter() - start
        if timeout is not None and seconds >= timeout:
            return "timeout", "\n".join(getattr(error, "__notes__", ())), seconds
        if getattr(error, "returncode", None) in _KILLED:
            return "died", "\n".join([str(error), *getattr(error, "__notes__", ())]), seconds
        return "rejected" if isinstance(error, reject_on) else "raised", error, seconds
    return "returned", _copied(result), time.perf_counter() - start


def _copied(result: Any) -> Any:
    """Compiled models often return one buffer, which their next call overwrites."""
    if isinstance(result, float):
        return result
    if isinstance(result, np.ndarray):
        return result.copy()
    if isinstance(result, Mapping):
        return {name: _copied(part) for name, part in result.items()}
    if isinstance(result, tuple | list):
        return (tuple if isinstance(result, tuple) else list)(map(_copied, result))
    if "torch" in sys.modules and sys.modules["torch"].is_tensor(result):
        return result.numpy(force=True).copy()
    try:
        return copy.deepcopy(result)
    except (TypeError, ValueError):  # a view of foreign memory, or nothing that holds numbers
        return np.array(result)


def describe(point: Any) -> str:
    """Format an array, or a dict of them, for a message."""
    parts = point if isinstance(point, dict) else {"x": point}
    return ", ".join(
        f"{name}={np.asarray(value).tolist() if np.size(value) <= 20 else value}"
        for name, value in parts.items()
    )


def call_copy(model: partial, generators: list[Any], point: Any, seed: int) -> Outcome:
    """Call a worker's copy of a model, whose own generators would repeat every other copy's.

    Those are the `generators` that were pickled with it, and any among its module's globals.
    """
    scope = getattr(model.args[0], "__globals__", {}).values()
    found = [value.bit_generator for value in scope if isinstance(value, np.random.Generator)]
    for index, generator in enumerate(found + generators):
        generator.state = type(generator)([seed, index + 1]).state
    return model(point, seed)


def serve(token: str, parcel: bytes | None, calls: list[tuple[Any, int]]) -> Any:
    """Make `calls` in a worker, or report its name if it has yet to be sent the model."""
    # A function that arrives by value has no module in which to keep anything between tasks.
    models = vars(sys).setdefault("_torchmc_models", {})
    model = models.get(token)
    if model is None:
        if parcel is None:
            return {"lacking": (socket.gethostname(), os.getpid())}
        try:
            model = models[token] = pickle.loads(parcel)
        except (ImportError, AttributeError) as error:
            raise RuntimeError(
                f"A worker could not load the function: {error}. Install its module on the "
                "workers, or call cloudpickle.register_pickle_by_value(module) before sampling."
            ) from error
        for old in list(models)[:-_MODELS_PER_WORKER]:
            models.pop(old, None)
    return [model(point, seed) for point, seed in calls]
