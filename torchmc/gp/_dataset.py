"""Users' inputs and labels, checked and converted."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._core.checks import as_float_tensor
from torchmc._core.labels import labels_of, reordered
from torchmc.gp._float64 import Float64Module

MAX_POINTS = 10_000


class Dataset(Float64Module):
    """Training data, and the map that puts new inputs in the same units.

    Attributes:
        inputs: `[N, D]`, standardised if that was asked for.
        signs: `[N]`; -1 for `classes[0]` and 1 for `classes[1]`.
        dtype: The precision in which the inputs were given.
    """

    inputs: Tensor
    signs: Tensor
    center: Tensor
    gain: Tensor

    def __init__(self, inputs: Any, labels: Any, *, standardize: bool) -> None:
        super().__init__()
        table = _read_table(inputs)
        if len(table) > MAX_POINTS:
            raise ValueError(
                f"inputs has {len(table):,} rows, and the limit is {MAX_POINTS:,}: every estimate "
                "factors dense matrices of that size. Use a subset of the rows."
            )
        self.dtype = torch.promote_types(table.dtype, torch.float32)
        self.columns = _column_names(inputs)
        labels = reordered("labels", labels, "the rows of inputs", labels_of(inputs)[:1])
        self.classes, signs = _read_labels(labels, len(table))
        table = table.to(torch.float64, copy=True)
        center, gain = torch.zeros_like(table[0]), torch.ones_like(table[0])
        if standardize:
            center = table.mean(0)
            # Comparing values is exact, where the sd of a constant column is rounding error.
            varies = (table != table[0]).any(0)
            gain = torch.where(varies, 1 / table.std(0, correction=min(1, len(table) - 1)), 0)
        self.register_buffer("center", center)
        self.register_buffer("gain", gain)
        self.register_buffer("inputs", (table - center) * gain)
        self.register_buffer("signs", signs.to(table))

    def rescale(self, inputs: Any) -> Tensor:
        """Check new inputs and return them as `[M, D]`, in the units of `self.inputs`."""
        names = _column_names(inputs)
        if self.columns and names and names != self.columns:
            if absent := [name for name in self.columns if name not in names]:
                raise ValueError(f"inputs lacks the training columns {absent}.")
            inputs = inputs[self.columns]
        table, width = _read_table(inputs), self.inputs.shape[1]
        if table.shape[1] != width:
            raise ValueError(
                f"inputs has shape {list(np.shape(inputs))}; expected [rows, {width}], as in "
                "training. Pass a single point as one row."
            )
        return (table.to(self.inputs) - self.center) * self.gain


def _column_names(inputs: Any) -> list[Hashable]:
    return list(getattr(inputs, "columns", ()))


def _read_table(inputs: Any) -> Tensor:
    table = as_float_tensor("inputs", inputs)
    if table.ndim not in (1, 2) or table.numel() == 0:
        raise ValueError(
            f"inputs has shape {list(table.shape)}; expected [rows, columns], with at least one "
            "of each."
        )
    table = table.reshape(len(table), -1)
    if len(faults := (~table.isfinite()).nonzero()):
        row, column = faults[0].tolist()
        name = (_column_names(inputs) or range(table.shape[1]))[column]
        raise ValueError(
            f"inputs has a missing or infinite value in row {row}, column {name!r} "
            f"({len(faults)} in all). Drop those rows or fill them in."
        )
    return table


def _read_labels(labels: Any, count: int) -> tuple[tuple[Any, Any], Tensor]:
    # As a list, a masked array has None for what it hides.
    listed = labels.tolist() if isinstance(labels, Tensor | np.ma.MaskedArray) else labels
    array = np.array(listed, dtype=object)
    if array.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"labels has shape {list(array.shape)}; expected [{count}], one for each row of inputs."
        )
    items = [item.tolist() if hasattr(item, "tolist") else item for item in array.flat]
    for row, item in enumerate(items):
        if _is_missing(item):
            raise ValueError(f"labels has a missing value in row {row}. Drop the rows without one.")
    classes = _two_classes(sorted(set(items), key=lambda item: (isinstance(item, str), item)))
    return classes, torch.tensor([1 if item == classes[1] else -1 for item in items])


def _is_missing(item: Any) -> bool:
    # NaN differs from itself, and comparing pandas' NA gives NA again.
    return item is None or (item == item) is not True


def _two_classes(found: list[Any]) -> tuple[Any, Any]:
    first = found[0]
    if len(found) == 2:
        return first, found[1]
    if len(found) > 2:
        shown = ", ".join(map(repr, found[:5])) + (", ..." if len(found) > 5 else "")
        raise ValueError(
            f"labels has {len(found)} classes ({shown}), and GPClassification takes two. To set "
            f"one against the rest, pass `labels == {first!r}`."
        )
    if first not in (-1, 0, 1):
        raise ValueError(
            f"labels has only one class, {first!r}, so the other is unknown. Include both, or "
            "code them as 0 and 1."
        )
    return type(first)(min(first, 0)), type(first)(1)
