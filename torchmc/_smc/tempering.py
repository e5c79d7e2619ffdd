"""Sequential Monte Carlo from the prior to the posterior, by raising the likelihood's power."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc._core.checks import check_positive
from torchmc._core.state import State, map_state
from torchmc._core.weights import flatten_to_size
from torchmc._kernels.base import Kernel
from torchmc._learn.recall import recall
from torchmc._learn.searching import as_rows
from torchmc._results.particles import KIND, Particles
from torchmc._run import Budget, Loop
from torchmc._run.recheck import check_same_likelihood
from torchmc._run.records import pack_state, unpack_state
from torchmc._smc.closing import Closing
from torchmc._smc.moves import bind_move
from torchmc._smc.run import FEWEST_PARTICLES, Run
from torchmc._smc.start import MOST_BATCHES, prior_space
from torchmc._storage.files import PathLike
from torchmc._targets.costly import CostlyTarget
from torchmc._targets.density import Density
from torchmc._targets.target import as_target

_MOST_MOVES = 500
# Of a budget, the most that goes to draws from the prior and to the search for modes, and the least
# that is kept for the closing check.
_PRIOR_SHARE, _SEARCH_SHARE, _CHECK_SHARE = 0.5, 0.2, 0.1
# More particles for idle workers are worth having only while each can make this many moves.
_FEWEST_MOVES = 30
# As many stored evaluations as a mixture's fit can use without being slowed down much.
_RECALLED = 4000
# With so many draws, chance moves a probability by about 0.01. A budget often buys fewer particles.
_RETURNED = 2500


def smc(
    target: Any,
    kernel: Kernel | None = None,
    *,
    num_particles: int | None = None,
    num_moves: int | None = None,
    ess_fraction: float = 0.5,
    final_beta: float = 1.0,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    seed: int | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 60.0,
    resume: bool = False,
    progress: bool = True,
) -> Particles:
    """Draw from `target` and estimate its evidence, by adaptive sequential Monte Carlo.

    Particles from the prior pass through `prior * likelihood^beta` as `beta` rises from 0 to 1.
    Each stage reweights them from their stored likelihoods, resamples them, and moves them. A noisy
    likelihood is handled exactly, since each particle keeps its estimate until it moves.

    Args:
        target: A `Target`, `BlackBox` or `PyroTarget` with a proper prior.
        kernel: The move, retuned to the particles at each stage. The default proposes from a
            mixture fitted to them, so it needs no gradient and crosses between modes.
            `AdaptiveMetropolis` gets one scale per particle, as in Fearnhead and Taylor's method.
        num_particles: By default 1000, more above 25 dimensions, or what suits `max_evaluations`;
            and a multiple of the target's workers.
        num_moves: Moves per stage. By default, until the particles have forgotten where they were.
        ess_fraction: The share of the effective sample size that each rise of `beta` keeps.
        final_beta: The power at which to stop.
        max_evaluations: A limit on calls of the target that is never passed.
        max_seconds: Stop after this long, with a warning and a result that can be resumed.
        seed: Makes the run repeatable, and leaves the caller's random state as it was.
        checkpoint: A file in which the run is saved as it goes, when it fails, and at its end.
        checkpoint_every: Seconds between saves; 0 saves after every move.
        resume: Go on from `checkpoint` if it exists, with the same result as an unbroken run. A
            larger `max_evaluations` or `final_beta` extends a finished run.
        progress: Whether to show a progress bar.

    Returns:
        Equally weighted particles. Where `max_evaluations` chose their number, those of several of
        the last moves are pooled, up to 2,500. If an exception or Ctrl-C ends the run, the latest
        ones are in the exception's attribute `particles`, which is None if none was evaluated.

    Warns:
        SamplingWarning: At the end, for each reason to doubt the result.

    Example:
        >>> target = Target(lambda x: -0.5 * (x - 1).square(), torch.distributions.Normal(0.0, 1.0))
        >>> particles = smc(target, seed=0)
        >>> particles.log_evidence, particles.log_evidence_error
    """
    target = as_target(target)
    density = Density(target, prior_space(target))
    with Loop(
        KIND,
        max_evaluations=max_evaluations,
        max_seconds=max_seconds,
        seed=seed,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        resume=resume,
        progress=progress,
    ) as loop:
        pools = num_particles is None and max_evaluations is not None
        if num_particles is None and loop.saved is not None:
            num_particles = loop.saved["resume"]["identity"]["num_particles"]
        if num_particles is None:
            num_particles = _choose_count(kernel, density, loop.budget.max_evaluations)
        run = Tempering(
            density,
            kernel,
            num_particles=num_particles,
            num_moves=num_moves,
            ess_fraction=ess_fraction,
            final_beta=check_positive("final_beta", final_beta),
            budget=loop.budget,
            pools=pools,
        )
        return loop.drive(run)


def _choose_count(kernel: Kernel | None, density: Density, max_evaluations: int | None) -> int:
    dim, workers = density.space.dim, density.target._num_workers()
    if max_evaluations is None:
        return math.ceil(max(1000, 40 * dim) / workers) * workers
    move = bind_move(kernel, density.traits, 0)[1]
    steps = max_evaluations / move._cost()
    # On a small budget, too few particles do more harm than too few moves.
    floor = min(50 + 10 * dim, max_evaluations // 10)
    count = max(FEWEST_PARTICLES, floor, int(steps / move._suggest_moves(dim)))
    if count < workers:
        return max(count, min(workers, int(steps / _FEWEST_MOVES)))
    return max(round(count / workers), math.ceil(FEWEST_PARTICLES / workers)) * workers


class Tempering(Run):
    """Raises `beta` as fast as the effective size of the weights allows.

    Args:
        pools: Whether the result may hold the particles of several rounds of the closing check.

    Attributes:
        rise: The last rise of `beta`.
        planned_for: The `max_evaluations` under which the current stage was planned.
        archived: How many rows of the archive are earlier runs', and may be learned from.
        pool: Those particles.
    """

    driver = "smc"

    def __init__(
        self, *args: Any, final_beta: float, budget: Budget, pools: bool, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self.final_beta = torch.tensor(final_beta, dtype=self.density.space.dtype).item()
        self.budget, self.max_evaluations = budget, budget.max_evaluations
        self.beta, self.rise, self.planned_for = 0.0, 0.0, budget.max_evaluations
        self.pool: list[State] = []
        self.num_pooled = _RETURNED // self.count if pools else 0
        target = self.density.target
        self.archived = (
            target._ledger.start if isinstance(target, CostlyTarget) and target._reuses else 0
        )
        needed = self.count + self.population.move_cost
        if budget.evaluations_left(needed) < 0:
            raise ValueError(
                f"max_evaluations={self.max_evaluations} cannot pay for starting {self.count:,} "
                f"particles and moving them once, which takes {needed:,}. Raise it, or lower "
                "num_particles."
            )

    @torch.no_grad()
    def step(self) -> None:
        population, calls = self.population, self._search_calls()
        if self.state is not None and self._in_last_stage() and (calls or population.search.begun):
            population.look_for_modes(self.state, calls, self._left())
        else:
            super().step()
        # Tuning can make the next move dearer than it was when the stage was planned.
        self._keep_to_budget()
        self._gather()

    def _gather(self) -> None:
        """Keep the particles of evenly spaced rounds of the check."""
        closing = self.population.closing
        if closing is None or not closing.check or self.state is None or not self.num_pooled:
            self.pool = []
            return
        left = closing.rounds or 0
        if left % max(1, (len(closing.check) + left) // self.num_pooled) == 0:
            self.pool = [*self.pool, self.state][-self.num_pooled :]

    def _returned(self) -> tuple[State, Tensor]:
        if not (self.finished and self.pool):
            return super()._returned()
        state = map_state(lambda *parts: torch.cat(parts), *self.pool)
        return state, self.log_weights.new_zeros(len(state.beta))

    def _keep_to_budget(self) -> None:
        self.population.limit_moves(self._affordable_moves(probed=True))
        if (closing := self.population.closing) is not None and closing.rounds:
            closing.rounds = int(min(closing.rounds, max(0, self._left()) / self.count))

    def place(self) -> str:
        return f"beta = {self.beta:.3g}"

    def share_done(self) -> float:
        if self.max_evaluations is not None:
            return self.density.tally.num_evaluations / self.max_evaluations
        path, closing = self.population.path, self.population.closing
        if not path:
            return 0.0
        spent = self.density.tally.num_evaluations
        if closing is not None and closing.rounds is not None:
            return spent / (spent + closing.rounds * self.count)
        # The search for modes counts as one more stage.
        stages = (self._stages_left() + self.population.search.due) * spent / len(path)
        return spent / (spent + stages + (closing is not None) * self._check_rounds() * self.count)

    def _course(self) -> dict[str, Any]:
        course = {"beta": self.beta, "rise": self.rise, "budget": self.planned_for}
        return {**course, "archived": self.archived, "pool": [*map(pack_state, self.pool)]}

    def _follow(self, course: Mapping[str, Any]) -> None:
        self.beta, self.rise, self.planned_for = course["beta"], course["rise"], course["budget"]
        self.archived = min(self.archived, course["archived"])
        device = self.density.space.device
        self.pool = [unpack_state(state, device) for state in course.get("pool", ())]

    def restore(self, saved: Mapping[str, Any], path: Path) -> None:
        super().restore(saved, path)
        assert self.state is not None
        if self.beta > self.final_beta:
            raise ValueError(
                f"{path} has already reached {self.place()}, past final_beta={self.final_beta:g}; "
                "choose another path to start afresh."
            )
        raised = (self.max_evaluations or 0) > (self.planned_for or 0)
        if raised and self._in_last_stage() and self.num_moves is None:
            self._extend(self.state)
        self._keep_to_budget()
        self.planned_for = self.max_evaluations
        check_same_likelihood(path, self.density, self.state)

    def _extend(self, state: State) -> None:
        """Spend what a larger budget adds on the last stage."""
        population, closing, left = self.population, self.population.closing, max(0, self._left())
        if closing is not None and closing.rounds is not None:
            # A new search starts the check afresh, which only a doubled budget makes up for.
            search, doubled = population.search, left >= self.density.tally.num_evaluations
            search.due = search.suits and doubled and not search.complete
            rounds = left / self.count
            if not population.default:
                rounds = min(rounds, closing.rounds + _CHECK_SHARE * rounds)
            closing.plan(int(min(rounds, _MOST_MOVES)), population.evidence.estimate)
        if closing is None or not population.default:
            further = self._affordable_moves(probed=True)
            population.prolong_moves(state, int(min(further, _MOST_MOVES)))

    def _in_last_stage(self) -> bool:
        return self.beta >= self.final_beta

    def _at_prior(self) -> bool:
        return not self.beta

    def _may_draw_on(self) -> bool:
        if self.max_evaluations is None:
            return super()._may_draw_on()
        return self.drawn + self.count <= _PRIOR_SHARE * self.max_evaluations

    def _evaluate(self, position: Tensor) -> State:
        beta = position.new_zeros(len(position))
        return self.density(position, beta, grad=self.population.kernel.needs_grad)

    def _advance(self, state: State) -> State:
        population, beta = self.population, self._next_beta(state)
        population.search.note(state)
        self.rise, self.beta = beta - self.beta, beta
        log_weights = self.rise * state.log_likelihood.double()
        old = replace(state, beta=torch.full_like(state.beta, beta))
        state = population.resample(old, log_weights, beta=beta)
        state = population.turn_seams(state)
        if population.probe_cost and self._affordable_moves() > 0:
            population.probe_noise(state)
        # Earlier runs' points lie mostly in the posterior, so it is the last stage that gains.
        closing = population.closing if self._in_last_stage() else None
        if closing is not None and (stored := self._recall(state)) is not None:
            closing.adapter.stored = as_rows(stored)
        population.begin_moves(state, *self._budget_moves())
        return state

    def _recall(self, state: State) -> State | None:
        target = self.density.target
        if not (self.archived and isinstance(target, CostlyTarget)):
            return None
        return recall(target, self.density.space, state, _RECALLED, stop=self.archived)

    def _check_rounds(self) -> int:
        if self.max_evaluations is None:
            return super()._check_rounds()
        most = _MOST_MOVES if self.num_moves is None else self._kept_rounds()
        return int(min(most, max(0, self._left()) / self.count))

    def _search_calls(self) -> int:
        """The calls that the search for modes may take; 0 once it has begun, or if they are few."""
        search, calls = self.population.search, MOST_BATCHES * self.count
        if self.max_evaluations is not None:
            spare = self._left() - self.population.move_cost
            calls = int(min(_SEARCH_SHARE * self.max_evaluations, spare))
        return calls if search.is_worth(calls) and not search.begun else 0

    def _kept_rounds(self) -> int:
        """The rounds of the check that the moves must leave of a budget."""
        closing = self.population.closing
        if closing is None or closing.rounds is None or not self._in_last_stage():
            rounds = int(_CHECK_SHARE * (self.max_evaluations or 0) / self.count)
            return min(_MOST_MOVES, rounds) if Closing.suits(self.density.space) else 0
        return closing.rounds

    def _left(self) -> float:
        return self.budget.evaluations_left(self.density.tally.num_evaluations)

    def _next_beta(self, state: State) -> float:
        if self._affordable_moves() <= 1:
            return self.final_beta
        # Particles of zero likelihood go at any power, so the target is a share of the others.
        size = self.ess_fraction * state.log_likelihood.isfinite().sum().item()
        remaining = self.final_beta - self.beta
        rise = flatten_to_size(state.log_likelihood, size, remaining)
        if rise >= remaining:
            return self.final_beta
        # The weights must use the very number that the moves will, and it must not stand still.
        beta, old = torch.tensor([self.beta + rise, self.beta], dtype=state.beta.dtype)
        return min(self.final_beta, torch.maximum(beta, old.nextafter(old + 1)).item())

    def _affordable_moves(self, *, probed: bool = False) -> float:
        if self.max_evaluations is None:
            return math.inf
        population = self.population
        kept = self._kept_rounds() * self.count + (0 if probed else population.probe_cost)
        kept += self._search_calls()
        return max(0, (self._left() - kept) // population.move_cost)

    def _budget_moves(self) -> tuple[int, int, float]:
        """Share what is left of the budget between this stage and those expected to follow."""
        least, most, memory = self._plan_moves()
        if self.max_evaluations is None:
            return least, most, memory
        affordable = int(self._affordable_moves(probed=True))
        if self.num_moves is not None:
            share = min(self.num_moves, affordable)
        elif self._in_last_stage():
            share = min(affordable, _MOST_MOVES)
            if self.population.default and self.population.closing is not None:
                return 1, (share + 1) // 2, memory  # the check's rounds are moves too
        else:
            share = max(1, round(affordable / (self._stages_left() + 1)))
            share = min(share, affordable, _MOST_MOVES)
            # The default move turns whatever is saved for the last stage into a better evidence.
            if self.population.default:
                return 1, share, memory
        return share, share, memory

    def _stages_left(self) -> float:
        """As for a Gaussian model, where each rise is a fixed multiple of the one before."""
        excess = self.ess_fraction ** (-2 / self.density.space.dim)
        growth = excess + math.sqrt(excess * (excess - 1))
        ahead = (self.final_beta - self.beta) / self.rise * (1 - 1 / growth)
        return math.log1p(ahead) / math.log(growth) + 0.5
