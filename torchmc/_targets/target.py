"""The base class of everything that can be sampled."""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from torchmc._core.checks import as_float_tensor
from torchmc._core.distributions import map_tensors, tensors_of
from torchmc._core.state import where_rows
from torchmc._evaluations.changes import Again, Change, Reading, first_change
from torchmc._priors import UnitCube, as_prior, is_conditional, is_prior
from torchmc._spaces.conditional import ConditionalSpace
from torchmc._spaces.cube import CubeSpace
from torchmc._spaces.space import UNNAMED, Prior, Space, Values, by_name

_UNSET = torch.bfloat16


class NoPriorError(ValueError):
    """The target says nothing about its parameters."""


class Terms(NamedTuple):
    """One batched evaluation. `num_calls` leaves out the rows that were skipped."""

    log_prior: Tensor
    log_likelihood: Tensor
    extras: Mapping[str, Tensor]
    num_calls: int


class Target(nn.Module):
    """A log density, written in torch.

    The density is `prior(values) * exp(forward(values))`. Pass `log_likelihood`, or subclass and
    override `forward`. Either sees constrained values with a leading chain axis (a tensor, or a
    dict of them) and returns one number per chain. Without a prior, that number is the whole log
    density and the parameters are unconstrained.

    Args:
        log_likelihood: A function or module from values `[C, ...]` to `[C]`.
        prior: A distribution of torch or SciPy, a list of scalar ones, a dict of those, or a
            `UnitCube`. It gives names, shapes and supports. In a dict, a function from the other
            parameters to a distribution makes a hierarchy.
        noisy: Whether `exp(log_likelihood)` is a random, unbiased estimate of the likelihood.

    Example:
        >>> prior = {"rate": torch.distributions.Gamma(2.0, 1.0)}
        >>> target = Target(lambda v: 7 * v["rate"].log() - 3 * v["rate"], prior)
    """

    # Whether autograd can reach the parameters through `forward`.
    _differentiable = True
    # Whether the costly part returns outputs, and not a log likelihood.
    _simulates = False
    # Whether a time limit can end a batch between two of its calls.
    _interruptible = False
    # The `fingerprint` of the data, if they are known.
    _observed: dict[str, Any] | None = None

    def __init__(
        self,
        log_likelihood: Callable[[Any], Tensor] | None = None,
        prior: Prior | None = None,
        noisy: bool = False,
    ) -> None:
        super().__init__()
        if log_likelihood is not None and not callable(log_likelihood):
            raise TypeError(
                f"log_likelihood={log_likelihood!r} is not callable; pass a function or a module."
            )
        if log_likelihood is not None:
            self.log_likelihood = log_likelihood
        self.prior = as_prior(prior)
        self.noisy = bool(noisy)
        # Records what `.to()` asked for, since a function has no tensors that would show it.
        self._moved = torch.empty(0, dtype=_UNSET)
        self._cast: tuple[Any, Any] = None, None

    def forward(self, values: Any) -> Tensor:
        """Return the log likelihood `[C]` of constrained `values` `[C, ...]`."""
        if hasattr(self, "log_likelihood"):
            return self.log_likelihood(values)
        if self.prior is None:
            raise NotImplementedError("Pass log_likelihood or a prior, or override forward().")
        first = next(iter(by_name(values).values()))
        return torch.zeros(len(first), device=first.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._moved = fn(self._moved)
        if not isinstance(self.prior, nn.Module):
            stated, self.prior = self._stated_prior(), map_tensors(self.prior, fn)
            self._cast = self.prior, stated
        return super()._apply(fn, recurse)

    def _stated_prior(self) -> Any:
        """The prior before any `.to()`, which cannot bring back digits that float32 has lost."""
        cast, stated = self._cast
        return stated if cast is self.prior else self.prior

    def _placement(self, init: Any = None) -> tuple[torch.dtype, torch.device]:
        """The dtype and device of a run: the module's own, else those of the prior and `init`."""
        given = list(init.values()) if isinstance(init, Mapping) else [init]
        arrays = [as_float_tensor("init", v) for v in given if hasattr(v, "dtype")]
        own = [*self.parameters(), *self.buffers()]
        others = tensors_of(self.prior) + arrays
        devices = [t.device for t in (self._moved, *own, *others) if t.device.type != "cpu"]
        device = devices[0] if devices else torch.device("cpu")
        for tensors in ([self._moved], own, others):
            dtypes = {t.dtype for t in tensors} & {torch.float32, torch.float64}
            if dtypes:
                return torch.float64 if torch.float64 in dtypes else torch.float32, device
        return torch.float64, device

    def _space(self, init: Any = None) -> Space:
        """Describe the parameters, from the prior or else from the one point `init`."""
        if isinstance(self.prior, UnitCube):
            return CubeSpace(self.prior, *self._placement(init))
        source: Any = init if self.prior is None else self.prior
        if source is None:
            raise NoPriorError(
                "The target has no prior, so its parameters are unknown; pass `init`, or give "
                "the target a prior. If it is a Pyro model, pass PyroTarget(model)."
            )
        named = isinstance(source, Mapping)
        parts = dict(source) if named else {UNNAMED: source}
        if self.prior is None:
            if not all(isinstance(name, str) for name in parts):
                raise TypeError(
                    f"The start has the keys {list(parts)}, but names must be strings. For "
                    "parameters without names, pass a list."
                )
            parts = {name: as_float_tensor("init", value).shape for name, value in parts.items()}
        dtype, device = self._placement(init)
        if is_conditional(parts):
            space: Space = ConditionalSpace(parts, dtype, device)
        else:
            space = Space(parts, named=named, dtype=dtype, device=device)
        if self.prior is not None:
            stated = self._stated_prior()
            space.stated = {name: stated[name] if named else stated for name in space.stated}
        if not named and hasattr(init, "to_dict"):
            space.hint = (
                "`init` is a pandas Series, which is read as one vector unless the prior is a "
                "dict. For parameters by name, pass init.to_dict()."
            )
        return space

    def _num_workers(self) -> int:
        """How many evaluations run at once."""
        return 1

    def _check_archive(self) -> int:
        """Refuse stored evaluations of another model, and return the calls that this cost."""
        return 0

    def _doubts(self) -> list[str]:
        """Messages for what `_check_archive` has found, and was not sure enough of to refuse."""
        return []

    def _limit_repeats(self, max_evaluations: float, has_time: Callable[[], bool]) -> None:
        """Keep the calls that check the model in proportion to a run's budget and its time."""

    def _first_change(
        self, stored: Sequence[Reading], again: Again, rounding: float
    ) -> Change | None:
        """The first of `stored` that the model no longer gives. In `again` nothing is looked up."""
        return first_change(stored, again, rounding=rounding, at_once=max(1, len(stored)))

    def _mended_failure(self) -> str | None:
        """After `_restore_account`: in words, where a call that failed now succeeds."""
        return None

    def _about(self) -> dict[str, Any]:
        """What a result keeps of its model."""
        return {"observed": self._observed}

    def _account(self) -> dict[str, Any]:
        """For a checkpoint and for the result: `num_lost` calls, and the first `loss` in words."""
        return {"num_lost": 0, "loss": ""}

    def _catch_up(self, account: Mapping[str, Any]) -> dict[str, Any]:
        """An earlier `_account`, with a list "spare" of the calls that have returned since."""
        return {**account, "spare": []}

    def _limit_time(self, seconds_left: Callable[[], float]) -> None:
        """If `_interruptible`, raise `OutOfTime` inside a batch once no seconds are left."""

    def _limit_wait(self, seconds_left: Callable[[], float]) -> None:
        """Wait for a cluster's workers only while seconds are left, also before the first step."""

    def _restore_account(self, saved: Mapping[str, Any]) -> None:
        """Go on from an `_account`."""

    def _suspect_since(self) -> float:
        """From when on, by `time.monotonic`, failures may be an outage's."""
        return float("inf")

    def _retract_failures(self) -> bool:
        """When an error ends a run: whether it has met failures that no longer stand."""
        return False

    def _explain(self, error: BaseException) -> None:
        """Add to the error that ends a run whatever the target knows of its cause."""

    def _keep_calls_in(self, folder: Path) -> None:
        """Name the place for a run's evaluations, in case they have none on disk and need one."""

    def _keep_calls(self) -> str | None:
        """For a run that has stopped short: keep its passing file of calls, and say where."""
        return None

    def _release(self) -> None:
        """End any processes that the target has started for a run, and remove its passing files."""

    @contextmanager
    def _running(self) -> Iterator[None]:
        """A driver's run. If that fails, its evaluations are kept, and the error says where."""
        try:
            yield
        except BaseException as error:
            self._explain(error)
            raise
        finally:
            self._release()

    def _terms(self, space: Space, position: Tensor, *, jacobian: bool = True) -> Terms:
        """Evaluate prior and likelihood at `position` `[C, D]`."""
        values, log_prior = space.log_prior(position, jacobian=jacobian)
        inside = log_prior.isfinite()
        return Terms(log_prior, *self._likelihood(space, values, inside))

    def _likelihood(
        self, space: Space, values: Values, inside: Tensor
    ) -> tuple[Tensor, Mapping[str, Tensor], int]:
        """Return the log likelihood, extras and the number of calls; only `inside` rows matter.

        Dropping the other rows would change shapes and synchronise with the host, so they are
        replaced by the image of zero, which lies in every continuous support.
        """
        zero = torch.zeros(1, space.dim, dtype=space.dtype, device=space.device)
        filler = by_name(space.constrain(zero))
        safe = {k: where_rows(inside, v, filler[k]) for k, v in by_name(values).items()}
        return self(safe if space.named else safe[UNNAMED]), {}, len(inside)


def as_target(target: Any) -> Target:
    """Wrap a plain function, module or `Distribution`, or a dict of distributions."""
    if isinstance(target, Target):
        return target
    if is_prior(target):
        return Target(prior=target)
    if callable(target):
        return Target(target)
    raise TypeError(
        f"target={target!r} cannot be sampled; pass a Target, a function, a module or a "
        "Distribution."
    )


def note_batching(target: Target, error: BaseException) -> None:
    """Point to `BlackBox` if `error`, at the start of a run, came out of a plain function."""
    fn = getattr(target, "log_likelihood", None)
    is_function = inspect.isroutine(fn) or isinstance(fn, functools.partial)
    frames = traceback.walk_tb(error.__traceback__)
    called = any(frame.f_code is Target.forward.__code__ for frame, _ in frames)
    if is_function and called and isinstance(error, Exception):
        wrapped = "BlackBox(fn)" if target.prior is None else "BlackBox(fn, prior)"
        error.add_note(
            "A plain function is given all chains at once, as torch tensors [chain, ...]. If it "
            f"takes one point, or uses NumPy, pass {wrapped} instead."
        )
