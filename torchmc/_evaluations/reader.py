"""From whatever a call gave to an `Evaluation`, or to an error that names the cause."""

import math
import reprlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from torchmc._core.labels import axes_of, labels_of
from torchmc._evaluations.archive import Archive
from torchmc._evaluations.call import Outcome, describe
from torchmc._evaluations.evaluation import NOTHING, Evaluation
from torchmc._evaluations.jacobians import blocks_of, without_jacobian
from torchmc._evaluations.layout import BARE, Layout, numbers
from torchmc._evaluations.output_labels import OutputLabels, stored_labels

_MESSAGE_LENGTH = 4000
# A driver that holds the outputs of some hundreds of calls takes gigabytes at the first limit. Up
# to the second, one can keep just their log likelihoods, and leave the rest to the archive.
MOST_HELD, MOST_ARCHIVED = 100_000, 2_000_000
# The outputs of one vectorized call have about this many numbers at most.
_BATCH_NUMBERS = 2**24


class Reader:
    """Reads the results of a function that returns a log likelihood, or that `simulates`.

    Either may come as a pair, with a dict of derived quantities.

    Attributes:
        objection: Why the run's likelihood cannot use a point's outputs, some of which are not
            finite; None if it ignores those.
        order: If a Jacobian comes with the outputs, the parameters in the order of its columns.
        most_outputs: Of one call.
    """

    def __init__(self, archive: Archive, layout: Layout, *, simulates: bool, noisy: bool) -> None:
        self.archive, self.layout, self.simulates, self.noisy = archive, layout, simulates, noisy
        self.derived_shapes: dict[str, tuple[int, ...]] = {}
        self.labels = OutputLabels(archive)
        self.order: Layout | None = None
        self.objection: Callable[[Evaluation, Layout, np.ndarray], str | None] = lambda *_: None
        self.most_outputs = MOST_HELD

    @property
    def largest_batch(self) -> float:
        """Of a vectorized call, for a driver that takes more outputs than it could hold."""
        if self.most_outputs == MOST_HELD:
            return math.inf
        known = self.archive._layouts.get("outputs", Layout()).size
        return _BATCH_NUMBERS // (known or self.most_outputs)

    def read(
        self, key: bytes, seed: int | None, outcome: Outcome
    ) -> tuple[Evaluation, Exception | None]:
        """The evaluation to keep, and the error to raise once it is kept."""
        kind, result, seconds = outcome
        seed = seed if self.noisy else None
        found = Evaluation(key, self.layout, seed, seconds, "ok", math.nan, None, NOTHING)
        if kind == "returned":
            try:
                self._take(found, result)
            except (TypeError, ValueError) as error:
                found.fail("error", str(error))
                return found, error
        elif kind == "rejected":
            found.fail("failed", _summary(result))
            found.value = math.nan if self.simulates else -math.inf
        elif kind == "raised":
            found.fail("error", _summary(result))
            advice = (
                " If it means that the density is zero there, pass "
                f"reject_on=({type(result).__qualname__},) to "
                f"{'Simulator' if self.simulates else 'BlackBox'}."
            )
            # An error of the set-up says what it is, and `reject_on` has no say in it.
            advice *= not hasattr(result, "torchmc_kind")
            result.add_note(f"Raised at {describe(found.point)}.{advice}")
            return found, result
        else:
            found.fail(kind, _printable(result))
        return found, None

    def split(self, result: Any, keys: Sequence[bytes]) -> list[Any]:
        """One result for each point of a vectorized call."""
        result, jacobian = without_jacobian(result) if self.order else (result, None)
        count, (result, derived) = len(keys), pair(result)

        def rows(part: Any, *, scalar: bool = False) -> Any:
            if isinstance(part, Mapping) and not scalar:
                columns = {name: rows(column) for name, column in part.items()}
                return [{name: c[row] for name, c in columns.items()} for row in range(count)]
            wanted = f"{count} {'floats' if scalar else 'rows'}, one per point"
            where = f"for {count} points, the first being"
            if count == 1 and scalar:
                return [part]
            array = self._numbers(part, keys[0], where, wanted, "fiu" if scalar else "fiub")
            if count == 1 and not array.ndim:
                return array[None]
            if array.shape[:1] != (count,) or (scalar and array.ndim > 1):
                raise ValueError(
                    self._complaint(f"shape {list(array.shape)}", keys[0], where, wanted)
                )
            if array.ndim > 1 and axes_of(part):  # each row keeps the labels of its entries
                return [getattr(part, "iloc", part)[row] for row in range(count)]
            return array.tolist() if scalar else array

        results = list(rows(result, scalar=not self.simulates))
        others = [] if derived is None else [rows(derived)]
        if self.order:
            others.insert(0, [None] * count if jacobian is None else rows(jacobian))
        return list(zip(results, *others, strict=True)) if others else results

    def _take(self, found: Evaluation, result: Any) -> None:
        derived = None
        result, jacobian = without_jacobian(result) if self.order else (result, None)
        if not isinstance(result, float):
            result, derived = pair(result)
        if self.simulates:
            self._take_outputs(found, result)
            if jacobian is not None and found.status == "ok":
                self._take_jacobian(found, result, jacobian)
        else:
            found.value = float(result) if isinstance(result, float) else self._value(found, result)
            if math.isnan(found.value):
                found.status = "failed"
        if derived and found.status == "ok" and found.value != -math.inf:
            wanted = "derived quantities that are numbers or arrays, in a dict with names as keys"
            found_derived = self._named(derived, found.key, wanted)
            layout = Layout.of(found_derived)
            self._holding(self.archive._hold_derived, layout, found)
            found.derived = found_derived
            self.derived_shapes = {**self.derived_shapes, **layout.shapes}

    def _value(self, found: Evaluation, result: Any) -> float:
        wanted = "one float, such as the sum over all observations"
        if isinstance(result, tuple):
            wanted += ", or a pair of that and a dict of derived quantities"
        array = self._numbers(result, found.key, "at", wanted, "fiu")
        if array.size != 1:
            raise ValueError(self._complaint(f"shape {list(array.shape)}", found.key, "at", wanted))
        return array.item()

    def _take_outputs(self, found: Evaluation, result: Any) -> None:
        wanted = "an array of numbers, or a dict from names to them; NaN for a failed run"
        given = result if isinstance(result, Mapping) else {BARE: result}
        parts = self._named(given, found.key, wanted)
        if not (size := sum(part.size for part in parts.values())):
            raise ValueError(self._complaint("no numbers", found.key, "at", wanted))
        if size > self.most_outputs:
            wanted = (
                f"at most {self.most_outputs:,}. Only infer, with a likelihood and few parameters, "
                f"takes {MOST_ARCHIVED:,}. Return only what the likelihood reads, or bin it; or "
                "compute the log likelihood in the model, and use a BlackBox"
            )
            raise ValueError(self._complaint(f"{size:,} numbers", found.key, "at", wanted))
        if not (num_finite := sum(np.isfinite(part).sum() for part in parts.values())):
            return found.fail("failed", "None of the outputs is finite.")
        parts = {k: self.labels.in_order(k, given[k], part) for k, part in parts.items()}
        if num_finite < size:
            parts = self._spread_out(parts)
            if self._fails(found, given, parts):
                return None
        layout = self._holding(self.archive._hold_outputs, Layout.of(parts), found)
        self.labels.hold(given)
        found.outputs = layout.pack(parts)
        return None

    def _take_jacobian(self, found: Evaluation, result: Any, jacobian: Any) -> None:
        assert self.order is not None
        given = result if isinstance(result, Mapping) else {BARE: result}
        layout = self.archive._layouts["outputs"]
        blocks = blocks_of(jacobian, layout, self.order, self.layout)
        ordered = [self.labels.in_order(name, given[name], part) for name, part in blocks.items()]
        found.jacobian = np.concatenate([part.reshape(-1, self.layout.size) for part in ordered])

    def _spread_out(self, parts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """One bare NaN or infinity may stand for a whole array."""
        shapes = self.archive._layout("outputs").shapes
        return {
            name: part if part.ndim or np.isfinite(part) else np.full(shapes.get(name, ()), part)
            for name, part in parts.items()
        }

    def _fails(
        self, found: Evaluation, given: Mapping[str, Any], parts: dict[str, np.ndarray]
    ) -> bool:
        """Mark a call with gaps in its outputs as failed, unless the likelihood ignores them."""
        stored = self.archive._layout("outputs")
        labels = {name: own for name, part in given.items() if (own := labels_of(part))}
        layout = Layout(Layout.of(parts).shapes.items(), labels | stored_labels(self.archive))
        fits = stored.shapes == layout.shapes
        if stored.shapes and not fits:
            objection: str | None = f"The outputs are not all finite, and have {layout}."
        else:
            objection = self.objection(found, layout, layout.pack(parts))
        if objection:
            found.fail("failed", _printable(objection[:_MESSAGE_LENGTH]))
            # They may yet serve another likelihood.
            found.outputs = stored.pack(parts) if fits else None
        return bool(objection)

    def _holding(self, hold: Any, layout: Layout, found: Evaluation) -> Any:
        try:
            return hold(layout)
        except ValueError as error:
            raise ValueError(
                f"{error} That was at {describe(found.point)}. Every call must give the same names "
                "and shapes, so return NaN where a run stops early. If the model has changed, give "
                "it a new archive."
            ) from None

    def _named(self, parts: Mapping[Any, Any], key: bytes, wanted: str) -> dict[str, np.ndarray]:
        if not all(isinstance(name, str) for name in parts):
            raise TypeError(
                self._complaint(f"the keys {reprlib.repr([*parts])}", key, "at", wanted)
            )
        return {name: self._numbers(part, key, "at", wanted) for name, part in parts.items()}

    def _numbers(
        self, value: Any, key: bytes, where: str, wanted: str, kinds: str = "fiub"
    ) -> np.ndarray:
        try:
            return numbers(value, kinds)
        except TypeError as error:
            raise TypeError(self._complaint(str(error), key, where, wanted)) from None

    def _complaint(self, got: str, key: bytes, where: str, wanted: str) -> str:
        point = describe(self.layout.unpack(np.frombuffer(key)))
        who = "simulator" if self.simulates else "target"
        return f"The {who} returned {got} {where} {point}; it must return {wanted}."


def pair(result: Any) -> tuple[Any, Mapping[Any, Any] | None]:
    """A result, and the derived quantities that came with it."""
    paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    return result if paired else (result, None)


def _summary(error: Exception) -> str:
    return _printable("".join(traceback.format_exception_only(error)).strip()[:_MESSAGE_LENGTH])


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
