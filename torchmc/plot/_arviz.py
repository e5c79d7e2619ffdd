"""The standard plots, which ArviZ draws."""

from importlib import import_module
from typing import Any

from torchmc._results.chains import Chains
from torchmc._results.particles import Particles
from torchmc.plot._axes import check_draws, check_result


def trace(chains: Chains, **options: Any) -> Any:
    """Draw each parameter against the draw number, with `arviz.plot_trace`.

    Args:
        chains: The result of `sample` or `load`.
        **options: Passed to ArviZ, such as `var_names=["rate"]`.

    Returns:
        What ArviZ returns: an array of axes in 0.23, a `PlotCollection` in 1.x.
    """
    check_result(chains, "trace", Chains)
    return _hand_over("plot_trace", chains, options)


def pairs(result: Chains | Particles, **options: Any) -> Any:
    """Draw each parameter against each other one, with `arviz.plot_pair`.

    Args:
        result: Chains, or particles, which are resampled to equal weights first.
        **options: Passed to ArviZ, such as `var_names=["rate", "shape"]`.

    Returns:
        What ArviZ returns: axes in 0.23, a `PlotMatrix` in 1.x.
    """
    check_result(result, "pairs", Chains, Particles)
    return _hand_over("plot_pair", result, options)


def _hand_over(plot: str, result: Chains | Particles, options: dict[str, Any]) -> Any:
    if isinstance(result, Chains):
        check_draws(result)
    data = result.to_arviz()
    return getattr(import_module("arviz"), plot)(data, **options)
