"""How a run got to its target: warm-up, the temperatures of SMC, and the error of `infer`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchmc._results.chains import Chains
from torchmc._results.particles import Particles
from torchmc._results.posterior import Posterior
from torchmc.plot._axes import BLUE, ORANGE, Axes, array, check_result, two_axes

_MAX_BINS = 50


def warmup(chains: Chains, *, axes: Sequence[Axes] | None = None) -> tuple[Axes, Axes]:
    """Plot the chains' log densities and the acceptance rate through warm-up.

    Warm-up was long enough to find the posterior if the lines settle in the band, which holds 90%
    of the later draws. Far below the band the scale turns logarithmic.

    Args:
        chains: The result of `sample` or `load`.
        axes: Two axes to draw on; a new figure by default.
    """
    check_result(chains, "warmup", Chains)
    course = {name: array(column) for name, column in chains._warmup.items()}
    if not len(course["step"]):
        raise ValueError("This run had no warm-up.")
    upper, lower = two_axes(axes)
    later = array(chains.log_prob)
    settled = later if later.size else course["log_prob"][:, -(1 + len(course["step"]) // 4) :]
    low, middle, high = np.quantile(settled, [0.05, 0.5, 0.95])
    upper.plot(course["evaluations"], course["log_prob"].T, color=BLUE, linewidth=0.7, alpha=0.5)
    width = 2 * (high - low) or 1.0
    if course["log_prob"].min() < low - 10 * width:
        upper.set_yscale(
            "function",
            functions=(
                lambda y: np.arcsinh((y - middle) / width),
                lambda y: middle + width * np.sinh(y),
            ),
        )
        decades = np.log10((middle - course["log_prob"].min()) / width)
        depths = width * 10 ** np.linspace(0.7, decades, 2 + int(min(decades, 2)))
        ticks = [_rounded(middle, width / 2), *(_rounded(middle - d, d) for d in depths)]
        upper.set_yticks(ticks, [f"{tick:.9g}" for tick in ticks])

    # One step of a few chains gives too coarse a rate to read.
    steps = np.diff(course["step"], prepend=0)
    bins = np.array_split(np.arange(len(steps)), min(len(steps), _MAX_BINS))
    rates = [np.average(course["acceptance"][rows], weights=steps[rows]) for rows in bins]
    edges = [0, *(course["evaluations"][rows[-1]] for rows in bins)]
    lower.stairs(rates, edges, baseline=None, color=BLUE, linewidth=1.5)
    if later.size:
        upper.axhspan(low, high, color=ORANGE, alpha=0.2, linewidth=0, label="after warm-up")
        lower.axhline(array(chains.accepted).mean(), color=ORANGE, linestyle="--")
        upper.legend(loc="lower right")
    upper.set_ylabel("log density")
    lower.set(xlabel="evaluations", ylabel="acceptance rate", ylim=(0, 1.02))
    return upper, lower


def _rounded(value: float, scale: float) -> float:
    """`value` to the leading digit of `scale`."""
    return round(float(value), -int(np.floor(np.log10(scale)))) + 0.0


def temperatures(particles: Particles, *, axes: Sequence[Axes] | None = None) -> tuple[Axes, Axes]:
    """Plot the power on the likelihood and the moves' acceptance rate at each stage of SMC.

    A stretch where the power hardly rises marks a sharp change in the tempered target. `smc2` adds
    observations instead, so for it the upper plot is the ESS before resampling.

    Args:
        particles: The result of `smc`, `smc2` or `load`.
        axes: Two axes to draw on; a new figure by default.
    """
    check_result(particles, "temperatures", Particles)
    path = {name: array(column) for name, column in particles.path.items()}
    if "acceptance" not in path:
        raise ValueError("plot.temperatures needs a result of smc or smc2 with at least one stage.")
    upper, lower = two_axes(axes)
    style: dict[str, Any] = {"color": BLUE, "marker": "o", "markersize": 4}
    if "beta" in path:
        stages, label = np.arange(1, len(path["beta"]) + 1), "stage"
        upper.semilogy(stages, path["beta"], **style)
        upper.set_ylabel("power on the likelihood")
    else:
        stages, label = path["num_observations"], "observations"
        upper.plot(stages, path["ess"], **style)
        upper.set(ylabel="ESS", ylim=(0, None))
    moved = path["num_moves"] > 0
    lower.plot(stages[moved], path["acceptance"][moved], **style)
    lower.set(xlabel=label, ylabel="acceptance rate", ylim=(0, 1.05))
    lower.locator_params(axis="x", integer=True)
    return upper, lower


def convergence(posterior: Posterior, *, axes: Sequence[Axes] | None = None) -> tuple[Axes, Axes]:
    """Plot the measured error and the log evidence against the evaluations spent.

    Each dot is a look at a check, and the first comes after the search for modes. The error jumps
    where a new surrogate's check begins. The band is the final evidence, within two errors.

    Args:
        posterior: The result of `infer` or `load`.
        axes: Two axes to draw on; a new figure by default.
    """
    check_result(posterior, "convergence", Posterior)
    if not posterior.path:
        raise ValueError("This run ended before its first check, so no error was measured.")
    earlier = posterior.path["num_evaluations"] < posterior.num_evaluations
    spent, errors, evidence = (
        np.append(array(posterior.path[name][earlier]), getattr(posterior, name))
        for name in ("num_evaluations", "error", "log_evidence")
    )
    upper, lower = two_axes(axes)
    style: dict[str, Any] = {"color": BLUE, "marker": "o", "markersize": 4}
    upper.semilogy(spent, errors, **style)
    tolerance = posterior._contents["result"]["tolerance"]
    upper.axhline(tolerance, color=ORANGE, linestyle="--", label=f"tolerance {tolerance:g}")
    upper.set(ylabel="error in a probability", ylim=(min(tolerance, errors.min()) / 2, 1.3))
    upper.yaxis.set_major_formatter("{x:g}")
    upper.legend(loc="best")
    lower.plot(spent, evidence, **style)
    value, reach = posterior.log_evidence, 2 * posterior.log_evidence_error
    if np.isfinite(value + reach):
        lower.axhspan(value - reach, value + reach, color=ORANGE, alpha=0.2, linewidth=0)
        # A first surrogate can be off by thousands, which would flatten all that follows.
        shown = max(3 * reach, min(1.2 * np.nanmax(abs(evidence - value)), 20 * reach))
        lower.set_ylim(value - shown, value + shown)
    lower.set(xlabel="evaluations", ylabel="log evidence", xlim=(0, 1.04 * max(spent[-1], 1)))
    lower.ticklabel_format(axis="y", useOffset=False)
    return upper, lower
