"""The corner plot of weighted draws."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter

from torchmc._core.checks import as_float_tensor
from torchmc._results.chains import Chains
from torchmc._results.derived import beside
from torchmc._results.particles import Particles
from torchmc._results.summary import flatten, printable
from torchmc._spaces.space import UNNAMED, by_name
from torchmc.plot._axes import BLUE, GREEN, ORANGE, Axes, array, check_draws, check_result, pyplot

_MAX_ENTRIES = 12
_MASSES = 0.95, 0.68
_CELLS = 96
# The mass left outside the frame at each end, so that a far tail does not squeeze the rest.
_TAIL = 0.001
_MAX_LABELS = 6


def corner(
    result: Chains | Particles,
    var_names: str | Sequence[str] | None = None,
    *,
    truth: Any = None,
    log: Sequence[str] = (),
    color: Any = BLUE,
    axes: Any = None,
) -> np.ndarray:
    """Draw each parameter's histogram, and the regions that hold 68% and 95% of each pair.

    Draws count by their weights. The modes of a `Posterior` are marked, with their shares.

    Args:
        result: From `infer`, `sample`, `smc`, `reweight` or `load`.
        var_names: Parameters, derived quantities or entries such as "w[0]"; by default all
            parameters. They may have 12 entries.
        truth: Values to mark with lines, in the form of `init`. A dict may leave some out.
        log: Entries to draw as their log10, such as rates that span decades.
        color: Of the histograms and regions.
        axes: `[K, K]` to draw on, such as those of another result's plot; a new figure by default.

    Returns:
        The axes `[K, K]`, of which those above the diagonal are hidden.
    """
    check_result(result, "corner", Chains, Particles)
    labels, values, weights = _table(result, var_names)
    count = len(labels)
    if axes is None:
        side = min(1.0 + 1.7 * max(count, 2), 14)
        _, axes = pyplot.subplots(count, count, figsize=(side, side), layout="constrained")
    axes = np.atleast_2d(np.asarray(axes, dtype=object))
    if axes.shape != (count, count):
        raise ValueError(f"axes has shape {list(axes.shape)}; this plot needs [{count}, {count}].")
    marks = _point(result, truth, labels, values)
    modes = getattr(result, "modes", [])
    peaks = [(mode.share, _point(result, mode.point, labels, values)) for mode in modes]
    for name in dict.fromkeys([log] if isinstance(log, str) else log):
        if name not in labels or not (values[:, labels.index(name)] > 0).all():
            raise ValueError(f"log has {name!r}; it takes the positive entries among {labels}.")
        for table in values, marks, *(peak for _, peak in peaks):
            table[..., labels.index(name)] = np.log10(table[..., labels.index(name)])
        labels[labels.index(name)] = f"log10 {name}"
    frames = [_frame(column, weights) for column in values.T]
    shown = [
        _joined(frame, [marks[i], *(peak[i] for _, peak in peaks)], axes[i, i])
        for i, frame in enumerate(frames)
    ]
    for row, column in np.ndindex(count, count):
        ax = axes[row, column]
        if column > row:
            ax.set_visible(False)
            continue
        if column == row:
            _histogram(ax, values[:, row], weights, frames[row], color)
        else:
            _regions(ax, values[:, [column, row]], weights, [frames[column], frames[row]], color)
            ax.set_ylim(shown[row])
            ax.locator_params(axis="y", nbins=4, prune="both")
            if np.isfinite(marks[row]):
                ax.axhline(marks[row], color=GREEN, linewidth=1)
        if np.isfinite(marks[column]):
            ax.axvline(marks[column], color=GREEN, linewidth=1)
        ax.set_xlim(shown[column])
        ax.locator_params(axis="x", nbins=4, prune="both")
        ax.tick_params(labelbottom=row == count - 1, labelleft=column == 0, labelsize="small")
        ax.xaxis.get_offset_text().set_visible(row == count - 1)
        ax.yaxis.get_offset_text().set_visible(column == 0)
        if row == count - 1:
            ax.tick_params(axis="x", labelrotation=45)
            ax.set_xlabel(printable(labels[column]), parse_math=False)
        if column == 0 < row:
            ax.set_ylabel(printable(labels[row]), parse_math=False)
    if len(peaks) > 1:
        _mark_modes(axes, peaks, np.ptp(shown, axis=1))
    axes[0, 0].figure.align_labels(list(axes.flat))
    return axes


def _table(result: Chains | Particles, var_names: Any) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The chosen entries' labels, their draws `[N, K]`, and weights `[N]` that sum to 1."""
    if isinstance(result, Chains):
        check_draws(result)
    lead, parts = result.log_prob.ndim, beside(result._unrolled(), result.derived)
    weights = array(result._shares() if isinstance(result, Chains) else result.weights).ravel()
    everything, values = flatten(parts, lead)
    groups = {label: [label] for label in everything}
    groups |= {name: flatten({name: part[:1]}, lead)[0] for name, part in parts.items()}
    names = [var_names] if isinstance(var_names, str) else var_names
    names = list(by_name(result.samples) if names is None else names)
    if unknown := [name for name in names if name not in groups]:
        raise ValueError(f"var_names has {unknown}; choose among {list(parts)}, or their entries.")
    labels = list(dict.fromkeys(label for name in names for label in groups[name]))
    if not 0 < len(labels) <= _MAX_ENTRIES:
        raise ValueError(
            f"A corner plot takes 1 to {_MAX_ENTRIES} entries, not {len(labels):,}; choose some, "
            f"as in var_names={everything[:3]}."
        )
    table = array(values).reshape(len(weights), -1)[:, [everything.index(k) for k in labels]]
    kept = (weights != 0) & np.isfinite(table).all(1)
    if not kept.any():
        raise ValueError(f"No draw has finite values of all of {labels}.")
    return labels, table[kept], weights[kept] / weights[kept].sum()


