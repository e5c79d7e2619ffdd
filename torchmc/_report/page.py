"""One HTML file about a run. Its template escapes all text, and it refers to no other file."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchmc._core.wording import duration, printable
from torchmc._diagnosis import Diagnosis, diagnose
from torchmc._diagnosis.diagnosis import PARTLY
from torchmc._diagnosis.series import BAND, Series, worst_of
from torchmc._results import Chains, Particles, Posterior
from torchmc._results.accuracy import accuracy
from torchmc._results.tables import word_columns
from torchmc._storage.files import PathLike, as_path
from torchmc._storage.heartbeat import FINISHED, Standing

# A table shows so many rows, with more behind a click, up to the second number.
_SHOWN_ROWS, _MOST_ROWS = 12, 2000
_NUM_WORST, _NUM_NAMED = 5, 6


def report(
    result: Chains | Particles,
    model: Any = None,
    path: PathLike = "report.html",
    *,
    title: str | None = None,
) -> Path:
    """Write one HTML file about a run, which opens with no network. It costs no evaluation.

    It has the verdict, the warnings, the summary, the corner plot, the fit, the identifiability,
    the error against evaluations, the failures, the versions and the seed. It needs the `plot`
    extra.

    Args:
        result: From `infer`, `sample`, `smc`, `reweight` or `load`.
        model: The target of that run, as for `diagnose`.
        path: The file to write. One that exists is replaced only if its name ends in ".html".
        title: The page's heading.

    Returns:
        The file's absolute path.

    Example:
        >>> report(infer(model), model, "report.html")
    """
    import jinja2

    from torchmc._report.figures import draw

    if isinstance(model, str | Path):
        raise TypeError(f"model={model!r} is a path; the order is report(result, model, path).")
    path = as_path("path", path)
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise FileExistsError(f"{path} exists, and is no HTML file; choose another path.")
    diagnosis = None if _has_no_plain_draws(result) else diagnose(result, model)
    series = [Series.unpack(one) for one in diagnosis._fit.get("series", ())] if diagnosis else []
    messages = list(dict.fromkeys([*result.warnings, *(diagnosis.warnings if diagnosis else ())]))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": printable, "word_columns": word_columns}
    summary = result.summary()
    page = environment.get_template("page.html").render(
        title=title or "A run of torchmc",
        headline=_headline(result, diagnosis, messages),
        is_clear=not messages,
        verdict=list(_verdict(result, diagnosis)),
        warnings=messages,
        summary=summary._first_cells(_MOST_ROWS),
        num_entries=len(summary),
        diagnosis=diagnosis,
        is_infer=isinstance(result, Posterior),
        num_series=len(series),
        band=BAND,
        worst=_worst_cells(series),
        failures=_failures(result),
        facts=list(_facts(result)),
        shown_rows=_SHOWN_ROWS,
        most_rows=_MOST_ROWS,
        **draw(result, diagnosis, series),
    )
    path.write_text(page, encoding="utf-8")
    return path


def _has_no_plain_draws(result: Any) -> bool:
    if not isinstance(result, Chains):
        return False
    return not result.log_prob.numel() or (
        result.signs is not None and bool((result.signs < 0).any())
    )


def _standing(result: Chains | Particles) -> Standing | None:
    run = result._contents["result"].get("run")
    return run and Standing(**run["standing"])


def _headline(result: Chains | Particles, diagnosis: Diagnosis | None, messages: list[str]) -> str:
    standing = _standing(result)
    if standing is not None and standing.state != FINISHED:
        return "The run has not finished."
    if isinstance(result, Posterior) and not result.converged:
        return "The run has not converged."
    ended = (
        "converged" if isinstance(result, Posterior) else "finished" if standing else "was saved"
    )
    if diagnosis is not None and diagnosis._fit.get("misfit"):
        return f"The run {ended}, but the model does not fit the data."
    if messages:
        return f"The run {ended}, with {len(messages)} warning{'s' * (len(messages) > 1)}."
    return f"The run {ended}, with no warning."


def _verdict(result: Chains | Particles, diagnosis: Diagnosis | None) -> Iterator[str]:
    spent = f"After {result.num_evaluations:,} evaluations"
    if isinstance(result, Posterior) and result.error < 1:
        # With no likelihood the error is an estimate, and no bound.
        how = "about {:.2g}" if "runs" in result._contents["result"] else "under {:.2g} (at 95%)"
        yield f"{spent}, a probability from the draws is off by {how.format(result.error)}."
        if result.unsearched < 1:
            share = f"{result.unsearched:.1%} of the prior"
            yield f"The search can have missed only modes whose basins cover under {share}."
        if len(result.modes) > 1:
            shares = ", ".join(f"{mode.share:.0%}" for mode in result.modes[:_NUM_NAMED])
            yield f"There are {len(result.modes)} modes; the largest hold {shares} of the mass."
    else:
        yield f"{spent}, the error stands at: {accuracy(result)}."
    if isinstance(result, Particles) and math.isfinite(result.log_evidence):
        yield f"The log evidence is {result.log_evidence:,.2f} ± {result.log_evidence_error:.2f}."
    if diagnosis is None:
        return
    yield from filter(None, (diagnosis._fit_line(), diagnosis._census()))
    if loose := [name for name, row in diagnosis.parameters.items() if row["ratio"] >= PARTLY]:
        yield f"Not determined by the data: {_some(loose)}."
    if diagnosis.combinations:
        yield f"Fixed only in combination: {_some([c.expression for c in diagnosis.combinations])}."


def _some(names: list[str]) -> str:
    more = f", and {len(names) - _NUM_NAMED:,} more" if len(names) > _NUM_NAMED else ""
    return ", ".join(names[:_NUM_NAMED]) + more


def _worst_cells(series: list[Series]) -> list[list[str]]:
    return [["furthest off", "observed", "expected", "residual (sd)"]] + [
        [
            one.name_of(i),
            f"{one.observed[i]:.4g}",
            f"{one.expected[i]:.4g}",
            f"{one.residual[i]:+.1f}",
        ]
        for one, i in worst_of(series, _NUM_WORST)
    ]


def _failures(result: Chains | Particles) -> dict[str, Any]:
    latest = result._contents["result"].get("run", {}).get("failures", ())
    return {
        "failed": result.num_failed,
        "lost": result.num_lost,
        "loss": (result._contents["resume"] or {}).get("account", {}).get("loss", ""),
        "latest": latest,
        "num_latest": sum(count for _, count, _ in latest),
    }


def _facts(result: Chains | Particles) -> Iterator[tuple[str, str]]:
    run, standing = result._contents["result"].get("run"), _standing(result)
    if standing is None:
        identity = (result._contents["resume"] or {}).get("identity", {})
        yield "Seed", str(identity.get("seed", "not recorded"))
        yield "Versions", "not recorded: the result is of an earlier release, or was reweighted"
        return
    yield "Driver", f"mc.{standing.driver}"
    yield "Seed", "none was given" if run["seed"] is None else str(run["seed"])
    yield "Versions", ", ".join(f"{name} {number}" for name, number in run["versions"].items())
    yield "Saved", time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(standing.time))
    workers = f", with {standing.num_workers:,} workers" * (standing.num_workers > 1)
    yield "Ran for", duration(standing.seconds) + workers
