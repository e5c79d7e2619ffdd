"""What a run may spend."""

import math
import time

from torchmc._core.checks import check_int, check_positive


class Budget:
    """Limits on evaluations, over a whole run, and on the seconds from now. None is no limit."""

    def __init__(self, max_evaluations: int | None, max_seconds: float | None) -> None:
        self.max_evaluations: int | None = None
        self.max_seconds: float | None = None
        if max_evaluations is not None:
            self.max_evaluations = check_int("max_evaluations", max_evaluations)
        if max_seconds is not None and max_seconds != math.inf:
            self.max_seconds = check_positive("max_seconds", max_seconds)
        self._deadline = time.monotonic() + (self.max_seconds or math.inf)

    def evaluations_left(self, spent: int) -> float:
        return (self.max_evaluations or math.inf) - spent

    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())
