"""The first stage of warm-up: the engine's search for modes, a few evaluations at a time."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._core.rng import aside
from torchmc._core.state import Evaluate, State, select
from torchmc._core.stateful import Stateful, keys
from torchmc._engine.coordinates import Coordinates, fit_coordinates
from torchmc._engine.evaluated import Evaluated, joined
from torchmc._engine.model import ValueModel, model_of
from torchmc._engine.optimiser import Asking, Optimiser, barrier
from torchmc._engine.search import Optimum, Search
from torchmc._learn.scale_search import guess_scales
from torchmc._targets.density import Density

# One optimisation takes some tens of evaluations for each parameter, and ends with D^2 / 2 more.
_MOST_DIM, _LEAST_PER_PARAMETER = 64, 60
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


class Modes(NamedTuple):
    """K Laplace approximations, largest first, and what is known of the prior.

    Attributes:
        centres: `[K, D]`, as positions.
        roots: `[K, D, D]`, of the covariances.
        heights: `[K]`, the log densities at the centres.
        flat: `[D]`, as in `Coordinates`, and so are the `spans`.
    """

    centres: Tensor
    roots: Tensor
    heights: Tensor
    flat: Tensor
    spans: Tensor


def are_scattered(position: Tensor) -> bool:
    """Whether the starts `[C, D]` are more than copies of one point."""
    size = position[0].abs().where(position[0] != 0, 1.0)
    return bool(((position - position[0]).abs() > _SAME_START * size).any())


class _Values(ValueModel):
    """A target as a kernel sees it, by its log density alone. Starts may stand in for a prior."""

    def __init__(self, density: Density, coordinates: Coordinates, *, proper: bool) -> None:
        super().__init__(density, coordinates)
        self.proper, self.simulator = proper, None
        self.slow, self.fast = torch.arange(self.dim, device=self.slow.device), self.fast[:0]

    def draw_prior(self, count: int) -> Tensor:
        if self.proper:
            return super().draw_prior(count)
        return self.coordinates.centre.new_empty(count, self.dim).normal_()


class ModeSearch(Stateful):
    """Searches from the prior, or else from scattered starts, and puts the chains on the modes.

    Only the evaluations are saved. The search has a random stream of its own, so after a resume it
    asks for the same points again, and is answered from them.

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
        self.density, self.start, space = density, start, density.space
        suits = space.dim <= _MOST_DIM and allowance >= _LEAST_PER_PARAMETER * (space.dim + 2)
        # A seam may move, and with it every position.
        suits &= not (density.traits.noisy or space.circles)
        suits &= space.has_prior or are_scattered(start.position)
        self._keep(allowance=allowance, origin=origin, done=not suits, seed=-1)
        self._keep(rows=start.position.new_zeros(0, space.dim + 2))
        self._keep(found=0, left_out=0.0, unsettled=False)
        self.modes: Modes | None = None
        self._asking: Generator[Tensor, Tensor, Modes | None] | None = None
        self._wanted, self._served = start.position[:0], 0

    def step(self, state: State, evaluate: Evaluate) -> State:
        """Spend at most one evaluation per chain. The last step, which sets `modes`, moves them."""
        count = left = len(state.position)
        if self._asking is None:
            self.seed = self.seed if self.seed >= 0 else int(torch.randint(2**62, (), device="cpu"))
            self._asking = self._search()
            self._advance(None)
        while len(self._wanted) and left:
            known = self.rows[self._served :][: len(self._wanted)]
            if not torch.allclose(known[:, :-2], self._wanted[: len(known)], 1e-9, 0, True):
                self.rows = self.rows[: self._served]  # another machine has rounded differently
            elif len(known) == len(self._wanted):
                self._served += len(known)
                self._advance(known[:, -2:])
            else:
                batch = self._wanted[len(known) :][:left]
                new, left = evaluate(batch, state.beta[: len(batch)]), left - len(batch)
                terms = torch.stack([new.log_prior, new.log_likelihood], 1)
                self.rows = torch.cat([self.rows, torch.cat([batch, terms], 1)])
        if len(self._wanted) or left < count:
            return state
        self.done, self.rows = True, self.rows[:0]
        return state if self.modes is None else self._land(self.modes, state, evaluate)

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

    def _advance(self, terms: Tensor | None) -> None:
        assert self._asking is not None
        try:
            with aside(self.seed + self._served, self.rows.device):
                self._wanted = self._asking.send(terms)  # type: ignore[arg-type]
        except StopIteration as stop:
            self._wanted, self.modes = self._wanted[:0], stop.value

    def _land(self, modes: Modes, state: State, evaluate: Evaluate) -> State:
        self.found = len(modes.centres)
        turns = torch.arange(len(state.beta), device=state.beta.device) % self.found
        noise = _SCATTER * torch.randn_like(modes.centres[turns])
        position = modes.centres[turns] + (modes.roots[turns] @ noise[..., None])[..., 0]
        landed = evaluate(position.to(state.position), state.beta)
        return select(
            landed.log_prob > state.log_prob.clamp(max=modes.heights.min() - 10), landed, state
        )

    def _model(self) -> _Values | None:
        density, space, position = self.density, self.density.space, self.start.position.double()
        with suppress(ValueError):  # the prior is missing or improper
            if space.free_log_prior(self.start.position) is not None:
                return _Values(density, model_of(density).coordinates, proper=True)
            draws = space.sample_proper_prior(_FEW_DRAWS, "", exact=False).double()
            found = fit_coordinates(space, draws)
            found = found._replace(flat=found.periodic, spans=0 * found.spans)
            return _Values(density, found, proper=True)
        if not are_scattered(position):
            return None
        none = torch.zeros_like(position[0], dtype=torch.bool)
        found = Coordinates(position.mean(0), guess_scales(position), none, none, 0 * position[0])
        return _Values(density, found, proper=False)

    def _search(self) -> Generator[Tensor, Tensor, Modes | None]:
        """Yields positions, and is sent their log priors and log likelihoods `[N, 2]`."""
        if (model := self._model()) is None:
            return None
        start, coordinates = self.start, model.coordinates
        terms = torch.stack([start.log_prior, start.log_likelihood], 1)
        table = _scored(model, coordinates.points(start.position.double()), terms)
        looks = model.proper and self.origin != "posterior"
        search = Search(model, lambda: table, None if looks else 1.0)
        if self.origin == "prior" and looks:
            search.offer(table)
        else:
            count = _MOST_MODES + 1 if self.origin == "posterior" else _MOST_STARTS
            count = count if are_scattered(start.position) else 1
            search.offer(table.take(_far_apart(table, count)), urgent=True)
        running = self._runs(search, looks)
        asking, log_weights = _weighed(running, search, lambda: table), None
        with suppress(StopIteration):
            points = next(asking)
            while self._served + len(points) <= _GRACE * self.allowance:
                terms = yield model.position(points)
                answer = _scored(model, points, terms)
                if log_weights is None:  # the first batch is of draws from the prior
                    normal = -(points.square() + math.log(2 * math.pi)).sum(1) / 2
                    log_weights = terms[:, 1] if model.proper else answer.log_density - normal
                table = joined([table, answer])
                points = asking.send(answer)
        if not search.optima or log_weights is None:
            return None
        return self._approximations(
            model, search, log_weights.logsumexp(0) - math.log(len(log_weights))
        )

    def _runs(self, search: Search, looks: bool) -> Asking:
        """No check follows, as it does in `infer`, so a search that ends early begins again."""
        yield from search.run(lambda: self.allowance - self._served)
        while (
            looks
            and self._served < _LEAST_SHARE * self.allowance
            and search.num_runs < _ENOUGH_RUNS
        ):
            search.num_quiet = 0
            count = int(_LEAST_SHARE * self.allowance - self._served) // 3 + 1
            search.offer((yield search.model.draw_prior(count)), drawn=True)
            yield from search.run(lambda: self.allowance - self._served)

    def _approximations(self, model: _Values, search: Search, log_evidence: Tensor) -> Modes | None:
        optima, coordinates = search.modes, model.coordinates
        points = torch.stack([optimum.point for optimum in optima])
        walls = barrier(model, points)
        masses = points.new_tensor([optimum.log_mass for optimum in optima]) - walls
        if masses.max() + model.dim * math.log(2 * math.pi) / 2 < log_evidence - _NECK:
            return None
        self.left_out = masses.softmax(0)[_MOST_MODES:].sum().item()
        self.unsettled = len(optima) > 1 and (bool(search.urgent.any()) or not search.is_settled)
        centres, log_jacobian = coordinates.position(points)
        stretches = (coordinates.position(points + 1e-9)[0] - centres) / 1e-9
        stretches = torch.where(coordinates.flat, stretches, coordinates.scale)
        roots = stretches[..., None] * torch.stack([_root(optimum) for optimum in optima])
        heights = points.new_tensor([optimum.value for optimum in optima]) - walls - log_jacobian
        kept = (part[:_MOST_MODES] for part in (centres, roots, heights))
        return Modes(*kept, coordinates.flat, coordinates.spans)  # type: ignore[call-arg]


