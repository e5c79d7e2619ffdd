"""Taking a job to its end."""

import math
import sys
import time
import warnings
from contextlib import ExitStack
from typing import Any, Self

import torch

from torchmc._core.rng import check_seed, get_rng_state, seeded, set_rng_state
from torchmc._diagnosis.criticism import criticise
from torchmc._evaluations.spare import OutOfTime
from torchmc._results.warning import SamplingWarning, bordering_failures, coarse_result
from torchmc._run.budget import Budget
from torchmc._run.interrupts import saving_on_error
from torchmc._run.job import Job, Result
from torchmc._run.old_priors import strengthened
from torchmc._run.progress import progress_bar
from torchmc._run.recheck import check_same_data
from torchmc._run.watch import Watch
from torchmc._spaces.precision import coarse_priors
from torchmc._storage.checkpoint import Checkpoint, open_checkpoint
from torchmc._storage.files import PathLike
from torchmc._storage.heartbeat import FAILED, FINISHED, OUT_OF_TIME, beating
from torchmc._storage.identity import check_same_run
from torchmc._targets.simulator import Simulator
from torchmc._targets.target import note_batching

# Without a checkpoint, the share of time spent on staying able to go on after an exception.
_MARKING_SHARE = 0.01
# Of a time limit, the share after which no more calls are begun only to check the model.
_CHECKING_SHARE = 0.1


