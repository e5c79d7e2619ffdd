"""Convergence diagnostics for draws `[chain, draw, ...]`, computed by arviz-stats.

Each function takes a tensor, an array or a dict of them, such as `chains.samples`, and returns
one float64 value per parameter entry in the same structure. The value is NaN for an entry that
never changes or is not finite, and when the chains are too short to tell.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._core.checks import as_float_tensor, check_choice

__all__ = ["ess", "mcse", "rhat"]

_MIN_DRAWS = 4
# In shorter chains arviz sums few autocorrelations or none, and can report more than all draws.
_SHORT = 20


def ess(draws: Any, *, kind: str = "bulk") -> Any:
    """The effective sample size of all chains together.

    Args:
        draws: `[chain, draw, ...]`, or a dict of them.
        kind: "bulk" for the rank-normalised draws, "tail" for the 5% and 95% quantiles, or "mean".

    Example:
        >>> ess(torch.randn(4, 1000, 2)).shape
        torch.Size([2])
    """
    check_choice("kind", kind, ("bulk", "tail", "mean"))
    return _apply("ess", draws, method=kind, prob=(0.05, 0.95) if kind == "tail" else None)


def rhat(draws: Any) -> Any:
    """Rank-normalised split R-hat: near 1 if the chains agree in location and in spread.

    A single chain is compared with itself, half against half.

    Args:
        draws: `[chain, draw, ...]`, or a dict of them.
    """
    return _apply("rhat", draws, method="rank")


def mcse(draws: Any) -> Any:
    """The Monte Carlo standard error of the mean, `sd / sqrt(ess(kind="mean"))`.

    Args:
        draws: `[chain, draw, ...]`, or a dict of them.
    """
    return _apply("mcse", draws, method="mean")


def _apply(statistic: str, draws: Any, **options: Any) -> Tensor | dict[str, Any]:
    if isinstance(draws, Mapping):
        return {name: _apply(statistic, part, **options) for name, part in draws.items()}
    if hasattr(draws, "samples") and hasattr(draws, "summary"):
        raise TypeError(
            f"draws is a {type(draws).__name__} object; pass the draws of a run, as in "
            f"{statistic}(chains.samples), or call its summary()."
        )
    draws = as_float_tensor("draws", draws)
    if draws.ndim < 2:
        raise ValueError(
            f"draws has shape {list(draws.shape)}; expected [chain, draw, ...]. For one chain, "
            "pass draws[None]."
        )
    values = draws.cpu().double().reshape(*draws.shape[:2], draws.shape[2:].numel()).numpy()
    if statistic == "rhat" and len(values) == 1:
        values = np.concatenate(np.split(values[:, values.shape[1] % 2 :], 2, axis=1))
    result = np.full(values.shape[2], np.nan)
    if len(values) and values.shape[1] >= _MIN_DRAWS:
        # Importing it takes over a second, which a run that needs no diagnosis should not pay.
        from arviz_stats.base import array_stats

        usable = np.isfinite(values).all((0, 1)) & (values != values[0, 0]).any((0, 1))
        if usable.any():
            with np.errstate(all="ignore"):
                compute = getattr(array_stats, statistic)
                result[usable] = compute(values[..., usable], chain_axis=0, draw_axis=1, **options)
                if values.shape[1] < _SHORT and statistic == "ess":
                    result = np.minimum(result, _size_by_chain_means(values))
                elif values.shape[1] < _SHORT and statistic == "mcse":
                    least = values.std((0, 1), ddof=1) / np.sqrt(_size_by_chain_means(values))
                    result = np.maximum(result, least)
    return torch.from_numpy(result).reshape(draws.shape[2:]).to(draws.device)


def _size_by_chain_means(values: np.ndarray) -> np.ndarray:
    """The ESS that the scatter of the chains' means shows, and at most the number of draws."""
    num_chains, num_draws, _ = values.shape
    worth = values.var((0, 1)) / values.mean(1).var(0)
    return num_chains * np.fmin(worth, num_draws)
