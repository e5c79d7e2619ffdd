"""How many chains, warm-up steps and draws a run makes."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from torchmc._core.checks import check_int
from torchmc._kernels.base import Kernel
from torchmc._mcmc.compiled import check_mode

_DEFAULT_SAMPLES = 1000
# Under a budget, a chain that cannot make this many steps is not worth its start.
_STEPS_WORTH_A_CHAIN = 10
# Chains are added to fill the workers only while each can still warm up and be judged.
_STEPS_WORTH_A_WORKER = 30


@dataclass(frozen=True)
class Request:
    """The caller's sizes, checked. None leaves the choice to the driver, or to a checkpoint."""

    num_samples: int | None
    num_warmup: int | None
    num_chains: int | None
    max_evaluations: int | None
    thin: int | None
    compile: bool | str

    def __post_init__(self) -> None:
        check_mode(self.compile)
        for name, value in self.given().items():
            minimum = 0 if name == "num_warmup" else 1
            object.__setattr__(self, name, check_int(name, value, minimum=minimum))

    def given(self) -> dict[str, Any]:
        """The sizes that the caller has fixed."""
        return {k: v for k, v in vars(self).items() if v is not None and k != "compile"}


@dataclass(frozen=True)
class Plan:
    """The sizes of a run. It ends at `num_samples` or `max_evaluations`, whichever comes first.

    Attributes:
        flexible: Whether the adapter may end warm-up before `num_warmup` steps.
        warmup_evaluations: The count of evaluations that warm-up may not pass.
    """

    num_chains: int
    num_warmup: int
    flexible: bool
    warmup_evaluations: int | None
    thin: int
    num_samples: int | None
    max_evaluations: int | None
    compile: bool | str

    def extended(self, request: Request) -> Self:
        """This plan with the end that `request` asks for, if it asks for one."""
        if request.num_samples is None and request.max_evaluations is None:
            return replace(self, compile=request.compile)
        return replace(
            self,
            num_samples=request.num_samples,
            max_evaluations=request.max_evaluations,
            compile=request.compile,
        )

    def most_draws(self, cost: int, spent: int = 0, made: int = 0) -> int:
        """How many draws per chain to expect in all, if `spent` evaluations bought `made`."""
        limits = [] if self.num_samples is None else [self.num_samples]
        if self.max_evaluations is not None:
            per_draw = self.num_chains * cost * self.thin
            limits.append(made + max(0, self.max_evaluations - spent) // per_draw)
        return min(limits)


def make_plan(request: Request, kernel: Kernel, dim: int, num_workers: int = 1) -> Plan:
    """Fill in what the caller left open, or refuse a budget that cannot buy one draw."""
    budget, thin, cost = request.max_evaluations, request.thin or 1, kernel._cost()
    num_chains = request.num_chains or kernel._suggest_chains(dim, budget)
    if request.num_chains is None:
        busy = math.ceil(num_chains / num_workers) * num_workers
        affordable = busy if budget is None else budget // (_STEPS_WORTH_A_WORKER * cost * thin)
        num_chains = max(num_chains, busy if busy <= affordable else min(num_workers, affordable))
    if budget is not None and request.num_chains is None:
        num_chains = max(1, min(num_chains, budget // (_STEPS_WORTH_A_CHAIN * cost * thin)))
    num_warmup = request.num_warmup
    if num_warmup is None:
        num_warmup = kernel._suggest_warmup(dim, num_chains, budget)
    flexible = request.num_warmup is None
    if budget is None:
        num_samples = request.num_samples or _DEFAULT_SAMPLES
        return Plan(
            num_chains, num_warmup, flexible, None, thin, num_samples, None, request.compile
        )

    per_draw = num_chains * cost * thin
    if budget < num_chains + per_draw:
        raise ValueError(
            f"max_evaluations={budget} is too small: starting {num_chains} chain(s) and making one "
            f"draw in each takes {num_chains + per_draw}. Raise it, or lower num_chains or thin."
        )
    for_warmup = budget - per_draw * (request.num_samples or 1)
    if flexible or for_warmup < num_chains * (1 + cost * num_warmup):
        for_warmup = min(budget // 2, budget - per_draw)
    return Plan(
        num_chains,
        num_warmup,
        flexible,
        for_warmup,
        thin,
        request.num_samples,
        budget,
        request.compile,
    )
