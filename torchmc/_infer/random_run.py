"""A run of `infer` on a simulator with no likelihood, and what the user gets from it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import pad

from torchmc._core.weights import flatten_to_size, systematic
from torchmc._core.wording import printable
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.model import Model, RandomModel
from torchmc._engine.modes import group
from torchmc._infer.calling import open_evaluator
from torchmc._infer.random_driver import RandomDriver
from torchmc._infer.report import Draws, modes_of, not_converged, posterior_of, prior_draws
from torchmc._infer.run import Run
from torchmc._results.posterior import Posterior
from torchmc._run import Status
from torchmc._targets.pairing import called

# Where a run without a budget gives up. The error falls only as the root of the runs.
_MOST_EVALUATIONS = 20_000
# The runs that a result keeps are a resample of this size, from weights that are flattened until
# they are worth so many runs. That widens a prediction, towards the design's.
_KEPT_RUNS, _EFFECTIVE_RUNS = 2000, 100
# Until a run has an error to go by, it expects to need this many times its first wave.
_USUAL_NEED = 10
_MOST_NAMED = 5


class RandomRun(Run[RandomDriver]):
    """Its result has two entries more: the `runs` to predict from, and any `strange` data."""

    def _open(self, model: Model) -> RandomDriver:
        assert isinstance(model, RandomModel)
        limit = self._budget.max_evaluations or _MOST_EVALUATIONS
        return RandomDriver(open_evaluator(model, limit, self._calls), model, self._tolerance)

    def _begin(self) -> None:
        self.driver.begin()

    def status(self) -> Status:
        driver, evaluator = self.driver, self.driver.evaluator
        needed = evaluator.spent * (driver.error / driver.tolerance) ** 2
        if driver.error == 1:
            needed = _USUAL_NEED * driver.model.usual_starts
        left = min(max(needed, evaluator.spent), evaluator.limit) - evaluator.num_finished
        return self._status([driver.error] * bool(driver.path), "", 0 if self._ended else left)

    def _report(self) -> dict[str, Any]:
        driver, model, answer = self.driver, self.driver.model, self.driver.answer
        draws, evidence, modes = prior_draws(model), (math.nan, math.inf), []
        if answer is not None:
            draws = Draws(*(part[answer.weights > 0] for part in answer[:4]))  # type: ignore[index]
            doubt = answer.log_evidence_error if driver.error < 1 else math.inf
            evidence, blank = (answer.log_evidence, doubt), draws.points[:, :0]
            table = Evaluated(draws.points, draws.log_density, blank, blank)
            modes = modes_of(model, group(model.coordinates, *draws), draws, table)
        result = posterior_of(
            model, driver.evaluator, draws, evidence, driver.path, final=self._wound_up
        )
        return result | {
            "error": driver.error,
            "tolerance": driver.tolerance,
            "unsearched": 1.0,
            "converged": self._wound_up and driver.is_final and driver.error <= driver.tolerance,
            "exact": False,
            "modes": modes,
            "optima": [],
            "best": None,
            "runs": self._runs(),
            "strange": self._strange(),
        }

    def _runs(self) -> dict[str, Any] | None:
        """Real runs with weights, which stand for the posterior and its predictions."""
        model = self.driver.model
        if self.driver.runs is None or not len(self.driver.runs[0]):
            return None
        rows, logs = self.driver.runs
        weights = (flatten_to_size(logs, min(_EFFECTIVE_RUNS, len(logs) / 4)) * logs).softmax(0)
        rows, counts = rows[systematic(weights, _KEPT_RUNS)].unique(return_counts=True)
        points, _, outputs, derived, _ = self.driver.evaluator.table.take(rows)
        names = model.simulator.archive._layout("derived")
        return {
            "samples": model.values(points),
            "weights": counts.to(points) / _KEPT_RUNS,
            "outputs": outputs,
            "shapes": list(model.layout.shapes.items()),
            "derived": names.unpack(
                pad(derived, (0, names.size - derived.shape[1]), value=math.nan)
            ),
        }

    def _strange(self) -> str | None:
        """The message for observed data that look like no simulation."""
        model, answer = self.driver.model, self.driver.answer
        if answer is None or not answer.strange or self.driver.runs is None:
            return None
        rows, logs = self.driver.runs
        outputs = self.driver.evaluator.table.outputs[rows[logs.argsort()[-_EFFECTIVE_RUNS:]]]
        named = []
        for column in answer.strange[:_MOST_NAMED]:
            name, index = model.layout.locate(column)
            text = f"{called('data', name)}{index} is {model.observed[column]:.4g}"
            if len(outputs):
                low, high = torch.aminmax(outputs[:, column])
                text += f" (the nearest runs gave {low:.4g} to {high:.4g})"
            named.append(text)
        if more := len(answer.strange) - len(named):
            named.append(f"and {more:,} more")
        return printable(
            "The observed data look like no simulation, so these draws mean little. Least likely, "
            f"each given the data before it: {'; '.join(named)}. "
            "Check the data's units and order, the prior's range, and whether the simulator lacks "
            "some noise."
        )

    def doubts(self, result: Posterior) -> Iterator[str]:
        driver, account = self.driver, self.density.target._account()
        self.density.tally.num_evaluations = result.num_evaluations
        if strange := self._strange():
            yield strange
        elif driver.answer is None:
            cause = f"only {driver.num_good:,} runs have succeeded, so these are the prior's draws"
            yield not_converged(driver.evaluator, [cause])
        elif driver.miscalibration == 1:
            yield not_converged(driver.evaluator, ["no fresh runs have tested these draws"])
        elif not result.converged:
            cause = (
                f"a probability from these draws may be off by about {result.error:.2g}, and the "
                f"tolerance is {driver.tolerance:g}"
            )
            yield not_converged(driver.evaluator, [cause])
        if account["num_lost"]:
            yield (
                f"{account['num_lost']:,} of {result.num_evaluations:,} runs never came back. "
                f"{account['loss']} They were left out, so the result is biased if their data "
                "would have differed from the others'. Raise `timeout`, or mend the model."
            )
