"""Matching the rows and columns of pandas and xarray objects by their labels."""

import reprlib
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

# For each axis of an array, its labels as text. An array without labels has no entries.
Labels = list[list[str]]

# Of the largest label, the error of a few operations in float32.
_SINGLE_ROUNDING = 4 * float(np.finfo(np.float32).eps)
# Of the least gap between labels, the most that rounding may move one and leave no doubt.
_GAP_SHARE = 0.1


def axes_of(value: Any) -> list[Any]:
    """The index of each axis of `value`, if it has any."""
    if hasattr(value, "iloc"):
        return list(value.axes)
    return [value.get_index(dim) for dim in value.dims] if hasattr(value, "get_index") else []


def labels_of(value: Any) -> Labels:
    return [[_text(label) for label in axis] for axis in axes_of(value)]


def _text(label: Any) -> str:
    """The same for 1 and 1.0, for times that differ by rounding alone, and for a day as text."""
    if isinstance(label, tuple):
        return ", ".join(map(_text, label))
    if isinstance(label, Real) and not isinstance(label, Integral):
        number = float(label)
        return str(int(number)) if number.is_integer() else f"{number:.12g}"
    return str(label).removesuffix(" 00:00:00")


def _is_default(labels: Sequence[str]) -> bool:
    return all(label == str(place) for place, label in enumerate(labels))


def are_comparable(first: Sequence[str], second: Sequence[str]) -> bool:
    """False if one is pandas' default 0, 1, 2, ..., and the other plainly labels another way."""
    for default, other in (first, second), (second, first):
        if _is_default(default):
            whole = all(label.lstrip("-").isdigit() for label in other)
            return whole and not set(default).isdisjoint(other)
    return True


def order_of(found: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Where each of `wanted` is in `found`; None unless that pairs them off without doubt."""
    if found == wanted:
        return list(range(len(found)))
    places = {label: place for place, label in enumerate(found)}
    if len(found) == len(wanted) == len(places) and places.keys() == set(wanted):
        return [places[label] for label in wanted]
    return _order_in_float32(found, wanted) if 0 < len(found) == len(wanted) else None


def _order_in_float32(found: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """As `order_of`, for numbers that one side holds in single precision."""
    try:
        both = np.array([found, wanted], dtype=np.float64)
    except ValueError:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        # Labels are written with 12 digits.
        is_single = np.isclose(both.astype(np.float32), both, rtol=1e-11, atol=0).all(1).any()
        ours, theirs = np.sort(both)
        gap = np.diff(theirs).min(initial=np.inf)
        allowed = min(_SINGLE_ROUNDING * np.abs(theirs).max(), _GAP_SHARE * gap)
        if not (is_single and (np.abs(ours - theirs) < allowed).all()):
            return None
    return both[0].argsort()[both[1].argsort().argsort()].tolist()


def check_meant(name: str, found: Sequence[str], other: str, wanted: Sequence[str]) -> None:
    """Refuse to reorder by pandas' default numbers, which sorting keeps and a new object resets."""
    sides = (name, found), (other, wanted)
    for (fresh, default), (mixed, labels) in sides, sides[::-1]:
        if _is_default(default) and labels != default and set(labels) == set(default):
            raise ValueError(
                f"The labels of {fresh} are pandas' default 0, 1, 2, ..., and those of {mixed} are "
                f"the same in another order, {reprlib.repr(labels)}, as after sort_values. It is "
                f"unclear which belong together. To match them by position, convert {mixed} with "
                ".to_numpy() or .reset_index(drop=True); to match them by number, with "
                ".sort_index()."
            )


def mismatch(name: str, found: Sequence[str], other: str, wanted: Sequence[str]) -> ValueError:
    """The refusal of two axes that have no `order_of`."""
    ours, theirs = set(found), set(wanted)
    if only := [label for label in found if label not in theirs]:
        cause = f"only the first has {reprlib.repr(only)}"
    elif only := [label for label in wanted if label not in ours]:
        cause = f"only the second has {reprlib.repr(only)}"
    else:
        cause = "they are in different orders, and some are repeated"
    return ValueError(
        f"The labels of {name}, {reprlib.repr(found)}, do not match those of {other}, "
        f"{reprlib.repr(wanted)}: {cause}. Give both the same labels or, to match them by "
        "position, convert one with .to_numpy()."
    )


def reordered(name: str, value: Any, other: str, wanted: Labels) -> Any:
    """`value`, with its first axes in the order of the `wanted` labels of `other`."""
    for axis, (found, labels) in enumerate(zip(labels_of(value), wanted, strict=False)):
        if found != labels and are_comparable(found, labels):
            if (order := order_of(found, labels)) is None:
                raise mismatch(name, found, other, labels)
            check_meant(name, found, other, labels)
            place = (slice(None),) * axis + (np.array(order),)
            value = getattr(value, "iloc", value)[place if axis else place[0]]
    return value
