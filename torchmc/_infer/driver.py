"""Search, learn and check: what to do next, and when to stop."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchmc._engine.check import Check, Verdict, candidates_wanted, draw_candidates, forecast
from torchmc._engine.design import Design
from torchmc._engine.doubts import doubts_of
from torchmc._engine.drawing import Particles, laplace
from torchmc._engine.emulator import Focus
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.model import Model
from torchmc._engine.modes import group
from torchmc._engine.optimiser import Asking, Optimum
from torchmc._engine.search import Search
from torchmc._engine.surrogate import Learner, Surrogate
from torchmc._infer.evaluator import Evaluator, Ticket

# The share of a budget that the search may take before there is an answer.
_SEARCH_SHARE = 0.55
# A wave of calls is this share of all that were spent on learning, so that fits stay few.
_WAVE_SHARE = 0.3
# Learning goes on while it has cost less than this many times what it could still save a check.
_LEARNING_PER_SAVING = 2.0
# A check is first looked at after this many picks.
_FIRST_LOOK = 40
# Candidates whose own noise takes more of the tolerance than this are not worth a check.
_MOST_NOISE = 0.75
# No check begins while a surrogate is known to lack this share of the tolerance in mass.
_LACK = 0.1
# Calls in one ticket: enough to batch the free work, and few enough to show progress.
_TICKET = 128
# Idle workers get spare points if a call takes this many seconds, within this share of the budget.
_SLOW_CALL, _SPARE_SHARE = 0.2, 0.3
_PLAIN = "num_checks", "num_learned", "num_seeded", "needs", "path"


class Driver:
    """The whole algorithm, as a generator that yields whenever it waits for evaluations.

    Args:
        model: The one to learn, if it is not the evaluator's.

    Attributes:
        doing: A few words for the progress bar.
        check: The one that is under way, or that has passed.
        roughness: The sd of the log likelihood about any surrogate, however good.
        best: Of the checks so far, the one to answer with.
        sketch: Unchecked draws of the last surrogate, their log weights and its log density.
        remedy: What to do, if more calls would not help.
        path: For each look at a check, the evaluations spent, the error and the log evidence.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        tolerance: float,
        exact: bool,
        unsearched: float | None,
        model: Model | None = None,
    ) -> None:
        self.evaluator, self.tolerance, self._unsearched = evaluator, tolerance, unsearched
        self.exact, self.roughness = exact or evaluator.model.noisy, 0.0
        self._use(model or evaluator.model)
        self.check: Check | None = None
        self.best: Check | None = None
        self.sketch: tuple[Tensor, Tensor, Tensor] | None = None
        self.remedy: str | None = None
        self.doing = "searching"
        self.path: list[tuple[int, float, float]] = []
        self.num_checks = self.num_learned = self.num_seeded = 0
        # What each fit was expected to need of a check, or was found to.
        self.needs: list[float] = []
        # The surrogates of `check` and `best`, by their numbers, unless the run was resumed.
        self._surrogates: dict[int, Surrogate] = {}
        self._open: list[tuple[Tensor, Ticket]] = []
        self._init: Tensor | None = None
        # After a check that has failed, the next waits until learning has cost this much.
        self._due, self._ended = 0.0, False
        self._spare: list[tuple[bool, Ticket]] = []

    def _use(self, model: Model) -> None:
        self.model, self.design, self._learner = model, Design(model), Learner(model)
        self.search = Search(model, lambda: self.table, self._unsearched)

    @property
    def table(self) -> Evaluated:
        """The calls to learn from."""
        return self.evaluator.table

    @property
    def all_rows(self) -> Evaluated:
        """The `table`, and any other calls."""
        return self.table

    @property
    def has_mass(self) -> bool:
        return self.evaluator.has_mass

    @property
    def obstacle(self) -> str | None:
        """Why a check is hard to pass, if that is known."""
        return None

    def _relayed(self, asking: Asking) -> Asking:
        return asking

    def _lifted(self, points: Tensor, *, whole: bool = False) -> Tensor:
        """What to ask the evaluator for: in order to learn, or to check `whole` draws."""
        return points

    def _log_density(self, answer: Evaluated) -> Tensor:
        return answer.log_density

    def _finished(
        self, surrogate: Surrogate, cold: Particles
    ) -> Generator[None, None, tuple[Surrogate, Particles]]:
        """The surrogate as it is to be checked, and its population."""
        yield
        return surrogate, cold

    def begin(self, init: Tensor | None) -> None:
        """Start afresh, from what an archive holds and from the position `init` `[1, D]`."""
        if init is not None:
            self._init = self.model.coordinates.points(init.double())
        if (stored := self.evaluator.begin()) is not None:
            self.search.offer(stored)

    def flow(self) -> Iterator[None]:
        evaluator = self.evaluator
        if self._init is not None:
            self.search.offer((yield from evaluator.answered(self._init)), urgent=True)
            self._init = None
        if self.check is None:
            yield from self._search(_SEARCH_SHARE)
        if not self.has_mass:
            yield from self._search(1.0, until=lambda: self.has_mass)
        while self.has_mass and (evaluator.left or self.check):
            if self.check is None:
                yield from self._learn()
            elif (yield from self._measure(self.check)):
                yield from self._search(1.0)
                if not (self._new_modes() and evaluator.left):
                    break
                self.check = self.best = None
        self._ended = True

    @property
    def has_searched(self) -> bool:
        """Whether the search is finished, and the surrogate has seen every mode that it found."""
        cut_off = self.doing == "searching" and not self._ended
        return self.search.is_settled and not (cut_off or self._new_modes())

    def keep_busy(self) -> None:
        """Give idle workers draws from the prior, or from the design once there is one."""
        evaluator, design, workers = self.evaluator, self.design, self.evaluator.num_workers
        for drawn, ticket in self._spare:
            if drawn and ticket.answer is not None:
                self.search.offer(ticket.answer, drawn=True)
        self._spare = [(drawn, ticket) for drawn, ticket in self._spare if ticket.answer is None]
        if workers == 1 or self.check or evaluator.seconds_per_call < _SLOW_CALL:
            return
        while evaluator.num_pending < workers and evaluator.spent < evaluator.limit * _SPARE_SHARE:
            points = (
                design.drawer.hot.mixture.sample(1) if design.waves else self.model.draw_prior(1)
            )
            self._spare.append((not design.waves, evaluator.request(points)))

    def _search(self, share: float, until: Callable[[], bool] = lambda: False) -> Iterator[None]:
        evaluator, self.doing = self.evaluator, "searching"

        def room() -> float:
            return 0 if until() else math.ceil(share * evaluator.limit) - evaluator.spent

        yield from evaluator.served(self._relayed(self.search.run(room, evaluator.num_workers)))

    def _new_modes(self) -> list[Optimum]:
        fresh = self.search.optima[self.num_seeded :]
        return [mode for mode in self.search.modes if any(mode is other for other in fresh)]

    def _learn(self) -> Iterator[None]:
        """One fit, and then a wave of calls or a new check."""
        evaluator, design = self.evaluator, self.design
        if self.search.notice(self.table):
            yield from self._search((1 + _SEARCH_SHARE) / 2)
        self.doing = "learning"
        focus = design.focus(self.table, self.search.starts)
        if new := [mode for mode in self._new_modes() if not design.surrounds(self.table, mode)]:
            around = laplace(self.model, new, design.last_beta)
            assert around is not None
            count = int(min(self.model.least_design * len(new) ** 0.7, evaluator.left / 4))
            yield from self._evaluate(around.sample(count + 1), design.last_beta)
            focus = design.focus(self.table, self.search.starts)
        self.num_seeded, modes = len(self.search.optima), self.search.modes
        surrogate = self._learner.fit(self.table, focus, modes)
        yield
        design.cool(surrogate, modes)
        self._keep_sketch(surrogate, design.drawer.hot.points, design.beta)
        count = self._wave_size(self.num_learned)
        cold, last = None, evaluator.left < 2 * count + 2 * _FIRST_LOOK
        if design.beta == design.last_beta or last:
            yield
            cold = design.posterior(surrogate, modes, self.table)
            self._keep_sketch(surrogate, cold.points, 1.0)
            if last or (self._is_ready(surrogate, cold, count) and self.num_learned >= self._due):
                self._offer_groups(surrogate, cold)
                yield from self._search(_SEARCH_SHARE)
                if last or not (
                    self._new_modes() or (yield from self._lacks_mass(surrogate, cold))
                ):
                    self._open_check(*(yield from self._finished(surrogate, cold)), last)
                if self.check is not None or self._new_modes():
                    return
        yield from self._evaluate(design.choose(surrogate, cold, count), design.beta)

    def _keep_sketch(self, surrogate: Surrogate, points: Tensor, beta: float) -> None:
        terms = surrogate(points)
        log_density = terms.tempered(1.0)
        logs = (log_density - terms.tempered(beta)).nan_to_num(-math.inf, -math.inf, -math.inf)
        if logs.isfinite().any():
            self.sketch = points, logs, log_density

    def _wave_size(self, spent: int) -> int:
        least = self.model.least_design * max(len(self.search.modes), 1) ** 0.5
        return int(max(least, _WAVE_SHARE * spent, self.evaluator.num_workers))

    def _evaluate(self, points: Tensor, beta: float) -> Iterator[None]:
        evaluator = self.evaluator
        first, before = len(self.table.points), evaluator.spent
        for part in points[self.model.coordinates.contains(points)].split(
            _TICKET * evaluator.num_workers
        ):
            yield from evaluator.answered(self._lifted(part))
        self.design.waves.append((beta, first, len(self.table.points)))
        self.num_learned += max(evaluator.spent - before, 1)

    def _need(self, sds: Tensor) -> float:
        sds, dim = (sds.square() + self.roughness**2).sqrt(), self.evaluator.model.dim
        return forecast(sds, dim, self.tolerance, self.num_checks + 1, self.exact)

    @property
    def _least_need(self) -> float:
        """That of a perfect surrogate."""
        return self._need(self.model.coordinates.centre.new_zeros(1000))

    def _is_ready(self, surrogate: Surrogate, cold: Particles, wave: int) -> bool:
        """Whether a check now is likely to cost less than more learning and a check then."""
        sds = surrogate.sd(cold.points[:1000])
        need, grown = self._need(sds), self.design.has_grown(surrogate, cold)
        self.needs.append(need)
        return not grown and self._is_worth_checking(need - self._least_need, need, wave)

    def _is_worth_checking(self, saving: float, need: float, wave: int) -> bool:
        """`saving` is what a perfect surrogate would take off the `need` of this one."""
        left = self.evaluator.left
        if need > left:
            return False
        stalled = len(self.needs) > 4 and min(self.needs[-3:]) > 0.8 * min(self.needs[:-3])
        cheap = saving < max(wave, self.num_learned / _LEARNING_PER_SAVING)
        return cheap or (stalled and need < 8 * self.num_learned) or need + wave > left

    def _lacks_mass(self, surrogate: Surrogate, cold: Particles) -> Generator[None, None, bool]:
        """Whether calls find mass at points that the surrogate rules out, but is unsure of."""
        if (doubts := doubts_of(surrogate, cold.points)) is None:
            return False
        first = len(self.table.points)
        answer = yield from self.evaluator.answered(self._lifted(doubts.points))
        lacks = doubts.missed(self._log_density(answer)) > _LACK * self.tolerance
        if lacks:
            self.design.waves.append((self.design.last_beta, first, len(self.table.points)))
        return lacks

    def _offer_groups(self, surrogate: Surrogate, cold: Particles) -> None:
        """A mode of the surrogate that holds no known optimum gives the search its best row."""
        points, table, optima = cold.points, self.table, self.search.optima
        if not optima:
            return
        labels, heights = cold.mixture.log_joint(points).argmax(0), surrogate(points).tempered(1.0)
        heights = heights + self.model.funnel(points)
        groups = group(self.model.coordinates, points, torch.ones_like(heights), heights, labels)
        known = groups(torch.stack([mode.point for mode in self.search.modes]))
        for number in groups.numbers[~torch.isin(groups.numbers, known)].unique():
            best, row = table.log_density.where(groups(table.points) == number, -math.inf).max(0)
            if best.isfinite():
                self.search.offer(table.take(row[None]), urgent=True)

    def _open_check(self, surrogate: Surrogate, cold: Particles, last: bool) -> None:
        design, dim = self.design, self.evaluator.model.dim
        # A long check must not run out of candidates to pick.
        picks = min(self._need(surrogate.sd(cold.points[:1000])), self.evaluator.left)
        wanted = max(candidates_wanted(dim, self.tolerance), picks)
        proposal = design.drawer.sampler(surrogate, self.search.modes, cold)
        candidates = draw_candidates(surrogate, proposal, cold.mixture, design.last_beta, wanted)
        if candidates is not None and (last or candidates.noise < _MOST_NOISE * self.tolerance):
            self.num_checks += 1
            self.check = Check(candidates, self.num_checks, dim)
            self._surrogates[self.num_checks] = surrogate
        else:
            design.drawer.needs_flow = True

    def _measure(self, check: Check) -> Generator[None, None, bool]:
        """Look at ever more picks, until the check passes or a new fit promises to do so sooner."""
        evaluator, self.doing = self.evaluator, "checking"
        first, before = len(self.table.points), evaluator.spent
        self._ask(check, check.waiting.nonzero()[:, 0])
        goal, passed = max(_FIRST_LOOK, len(check.picks)), False
        while True:
            yield from self._pick(check, goal)
            count, verdict = check.num_answered, self.judge(check)
            if verdict is None:
                break
            self.path.append((evaluator.spent, verdict.error, verdict.log_evidence))
            passed, more = verdict.error <= self.tolerance, verdict.needed - count
            self.needs[-1:] = [verdict.needed]
            wave = self._wave_size(self.num_learned + count)
            final = evaluator.left < 2 * (wave + max(count, _FIRST_LOOK))
            saving = more - self._least_need
            if passed or not evaluator.left or count > 10 * len(check.real):
                break
            # A check that is given up has used its share of the miss rate, so it gets some grace.
            if not (final or self._is_worth_checking(saving / 2, more, wave)):
                break
            goal = count + int(min(max(1.02 * more, count / 20) + 1, count))
        evaluator.withdraw()
        self.design.waves.append((self.design.last_beta, first, len(self.table.points)))
        self.best = check if passed else self._better(check, self.best)
        self._surrogates = {
            k: s for k, s in self._surrogates.items() if self.best and k == self.best.number
        }
        if not passed:
            self.check, self._open = None, []
            self._due = (1 + _WAVE_SHARE) * self.num_learned
            self.num_learned += evaluator.spent - before
        return passed

    def _ask(self, check: Check, rows: Tensor) -> None:
        if len(rows):
            points = self._lifted(check.candidates.points[rows], whole=True)
            self._open.append((rows, self.evaluator.request(points)))

    def _pick(self, check: Check, goal: int) -> Iterator[None]:
        """Until `goal` picks are answered, or the budget ends."""
        evaluator = self.evaluator
        while True:
            self.take_answers()
            workers = evaluator.num_workers
            while evaluator.left and evaluator.num_pending < workers + workers // 4:
                size = min(_TICKET, goal - len(check.picks)) if workers == 1 else 1 + workers // 8
                if size < 1 or check.num_answered >= goal:
                    break
                self._ask(check, check.pick(min(size, evaluator.left)))
            self.take_answers()
            if check.num_answered >= goal or not evaluator.num_pending:
                return
            yield

    def take_answers(self) -> None:
        """Tell the check of the calls that have ended."""
        for rows, ticket in self._open:
            if ticket.answer is not None and self.check is not None:
                made = torch.ones_like(rows, dtype=torch.bool)
                made[ticket.skipped] = False
                self.check.tell(rows[made], self._log_density(ticket.answer)[made])
        self._open = [(rows, ticket) for rows, ticket in self._open if ticket.answer is None]

    def judge(self, check: Check | None) -> Verdict | None:
        return None if check is None else check.judge(self.tolerance, self.exact)

    def _better(self, check: Check | None, earlier: Check | None) -> Check | None:
        """The one of less error, unless the later has found far more mass."""
        new, old = self.judge(check), self.judge(earlier)
        if new is None or old is None:
            return earlier if new is None and old is not None else check if new else None
        return (
            check if new.error <= old.error or new.log_evidence > old.log_evidence + 1 else earlier
        )

    def answer(self) -> Check | None:
        """The check to answer with now, if any has a verdict."""
        self.take_answers()
        return self._better(self.check, self.best)

    def surrogate_of(self, check: Check, weights: Tensor) -> Surrogate:
        """The one that `check` is of, or after a resume a new fit that has not seen its picks."""
        if check.number in self._surrogates:
            return self._surrogates[check.number]
        table, points = self.table, check.candidates.points
        table = table.take(~torch.isin(table.log_density, check.real[check.real.isfinite()]))
        focus = self.design.focus(self.table, self.search.starts)
        typical = points[torch.multinomial(weights, 1000, replacement=True)]
        focus = Focus(typical, focus.level, torch.zeros_like(table.failed), focus.beta)
        return self._learner.fit(table, focus, self.search.modes)

    def pack(self) -> dict[str, Any]:
        """What was paid for, in tensors and primitives. What was learned is fitted again."""
        self.take_answers()
        plain = {key: getattr(self, key) for key in _PLAIN}
        return plain | {
            "needs": list(self.needs),
            "path": list(self.path),
            "init": self._init,
            "search": self.search.pack(),
            "design": self.design.pack(),
            "check": self.check and self.check.pack(),
            "best": self.best.pack() if self.best and self.best is not self.check else None,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Go on from `pack`. Given a path alone, search again, from the evaluations there are."""
        if "search" not in saved:
            self.path = list(saved["path"])
            if self.has_mass:
                self.search.offer(self.table)
            return
        vars(self).update({key: saved[key] for key in _PLAIN}, _init=saved["init"])
        self.search.restore(saved["search"])
        self.design.restore(saved["design"])
        self.check, self.best = (
            saved[key] and Check.unpack(saved[key], self.evaluator.model.dim)
            for key in ("check", "best")
        )
