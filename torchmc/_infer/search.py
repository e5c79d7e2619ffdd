"""The search for every mode: draws from the prior, and climbs from the best and the oddest."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchmc._infer.climbers import Asking, Climber, new_climber
from torchmc._infer.evaluator import Evaluator, Ticket
from torchmc._learn.coordinates import TURN
from torchmc._learn.evaluated import Evaluated, joined

# A peak this many nats of mass below the best is not worth counting, rough as masses are here.
_MINOR = 7.0
# Fewer climbs than this say nothing about other modes.
FEWEST_CLIMBS = 4
# Starts lie at least this many prior sds from each other and from known peaks.
_SPACING = 0.3
# Where a path between two points is tested. Simple fractions would meet evenly spaced modes.
_PROBES = 0.41, 0.73
# Stored points span the prior if they reach this many sds to both sides, on every axis.
_SPAN = 0.9
# Once there is a start, the prior is drawn from at most this many times as often as is usual.
_MOST_DRAWS = 30
# A second look draws up to this many times the first's starts.
_SECOND_DRAWS = 10
# It makes this many climbs if there are several modes. If there is one, it brings the climbs to
# this total: a mode that one climb in ten leads to is otherwise missed as often as not.
_SECOND_CLIMBS = 13


@dataclass
class Peak:
    """Where climbs have ended.

    Attributes:
        factor: `[D, D]`, a square root of the covariance there.
        hits: How many climbs ended here.
    """

    point: Tensor
    value: float
    factor: Tensor
    hits: int = 1

    @property
    def log_mass(self) -> float:
        return self.value + torch.linalg.slogdet(self.factor)[1].item()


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
        tried: `[N, D]`, the starts of all climbs so far.
        num_drawn: How many starts have come from the prior, or stand in for such.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.model = evaluator, evaluator.model
        self.peaks: list[Peak] = []
        self.num_climbs = self.last_news = 0
        self.tried = self.model.coordinates.centre.new_zeros(0, self.model.dim)
        self.starts: Evaluated | None = None
        self._climbs: list[_Climb] = []
        self._shapes: list[Peak] = []
        self._awaited: list[Ticket] = []
        self._launched = self.num_drawn = 0
        slow = len(self.model.slow)
        self.first_draws = (6 if self.model.has_outputs else 20) * (slow + 1)
        # What a climb costs, roughly.
        self.climb_cost = 7 * (slow + 1) if self.model.has_outputs else 15 * (slow + 2)

    @property
    def major(self) -> list[Peak]:
        masses = [peak.log_mass for peak in self.peaks]
        return [
            p for p, mass in zip(self.peaks, masses, strict=True) if mass > max(masses) - _MINOR
        ]

    def suggest(self, points: Tensor) -> None:
        """Evaluate `points` `[N, D]`, to start from."""
        if len(points):
            self._awaited.append(self.evaluator.request(points))

    def hint(self, stored: Evaluated | None) -> None:
        """Start from earlier evaluations: in place of prior draws if they span the prior."""
        if stored is None:
            return
        points = stored.points[:, self.model.slow]
        points = points - self.model.coordinates.periodic[self.model.slow] * TURN / 2
        spans = (points.amin(0) < -_SPAN).all() and (points.amax(0) > _SPAN).all()
        if spans and len(points) >= self.first_draws:
            self.num_drawn = self.first_draws
            self._offer(stored)
        else:  # the others would all lead to the same peak, and pass for independent climbs
            self._offer(stored.take(stored.log_density.argmax()[None]))

    def open_starts(self) -> Tensor:
        """`[N, D]`, the points to `suggest` in order to go on from here."""
        parts = [self.tried[:0], *(ticket.points for ticket in self._awaited)]
        parts += [climb.climber.point[None] for climb in self._climbs]
        return torch.cat(parts if self.starts is None else [self.starts.points, *parts])

    def begin(self, limit: int) -> Iterator[None]:
        """Draw from the prior until something has density, and climb until `limit` is spent."""
        count = min(self.first_draws, max(1, limit // 4))
        yield from self.draw(max(count - self.num_drawn, 0), limit)
        while self.starts is None and self.evaluator.left:
            yield from self.draw(self.first_draws, self.evaluator.limit)
        if self.starts is not None and not self.model.noisy:
            yield from self.run(limit)

    def draw(self, count: int, limit: float) -> Iterator[None]:
        """Evaluate `count` more prior draws as starts; more, up to `limit`, while few succeed."""
        evaluator, goal = self.evaluator, self.num_drawn + count
        workers = evaluator.num_workers
        wanted = 0 if self.starts is None else len(self.starts.points)
        wanted += min(count // 2, 2 * FEWEST_CLIMBS)
        while True:
            self._take_starts()
            found = 0 if self.starts is None else len(self.starts.points)
            room = int(min(limit - evaluator.spent, evaluator.left))
            # Where density is rare, more starts are not worth what the climbs need.
            if found and self.num_drawn >= min(limit / 4, _MOST_DRAWS * self.first_draws):
                wanted = 0
            # With workers, climbs begin while the last draws are still under way.
            if (self.num_drawn >= goal and found >= wanted) or room < 1:
                if not self._awaited or (workers > 1 and found and evaluator.num_pending < workers):
                    return
            elif evaluator.num_pending < workers + workers // 8:
                size = max(count, self.num_drawn // 8) if workers == 1 else 1 + workers // 8
                self.suggest(self.model.draw_prior(min(size, room)))
                self.num_drawn += min(size, room)
                if workers > 1 and self.num_drawn % (4 * workers):
                    continue
            yield

    def _take_starts(self) -> None:
        answers = [ticket.answer for ticket in self._awaited if ticket.answer is not None]
        if answers:
            self._awaited = [ticket for ticket in self._awaited if ticket.answer is None]
            self._offer(self.model.with_best_fast(joined(answers)))

    def _offer(self, rows: Evaluated) -> None:
        rows = rows.take(rows.log_density.isfinite())
        if len(rows.points):
            self.starts = rows if self.starts is None else joined([self.starts, rows])

    def shortfall(self) -> int:
        """How many more climbs are wanted before the peaks found so far are taken to be all.

        It is negative if more than enough have ended.
        """
        major = self.major
        if not major:
            return FEWEST_CLIMBS
        # The more peaks there are, even low ones, the smaller a basin is likely to be.
        minor = min(len(self.peaks) - len(major), 12)
        patience = 2 + 4 * min(len(major), 10) + minor
        best = max(major, key=lambda peak: peak.log_mass)
        lonely = best.hits < 3 and self.num_climbs < 4 * patience
        wanted = self.last_news + patience - self.num_climbs
        return max(wanted, 1) if lonely else wanted

    def run(self, limit: float, more: int = 0) -> Iterator[None]:
        """Climb until satisfied, and for `more` climbs at least, or until `limit` is spent."""
        evaluator, fewest = self.evaluator, self.num_climbs + more
        self._launched = self.num_climbs
        while True:
            self._advance()
            # Quick climbs end at low peaks, so those that overtook another count as half.
            overtaken = self._launched - min(
                (c.number for c in self._climbs), default=self._launched
            )
            overtaken -= len(self._climbs)
            wanted = max(self.shortfall() + overtaken // 2, fewest - self.num_climbs)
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
                if not self._launch():
                    before = evaluator.spent
                    yield from self.draw(3 * len(self.model.slow), limit)
                    if not self._launch():
                        if not self._climbs and (before == evaluator.spent or self._is_barren()):
                            return
                        break
            yield
        for climb in self._climbs:
            if climb.climber.value > max((peak.value for peak in self.peaks), default=-math.inf):
                self._found(climb.climber)
        self._climbs.clear()

    def look_again(self, shapes: list[Peak], limit: float) -> Iterator[None]:
        """Climb from the starts that lie highest above the measured `shapes` of the known modes.

        Where there are several modes there are often more, so the prior is drawn from again.
        """
        several = len(shapes) > 1
        if several:
            yield from self.draw(min(2 * len(shapes), _SECOND_DRAWS) * self.first_draws, limit)
        self._shapes = shapes
        if (more := _SECOND_CLIMBS - (0 if several else self.num_climbs)) > 0:
            yield from self.run(limit, more=more)
        self._shapes = []

    def _is_barren(self) -> bool:
        few = self.starts is None or len(self.starts.points) < FEWEST_CLIMBS
        return few and self.num_drawn > 2 * _MOST_DRAWS * self.first_draws

    def _has_idle(self) -> bool:
        return self.evaluator.num_pending < self.evaluator.num_workers and (
            self.evaluator.num_workers > 1 or not self._climbs
        )

    def _advance(self) -> None:
        self._take_starts()
        for climb in list(self._climbs):
            if climb.ticket.answer is None or climb.ticket.skipped:
                continue
            try:
                climb.ticket = self.evaluator.request(climb.course.send(climb.ticket.answer))
            except StopIteration:
                self._climbs.remove(climb)
                self.num_climbs += 1

    def _launch(self) -> bool:
        start = self._next_start()
        if start is None:
            return False
        climber = new_climber(self.model, start, self.evaluator.table)
        course = self._course(climber)
        self.tried = torch.cat([self.tried, start.points])
        if (points := next(course, None)) is None:
            self.num_climbs += 1
        else:
            ticket = self.evaluator.request(points)
            self._climbs.append(_Climb(climber, course, ticket, self._launched))
        self._launched += 1
        return True

    def _next_start(self) -> Evaluated | None:
        """In turn the highest start, and the highest for its distance from the peaks."""
        if self.starts is None:
            return None
        points, values, slow = self.starts.points, self.starts.log_density, self.model.slow
        near = self.model.coordinates.near
        gaps = torch.full_like(values, math.inf)
        for other in self.tried:
            gaps = gaps.minimum((near(points, other) - other)[:, slow].norm(dim=1))
        # Where little of the prior has any density, the starts all lie close together.
        spacing = _SPACING * min(1.0, 2 * len(values) / max(self.num_drawn, 1)) ** (2 / len(slow))
        free = gaps > spacing
        if not free.any() or free.sum() < min(len(self.tried), 2 * len(free) // 3):
            return None
        scores = values
        if self._shapes and self._launched % 3 >= (1 if len(self._shapes) == 1 else 2):
            # High starts crowd round the known modes, so go where no climb has begun.
            scores = gaps * (values >= values.median())
        elif self.peaks and (self._launched % 2 or self._shapes):
            # A point that is far higher than the known peaks predict lies on another's slope.
            scores = self._oddness(self.starts)
        return self.starts.take(scores.masked_fill(~free, -math.inf).argmax()[None])

    def _oddness(self, starts: Evaluated) -> Tensor:
        """`[N]`, the higher the less each start has fallen for its distance from the peaks."""
        model, peaks = self.model, self._shapes or self.major
        tops = starts._replace(
            points=torch.stack([peak.point for peak in peaks]),
            log_density=starts.points.new_tensor([peak.value for peak in peaks]),
        )
        drops = (model.plain_log_density(tops)[:, None] - model.plain_log_density(starts)).relu()
        offsets = torch.stack([model.coordinates.offsets(starts.points, p.point) for p in peaks])
        factors = torch.stack([peak.factor for peak in peaks])
        distances = torch.linalg.solve(factors, offsets.mT).square().sum(1)
        ratios = ((drops + 1) / (distances + 1)).amax(0).nan_to_num(1e100, 1e100)
        # In turn, a start must be high as well.
        return -ratios * ((drops.amax(0) + model.dim).sqrt() if self._launched % 2 else 1.0)

    def _distance(self, peak: Peak, points: Tensor) -> Tensor:
        """Squared, in the peak's own units."""
        offsets = self.model.coordinates.near(points, peak.point) - peak.point
        return torch.linalg.solve(peak.factor, offsets.T).square().sum(0)

    def _course(self, climber: Climber) -> Asking:
        """Climb to a new peak, or until it is plain that the way leads to a known one."""
        dim, tested, history = self.model.dim, dict[int, float](), [climber.value]
        if (yield from self._joins(climber, tested, False)):
            return
        for _ in range(60 + 5 * dim):
            yield from climber.advance()
            history.append(climber.value)
            gap = max((peak.value for peak in self.peaks), default=-math.inf) - climber.value
            ended = climber.promise < max(0.1, 0.02 * gap)
            # At its recent pace it would not catch up with the best in many times as long.
            window = 6 + dim // 2
            ended |= len(history) > window and climber.value - history[-window] < max(0.3, gap / 12)
            if (yield from self._joins(climber, tested, ended)):
                return
            if ended:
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
        doubtful = peak.hits < 3 and not any(peak is other for other in self.major)
        if doubtful and not ended and not self.model.has_outputs:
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
        return True

    def _found(self, climber: Climber) -> None:
        self.peaks.append(Peak(climber.point, -math.inf, climber.factor))
        self._note_news(self.peaks[-1], climber)

    def _note_news(self, peak: Peak, climber: Climber) -> None:
        was_major = any(peak is other for other in self.major)
        peak.point, peak.value, peak.factor = climber.point, climber.value, climber.factor
        if not was_major and any(peak is other for other in self.major):
            self.last_news = self.num_climbs + 1
