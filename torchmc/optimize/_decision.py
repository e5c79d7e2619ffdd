"""The decision that maximises expected utility over posterior draws."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmc._core.box import as_box
from torchmc._core.checks import as_float_tensor, unmasked
from torchmc._results.draws import read_weighted
from torchmc._spaces.space import by_name
from torchmc.optimize._listed import Listed
from torchmc.optimize._minimize import minimize
from torchmc.optimize._problem import Constraints
from torchmc.optimize._result import MESSAGES

_NUM_STARTS = 8
_NUM_BATCHES = 32
# Pairs of a decision and a draw that are evaluated at once.
_MAX_PAIRS = 2**20


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Decision(Listed):
    """The outcome of `decide`.

    Attributes:
        x: the best decision, `[n]`.
        expected_utility: its mean utility over the draws.
        error: the Monte Carlo standard error of that mean, from 32 consecutive batches of draws.
        converged: whether `x` meets the first-order conditions; always true among `choices`.
        status: as in `Optimum`.
        utilities: with `choices`, the expected utility of each, `[k]`.
    """

    x: Tensor
    expected_utility: Tensor
    error: Tensor
    converged: Tensor
    status: str
    utilities: Tensor | None

    def _listing(self) -> tuple[str, dict[str, Any]]:
        rows: dict[str, Any] = {
            "x": self.x,
            "expected_utility": f"{self.expected_utility:.6g} ± {self.error:.2g}",
        }
        if self.utilities is None:
            rows["status"] = f"{self.status}: {MESSAGES[self.status]}"
        else:
            rows["utilities"] = self.utilities
        return "Decision", rows


@torch.no_grad()
def decide(
    utility: Callable[[Tensor, Any], Tensor],
    *,
    draws: Any,
    log_weights: Any = None,
    choices: Any = None,
    init: Any = None,
    eq: Constraints = None,
    ineq: Constraints = None,
    bounds: Any = None,
    method: str | None = None,
) -> Decision:
    """Find the decision x that maximises `sum_i w_i * utility(x, draw_i)`.

    Give `choices` to pick from a list. Otherwise the search is by `minimize`, from `init` or from
    8 points spread over finite `bounds`.

    Args:
        utility: maps decisions `[B, 1, n]` and draws `[N, ...]` to `[B, N]`. Written with
            `x[..., 0]`, a formula for one decision and one draw broadcasts to that.
        draws: the result of `sample`, `smc` or another sampler, whose weights are used. Or a
            tensor or array `[N, ...]`, or a dict or data frame of them.
        log_weights: `[N]`, for plain draws that are not equally weighted.
        choices: the possible decisions, `[k, n]`, or `[k]` if each is one number.
        init: as in `minimize`.
        eq: as in `minimize`.
        ineq: as in `minimize`.
        bounds: as in `minimize`.
        method: as in `minimize`.

    Example:
        >>> loss = lambda x, theta: -((x[..., 0] - theta) ** 2)
        >>> decide(loss, draws=[1.0, 2.0, 6.0], init=[0.0]).x.round(decimals=6).tolist()
        [3.0]
    """
    values, weights = read_weighted(draws, log_weights)
    like = next((v for v in by_name(values).values() if v.is_floating_point()), weights)

    def table(x: Tensor) -> Tensor:
        out = torch.as_tensor(unmasked(utility(x[:, None], values)))
        if out.shape != (len(x), len(weights)):
            raise ValueError(
                f"utility returned shape {list(out.shape)} for decisions of shape "
                f"{list(x[:, None].shape)} and {len(weights)} draws; return "
                f"{[len(x), len(weights)]}, reading the decision as x[..., 0]."
            )
        return out if out.is_floating_point() else out.to(x.dtype)

    def expected(x: Tensor) -> Tensor:
        parts = [table(part) for part in x.split(max(1, _MAX_PAIRS // len(weights)))]
        return torch.cat([(part * weights).sum(1).to(part.dtype) for part in parts])

    utilities = None
    if choices is not None:
        if any(option is not None for option in (init, eq, ineq, bounds, method)):
            raise ValueError("choices excludes init, eq, ineq, bounds and method; drop those.")
        choices = torch.atleast_1d(as_float_tensor("choices", choices).to(like))
        if not choices.numel():
            raise ValueError("choices is empty; pass at least one decision.")
        choices = choices.reshape(len(choices), -1)
        utilities = expected(choices)
        if utilities.isnan().any():
            raise ValueError(
                f"utility is NaN for the choice {choices[utilities.isnan()][0].tolist()}."
            )
        x, status = choices[utilities.argmax()], "converged"
    else:
        if init is None and bounds is not None:
            bounds = as_box(bounds, finite=True)
        starts = _starts(init, bounds).to(like)
        best = minimize(
            lambda x: -expected(x), starts, eq=eq, ineq=ineq, bounds=bounds, method=method
        ).best()
        x, status = best.x, str(best.status)

    outcomes = table(x[None])[0].double()
    mean = outcomes @ weights
    # Consecutive batches allow for the correlation between the draws of a chain.
    batches = (weights * (outcomes - mean)).tensor_split(min(_NUM_BATCHES, len(weights)))
    error = (
        torch.stack([batch.sum() for batch in batches]).square().sum()
        / (len(batches) - 1)
        * len(batches)
    ).sqrt()
    return Decision(
        x=x,
        expected_utility=mean.to(x),
        error=error.to(x),
        converged=torch.tensor(status == "converged", device=x.device),
        status=status,
        utilities=utilities,
    )


def _starts(init: Any, box: Any) -> Tensor:
    if init is not None:
        return as_float_tensor("init", init)
    if box is None:
        raise ValueError("The decisions are unknown; pass choices, init or finite bounds.")
    grid = torch.quasirandom.SobolEngine(len(box.lower)).draw(_NUM_STARTS)
    return box.from_unit(grid + 0.5 / _NUM_STARTS)
