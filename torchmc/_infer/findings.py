"""What a run's real evaluations show besides its draws: the optima, and the best fit."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmc._engine.evaluated import Evaluated, joined
from torchmc._engine.model import Model
from torchmc._engine.optimiser import Optimum
from torchmc._infer.driver import Driver

# The highest so many optima are kept.
_MOST_OPTIMA = 100


def findings(driver: Driver) -> dict[str, Any]:
    """The entries "optima", highest first, and "best" of a result."""
    if not driver.has_mass:
        return {"optima": [], "best": None}
    model, table = driver.model, driver.table
    table = table.take(table.log_density.isfinite())
    optima = sorted(driver.search.optima, key=lambda optimum: -optimum.value)[:_MOST_OPTIMA]
    ends = [_evaluation_at(model, table, optimum) for optimum in optima]
    entries = [{**_entry(model, end), "hits": o.hits} for o, end in zip(optima, ends, strict=True)]
    entries.sort(key=lambda entry: -entry["log_prob"])
    found: dict[str, Any] = {"optima": entries, "best": None}
    if not (model.joint or model.noisy):  # the best of noisy values is the luckiest
        best = _likeliest(model, joined([_likeliest(model, table), *ends]))
        outputs = best.outputs[0] if model.has_outputs else None
        found["best"] = {**_entry(model, best), "outputs": outputs}
    return found


def _evaluation_at(model: Model, table: Evaluated, optimum: Optimum) -> Evaluated:
    """The call at which a run ended, with the fast parameters that it had by then."""
    offsets = model.coordinates.offsets(table.points, optimum.point)[:, model.slow]
    row = table.take(offsets.abs().amax(1).argmin()[None])
    if not len(model.fast):
        return row
    points = row.points.index_copy(1, model.fast, optimum.point[None, model.fast])
    return model.scored(points, row.outputs, row.derived)


def _log_likelihood(model: Model, rows: Evaluated) -> Tensor:
    return (rows.log_density - model.log_prior(rows.points)).nan_to_num(-math.inf, -math.inf)


def _likeliest(model: Model, rows: Evaluated) -> Evaluated:
    return rows.take(torch.argmax(_log_likelihood(model, rows))[None])


def _entry(model: Model, row: Evaluated) -> dict[str, Any]:
    return {
        "point": {name: part[0] for name, part in model.values(row.points).items()},
        "log_prob": (row.log_density - model.log_volume(row.points)).item(),
        "log_likelihood": None if model.joint else _log_likelihood(model, row).item(),
    }
