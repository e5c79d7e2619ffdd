"""The progress bar of an MCMC run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from torchmc._mcmc.run import Run

_RECENT_DRAWS = 200


@contextmanager
def progress_bar(run: Run, *, enabled: bool) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. It reads the device only when the bar redraws."""
    if not enabled:
        yield lambda: None
        return
    plan = run.plan

    def position() -> tuple[int, int | None]:
        if plan.max_evaluations is None:
            return run.num_steps, run.planned_steps
        return run.num_evaluations, plan.max_evaluations

    def label() -> None:
        bar.set_description("warm-up" if run.sampler.warming_up else "sampling", refresh=False)
        if run.trace.count:
            recent = run.trace.recent_acceptance(_RECENT_DRAWS)
            bar.set_postfix_str(f"{recent:.0%} accepted", refresh=False)

    def advance() -> None:
        done, bar.total = position()
        if bar.update(done - bar.n):
            label()

    done, total = position()
    unit = " steps" if plan.max_evaluations is None else " evaluations"
    with tqdm(initial=done, total=total, unit=unit, dynamic_ncols=True, miniters=1) as bar:
        label()
        bar.refresh()
        yield advance
        label()
