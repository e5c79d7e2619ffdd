"""A model in two parts: a costly simulator, and a cheap likelihood of its outputs."""

import copy
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from multiprocessing.pool import Pool
from typing import Any, Self, TypeGuard

import numpy as np
import torch
from torch import Tensor

from torchmc._core.checks import rows_at_once
from torchmc._evaluations.archive import Archive
from torchmc._evaluations.evaluation import Evaluation
from torchmc._evaluations.layout import BARE, Layout
from torchmc._evaluations.output_labels import stored_labels
from torchmc._spaces.space import UNNAMED, Prior, Values, by_name
from torchmc._storage.files import PathLike
from torchmc._targets.costly import CostlyTarget
from torchmc._targets.in_torch import Autograd, InTorch, check_form
from torchmc._targets.likelihood import Likelihood, Observations
from torchmc._targets.observed import fingerprint
from torchmc._targets.pairing import called
from torchmc._targets.target import Target

# So many of a run's last calls are scored again at its end, to find where the likelihood is NaN.
_LATEST_CALLS = 2000
# What stands in for an output that is not finite, and others that must give the same likelihood.
# The first two are valid for nearly any parameter of a law, and the others pass any threshold.
_FILLER, _OTHER_FILLERS = 0.5, (0.25, -1e30, 1e30)


