"""The first stage of warm-up: the engine's search for modes, a few evaluations at a time."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from torchmc._core.rng import aside
from torchmc._core.state import Evaluate, State, select
from torchmc._core.stateful import Stateful, keys
from torchmc._core.weights import log_mean_exp
from torchmc._engine.coordinates import Coordinates, fit_coordinates
from torchmc._engine.evaluated import Evaluated, joined
from torchmc._engine.model import Model, ValueModel, model_of
from torchmc._engine.optimiser import Asking, Optimiser
from torchmc._learn.scale_search import guess_scales
from torchmc._learn.searching import MOST_DIM, Modes, Searching, as_rows
from torchmc._spaces.space import Space
from torchmc._targets.density import Density
from torchmc._targets.target import Target

# One optimisation takes some tens of evaluations for each parameter, and ends with D^2 / 2 more.
_LEAST_PER_PARAMETER = 60
# From a prior, the search goes on until it has used this share of its allowance, or so many runs.
_LEAST_SHARE, _ENOUGH_RUNS = 0.7, 50
# A run that is under way when the allowance ends may take this much longer.
_GRACE = 1.2
# The most of a user's starts that are followed, and the most modes that a surrogate takes.
_MOST_STARTS, _MOST_MODES = 8, 12
# Starts that agree to this share of their size were made from one point.
_SAME_START = 0.02
# Draws from the prior seldom overstate the evidence by this many nats. Optima with so much less
# mass are the necks of funnels, and no place to begin.
_NECK = 4.0
# So many optima are weighed, if being wider by at most e to this power could offset their depth.
_MOST_WEIGHED, _MOST_WIDER = 4, 14.0
# Chains land within so many sds of a mode.
_SCATTER = 0.1
# Draws that give a prior's width, where each takes a run of the model.
_FEW_DRAWS = 64


def are_scattered(position: Tensor) -> bool:
    """Whether the starts `[C, D]` are more than copies of one point."""
    size = position[0].abs().where(position[0] != 0, 1.0)
    return bool(((position - position[0]).abs() > _SAME_START * size).any())


class _NoPrior(ValueModel):
    """A Gaussian around the starts stands in for the prior."""

    def draw_prior(self, count: int) -> Tensor:
        return self.coordinates.centre.new_empty(count, self.dim).normal_()


class _WarmupSearch(Searching):
    """From the prior if there is one, and from the chains' `start`. See `ModeSearch`."""

    def __init__(self, model: Model, seed: int, start: State, allowance: int, origin: str) -> None:
        self.start, self.allowance, self.origin = start, allowance, origin
        self.looks = not isinstance(model, _NoPrior) and origin != "posterior"
        super().__init__(model, seed, 1.0, None if self.looks else 1.0)

    def _ask(self) -> Asking:
        search, table = self.search, self.entered(as_rows(self.start))
        if self.origin == "prior" and self.looks:
            search.offer(table)
        else:
            count = _MOST_MODES + 1 if self.origin == "posterior" else _MOST_STARTS
            count = count if are_scattered(self.start.position) else 1
            search.offer(table.take(_far_apart(table, count)), urgent=True)
        while True:
            yield from search.run(lambda: self.allowance - self.spent)
            spare = int(_LEAST_SHARE * self.allowance - self.spent)
            if not (self.looks and spare > 0 and search.num_runs < _ENOUGH_RUNS):
                break
            # No check follows, as it does in `infer`, so a search that ends early begins again.
            search.num_quiet = 0
            yield from search.draw(spare // 3 + 1)
        if len(search.optima) > len(search.modes):
            yield from self._weigh()

    def _weigh(self) -> Asking:
        """Measure the widths of the highest optima, of which some seem too small to matter.

        The search hardly measures a low one, and its differences may overstep a very narrow one.
        """
        model, optima, known = self.model, self.search.optima, joined(self.parts)
        order = sorted(range(len(optima)), key=lambda index: -optima[index].value)[:_MOST_WEIGHED]
        floor = optima[order[0]].value - _MOST_WIDER * model.dim
        order = [index for index in order if optima[index].value > floor]
        for index in order if len(order) > len(self.search.modes) else ():
            optimiser, point = Optimiser(model, known.outputs, 0.1), optima[index].point[None]
            runs = optimiser.begin(point, known.take(known.find(point, model.slow)))
            optimiser.inform(runs, 0, optima[index].precision)
            for _ in range(3):
                yield from optimiser.measure(runs)
                yield from optimiser.advance(runs)
                old, point, precision = optima[index], runs.points[0], runs.precisions[0]
                optima[index] = old._replace(
                    point=point.clone(), value=runs.values.item(), precision=precision.clone()
                )
                if abs(optima[index].log_mass - old.log_mass) < 1:
                    break

    def are_necks(self, modes: Modes, rows: Tensor) -> bool:
        """Whether the `modes` hold far less mass than the first `rows`, from the prior, show."""
        points, log_density, *_ = self.parts[1]
        scale = self.model.dim * math.log(2 * math.pi) / 2
        log_weights = rows[: len(points), -1]
        if isinstance(self.model, _NoPrior):
            log_weights = log_density + points.square().sum(1) / 2 + scale
        return bool(modes.log_masses.max() + scale < log_mean_exp(log_weights) - _NECK)


class ModeSearch(Stateful):
    """Searches from the prior, or else from scattered starts, and puts the chains on the modes.

    Args:
        allowance: The most evaluations to spend; 0 for no search.
        origin: Where the starts came from: the "prior", the "user", or a "posterior" that has been
            searched already.

    Attributes:
        rows: `[N, D + 2]`, each position with its log prior and its log likelihood.
        found: The number of modes that the chains were put on.
        left_out: The share of the mass in modes that were found but are too many to take.
        unsettled: Whether the allowance ended while modes were still turning up.
    """

    _keys = keys("allowance origin done seed rows found left_out unsettled")
    allowance: int
    origin: str
    done: bool
    seed: int
    rows: Tensor
    found: int
    left_out: float
    unsettled: bool

    def __init__(self, density: Density, start: State, allowance: int, origin: str) -> None:
        super().__init__()
        space = self.space = density.space
        self.start = start
        suits = space.dim <= MOST_DIM and allowance >= _LEAST_PER_PARAMETER * (space.dim + 2)
        # A seam may move, and with it every position.
        suits &= not (density.traits.noisy or space.circles)
        suits &= space.has_prior or are_scattered(start.position)
        self._keep(allowance=allowance, origin=origin, done=not suits, seed=-1)
        self._keep(rows=start.position.new_zeros(0, space.dim + 2))
        self._keep(found=0, left_out=0.0, unsettled=False)
        self.modes: Modes | None = None
        self._live: _WarmupSearch | None = None

    def step(self, state: State, evaluate: Evaluate) -> State:
        """Spend at most one evaluation per chain. The last step, which sets `modes`, moves them."""
        count = left = len(state.position)
        live = self._live = self._live or self._begin()
        while live is not None:
            self.rows = live.catch_up(self.rows)
            if not len(live.asked) or live.spent + len(live.asked) > _GRACE * self.allowance:
                break
            if not left:
                return state
            batch = live.asked[len(self.rows) - live.spent :][:left]
            new, left = evaluate(batch, state.beta[: len(batch)]), left - len(batch)
            self.rows = torch.cat([self.rows, as_rows(replace(new, position=batch))])
        if left < count:
            return state
        self.done, rows, self.rows, self._live = True, self.rows, self.rows[:0], None
        if live is None or (modes := live.modes()) is None or live.are_necks(modes, rows):
            return state
        search, self.modes = live.search, live.modes(_MOST_MODES)
        self.left_out = modes.log_masses.softmax(0)[_MOST_MODES:].sum().item()
        self.unsettled = bool(search.urgent.any()) or not search.is_settled
        return self._land(modes, state, evaluate)

    def warnings(self) -> Iterator[str]:
        if self.left_out > 0.01:
            yield (
                f"The target has separate modes, and the draws miss at least one: the {self.found} "
                f"that were sampled leave out roughly {self.left_out:.0%} of the mass. Use infer()."
            )
        elif self.unsettled:
            yield (
                f"The target has separate modes, and warm-up was still finding more when it had "
                f"{self.found}. Raise max_evaluations or num_warmup, or use infer()."
            )

    def _begin(self) -> _WarmupSearch | None:
        self.seed = self.seed if self.seed >= 0 else int(torch.randint(2**62, (), device="cpu"))
        with aside(self.seed, self.space.device):
            model = _model(self.space, self.start.position)
        if model is None:
            return None
        return _WarmupSearch(model, self.seed, self.start, self.allowance, self.origin)

    def _land(self, modes: Modes, state: State, evaluate: Evaluate) -> State:
        self.found = min(len(modes.centres), _MOST_MODES)
        turns = torch.arange(len(state.beta), device=state.beta.device) % self.found
        noise = _SCATTER * torch.randn_like(modes.centres[turns])
        position = modes.centres[turns] + (modes.roots[turns] @ noise[..., None])[..., 0]
        landed = evaluate(position.to(state.position), state.beta)
        floor = state.log_prob.clamp(max=modes.heights[turns].min() - 10)
        return select(landed.log_prob > floor, landed, state)


def _model(space: Space, starts: Tensor) -> Model | None:
    """None if there is neither a proper prior, nor scattered `starts` to stand in for one."""
    density = Density(Target(), space)
    with suppress(ValueError):  # the prior is missing or improper
        if space.free_log_prior(starts) is not None:
            return model_of(density)
        draws = space.sample_proper_prior(_FEW_DRAWS, "", exact=False).double()
        found = fit_coordinates(space, draws)
        return ValueModel(density, found._replace(flat=found.periodic, spans=0 * found.spans))
    if not are_scattered(starts := starts.double()):
        return None
    none = torch.zeros_like(starts[0], dtype=torch.bool)
    found = Coordinates(starts.mean(0), guess_scales(starts), none, none, 0 * starts[0])
    return _NoPrior(density, found)


def _far_apart(table: Evaluated, count: int) -> Tensor:
    """The best row, and then each time the one farthest from those before (Gonzalez, 1985)."""
    rows = table.log_density.argmax()[None]
    while len(rows) < min(count, len(table.points)):
        gaps = torch.cdist(table.points, table.points[rows]).amin(1)
        rows = torch.cat([rows, gaps.argmax()[None]])
    return rows.unique()
