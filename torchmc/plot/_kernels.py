"""What a tuned kernel has learned, drawn over its draws."""

import math
from typing import Any

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor
from torch.distributions import Distribution

from torchmc._core.checks import as_float_tensor, check_int
from torchmc._core.linalg import cholesky
from torchmc._core.rng import seeded
from torchmc._core.state import State
from torchmc._kernels import AdaptiveMetropolis, Kameleon, KernelHMC, RandomWalk
from torchmc._results.chains import Chains
from torchmc.plot._axes import BLUE, GREY, ORANGE, Axes, Dims, array, check_result, one_axes
from torchmc.plot._plane import Plane, pooled_positions, thinned
from torchmc.surrogates import Surrogate

_ARROWS = 21
_SUBSTEPS = 8


def gradient_field(
    source: Chains | Surrogate, *, points: Any = None, dims: Dims = (0, 1), ax: Axes | None = None
) -> Axes:
    """Draw a surrogate's gradient as arrows over the draws.

    Arrows cross the contours at right angles on the page, and their length levels off for steep
    slopes. Hidden coordinates are set to their linear prediction from the two that are shown.

    Args:
        source: The result of a `KernelHMC` run, or a fitted surrogate.
        points: `[N, D]`, the draws to show with a surrogate.
        dims: Two unconstrained coordinates, by index or by name.
        ax: Where to draw; a new figure by default.

    Example:
        >>> ax = gradient_field(sample(toys.Banana()))
    """
    surrogate, points = _read(source, points, "gradient_field")
    plane = Plane(points, dims, source if isinstance(source, Chains) else None)
    ax = one_axes(ax)
    plane.scatter(ax)
    limits = np.array([ax.get_xlim(), ax.get_ylim()])
    ticks = [np.linspace(low, high, 2 * _ARROWS + 1)[1::2] for low, high in limits]
    grid = torch.cartesian_prod(*map(plane.draws.new_tensor, ticks))
    units_per_pixel = np.diff(limits)[:, 0] / ax.bbox.size
    slopes, typical = (
        array(surrogate.gradient(where)[:, plane.dims]) * units_per_pixel
        for where in (plane.lift(grid), plane.draws)
    )
    half = np.median(np.hypot(*typical.T)) or 1.0
    arrows = slopes / (np.hypot(*slopes.T)[:, None] + half)
    style: dict[str, Any] = {
        "color": BLUE,
        "alpha": 0.7,
        "width": 0.003,
        "pivot": "middle",
        "scale_units": "height",
    }
    ax.quiver(*array(grid).T, *arrows.T, scale=1.1 * _ARROWS, **style)
    return ax