class Simulator(CostlyTarget):
    """A costly simulator, followed by a cheap likelihood of the data given its outputs.

    Outputs are smoother than a log likelihood and there are many of them, so they are learned from
    far fewer calls. Only calls of `simulate` count as evaluations.

    With no `likelihood`, `simulate` draws random data like `data`, of at most 2,000 numbers, and
    `infer` learns their law. It gets a NumPy generator if it has a parameter `rng`.

    Args:
        simulate: From one point, as NumPy and without the `fast` parameters, to an array or a dict
            of arrays, with at most 100,000 numbers; or 2,000,000 for `infer`, which past 20,000
            learns just the likelihood. NaN or infinity where the likelihood reads them is a failed
            run, of zero density. It may return a pair: the outputs, and a dict of derived
            quantities.
        likelihood: From one point's outputs and all its parameters, as tensors, to the
            `Distribution` of `data` (or a dict of them); with no `data`, to log likelihood terms,
            which are summed. It runs under `torch.vmap`, so it cannot branch on values.
            Leave it out if `simulate` returns the data themselves, noise and all.
        prior: As for any `Target`.
        data: The observations: an array, list, tensor, pandas object, or a dict of them.
            Where both they and the outputs have labels, the outputs are put in their order.
        fast: The names of parameters that only `likelihood` needs, such as a noise scale.
        noisy: Whether `simulate` is random. The likelihood is then averaged over its randomness.
        vectorized: Whether `simulate` takes points `[N, ...]` and returns outputs `[N, ...]`.
        executor: As in `BlackBox`.
        reject_on: Exception types that mean a failed run.
        archive: As in `BlackBox`. It holds outputs, so it serves any likelihood and any data.
        timeout: As in `BlackBox`.
        jacobian: Whether `simulate` returns `(outputs, jacobian)`, before any derived quantities.
            That is `[*outputs.shape, S]` in its S parameters, or a dict with a part for each; for
            a dict of outputs, a dict of those. In torch it is autograd's, unless this is False.
        backend: "torch" if `simulate` takes and returns tensors `[N, ...]` on the target's device.

    Example:
        >>> model = Simulator(
        ...     lambda p: np.exp(-p["rate"] * times),
        ...     lambda outputs, p: Normal(outputs, p["sd"]),
        ...     {"rate": LogNormal(0.0, 1.0), "sd": HalfNormal(1.0)},
        ...     data=observed,
        ...     fast=["sd"],
        ... )
        >>> random = Simulator(lambda p, rng: rng.poisson(p * times), prior=prior, data=counts)
    """

    _simulates = True

    def __init__(
        self,
        simulate: Callable[..., Any],
        likelihood: Callable[[Any, Any], Any] | None = None,
        prior: Prior | None = None,
        *,
        data: Any = None,
        fast: str | Iterable[str] = (),
        noisy: bool = False,
        vectorized: bool = False,
        executor: Executor | Pool | int | None = None,
        reject_on: type[Exception] | Iterable[type[Exception]] = (),
        archive: PathLike | Archive | None = None,
        timeout: float | None = None,
        jacobian: bool | None = None,
        backend: str = "numpy",
    ) -> None:
        for name, fn in [("simulate", simulate), ("likelihood", likelihood)]:
            if not callable(fn) and (fn is not None or name == "simulate"):
                raise TypeError(
                    f"{name}={fn!r} is not callable; the order is Simulator(simulate, likelihood, "
                    "prior), or Simulator(simulate, prior=prior, data=data) with no likelihood."
                )
        if prior is None:
            raise TypeError("A Simulator needs a prior, which names its parameters.")
        observations: Any = (
            Observations(data) if likelihood is None else Likelihood(likelihood, data)
        )
        super().__init__(
            simulate,
            prior,
            noisy=noisy or likelihood is None,
            vectorized=vectorized or backend == "torch",
            executor=executor,
            reject_on=reject_on,
            archive=archive,
            timeout=timeout,
        )
        # As an attribute, a module follows `.to()`.
        self.likelihood, self._observations = likelihood, observations
        self._output_layout = Layout()
        self._differentiates = check_form(self, jacobian, backend)
        self._autograd = Autograd() if backend == "torch" else None
        self._observed = observations.data and fingerprint(observations.data.values())
        self._slow, self._fast = _split(self._middle(), fast)
        if self._fast:
            self._require_likelihood("`fast`")
        self._space()

    def _require_likelihood(self, what: str) -> None:
        if self.likelihood is None:
            raise TypeError(
                f"{what} needs a likelihood, and this Simulator has none. Use infer, which learns "
                "the law of its data from all of its parameters."
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._require_likelihood("A log density, such as sample and smc ask for,")
        return super().__call__(*args, **kwargs)

    def _middle(self) -> Values:
        """One point `[1, ...]` inside the prior's support."""
        space = Target._space(self)
        return space.constrain(torch.zeros(1, space.dim, dtype=space.dtype, device=space.device))

    def _begin(self, like: Values) -> None:
        super()._begin(like)
        # A cycle would keep the target's processes alive until the garbage collector comes by.
        reader, objection = self._ledger.reader, weakref.WeakMethod(self._objection)
        reader.objection = lambda *call: (method := objection()) and method(*call)
        self._ledger.audit.relies = self.likelihood is None
        reader.labels.strict = bool(self._observations.labels)
        if self._autograd:  # it is off until a driver wants it
            self._autograd = Autograd()
        if self._autograd or self._differentiates:
            reader.order = self._archive._expected

    def _on_arrays(self) -> Callable[..., Any]:
        if self._autograd is None:
            return self.fn
        return InTorch(self.fn, self._autograd, *Target._placement(self))

    def _stored_layout(self) -> Layout:
        """That of the archive's outputs, with their labels."""
        return Layout(self._output_shapes(), stored_labels(self._archive))

    def _reading(self, layout: Layout) -> Self:
        """This model for outputs in `layout`, which it need not have seen itself."""
        reader = copy.copy(self)
        reader._output_layout = layout
        return reader

    def _unflatten(self, outputs: Tensor, point: Values) -> Any:
        """From one point's `[M]` to the array or the dict that the likelihood gets."""
        layout = self._output_layout
        if not layout.shapes:
            layout = self._output_layout = self._stored_layout()
        elif self._observations.labels and not layout.labels:  # the first call may bring some
            layout.labels = stored_labels(self._archive)
        return self._observations.arranged(layout, outputs, point)

    def _output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        """For a result that holds outputs, and so must open without the archive."""
        return list(self._archive._layout("outputs").shapes.items())

    def _about(self) -> dict[str, Any]:
        return super()._about() | {"output_labels": stored_labels(self._archive)}

    def _stored_outputs(self, values: Values) -> Tensor:
        """`[N, M]`, the archive's outputs for draws `[N, ...]`; NaN where it has none."""
        found = self._archive._outputs_at(self._on_host(values))
        return torch.from_numpy(found).to(next(iter(by_name(values).values())).device)

    def _law(self, outputs: Tensor, point: Values) -> Any:
        """What `likelihood` returns for one point, whose `outputs` are `[M]`."""
        return self._observations.law(self._unflatten(_filled(outputs), point), point)

    def _pointwise(self, outputs: Tensor, point: Values) -> dict[str, Tensor]:
        return self._observations.terms(self._unflatten(outputs, point), point, outputs)

    def _total(self, outputs: Tensor, point: Values) -> Tensor:
        first, *rest = (part.sum() for part in self._pointwise(outputs, point).values())
        return sum(rest, first).to(outputs.dtype)

    def _batched(
        self,
        fn: Callable[..., Any],
        outputs: Tensor,
        values: Values,
        filler: float | None = _FILLER,
    ) -> Any:
        """`fn` of each row, on copies, since the likelihood may change what it is given."""

        def one(row: Tensor, point: Values) -> Any:
            return fn(row if filler is None else _filled(row, filler), _each(point, Tensor.clone))

        rows = rows_at_once(self._width(outputs.shape[1]))
        return torch.vmap(one, chunk_size=rows if rows < len(outputs) else None)(outputs, values)

    def _width(self, num_outputs: int) -> int:
        """The size of the largest array that one point's likelihood is known to hold."""
        return max(num_outputs, self._observed["count"] if self._observed else 0)

    def _failed(self, outputs: Tensor, values: Values) -> Tensor:
        """`[N]` bool: the rows whose likelihood depends on an output that is not finite.

        The likelihood is not given the NaN itself, which `nansum` or a comparison would swallow.
        """
        failed = ~outputs.sum(1).isfinite()
        if outputs.is_meta or not failed.any():
            return failed
        rows = failed.nonzero()[:, 0]
        rows = rows[outputs[rows].isfinite().any(1)]
        if len(rows):
            outputs, values = outputs[rows], _each(values, lambda part: part[rows])
            first, *others = (
                self._batched(self._total, outputs, values, filler)
                for filler in (_FILLER, *_OTHER_FILLERS)
            )
            # A filler that makes a masked term NaN shows nothing.
            same = [other.isnan() | other.isclose(first, rtol=1e-12, atol=0) for other in others]
            failed[rows] = ~(first.isfinite() & torch.stack(same).all(0))
        return failed

    def _log_likelihood(
        self, outputs: Tensor, values: Values, pointwise: bool = False, *, emulated: bool = False
    ) -> Any:
        """`[N]`, for `outputs` `[N, M]` and all parameters `[N, ...]`. It costs no evaluation.

        It is differentiable, and `-inf` for a failed run and where the result is NaN.

        Args:
            pointwise: Whether to give the terms `[N, ...]`, in a dict if the likelihood has one.
            emulated: Whether any gap in the outputs is a failure. Then no value is read.
        """
        if not len(outputs) and not pointwise:
            return outputs.new_zeros(0)
        with torch.no_grad():
            failed = ~outputs.sum(1).isfinite() if emulated else self._failed(outputs, values)

        def masked(terms: Tensor) -> Tensor:
            rows = failed.view(-1, *[1] * (terms.ndim - 1))
            return torch.where(rows | terms.isnan(), -math.inf, terms)

        if not pointwise:
            return masked(self._batched(self._total, outputs, values))
        parts = {k: masked(v) for k, v in self._batched(self._pointwise, outputs, values).items()}
        return parts.get(BARE, parts)

    def _score(self, values: Values, evaluations: list[Evaluation]) -> Tensor:
        device = next(iter(by_name(values).values())).device
        result = torch.full((len(evaluations),), -math.inf, dtype=torch.float64, device=device)
        found = {row: e.outputs for row, e in enumerate(evaluations) if e.outputs is not None}
        if found:
            outputs = torch.from_numpy(np.stack(list(found.values()))).to(device)
            rows = torch.tensor(list(found), device=device)
            kept = _each(values, lambda v: (v.double() if v.is_floating_point() else v)[rows])
            # NaN is passed on: from good outputs it is the likelihood's fault, and is reported.
            totals = self._batched(self._total, outputs, kept)
            result[rows] = totals.masked_fill(self._failed(outputs, kept), -math.inf)
        return result

    def _unexplained(self, start: int, fast: dict[str, Tensor]) -> dict[str, np.ndarray]:
        """The latest points from row `start` on whose outputs are good, and their likelihood NaN.

        Args:
            fast: One value `[1, ...]` of each fast parameter.
        """
        archive = self._archive
        width = self._width(archive._layout("outputs").size or 1)
        count = min(_LATEST_CALLS, 4 * rows_at_once(width))
        calls = archive._read(max(start, len(archive) - count))
        rows = np.flatnonzero(calls.status == "ok")
        if len(rows) and calls.outputs is not None:
            like = by_name(self._middle()) | fast
            parts = {k: v.expand(len(rows), *v.shape[1:]) for k, v in like.items()}
            parts |= {k: torch.from_numpy(v[rows]).to(like[k]) for k, v in calls.points.items()}
            outputs = torch.from_numpy(calls.outputs[rows]).to(self._placement()[1])
            totals = self._batched(self._total, outputs, parts if self._named else parts[UNNAMED])
            rows = rows[totals.isnan().numpy(force=True)]
        return {name: array[rows] for name, array in calls.points.items()}

    def _outputs_give_nan(self, point: Values) -> bool:
        """Whether the stored outputs of `point` `[1, ...]` give NaN under middling fast values."""
        outputs, middle = self._stored_outputs(point), by_name(self._middle())
        if self._fast:
            point = by_name(point) | {name: middle[name] for name in self._fast}
        is_stored = outputs.isfinite().any()
        return bool(is_stored and self._batched(self._total, outputs, point).isnan())

    def _with_fast(self, evaluation: Evaluation, flat: Any) -> tuple[Tensor, Values]:
        """A call's outputs `[1, M]`, and its point `[1, ...]` with middling fast parameters."""
        parts = by_name(self._middle())
        parts |= {k: torch.from_numpy(v)[None].to(parts[k]) for k, v in evaluation.point.items()}
        outputs = torch.tensor(flat, device=next(iter(parts.values())).device)
        return outputs[None], parts if self._named else parts[UNNAMED]

    def _objection(self, evaluation: Evaluation, layout: Layout, flat: np.ndarray) -> str | None:
        """See `Reader`."""
        gaps = [k for k, part in layout.unpack(flat).items() if not np.isfinite(part).all()]
        found = f"Not all of {', '.join(called('outputs', name) for name in gaps)} are finite"
        if self.likelihood is None:
            return f"{found}."
        try:
            failed = self._reading(layout)._failed(*self._with_fast(evaluation, flat))
        except Exception as error:
            return f"{found}, and the likelihood raised {error!r}."
        return f"{found}, and the likelihood reads them." if failed else None

    def _first_result(self, evaluation: Evaluation) -> None:
        """Try the likelihood as soon as there are outputs, before more are paid for."""
        if self.likelihood is None:
            self._observations.order(self._stored_layout())
            return
        outputs, values = self._with_fast(evaluation, evaluation.outputs)
        kept = f"The evaluations so far are kept in the archive ({self._archive.path or 'memory'})."
        try:
            row, point = _filled(outputs[0]), _each(values, lambda part: part[0].clone())
            self._total(row, point)
            self._observations.check_support(self._unflatten(row, point), point, row)
        except Exception as error:
            error.add_note(f"This came from `likelihood`, given the first outputs. {kept}")
            raise
        pair = _each(values, lambda part: torch.cat([part, part]))
        try:
            self._batched(self._total, outputs.repeat(2, 1), pair)
        except Exception as error:
            raise ValueError(
                "The likelihood cannot be batched by torch.vmap. Write it in torch alone: no "
                "NumPy, `math`, float(), .item() or torch.tensor([...]) of parameters, no random "
                "numbers, no validate_args=True, no writing into another tensor, and torch.where "
                f"in place of `if`. {kept} torch said: {error}"
            ) from error


def is_random(target: Any) -> TypeGuard[Simulator]:
    """Whether `target` is a simulator of random data, with no likelihood."""
    return isinstance(target, Simulator) and target.likelihood is None


def _filled(outputs: Tensor, filler: float = _FILLER) -> Tensor:
    return outputs.nan_to_num(filler, filler, filler)


def _each(values: Values, fn: Callable[[Tensor], Tensor]) -> Values:
    return {k: fn(v) for k, v in values.items()} if isinstance(values, Mapping) else fn(values)


def _split(values: Values, fast: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the slow parameters and of the fast ones, in the prior's order."""
    fast = list(fast) if isinstance(fast, Iterable) and not isinstance(fast, str) else [fast]
    names = list(by_name(values))
    if fast and not isinstance(values, Mapping):
        raise ValueError(f"fast={fast} needs parameters with names; pass the prior as a dict.")
    if unknown := [name for name in fast if name not in names]:
        raise ValueError(f"fast names {unknown}, but the prior's parameters are {names}.")
    if set(fast) == set(names):
        raise ValueError("Every parameter is fast, which leaves none to simulate; use a Target.")
    return tuple(n for n in names if n not in fast), tuple(n for n in names if n in fast)
