"""What the user gets from a run, finished or not."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._core.state import State
from torchmc._core.weights import systematic
from torchmc._engine.check import Check, Verdict
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.model import Model
from torchmc._engine.modes import Groups, group
from torchmc._infer.driver import Driver
from torchmc._infer.evaluator import Evaluator
from torchmc._infer.imputed import Picks, impute, misses, outlying, picks_of, real_draws
from torchmc._results.particles import make_result
from torchmc._results.posterior import Posterior
from torchmc._targets.costly import CostlyTarget
from torchmc.surrogates._emulators.outputs import always_positive, fit_codec

_ROUGH_DRAWS = 1000
# The draws' outputs are kept as they are up to this many numbers, and beyond it in few directions.
_PLAIN_NUMBERS = 2**22
_PATH = "num_evaluations", "error", "log_evidence"
_SMALLEST_MODE = 1e-3
# A mode's best point is sought among this many that are best in standard coordinates.
_BEST_ROWS = 200


class Draws(NamedTuple):
    """Weighted points `[N, D]`, with the log density and the mixture component of each."""

    points: Tensor
    weights: Tensor
    log_density: Tensor
    labels: Tensor


def report(driver: Driver, *, final: bool) -> dict[str, Any]:
    """The entry "result" of a file. Unless `final`, it is cheap and changes nothing."""
    model, check = driver.model, driver.answer()
    verdict = driver.judge(check)
    if check is None or verdict is None:
        draws, error, log_evidence = _rough(driver), 1.0, math.nan
    else:
        points, _, surrogate, _, labels = check.candidates
        heights = check.real.where(check.real.isfinite(), surrogate)
        draws = Draws(points, verdict.weights, heights, labels)
        error, log_evidence = verdict.error, verdict.log_evidence
    kept = (draws.weights > 0).nonzero()[:, 0]
    draws = Draws(*(part[kept] for part in draws))
    converged = (
        final and error <= driver.tolerance and driver.has_searched and check is driver.check
    )
    log_evidence_error = math.inf
    if verdict is not None and driver.has_searched and error < 1:
        # The spread of a check that has failed does not show the mass that it has missed.
        unseen = 0.0 if error <= driver.tolerance else math.log1p(-error)
        log_evidence_error = math.hypot(verdict.log_evidence_error, unseen)
    evidence = log_evidence, log_evidence_error
    result = posterior_of(model, driver.evaluator, draws, evidence, driver.path, final=final)
    heights = draws.log_density + model.funnel(draws.points)
    groups = group(model.coordinates, *draws._replace(log_density=heights))
    result |= {
        "error": error,
        "tolerance": driver.tolerance,
        "unsearched": driver.search.unsearched if driver.has_searched else 1.0,
        "converged": converged,
        "exact": verdict is not None and verdict.exact,
        "modes": modes_of(model, groups, draws, driver.table) if driver.has_mass else [],
    }
    if check is not None and verdict is not None and (final or verdict.exact):
        picks = picks_of(check, verdict.weights, model, driver.all_rows)
        # Each draw's place among the picks, or -1.
        sources = torch.full_like(check.candidates.labels, -1)
        sources[picks.rows] = torch.arange(len(picks.rows), device=sources.device)
        result |= _derived(driver, groups, draws, picks, sources[kept])
        if model.has_outputs:
            result |= _outputs(driver, check, verdict, groups, draws, picks, sources[kept])
        elif model.simulator and (real := check.judge(driver.tolerance, exact=True)):
            result["real"] = None if verdict.exact else real_draws(result, real.weights[kept])
    return result


def posterior_of(
    model: Model,
    evaluator: Evaluator,
    draws: Draws,
    evidence: tuple[float, float],
    path: list[tuple[int, float, float]],
    *,
    final: bool,
) -> dict[str, Any]:
    """The entries that every driver makes alike. `evidence` is its log, and the error of that."""
    position, log_jacobian = model.drawn(draws.points)
    position, log_prob = (
        x.to(model.space.dtype) for x in (position, draws.log_density - log_jacobian)
    )
    log_likelihood, zeros = None, torch.zeros_like(log_prob)
    if not model.joint:
        log_likelihood = (draws.log_density - model.log_prior(draws.points)).to(log_prob)
    result = make_result(
        model.space,
        State(position, log_prob, zeros, zeros + 1, {}),
        draws.weights.log(),
        log_evidence=evidence[0],
        variance=evidence[1] ** 2,
        num_evaluations=evaluator.spent if final else evaluator.num_finished,
        path=[dict(zip(_PATH, row, strict=True)) for row in path],
    )
    return result | {
        "output_shapes": model.simulator._output_shapes() if model.simulator else [],
        "log_likelihood": log_likelihood,
        "unlearned": [],
        "outputs": None,
        "codec": None,
    }


def prior_draws(model: Model) -> Draws:
    points = model.draw_prior(_ROUGH_DRAWS)
    weights = torch.full_like(points[:, 0], 1 / _ROUGH_DRAWS)
    return Draws(points, weights, weights * math.nan, torch.zeros_like(weights).long())


def _rough(driver: Driver) -> Draws:
    """Draws that nothing has checked: the last surrogate's, the best calls, or the prior's."""
    if not driver.has_mass:
        return prior_draws(driver.model)
    table = driver.table
    points, logs, log_density = driver.sketch or (
        table.points,
        table.log_density,
        table.log_density,
    )
    return Draws(points, logs.softmax(0), log_density, torch.zeros_like(log_density).long())


def modes_of(model: Model, groups: Groups, draws: Draws, table: Evaluated) -> list[dict[str, Any]]:
    """Largest first, the share of each mode and the best point of `table` in it."""
    table, modes = table.take(table.log_density.isfinite()), []
    of_draws, of_table = groups(draws.points), groups(table.points)
    for number in of_draws.unique():
        share, found = (
            draws.weights[of_draws == number].sum().item(),
            table.take(of_table == number),
        )
        if share >= _SMALLEST_MODE and len(found.points):
            found = found.take(found.log_density.argsort(descending=True)[:_BEST_ROWS])
            plain = found.log_density - model.log_volume(found.points)
            value, row = plain.nan_to_num(-math.inf, -math.inf, -math.inf).max(0)
            point = {name: part[0] for name, part in model.values(found.points[row][None]).items()}
            modes.append({"share": share, "point": point, "log_prob": value.item()})
    return sorted(modes, key=lambda mode: -mode["share"])


def _derived(
    driver: Driver, groups: Groups, draws: Draws, picks: Picks, sources: Tensor
) -> dict[str, Any]:
    """The quantities at the draws, and the names of those that resist learning."""
    target, real = driver.model.density.target, picks.found.derived
    if not isinstance(target, CostlyTarget) or not real.shape[1]:
        return {}
    layout = target.archive._layout("derived")
    real = pad(real, (0, layout.size - real.shape[1]), value=math.nan)
    if (sources >= 0).all():
        return {"derived": layout.unpack(real[sources])}
    found, errors = real.new_empty(len(sources), layout.size), torch.empty_like(real)
    for columns in layout.columns.values():
        found[:, columns], errors[:, columns] = impute(
            driver.model, groups, picks.found.points, real[:, columns], draws.points
        )
    wrong = misses(errors, real, layout) > 0
    wrong |= draws.weights @ found.isnan().double() > driver.tolerance / 4
    unlearned = [name for name, part in layout.unpack(wrong).items() if part.any()]
    named = layout.unpack(found.where(sources[:, None] < 0, real[sources]))
    return {
        "derived": {k: v for k, v in named.items() if k not in unlearned},
        "unlearned": unlearned,
    }


def _outputs(
    driver: Driver,
    check: Check,
    verdict: Verdict,
    groups: Groups,
    draws: Draws,
    picks: Picks,
    sources: Tensor,
) -> dict[str, Any]:
    """A simulator's outputs at the draws: the surrogate's, or if it misses, from a new fit."""
    model, real = driver.model, picks.found.outputs
    if verdict.exact:
        return {"outputs": real[sources]}
    assert model.simulator is not None
    layout, surrogate = (
        model.simulator.archive._layout("outputs"),
        driver.surrogate_of(check, verdict.weights),
    )
    size = max(1, _PLAIN_NUMBERS // layout.size)
    fresh = min(size, len(picks.rows))
    errors = surrogate.predict(picks.found.points[:fresh])[0] - real[:fresh]
    wrong = misses(errors, real[:fresh], layout)
    # The picks cannot vouch for an output that has done what none of them did.
    wrong[outlying(real, len(picks.rows)) & wrong.isfinite()] = real.nan_to_num(0, 0, 0).abs().max()
    columns, own = ((wrong > 0) & wrong.isfinite()).nonzero()[:, 0], draws.points[:, :0]
    if 0 < len(columns) * len(sources) <= 4 * _PLAIN_NUMBERS:
        errors = torch.zeros_like(real)
        own, errors[:, columns] = impute(
            model, groups, picks.found.points, real[:, columns], draws.points
        )
        again = misses(errors, real, layout)[columns]
        better = again < wrong[columns]
        columns, own = columns[better], own[:, better]
        wrong[columns] = again[better]
    else:
        columns = columns[:0]

    def outputs(rows: Tensor) -> Tensor:
        guessed = surrogate.predict(draws.points[rows])[0]
        guessed[:, columns] = own[rows].where(own[rows].isfinite(), guessed[:, columns])
        known = real[sources[rows]]
        return guessed.where((sources[rows, None] < 0) | ~known.isfinite(), known)

    found: dict[str, Any] = {"output_misses": wrong}
    every = torch.arange(len(sources), device=sources.device)
    if len(sources) <= size:
        return found | {"outputs": outputs(every)}
    typical = outputs(systematic(draws.weights, 400))
    codec = fit_codec(typical, torch.ones_like(typical[:, 0]), always_positive(typical))
    codes = torch.cat([codec.encode(outputs(rows)) for rows in every.split(size)])
    return found | {"outputs": codes, "codec": codec._asdict()}


def shortcomings(driver: Driver, result: Posterior) -> Iterator[str]:
    """Messages for what the result lacks, which say why and what to do."""
    if result._unlearned:
        yield (
            f"The derived quantities {result._unlearned} are left out, because they could not be "
            "learned accurately enough for a surrogate's draws. Pass exact=True to get them."
        )
    if result.converged:
        return
    evaluator, verdict, causes = driver.evaluator, driver.judge(driver.answer()), []
    if verdict is None:
        causes.append(
            "no fresh evaluation has checked these draws, so they may be far from the posterior"
        )
    elif verdict.error > driver.tolerance:
        causes.append(
            f"a probability from these draws may be off by {result.error:.2g}, and the tolerance "
            f"is {driver.tolerance:g}"
        )
        if verdict.lost > driver.tolerance / 4:
            causes.append(f"about {verdict.lost:.0%} of the mass lies where calls never came back")
    if driver.obstacle:
        causes.append(driver.obstacle)
    if not driver.has_searched or not causes:
        causes.append("the search for modes is unfinished, so the draws may lack one")
    yield not_converged(evaluator, causes, driver.remedy)


def not_converged(evaluator: Evaluator, causes: list[str], remedy: str | None = None) -> str:
    usual = "Let it go on" if evaluator.left else "Raise max_evaluations"
    remedy = remedy or f"{usual}: with the same checkpoint or archive, nothing is paid twice."
    return (
        f"infer has not converged after {evaluator.spent:,} evaluations: {'; '.join(causes)}. "
        f"{remedy}"
    )
