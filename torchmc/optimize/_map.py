"""The mode of a posterior."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmc._core.checks import check_int, check_positive, warn_caller
from torchmc._core.rng import seeded
from torchmc._engine.model import Model, model_of, searchable_space
from torchmc._infer.summit import Summit, find_summit
from torchmc._mcmc.start import start_at, start_from_prior
from torchmc._results import SamplingWarning
from torchmc._results.border import mode_warnings
from torchmc._run import Budget
from torchmc._spaces.precision import coarse_priors
from torchmc._spaces.space import Space
from torchmc._targets.density import Density
from torchmc._targets.target import Target, as_target
from torchmc.optimize._circles import descend_in
from torchmc.optimize._minimize import find_minimum
from torchmc.optimize._result import Multipliers, Optimum

# A gain of this many nats is a seventieth of a posterior sd, and clear of most solvers' noise.
_SMALLEST_GAIN = 1e-4
# Without a budget, the calls that the search may make, and the gain that it leaves to `minimize`.
_SEARCH_CALLS, _ROUGH_GAIN = 30_000, 0.1
# Where there can be no search, the draws from the prior to start from.
_NUM_STARTS = 8


@torch.no_grad()
def find_map(
    target: Any,
    *,
    init: Any = None,
    num_starts: int | None = None,
    method: str | None = None,
    tolerance: float | None = None,
    max_iterations: int | None = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    seed: int | None = None,
) -> Optimum:
    """Find the maximum a posteriori point: the mode of `prior * likelihood`.

    The search runs in unconstrained space, but leaves out the Jacobian that samplers add, so the
    mode is that of the parameters as the model states them. A mode on the edge of the support is
    approached from inside. Targets without a gradient are differentiated numerically. Line
    searches begin with short steps, which grow as they succeed.

    Given a proper prior over at most 64 parameters, it first searches for every mode as `infer`
    does, and starts from the highest. For a costly target pass `max_evaluations`: the search's own
    optimiser then climbs to the top, on the target's workers and through its archive.

    Args:
        target: anything that `sample` takes, unless it is noisy or has discrete parameters.
        init: one start, in constrained space. It is needed if there is no prior.
        num_starts: how many starts to take in place of the search: `init`, and draws from the
            prior. By default 1 with `init`, and 8 where there can be no search.
        method: as in `minimize`.
        tolerance: as in `minimize`. With a budget, the gain in log density that is too small to
            seek; by default 1e-4.
        max_iterations: as in `minimize`.
        max_evaluations: a limit on calls of the target that is never passed. It takes the place
            of `num_starts`, `method` and `max_iterations`.
        max_seconds: a time limit, which chooses the same search. The calls under way are awaited.
        seed: makes the starts repeatable, and leaves the global random state alone.

    Returns:
        The best start's `Optimum`. Its `x` has the form of the parameters, so it can be the `init`
        of `sample`, and its `value` is the negative log of `prior * likelihood`.

    Warns:
        SamplingWarning: if a black box or a simulator fails right beside the mode, or if the
            density of a hierarchy is highest where its members have no spread.

    Example:
        >>> prior = {"rate": torch.distributions.Gamma(3.0, 2.0)}
        >>> round(find_map(prior, seed=0).x["rate"].item(), 3)
        1.0
    """
    target = as_target(target)
    if target.noisy:
        raise ValueError(
            "The target is noisy, so an optimiser would chase its luckiest estimate. Draw from it "
            "with sample, and summarise the draws."
        )
    if max_evaluations is not None or max_seconds is not None:
        if (num_starts, method, max_iterations) != (None, None, None):
            raise ValueError(
                "With max_evaluations or max_seconds, find_map chooses its own starts and steps. "
                "Leave out num_starts, method and max_iterations."
            )
        best = _within_budget(target, init, Budget(max_evaluations, max_seconds), tolerance, seed)
    else:
        options = {"method": method, "tolerance": tolerance, "max_iterations": max_iterations}
        best = _from_starts(target, init, num_starts, seed, options)
    for message in mode_warnings(target, best.x):
        warn_caller(message, SamplingWarning)
    return best


def _from_starts(
    target: Target, init: Any, num_starts: int | None, seed: int | None, options: dict[str, Any]
) -> Optimum:
    space = target._space(init)
    discrete = [name for name, site in space.sites.items() if site.discrete]
    if discrete:
        raise ValueError(f"{discrete[0]!r} is discrete, and find_map needs continuous parameters.")
    searches = init is None and num_starts is None
    if num_starts is None:
        num_starts = _NUM_STARTS if searches else 1
    num_starts = check_int("num_starts", num_starts)
    density = Density(target, space, jacobian=False)
    for message in coarse_priors(space.stated):
        warn_caller(message)

    def objective(position: Tensor) -> Tensor:
        terms = density._terms(position)
        return torch.where(
            terms.log_prior.isfinite(), -terms.log_prior - terms.log_likelihood, torch.inf
        )

    with seeded(seed, space.device), ExitStack() as running:
        starts, searched = [], 0
        if searches and (model := _searchable(target, space)) is not None:
            summit = find_summit(model, None, Budget(_SEARCH_CALLS, None), _ROUGH_GAIN)
            if summit.collapsed:
                return _as_optimum(summit, space, in_time=True)
            starts, num_starts, searched = [summit.position[None]], 1, summit.num_evaluations
        running.enter_context(target._running())
        if init is not None:
            starts.append(start_at(density, space.read("init", init), grad=False).position)
        if len(starts) < num_starts:
            drawn = start_from_prior(density, num_starts - len(starts), grad=False).position
            if len(drawn) > 1:
                # Every draw of a vague prior can lie so far out that the density is flat there.
                drawn[0] = 0
            starts.append(drawn)
        descend = partial(
            find_minimum,
            objective,
            **options,
            autograd=target._differentiable,
            # On a log scale, a long trial step means values at which a solver may never return.
            cautious=True,
        )
        best = descend_in(space, descend, torch.cat(starts))
    spent = searched + density.tally.num_evaluations + best.num_evaluations
    return replace(best, num_evaluations=spent)


def _searchable(target: Target, space: Space) -> Model | None:
    """None if the prior is improper, too vague to measure or over too many parameters."""
    try:
        searchable_space(target, "find_map")
        return model_of(Density(target, space))
    except ValueError:
        return None


def _within_budget(
    target: Target, init: Any, budget: Budget, tolerance: float | None, seed: int | None
) -> Optimum:
    tolerance = _SMALLEST_GAIN if tolerance is None else check_positive("tolerance", tolerance)
    limit = "max_seconds" if budget.max_evaluations is None else "max_evaluations"
    space = searchable_space(target, f"find_map with {limit}")
    start = None if init is None else space.read("init", init)
    with seeded(seed, space.device):
        summit = find_summit(model_of(Density(target, space)), start, budget, tolerance)
    # Time may have ended the search for other modes, however well this one was climbed.
    return _as_optimum(summit, space, in_time=budget.seconds_left() > 0)


def _as_optimum(summit: Summit, space: Space, *, in_time: bool) -> Optimum:
    status = "converged" if summit.converged else "max_evaluations"
    if summit.collapsed:
        status = "unbounded"
        warn_caller(
            "This hierarchy has no useful mode: its density goes on rising as the members' spread "
            "shrinks to nothing. Use infer, and summarise its draws.",
            SamplingWarning,
        )
    zeros = torch.zeros_like(summit.position)
    return Optimum(
        x=space.constrain(summit.position),
        value=zeros.new_tensor(-summit.value),
        converged=zeros.new_tensor(summit.converged and in_time, dtype=torch.bool),
        status=status if in_time else "max_seconds",
        violation=zeros.sum(),
        multipliers=Multipliers(zeros[:0], zeros[:0], zeros, zeros),
        num_iterations=zeros.new_tensor(summit.num_steps, dtype=torch.long),
        num_evaluations=summit.num_evaluations,
        method="search",
    )
