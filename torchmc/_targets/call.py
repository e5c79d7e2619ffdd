"""One call of a black box, in this process or in a worker.

These functions travel to workers by value and import nothing of torch or torchmc, so a worker
needs neither installed and does not spend seconds on importing them.
"""

import math
import os
import pickle
import random
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_MODELS_PER_WORKER = 4


def call(
    fn: Callable[..., Any],
    takes_rng: bool,
    reject_on: tuple[type[Exception], ...],
    point: Any,
    seed: int | None,
) -> Any:
    """Return `fn(point)`, with every global random stream started from `seed` if there is one."""
    if seed is not None:
        np.random.seed(seed % 2**32)
        random.seed(seed)
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.manual_seed(seed >> 30)
    try:
        return fn(point, rng=np.random.default_rng(seed)) if takes_rng else fn(point)
    except reject_on:
        return -math.inf
    except Exception as error:
        error.add_note(
            f"Raised at {describe(point)}. If it means that the density is zero there, pass "
            f"reject_on=({type(error).__name__},) to BlackBox."
        )
        raise


def describe(point: Any) -> str:
    """Format an array, or a dict of them, for a message."""
    parts = point if isinstance(point, dict) else {"x": point}
    return ", ".join(
        f"{name}={np.asarray(value).tolist() if np.size(value) <= 20 else value}"
        for name, value in parts.items()
    )


def call_copy(model: partial, generators: list[Any], point: Any, seed: int) -> Any:
    """Call a worker's copy of a model, whose own generators would repeat every other copy's.

    Those are the `generators` that were pickled with it, and any among its module's globals.
    """
    scope = getattr(model.args[0], "__globals__", {}).values()
    found = [value.bit_generator for value in scope if isinstance(value, np.random.Generator)]
    for index, generator in enumerate(found + generators):
        generator.state = type(generator)([seed, index + 1]).state
    return model(point, seed)


def call_each(model: Callable[..., Any], calls: list[tuple[Any, int | None]]) -> dict[str, Any]:
    """Make several calls, and report their results, their duration and who made them."""
    start = time.perf_counter()
    results = [model(point, seed) for point, seed in calls]
    worker = socket.gethostname(), os.getpid(), threading.get_ident()
    return {"results": results, "seconds": time.perf_counter() - start, "worker": worker}


def serve(token: str, parcel: bytes | None, calls: list[tuple[Any, int]]) -> dict[str, Any]:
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
    return model(calls)
