"""Handing draws over to ArviZ, whose `from_dict` changed its form in 1.0."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchmc._space import Values, by_name


def to_arviz(samples: Values, stats: Mapping[str, Tensor], attrs: Mapping[str, Any]) -> Any:
    """Build an `InferenceData` (ArviZ 0.23) or a `DataTree` (1.x) from `[chain, draw, ...]`."""
    try:
        import arviz
    except ImportError as error:
        raise ImportError("to_arviz() needs ArviZ: pip install arviz") from error

    groups: dict[str, Any] = {
        "posterior": _arrays(by_name(samples)),
        "sample_stats": _arrays(stats),
    }
    with warnings.catch_warnings():
        # ArviZ guesses that more chains than draws means swapped axes.
        warnings.filterwarnings("ignore", "More chains|Found chain dimension to be longer")
        if arviz.__version__.startswith("0."):
            data = arviz.from_dict(**groups)
        else:
            data = arviz.from_dict(groups)
    for group in groups:
        data[group].attrs.update(inference_library="torchmc", **attrs)
    return data


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {_legal(name): value.detach().cpu().numpy().copy() for name, value in tensors.items()}


def _legal(name: str) -> str:
    # xarray silently drops a variable that is named like an axis, and reads a slash as a path.
    return f"{name}_" if name in ("chain", "draw") else name.replace("/", ".")
