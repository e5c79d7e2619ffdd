"""The search for modes that begins the last stage."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc._core.rng import aside
from torchmc._core.state import State
from torchmc._engine.mixture import Mixture, gaussians
from torchmc._engine.model import Model, model_of
from torchmc._engine.optimiser import Asking
from torchmc._engine.search import CALLS_PER_START
from torchmc._learn.searching import MOST_DIM, Searching, as_rows
from torchmc._smc.rows import log_density, turned_rows
from torchmc._targets.density import Density
from torchmc._targets.target import Target

# One optimisation takes about this many calls for each parameter, and for each of three more.
_CALLS_PER_RUN = 20
# The search may ask for one more call at once for each of so many in its allowance.
_CALLS_PER_WIDTH = 100
# Past this share of the allowance, those under way are wound up and no other begins.
_WINDING_UP = 0.9
# The highest particles of a stage that are remembered, and how many of all those become starts.
_KEPT_PER_STAGE, _LEADS = 256, 64


class Plan(NamedTuple):
    """What decides a search, besides its answers. `leads` are rows."""

    seed: int
    beta: float
    allowance: int
    leads: Tensor


class _Searching(Searching):
    """From the rows `drawn` from the prior, and from the plan's leads."""

    def __init__(self, model: Model, drawn: Tensor, plan: Plan) -> None:
        self.drawn, self.plan, self.room = drawn, plan, _WINDING_UP * plan.allowance
        super().__init__(model, plan.seed, plan.beta, None)

    def _ask(self) -> Asking:
        for rows in self.drawn, self.plan.leads:
            if len(rows):
                self.search.offer(self.entered(rows), drawn=rows is self.drawn)
        # Optimisations side by side make larger batches, and one after another fewer calls.
        width = self.plan.allowance // _CALLS_PER_WIDTH
        yield from self.search.run(lambda: self.room - self.spent, width)

    @property
    def is_complete(self) -> bool:
        """Whether it has settled, and has not gone without starts for want of calls."""
        return self.search.is_settled and CALLS_PER_START * self.search.num_drawn < self.room

    def laplace(self) -> Mixture | None:
        """Over positions, a component for each mode so far."""
        if (modes := self.modes()) is None:
            return None
        fits = gaussians(modes.centres / modes.scales, modes.precisions).scaled(modes.scales)
        # Laplace's masses may be far off, so half is shared out evenly.
        shares = modes.log_masses.softmax(0) + 1 / len(modes.centres)
        return fits._replace(log_shares=(shares / 2).log())


class ModeSearch:
    """Finds the modes that held few particles at some temperature, and lost them by chance.

    Its starts are the draws from the prior, and the points left behind that the last particles'
    mixture explains least.

    Attributes:
        due: Whether the last stage has yet to search.
        modes: Laplace's approximation at each that it found, if any.
        complete: Whether its allowance was enough.
    """

    def __init__(self, density: Density) -> None:
        self.density, space = density, density.space
        discrete = any(site.discrete for site in space.sites.values())
        self.suits = space.dim <= MOST_DIM and not (discrete or density.traits.noisy)
        self._first = self._trail = torch.zeros(
            0, space.dim + 2, dtype=space.dtype, device=space.device
        )
        self.reset()

    def reset(self) -> None:
        """Forget what was found, but not the starts."""
        self.due, self.complete = self.suits, False
        self.modes: Mixture | None = None
        self._plan: Plan | None = None
        self._answers: list[Tensor] = []
        self._live: _Searching | None = None

    @property
    def begun(self) -> bool:
        return self._plan is not None

    @property
    def num_modes(self) -> int:
        return 0 if self.modes is None else len(self.modes.centres)

    def is_worth(self, allowance: float) -> bool:
        """Whether a search is due, and so many calls pay for one optimisation."""
        return self.due and allowance >= _CALLS_PER_RUN * (self.density.space.dim + 3)

    def note(self, state: State) -> None:
        """Remember some of the particles that are about to be resampled."""
        if not self.suits:
            return
        if not state.beta[0]:
            self._first = as_rows(state)
        else:
            rows = state.log_likelihood.topk(min(_KEPT_PER_STAGE, len(state.beta))).indices
            self._trail = torch.cat([self._trail, as_rows(state)[rows]])

    def turn(self, turn: Tensor) -> None:
        """Follow the seams of periodic parameters, which have moved by `turn` `[D]`."""
        self._first, self._trail = turned_rows(self._first, turn), turned_rows(self._trail, turn)

    def begin(self, state: State, stored: Tensor, fit: Mixture, allowance: int) -> None:
        """Plan at most `allowance` calls, given an archive's rows and a `fit` to the particles."""
        rows, beta = torch.cat([as_rows(state), self._trail, stored]).unique(dim=0), state.beta[0]
        excess = (log_density(rows, beta) - fit.log_prob(rows[:, :-2].double())).nan_to_num(
            -torch.inf
        )
        leads = rows[excess.topk(min(_LEADS, len(rows))).indices]
        self._plan = Plan(
            int(torch.randint(2**62, (), device="cpu")), beta.item(), allowance, leads
        )

    def step(self, left: float) -> None:
        """Evaluate one batch, or end if that takes more than the `left` of the run's budget."""
        live = self._live = self._live or self._replayed()
        if live is not None and 0 < len(live.asked) <= min(left, live.plan.allowance - live.spent):
            state = self.density(live.asked, live.asked.new_ones(len(live.asked)))
            self.density.raise_on_infinite()
            self._answers = [*self._answers, as_rows(state)]
            live.tell(self._answers[-1])
            return
        self.reset()
        self.due, self.modes = False, None if live is None else live.laplace()
        self.complete = live is not None and live.is_complete

    def _replayed(self) -> _Searching | None:
        """A search that has had the answers so far; None if the prior has no width to step by."""
        assert self._plan is not None
        with aside(self._plan.seed, self.density.space.device):
            try:  # Its calls are answered here, so the model needs only the parameters.
                model = model_of(Density(Target(), self.density.space))
            except ValueError:
                return None
        live = _Searching(model, self._first, self._plan)
        if self._answers:
            self._answers = [live.catch_up(torch.cat(self._answers))[: live.spent]]
        return live

    def pack(self) -> dict[str, Any]:
        return {
            "starts": [self._first, self._trail],
            "due": self.due,
            "complete": self.complete,
            "modes": self.modes and self.modes._asdict(),
            "plan": self._plan and self._plan._asdict(),
            "rows": self._answers,
        }

    def restore(self, saved: Mapping[str, Any] | None) -> None:
        """Go to what `pack` gave, or given None to before any search."""
        self.reset()
        if saved is None:
            return
        device, modes, plan = self.density.space.device, saved["modes"], saved["plan"]
        self._first, self._trail = (rows.to(device) for rows in saved["starts"])
        self.due, self.complete = saved["due"], saved["complete"]
        self.modes = modes and Mixture(**{key: part.to(device) for key, part in modes.items()})
        self._plan = plan and Plan(**{**plan, "leads": plan["leads"].to(device)})
        self._answers = [rows.to(device) for rows in saved.get("rows", ())]
