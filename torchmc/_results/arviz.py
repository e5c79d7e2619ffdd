"""Handing draws over to ArviZ, whose `from_dict` changed its form in 1.0."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchmc._results.summary import distinct
from torchmc._spaces.space import Values, by_name


def to_arviz(
    samples: Values,
    stats: Mapping[str, Tensor],
    attrs: Mapping[str, Any],
    others: Mapping[str, Mapping[str, Tensor]] | None = None,
) -> Any:
    """Build an `InferenceData` (ArviZ 0.23) or a `DataTree` (1.x) from `[chain, draw, ...]`."""
    try:
        import arviz
    except ImportError as error:
        raise ImportError("to_arviz() needs ArviZ: pip install arviz") from error

    given = {"posterior": by_name(samples), "sample_stats": stats, **(others or {})}
    groups: dict[str, Any] = {name: _arrays(part) for name, part in given.items() if part}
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
    arrays = (value.detach().cpu().numpy().copy() for value in tensors.values())
    return dict(zip(_legal_names(tensors), arrays, strict=True))


def _legal_names(tensors: Mapping[str, Tensor]) -> list[str]:
    """xarray silently drops a variable that is named like an axis, and reads a slash as a path."""
    reserved = {"chain", "draw"}
    while True:
        names = distinct(tensors, [name.replace("/", ".") for name in tensors], reserved)
        axes = {
            f"{name}_dim_{axis}"
            for name, value in zip(names, tensors.values(), strict=True)
            for axis in range(value.ndim - 2)
        }
        if axes.isdisjoint(names):
            return names
        reserved |= axes