def _weighed(running: Asking, search: Search, table: Callable[[], Evaluated]) -> Asking:
    """After `running`, measure the widths of the highest optima, if some seem too small to matter.

    The search hardly measures a low one, and its differences may overstep a very narrow one.
    """
    yield from running
    model, optima = search.model, search.optima
    order = sorted(range(len(optima)), key=lambda index: -optima[index].value)[:_MOST_WEIGHED]
    order = [i for i in order if optima[i].value > optima[order[0]].value - _MOST_WIDER * model.dim]
    for index in order if len(order) > len(search.modes) else ():
        old, known = optima[index], table()
        optimiser, point = Optimiser(model, known.outputs, 0.1), old.point[None]
        runs = optimiser.begin(point, known.take(known.find(point, model.slow)))
        optimiser.inform(runs, 0, old.precision)
        for _ in range(3):
            yield from optimiser.measure(runs)
            yield from optimiser.advance(runs)
            before = optima[index].log_mass
            found = runs.points[0].clone(), runs.values.item(), runs.precisions[0].clone()
            optima[index] = Optimum(*found, old.hits)
            if abs(optima[index].log_mass - before) < 1:
                break


def _scored(model: _Values, points: Tensor, terms: Tensor) -> Evaluated:
    log_prior, values = terms.double().unbind(1)
    if model.joint:
        values = values + log_prior + model.coordinates.position(points)[1]
    return model.scored(points, values[:, None], points[:, :0])


def _far_apart(table: Evaluated, count: int) -> Tensor:
    """The best row, and then each time the one farthest from those before (Gonzalez, 1985)."""
    rows = table.log_density.argmax()[None]
    while len(rows) < min(count, len(table.points)):
        gaps = torch.cdist(table.points, table.points[rows]).amin(1)
        rows = torch.cat([rows, gaps.argmax()[None]])
    return rows.unique()


def _root(optimum: Optimum) -> Tensor:
    sizes, turn = torch.linalg.eigh(optimum.precision)
    return turn * sizes.clamp(min=1e-15 * sizes[-1]).rsqrt()
