"""A run of `infer`, in a form that can be saved between any two steps."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchmc._core.rng import seeded
from torchmc._core.threads import one_thread
from torchmc._engine.coordinates import Coordinates
from torchmc._engine.model import Model, model_of
from torchmc._infer.calling import open_evaluator
from torchmc._infer.driver import Driver
from torchmc._infer.evaluator import Evaluator
from torchmc._infer.findings import findings
from torchmc._infer.outlook import calls_left
from torchmc._infer.repeat import Repeat
from torchmc._infer.report import report, shortcomings
from torchmc._infer.wide import WideDriver
from torchmc._results.posterior import KIND, Posterior
from torchmc._results.warning import nan_warnings, rounding_warnings
from torchmc._run import Budget, Job, Status
from torchmc._run.records import check_same_prior, pack_tally, prior_fingerprint, restore_tally
from torchmc._storage.identity import identify
from torchmc._targets.density import Density
from torchmc._targets.simulator import is_random

# Quick calls are gathered for this long before the clock, the bar and the checkpoint get a turn.
_STEP_SECONDS = 0.05


class Driving(Protocol):
    """What a run asks of its driver. The kind of model decides which driver that is."""

    evaluator: Evaluator
    doing: str

    def flow(self) -> Iterator[None]:
        """The whole algorithm, which yields whenever it waits for evaluations."""

    def pack(self) -> dict[str, Any]: ...

    def restore(self, saved: Mapping[str, Any]) -> None: ...


AnyDriver = TypeVar("AnyDriver", bound=Driving)


class Run(Job[Posterior], Generic[AnyDriver]):
    """Lets a driver ask for points, and collects them for it.

    Args:
        calls: Holds the target's workers open for as long as the run lasts.
    """

    kind = KIND

    def __init__(
        self, density: Density, budget: Budget, calls: ExitStack, tolerance: float
    ) -> None:
        self.density, self._budget, self._calls, self._tolerance = density, budget, calls, tolerance
        self._driver: AnyDriver | None = None
        self._flow: Iterator[None] | None = None
        self._ended = self._wound_up = False
        self._prior: dict[str, Any] = {}
        # The result of a resumed run that had nothing left to do.
        self._kept: dict[str, Any] | None = None

    @abstractmethod
    def _open(self, model: Model) -> AnyDriver:
        """A driver, with its evaluator."""

    @abstractmethod
    def _begin(self) -> None:
        """Start the driver afresh."""

    @abstractmethod
    def _report(self) -> dict[str, Any]:
        """The entry "result" of a file. Until the run is wound up, it is cheap."""

    def _suffices(self, result: Mapping[str, Any]) -> bool:
        """Whether a saved result is all that is asked for."""
        return result["converged"] and result["error"] <= self._tolerance

    def _wait(self) -> None:
        self.driver.evaluator.collect(self._budget.seconds_left())

    @property
    def driver(self) -> AnyDriver:
        assert self._driver is not None
        return self._driver

    def identity(self) -> dict[str, Any]:
        return identify(self.density.space, None, noisy=self.density.traits.noisy)

    def start(self) -> None:
        model = model_of(self.density)
        self._prior = prior_fingerprint(model.space, model.position(model.draw_prior(1)))
        self._driver = self._open(model)
        self._begin()

    def restore(self, saved: Mapping[str, Any], path: Path) -> None:
        space = self.density.space
        mark = _moved(saved["resume"], space.device)
        if mark.get("random", False) != is_random(self.density.target):
            raise ValueError(
                f"{path} is of a model with a likelihood and this one has none, or the reverse. "
                "Choose another path to start afresh."
            )
        check_same_prior(path, space, mark["prior"])
        self._prior = mark["prior"]
        restore_tally(self.density, mark["tally"])
        self._driver = self._open(model_of(self.density, Coordinates(**mark["coordinates"])))
        self.driver.evaluator.resume(path, **mark["evaluator"])
        self.driver.restore(mark["driver"])
        if self._suffices(result := saved["result"]):
            self._kept, self._ended = _moved({**result, "warnings": []}, space.device), True

    @property
    def finished(self) -> bool:
        return self._ended

    def step(self) -> None:
        deadline = time.monotonic() + _STEP_SECONDS
        self._flow = self._flow or self.driver.flow()
        while not self._ended:
            with one_thread():
                self._ended = next(self._flow, True) is True
            self._wait()
            if time.monotonic() >= deadline:
                break

    def wind_up(self) -> None:
        self.driver.evaluator.drain()
        self._wound_up = True
        if self._ended:
            self.driver.evaluator.require_mass()

    def _status(self, errors: list[float], detail: str, left: float) -> Status:
        error = "".join(f"{value:.2g} (goal {self._tolerance:g})" for value in errors)
        spent, total = self.driver.evaluator.num_finished, self._budget.max_evaluations
        place = "finished" if self._ended else self.driver.doing
        return Status(place, spent, total, "evaluations", detail, error, left)

    def mark(self) -> dict[str, Any] | None:
        evaluator = self.driver.evaluator
        return {
            "random": is_random(self.density.target),
            "prior": self._prior,
            "tally": pack_tally(self.density),
            "coordinates": evaluator.model.coordinates._asdict(),
            "evaluator": evaluator.pack(clean=self._wound_up),
            "driver": self.driver.pack(),
        }

    def contents(self) -> dict[str, Any]:
        if self._kept is not None:
            return {"result": self._kept}
        with seeded(0, self.density.space.device), one_thread():
            result = self._report()
        if not self._wound_up:
            result["warnings"] = [
                f"The run stopped early, while {self.driver.doing}. A probability from these draws "
                f"may be off by {result['error']:.2g}."
            ]
        return {"result": result}

    def result(self, contents: dict[str, Any]) -> Posterior:
        return Posterior(contents)


class CheckedRun(Run[Driver]):
    """Of a target with a likelihood, by which the draws are checked.

    Args:
        init: `[1, D]`, a position to start a local optimisation from.
    """

    def __init__(
        self,
        density: Density,
        budget: Budget,
        calls: ExitStack,
        tolerance: float,
        exact: bool,
        unsearched: float | None,
        init: Tensor | None,
    ) -> None:
        super().__init__(density, budget, calls, tolerance)
        self._exact, self._unsearched, self._init = exact, unsearched, init
        self._repeat: Repeat | None = None

    def _open(self, model: Model) -> Driver:
        evaluator = open_evaluator(model, self._budget.max_evaluations, self._calls)
        kind = WideDriver if model.is_wide else Driver
        return kind(evaluator, self._tolerance, self._exact, self._unsearched)

    def _begin(self) -> None:
        self.driver.begin(self._init)

    def _report(self) -> dict[str, Any]:
        return report(self.driver, final=self._wound_up) | findings(self.driver)

    def _suffices(self, result: Mapping[str, Any]) -> bool:
        return (
            super()._suffices(result)
            and result["exact"] >= self._exact
            and result["unsearched"] <= (self._unsearched or 1)
        )

    def _wait(self) -> None:
        driver = self.driver
        if not self._ended:
            if self._repeat is None and driver.design.beta:
                self._repeat = Repeat(driver.evaluator)
            driver.keep_busy()
            super()._wait()
        if self._repeat is not None:
            self._repeat.judge()

    def status(self) -> Status:
        driver = self.driver
        errors = [row[1] for row in driver.path[-1:]]
        if self._kept is not None:
            errors = [self._kept["error"]]
        elif self._wound_up and (verdict := driver.judge(driver.answer())) is not None:
            errors = [verdict.error]
        detail = f"optima {len(driver.search.optima)}" if driver.search.optima else ""
        return self._status(errors, detail, 0 if self._ended else calls_left(driver))

    def doubts(self, result: Posterior) -> Iterator[str]:
        self.density.tally.num_evaluations = result.num_evaluations
        yield from shortcomings(self.driver, result)
        yield from nan_warnings(self.density)
        if not self.driver.model.has_outputs and not self.driver.evaluator.is_empty:
            table = self.driver.evaluator.table
            best = table.log_density.topk(math.ceil(len(table.points) / 10))[1]
            yield from rounding_warnings(table.outputs[best, 0].to(torch.float64))


def _moved(saved: Any, device: torch.device) -> Any:
    """Nested tensors and primitives, on `device`."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), saved)
