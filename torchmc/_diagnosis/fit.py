"""The posterior predictive check of a `Simulator`, in a form that can be saved."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._analysis.draws import replicates, row_width
from torchmc._core.validity import no_validation
from torchmc._core.weights import evenly_spaced
from torchmc._diagnosis.misfit import Residuals, misfit
from torchmc._diagnosis.residuals import residuals
from torchmc._diagnosis.series import Series, series_of, worst_of
from torchmc._diagnosis.simulated import CannotCheck, Simulated, even_rows, highest_rows
from torchmc._evaluations.layout import Layout
from torchmc._results import Chains, Particles
from torchmc._targets.simulator import Simulator

# The draws that are checked, the new data sets for the band, and those for each draw's ranks.
# Each count is cut, down to its fewest, as far as would make more than so many numbers.
_DRAWS, _REPLICATES, _RANKS, _NUMBERS = (9, 63), (1, 16), (20, 500), 2**21
_RUNS, _NUM_NAMED = 400, 3
_FINDINGS = {
    "size": "chi-square is {chi_square:,.{digits}f} on {count:,} observations",
    "pattern": "its residuals run in a pattern, and do not scatter as noise would",
    "outlier": "some lie far outside what it predicts",
}


def check_fit(result: Chains | Particles, model: Simulator) -> dict[str, Any]:
    """The `log_likelihood` and `chi_square` of the best point, the `series`, and any `misfit`."""
    if model.noisy and model._fast and isinstance(result, Chains):
        raise CannotCheck("the archive cannot tell which of a noisy model's outputs a draw had")
    width = row_width(result, model)
    count = _affordable(_DRAWS, width)
    draws = Simulated.at(result, model, even_rows(result, count))
    best = _best(result, model, draws)
    try:
        with no_validation():
            laws = best.laws(0)
            num_ranks = _affordable(_RANKS, count * width)
            at_best = torch.cat([residuals(law, y, num_ranks).flatten() for _, law, y in laws])
            parts, new = _at_draws(draws, num_ranks, _affordable(_REPLICATES, count * width))
    except NotImplementedError:
        raise CannotCheck("the likelihood's law has no `sample` of its own") from None
    series = [
        one
        for name, _, data in laws
        for one in series_of(model, name, data.numpy(force=True), parts[name], new[name])
    ]
    found = {
        "log_likelihood": best.log_likelihood().item(),
        "chi_square": at_best.square().nansum().item(),
        "count": int((~at_best.isnan()).sum()),
    }
    kind = misfit(list(parts.values()))
    message = kind and _message(kind, found, series)
    return {**found, "series": [one.pack() for one in series], "misfit": message}


def fit_of_runs(result: Chains | Particles, model: Simulator) -> dict[str, Any]:
    """With no likelihood, real runs give the `series`, and `infer` has judged the `misfit`."""
    kept, observed = result._contents["result"], model._observations.data
    if (runs := kept.get("runs")) is None or observed is None:
        raise CannotCheck("the result holds no runs of the simulator")
    outputs = runs["outputs"][evenly_spaced(runs["weights"], _RUNS)].numpy(force=True)
    series = []
    for name, new in Layout(runs["shapes"]).unpack(outputs).items():
        data, mean = observed[name].numpy(force=True), new.mean(0)
        sds = np.where(data == mean, 0.0, (data - mean) / new.std(0))
        series += [
            one.pack()
            for one in series_of(model, name, data, Residuals(sds[None], mean[None]), new)
        ]
    return {"series": series, "misfit": kept["strange"]}


def _affordable(limits: tuple[int, int], size: int) -> int:
    return int(np.clip(_NUMBERS // size, *limits))


def _best(result: Chains | Particles, model: Simulator, draws: Simulated) -> Simulated:
    """The run's best real evaluation, or else the likeliest of its highest draws."""
    kept = result._contents["result"].get("best")
    if kept is not None and kept["outputs"] is not None:
        device = draws.outputs.device
        point = {name: part[None].to(device) for name, part in kept["point"].items()}
        return Simulated(draws.model, point, kept["outputs"][None].to(device))
    highest = Simulated.at(result, model, highest_rows(result, 4 * len(draws.outputs)))
    return highest.take(highest.log_likelihood().argmax()[None])


def _at_draws(
    draws: Simulated, num_ranks: int, num_replicates: int
) -> tuple[dict[str, Residuals], dict[str, np.ndarray]]:
    """By name, the residuals at all draws, and new data `[N, ...]` from their laws."""
    rows: dict[str, list[tuple[Tensor, ...]]] = {}
    for row in range(len(draws.outputs)):
        for name, law, data in draws.laws(row):
            found = residuals(law, data, num_ranks).reshape(data.shape), _expected(law, data)
            rows.setdefault(name, []).append((*found, replicates(law, data, num_replicates)))
    parts, new = {}, {}
    for name, entries in rows.items():
        z, expected, drawn = (torch.stack(c).numpy(force=True) for c in zip(*entries, strict=True))
        parts[name], new[name] = Residuals(z, expected), np.concatenate(drawn)
    return parts, new


def _expected(law: Any, data: Tensor) -> Tensor:
    """The law's mean or, failing that, its location; NaN if it has neither."""
    for name in "mean", "loc":
        with suppress(NotImplementedError, AttributeError):
            if (value := getattr(law, name)).isfinite().any():
                return (value + torch.zeros_like(data)).reshape(data.shape)
    return torch.full_like(data, math.nan)


def _message(kind: str, found: Mapping[str, Any], series: list[Series]) -> str:
    finding = _FINDINGS[kind].format(**found, digits=int(found["chi_square"] < 100))
    return (
        f"The model does not fit the data: {finding}. The worst are {'; '.join(_worst(series))}. "
        "The posterior assumes that the model is right, so its intervals may mislead. Look at "
        "the fit with mc.report, and at the model, its noise, the prior and the data."
    )


def _worst(series: list[Series]) -> Iterator[str]:
    for one, row in worst_of(series, _NUM_NAMED):
        yield (
            f"{one.name_of(row)} = {one.observed[row]:.4g}, for {one.expected[row]:.4g} expected "
            f"({one.residual[row]:+.1f} sd)"
        )
