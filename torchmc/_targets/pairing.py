"""Which axes of a simulator's outputs belong to which of the data, going by their labels."""

from collections.abc import Iterator, Mapping

from torchmc._core.labels import Labels, are_comparable, check_meant, mismatch, order_of
from torchmc._evaluations.layout import BARE

# The name of an array, and one of its axes.
Place = tuple[str, int]


def called(whole: str, name: str) -> str:
    """How a message refers to one array of the data or the outputs."""
    return whole if name == BARE else f"{whole}[{name!r}]"


def pair_off(outputs: Mapping[str, Labels], data: Mapping[str, Labels]) -> dict[Place, list[int]]:
    """For each axis of the outputs that the data have in another order, the indices of that order.

    An axis of another length than the data's is left alone: the likelihood must select from it.

    Raises:
        ValueError: If an axis of the data has only counterparts of other labels, or if an axis of
            the outputs has counterparts in several orders, or in one that may not be meant.
    """
    orders, paired, strangers = {}, set[Place](), dict[Place, tuple[str, list[str]]]()
    for name, axes in outputs.items():
        for axis, found in enumerate(axes):
            places = list(_counterparts(name, axes, axis, data))
            fits = {p: order for p in places if (order := order_of(found, data[p[0]][p[1]]))}
            if len(set(map(tuple, fits.values()))) > 1:
                raise ValueError(
                    f"The data have the labels of {called('outputs', name)} in several orders. "
                    "Sort them alike, or return an array under each name of the data."
                )
            for other, place in fits:
                check_meant(
                    called("outputs", name), found, called("data", other), data[other][place]
                )
            if not fits:
                strangers |= dict.fromkeys(places, (name, found))
            elif (order := next(iter(fits.values()))) != sorted(order):
                orders[name, axis] = order
            paired |= fits.keys()
    for (other, axis), (name, found) in strangers.items():
        if (other, axis) not in paired:
            raise mismatch(called("outputs", name), found, called("data", other), data[other][axis])
    return orders


def _counterparts(
    name: str, axes: Labels, axis: int, data: Mapping[str, Labels]
) -> Iterator[Place]:
    """The axes of the data that could stand for `axes[axis]`."""
    for other in [name] if name in data else data:
        for place, wanted in enumerate(data[other]):
            facing = place == axis or len(data[other]) != len(axes)
            if facing and len(wanted) == len(axes[axis]) and are_comparable(axes[axis], wanted):
                yield other, place
