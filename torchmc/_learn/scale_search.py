"""The first stage of warm-up without gradients: finding the size of each coordinate."""

import math

import torch
from torch import Tensor

from torchmc._core.state import Evaluate, Info, State, select
from torchmc._core.stateful import Stateful, keys

_MAX_ROUNDS = 10


def guess_scales(position: Tensor) -> Tensor:
    """Guess each coordinate's scale `[D]` from the starts `[C, D]`: their spread or their size."""
    size = position.abs()
    scale = torch.maximum(0.1 * size.mean(0), position.std(0, correction=0))
    return torch.where(size.amin(0) > 0, scale, scale.clamp(min=0.1))


class ScaleSearch(Stateful):
    """Measures the curvature along each axis by second differences, and climbs as it goes.

    A random walk that moves all coordinates at once is held back by the narrowest one, and takes
    very long to learn scales that lie orders of magnitude apart. Here each chain probes one
    coordinate on both sides, in two steps, until the density drops by a measurable amount.
    """

    _keys = keys("scales rounds axis first offset growth slopes halfway done")
    scales: Tensor
    rounds: Tensor
    axis: Tensor
    first: Tensor
    offset: Tensor
    growth: Tensor
    slopes: Tensor
    halfway: bool
    done: bool

    def __init__(self, state: State, *, noisy: bool) -> None:
        super().__init__()
        # A drop must stand clear of the noise, and a gain must too before a chain follows it.
        self.least_drop, self.least_gain = (20.0, 3.0) if noisy else (0.25, 1.0)
        self.max_growth = 4.0 if noisy else 20.0
        position = state.position
        self._keep(
            scales=guess_scales(position),
            rounds=position.new_zeros(position.shape[1]),
            axis=position.new_zeros(len(position), dtype=torch.long),
            first=position.new_zeros(len(position)),
            offset=torch.zeros_like(position),
            growth=position.new_zeros(position.shape[1]),
            slopes=position.new_zeros(position.shape[1]),
            halfway=False,
            done=False,
        )

    def step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        if self.halfway:
            offset = self.offset
        else:
            waiting = (self.rounds < _MAX_ROUNDS).nonzero()[:, 0]
            waiting = waiting[self.rounds[waiting].argsort(stable=True)]
            self.axis = waiting[torch.arange(len(self.axis)) % len(waiting)]
            length = self.scales[self.axis] * (0.8 + 0.4 * torch.rand_like(state.beta))
            offset = torch.zeros_like(self.offset).scatter_(1, self.axis[:, None], length[:, None])
        proposed = evaluate(state.position + offset, state.beta)
        gain = (proposed.log_prob - state.log_prob).nan_to_num(-math.inf, math.inf, -math.inf)
        moved = gain > self.least_gain
        if self.halfway:
            self._rescale(self.first, gain + self.first.where(self.first > self.least_gain, 0.0))
        else:
            self.first = gain
            # The second probe lies opposite the first, whether or not the chain has moved.
            self.offset = -offset * (1 + moved[:, None])
        self.halfway = not self.halfway
        return select(moved, proposed, state), Info(moved, gain, proposed)

    @property
    def far(self) -> bool:
        """Whether the slopes are far steeper than in a typical set, where each is about 1."""
        return bool(self.slopes.square().sum() > 30 + 4 * len(self.slopes))

    def _rescale(self, ahead: Tensor, behind: Tensor) -> None:
        """Update the scales from the gains on either side of the probed points."""
        drop = (-ahead - behind).nan_to_num(math.inf, math.inf, 0.0)
        wall, flat = drop.isinf(), drop < self.least_drop
        # Aim the next probe at a drop well inside the range that settles a coordinate.
        aim = 4 * self.least_drop
        settled = ~flat & (drop < 25 * aim)
        factor = (torch.where(settled, 1.0, aim) / drop.clamp(min=1e-12)).sqrt()
        factor = factor.clamp(1e-2, self.max_growth)
        # On a steep, straight slope a long probe overshoots the region that matters.
        steep = (ahead - behind).abs() > aim
        factor = torch.where(flat & steep, 2.0, torch.where(wall, 0.3, factor))

        def per_axis(values: Tensor, otherwise: float) -> Tensor:
            start = torch.full_like(self.scales, otherwise)
            return start.scatter_reduce(0, self.axis, values.to(start), "mean", include_self=False)

        slope = ((ahead - behind).abs() / 2 * factor).nan_to_num(0.0, 0.0)
        self.slopes = torch.where(per_axis(slope, -1.0) < 0, self.slopes, per_axis(slope, 0.0))
        growth = per_axis(factor.log(), 0.0)
        # Once a scale has been both too short and too long, it lies in between.
        bracketed = growth * self.growth < 0
        growth = torch.where(
            bracketed, growth.sign() * growth.abs().minimum(self.growth.abs() / 2), growth
        )
        self.scales, self.growth = (
            self.scales * growth.exp(),
            growth.where(growth != 0, self.growth),
        )
        self.rounds = self.rounds + per_axis(1.0 + 2.0 * wall, 0.0)
        self.rounds[bracketed | (per_axis(settled, 0.0) >= 0.5)] = _MAX_ROUNDS
        self.done = bool((self.rounds >= _MAX_ROUNDS).all())
