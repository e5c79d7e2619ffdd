"""The result of sequential Monte Carlo or importance sampling."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torchmc._core.checks import check_int
from torchmc._core.rng import seeded
from torchmc._core.state import State
from torchmc._core.weights import merge_copies, systematic
from torchmc._kernels.base import Kernel
from torchmc._results.arviz import to_arviz
from torchmc._results.circular import circular_mean, mean_column, unroll
from torchmc._results.derived import beside, cost, count_failed, count_lost, derived_in, doubts_in
from torchmc._results.summary import Summary, flatten, printable, weighted_columns, weighted_mean
from torchmc._spaces.space import Space, Values, by_name
from torchmc._storage.files import PathLike, save_file
from torchmc.surrogates._emulators.outputs import Codec

KIND = "particles"


class Particles:
    """Weighted draws and the evidence, from `smc`, `smc2`, `importance_sample` or `load`.

    Attributes:
        samples: `[particle, ...]` in constrained space: a tensor, or a dict of them.
        derived: The model's derived quantities by name, each `[particle, ...]`. They are NaN where
            the density is zero.
        log_weights: `[particle]`, normalised. They are all equal after `smc` and `smc2`.
        log_prob: `[particle]`, the unnormalised log density in unconstrained space.
        log_evidence: The log of the marginal likelihood, the integral of prior times likelihood.
        log_evidence_error: Its standard error, estimated from this one run.
        pareto_k: The shape of the importance weights' tail; above 0.7 they cannot be trusted.
            None after `smc` and `smc2`.
        num_evaluations: Every call of the target.
        num_failed: The calls that gave NaN or one of `reject_on`, and count as zero density.
        num_lost: The calls that timed out or killed their process.
        path: The course of the run, as columns `[stage]`: `beta` (for `smc2`, `num_observations`),
            `ess` before resampling, `log_evidence`, `num_moves`, `acceptance` and
            `num_evaluations`. Importance sampling has `ess` and `num_evaluations` by generation.
        warnings: What the run warned of.
        kernel: The tuned copy of the kernel; None if there was none or after `load`.
    """

    samples: Values
    derived: dict[str, Tensor]
    log_weights: Tensor
    log_prob: Tensor
    log_evidence: float
    log_evidence_error: float
    pareto_k: float | None
    num_evaluations: int
    num_failed: int
    num_lost: int
    path: dict[str, Tensor]
    warnings: list[str]
    kernel: Kernel | None
    _kind = KIND

    def __init__(self, contents: Mapping[str, Any], kernel: Kernel | None = None) -> None:
        self._contents = {key: contents[key] for key in ("result", "resume")}
        result = contents["result"]
        samples = result["samples"]
        self.samples = samples if result["named"] else next(iter(samples.values()))
        self.derived = result.get("derived", {})
        self.log_weights = result["log_weights"]
        self.log_prob = result["log_prob"]
        self.log_evidence = result["log_evidence"]
        self.log_evidence_error = result["log_evidence_error"]
        self.num_evaluations = result["num_evaluations"]
        self.num_failed, self.num_lost = count_failed(contents), count_lost(contents)
        self.path = result["path"]
        self.warnings = result["warnings"]
        self._periods = result.get("periods", {})
        self._take_own(result, kernel)

    def _take_own(self, result: Mapping[str, Any], kernel: Kernel | None) -> None:
        """Set the attributes that belong to this class's drivers alone."""
        self.pareto_k, self.kernel = result["pareto_k"], kernel

    @classmethod
    def _from_file(cls, contents: Mapping[str, Any]) -> Self:
        return cls(contents)

    @property
    def _doubts(self) -> list[str]:
        return doubts_in(self._contents["result"], self.warnings)

    @property
    def weights(self) -> Tensor:
        """`[particle]`, summing to one."""
        return self.log_weights.softmax(0)

    @property
    def ess(self) -> float:
        """`1 / sum(weights^2)`, with copies of one particle counted as one."""
        values = flatten(self.samples, 1)[1]
        # Distinct points of a unit cube may have equal values, as at a spike, but not densities.
        points = torch.column_stack([values, self.log_prob.to(values).nan_to_num(0.0, 0.0, 0.0)])
        _, pooled = merge_copies(points, self.weights.double().cpu())
        return (pooled.sum().square() / pooled.square().sum()).item()

    def expectation(self, fn: Callable[[Any], Any] | None = None) -> Values:
        """Estimate the posterior mean of `fn`, as `sum(weights * fn(samples))`.

        Args:
            fn: From values `[particle, ...]` to a tensor with that leading axis, or a dict of
                them. By default the parameters themselves.

        Example:
            >>> particles.expectation(lambda values: values["rate"] > 2)
        """
        if fn is None:
            return circular_mean(self.samples, self.weights, self._periods)
        return weighted_mean(fn(self.samples), self.weights)

    def resample(self, num_samples: int | None = None, *, seed: int | None = None) -> Self:
        """Return equally weighted particles, in random order, by systematic resampling.

        Args:
            num_samples: How many; by default as many as there are.
            seed: Makes the choice repeatable.
        """
        weights = self.weights
        count = len(weights) if num_samples is None else check_int("num_samples", num_samples)
        with seeded(seed, weights.device):
            index = systematic(weights, count)[torch.randperm(count, device=weights.device)]
        result = {
            **self._contents["result"],
            "samples": {name: value[index] for name, value in by_name(self.samples).items()},
            "derived": {name: value[index] for name, value in self.derived.items()},
            "num_failed": self.num_failed,
            "num_lost": self.num_lost,
            "log_weights": weights.new_full((count,), -math.log(count)),
            "log_prob": self.log_prob[index],
        }
        contents = {"result": result | self._taken(index), "resume": None}
        return type(self)(contents, getattr(self, "kernel", None))

    def _taken(self, index: Tensor) -> dict[str, Any]:
        """The rows `index` of what only some results hold for each particle."""
        parts = {key: self._contents["result"].get(key) for key in ("outputs", "log_likelihood")}
        return {key: part[index] for key, part in parts.items() if part is not None}

    def _outputs(self, rows: Tensor | slice = slice(None)) -> Tensor | None:
        """A simulator's outputs `[draw, M]`, real or emulated as the draws are, if it has them."""
        result = self._contents["result"]
        if result.get("outputs") is None:
            return None
        codes = result["outputs"][rows]
        return codes if result["codec"] is None else Codec(**result["codec"]).decode(codes)

    def summary(self) -> Summary:
        """The weighted mean, sd, and 5%, 50% and 95% quantiles of each entry."""
        labels, values = flatten(beside(self._unrolled(), self.derived, self.weights), 1)
        columns = weighted_columns(values, self.weights)
        everything = beside(self.samples, self.derived, self.weights)
        columns |= mean_column(everything, self.weights, self._periods)
        return Summary(labels, columns, "\n".join(self._caption()))

    def _unrolled(self) -> Values:
        return unroll(self.samples, self.weights, self._periods)

    def to_arviz(self) -> Any:
        """One chain of `resample(seed=0)`, as `InferenceData` (ArviZ 0.23) or a `DataTree` (1.x).

        ArviZ knows no weights, and its ESS and R-hat do not apply to particles. `sample_stats` has
        `lp`; the attributes hold the evidence, the count of evaluations and the columns of `path`.
        """
        equal = self.resample(seed=0)
        attrs = {f"path_{name}": column.tolist() for name, column in self.path.items()}
        for name in "log_evidence", "log_evidence_error", "num_evaluations":
            attrs[name] = getattr(self, name)
        samples = {
            name: value[None] for name, value in beside(equal.samples, equal.derived).items()
        }
        return to_arviz(samples, {"lp": equal.log_prob[None]}, attrs)

    def save(self, path: PathLike) -> None:
        """Write one file that `load` opens on any machine, and that its driver can resume.

        An existing file is replaced, and only once the new one is complete.
        """
        save_file(path, self._kind, self._contents)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{k} {list(v.shape)}" for k, v in by_name(self.samples).items())
        first, *rest = self._caption()
        lines = [f"{type(self).__name__}: {first}", f"samples: {shapes}", *rest]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _caption(self) -> list[str]:
        line = f"{len(self.log_weights):,} particles, ESS {self.ess:,.0f}"
        if self.pareto_k is not None:
            line += f", Pareto k {self.pareto_k:.2f}"
        return [f"{line}, {cost(self)}", *self._verdict()]

    def _verdict(self) -> list[str]:
        return [
            f"log evidence: {self.log_evidence:.3f} +/- {self.log_evidence_error:.3f}",
            *(f"Warning: {message}" for message in self.warnings),
        ]


