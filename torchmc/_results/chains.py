"""The result of an MCMC run."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchmc import diagnostics
from torchmc._kernels.base import Kernel
from torchmc._results.arviz import to_arviz
from torchmc._results.circular import circular_mean, mean_column, unroll
from torchmc._results.derived import beside, cost, count_failed, count_lost, derived_in, doubts_in
from torchmc._results.summary import (
    QUANTILES,
    Summary,
    flatten,
    printable,
    weighted_columns,
    weighted_mean,
)
from torchmc._spaces.space import UNNAMED, Values, by_name
from torchmc._storage.files import PathLike, save_file
from torchmc._storage.journal import Rows
from torchmc._targets.density import SIGN

KIND = "chains"
SAMPLES, EXTRAS = "samples/", "extras/"
# So many numbers are summarised at once.
_INSTANT = 10**6


class Chains:
    """The draws of an MCMC run, from `sample` or `load`. Warm-up is left out.

    Attributes:
        samples: `[chain, draw, ...]` in constrained space: a tensor, or a dict of them.
        derived: The model's derived quantities by name, each `[chain, draw, ...]`.
        log_prob: `[chain, draw]`, the log density that the sampler saw. It includes the Jacobian
            of constrained parameters, and for a noisy target it is the estimate that was kept.
        accepted: `[chain, draw]` bool, whether the step that gave the draw was accepted.
        diverged: `[chain, draw]` bool, whether a trajectory diverged since the draw before.
        signs: `[chain, draw]`, +1 or -1, if the likelihood's estimate can be negative; else None.
        num_evaluations: Every call of the target, warm-up included.
        num_failed: The calls that gave NaN or one of `reject_on`, and count as zero density.
        num_lost: The calls that timed out or killed their process.
        warnings: What the run warned of.
        kernel: The tuned copy of the kernel; None in a result that was loaded from a file.
    """

    samples: Values
    derived: dict[str, Tensor]
    log_prob: Tensor
    accepted: Tensor
    diverged: Tensor
    signs: Tensor | None
    num_evaluations: int
    num_failed: int
    num_lost: int
    warnings: list[str]
    kernel: Kernel | None

    def __init__(self, contents: Mapping[str, Any], kernel: Kernel | None = None) -> None:
        # A result in memory has the layout of its file, so saving and loading cannot drift apart.
        self._contents = {key: contents[key] for key in ("result", "rows", "resume")}
        result, rows = contents["result"], contents["rows"]
        samples = _group(rows, SAMPLES)
        self.samples = samples if result["named"] else next(iter(samples.values()))
        self.derived = derived_in(rows)
        self.log_prob = rows["log_prob"]
        self.accepted = rows["accepted"]
        self.diverged = rows["diverged"]
        self.signs = rows.get(EXTRAS + SIGN)
        self.num_evaluations = result["num_evaluations"]
        self.num_failed, self.num_lost = count_failed(contents), count_lost(contents)
        self.warnings = result["warnings"]
        self.kernel = kernel
        self._periods = result.get("periods", {})
        # For plots: unconstrained draws [chain, draw, D], and the course of warm-up.
        self._positions: Tensor = rows["position"]
        self._warmup: dict[str, Tensor] = result["warmup"]

    @classmethod
    def _from_file(cls, contents: Mapping[str, Any]) -> Self:
        return cls(contents)

    @property
    def _doubts(self) -> list[str]:
        return doubts_in(self._contents["result"], self.warnings)

    def expectation(self, fn: Callable[[Any], Any] | None = None) -> Values:
        """Estimate the posterior mean of `fn`, as `sum(signs * fn(samples)) / sum(signs)`.

        Args:
            fn: From values `[chain * draw, ...]` to a tensor with that leading axis, or a dict of
                them. By default the parameters themselves.

        Example:
            >>> chains.expectation(lambda values: values["rate"] > 2)
        """
        if fn is None:
            return circular_mean(self.samples, self._shares(), self._periods)
        pooled = {name: value.flatten(0, 1) for name, value in by_name(self.samples).items()}
        values = fn(pooled if isinstance(self.samples, dict) else pooled[UNNAMED])
        return weighted_mean(values, self._shares().flatten())

    def _shares(self) -> Tensor:
        return torch.ones_like(self.log_prob) if self.signs is None else self.signs

    def _unrolled(self) -> Values:
        """The samples, with periodic ones moved to within half a turn of their circular mean."""
        return unroll(self.samples, self._shares(), self._periods)

    def summary(self) -> Summary:
        """Mean, sd, 5%, 50% and 95% quantiles, bulk and tail ESS, and rank R-hat of each entry.

        Negative `signs` are corrected for, and scale the ESS by the square of the mean sign. A
        periodic parameter has its circular mean, and is otherwise taken within half a turn of that.
        """
        labels, values = flatten(beside(self._unrolled(), self.derived), 2)
        pooled, efficiency = values.flatten(0, 1), 1.0
        if self.signs is not None and (self.signs < 0).any():
            columns = weighted_columns(pooled, self.signs.flatten())
            efficiency = self.signs.mean().item() ** 2
        else:
            columns = _plain_columns(pooled)
        columns |= mean_column(beside(self.samples, self.derived), self._shares(), self._periods)
        columns["ess_bulk"] = efficiency * diagnostics.ess(values)
        columns["ess_tail"] = efficiency * diagnostics.ess(values, kind="tail")
        columns["r_hat"] = diagnostics.rhat(values)
        return Summary(labels, columns, "\n".join(self._caption()))

    def to_arviz(self) -> Any:
        """The draws as an `InferenceData` (ArviZ 0.23) or a `DataTree` (ArviZ 1.x).

        `sample_stats` has `lp`, `accepted`, `diverging`, `sign` if any, and `num_evaluations`: the
        run's count when each draw was made. The target is not called.
        """
        stats = {
            **_group(self._contents["rows"], EXTRAS),
            "lp": self.log_prob,
            "accepted": self.accepted,
            "diverging": self.diverged,
            "num_evaluations": self._contents["rows"]["evaluations"].expand(self.accepted.shape),
        }
        attrs = {key: self._contents["result"][key] for key in ("num_evaluations", "num_warmup")}
        return to_arviz(beside(self.samples, self.derived), stats, attrs)

    def save(self, path: PathLike) -> None:
        """Write one file that `load` opens on any machine, and that `sample` can resume.

        An existing file is replaced, and only once the new one is complete.
        """
        save_file(path, KIND, self._contents)

    def __repr__(self) -> str:
        shapes = [f"{printable(k)} {list(v.shape)}" for k, v in by_name(self.samples).items()]
        if not isinstance(self.samples, dict):
            shapes = [shapes[0].removeprefix(f"{UNNAMED} ")]
        first, *warnings = map(printable, self._caption())
        return "\n".join([f"Chains: {first}", f"samples: {', '.join(shapes)}", *warnings])

    def _repr_html_(self) -> str:
        # Showing a result should be instant, and diagnostics of a large one are not.
        width = sum(part.shape[2:].numel() for part in (self._positions, *self.derived.values()))
        if width <= 100 and width * self.log_prob.numel() <= _INSTANT:
            return self.summary()._repr_html_()
        step = width * self.log_prob.numel() // _INSTANT + 1
        parts = beside(self._unrolled(), self.derived).items()
        labels, values = flatten({name: part.flatten(0, 1)[::step] for name, part in parts}, 1)
        shares = self._shares().flatten()[::step]
        columns = weighted_columns(values, shares) if len(values) else _plain_columns(values)
        note = f"From {len(values):,} of the draws; summary() takes all, and has ESS and R-hat."
        return Summary(labels, columns, "\n".join([note, *self._caption()]))._repr_html_()

    def _caption(self) -> list[str]:
        num_chains, num_draws = self.accepted.shape
        line = f"{num_chains:,} x {num_draws:,} draws, {cost(self)}"
        if num_draws:
            line += f", {self.accepted.float().mean():.0%} accepted"
        if num_draws and self.signs is not None:
            line += f", mean sign {self.signs.mean():.2f}"
        return [line, *(f"Warning: {message}" for message in self.warnings)]


def _plain_columns(pooled: Tensor) -> dict[str, Tensor]:
    if not len(pooled):
        pooled = pooled.new_full((1, pooled.shape[1]), math.nan)
    # torch.quantile refuses more than 2**24 values.
    quantiles = torch.from_numpy(np.quantile(pooled.numpy(), list(QUANTILES.values()), axis=0))
    return {
        "mean": pooled.mean(0),
        "sd": pooled.std(0) if len(pooled) > 1 else pooled[0] * math.nan,
        **dict(zip(QUANTILES, quantiles, strict=True)),
    }


def _group(rows: Rows, prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): rows[key] for key in rows if key.startswith(prefix)}
