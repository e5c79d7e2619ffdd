"""A simulator's predictions against its data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchmc._analysis import Prediction
from torchmc._diagnosis.series import Series
from torchmc._results.summary import printable
from torchmc._spaces.space import Values
from torchmc.plot._axes import BLUE, GREY, ORANGE, Axes, Figure, array, check_result, pyplot

_MAX_PANELS = 12
# A residual of more sds than this is marked.
_FAR_OFF = 3


def fit(
    prediction: Prediction,
    x: Any = None,
    *,
    level: float = 0.9,
    of: str = "replicates",
    axes: Axes | Sequence[Axes] | None = None,
) -> list[Axes]:
    """Plot the data over the median and the band that the posterior predicts.

    Each name of the data gets a panel, and so does each column of data `[N, columns]`.

    Args:
        prediction: From `predict`.
        x: `[N]`, such as the times; or a dict of them by name. By default the index.
        level: The probability inside the band.
        of: "replicates" for new data, whose band should hold that share of the dots. "outputs"
            for the simulator's curve, with the data where they have its name and shape.
        axes: One for each panel; a new figure by default.
    """
    check_result(prediction, "fit", Prediction)
    bands, observed = _arrays(prediction.band(level, of=of)), _arrays(prediction.observed)
    panels = []
    for name, band in bands.items():
        fits = name in observed and observed[name].shape == band.shape[1:]
        band = band if band.ndim > 1 else band[:, None]
        places = _places(x, name, band.shape[1])
        for index in np.ndindex(band.shape[2:]):
            column = (slice(None), *index)
            label = f"{name}[:, {', '.join(map(str, index))}]" if index else name
            dots = np.atleast_1d(observed[name])[column] if fits else None
            panels.append((label, places, band[(slice(None), *column)], dots))
    given = _panel_axes(axes, len(panels))
    for ax, (label, places, band, dots) in zip(given, panels, strict=True):
        order = np.argsort(places, kind="stable")
        low, median, high = band[:, order]
        shade: dict[str, Any] = {"color": BLUE, "alpha": 0.25, "label": f"{level:.0%} of {of}"}
        if len(places) > 1:
            ax.fill_between(places[order], low, high, linewidth=0, **shade)
        else:
            ax.vlines(places, low, high, linewidth=12, **shade)
        ax.plot(places[order], median, "-" if len(places) > 1 else "_", color=BLUE, label="median")
        if dots is not None:
            size = 4 if len(dots) < 200 else 1.5
            ax.plot(places, dots, "o", color="black", markersize=size, label="data")
        ax.set_ylabel(printable(label), parse_math=False)
    given[0].legend(loc="best")
    if isinstance(title := getattr(x, "name", None), str):
        given[-1].set_xlabel(printable(title), parse_math=False)
    return given


def fit_with_residuals(series: Series, figure: Figure) -> None:
    """One series of a run's own check: the data over their band, and the residuals below."""
    upper, lower = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    shown = np.isfinite(series.x) & np.isfinite(series.observed)
    by_row = shown.sum() < np.isfinite(series.observed).sum()  # as for a steady state's time
    x = np.arange(len(shown)) if by_row else series.x
    order = np.argsort(x, kind="stable")
    x, observed, expected, low, high, residual = (column[order] for column in (x, *series[4:]))
    if len(np.unique(x)) > 1:
        upper.fill_between(x, low, high, color=BLUE, alpha=0.25, linewidth=0)
        upper.plot(x, expected, color=BLUE)
    else:
        upper.vlines(x, low, high, color=BLUE, alpha=0.25, linewidth=12)
        upper.plot(x, expected, "_", color=BLUE, markersize=12)
    lower.axhspan(-2, 2, color=GREY, alpha=0.15, linewidth=0)
    far = abs(residual) > _FAR_OFF
    for rows, color, size in (~far, "black", 4 if len(x) < 200 else 1.5), (far, ORANGE, 4):
        upper.plot(x[rows], observed[rows], "o", color=color, markersize=size)
        lower.plot(x[rows], residual[rows], "o", color=color, markersize=size)
    # An observation that is left out by a huge noise must not flatten the rest.
    reach = 3 * np.nanmedian(high - low)
    least, most = np.nanmin([observed, expected]) - reach, np.nanmax([observed, expected]) + reach
    if least < most:
        upper.set_ylim(max(least, upper.get_ylim()[0]), min(most, upper.get_ylim()[1]))
    lower.set(xlabel="row" if by_row else series.x_label, ylabel="residual")


def _arrays(values: Values | None) -> dict[str, np.ndarray]:
    parts = values if isinstance(values, dict) else {"y": values}
    return {str(name): array(part) for name, part in parts.items() if part is not None}


def _places(x: Any, name: str, count: int) -> np.ndarray:
    given = x.get(name) if isinstance(x, Mapping) else x
    if given is None:
        return np.arange(count)
    places = np.atleast_1d(array(given) if hasattr(given, "detach") else np.asarray(given))
    if places.shape != (count,):
        raise ValueError(
            f"x has shape {list(places.shape)}, but {name!r} has {count} rows; pass one value for "
            "each, or a dict of them by name."
        )
    return places


def _panel_axes(axes: Any, count: int) -> list[Axes]:
    if axes is not None:
        given = list(np.ravel(axes))
        if len(given) != count:
            raise ValueError(f"This plot has {count} panels, and was given {len(given)} axes.")
        return given
    if count > _MAX_PANELS:
        raise ValueError(
            f"This plot would have {count:,} panels, one for each column, and a new figure takes "
            f"{_MAX_PANELS}. Pass as many `axes`, or draw from prediction.band()."
        )
    size = 6.4, 1.4 + 2.2 * count
    return list(pyplot.subplots(count, figsize=size, layout="constrained", squeeze=False)[1].flat)
