"""A run of `infer`, in a form that can be saved between any two steps."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchmc._infer.saved as packing
from torchmc._infer.calling import open_evaluator
from torchmc._infer.course import Course
from torchmc._infer.model import Model
from torchmc._infer.repeat import Repeat
from torchmc._infer.report import report, shortcomings
from torchmc._learn.coordinates import Coordinates
from torchmc._results.posterior import KIND, Posterior
from torchmc._results.warning import nan_warnings, rounding_warnings
from torchmc._rng import seeded
from torchmc._run import Budget, Job, Status
from torchmc._run.records import check_same_prior, pack_tally, prior_fingerprint, restore_tally
from torchmc._storage.identity import identify
from torchmc._targets.density import Density
from torchmc._threads import one_thread

# Quick calls are gathered for this long before the clock, the bar and the checkpoint get a turn.
_STEP_SECONDS = 0.05


class Run(Job[Posterior]):
    """Drives a `Course`: lets it ask for points, and collects them for it.

    Args:
        calls: Holds the target's workers open for as long as the run lasts.
        init: `[1, D]`, a position to start a climb from.
    """

    kind = KIND

    def __init__(
        self,
        density: Density,
        budget: Budget,
        calls: ExitStack,
        tolerance: float,
        exact: bool,
        init: Tensor | None,
    ) -> None:
        self.density, self._budget, self._calls = density, budget, calls
        self._tolerance, self._exact, self._init = tolerance, exact, init
        self._course: Course | None = None
        self._flow: Iterator[None] | None = None
        self._repeat: Repeat | None = None
        self._ended = self._wound_up = False
        self._prior: dict[str, Any] = {}
        # The result of a resumed run that had nothing left to do.
        self._kept: dict[str, Any] | None = None

    @property
    def course(self) -> Course:
        assert self._course is not None
        return self._course

    def identity(self) -> dict[str, Any]:
        return identify(self.density.space, None, noisy=self.density.traits.noisy)

    def start(self) -> None:
        model = Model.of(self.density)
        self._prior = prior_fingerprint(model.space, model.position(model.draw_prior(1)))
        self._open(model).search.open(self._init)

    def restore(self, saved: Mapping[str, Any], path: Path) -> None:
        space = self.density.space
        mark = packing.moved(saved["resume"], space.device)
        check_same_prior(path, space, mark["prior"])
        self._prior = mark["prior"]
        restore_tally(self.density, mark["tally"])
        course = self._open(Model(self.density, Coordinates(**mark["coordinates"])))
        course.evaluator.resume(path, **mark["evaluator"])
        packing.restore_course(course, mark["course"])
        result = saved["result"]
        if (
            result["converged"]
            and result["error"] <= self._tolerance
            and result["exact"] >= self._exact
        ):
            self._kept, self._ended = packing.moved({**result, "warnings": []}, space.device), True

    def _open(self, model: Model) -> Course:
        evaluator = open_evaluator(model, self._budget.max_evaluations, self._calls)
        self._course = Course(evaluator, self._tolerance, self._exact)
        return self._course

    @property
    def finished(self) -> bool:
        return self._ended

    def step(self) -> None:
        course, deadline = self.course, time.monotonic() + _STEP_SECONDS
        self._flow = self._flow or course.flow()
        while not self._ended:
            with one_thread():
                self._ended = next(self._flow, True) is True
            if not self._ended:
                if self._repeat is None and course.atlas is not None:
                    self._repeat = Repeat(course.evaluator)
                course.evaluator.collect(self._budget.seconds_left())
            if self._repeat is not None:
                self._repeat.judge()
            if time.monotonic() >= deadline:
                break

    def wind_up(self) -> None:
        course = self.course
        course.evaluator.drain()
        self._wound_up = True
        if self._ended:
            course.evaluator.require_mass()
        if self._kept is None:
            with one_thread():
                course.settle()

    def status(self) -> Status:
        course = self.course
        details = [f"error {row[1]:.2g} (goal {course.tolerance:g})" for row in course.path[-1:]]
        if course.atlas is not None:
            details.append(f"modes {len(course.atlas.patches)}")
        elif course.search.peaks:
            details.append(f"modes {len(course.search.major)}, climbs {course.search.num_climbs}")
        spent = course.evaluator.num_finished
        total = self._budget.max_evaluations
        return Status(course.doing, spent, total, "evaluations", ", ".join(details))

    def mark(self) -> dict[str, Any] | None:
        course = self.course
        return {
            "prior": self._prior,
            "tally": pack_tally(self.density),
            "coordinates": packing.pack_coordinates(course.model.coordinates),
            "evaluator": course.evaluator.pack(clean=self._wound_up),
            "course": packing.pack_course(course),
        }

    def contents(self) -> dict[str, Any]:
        if self._kept is not None:
            return {"result": self._kept}
        with seeded(0, self.density.space.device), one_thread():
            result = report(self.course, final=self._wound_up)
        if not self._wound_up:
            result["warnings"] = [
                f"The run stopped early, while {self.course.doing}. A probability from these draws "
                f"may be off by {result['error']:.2g}."
            ]
        return {"result": result}

    def result(self, contents: dict[str, Any]) -> Posterior:
        return Posterior(contents)

    def doubts(self, result: Posterior) -> Iterator[str]:
        self.density.tally.num_evaluations = result.num_evaluations
        yield from shortcomings(self.course, result)
        yield from nan_warnings(self.density)
        if not self.course.model.has_outputs and not self.course.evaluator.is_empty:
            table = self.course.evaluator.table
            best = table.log_density.topk(math.ceil(len(table.points) / 10))[1]
            yield from rounding_warnings(table.outputs[best, 0].to(torch.float64))
