"""What a run on a `Simulator` says of its model when it ends."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchmc import diagnostics
from torchmc._analysis.draws import space_of, with_outputs
from torchmc._core.rng import aside
from torchmc._core.wording import printable
from torchmc._diagnosis.bounds import crossed_bounds
from torchmc._diagnosis.fit import check_fit, fit_of_runs
from torchmc._diagnosis.simulated import CannotCheck
from torchmc._results import Chains, Particles, Posterior
from torchmc._results.load import GOING, STOPPED
from torchmc._targets.simulator import Simulator, is_random

# Draws that are rougher than this may fit badly for no fault of the model.
_MOST_ERROR, _MOST_RHAT, _FEWEST_PARTICLES = 0.5, 1.2, 20


def criticise(
    result: Chains | Particles, model: Simulator, prior: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The entries of `check_fit` and its `warnings`, or else why the fit is `unchecked`.

    It never raises, since a run's result must not be lost to a likelihood that is unusual.
    """
    messages: list[str | None] = []
    try:
        with aside(0, space_of(model).device), torch.no_grad(), np.errstate(all="ignore"):
            if is_random(model):  # its run has warned of a misfit, which spoils its draws too
                return {**fit_of_runs(result, model), "warnings": []}
            if not is_settled(result):
                raise CannotCheck("the draws are too rough as yet")
            result = with_outputs(result)
            messages.append(crossed_bounds(result, model, prior) if prior else None)
            found = check_fit(result, model)
        messages.insert(0, found["misfit"])
    except CannotCheck as reason:
        found = {"unchecked": str(reason)}
    except Exception as error:
        found = {"unchecked": f"the check raised {error!r}"}
    return {**found, "warnings": [printable(message) for message in messages if message]}


def is_settled(result: Chains | Particles) -> bool:
    """Whether the draws are near enough to the posterior to judge the model by them."""
    if isinstance(result, Posterior):
        return result.error < _MOST_ERROR
    if isinstance(result, Chains):
        return bool(diagnostics.rhat(result.log_prob) < _MOST_RHAT)
    is_midway = any(text.startswith((STOPPED, GOING)) for text in result.warnings)
    return not is_midway and result.ess >= _FEWEST_PARTICLES