def make_result(
    space: Space,
    state: State,
    log_weights: Tensor,
    *,
    log_evidence: float,
    variance: float,
    num_evaluations: int,
    path: Sequence[Mapping[str, float]],
    pareto_k: float | None = None,
) -> dict[str, Any]:
    """The entry "result" of a file of particles, as yet without warnings."""
    # A draw that fell outside the support may not be finite, and would spoil weighted sums.
    usable = (log_weights > -math.inf) | state.position.isfinite().all(1)
    position = torch.where(usable[:, None], state.position, state.position[log_weights.argmax()])
    columns = {key: [row[key] for row in path] for key in (path[0] if path else ())}
    return {
        "named": space.named,
        "periods": space.periods,
        "samples": {k: v.contiguous() for k, v in by_name(space.constrain(position)).items()},
        "derived": derived_in(state.extras),
        "log_weights": log_weights.log_softmax(0).to(space.dtype),
        "log_prob": state.log_prob,
        "log_evidence": log_evidence,
        "log_evidence_error": math.sqrt(variance),
        "pareto_k": pareto_k,
        "num_evaluations": num_evaluations,
        "path": {
            key: torch.tensor(column, dtype=torch.long if key[:4] == "num_" else torch.float64)
            for key, column in columns.items()
        },
        "warnings": [],
    }