def _point(result: Any, point: Any, labels: list[str], values: np.ndarray) -> np.ndarray:
    """`[K]`, NaN where `point` has no such entry; an angle lies in the turn that is drawn."""
    if point is None:
        return np.full(len(labels), np.nan)
    given = dict(point) if hasattr(point, "keys") else {UNNAMED: point}
    found = _entries({name: as_float_tensor("truth", value) for name, value in given.items()})
    parts = beside(result.samples, result.derived)
    known = flatten({name: part[:1] for name, part in parts.items()}, result.log_prob.ndim)[0]
    if unknown := [label for label in found if label not in known]:
        raise ValueError(f"truth has the entries {unknown[:6]}; the result has {known[:12]}.")
    turns = _entries({name: high - low for name, (low, high) in result._periods.items()})
    marks, turn = (np.array([part.get(k, np.nan) for k in labels]) for part in (found, turns))
    return marks - np.nan_to_num(turn * np.round((marks - np.median(values, 0)) / turn))


def _entries(parts: Mapping[str, Any]) -> dict[str, float]:
    if not parts:
        return {}
    labels, values = flatten(dict(parts), 0)
    return dict(zip(labels, values.tolist(), strict=True))


def _quantiles(values: np.ndarray, weights: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    return np.quantile(values, levels, weights=abs(weights), method="inverted_cdf")


def _frame(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    low, high = _quantiles(values, weights, [_TAIL, 1 - _TAIL])
    if low == high or (values == values.round()).all():
        return low - 0.5, high + 0.5
    margin = 0.08 * (high - low)
    return max(low - margin, values.min()), min(high + margin, values.max())


def _joined(frame: tuple[float, float], marks: list[float], ax: Axes) -> tuple[float, float]:
    """The limits that show the draws, the marks, and what an earlier plot has drawn."""
    margin = 0.04 * (frame[1] - frame[0])
    ends = [*frame, *(ax.get_xlim() if ax.patches else ())]
    ends += [mark + side for mark in marks for side in (-margin, margin)]
    return np.nanmin(ends), np.nanmax(ends)


def _histogram(
    ax: Axes, values: np.ndarray, weights: np.ndarray, frame: tuple[float, float], color: Any
) -> None:
    # Narrow modes far apart need more bins than the size of the sample would call for.
    count = np.clip(2.5 * np.square(weights).sum() ** (-1 / 3), 10, 40)
    count = int(min(max(count, 2 * (frame[1] - frame[0]) / _scale(values, weights, frame)), 200))
    if (values == values.round()).all() and frame[1] - frame[0] <= 200:
        count = round(frame[1] - frame[0])
    masses, edges = np.histogram(values, count, frame, weights=weights)
    ax.stairs(masses / np.diff(edges), edges, fill=True, color=color, alpha=0.25, linewidth=0)
    ax.stairs(masses / np.diff(edges), edges, color=color, linewidth=1.2)
    ax.set_yticks([])


def _scale(values: np.ndarray, weights: np.ndarray, frame: tuple[float, float]) -> float:
    """About the sd within a mode: from the typical gap between deciles, which ignores voids."""
    gaps = np.diff(_quantiles(values, weights, np.linspace(0.05, 0.95, 10).tolist()))
    return max(np.median(gaps) / 0.29, (frame[1] - frame[0]) / 1000)


def _regions(
    ax: Axes, pair: np.ndarray, weights: np.ndarray, frames: list[tuple[float, float]], color: Any
) -> None:
    masses, *edges = np.histogram2d(pair[:, 0], pair[:, 1], _CELLS, frames, weights=weights)
    scales = [_scale(x, weights, frame) for x, frame in zip(pair.T, frames, strict=True)]
    # Scott's rule, narrowed to the width across a ridge. Reflection keeps the mass at a bound.
    covariance = np.cov(pair.T, aweights=abs(weights), ddof=0)
    across = np.sqrt(max(1 - covariance[0, 1] ** 2 / (covariance.diagonal().prod() or 1.0), 0.0))
    width = across * np.square(weights).sum() ** (1 / 6)
    cells = [max(width * s / (e[1] - e[0]), 0.7) for s, e in zip(scales, edges, strict=True)]
    density = gaussian_filter(masses, cells, mode="reflect")
    # A level is set by the draws above it, so that smoothing does not widen the region.
    order = np.argsort(-density, axis=None)
    held = np.maximum.accumulate(masses.ravel()[order].cumsum())
    levels = density.ravel()[order[np.searchsorted(held, _MASSES).clip(max=len(order) - 1)]]
    levels = np.unique([*levels * (1 - 1e-9), 2 * density.max()])
    x, y = (np.r_[e[0], (e[1:] + e[:-1]) / 2, e[-1]] for e in edges)
    shades = [(color, alpha) for alpha in (0.25, 0.6)]
    ax.contourf(x, y, np.pad(density.T, 1, mode="edge"), levels, colors=shades[3 - len(levels) :])


def _mark_modes(axes: np.ndarray, peaks: list[tuple[float, np.ndarray]], spans: np.ndarray) -> None:
    """A cross on each, and its share in the panel that shows the modes furthest apart."""
    points = np.array([peak for _, peak in peaks])
    apart = np.argsort(-np.nan_to_num(points.std(0) / spans), kind="stable")[:2]
    for column, row in list(combinations(range(len(axes)), 2)) or [(0, 0)]:
        ax, heights = axes[row, column], points[:, row] if row else np.zeros(len(points))
        ax.plot(points[:, column], heights, "+", color=ORANGE, markersize=7, clip_on=False)
        for rank, (share, _) in enumerate(peaks[:_MAX_LABELS] if {row, column} == {*apart} else []):
            text = f"{share:.0%}" if share >= 0.01 else f"{share:.1%}"
            place = points[rank, column], heights[rank]
            # Towards the middle of the panel, where there is room.
            middle = np.mean([ax.get_xlim(), ax.get_ylim()], 1)
            offset = np.where(place > middle, -14, 14)
            style = {"color": ORANGE, "size": "small", "ha": "center", "va": "center"}
            ax.annotate(text, place, offset, textcoords="offset points", **style)
