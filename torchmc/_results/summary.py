"""A table of statistics with one row per parameter entry."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmc._core.checks import as_float_tensor
from torchmc._core.wording import printable
from torchmc._results.tables import as_html, as_text
from torchmc._spaces.space import Values, by_name

QUANTILES = {"5%": 0.05, "50%": 0.5, "95%": 0.95}
_MAX_ROWS = 60


def flatten(samples: Values, num_leading: int) -> tuple[list[str], Tensor]:
    """Return labels such as "w[0, 1]", and all entries side by side: CPU float64 `[*lead, K]`."""
    labels, parts = [], []
    for name, value in by_name(samples).items():
        lead, shape = value.shape[:num_leading], value.shape[num_leading:]
        indices = itertools.product(*map(range, shape))
        labels += [f"{name}{list(index)}" if index else name for index in indices]
        parts.append(value.detach().cpu().double().reshape(*lead, shape.numel()))
    return labels, torch.cat(parts, -1)


def distinct(
    given: Iterable[str], wanted: Sequence[str], reserved: Iterable[str] = ()
) -> list[str]:
    """The `wanted` names, with underscores added where they clash. Unchanged ones come first."""
    names, taken = list(wanted), set(reserved)
    changed = [old != new for old, new in zip(given, wanted, strict=True)]
    clashing = []
    for index in sorted(range(len(names)), key=changed.__getitem__):
        if names[index] in taken:
            clashing.append(index)
        taken.add(names[index])
    for index in clashing:
        while names[index] in taken:
            names[index] += "_"
        taken.add(names[index])
    return names


def weighted_mean(values: Any, weights: Tensor) -> Values:
    """Average what a user's `fn` returned, `[N, ...]` or a dict of those, under `weights` `[N]`."""

    def mean(value: Any) -> Tensor:
        value = as_float_tensor("The result of fn", value)
        if value.shape[:1] != weights.shape:
            raise ValueError(
                f"fn returned shape {list(value.shape)}; it must keep the leading axis of "
                f"{len(weights)} draws."
            )
        shares = weights.to(value)
        # A particle of zero weight may lie where `fn` is not defined.
        return (value.movedim(0, -1) * shares).where(shares != 0, 0.0).sum(-1) / shares.sum()

    return {k: mean(v) for k, v in values.items()} if isinstance(values, dict) else mean(values)


def weighted_columns(values: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """Mean, sd and quantiles of `values` `[N, K]` under `weights` `[N]`, which may be negative."""
    weights = weights.to(values)
    weights = weights / weights.sum()
    mean = weights @ values
    ordered, order = values.sort(0)
    cumulative = weights[order].cumsum(0)
    quantiles = {
        name: ordered.gather(0, (cumulative >= level).byte().argmax(0, keepdim=True))[0]
        for name, level in QUANTILES.items()
    }
    return {"mean": mean, "sd": (weights @ (values - mean).square()).sqrt(), **quantiles}


class Summary(Mapping[str, dict[str, float]]):
    """Posterior statistics. It prints as a table, and maps each row's label to its numbers.

    Example:
        >>> summary = chains.summary()
        >>> dict(summary["rate"])
        >>> summary.to_pandas().to_csv("posterior.csv")
    """

    def __init__(self, labels: list[str], columns: Mapping[str, Tensor], caption: str = "") -> None:
        self._columns, self._caption = list(columns), caption
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        self._rows = {
            label: dict(zip(columns, row, strict=True))
            for label, row in zip(distinct(labels, labels), rows, strict=True)
        }

    def __getitem__(self, label: str) -> dict[str, float]:
        return self._rows[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def to_pandas(self) -> Any:
        """The whole table as a `pandas.DataFrame`."""
        import pandas

        return pandas.DataFrame.from_dict(self._rows, orient="index")

    def __repr__(self) -> str:
        return as_text([self._cells(), *self._footer()])

    def _repr_html_(self) -> str:
        return as_html([self._cells(), *self._footer()])

    def _cells(self) -> list[list[str]]:
        return self._first_cells(_MAX_ROWS)

    def _first_cells(self, most: int) -> list[list[str]]:
        cells = [["", *self._columns]]
        for label, row in itertools.islice(self._rows.items(), most):
            spread = row.get("sd", math.nan)
            # A far tail swells the sd, and must not round the quantiles away.
            span = row.get("95%", math.inf) - row.get("5%", 0.0)
            spreads = dict.fromkeys(QUANTILES, span if 0 < span < spread else spread)
            numbers = (_format(k, v, spreads.get(k, spread)) for k, v in row.items())
            cells.append([printable(label), *numbers])
        return cells

    def _footer(self) -> list[str]:
        hidden = len(self) - _MAX_ROWS
        more = [f"... and {hidden:,} more rows; to_pandas() has them all."] if hidden > 0 else []
        return more + self._caption.splitlines()


def _format(column: str, value: float, spread: float) -> str:
    if column.startswith("ess"):
        return f"{value:.0f}"
    if column == "r_hat":
        return f"{value:.3f}" if value < 100 else f"{value:.3g}"
    return to_precision(value, spread)


def to_precision(value: float, spread: float) -> str:
    """`value`, to the digit that is third in its standard deviation `spread`."""
    if not (0 < spread < math.inf and math.isfinite(value)):
        return f"{value:.4g}"
    last = math.floor(math.log10(spread)) - 2
    if -6 <= last <= 3:
        return f"{value:.{max(0, -last)}f}"
    digits = math.floor(math.log10(abs(value))) - last if value else 0
    return f"{value:.{min(max(digits, 1), 15)}e}"