class Loop:
    """The arguments that all drivers share. As a context, it holds the checkpoint's lock.

    Attributes:
        budget: The limits. The loop keeps to the time, and the job to the evaluations.
        file: The checkpoint, if there is one.
        saved: The contents of the file that is being resumed, or None for a fresh run.

    Example:
        >>> with Loop("chains", seed=0, checkpoint="run.pt", resume=True) as loop:
        ...     chains = loop.drive(job)
    """

    _watch: Watch

    def __init__(
        self,
        kind: str,
        *,
        max_evaluations: int | None = None,
        max_seconds: float | None = None,
        seed: int | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: float = 60.0,
        resume: bool = False,
        progress: bool = True,
    ) -> None:
        self.budget = Budget(max_evaluations, max_seconds)
        self.seed = None if seed is None else check_seed(seed)
        self.progress = progress
        self.file: Checkpoint | None = None
        self.saved: dict[str, Any] | None = None
        self._opening = open_checkpoint(checkpoint, kind, every=checkpoint_every, resume=resume)
        self._held = ExitStack()
        self._identity: dict[str, Any] = {}
        self._marked: dict[str, Any] | None = None
        self._spent = 0
        # The last mark that no outage can have touched, and the evaluations spent by then.
        self._sound: tuple[dict[str, Any] | None, int] = None, 0
        self._marked_at, self._has_saved = 0.0, False
        self._coarse: list[str] = []
        self._said: list[str] = []

    def __enter__(self) -> Self:
        self.file = self._held.enter_context(self._opening)
        self.saved = None if self.file is None else self.file.saved
        return self

    def __exit__(self, *error: Any) -> None:
        self._held.__exit__(*error)

    def drive(self, job: Job[Result]) -> Result:
        """Finish `job`. Whatever stops it, its result and its checkpoint are kept.

        Call it from the public function, so that warnings point at the user's line.
        """
        self._held.enter_context(job.density.target._running())
        if self.file is not None:
            job.density.target._keep_calls_in(self.file.path.parent)
        if torch.get_default_device().type not in ("cpu", job.density.space.device.type):
            self._held.enter_context(job.density.space.device)  # indices must be where the run is
        job.density.target._limit_repeats(self.budget.evaluations_left(0), self._may_repeat)
        job.density.target._limit_wait(self.budget.seconds_left)
        self._held.callback(job.density.target._limit_wait, lambda: math.inf)
        self._identity = job.identity() | ({} if self.seed is None else {"seed": self.seed})
        # Said at once, so that no evaluation is spent on a prior that was not meant.
        self._coarse = coarse_priors(job.density.space.stated)
        self._say(self._coarse)
        self._begin_watch(job)
        # The saved streams replace the seeded ones; the caller's are to be left alone either way.
        with seeded(self.seed if self.saved is None else 0, job.density.space.device):
            if self.saved is not None:
                self._resume(job, self.saved)
            try:
                with saving_on_error(self.file, lambda: self._save(self._salvaged(job))):
                    if self.saved is None:
                        job.start()
                    self._say(job.density.target._doubts())
                    result = self._conclude(job, self._run(job))
            except BaseException as error:
                self._drop_outage(job)
                self._attach_result(job, error)
                raise
        self._say(result.warnings)
        return result

    def _say(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self._said:
                self._said.append(message)
                warnings.warn(message, SamplingWarning, stacklevel=4)

    def _begin_watch(self, job: Job[Any]) -> None:
        saved = self.saved or {"result": {}, "resume": {"identity": self._identity}}
        self._watch = Watch(job, self.budget, saved["result"], saved["resume"]["identity"])
        if self.file is not None:
            self.file.record = self._watch.record
            self._held.enter_context(beating(self.file.path, self._watch.standing))

    def _may_repeat(self) -> bool:
        limit = self.budget.max_seconds
        return limit is None or self.budget.seconds_left() > (1 - _CHECKING_SHARE) * limit

    def _resume(self, job: Job[Any], saved: dict[str, Any]) -> None:
        assert self.file is not None
        check_same_run(self.file.path, saved["resume"]["identity"], self._identity)
        self._identity = saved["resume"]["identity"]
        saved["resume"]["prior"] = strengthened(self.file.path, job.density.space, saved)
        check_same_data(self.file.path, job.density.target, saved["resume"].get("observed"))
        if "account" in saved["resume"]:
            job.density.target._restore_account(saved["resume"]["account"])
        job.restore(saved, self.file.path)
        set_rng_state(saved["resume"]["rng"], job.density.space.device)

    def _run(self, job: Job[Any]) -> dict[str, Any]:
        """The file's contents, at the job's end or at the time limit."""
        try:
            self._step_to_end(job)
        except OutOfTime:
            contents = self._rewound(job)
            self._watch.look()
            return contents
        finally:
            job.density.target._limit_time(lambda: math.inf)
        return {**job.contents(), "resume": self._marked}

    def _step_to_end(self, job: Job[Any]) -> None:
        file, next_mark = self.file, 0.0
        self._mark(job)
        self._watch.look()
        with progress_bar(self._watch.look, enabled=self.progress) as advance:
            while not job.finished:
                if file is not None and self._marked is not None and file.is_due():
                    job.save(file, self._marked)
                    self._has_saved = True
                if job.replays and self._marked is not None and self.budget.max_seconds:
                    job.density.target._limit_time(self.budget.seconds_left)
                job.step()
                now = time.perf_counter()
                if file is not None or now >= next_mark:
                    self._mark(job)
                    next_mark = now + (time.perf_counter() - now) / _MARKING_SHARE
                advance()
                if file is not None:
                    self._watch.glance()
                # Checked last, so that a run that is resumed again and again gets to its end.
                if not self.budget.seconds_left():
                    break
            job.wind_up()
        self._watch.look()
        self._mark(job)

    def _mark(self, job: Job[Any]) -> None:
        if (mark := job.mark()) is not None:
            self._confirm_mark(job)
            rng = get_rng_state(job.density.space.device)
            account = job.density.target._account()
            self._spent = job.density.tally.num_evaluations
            own = {"identity": self._identity, "rng": rng, "account": account}
            self._marked = {**mark, **own, "observed": job.density.target._observed}
            self._marked_at = time.monotonic()
            if self.saved is not None and self._sound[0] is None:
                self._sound = self._marked, self._spent

    def _confirm_mark(self, job: Job[Any]) -> None:
        if self._marked_at <= job.density.target._suspect_since():
            self._sound = self._marked, self._spent

    def _conclude(self, job: Job[Result], contents: dict[str, Any]) -> Result:
        target, kept = job.density.target, contents["result"]
        kept |= target._about() | self._watch.record()
        result = job.result(contents)
        if not job.finished:
            result.warnings.insert(0, self._out_of_time(job))
        result.warnings.extend(self._coarse or coarse_result(job.density.space, result))
        result.warnings.extend(target._doubts())
        result.warnings.extend(bordering_failures(job.density, result))
        result.warnings.extend(job.doubts(result))
        if isinstance(target, Simulator) and job.finished:
            kept["fit"] = criticise(result, target, kept["prior"])  # type: ignore[arg-type]
            result.warnings.extend(kept["fit"]["warnings"])
        if self.file is None and not (job.finished and kept.get("converged", True)):
            result.warnings.extend(filter(None, [target._keep_calls()]))
        self._watch.state = FINISHED if job.finished else OUT_OF_TIME
        kept |= self._watch.record() | {"warnings": result.warnings}
        self._save(contents)
        return result

    def _out_of_time(self, job: Job[Any]) -> str:
        remedy = "save() the result, and pass that file as `checkpoint` with resume=True"
        return (
            f"The time limit, max_seconds={self.budget.max_seconds:g}, stopped the run before its "
            f"end ({job.status().place}). To go on, "
            f"{remedy if self.file is None else 'call it again with resume=True'}."
        )

    def _drop_outage(self, job: Job[Any]) -> None:
        """After an error, forget the steps that failures which no longer stand have led to."""
        if job.density.target._retract_failures():
            self._confirm_mark(job)
            self._marked, self._spent = self._sound
            if self._marked is None and self.file is not None and self._has_saved:
                self.file.path.unlink(missing_ok=True)

    def _salvaged(self, job: Job[Any]) -> dict[str, Any]:
        self._watch.state, self._watch.cause = FAILED, repr(sys.exception())
        self._drop_outage(job)
        return self._rewound(job)

    def _rewound(self, job: Job[Any]) -> dict[str, Any]:
        if self._marked is None:
            raise RuntimeError("no step had finished")
        job.rewind(self._marked)
        contents = job.contents()
        account = job.density.target._catch_up(self._marked["account"]) if job.replays else {}
        if not account.get("spare"):
            return {**contents, "resume": self._marked}
        contents["result"]["num_evaluations"] = self._spent + len(account["spare"])
        return {**contents, "resume": {**self._marked, "account": account}}

    def _save(self, contents: dict[str, Any]) -> None:
        if self.file is not None:
            self.file.write(contents)

    def _attach_result(self, job: Job[Any], error: BaseException) -> None:
        if self._marked is None:
            vars(error)[job.kind] = None
            note_batching(job.density.target, error)
            return
        self._watch.state, self._watch.cause = FAILED, repr(error)
        contents = self._rewound(job)
        contents["result"] |= self._watch.record()
        vars(error)[job.kind] = job.result(contents)
        error.add_note(
            f"The result so far ({job.status().place}) is in this exception's attribute "
            f"`{job.kind}` (at a prompt: sys.last_value.{job.kind}). If you save() it, that file "
            "is a checkpoint from which resume=True goes on."
        )
