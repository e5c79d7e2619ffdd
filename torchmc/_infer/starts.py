"""Where climbs begin: draws from the prior, and the choice among them."""

import enum
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._infer.evaluator import Evaluator, Ticket
from torchmc._infer.peak import Peak
from torchmc._infer.plateau import is_level, moved_onto
from torchmc._infer.screen import Screen, peak_heights
from torchmc._learn.coordinates import TURN
from torchmc._learn.evaluated import Evaluated, joined

# Fewer climbs than this say nothing about other modes.
FEWEST_CLIMBS = 4
# Starts lie at least this many prior sds from each other.
_SPACING = 0.3
# A doubtful one may be nearer: its basin may be so small that the neighbour's climb missed it.
_DOUBTFUL_SPACING = 0.05
# Stored points span the prior if they reach this many sds to both sides, on every axis.
_SPAN = 0.9
# Once there is a start, the prior is drawn from at most this many times as often as is usual.
_MOST_DRAWS = 30
# Evaluations that must be left for each start that is screened: its tests, and a share for climbs.
_SCREEN_COST = 4


class Rule(enum.Enum):
    """Which start to take."""

    HIGHEST = enum.auto()
    # One that is far higher than the known peaks predict lies on another's slope.
    ODDEST = enum.auto()
    ODD_AND_HIGH = enum.auto()
    # High starts crowd round the known modes, so this goes where no climb has begun.
    FURTHEST = enum.auto()
    # Of those that have been screened, the one whose slope the known peaks explain least.
    ASTRAY = enum.auto()


