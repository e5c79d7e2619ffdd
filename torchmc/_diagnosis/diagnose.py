"""Gathering a diagnosis from what a result has kept, and from its model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchmc._analysis.draws import check_parameters, check_result, space_of, take
from torchmc._analysis.reweight import _old_log_likelihood
from torchmc._diagnosis.criticism import criticise
from torchmc._diagnosis.diagnosis import Diagnosis
from torchmc._diagnosis.simulated import highest_rows
from torchmc._diagnosis.widths import (
    has_free_prior,
    prior_record,
)
from torchmc._results import Chains, Particles, Posterior
from torchmc._spaces.space import Space
from torchmc._targets.costly import CostlyTarget
from torchmc._targets.observed import difference
from torchmc._targets.simulator import Simulator
from torchmc._targets.target import NoPriorError, Target, as_target

# The best log likelihood of chains or particles is sought among so many of the highest draws.
_HIGHEST = 500


def diagnose(result: Chains | Particles, model: Any = None) -> Diagnosis:
    """Tell whether the model fits, and what the data determine, with no further evaluation.

    Args:
        result: From `infer`, `sample`, `smc`, `reweight` or `load`.
        model: The target of that run. It supplies what the result has no record of.

    Example:
        >>> diagnosis = diagnose(infer(model), model)
        >>> print(diagnosis)
        >>> diagnosis.parameters["rate"], diagnosis.combinations, diagnosis.chi_square
    """
    check_result(result)
    kept = result._contents["result"]
    prior, fit, space = kept.get("prior"), kept.get("fit"), None
    if model is not None:
        model = as_target(model)
        space = _space_for(result, model)
        prior = prior or (space and prior_record(space))
    if isinstance(model, Simulator) and (fit is None or "unchecked" in fit):
        fit = criticise(result, model, prior)
    fit = fit or {"unchecked": _why_unchecked(kept.get("run"), model)}
    with np.errstate(all="ignore"):
        return Diagnosis(result, prior, fit, _best(result, space, fit))


def _why_unchecked(run: Mapping[str, Any] | None, model: Target | None) -> str:
    if run is None and model is None:
        return "the result has no record of a check, and no Simulator was given"
    if run is not None and run.get("simulates"):
        return "that is done when the run ends, or by mc.diagnose if it is given the model"
    return "only a Simulator shows its data"


def _space_for(result: Chains | Particles, model: Target) -> Space | None:
    """The model's parameters, if it has a prior. Refuses a model that is not the result's."""
    try:
        # A costly target's own method would begin a run.
        space = space_of(model) if isinstance(model, CostlyTarget) else model._space()
    except NoPriorError:
        return None
    check_parameters(result, space, "the model")
    then, now = result._contents["result"].get("observed"), model._observed
    if then and now and (found := difference(then, now)):
        raise ValueError(f"The result and the model are of different data: {found}.")
    return space


def _best(result: Chains | Particles, space: Space | None, fit: Mapping[str, Any]) -> float | None:
    if "log_likelihood" in fit:
        return fit["log_likelihood"]
    if (kept := result._contents["result"].get("best")) is not None:
        return kept["log_likelihood"]
    if "runs" in result._contents["result"]:  # there is no likelihood
        return None
    if isinstance(result, Posterior):
        values = result.log_likelihood
    elif space is not None and space.has_prior and has_free_prior(space):
        draws = take(result, highest_rows(result, _HIGHEST), space.device)
        values = _old_log_likelihood(result, space, draws)
    else:
        return None
    return (
        None
        if values is None or not values.isfinite().any()
        else values[values.isfinite()].max().item()
    )
