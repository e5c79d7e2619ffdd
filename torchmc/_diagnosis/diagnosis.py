"""The fit and the identifiability of a result, in one table."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchmc._analysis.draws import take
from torchmc._diagnosis.bounds import piles
from torchmc._diagnosis.combinations import Combination, combinations
from torchmc._diagnosis.criticism import is_settled
from torchmc._diagnosis.simulated import even_rows
from torchmc._diagnosis.widths import (
    MOST_ENTRIES,
    in_logs,
    quantiles,
    width_ratios,
)
from torchmc._results import Chains, Particles, Posterior, Summary
from torchmc._results.summary import distinct, flatten, to_precision
from torchmc._results.tables import Block, as_html, as_text
from torchmc._spaces.space import UNNAMED, Values

_DRAWS = 4000
# Widths, against the prior's, under which a parameter counts as determined, and as partly so.
DETERMINED, PARTLY = 0.25, 0.85
# A printed table has at most so many rows, and an optimum's row so many entries.
_ROWS, _ENTRIES = 15, 3
_EARLIER = "The result has no record of {}: it is of an earlier release, or was reweighted."


class Optimum(NamedTuple):
    """A point at which local searches have ended.

    Attributes:
        point: In the form of `init`.
        log_prob: The log of prior times likelihood there.
        log_likelihood: None for a Pyro model.
        hits: How many searches ended there.
    """

    point: Values
    log_prob: float
    log_likelihood: float | None
    hits: int


class Diagnosis:
    """Whether the model fits, and what the data determine. It prints as a short table.

    Attributes:
        parameters: For each entry its `5%`, `50%` and `95%` quantiles, `prior 5%`, `prior 95%`,
            and the `ratio` of its width to its prior's: near 1 if the data say nothing of it.
        combinations: Those that are fixed though their parts are not. Each has an `expression`
            such as "a * b", its `parameters`, its `mean` and its `sd`.
        best_log_likelihood: The highest that the run met, or None if that is unknown.
        chi_square: The sum of squared residuals there, or None if the fit was not checked.
        num_observations: The terms in that sum, or None.
        optima: Those that `infer` found, likeliest first. Each has a `point`, its `log_prob` and
            `log_likelihood`, and the number of `hits`.
        warnings: Of gross misfit, and of bounds that the likelihood would cross.
        notes: What could not be told, and why.
    """

    parameters: Summary
    combinations: list[Combination]
    best_log_likelihood: float | None
    chi_square: float | None
    num_observations: int | None
    optima: list[Optimum]
    warnings: list[str]
    notes: list[str]

    def __init__(
        self,
        result: Chains | Particles,
        prior: Mapping[str, Any] | None,
        fit: Mapping[str, Any],
        best: float | None,
    ) -> None:
        kept = result._contents["result"]
        self._fit, self.warnings = (
            fit,
            list(fit.get("warnings") or filter(None, [fit.get("misfit")])),
        )
        self.chi_square, self.num_observations = fit.get("chi_square"), fit.get("count")
        self.best_log_likelihood = best
        self.optima = [
            Optimum(**(o if kept["named"] else {**o, "point": o["point"][UNNAMED]}))
            for o in kept.get("optima", ())
        ]
        self.optima.sort(
            key=lambda o: -(o.log_prob if o.log_likelihood is None else o.log_likelihood)
        )
        self.notes = list(_notes(result, prior, fit))
        rows = even_rows(result, _DRAWS)
        labels, table = flatten(take(result, rows, rows.device).values, 1)
        labels, draws = distinct(labels, labels), table.numpy()
        ends = quantiles(draws)
        before = np.full_like(ends, math.nan) if prior is None else prior["quantiles"].numpy()
        settled, ratios = is_settled(result), np.full(len(labels), math.nan)
        if prior is not None and settled:
            ratios = width_ratios(ends, prior)
        columns = ends[2], ends[20], ends[-3], before[2], before[-3], ratios
        names = "5%", "50%", "95%", "prior 5%", "prior 95%", "ratio"
        self.parameters = Summary(labels, dict(zip(names, map(torch.from_numpy, columns))))  # noqa: B905
        piled = piles(labels, table, prior) if prior and settled else ()
        self._piles = {pile.label: pile for pile in piled}
        logged = np.zeros(len(labels), bool) if prior is None else in_logs(prior)
        self._logged = {label for label, is_log in zip(labels, logged, strict=True) if is_log}
        joint = None if prior is None else prior["draws"].numpy()
        found = combinations(labels, draws, np.nan_to_num(ratios, nan=1.0), logged, joint)
        self.combinations = list(found) if settled else []

    def __repr__(self) -> str:
        return as_text(self._blocks())

    def _repr_html_(self) -> str:
        return as_html(self._blocks())

    def _blocks(self) -> list[Block]:
        blocks: list[Block] = [self._fit_line(), *(f"Warning: {text}" for text in self.warnings)]
        if len(self.parameters) > _ROWS:
            blocks.append(f"{self._census()} The least determined:".strip())
        tables = (
            self._parameter_cells(_ROWS, _ROWS),
            self._combination_cells(),
            self._optimum_cells(),
        )
        for cells in tables:
            blocks += [cells[: 1 + _ROWS]] if len(cells) > 1 else []
            blocks += [f"... and {len(cells) - 1 - _ROWS} more."] if len(cells) > 1 + _ROWS else []
        return [block for block in (*blocks, *self.notes) if block]

    def _fit_line(self) -> str:
        parts = []
        if self.best_log_likelihood is not None:
            parts.append(f"Best log likelihood: {self.best_log_likelihood:,.2f}.")
        if self.chi_square is not None:
            parts.append(
                f"Chi-square: {self.chi_square:,.1f} on {self.num_observations:,} observations."
            )
        if "misfit" in self._fit and not self._fit["misfit"]:
            parts.append("No gross misfit shows.")
        return " ".join(parts)

    def _census(self) -> str:
        ratios = np.array([row["ratio"] for row in self.parameters.values()])
        if np.isnan(ratios).all():
            return ""
        well, some = (ratios < DETERMINED).sum(), (ratios < PARTLY).sum()
        counts = {"well": well, "partly": some - well, "not at all": len(ratios) - some}
        words = ", ".join(f"{count:,} {how}" for how, count in counts.items() if count)
        return f"Of {len(ratios):,} parameter{'s' * (len(ratios) > 1)}, the data determine {words}."

    def _parameter_cells(self, most: int, few: int) -> list[list[str]]:
        """In the prior's order or, if there are more than `few`, the least determined first."""
        rows = list(self.parameters.items())
        if len(rows) > few:
            rows.sort(key=lambda item: -min(np.nan_to_num(item[1]["ratio"]), PARTLY))
        cells = [["parameter", "width ratio", "", "90% interval", "prior's"]]
        for label, row in rows[:most]:
            ratio, words = row["ratio"], []
            if not math.isnan(ratio):
                words.append(
                    ("determined", "partly determined", "not determined")[
                        (ratio >= DETERMINED) + (ratio >= PARTLY)
                    ]
                )
            if label in self._piles:
                words.append(f"at its {self._piles[label].side} bound")
            shown = "" if math.isnan(ratio) else f"{ratio:#.2g}{' (log)' * (label in self._logged)}"
            spans = _span(row["5%"], row["95%"]), _span(row["prior 5%"], row["prior 95%"])
            cells.append([label, shown, ", ".join(words), *spans])
        return cells

    def _combination_cells(self) -> list[list[str]]:
        return [["fixed combination", "mean", "sd"]] + [
            [one.expression, to_precision(one.mean, one.sd), to_precision(one.sd, one.sd)]
            for one in self.combinations
        ]

    def _optimum_cells(self) -> list[list[str]]:
        cells = [["optimum", "log likelihood", "log posterior", "reached"]]
        if not self.optima:
            return cells
        points = [flatten(optimum.point, 0) for optimum in self.optima]
        labels, table = points[0][0], np.stack([values.numpy() for _, values in points])
        # Of many entries, those in which the optima differ most.
        apart = table.std(0) / [r["95%"] - r["5%"] or 1.0 for r in self.parameters.values()]
        shown = np.sort(np.argsort(-apart, kind="stable")[:_ENTRIES])
        cells[0] += [labels[i] for i in shown]
        for rank, (optimum, row) in enumerate(zip(self.optima, table, strict=True), 1):
            heights = [
                "" if x is None else f"{x:,.2f}" for x in (optimum.log_likelihood, optimum.log_prob)
            ]
            times = "once" if optimum.hits == 1 else f"{optimum.hits:,} times"
            cells.append([str(rank), *heights, times, *(f"{row[i]:.4g}" for i in shown)])
        return cells


def _span(low: float, high: float) -> str:
    """With as many digits as tell the two ends apart."""
    if math.isnan(low):
        return ""
    size = max(abs(low), abs(high))
    digits = 3 + int(math.log10(size / (high - low))) if 0 < high - low < size < math.inf else 3
    return f"{low:.{digits}g} to {high:.{digits}g}"


def _notes(
    result: Chains | Particles, prior: Mapping[str, Any] | None, fit: Mapping[str, Any]
) -> Iterator[str]:
    kept = result._contents["result"]
    if not is_settled(result):
        yield "The draws are too rough as yet to say what the data determine."
    if "unchecked" in fit:
        yield f"The fit was not checked: {fit['unchecked']}."
    if prior is None and "prior" in kept:
        yield (
            "There are no widths of the prior to compare with. They need a proper prior of at most "
            f"{MOST_ENTRIES:,} entries and, for a Pyro model, the model itself."
        )
    elif prior is None:
        yield _EARLIER.format("its prior") + " Pass the model, which has one."
    if isinstance(result, Posterior) and "optima" not in kept:
        yield _EARLIER.format("the optima")
