"""Chains and their target, as seen in a `Chart`'s even coordinates."""

import math
from dataclasses import replace

from torch import Tensor

from torchmc._state import Evaluate, Info, State
from torchmc.surrogates._values.chart import Chart

# An evened state carries its real position and log prior, so that the way back rounds nothing.
_POSITION, _LOG_PRIOR = "real_position", "real_log_prior"


def evened(chart: Chart | None, state: State) -> State:
    """`state` in even coordinates, unless it is in them already."""
    if chart is None or _POSITION in state.extras:
        return state
    position, log_volume = chart.inward(state.position.double())
    return _moved(state, position, -log_volume)


def evened_target(chart: Chart | None, evaluate: Evaluate) -> Evaluate:
    """`evaluate`, from even positions to evened states."""
    if chart is None:
        return evaluate

    def inside(position: Tensor, beta: Tensor, *, grad: bool = False) -> State:
        real, log_volume = chart.outward(position.double())
        state = evaluate(real.to(position), beta)
        # NaN marks a point that was never tried, and must not pass for one behind a wall.
        return _moved(state, position.masked_fill(state.position.isnan(), math.nan), log_volume)

    return inside


def real_step(state: State, info: Info) -> tuple[State, Info]:
    """The result of a step in real coordinates, in whichever it was made."""
    if _POSITION not in state.extras:
        return state, info
    return _real(state), replace(info, proposed=_real(info.proposed))


def _moved(real: State, position: Tensor, gain: Tensor) -> State:
    extras = {**real.extras, _POSITION: real.position, _LOG_PRIOR: real.log_prior}
    log_prior = real.log_prior + gain.to(real.log_prior).nan_to_num(0.0)
    return replace(real, position=position.to(real.position), log_prior=log_prior, extras=extras)


def _real(state: State) -> State:
    extras = dict(state.extras)
    position, log_prior = extras.pop(_POSITION), extras.pop(_LOG_PRIOR)
    return replace(state, position=position, log_prior=log_prior, extras=extras)
