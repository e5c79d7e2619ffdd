"""A view of many-dimensional draws in the plane of two coordinates."""

import torch
from scipy.cluster.vq import kmeans, vq
from torch import Tensor

from torchmc._results.chains import Chains
from torchmc._results.summary import flatten
from torchmc.plot._axes import GREY, Axes, Dims, array, check_draws, label_axes, read_dims
from torchmc.surrogates._points import spread

_MAX_DRAWS = 4000
_DRAWS = "draws"


def thinned(rows: Tensor) -> Tensor:
    """As many of `rows` as a scatter plot can show."""
    return rows[spread(len(rows), _MAX_DRAWS, rows.device)]


def pooled_positions(chains: Chains) -> Tensor:
    check_draws(chains)
    return chains._positions.flatten(0, 1)


class Plane:
    """Draws `[N, D]` in unconstrained space, of which the coordinates `dims` are shown."""

    def __init__(self, draws: Tensor, dims: Dims, chains: Chains | None = None) -> None:
        self.draws = thinned(draws).double()
        names = labels = [f"x[{i}]" for i in range(draws.shape[1])]
        if chains is not None:
            names, labels = _names(chains)
        self.dims = read_dims(dims, names)
        self.labels = [labels[i] for i in self.dims]
        self.shown = self.draws[:, self.dims]

    def scatter(self, ax: Axes) -> None:
        """Draw the draws and frame them, unless an earlier plot on these axes has."""
        if any(artist.get_gid() == _DRAWS for artist in ax.collections):
            return
        x, y = array(self.shown).T
        ax.scatter(x, y, s=5, color=GREY, alpha=0.3, linewidths=0, gid=_DRAWS)
        if ax.get_autoscale_on():
            ax.margins(0.08)
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
        label_axes(ax, self.labels)

    def lift(self, points: Tensor) -> Tensor:
        """`[K, 2]` to `[K, D]`, with the hidden coordinates at their linear prediction.

        A slice through their means would leave a correlated posterior at once.
        """
        mean, sd = self.shown.mean(0), self.shown.std(0, correction=0).clamp(min=1e-300)
        slopes = torch.linalg.pinv((self.shown - mean) / sd) @ (self.draws - self.draws.mean(0))
        lifted = self.draws.mean(0) + (points - mean) / sd @ slopes
        lifted[:, self.dims] = points
        return lifted

    def landmarks(self, count: int) -> Tensor:
        """Up to `count` draws, each at the middle of one cluster of them in the plane."""
        shown = self.shown / self.shown.std(0, correction=0).clamp(min=1e-100)
        middles, _ = kmeans(array(shown), min(count, len(shown)), seed=0)
        return self.draws[vq(middles, array(shown))[0].tolist()]


def _names(chains: Chains) -> tuple[list[str], list[str]]:
    """Each coordinate's name, and its label, which says if it is not the parameter itself."""
    samples = chains.samples
    first = (
        {k: v[:, :1] for k, v in samples.items()} if isinstance(samples, dict) else samples[:, :1]
    )
    names, values = flatten(first, 2)
    positions = chains._positions[:, :1].cpu().double()
    if values.shape != positions.shape:
        names = [f"coordinate {i}" for i in range(positions.shape[2])]
        return names, [f"unconstrained {name}" for name in names]
    same = (values == positions).flatten(0, 1).all(0).tolist()
    return names, [n if s else f"{n}, unconstrained" for n, s in zip(names, same, strict=True)]