class Starts:
    """The evaluated points from which a climb may begin.

    Attributes:
        rows: Those with any density, or None.
        tried: `[N, D]`, the starts of all climbs so far.
        num_drawn: How many have come from the prior, or stand in for such.
        usual: How many are drawn at first.
        plateau: If there is one, further draws are made on it.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.model = evaluator, evaluator.model
        self.rows: Evaluated | None = None
        self.tried = self.model.coordinates.centre.new_zeros(0, self.model.dim)
        self.num_drawn = 0
        self.usual = (6 if self.model.has_outputs else 20) * (len(self.model.slow) + 1)
        self.plateau: Peak | None = None
        self._awaited: list[Ticket] = []
        self._fair: list[Ticket] = []
        self._gaps, self._screen = self.tried[:, 0], Screen(evaluator)

    def __len__(self) -> int:
        return 0 if self.rows is None else len(self.rows.points)

    @property
    def is_barren(self) -> bool:
        return len(self) < FEWEST_CLIMBS and self.num_drawn > 2 * _MOST_DRAWS * self.usual

    @property
    def points(self) -> Tensor:
        """`[N, D]`, with those that are still being evaluated."""
        known = self.tried[:0] if self.rows is None else self.rows.points
        return torch.cat([known, *(ticket.points for ticket in self._awaited)])

    @property
    def log_evidence(self) -> float:
        """By the draws from the prior alone. It is seldom much too high, and often far too low."""
        if not (answers := [ticket.answer for ticket in self._fair if ticket.answer is not None]):
            return -math.inf
        rows = joined(answers)
        logs = (rows.log_density - self.model.log_prior(rows.points)).nan_to_num(-math.inf)
        return logs.logsumexp(0).item() - math.log(len(logs))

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
        if spans and len(points) >= self.usual:
            self.num_drawn = self.usual
            self._offer(stored)
            # Most were picked by an earlier run, and testing them all would cost as much again.
            self._screen.waive(len(self))
        else:  # the others would all lead to the same peak, and pass for independent climbs
            self._offer(stored.take(stored.log_density.argmax()[None]))

    def draw(self, count: int, limit: float) -> Iterator[None]:
        """Evaluate `count` more prior draws; more, up to `limit`, while few have any density."""
        evaluator, goal = self.evaluator, self.num_drawn + count
        workers, wanted = evaluator.num_workers, len(self) + min(count // 2, 2 * FEWEST_CLIMBS)
        while True:
            self.collect()
            room = int(min(limit - evaluator.spent, evaluator.left))
            # Where density is rare, more starts are not worth what the climbs need.
            if len(self) and self.num_drawn >= min(limit / 4, _MOST_DRAWS * self.usual):
                wanted = 0
            # With workers, climbs begin while the last draws are still under way.
            if (self.num_drawn >= goal and len(self) >= wanted) or room < 1:
                idle = workers > 1 and len(self) and evaluator.num_pending < workers
                if not self._awaited or idle:
                    return
            elif evaluator.num_pending < workers + workers // 8:
                size = max(count, self.num_drawn // 8) if workers == 1 else 1 + workers // 8
                points = self.model.draw_prior(min(size, room))
                self.suggest(points if self.plateau is None else moved_onto(self.plateau, points))
                self._fair += self._awaited[-1:] if self.plateau is None else []
                self.num_drawn += len(points)
                if workers > 1 and self.num_drawn % (4 * workers):
                    continue
            yield

    def screen(self, peaks: list[Peak], limit: float) -> Iterator[None]:
        """Test which starts lead to the known `peaks`, as far as `limit` allows."""
        assert self.rows is not None
        known = len(self._screen.doubts)
        room = int(min(limit - self.evaluator.spent, self.evaluator.left))
        room -= int(self._screen.doubts.count_nonzero())  # these may be tested again
        if room < _SCREEN_COST:
            return
        rows = self.rows.take(slice(known + room // _SCREEN_COST))
        yield from self._screen.run(rows, peaks, self._drops(rows, peaks)[1])

    def collect(self) -> None:
        """Take in the draws that have been evaluated."""
        answers = [ticket.answer for ticket in self._awaited if ticket.answer is not None]
        if answers:
            self._awaited = [ticket for ticket in self._awaited if ticket.answer is None]
            self._offer(self.model.with_best_fast(joined(answers)))

    def _offer(self, rows: Evaluated) -> None:
        rows = rows.take(rows.log_density.isfinite())
        if len(rows.points):
            self.rows = rows if self.rows is None else joined([self.rows, rows])
            gaps = torch.full_like(rows.log_density, math.inf)
            for other in self.tried:
                gaps = gaps.minimum(self._distances(rows.points, other))
            self._gaps = torch.cat([self._gaps, gaps])

    def _distances(self, points: Tensor, other: Tensor) -> Tensor:
        return (self.model.coordinates.near(points, other) - other)[:, self.model.slow].norm(dim=1)

    def take(self, rule: Rule, peaks: list[Peak]) -> Evaluated | None:
        """One row, or None if too few are left that lie apart from those already taken."""
        if (rows := self.rows) is None:
            return None
        # Where little of the prior has any density, the starts all lie close together.
        crowding = min(1.0, 2 * len(self) / max(self.num_drawn, 1)) ** (2 / len(self.model.slow))
        free = self._gaps > _SPACING * crowding
        if not free.any() or free.sum() < min(len(self.tried), 2 * len(free) // 3):
            return None
        scores = rows.log_density
        if self.plateau is not None:
            # Of a likelihood, the least rise is a sign, which the prior's bulk must not outweigh.
            scores = scores - self.model.log_prior(rows.points)
            live = free & ~self._on_plateau(rows, self.plateau)
            free = live if live.any() else free
        elif rule is Rule.ASTRAY and (doubts := self._screen.doubts).any():
            scores = pad(doubts, (0, len(scores) - len(doubts)))
            free = self._gaps > _DOUBTFUL_SPACING * crowding
        elif rule is Rule.FURTHEST:
            scores = self._gaps * (scores >= scores.median())
        elif rule is not Rule.HIGHEST and peaks:
            scores = self._oddness(rows, peaks, high=rule is Rule.ODD_AND_HIGH)
        start = rows.take(scores.masked_fill(~free, -math.inf).argmax()[None])
        self.tried = torch.cat([self.tried, start.points])
        self._gaps = self._gaps.minimum(self._distances(rows.points, start.points[0]))
        return start

    def _on_plateau(self, rows: Evaluated, plateau: Peak) -> Tensor:
        if len(fast := self.model.fast):
            points = rows.points.clone()
            points[:, fast] = plateau.point[fast]
            rows = self.model.scored(points, rows.outputs, rows.derived)
        return is_level(self.model, plateau, rows)

    def _oddness(self, starts: Evaluated, peaks: list[Peak], *, high: bool) -> Tensor:
        """`[N]`, the higher the less each start has fallen for its distance from the peaks."""
        drops, ratios = self._drops(starts, peaks)
        return -ratios.amax(0) * ((drops.amax(0) + self.model.dim).sqrt() if high else 1.0)

    def _drops(self, starts: Evaluated, peaks: list[Peak]) -> tuple[Tensor, Tensor]:
        """`[P, N]`: how far each start lies below each peak, and that over its squared distance."""
        model = self.model
        drops = (peak_heights(model, peaks)[:, None] - model.plain_log_density(starts)).relu()
        offsets = torch.stack([model.coordinates.offsets(starts.points, p.point) for p in peaks])
        factors = torch.stack([peak.factor for peak in peaks])
        distances = torch.linalg.solve(factors, offsets.mT).square().sum(1)
        return drops, ((drops + 1) / (distances + 1)).nan_to_num(1e100, 1e100)
