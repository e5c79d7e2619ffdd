"""The search for every mode: climbs from the best and the oddest starts, until none is news."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchmc._infer.climbers import Asking, Climber, new_climber
from torchmc._infer.evaluator import Evaluator, Ticket
from torchmc._infer.peak import Peak
from torchmc._infer.plateau import flat_coordinates, highest_plateau
from torchmc._infer.starts import FEWEST_CLIMBS, Rule, Starts
from torchmc._learn.evaluated import Evaluated

# A peak this many nats of mass below the best is not worth counting, rough as masses are here.
_MINOR = 7.0
# More than this many peaks count as this many. Among so many, one is news only if it lies within
# these nats of the best: low ones never stop turning up.
_MANY, _NOTABLE = 10, 3.5
# A peak that this many climbs have reached was not found by luck.
_SURE_HITS = 3
# Where a path between two points is tested. Simple fractions would meet evenly spaced modes.
_PROBES = 0.41, 0.73
# A second look draws up to this many times the first's starts, and so does a search from a plateau.
_SECOND_DRAWS = 10
# It makes this many climbs if there are several modes, and this many at least after a screen.
_CLIMBS_FOR_SEVERAL, _FEWEST_AFTER_SCREEN = 6, 2
# If there is one, it brings the climbs to this total: a mode that one climb in ten leads to is
# otherwise missed as often as not.
_SECOND_CLIMBS = 13
# It adds little to a simulator's search that has made this many times as many.
_THOROUGH = 4
# Few draws rise above a plateau, so this share of the evaluations goes on drawing.
_PLATEAU_DRAWS = 1 / 3
# The rules that take turns: at first, and in a second look at one mode or at several.
_FIRST_RULES = Rule.HIGHEST, Rule.ODD_AND_HIGH
_RULES_FOR_ONE: tuple[Rule, ...] = Rule.ASTRAY, Rule.FURTHEST, Rule.ODDEST, Rule.FURTHEST
_RULES_FOR_ONE += Rule.ASTRAY, Rule.FURTHEST, Rule.ODD_AND_HIGH
_RULES_FOR_SEVERAL: tuple[Rule, ...] = Rule.ASTRAY, Rule.ODDEST, Rule.ASTRAY, Rule.ODD_AND_HIGH
_RULES_FOR_SEVERAL += Rule.ASTRAY, Rule.FURTHEST


@dataclass
class _Climb:
    climber: Climber
    course: Asking
    ticket: Ticket
    number: int


class Search:
    """Runs as many climbs at once as keep the workers busy, until new ones find nothing new.

    Attributes:
        num_climbs: How many have ended.
        last_news: What `num_climbs` was when the last peak that matters was found.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.model = evaluator, evaluator.model
        self.starts = Starts(evaluator)
        self.peaks: list[Peak] = []
        self.num_climbs = self.last_news = self._launched = self._turn = 0
        self._climbs: list[_Climb] = []
        slow = len(self.model.slow)
        # What a climb costs, roughly.
        self.climb_cost = 7 * (slow + 1) if self.model.has_outputs else 15 * (slow + 2)

    @property
    def major(self) -> list[Peak]:
        masses = [peak.log_mass for peak in self.peaks]
        return [
            p for p, mass in zip(self.peaks, masses, strict=True) if mass > max(masses) - _MINOR
        ]

    def open_starts(self) -> Tensor:
        """`[N, D]`, the points to suggest as starts in order to go on from here."""
        return torch.cat([self.starts.points, *(c.climber.point[None] for c in self._climbs)])

    def open(self, init: Tensor | None) -> None:
        """Start a fresh run, with what earlier ones have left and any position `init` `[1, D]`."""
        self.starts.hint(self.evaluator.begin())
        if init is not None:
            self.starts.suggest(self.model.coordinates.points(init.double()))

    def draw(self, limit: int) -> Iterator[None]:
        """Draw from the prior until something has density."""
        starts = self.starts
        count = min(starts.usual, max(1, limit // 4))
        yield from starts.draw(max(count - starts.num_drawn, 0), limit)
        while not starts and self.evaluator.left:
            yield from starts.draw(starts.usual, self.evaluator.limit)

    def shortfall(self) -> int:
        """How many more climbs are wanted before the peaks found so far are taken to be all.

        It is negative if more than enough have ended.
        """
        major = self.major
        if not major:
            return FEWEST_CLIMBS
        # The more peaks there are, even low ones, the smaller a basin is likely to be.
        minor = min(len(self.peaks) - len(major), 12)
        patience = 2 + 4 * min(len(major), _MANY) + minor
        if (plateau := self.starts.plateau) is not None:
            patience += _SECOND_CLIMBS
        best = max(major, key=lambda peak: peak.log_mass)
        lonely = best.hits < _SURE_HITS and self.num_climbs < 4 * patience
        lonely |= best is plateau and self.starts.num_drawn < _SECOND_DRAWS * self.starts.usual
        wanted = self.last_news + patience - self.num_climbs
        return max(wanted, 1) if lonely else wanted

    def run(self, limit: float, more: int = 0, shapes: Sequence[Peak] = ()) -> Iterator[None]:
        """Climb until satisfied, and for `more` climbs at least, or until `limit` is spent.

        Args:
            shapes: The known modes as they have been measured, to use in place of the peaks.
        """
        evaluator, starts, fewest = self.evaluator, self.starts, self.num_climbs + more
        if not starts or self.model.noisy:
            return
        self._launched, self._turn = self.num_climbs, 0 if shapes else self.num_climbs
        while True:
            self._advance()
            wanted = max(self.shortfall() + self._num_hasty() // 2, fewest - self.num_climbs)
            spent = evaluator.spent >= limit
            if spent or wanted <= 0:
                # One that is above every known peak is worth finishing, within reason.
                best = max((peak.value for peak in self.peaks), default=-math.inf)
                reserve = evaluator.left < 0.6 * (evaluator.limit - limit)
                leading = [c for c in self._climbs if c.climber.value > best]
                if not leading or reserve or not evaluator.left:
                    break
            room = max(1, (limit - evaluator.spent) / self.climb_cost)
            ended = self.num_climbs
            while (
                not spent
                and wanted > self.num_climbs - ended
                and len(self._climbs) < room
                and self._has_idle()
            ):
                if starts.plateau and starts.num_drawn < _PLATEAU_DRAWS * evaluator.spent:
                    yield from starts.draw(starts.usual, limit)
                if not self._launch(shapes, careful=more > 0):
                    before = evaluator.spent
                    yield from starts.draw(3 * len(self.model.slow), limit)
                    if not self._launch(shapes, careful=more > 0):
                        if not self._climbs and (before == evaluator.spent or starts.is_barren):
                            return
                        break
            yield
        for climb in self._climbs:
            if climb.climber.value > max((peak.value for peak in self.peaks), default=-math.inf):
                self._found(climb.climber)
        self._climbs.clear()

    def look_again(self, shapes: list[Peak], limit: float) -> Iterator[None]:
        """Climb from the starts that the measured `shapes` of the known modes explain least.

        Where there are several modes there are often more, so the prior is drawn from again.
        """
        starts, has_outputs = self.starts, self.model.has_outputs
        if has_outputs and self.num_climbs >= _THOROUGH * _SECOND_CLIMBS:
            return
        more = _SECOND_CLIMBS - self.num_climbs
        if several := len(shapes) > 1:
            goal = (1 + min(2 * len(shapes), _SECOND_DRAWS)) * starts.usual
            yield from starts.draw(max(goal - starts.num_drawn, 0), limit)
            more = _CLIMBS_FOR_SEVERAL
        # A simulator's climbs are so short that with one mode the tests would cost as much.
        if starts and starts.plateau is None and (several or not has_outputs):
            yield from starts.screen(shapes, limit)
            more = max(more, _FEWEST_AFTER_SCREEN)
        if more > 0:
            yield from self.run(limit, more, shapes)

    def _num_hasty(self) -> int:
        """How many climbs have overtaken another. They count as half, as quick ones end low.

        That is no concern once many have reached a best peak which is no plateau.
        """
        best = max(self.peaks, key=lambda peak: peak.log_mass, default=None)
        if best and best.hits >= 2 * _SURE_HITS and best is not self.starts.plateau:
            return 0
        oldest = min((climb.number for climb in self._climbs), default=self._launched)
        return self._launched - oldest - len(self._climbs)

    def _has_idle(self) -> bool:
        return self.evaluator.num_pending < self.evaluator.num_workers and (
            self.evaluator.num_workers > 1 or not self._climbs
        )

    def _advance(self) -> None:
        self.starts.collect()
        self.starts.plateau = highest_plateau(self.model, self.peaks)
        for climb in list(self._climbs):
            if climb.ticket.answer is None or climb.ticket.skipped:
                continue
            try:
                climb.ticket = self.evaluator.request(climb.course.send(climb.ticket.answer))
            except StopIteration:
                self._climbs.remove(climb)
                self.num_climbs += 1

    def _launch(self, shapes: Sequence[Peak], *, careful: bool) -> bool:
        """Start a climb, if there is a start. A `careful` one keeps to its basin, however small."""
        rules = _RULES_FOR_SEVERAL if shapes[1:] else _RULES_FOR_ONE if shapes else _FIRST_RULES
        start = self.starts.take(rules[self._turn % len(rules)], list(shapes) or self.major)
        if start is None:
            return False
        climber = new_climber(self.model, start, self.evaluator.table)
        if careful:
            climber.ceiling = max((peak.value for peak in self.peaks), default=math.inf)
        course = self._course(climber)
        if (points := next(course, None)) is None:
            self.num_climbs += 1
        else:
            ticket = self.evaluator.request(points)
            self._climbs.append(_Climb(climber, course, ticket, self._launched))
        self._launched += 1
        self._turn += 1
        return True

    def _distance(self, peak: Peak, points: Tensor) -> Tensor:
        """Squared, in the peak's own units."""
        offsets = self.model.coordinates.near(points, peak.point) - peak.point
        return torch.linalg.solve(peak.factor, offsets.T).square().sum(0)

    def _course(self, climber: Climber) -> Asking:
        """Climb to a new peak, or until it is plain that the way leads to a known one."""
        dim, tested, history = self.model.dim, dict[int, float](), [climber.value]
        if (yield from self._joins(climber, tested, False)):
            return
        measured_at = -math.inf
        for _ in range(60 + 5 * dim):
            yield from climber.advance()
            history.append(climber.value)
            gap = max((peak.value for peak in self.peaks), default=-math.inf) - climber.value
            ended = climber.promise < max(0.1, 0.02 * gap)
            # At its recent pace it would not catch up with the best in many times as long.
            window = 6 + dim // 2
            ended |= len(history) > window and climber.value - history[-window] < max(0.3, gap / 12)
            num_known = len(self.peaks)
            if (yield from self._joins(climber, tested, ended)):
                return
            if ended and gap < 4 * dim + 20 and climber.value > measured_at + 0.3:
                yield from climber.measure()
                measured_at, history = climber.value, history[-1:]
                ended = climber.promise < max(0.1, 0.02 * gap)
            # With workers, another climb may have reached this very peak in the meantime.
            if ended and len(self.peaks) == num_known:
                break
        self._found(climber)

    def _joins(
        self, climber: Climber, tested: dict[int, float], ended: bool
    ) -> Generator[Tensor, Evaluated, bool]:
        """Whether the climber is on a known peak's slope, with no valley between the two."""
        if not self.peaks:
            return False
        dim = self.model.dim
        distances = [self._distance(peak, climber.point[None]).item() for peak in self.peaks]
        index = min(range(len(distances)), key=distances.__getitem__)
        peak = self.peaks[index]
        drop = peak.value - climber.value
        if not ended and not 0 < drop < min(2 * dim + 10, tested.get(index, math.inf) / 3):
            return False
        # A climb on differences may have stalled at a saddle, which must not stop the next ones.
        doubtful = peak.hits < _SURE_HITS and not any(peak is other for other in self.major)
        doubtful &= not self.model.has_outputs
        # A plateau is as wide as the prior, so that every start seems to lie on its slope.
        if not ended and (doubtful or peak is self.starts.plateau):
            return False
        if ended and abs(drop) > 4 * dim + 20:
            return False
        tested[index] = drop
        if distances[index] > dim + 2 * abs(drop) or abs(drop) > dim:
            ends = peak.point, self.model.coordinates.near(climber.point, peak.point)
            (high, low), top = ends if drop > 0 else ends[::-1], max(peak.value, climber.value)
            for share in _PROBES:
                value = (yield high.lerp(low, share)[None]).log_density.item()
                if not value > top - abs(drop) * share**1.4 - 1:
                    return False
        peak.hits += 1
        if drop < -1:
            self._note_news(peak, climber)
        if peak.hits == _SURE_HITS:
            peak.flat = yield from flat_coordinates(self.model, peak)
        return True

    def _found(self, climber: Climber) -> None:
        self.peaks.append(Peak(climber.point, -math.inf, climber.factor))
        self._note_news(self.peaks[-1], climber)

    def _note_news(self, peak: Peak, climber: Climber) -> None:
        was_major = any(peak is other for other in self.major)
        peak.point, peak.value, peak.factor = climber.point, climber.value, climber.factor
        major = self.major
        notable = len(major) <= _MANY or all(peak.log_mass > p.log_mass - _NOTABLE for p in major)
        if not was_major and notable and any(peak is other for other in major):
            self.last_news = self.num_climbs + 1
