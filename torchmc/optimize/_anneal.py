"""Simulated annealing, and its fixed-temperature form, on the library's Markov kernels."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmc._core.checks import check_int, check_positive
from torchmc._core.rng import seeded
from torchmc._core.state import State, take
from torchmc._core.weights import systematic
from torchmc._kernels.base import Kernel
from torchmc._mcmc.sampler import bind_kernel
from torchmc._spaces.space import Space
from torchmc._targets.density import Density
from torchmc._targets.target import Target, Terms
from torchmc.optimize._cooling import Cooling
from torchmc.optimize._jumps import Jumps
from torchmc.optimize._problem import Objective
from torchmc.optimize._result import Optimum
from torchmc.optimize._search import Search

_NUM_STAGES = 100
_START_TRIES = 100


@torch.no_grad()
def anneal(
    f: Objective,
    *,
    bounds: Any,
    kernel: Kernel | None = None,
    schedule: str | Callable[[float], float] = "adaptive",
    initial_temperature: float | None = None,
    final_temperature: float | None = None,
    num_chains: int = 128,
    num_steps: int | None = None,
    polish: bool | str = True,
    record_path: bool = False,
    seed: int | None = None,
) -> Optimum:
    """Search a box for the global minimum of `f`, by sampling `exp(-f / T)` while T falls.

    The chains start uniformly and cool together in up to 100 stages, between which those left in
    high wells are replaced by copies of lower ones. The result is the best point ever evaluated.
    Its `converged` speaks of a local minimum: no finite search can prove that one is global.

    Args:
        f: maps points `[..., n]` to values `[...]`, without noise. NaN counts as infinity.
        bounds: `(lower, upper)`, both finite. Tensors set the dtype and device.
        kernel: any kernel, such as `AdaptiveMetropolis()`; it is retuned at each stage. The
            default is Metropolis-Hastings with a mixture of local steps and long jumps.
        schedule: `"adaptive"` cools at a pace set by the spread of the chains' values.
            `"geometric"`, `"linear"` and `"inverse"` are even in `log T`, `T` and `1 / T`.
            `"logarithmic"` is `T0 / log2(stage + 2)`. Or a function from progress in [0, 1] to T.
        initial_temperature: by default, the standard deviation of `f` at the starts.
        final_temperature: where the even schedules end: by default 1e-6 of the initial one, or
            1e-3 for `"inverse"`. For `"adaptive"` and `"logarithmic"` it is a floor.
        num_chains: the points that `f` sees in each step.
        num_steps: by default, 120 per coordinate and at least 300.
        polish: refine the best points with `minimize`; a string names its method.
        record_path: keep the best point so far after each stage, as `path`.
        seed: makes the search repeatable, and leaves the global random state alone.

    Example:
        >>> wavy = lambda x: (x**2 - 10 * torch.cos(6 * x)).sum(-1)
        >>> round(anneal(wavy, bounds=([-5, -5], [5, 5]), seed=0).value.item(), 6)
        -20.0
    """
    search = Search(f, bounds, polish)
    cooling = Cooling(schedule, initial_temperature, final_temperature)
    with seeded(seed, search.box.lower.device):
        num_steps, path = _walk(search, kernel, cooling, num_chains, num_steps)
        return search.result("anneal", num_steps, path if record_path else None)


@torch.no_grad()
def sampling_search(
    f: Objective,
    *,
    bounds: Any,
    temperature: float = 1.0,
    kernel: Kernel | None = None,
    num_chains: int = 128,
    num_steps: int | None = None,
    polish: bool | str = False,
    seed: int | None = None,
) -> Optimum:
    """Optimise by sampling: draw from `exp(-f / temperature)` on a box, and keep the best point.

    This suits an `f` that has a natural unit, such as a negative log likelihood. The best point
    stays a few temperatures above the minimum unless it is polished. Other arguments are as in
    `anneal`.

    Example:
        >>> best = sampling_search(lambda x: (x - 1).square().sum(-1), bounds=(-5, 5), seed=0)
        >>> best.x.round(decimals=2).tolist()
        [1.0]
    """
    search, temperature = Search(f, bounds, polish), check_positive("temperature", temperature)
    cooling = Cooling(lambda progress: temperature, None, None)
    with seeded(seed, search.box.lower.device):
        num_steps, _ = _walk(search, kernel, cooling, num_chains, num_steps)
        return search.result("sampling_search", num_steps)


class _Landscape(Target):
    """A flat prior on the coordinates that can move, and `-f` as the log likelihood."""

    def __init__(self, search: Search) -> None:
        super().__init__()
        self.search, self.movable = search, search.box.upper > search.box.lower
        self.lower, self.upper = search.box.lower[self.movable], search.box.upper[self.movable]

    def _terms(self, space: Space, position: Tensor, *, jacobian: bool = True) -> Terms:
        inside = ((position >= self.lower) & (position <= self.upper)).all(1)
        x = self.search.box.lower.repeat(len(position), 1)
        x = x.masked_scatter(self.movable, torch.where(inside[:, None], position, self.lower))
        log_prior = torch.zeros_like(position[:, 0]).masked_fill(~inside, -math.inf)
        return Terms(log_prior, -self.search(x), {}, len(x))


def _walk(
    search: Search, kernel: Kernel | None, cooling: Cooling, num_chains: int, num_steps: int | None
) -> tuple[int, Tensor]:
    """Run the chains. Return the number of steps, and the best point after each stage."""
    landscape = _Landscape(search)
    dim = len(landscape.lower)
    num_chains = check_int("num_chains", num_chains, minimum=2)
    num_steps = check_int("num_steps", max(300, 120 * dim) if num_steps is None else num_steps)
    if dim == 0:
        search(search.box.lower[None])
        return 0, search.points
    density = Density(landscape, landscape._space(landscape.lower))
    if kernel is None:
        kernel = Jumps(landscape.lower, landscape.upper)
    kernel = bind_kernel(kernel, density.traits)

    for _ in range(_START_TRIES):
        position = search.random_points(num_chains)[:, landscape.movable]
        state = density(position, torch.zeros_like(position[:, 0]), grad=kernel.needs_grad)
        if search.values[0] < math.inf:
            break
    search.require_finite()
    kernel.setup(state)
    adapter = kernel._adapter()
    if adapter is not None:
        adapter.setup(kernel, state)

    path, num_stages = [search.points[0]], min(_NUM_STAGES, num_steps)
    for stage in range(num_stages):
        if search.values[0] == -math.inf:
            break
        values = -state.log_likelihood[state.log_likelihood.isfinite()]
        state = _cool(state, cooling.next_beta(stage, num_stages, values, dim))
        if adapter is not None:
            adapter.refit(kernel, state)
        for _ in range(stage, num_steps, num_stages):
            new, info = kernel.step(state, density)
            if adapter is not None:
                adapter.update(kernel, state, new, info)
            state = new
        path.append(search.points[0])
    return num_steps, torch.stack(path)


def _cool(state: State, beta: float) -> State:
    """Move to a new temperature, resampling systematically so that the chains suit it at once."""
    score = state.log_likelihood.double()
    log_weights = (beta - state.beta.double()) * (score - score.max())
    weights = torch.where(score.isfinite(), log_weights, -math.inf).softmax(0)
    index = systematic(weights, len(weights))
    return replace(take(state, index), beta=torch.full_like(state.beta, beta))