def trajectories(
    chains: Chains,
    *,
    num_trajectories: int = 4,
    num_steps: int = 20,
    dims: Dims = (0, 1),
    seed: int | None = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw Hamiltonian trajectories on the learned gradient, each starting at a dot.

    They are simulated afresh with the tuned step size, and do not call the target. A smooth curve
    joins their leapfrog steps.

    Args:
        chains: The result of a `KernelHMC` run.
        num_trajectories: How many. Their starts are spread over the draws.
        num_steps: Leapfrog steps in each.
        dims: Two unconstrained coordinates, by index or by name.
        seed: Fixes the momenta.
        ax: Where to draw; a new figure by default.
    """
    check_result(chains, "trajectories", Chains)
    kernel = _kernel(chains, "trajectories", KernelHMC)
    _, points = _read(chains, None, "trajectories")
    plane = Plane(points, dims, chains)
    starts = plane.landmarks(check_int("num_trajectories", num_trajectories))
    with seeded(seed, starts.device), torch.no_grad():
        paths = kernel._trajectory(starts, check_int("num_steps", num_steps, minimum=2))
    steps, degree = np.arange(len(paths)), min(3, len(paths) - 1)
    curves = make_interp_spline(steps, array(paths[..., plane.dims]), degree, check_finite=False)
    x, y = np.moveaxis(curves(np.arange(_SUBSTEPS * steps[-1] + 1) / _SUBSTEPS), -1, 0)
    ax = one_axes(ax)
    plane.scatter(ax)
    ax.plot(x, y, color=ORANGE, linewidth=1.5)
    ax.scatter(x[0], y[0], s=35, color=ORANGE, edgecolors="white", zorder=3)
    return ax


def proposals(
    chains: Chains, *, num_proposals: int = 7, dims: Dims = (0, 1), ax: Axes | None = None
) -> Axes:
    """Draw the proposal at several draws, as an ellipse at one standard deviation.

    Args:
        chains: The result of a run with `Kameleon`, `AdaptiveMetropolis` or `RandomWalk`.
        num_proposals: How many. They are spread over the draws.
        dims: Two unconstrained coordinates, by index or by name.
        ax: Where to draw; a new figure by default.
    """
    check_result(chains, "proposals", Chains)
    kernel = _kernel(chains, "proposals", Kameleon, AdaptiveMetropolis, RandomWalk)
    plane = Plane(pooled_positions(chains), dims, chains)
    centers = plane.landmarks(check_int("num_proposals", num_proposals)).to(chains._positions)
    zero = centers.new_zeros(len(centers))
    covariance = _covariance(kernel.proposal(State(centers, zero, zero, zero + 1)))
    roots = cholesky(covariance[:, plane.dims][:, :, plane.dims].double())
    angles = torch.linspace(0, 2 * math.pi, 65).to(roots)
    centers = centers[:, plane.dims]
    rings = centers[..., None] + roots @ torch.stack([angles.cos(), angles.sin()])
    ax = one_axes(ax)
    plane.scatter(ax)
    ax.plot(*array(rings.permute(1, 2, 0)), color=ORANGE, linewidth=1.5)
    x, y = array(centers).T
    ax.scatter(x, y, s=12, color=ORANGE)
    return ax


def surrogate_fit(
    source: Chains | Surrogate, *, points: Any = None, values: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot a surrogate's log density against the true one, without calling the target.

    The surrogate is shifted by the median difference, since its constant means nothing. Errors
    well under 1 cost few rejections. For a noisy target the scatter includes the noise.

    Args:
        source: The result of a `KernelHMC` run, or a fitted surrogate.
        points: `[N, D]`, where to compare a surrogate.
        values: `[N]`, the true log density there.
        ax: Where to draw; a new figure by default.
    """
    surrogate, points = _read(source, points, "surrogate_fit")
    if isinstance(source, Chains):
        if values is not None:
            raise ValueError("Chains bring their own values; pass `values` only with a surrogate.")
        values = source.log_prob.flatten()
    elif values is None or (values := as_float_tensor("values", values)).shape != (len(points),):
        raise ValueError(f"Pass the true log density `values`, one per point: [{len(points)}].")
    true = array(thinned(values).double())
    fitted = array(surrogate.log_density(thinned(points).double()))
    finite = np.isfinite(true)
    if not finite.any():
        raise ValueError("values holds no finite log density, so there is nothing to compare.")
    true, fitted = true[finite], fitted[finite]
    fitted += np.median(true - fitted)
    ax = one_axes(ax)
    ax.scatter(true, fitted, s=8, color=BLUE, alpha=0.4, linewidths=0)
    ax.axline((true.max(), true.max()), slope=1, color=GREY, linewidth=1, zorder=0)
    ax.set(xlabel="true log density", ylabel="surrogate log density")
    error = f"root mean square error {np.sqrt(np.mean((true - fitted) ** 2)):.2g}"
    ax.text(0.03, 0.97, error, transform=ax.transAxes, va="top")
    return ax


def _covariance(proposal: Distribution) -> Tensor:
    dense = getattr(proposal, "covariance_matrix", None)
    return proposal.variance.diag_embed() if dense is None else dense


def _kernel(chains: Chains, plot: str, *kinds: type) -> Any:
    kernel = chains.kernel
    if kernel is None:
        raise ValueError(
            f"plot.{plot} needs the tuned kernel, which a loaded result does not have. Call "
            "sample(..., checkpoint=path, resume=True) to get the result with its kernel."
        )
    # KernelHMC builds on a random walk, but proposes momenta.
    if not isinstance(kernel, kinds) or (isinstance(kernel, KernelHMC) and KernelHMC not in kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"plot.{plot} needs a run of {wanted}, not {type(kernel).__name__}.")
    return kernel


def _read(source: Chains | Surrogate, points: Any, plot: str) -> tuple[Surrogate, Tensor]:
    """The surrogate to draw, and the draws `[N, D]` on its device."""
    check_result(source, plot, Chains, Surrogate)
    surrogate = _kernel(source, plot, KernelHMC).surrogate if isinstance(source, Chains) else source
    if not surrogate.fitted:
        raise ValueError("The surrogate has not been fitted; call fit, or allow a longer warm-up.")
    if isinstance(source, Chains):
        if points is not None:
            raise ValueError("Chains bring their own draws; pass `points` only with a surrogate.")
        return surrogate, pooled_positions(source)
    if points is None:
        raise ValueError(f"plot.{plot} needs `points` [N, D] to go with a surrogate.")
    points, dim = as_float_tensor("points", points), surrogate._dim
    if points.shape[-1:] != (dim,) or not points.numel() or not points.isfinite().all():
        raise ValueError(
            f"points has shape {list(points.shape)}; pass finite numbers of shape [N, {dim}]."
        )
    return surrogate, points.reshape(-1, dim).to(next(surrogate.buffers(), points).device)
