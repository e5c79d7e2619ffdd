"""For hundreds of parameters: find a subspace, run the engine in it, and check whole draws."""

from collections.abc import Generator, Iterator, Mapping
from typing import Any

from torch import Tensor

from torchmc._core.checks import rows_at_once
from torchmc._engine.discrepancy import fit_discrepancy
from torchmc._engine.drawing import Particles
from torchmc._engine.evaluated import Evaluated, joined
from torchmc._engine.informed import SLIGHT, Informing
from torchmc._engine.optimiser import Asking
from torchmc._engine.subspace import SubspaceModel
from torchmc._engine.surrogate import Surrogate
from torchmc._infer.driver import Driver
from torchmc._infer.evaluator import Evaluator

# The share of a budget that may go to finding the subspace.
_INFORMING_SHARE = 0.3
# Whole draws that show the errors of a surrogate before it is checked.
_TRIALS = 100
# If a check would need more picks than this, the run gets a few more calls to measure its error.
_HOPELESS, _LAST_CALLS = 150_000, 3000


class WideDriver(Driver):
    """Its `model`, `table` and draws are in a subspace of the evaluator's model."""

    model: SubspaceModel

    def __init__(
        self, evaluator: Evaluator, tolerance: float, exact: bool, unsearched: float | None
    ) -> None:
        self._informing = Informing(evaluator.model)
        super().__init__(evaluator, tolerance, exact, unsearched, self._informing.model)
        self._enter()

    def _enter(self) -> None:
        """Begin in the subspace as it is now known."""
        self._use(self._informing.model)
        self.roughness = min(self._informing.roughness, 3.0)
        # All rows that have been projected so far, and those of them that lie in the subspace.
        self._all: list[Evaluated] = []
        self._within: list[Evaluated] = []

    def _project(self) -> None:
        table, size = self.evaluator.table, rows_at_once(self.evaluator.model.dim)
        for first in range(len(self._all[0].points) if self._all else 0, len(table.points), size):
            rows, within = self.model.projected(table.take(slice(first, first + size)))
            self._all = [joined([*self._all, rows])]
            self._within = [joined([*self._within, rows.take(within)])]

    @property
    def all_rows(self) -> Evaluated:
        self._project()
        return self._all[0]

    @property
    def table(self) -> Evaluated:
        self._project()
        return self._within[0]

    @property
    def has_mass(self) -> bool:
        return self.evaluator.has_mass and bool(self.table.log_density.isfinite().any())

    @property
    def obstacle(self) -> str | None:
        if not self._informing.is_done or self.roughness < 2 * SLIGHT:
            return None
        need = self._least_need
        cost = "cannot pass" if need > _HOPELESS else f"needs {round(need, -2):,.0f} calls or more"
        return (
            f"the data inform too many directions for the {self.model.basis.shape[1]} that are "
            f"learned, so a check {cost}"
        )

    def begin(self, init: Tensor | None) -> None:
        if init is not None:
            self._init = self.evaluator.model.coordinates.points(init.double())
        self.evaluator.begin()

    def flow(self) -> Iterator[None]:
        evaluator, informing = self.evaluator, self._informing
        if not informing.is_done:
            self.doing = "finding the informed directions"
            if self._init is not None:
                yield from evaluator.answered(self._init)
            known = None if evaluator.is_empty else evaluator.table
            yield from evaluator.served(
                informing.run(known, lambda: _INFORMING_SHARE * evaluator.limit - evaluator.spent)
            )
            self._init = None
            self._enter()
            if self.has_mass:
                self.search.offer(
                    self.table.take(self.table.log_density.argmax()[None]), urgent=True
                )
        if informing.is_done:
            if self._least_need > _HOPELESS:
                evaluator.limit = min(evaluator.limit, evaluator.spent + _LAST_CALLS)
                self.remedy = "Use fewer parameters; or, with a gradient, sample with HMC."
            yield from super().flow()

    def keep_busy(self) -> None:
        """Its batches are large."""

    def _relayed(self, asking: Asking) -> Asking:
        return self.model.relayed(asking)

    def _lifted(self, points: Tensor, *, whole: bool = False) -> Tensor:
        return self.model.lifted(self.model.normal(points, spread=whole), points)

    def _log_density(self, answer: Evaluated) -> Tensor:
        return self.model.projected(answer)[0].log_density

    def _is_worth_checking(self, saving: float, need: float, wave: int) -> bool:
        """What cannot be learned makes a check long, and learning must leave the calls for it."""
        return (
            saving < need / 2
            or self.num_learned > self.evaluator.left / 3
            or super()._is_worth_checking(saving, need, wave)
        )

    def _finished(
        self, surrogate: Surrogate, cold: Particles
    ) -> Generator[None, None, tuple[Surrogate, Particles]]:
        if self.roughness < SLIGHT or self.evaluator.left < 3 * _TRIALS:
            return surrogate, cold
        answer = yield from self.evaluator.answered(
            self._lifted(cold.points[:_TRIALS].unique(dim=0), whole=True)
        )
        rows = self.model.projected(answer.take(answer.log_density.isfinite()))[0]
        if len(rows.points) < _TRIALS / 4:
            return surrogate, cold
        errors = fit_discrepancy(self.model, rows, surrogate.predict(rows.points)[0])
        surrogate = surrogate.for_model(self.model.with_discrepancy(errors))
        self.design.drawer.move(surrogate, self.search.modes, self.design.beta)
        return surrogate, self.design.posterior(surrogate, self.search.modes, self.table)

    def pack(self) -> dict[str, Any]:
        return super().pack() | {"informing": self._informing.pack()}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._informing.restore(saved["informing"])
        self._enter()
        if self._informing.is_done:
            super().restore(saved)
        else:
            self._init = saved["init"]
