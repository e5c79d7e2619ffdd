"""A UM-Bridge model as a simulator. Like `call`, this travels to workers by value."""

import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np

cloudpickle.register_pickle_by_value(sys.modules[__name__])

# The reference server prints a Python list, whose nan and inf are not JSON.
_NOT_FINITE = re.compile(r'\s*\{"output":.*\b(nan|inf)\b', re.DOTALL)


class UMBridge:
    """A model that a UM-Bridge server offers, as the function of a `Simulator` or a `BlackBox`.

    The parameters are joined in the prior's order, and cut into the model's input vectors. One
    output vector comes back as an array, and several as a dict with the keys "0", "1" and so on.
    A call only waits for the server, so a `ThreadPoolExecutor` is enough to make many at once.

    Args:
        url: The server's address.
        name: The model's name there.
        config: The model's options, which go with every call.

    Example:
        >>> model = Simulator(UMBridge("http://localhost:4242"), likelihood, prior, data=observed)
    """

    def __init__(
        self, url: str, name: str = "forward", *, config: Mapping[str, Any] | None = None
    ) -> None:
        try:
            import umbridge
        except ImportError as error:
            raise ImportError("UMBridge needs the client: pip install umbridge") from error

        self._config = dict(config or {})
        try:
            self._model = umbridge.HTTPModel(url.rstrip("/"), name)
        except OSError as error:
            raise ConnectionError(f"No UM-Bridge server answers at {url!r}: {error}") from error
        if not self._model.supports_evaluate():
            raise ValueError(f"The model {name!r} at {url} does not support Evaluate.")
        self._sizes = self._model.get_input_sizes(self._config)

    def __call__(self, point: Any) -> Any:
        parts = point.values() if isinstance(point, Mapping) else [point]
        flat = np.concatenate([np.ravel(part) for part in parts], dtype=np.float64)
        if len(flat) != sum(self._sizes):
            raise ValueError(
                f"The UM-Bridge model takes inputs of sizes {self._sizes}, but the parameters have "
                f"{len(flat)} numbers. List those that only the likelihood needs in `fast`."
            )
        inputs = [part.tolist() for part in np.split(flat, np.cumsum(self._sizes)[:-1])]
        try:
            outputs = [np.array(part, np.float64) for part in self._model(inputs, self._config)]
        except json.JSONDecodeError as error:
            if _NOT_FINITE.match(error.doc):
                return math.nan
            raise RuntimeError(
                f"The UM-Bridge model {self._model.name!r} failed. The server's log has the cause; "
                f"it answered: {error.doc[:500]}"
            ) from None
        return outputs[0] if len(outputs) == 1 else {str(i): part for i, part in enumerate(outputs)}
