"""Measuring a frozen surrogate against fresh evaluations.

Candidates are drawn from the atlas's proposal h, and each is evaluated with a chance that depends
on the surrogate q alone. The evaluated points are thus independent draws of a known density g, of
which any first few are a fair sample. They give two estimates of any integral of the posterior p:
importance sampling, and the surrogate's own integral plus importance sampling of p - q.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._infer.evaluator import Evaluator, Ticket
from torchmc._infer.events import NUM_BINS, Events, Tally
from torchmc._learn.atlas import Atlas
from torchmc._learn.evaluated import Evaluated, joined
from torchmc._learn.pool import CAP, Pool, log_cap, widening

# Shares of the evaluations that follow the surrogate, a widened surrogate, and the proposal. The
# last two see mass that the surrogate lacks, and teach it the tails.
_DESIGN = 0.3, 0.4, 0.3
_BLOCK = 4096
# Candidates that are kept, as numbers.
_MAX_NUMBERS = 2**24
# In many dimensions the proposal is far too low in places, and mass above the cap is left to rare,
# heavy evaluations. So a surrogate within this distance is capped up to this many times higher.
_TRUSTED, _MOST_HEADROOM = 0.25, 10
# No cap lets one candidate of the pilot hold more than this share of its region.
_LARGEST_SHARE = 0.04


class Sample(NamedTuple):
    """The first evaluations of a check, up to one that is still awaited.

    Attributes:
        rows: The points and their results.
        owner: `[N]`, the region of each.
        real: `[N]`, log weights whose sum estimates the evidence; NaN where the call was lost.
        guessed: `[N]`, the same by the surrogate.
    """

    rows: Evaluated
    owner: Tensor
    real: Tensor
    guessed: Tensor


class Design(NamedTuple):
    """What fixes the density of the evaluated points, besides the atlas.

    Attributes:
        levels: `[G, 6]`: for each region the widening power, the caps of the surrogate and of the
            widened one, and the logs of what the design's three parts sum to.
        log_scale: About the log of the surrogate's integral.
        top: The value of g / h at which a candidate is sure to be evaluated.
    """

    levels: Tensor
    log_scale: float
    top: float


def _calibrate(pilot: Pool, index: int, ratio: float) -> Tensor:
    pool = pilot.take(pilot.owner == index)
    if not pool.log_density.isfinite().any():
        return pilot.points.new_tensor([1.0, -1e300, -1e300, 0, 0, math.log(pilot.size)])
    power = widening(pool)
    both = [beta * pool.log_density - pool.log_proposal for beta in (1.0, power)]
    ratio = max(CAP, min(ratio, _LARGEST_SHARE * len(pool.owner)))
    caps = [log_cap(part, ratio).item() for part in both]
    sums = [part.clamp(max=cap).logsumexp(0).item() for part, cap in zip(both, caps, strict=True)]
    return pilot.points.new_tensor([power, *caps, *sums, math.log(len(pool.owner))])


class Check:
    """One frozen atlas, its candidates, and the evaluations of them so far.

    Attributes:
        before: The atlas of the check before this one, if it is known.
        picks: The candidates chosen for evaluation, of which the first `asked` have gone out.
        size: How many candidates have been drawn.
        tally: Their weights under the surrogate, by region and event.
        cut_off: The share of the mass that may lie past ends that have proved false.

    Args:
        length: About how many evaluations it may take. Each needs as many candidates as the cap.
    """

    def __init__(self, atlas: Atlas, design: Design | None = None, length: int = 1) -> None:
        self.atlas, self.asked, self.cut_off = atlas, 0, 0.0
        self.before: Atlas | None = None
        self.tickets: list[Ticket] = []
        self._blocks: list[Pool] = []
        self._design_sum, self.size = 0.0, 0
        pilot = atlas.draw(atlas.pilot_size)
        self.picks = pilot.take(slice(0))
        if design is None:
            high = min(self._most_candidates / length, _MOST_HEADROOM * CAP)
            ratios = [high if 0 < p.distance < _TRUSTED else CAP for p in atlas.patches]
            levels = torch.stack([_calibrate(pilot, *pair) for pair in enumerate(ratios)])
            self.design = Design(levels, 0.0, math.inf)
            log_scale = self._log_weights(pilot).logsumexp(0).item() - math.log(pilot.size)
            top = self._design(pilot).quantile(1 - _LARGEST_SHARE / max(CAP, *ratios))
            design = Design(levels, log_scale, top.item())
        self.design = design
        self.events = Events(
            pilot.points, pilot.owner, self._log_weights(pilot), len(atlas.patches)
        )
        self.tally = Tally.empty(self.events, len(atlas.patches))
        self.extend()

    def _log_weights(self, pool: Pool) -> Tensor:
        """log(q / h), where q is the surrogate cut off at its region's cap."""
        return (pool.log_density - pool.log_proposal).minimum(self.design.levels[pool.owner, 1])

    def log_density(self, points: Tensor) -> Tensor:
        """`[N]`, the log of q at `points`."""
        log_joint = self.atlas.log_joint(points)
        owner = log_joint.argmax(0)
        caps = log_joint.logsumexp(0) + self.design.levels[owner, 1]
        return self.atlas.log_density(points, owner).minimum(caps)

    def _design(self, pool: Pool) -> Tensor:
        """g / h, but for a constant."""
        power, _, wide_cap, *sums = self.design.levels[pool.owner].T
        wide = (power * pool.log_density - pool.log_proposal).minimum(wide_cap)
        logs = torch.stack([self._log_weights(pool), wide, torch.zeros_like(wide)], 1)
        parts = (logs - torch.stack(sums, 1)).exp() @ wide.new_tensor(_DESIGN)
        return (self.atlas.needs[pool.owner] * parts).clamp(max=self.design.top)

    @property
    def _most_candidates(self) -> int:
        return _MAX_NUMBERS // (len(self.atlas.patches[0].origin) + 16)

    @property
    def is_full(self) -> bool:
        return self.size > self._most_candidates

    def extend(self) -> None:
        """Draw more candidates, which makes the surrogate's own integrals more precise."""
        pool = self.atlas.draw(_BLOCK * (1 + len(self._blocks) // 4))
        design = self._design(pool)
        weights = (self._log_weights(pool) - self.design.log_scale).exp()
        bins = self.events.bins(pool.points, pool.owner)
        self.tally = self.tally.plus(bins + NUM_BINS * pool.owner, weights)
        chosen = pool.take(torch.rand_like(design) * self.design.top < design)
        self.picks = _joined([self.picks, chosen])
        self._blocks.append(pool)
        self.size += pool.size
        self._design_sum += design.sum().item()

    def candidates(self) -> tuple[Pool, Tensor]:
        """All of them, and their log weights under the surrogate."""
        pool = _joined(self._blocks)
        return pool, self._log_weights(pool)

    def ask(self, evaluator: Evaluator, count: int) -> None:
        """Send out the next `count` points."""
        while len(self.picks.owner) < self.asked + count:
            self.extend()
        self.tickets.append(evaluator.request(self.picks.points[self.asked :][:count]))
        self.asked += count

    def ask_again(self, evaluator: Evaluator, asked: Pool) -> None:
        """Put the points that an earlier life of this check chose at the head of the queue."""
        self.picks = _joined([asked, self.picks])
        if count := evaluator.num_known(asked.points):
            self.ask(evaluator, count)

    @property
    def num_answered(self) -> int:
        count = 0
        for ticket in self.tickets:
            if ticket.answer is None:
                break
            count += min(ticket.skipped, default=len(ticket.points))
            if ticket.skipped:
                break
        return count

    def sample(self) -> Sample:
        """There must be an answer."""
        count, answers = self.num_answered, []
        for ticket in self.tickets:
            if ticket.answer is None:
                break
            answers.append(ticket.answer)
        rows, picks = joined(answers).take(slice(count)), self.picks.take(slice(count))
        shift = math.log(self._design_sum / self.size / count) - self._design(picks).log()
        real = rows.log_density - picks.log_proposal + shift
        return Sample(rows, picks.owner, real, self._log_weights(picks) + shift)


def _joined(pools: list[Pool]) -> Pool:
    parts = [torch.cat([pool[field] for pool in pools]) for field in range(4)]  # type: ignore[misc]
    return Pool(*parts, sum(pool.size for pool in pools))  # type: ignore[call-arg, arg-type]
