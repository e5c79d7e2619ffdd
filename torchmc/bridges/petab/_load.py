"""From a PEtab problem's files to a `Simulator`."""

import math
from collections.abc import Iterator
from concurrent.futures import Executor
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchmc._core.checks import check_positive
from torchmc._evaluations.archive import Archive
from torchmc._storage.files import PathLike
from torchmc._targets.simulator import Simulator
from torchmc.bridges.petab._batch import Batch
from torchmc.bridges.petab._formula import PARAMETER, ZERO, Formula
from torchmc.bridges.petab._likelihood import Noise, split
from torchmc.bridges.petab._problem import Problem, read_problem
from torchmc.bridges.petab._solver import Dynamics, Solver, SolverError, Stretch
from torchmc.bridges.petab._timeline import Segment, Timeline

_EXPERIMENT = "preequilibrationConditionId", "simulationConditionId", "experimentId"


class Model(Simulator):
    """The `Simulator` that `load` returns.

    Attributes:
        nominal: The nominal value of each estimated parameter that has one, as `init` takes them.
        measurements: The measurement table, with each row's noise distribution as `law`.
    """

    nominal: dict[str, float]
    measurements: pd.DataFrame

    def _data_groups(self, law: str) -> Iterator[tuple[Any, ...]]:
        """For a check of the fit: the data of each observable in each experiment, against time."""
        table = self.measurements
        table = table[table["law"] == law].reset_index(drop=True) if law else table
        keys = table.filter(["observableId", *_EXPERIMENT]).fillna("").astype(str)
        if table.groupby([keys[key] for key in keys])["time"].nunique().max() == 1:
            # One time in each experiment, as for a dose response.
            sets, x_label, x = keys["observableId"], "row", table.index.to_numpy(float)
        else:
            sets, x_label, x = keys.agg(_joined, axis=1), "time", table["time"].to_numpy(float)
        names = keys.agg(_joined, axis=1) + table["time"].map(" at time {:g}".format)
        for title, rows in table.groupby(sets, sort=False).indices.items():
            yield title, x_label, names[rows].tolist(), x[rows], rows


def _joined(cells: pd.Series) -> str:
    return ", ".join(filter(None, cells))


def load(
    path: PathLike,
    *,
    executor: Executor | Pool | int | None = None,
    archive: PathLike | Archive | None = None,
    timeout: float | None = None,
    rtol: float = 5e-8,
    atol: float = 1e-12,
) -> Model:
    """Read a problem in PEtab 1 or 2 whose models are in SBML.

    Parameters keep their names and their natural units. Those that never reach the solver are
    `fast`. An invalid or unsupported file raises a ValueError that names it.

    Args:
        path: The problem's YAML file.
        executor: As in `BlackBox`.
        archive: As in `Simulator`.
        timeout: As in `BlackBox`; it is for all the experiments of one point together.
        rtol: The solver's relative tolerance.
        atol: Its absolute tolerance. It is scaled down if all initial values are below 1.

    Example:
        >>> model = petab.load("Boehm_JProteomeRes2014.yaml")
        >>> posterior = mc.infer(model)
    """
    tolerances = check_positive("rtol", rtol), check_positive("atol", atol)
    problem = read_problem(Path(path))
    prior = {name: p.prior for name, p in problem.parameters.items() if p.prior is not None}
    if not prior:
        raise ValueError(f"{Path(path).name}: No parameter is estimated.")
    timeline = Timeline(problem)
    reached = set().union(*(f.parameters for part in timeline.segments for f in part.inputs))
    # A Simulator needs a parameter to simulate, even if nothing depends on it.
    slow = [name for name in prior if name in reached] or list(prior)[:1]
    fast = [name for name in prior if name not in slow]

    means, noises = zip(*timeline.formulas, strict=True)
    outputs, formulas = split([*means, *noises], set(fast))
    laws: dict[str, list[tuple[Formula, Formula]]] = {}
    data: dict[str, list[float]] = {}
    for index, measurement in enumerate(problem.measurements):
        law = measurement.observable.law
        laws.setdefault(law, []).append((formulas[index], formulas[len(means) + index]))
        data.setdefault(law, []).append(measurement.value)

    model = Model(
        _solver(problem, timeline, slow, outputs or [ZERO], tolerances),
        Noise(laws),
        prior,
        data=data if len(data) > 1 else data.popitem()[1],
        fast=fast,
        executor=executor,
        reject_on=SolverError,
        archive=archive,
        timeout=timeout,
    )
    nominal = {name: problem.parameters[name].nominal for name in prior}
    model.nominal = {name: value for name, value in nominal.items() if not math.isnan(value)}
    model.measurements = pd.DataFrame(
        m.row.cells | {"time": m.time, "measurement": m.value, "law": m.observable.law}
        for m in problem.measurements
    )
    return model


def _solver(
    problem: Problem,
    timeline: Timeline,
    slow: list[str],
    outputs: list[Formula],
    tolerances: tuple[float, float],
) -> Solver:
    half = torch.tensor(0.5, dtype=torch.float64)
    priors = [problem.parameters[name].prior for name in slow]
    medians = np.array([float(prior.icdf(half)) for prior in priors if prior is not None])
    firsts = {segment.model: segment for segment in reversed(timeline.segments)}
    models = [_dynamics(segment, slow, medians) for segment in firsts.values()]
    stretches = [
        Stretch(
            part.name,
            list(firsts).index(part.model),
            Batch(part.inputs, slow),
            part.start,
            part.times,
            part.first,
            part.continues,
        )
        for part in timeline.segments
    ]
    return Solver(slow, models, stretches, timeline.num_states, Batch(outputs, slow), tolerances)


def _dynamics(first: Segment, slow: list[str], typical: np.ndarray) -> Dynamics:
    """Scale the absolute tolerance to the model's units, be they nanomolar or femtolitres."""
    model = first.model
    with np.errstate(all="ignore"):
        values = abs(Batch(first.inputs, slow)({PARAMETER: typical}))
    start = {name: v for name, v in zip(model.inputs, values, strict=True) if 0 < v < math.inf}
    sizes = {name: start.get(model.compartments.get(name, ""), 1.0) for name in model.changing}
    level = max((start[name] / size for name, size in sizes.items() if name in start), default=1.0)
    scales = {name: float(min(level, 1.0) * size) for name, size in sizes.items()}
    text = model.for_solver(scales)
    return Dynamics(model.file, text, model.inputs, model.changing, np.array([*scales.values()]))
