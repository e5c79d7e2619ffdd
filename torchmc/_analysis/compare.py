"""Choosing between models by their evidence."""

import itertools
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from torchmc._results import Particles, SamplingWarning, Summary
from torchmc._results.summary import printable
from torchmc._targets.observed import difference


class _Comparison(Summary):
    """A log evidence needs its decimals, however large it is."""

    def _cells(self) -> list[list[str]]:
        header, *rows = super()._cells()
        for cells, numbers in zip(rows, self.values(), strict=False):
            *logs, probability = numbers.values()
            cells[1:] = *(f"{value:.2f}" for value in logs), f"{probability:.3g}"
        return [header, *rows]


def compare(results: Mapping[Any, Particles]) -> Summary:
    """Rank models of the same data by their evidence.

    Each likelihood must include its constant terms, and a wider prior lowers the evidence.

    Args:
        results: For each model's name, what `infer`, `smc` or `reweight` returned.

    Returns:
        A row for each model, best first: `log_evidence` and its standard `error`, the
        `log_bayes_factor` against the best and its `factor_error`, and the model's `probability`
        if all were equally likely before. Errors take the runs to be independent.

    Raises:
        ValueError: If two results are known to be of different data.

    Warns:
        SamplingWarning: If a run gave a warning, since its evidence may then be further off.

    Example:
        >>> table = compare({"one rate": infer(simple), "two rates": infer(richer)})
        >>> print(table)
    """
    named = _checked(results)
    names = sorted(named, key=lambda name: -named[name].log_evidence)
    values, errors = torch.tensor(
        [[named[name].log_evidence, named[name].log_evidence_error] for name in names],
        dtype=torch.float64,
    ).T
    factors, factor_errors = values - values[0], errors.hypot(errors[0])
    factor_errors[0] = 0.0
    columns = {
        "log_evidence": values,
        "error": errors,
        "log_bayes_factor": factors,
        "factor_error": factor_errors,
        "probability": values.softmax(0),
    }
    lines = [_verdict(names[0], names[1], -factors[1].item(), factor_errors[1].item())]
    for name in names:
        if "runs" in named[name]._contents["result"]:
            lines.append(
                f"The evidence of {name!r} is that of a learned law, and is too low by as much as "
                "that law misses of the data's structure."
            )
        if doubts := named[name]._doubts:
            message = f"The evidence of {name!r} may be further off than stated. {doubts[0]}"
            warnings.warn(printable(message), SamplingWarning, stacklevel=2)
            lines.append(f"Warning: {message}")
    return _Comparison(names, columns, "\n".join(map(printable, lines)))


def _checked(results: Any) -> dict[str, Particles]:
    if not isinstance(results, Mapping):
        raise TypeError("results must be a dict from each model's name to its result.")
    named = {str(name): result for name, result in results.items()}
    if not 2 <= len(named) == len(results):
        raise ValueError(f"results has the names {list(results)}; pass two or more that differ.")
    for name, result in named.items():
        if not isinstance(result, Particles):
            raise TypeError(
                f"results[{name!r}] is a {type(result).__name__}, which has no evidence; pass what "
                "infer or smc returned."
            )
        if not math.isfinite(result.log_evidence):
            raise ValueError(
                f"results[{name!r}] has the log evidence {result.log_evidence}: its run ended too "
                "early, or it was reweighted from chains. Run infer or smc to its end."
            )
    _check_same_data(named)
    return named


def _check_same_data(results: Mapping[str, Particles]) -> None:
    known = {
        name: observed
        for name, result in results.items()
        if (observed := result._contents["result"].get("observed"))
    }
    for first, second in itertools.combinations(known, 2):
        if found := difference(known[first], known[second]):
            raise ValueError(
                f"{first!r} and {second!r} were fitted to different data: {found}. Evidences "
                "compare models of the same data only. If one model is of transformed data, state "
                "it as a law of the raw ones, as LogNormal does for a normal law of their logs."
            )


def _verdict(best: str, second: str, gap: float, error: float) -> str:
    if not gap > 2 * error:
        return f"{best!r} and {second!r} differ by less than two standard errors."
    factor = f"{math.exp(gap):,.1f}" if gap < math.log(1e6) else f"10^{gap / math.log(10):.1f}"
    return f"The Bayes factor of {best!r} over {second!r} is {factor}."
