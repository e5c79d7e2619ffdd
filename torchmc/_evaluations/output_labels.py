"""Keeping a simulator's labelled outputs in one order from call to call."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchmc._core.labels import Labels, axes_of, labels_of, mismatch, order_of
from torchmc._evaluations.archive import Archive

_FACT = "output_labels"


def stored_labels(archive: Archive) -> dict[str, Labels]:
    """By name, the labels of the stored outputs that have any."""
    return archive._database.fact(_FACT) or {}


class OutputLabels:
    """The first labels that an archive sees set its order, and later outputs are put in that.

    Attributes:
        strict: Whether the outputs are matched to data by label. If not, only columns are kept in
            order, since a simulator may sort its rows, or label them with its solver's own steps.
    """

    def __init__(self, archive: Archive) -> None:
        self._archive, self.strict = archive, False
        self._held: set[str] = set()
        # Labels seldom change, and reading many takes longer than a quick simulation.
        self._latest: dict[str, tuple[list[Any], dict[int, list[int]]]] = {}

    def in_order(self, name: str, given: Any, array: np.ndarray) -> np.ndarray:
        """`array`, the numbers of the output `given`, in the stored order."""
        if not (axes := axes_of(given)):
            return array
        seen, orders = self._latest.get(name, ([], {}))
        if len(seen) != len(axes) or not all(map(np.array_equal, seen, axes)):
            orders = self._orders(name, labels_of(given))
            self._latest[name] = axes, orders
        for axis, order in orders.items():
            array = array.take(order, axis)
        return array

    def _orders(self, name: str, labels: Labels) -> dict[int, list[int]]:
        orders, stored = {}, stored_labels(self._archive).get(name, [])
        for axis, (found, wanted) in enumerate(zip(labels, stored, strict=False)):
            if found == wanted or len(found) != len(wanted) or not (self.strict or axis):
                continue
            if order := order_of(found, wanted):
                orders[axis] = order
            elif self.strict:
                raise mismatch("these outputs", found, "earlier ones", wanted)
        return orders

    def hold(self, given: Mapping[str, Any]) -> None:
        """Store the labels of outputs that the archive has taken, unless it has some."""
        new = {name: part for name, part in given.items() if name not in self._held}
        self._held |= new.keys()
        if labels := {name: found for name, part in new.items() if (found := labels_of(part))}:
            with self._archive._database.transaction():
                self._archive._database.set_fact(_FACT, labels | stored_labels(self._archive))
            self._latest.clear()
