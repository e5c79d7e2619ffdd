"""A UM-Bridge model as a simulator. Like `call`, this travels to workers by value."""

import json
import math
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

import cloudpickle
import numpy as np

from torchmc._evaluations.call import errors_mean, shortened

cloudpickle.register_pickle_by_value(sys.modules[__name__])

# The reference server prints a Python list, whose nan and inf are not JSON.
_NOT_FINITE = re.compile(r"\b(nan|inf)\b")
_IN_JSON = {"nan": "NaN", "inf": "Infinity"}
# What a proxy or a load balancer answers for a server that is down or busy.
_UNAVAILABLE = (408, 429, 502, 503, 504)
_WRONG_REQUEST = ("ModelNotFound", "UnsupportedFeature")
# Time for a server to restart. After that calls are lost at once, until it answers again.
_RESTART_SECONDS = 10.0
_PAUSE_SECONDS = 0.5
# Calls that are sent within this time of each other may reach the server in either order.
_OVERTAKING_SECONDS = 1.0


class UMBridge:
    """A model that a UM-Bridge server offers, as the function of a `Simulator` or a `BlackBox`.

    The parameters are joined in the prior's order, and cut into the model's input vectors. One
    output vector comes back as an array, and several as a dict with the keys "0", "1" and so on.
    A call only waits for the server, so a `ThreadPoolExecutor` is enough to make many at once.
    A call that cannot reach the server is lost, whatever `reject_on` says.

    Args:
        url: The server's address.
        name: The model's name there.
        config: The model's options, which go with every call.

    Example:
        >>> model = Simulator(UMBridge("http://localhost:4242"), likelihood, prior, data=observed)
    """

    class ModelError(RuntimeError):
        """The server's model failed. List this in `reject_on` if it means an impossible point."""

    def __init__(
        self, url: str, name: str = "forward", *, config: Mapping[str, Any] | None = None
    ) -> None:
        try:
            import umbridge
        except ImportError as error:
            raise ImportError("UMBridge needs the client: pip install umbridge") from error

        self._url, self._name, self._config = url.rstrip("/"), name, dict(config or {})
        try:
            model = umbridge.HTTPModel(self._url, name)
        except OSError as error:
            raise ConnectionError(f"No UM-Bridge server answers at {url!r}: {error}") from error
        if not model.supports_evaluate():
            raise ValueError(f"The model {name!r} at {url} does not support Evaluate.")
        self._sizes = model.get_input_sizes(self._config)
        # For each call under way, the attributes of its thread, and when it was sent.
        self._under_way: dict[object, tuple[dict[str, Any], float]] = {}
        self._down_since = math.inf

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_under_way": {}, "_down_since": math.inf}

    def __call__(self, point: Any) -> Any:
        with errors_mean("raised"):
            request = {"name": self._name, "input": self._inputs(point), "config": self._config}
            body = json.dumps(request, allow_nan=False)
        with errors_mean("died"):
            status, text = self._ask(body)
        try:
            found = json.loads(_NOT_FINITE.sub(lambda word: _IN_JSON[word[0]], text))
            outputs = [np.array(part, np.float64) for part in found["output"]]
        except (KeyError, TypeError, ValueError):
            answer = shortened(f"{status} {text}")
        else:
            return outputs[0] if len(outputs) == 1 else {str(i): o for i, o in enumerate(outputs)}
        failed = status in (HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR)
        if (failed or '"error"' in text[:20]) and not any(w in text for w in _WRONG_REQUEST):
            raise self.ModelError(
                f"The UM-Bridge model {self._name!r} failed. The server's log has the cause; it "
                f"answered: {answer}"
            )
        with errors_mean("raised"):
            raise RuntimeError(f"{self._url} did not run the model {self._name!r}: {answer}")

    def _inputs(self, point: Any) -> list[list[float]]:
        parts = point.values() if isinstance(point, Mapping) else [point]
        flat = np.concatenate([np.ravel(part) for part in parts], dtype=np.float64)
        if len(flat) != sum(self._sizes):
            raise ValueError(
                f"The UM-Bridge model takes inputs of sizes {self._sizes}, but the parameters have "
                f"{len(flat)} numbers. List those that only the likelihood needs in `fast`."
            )
        return [part.tolist() for part in np.split(flat, np.cumsum(self._sizes)[:-1])]

    def _ask(self, body: str) -> tuple[int, str]:
        """The server's status and answer. umbridge's client hides the status, so this posts."""
        import requests

        headers = {"Content-Type": "application/json"}
        while True:
            try:
                with self._queued():
                    response = requests.post(f"{self._url}/Evaluate", body, headers=headers)
                    if response.status_code in _UNAVAILABLE:
                        response.raise_for_status()
            except OSError as error:
                self._down_since = min(self._down_since, time.monotonic())
                if time.monotonic() >= self._down_since + _RESTART_SECONDS:
                    raise ConnectionError(f"No answer from {self._url}: {error}") from error
                time.sleep(_PAUSE_SECONDS)
            else:
                self._down_since = math.inf
                return response.status_code, response.text

    @contextmanager
    def _queued(self) -> Iterator[None]:
        """Once this call is answered, restart the `timeout` of those that may have waited for it.

        A server does not say when it begins on a call, and by default it runs one at a time.
        """
        ticket, sent = object(), time.perf_counter()
        self._under_way[ticket] = vars(threading.current_thread()), sent
        try:
            yield
        finally:
            del self._under_way[ticket]
        for thread, theirs in self._under_way.copy().values():
            if "torchmc_timeout" in thread and theirs > sent - _OVERTAKING_SECONDS:
                thread["torchmc_deadline"] = time.perf_counter() + thread["torchmc_timeout"]
