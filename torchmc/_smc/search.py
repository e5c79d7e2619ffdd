"""The engine's search for modes, a batch at a time, in a form that can be saved."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc._core.rng import aside
from torchmc._core.state import State
from torchmc._core.threads import one_thread
from torchmc._engine.evaluated import Evaluated, joined
from torchmc._engine.mixture import Mixture, gaussians
from torchmc._engine.model import Model, model_of
from torchmc._engine.optimiser import Asking
from torchmc._engine.search import CALLS_PER_START, Search
from torchmc._smc.rows import as_rows, log_density, turned_rows
from torchmc._targets.density import Density
from torchmc._targets.target import Target

# Beyond this, local optimisations by differences cost more than the particles do.
_MOST_DIM = 64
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


class _Searching:
    """The engine's search under way, on random numbers of its own.

    Attributes:
        asked: `[N, D]`, the points that it waits for, in its coordinates; None at its end.
    """

    def __init__(self, model: Model, drawn: Tensor, plan: Plan) -> None:
        self.model, self.plan, self.spent = model, plan, 0
        self._table: list[Evaluated] = []
        self.search = Search(model, lambda: joined(self._table), None)
        self._asking = self._ask(drawn)
        self._send(None)

    def _ask(self, drawn: Tensor) -> Asking:
        for rows in drawn, self.plan.leads:
            if len(rows):
                points = self.model.coordinates.points(rows[:, :-2].double())
                starts = self._scored(points.nan_to_num(0.0, 0.0, 0.0), rows)
                self.search.offer(starts, drawn=rows is drawn)
        # Optimisations side by side make larger batches, and one after another fewer calls.
        room, width = _WINDING_UP * self.plan.allowance, self.plan.allowance // _CALLS_PER_WIDTH
        yield from self.search.run(lambda: room - self.spent, width)

    @property
    def is_complete(self) -> bool:
        """Whether it has settled, and has not gone without starts for want of calls."""
        room = _WINDING_UP * self.plan.allowance
        return self.search.is_settled and CALLS_PER_START * self.search.num_drawn < room

    def tell(self, rows: Tensor) -> None:
        """Answer `asked`."""
        assert self.asked is not None
        self.spent += len(rows)
        self._send(self._scored(self.asked, rows))

    def _send(self, answer: Any) -> None:
        self.asked: Tensor | None = None
        stream = aside(self.plan.seed + 1 + self.spent, self.model.space.device)
        with stream, one_thread(), suppress(StopIteration):
            self.asked = self._asking.send(answer)

    def _scored(self, points: Tensor, rows: Tensor) -> Evaluated:
        """Enter `points` in the table, with the values that `rows` hold for them."""
        values = self.plan.beta * rows[:, -1].double()
        if self.model.joint:
            values = values + rows[:, -2] + self.model.coordinates.position(points)[1]
        self._table.append(self.model.scored(points, values[:, None], points[:, :0]))
        return self._table[-1]

    def laplace(self) -> Mixture | None:
        """Over positions, a component for each mode so far."""
        if not (modes := self.search.modes):
            return None
        with torch.enable_grad():
            points = torch.stack([mode.point for mode in modes]).requires_grad_()
            centres = self.model.coordinates.position(points)[0]
            (scales,) = torch.autograd.grad(centres.sum(), points)
        fits = gaussians(centres.detach() / scales, torch.stack([mode.precision for mode in modes]))
        # Laplace's masses may be far off, so half is shared out evenly.
        shares = scales.new_tensor([mode.log_mass for mode in modes]).softmax(0) + 1 / len(modes)
        return fits.scaled(scales)._replace(log_shares=(shares / 2).log())


class ModeSearch:
    """Finds the modes that held few particles at some temperature, and lost them by chance.

    Its starts are the draws from the prior, and the points left behind that the last particles'
    mixture explains least. The search is a generator, which cannot be saved. So its answers are,
    and a resumed run gives them to it again, under the same random numbers.

    Attributes:
        due: Whether the last stage has yet to search.
        modes: Laplace's approximation at each that it found, if any.
        complete: Whether its allowance was enough.
    """

    def __init__(self, density: Density) -> None:
        self.density, space = density, density.space
        discrete = any(site.discrete for site in space.sites.values())
        self.suits = space.dim <= _MOST_DIM and not (discrete or density.traits.noisy)
        self._first = self._trail = torch.zeros(
            0, space.dim + 2, dtype=space.dtype, device=space.device
        )
        self.reset()

    def reset(self) -> None:
        """Forget what was found, but not the starts."""
        self.due, self.complete = self.suits, False
        self.modes: Mixture | None = None
        self._plan: Plan | None = None
        self._answers: list[tuple[Tensor, Tensor]] = []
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
        points = None if live is None else live.asked
        if (
            live is None
            or points is None
            or len(points) > min(left, live.plan.allowance - live.spent)
        ):
            self.reset()
            self.due, self.modes = False, None if live is None else live.laplace()
            self.complete = live is not None and live.is_complete
            return
        position = live.model.position(points)
        rows = as_rows(self.density(position, position.new_ones(len(position))))
        self.density.raise_on_infinite()
        self._answers.append((points, rows))
        live.tell(rows)

    def _replayed(self) -> _Searching | None:
        """A search that has had the answers so far; None if the prior has no width to step by."""
        assert self._plan is not None
        with aside(self._plan.seed, self.density.space.device):
            try:  # Its calls are answered here, so the model needs only the parameters.
                model = model_of(Density(Target(), self.density.space))
            except ValueError:
                return None
        live = _Searching(model, self._first, self._plan)
        for index, (points, rows) in enumerate(self._answers):
            # Another processor rounds differently, and may take another path.
            asked = live.asked
            if asked is None or asked.shape != points.shape or not asked.allclose(points):
                del self._answers[index:]
                break
            live.tell(rows)
        return live

    def pack(self) -> dict[str, Any]:
        return {
            "starts": [self._first, self._trail],
            "due": self.due,
            "complete": self.complete,
            "modes": self.modes and self.modes._asdict(),
            "plan": self._plan and self._plan._asdict(),
            "answers": list(self._answers),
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
        self._answers = [(points.to(device), rows.to(device)) for points, rows in saved["answers"]]
