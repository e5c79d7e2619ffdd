"""What a fitted simulator predicts."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._analysis.draws import (
    affordable_draws,
    as_seen,
    check_parameters,
    check_result,
    output_misses,
    outputs_at,
    replicates,
    row_width,
    space_of,
    spread_rows,
    take,
    with_outputs,
    wrong_outputs,
)
from torchmc._core.checks import check_choice, check_fraction, check_int, check_memory
from torchmc._core.rng import seeded
from torchmc._core.validity import no_validation
from torchmc._core.weights import systematic
from torchmc._evaluations.layout import BARE, Layout
from torchmc._results import Chains, Particles, SamplingWarning
from torchmc._results.arviz import to_arviz
from torchmc._results.derived import beside
from torchmc._results.summary import printable
from torchmc._spaces.space import Values, by_name
from torchmc._targets.simulator import Simulator, is_random

_NUM_SAMPLES = 4000
# The outputs, the replicates, the log likelihood and two temporaries, in float64.
_BYTES_PER_NUMBER = 5 * 8
_FEWER = "Lower num_samples."


class Prediction:
    """Equally weighted posterior draws of a `Simulator`, with what each of them predicts.

    An attribute is a dict of tensors where the prior, the outputs or the data are a dict.

    Attributes:
        samples: `[draw, ...]`, the parameters.
        outputs: `[draw, ...]`, what `simulate` returns there.
        replicates: `[draw, ...]`, new data from the likelihood's law; None if there is no law
            that can be sampled.
        log_likelihood: `[draw, ...]`, of each observation; None if there is no likelihood.
        observed: The model's `data`, or None.
    """

    samples: Values
    outputs: Values
    replicates: Values | None
    log_likelihood: Values | None
    observed: Values | None

    def __init__(self, parts: Mapping[str, Any], derived: dict[str, Tensor], chains: int) -> None:
        vars(self).update(parts)
        self._derived, self._num_chains = derived, chains

    def band(self, level: float = 0.9, *, of: str = "outputs") -> Values:
        """`[3, ...]`: at each entry, the lower end, the median and the upper end of an interval.

        Args:
            level: The probability inside the interval.
            of: "outputs" for the model's curve, or "replicates" for new data, noise included.

        Example:
            >>> low, median, high = prediction.band(0.9, of="replicates")
        """
        half = check_fraction("level", level) / 2
        draws = getattr(self, check_choice("of", of, ("outputs", "replicates")))
        if draws is None:
            raise ValueError(
                "There are no replicates. They need a Simulator with `data`, whose likelihood "
                "returns a Distribution that can be sampled."
            )

        def ends(part: Tensor) -> Tensor:
            # torch.quantile refuses more than 2**24 values.
            levels, array = [0.5 - half, 0.5, 0.5 + half], part.numpy(force=True)
            # There is no interpolating towards an infinite forecast.
            method: Any = "nearest" if np.isinf(array).any() else "linear"
            return torch.from_numpy(np.quantile(array, levels, 0, method=method)).to(part.device)

        return {k: ends(v) for k, v in draws.items()} if isinstance(draws, dict) else ends(draws)

    def to_arviz(self) -> Any:
        """An `InferenceData` (ArviZ 0.23) or a `DataTree` (1.x), for `loo` and predictive plots.

        Its groups are `posterior`, `log_likelihood`, `posterior_predictive`, `observed_data`, and
        `predictions` for the outputs. Data without names are called `y`.
        """

        def chained(values: Values | None, name: str = "y") -> dict[str, Tensor]:
            parts = _named(values, name).items()
            return {key: part.unflatten(0, (self._num_chains, -1)) for key, part in parts}

        def observations(parts: Mapping[str, Tensor], num_leading: int) -> dict[str, Tensor]:
            # ArviZ gives one observed number an axis, so its draws need that axis too.
            return {k: v[..., None] if v.ndim == num_leading else v for k, v in parts.items()}

        groups = {
            "log_likelihood": observations(chained(self.log_likelihood), 2),
            "posterior_predictive": observations(chained(self.replicates), 2),
            "observed_data": observations(_named(self.observed, "y"), 0),
            "predictions": chained(self.outputs, "outputs"),
        }
        return to_arviz(chained(beside(self.samples, self._derived)), {}, {}, groups)

    def __repr__(self) -> str:
        def shapes(values: Values) -> str:
            parts = _named(values, "").items()
            return ", ".join(f"{name} {list(part.shape)}".strip() for name, part in parts)

        names = "samples", "outputs", "replicates", "log_likelihood"
        lines = [f"{k}: {shapes(v)}" for k in names if (v := getattr(self, k)) is not None]
        return "\n".join(["Prediction", *map(printable, lines)])


def _named(values: Values | None, name: str) -> dict[str, Tensor]:
    if values is None:
        return {}
    return {str(k): v for k, v in values.items()} if isinstance(values, dict) else {name: values}


def predict(
    result: Chains | Particles,
    model: Simulator,
    *,
    num_samples: int | None = None,
    seed: int | None = None,
) -> Prediction:
    """Draw a simulator's outputs and new data from its posterior, with no further simulation.

    The outputs are real, but for a `Posterior` that is not `exact`: then they are its surrogate's.
    Past 20,000 outputs, they are those of its evaluated draws, from the model's archive.
    To predict where there are no data, let `simulate` return outputs that the likelihood ignores.

    With no likelihood the draws are the real runs, resampled to follow the posterior, so some
    repeat. Their data are both the outputs and the replicates.

    Args:
        result: From `infer`, `sample`, `smc`, `reweight` or `load`.
        model: The `Simulator` of that run. Unless the result holds the outputs, as that of
            `infer` does, they come from its archive. With other `data`, those are scored.
        num_samples: How many draws; by default as many as the result has, up to 4,000, or fewer
            if their outputs would take over 256 MiB. Chains give an equal number each, and no
            more than they hold.
        seed: Makes the draws repeatable.

    Warns:
        SamplingWarning: If a surrogate's outputs missed the real ones at fresh evaluations. Those
            are withheld.

    Example:
        >>> prediction = predict(infer(model), model)
        >>> low, median, high = prediction.band(0.9)
        >>> arviz.loo(prediction.to_arviz())
    """
    check_result(result)
    if not isinstance(model, Simulator):
        raise TypeError(
            f"model is a {type(model).__name__}, and only a Simulator has outputs to predict. For "
            "a Pyro model, pass the draws to pyro.infer.Predictive."
        )
    space = space_of(model)
    check_parameters(result, space, "the model")
    if is_random(model):
        count = _NUM_SAMPLES if num_samples is None else check_int("num_samples", num_samples)
        with seeded(seed, space.device):
            return _from_runs(result, model, count)
    result = with_outputs(result)
    count = min(result.log_prob.numel(), _NUM_SAMPLES, affordable_draws(result, model))
    count = count if num_samples is None else check_int("num_samples", num_samples)
    with seeded(seed, space.device), torch.no_grad():
        if isinstance(result, Chains):
            rows = spread_rows(result, count)
        else:
            rows = systematic(result.weights, count)
            rows = rows[None, torch.randperm(count, device=rows.device)]
        check_memory(
            f"A prediction from {rows.numel():,} draws",
            _BYTES_PER_NUMBER * rows.numel() * row_width(result, model),
            space.device,
            _FEWER,
        )
        draws = take(result, rows.flatten(), space.device)
        outputs, layout = outputs_at(result, model, draws)
        model, values = model._reading(layout), as_seen(draws.values, space)
        misses = output_misses(result)
        shown = (
            outputs if misses is None else outputs.masked_fill(misses.to(outputs) > 0, torch.nan)
        )
        parts = {
            "samples": values,
            "outputs": model._batched(model._unflatten, shown, values, filler=None),
            "log_likelihood": model._log_likelihood(outputs, values, pointwise=True),
            "observed": None,
            "replicates": None,
        }
        if model._observations.data is not None:
            parts["observed"], parts["replicates"] = _replicated(model, outputs, values)
    if misses is not None and misses.any():
        message = f"Some predictions are withheld, and are NaN. {wrong_outputs(misses, layout)}"
        warnings.warn(message, SamplingWarning, stacklevel=2)
    return Prediction(parts, draws.derived, len(rows))


def _from_runs(result: Chains | Particles, model: Simulator, count: int) -> Prediction:
    space, runs = space_of(model), result._contents["result"].get("runs")
    if runs is None:
        raise ValueError(
            "The result holds no runs to predict from. With no likelihood it must come straight "
            "from infer, and that must have got as far as its first fit."
        )
    layout = Layout(runs["shapes"])
    check_memory(
        f"A prediction from {count:,} draws", 8 * count * layout.size, space.device, _FEWER
    )
    rows = systematic(runs["weights"], count)
    rows = rows[torch.randperm(count, device=rows.device)]
    values, derived, outputs = (
        {name: part[rows].to(space.device) for name, part in parts.items()}
        for parts in (runs["samples"], runs["derived"], layout.unpack(runs["outputs"]))
    )
    observed = {k: v.to(space.device, copy=True) for k, v in model._observations.data.items()}
    parts = dict.fromkeys(("outputs", "replicates"), outputs.get(BARE, outputs))
    parts |= {"samples": as_seen(values, space), "observed": observed.get(BARE, observed)}
    return Prediction(parts | {"log_likelihood": None}, derived, 1)


def _replicated(model: Simulator, outputs: Tensor, values: Values) -> tuple[Values, Values | None]:
    """The data, and a new set for each draw. Many laws cannot be sampled under `vmap`."""
    new: dict[str, list[Tensor]] = {}
    for row, output in enumerate(outputs):
        # Copies, since the likelihood may change what it is given.
        point = {name: part[row].clone() for name, part in by_name(values).items()}
        law = model._law(output.clone(), point if isinstance(values, dict) else point.popitem()[1])
        triples = model._observations.observed(law, outputs)
        observed = {name: data.clone() for name, _, data in triples}
        try:
            with no_validation():
                for name, part, data in triples:
                    new.setdefault(name, []).append(replicates(part, data, 1)[0])
        except NotImplementedError:
            return observed.get(BARE, observed), None
    stacked = {name: torch.stack(rows) for name, rows in new.items()}
    return observed.get(BARE, observed), stacked.get(BARE, stacked)
