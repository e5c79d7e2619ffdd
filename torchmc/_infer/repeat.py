"""One repeated evaluation, which shows a log likelihood that is random but not declared so."""

import math

import torch

from torchmc._infer.evaluator import Evaluator, Ticket

# In nats. Less noise than this, as from a solver's threads, changes no answer and slows no run.
_HARMLESS = 0.1
# With fewer evaluations left, there is little that a refusal could save.
_FEWEST_LEFT = 50


class Repeat:
    """Asks for the best point again, without waiting. Luck has raised it most, if there is any."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._model = evaluator.model
        self._ticket: Ticket | None = None
        if not (self._model.noisy or self._model.has_outputs) and evaluator.left >= _FEWEST_LEFT:
            self._best = evaluator.table.take(evaluator.table.log_density.argmax()[None])
            self._ticket = evaluator.request(self._best.points, remembered=False)

    def judge(self) -> None:
        """Refuse to go on if the answer is in, and differs."""
        if self._ticket is None or self._ticket.answer is None:
            return
        before, now = self._best.log_density.item(), self._ticket.answer.log_density.item()
        self._ticket, space = None, self._model.space
        rounding = 100 * torch.finfo(space.dtype).eps
        if math.isfinite(now) and not math.isclose(
            before, now, rel_tol=rounding, abs_tol=_HARMLESS
        ):
            raise ValueError(
                "The target is random: called twice at "
                f"{space.describe(self._model.position(self._best.points)[0])}, its log likelihood "
                f"changed by {now - before:.2g}. Fix its seed, or pass noisy=True if its "
                "exponential is an unbiased estimate of the likelihood."
            )
