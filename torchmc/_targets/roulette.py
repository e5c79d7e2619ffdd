"""Unbiased estimates of infinite series, and targets whose estimates can be negative."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchmc._core.checks import as_float_tensor, check_fraction, check_int
from torchmc._core.state import where_rows
from torchmc._spaces.space import Prior, Space, Values
from torchmc._targets.density import SIGN
from torchmc._targets.target import Target


def russian_roulette(
    term: Callable[[int], Any], *, survival: float = 0.7, min_terms: int = 1
) -> Tensor:
    """Estimate `term(0) + term(1) + ...` without bias, from finitely many terms.

    After the first `min_terms`, each further term is reached with probability `survival`, and is
    divided by the probability of having been reached. The variance is finite if the terms shrink
    faster than `sqrt(survival) ** j`.

    Args:
        term: From `j` to a number, or to a tensor whose rows are separate series, each cut at its
            own point. It is called with 0, 1, 2, ... in order, and may be an unbiased estimate.
        survival: Higher values cost more terms, `survival / (1 - survival)` on average.
        min_terms: How many terms are always summed.

    Returns:
        A tensor of the shape of one term. It can be negative even if the series is not.

    Example:
        >>> x = torch.tensor([0.5, -1.0])
        >>> exp_x = russian_roulette(lambda j: x**j / math.gamma(j + 1), min_terms=3)
    """
    survival, min_terms = check_fraction("survival", survival), check_int("min_terms", min_terms)
    total = as_float_tensor("term(0)", term(0)).clone()
    # The cuts are drawn on the host, which has to know when to stop.
    extra = torch.empty(total.shape[:1], device="cpu").geometric_(1 - survival) - 1
    count, extra = min_terms + int(extra.max()), extra.to(total.device)
    for j in range(1, count):
        depth = max(0, j + 1 - min_terms)
        longer = total + as_float_tensor(f"term({j})", term(j)).to(total) / survival**depth
        total = where_rows(extra >= depth, longer, total) if total.ndim else longer
    return total


class SignedTarget(Target):
    """A likelihood whose unbiased estimate can be negative, as after `russian_roulette`.

    The chains follow the estimate's absolute value, and record the sign of the estimate that each
    draw kept in `chains.signs`. `chains.expectation` and `chains.summary` correct for it:
    `E[h] = sum(sign * h) / sum(sign)`. The raw draws are not from the posterior.

    Args:
        estimate: From constrained values `[C, ...]` to the estimates `[C]` of the likelihood
            itself, not of its log. If these could underflow, return the pair `(sign, log_abs)`.
        prior: A `Distribution` or a dict of them.

    Example:
        >>> target = SignedTarget(lambda x: 1 + 0.5 * x * torch.randn_like(x), Normal(0.0, 1.0))
        >>> mean = sample(target).expectation()
    """

    def __init__(self, estimate: Callable[[Any], Any], prior: Prior | None = None) -> None:
        super().__init__(estimate, prior, noisy=True)

    def _likelihood(
        self, space: Space, values: Values, inside: Tensor
    ) -> tuple[Tensor, Mapping[str, Tensor], int]:
        estimate: Any
        estimate, _, count = super()._likelihood(space, values, inside)
        if isinstance(estimate, Tensor):
            estimate = estimate, estimate.abs().log()
        pair = isinstance(estimate, tuple) and len(estimate) == 2
        if not (pair and all(getattr(part, "shape", None) == inside.shape for part in estimate)):
            raise ValueError(
                f"The estimate for {len(inside)} points must be a tensor of shape [{len(inside)}], "
                "or a pair (sign, log_abs) of them."
            )
        sign, log_abs = estimate
        return log_abs, {SIGN: torch.where(sign < 0, -1.0, 1.0).to(space.dtype)}, count
