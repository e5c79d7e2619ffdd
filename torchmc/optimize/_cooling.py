"""Cooling schedules."""

import math
from collections.abc import Callable

from torch import Tensor

from torchmc._core.checks import check_choice, check_positive

# Each runs from `hot` at progress 0 to `cold` at progress 1.
_CURVES: dict[str, Callable[[float, float, float], float]] = {
    "geometric": lambda p, hot, cold: hot * (cold / hot) ** p,
    "linear": lambda p, hot, cold: hot * (1 - p) + cold * p,
    "inverse": lambda p, hot, cold: 1 / ((1 - p) / hot + p / cold),
}
_DEFAULT_RANGE = {
    "adaptive": 1e6,
    "geometric": 1e6,
    "linear": 1e6,
    "inverse": 1e3,
    "logarithmic": math.inf,
}


class Cooling:
    """The inverse temperature of each stage.

    Args:
        schedule: a name, or a function from the progress in [0, 1] to the temperature.
        hot: the first temperature; by default the spread of the first values.
        cold: the last temperature of a curve, and a floor for the other schedules.
    """

    def __init__(
        self, schedule: str | Callable[[float], float], hot: float | None, cold: float | None
    ) -> None:
        if not callable(schedule):
            check_choice("schedule", schedule, _DEFAULT_RANGE)
        self.schedule = schedule
        self.hot = None if hot is None else check_positive("initial_temperature", hot)
        self.cold = None if cold is None else check_positive("final_temperature", cold)
        if self.hot and self.cold and self.cold > self.hot:
            raise ValueError(f"final_temperature={cold!r} is above initial_temperature={hot!r}.")
        self.beta = 0.0

    def next_beta(self, stage: int, num_stages: int, values: Tensor, dim: int) -> float:
        """Return `1 / temperature` for `stage`, given the chains' finite `values` before it."""
        progress = stage / max(num_stages - 1, 1)
        if callable(self.schedule):
            return 1 / check_positive(f"schedule({progress:g})", self.schedule(progress))
        spread = float(values.double().std()) if len(values) > 1 else 0.0
        if self.hot is None:
            self.hot = max(spread if 0 < spread < math.inf else 1.0, self.cold or 0.0)
        span = _DEFAULT_RANGE[self.schedule]
        if self.schedule in _CURVES:
            return 1 / _CURVES[self.schedule](progress, self.hot, self.cold or self.hot / span)
        if self.schedule == "logarithmic":
            self.beta = math.log2(stage + 2) / self.hot
        elif stage == 0:
            self.beta = 1 / self.hot
        else:
            # In a quadratic well the spread is sqrt(dim / 2) / beta, which makes this geometric.
            # It slows where chains in different wells disagree, and hurries down steep walls.
            rate = min(math.log(span) / num_stages, 1.0)
            step = rate * math.sqrt(dim / 2) / spread if spread > 0 else rate * self.beta
            self.beta += min(step, 100 * self.beta)
        return min(self.beta, 1 / self.cold if self.cold else 1e30)
