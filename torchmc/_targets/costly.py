"""What black boxes and simulators share: a costly function, its workers and its archive."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._core.checks import check_positive
from torchmc._core.rng import borrowed_host_streams, own_stream
from torchmc._core.state import DERIVED
from torchmc._core.threads import threads_for
from torchmc._evaluations.archive import Archive
from torchmc._evaluations.call import call
from torchmc._evaluations.calls import Calls
from torchmc._evaluations.changes import Again, Change, Reading
from torchmc._evaluations.evaluation import Evaluation
from torchmc._evaluations.executors import check_executor, count_workers
from torchmc._evaluations.layout import Layout
from torchmc._evaluations.ledger import Ledger
from torchmc._evaluations.reader import Reader
from torchmc._evaluations.run_archive import RunArchive
from torchmc._evaluations.spare import OutOfTime
from torchmc._evaluations.worker_calls import WorkerCalls
from torchmc._evaluations.workers import Workers
from torchmc._spaces.space import UNNAMED, Prior, Space, Values, by_name
from torchmc._storage.files import PathLike
from torchmc._targets.target import Target

_CPU = torch.device("cpu")


class CostlyTarget(Target):
    """A target whose function runs on the host, and whose every evaluation is kept.

    A run begins when its driver asks for `_space`. It draws on earlier runs' evaluations only if
    the user has asked for that, by passing or filling an archive; so a seed repeats a run.
    """

    _differentiable = False
    _interruptible = True
    # The parameters that the function does not get.
    _fast: tuple[str, ...] = ()

    def __init__(
        self,
        fn: Callable[..., Any],
        prior: Prior | None,
        *,
        noisy: bool,
        vectorized: bool,
        executor: Any,
        reject_on: Any,
        archive: PathLike | Archive | None,
        timeout: float | None,
    ) -> None:
        super().__init__(None, prior, noisy)
        self.timeout = None if timeout is None else check_positive("timeout", timeout)
        self.executor = check_executor(executor, self.timeout)
        self.fn, self.vectorized = fn, bool(vectorized)
        self.reject_on = _check_reject_on(reject_on)
        self._takes_rng = takes_rng(fn, self.noisy)
        self._archive = archive if isinstance(archive, Archive) else Archive(archive, create=True)
        self._given = archive is not None
        self._workers: Workers | None = None
        self._current: Ledger | None = None
        self._named, self._dtypes = False, dict[str, Any]()
        self._archive._simulates = self._simulates

    @property
    def archive(self) -> Archive:
        """Every evaluation so far."""
        if self._current is None and self.prior is not None:
            self._space()
        return self._archive

    @property
    def _reuses(self) -> bool:
        """Whether `sample` and `smc` may use the evaluations that were there before their run."""
        return self._given or self._archive._has_added

    @property
    def _ledger(self) -> Ledger:
        if self._current is None:
            self._space()
        assert self._current is not None
        return self._current

    def _placement(self, init: Any = None) -> tuple[torch.dtype, torch.device]:
        return torch.float64, super()._placement(init)[1]

    def _space(self, init: Any = None) -> Space:
        space = super()._space(init)
        zero = torch.zeros(1, space.dim, dtype=space.dtype, device=space.device)
        self._begin(space.constrain(zero))
        return space

    def _begin(self, like: Values) -> None:
        """Start a run on points like these. The function's data may have changed since the last."""
        self._release()
        points = self._on_host(like)
        self._named = isinstance(like, Mapping)
        self._dtypes = {name: _dtype(array) for name, array in points.items()}
        layout = Layout.of(points, 1)
        earlier = self._archive._expected
        if not self._reuses and earlier is not None and earlier.shapes != layout.shapes:
            self._archive = Archive()  # one function can serve for any number of parameters
        stored = self._archive._hold(layout, simulates=self._simulates, noisy=self.noisy)
        self._archive._expected, self._archive._simulates = layout, self._simulates
        archive = RunArchive(self._archive)
        reader = Reader(archive, stored, simulates=self._simulates, noisy=self.noisy)
        self._current = Ledger(reader, archive, self._first_result)
        self._current.audit.is_seeded = self._takes_rng

    def _first_result(self, evaluation: Evaluation) -> None:
        """Raise if the run's first good evaluation shows that it cannot succeed."""

    def _on_host(self, values: Values) -> dict[str, np.ndarray]:
        return {k: v.numpy(force=True) for k, v in by_name(values).items() if k not in self._fast}

    def _num_workers(self) -> int:
        return count_workers(self.executor)

    def _release(self) -> None:
        self._end_workers()
        if self._current is not None:
            self._current.archive.rescue.close()

    def _end_workers(self) -> None:
        """End the processes that this target has started. The next call starts new ones."""
        if self._workers is not None:
            self._workers.close()
            self._workers = None

    def _on_arrays(self) -> Callable[..., Any]:
        """The function, as one of NumPy arrays."""
        return self.fn

    def _calls(self) -> Calls:
        """A context in which to submit and collect evaluations, none of which is looked up."""
        ledger, timeout = self._ledger, self.timeout
        self._archive._database.claim()  # no call is made that could not be kept
        ledger.archive.rescue.look_around()
        model = partial(call, self._on_arrays(), self._takes_rng, self.reject_on, timeout)
        options: dict[str, Any] = {
            "dtypes": self._dtypes,
            "named": self._named,
            "vectorized": self.vectorized,
            "watch": ledger.watch,
            "outages": ledger.outages,
            "pay": ledger.audit.pay_for_trial,
        }
        if self.executor is None and timeout is None:
            return Calls(model, ledger.reader, **options)
        workers = self._workers
        if workers is None or not workers.serves(self.executor, timeout):
            self._end_workers()
            executor = self.executor = check_executor(self.executor, timeout)
            workers = self._workers = Workers(executor, model, noisy=self.noisy, timeout=timeout)
        return WorkerCalls(workers, ledger.reader, ledger.seconds_left, **options)

    def _check_archive(self) -> int:
        """Refuse another model's archive, or a function that is random but not declared so.

        Returns the evaluations that this costs, and 0 when asked again in the same run. With
        nothing stored, the first call of some density is repeated when it comes, and counted now.
        """
        audit = self._ledger.audit
        audit.driven = True
        return audit.check(self._calls, shared=self._reuses)

    def _doubts(self) -> list[str]:
        return self._ledger.audit.doubts

    def _limit_repeats(self, max_evaluations: float, has_time: Callable[[], bool]) -> None:
        audit = self._ledger.audit
        audit.max_evaluations, audit.has_time = max_evaluations, has_time

    def _first_change(
        self, stored: Sequence[Reading], again: Again, rounding: float
    ) -> Change | None:
        return self._ledger.audit.first_change(stored, again, self._calls, rounding)

    def _mended_failure(self) -> str | None:
        return self._ledger.audit.mended_failure(self._calls)

    def _account(self) -> dict[str, Any]:
        return self._ledger.pack()

    def _catch_up(self, account: Mapping[str, Any]) -> dict[str, Any]:
        return self._ledger.catch_up(account)

    def _limit_time(self, seconds_left: Callable[[], float]) -> None:
        self._ledger.spare.seconds_left = seconds_left

    def _limit_wait(self, seconds_left: Callable[[], float]) -> None:
        self._ledger.seconds_left = seconds_left

    def _restore_account(self, saved: Mapping[str, Any]) -> None:
        self._ledger.restore(saved, shared=self._reuses)

    def _suspect_since(self) -> float:
        return self._ledger.outages.suspect_since

    def _retract_failures(self) -> bool:
        self._ledger.outages.abandon()
        return self._ledger.outages.has_retracted

    def _explain(self, error: BaseException) -> None:
        self._ledger.explain(error)
        self._ledger.archive.rescue.keep(error)

    def _keep_calls_in(self, folder: Path) -> None:
        self._ledger.archive.rescue.folder = folder

    def _keep_calls(self) -> str | None:
        return self._ledger.archive.rescue.keep()

    def _default_archive(self, path: PathLike) -> None:
        """Keep evaluations at `path`, those so far included, unless the user has chosen a place."""
        if self._given:
            return
        earlier, archive = self.archive, Archive(path, create=True)
        self._release()
        if len(earlier) and not len(archive):
            archive._database.copy_from(earlier._database)
        self._archive, self._given, self._current = archive, True, None

    def forward(self, values: Values) -> Tensor:
        """Return the log likelihood at each of `values` `[C, ...]`, as float64 `[C]`."""
        points, expected = self._on_host(values), self._archive._expected
        shapes = {name: array.shape[1:] for name, array in points.items()}
        same = expected is not None and expected.shapes == shapes
        if self._current is None or not same or self._named != isinstance(values, Mapping):
            self._begin(values)
        with own_stream(_CPU), borrowed_host_streams(), threads_for(math.inf):
            try:
                evaluations = self._ledger.evaluate(points, self._calls, shared=self._reuses)
            except BaseException as error:
                if not isinstance(error, OutOfTime):
                    self._ledger.archive.rescue.keep(error)
                raise
        return self._score(values, evaluations)

    def _likelihood(
        self, space: Space, values: Values, inside: Tensor
    ) -> tuple[Tensor, Mapping[str, Tensor], int]:
        everywhere = bool(inside.all())
        if not everywhere:
            rows = {name: value[inside] for name, value in by_name(values).items()}
            values = rows if isinstance(values, Mapping) else rows[UNNAMED]
        ledger = self._ledger
        before, ledger.audit.driven = ledger.num_charged, True
        # Through `forward`, which a subclass may override and a hook may watch.
        parts = {"": self(values)}
        count = ledger.num_charged - before
        if len(ledger.latest) == len(parts[""]):
            for name, array in ledger.derived().items():
                parts[DERIVED + name] = torch.from_numpy(array).to(space.device)
        if not everywhere:
            for name, part in parts.items():
                blank = math.nan if name else -math.inf
                parts[name] = part.new_full((len(inside), *part.shape[1:]), blank)
                parts[name][inside] = part
        return parts.pop(""), parts, count

    def _score(self, values: Values, evaluations: list[Evaluation]) -> Tensor:
        """The log likelihood `[C]` that `evaluations` give to `values`."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_workers": None, "_current": None}


def _dtype(array: np.ndarray) -> Any:
    return np.float64 if array.dtype.kind == "f" else array.dtype


def _check_reject_on(reject_on: Any) -> tuple[type[Exception], ...]:
    types = tuple(reject_on) if isinstance(reject_on, Iterable) else (reject_on,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in types):
        raise TypeError(
            f"reject_on={reject_on!r} must list exception types, such as (FloatingPointError,)."
        )
    return types


def takes_rng(fn: Callable[..., Any], noisy: bool) -> bool:
    """Whether `fn` has a parameter `rng` that the user has not filled with a generator."""
    try:
        parameter = inspect.signature(fn).parameters.get("rng")
    except ValueError:  # compiled code often has no signature
        return False
    if parameter is not None and parameter.default is parameter.empty and not noisy:
        raise ValueError("The function takes `rng`, so its values are random; pass noisy=True.")
    return noisy and parameter is not None and parameter.default in (None, parameter.empty)
