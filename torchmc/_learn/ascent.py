"""Climbing from a poor start to the typical set."""

import math

import torch
from torch import Tensor

from torchmc._core.state import Evaluate, Info, State, map_state, select, take
from torchmc._core.stateful import Stateful, keys
from torchmc._learn.stragglers import regroup
from torchmc._learn.waypoint import Waypoint

# Trial steps as multiples of Newton's, and the share of the trust region that each may use.
_LENGTHS = (0.03, 0.25, 1.0, 2.0, 5.0)
_SHARES = (0.03, 0.2, 0.45, 0.7, 1.0)


class Ascent(Stateful):
    """BFGS on central differences, led by the best chain and spread over steps of C evaluations.

    A random walk gains a few nats per step, and a poor start can lie millions of nats low. The
    differences are taken along the columns of `basis`, a root of the inverse Hessian, so they stay
    about one standard deviation long whatever the scales. The climb stops short of the mode, which
    in a hierarchical model lies outside the typical set.
    """

    _keys = keys(
        "basis radius centre height steepness queue values last_centre last_gradient probing idle",
        "done waypoint",
    )
    basis: Tensor
    radius: Tensor
    centre: Tensor
    height: float
    steepness: float
    queue: Tensor
    values: Tensor
    last_centre: Tensor
    last_gradient: Tensor
    probing: bool
    idle: int
    done: bool

    def __init__(self, state: State, *, noisy: bool) -> None:
        super().__init__()
        self.span = 3.0 if noisy else 1.0
        empty = state.position.new_zeros(0, dtype=torch.float64)
        self.waypoint = Waypoint(empty)
        names = ("basis", "radius", "centre", "queue", "values", "last_centre", "last_gradient")
        self._keep(
            **dict.fromkeys(names, empty),
            height=0.0,
            steepness=0.0,
            probing=True,
            idle=0,
            done=False,
        )

    def begin(self, state: State, root: Tensor) -> None:
        """Start a climb, with `root @ root.T` as the guess of the inverse Hessian."""
        self.basis, self.last_centre = root.double(), self.centre[:0]
        self.idle, self.done = 0, False
        self._plan_probes(state)
        # Many coordinates are logs, and a solver can hang on a rate that is a million times off.
        self.radius = (3 * self.basis.norm(dim=1)).maximum(0.5 * self.centre.abs()).clamp(min=2.0)

    def step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        """Spend one evaluation per chain, on as many iterations as that allows."""
        count = left = len(state.position)
        new, parts = state, []
        while left:
            batch = self.queue[len(self.values) :][:left]
            left -= len(batch)
            parts.append(evaluate(batch.to(state.position), state.beta[: len(batch)]))
            self.values = torch.cat([self.values, parts[-1].log_prob.double()])
            # Only the leading chain follows; the others stay until they lag far behind.
            best = take(parts[-1], parts[-1].log_prob.argmax().expand(count))
            leads = new.log_prob == new.log_prob.max()
            new = select(leads & (best.log_prob > new.log_prob), best, new)
            if len(self.values) == len(self.queue):
                if self.probing:
                    self._plan_line()
                else:
                    self._end_iteration(new)
        proposed = map_state(lambda *rows: torch.cat(rows), *parts)
        info = Info(new.log_prob > state.log_prob, proposed.log_prob - state.log_prob, proposed)
        return regroup(new), info

    def _end_iteration(self, state: State) -> None:
        slow = state.log_prob.max().item() - self.height < 1 + math.sqrt(len(self.basis)) / 2
        self.idle = self.idle + 1 if slow else 0
        steep = self.steepness > 30 + 4 * len(self.basis)
        self.done = self.done or self.idle >= (8 if steep else 3)
        if steep and self.idle == 2:  # the learned directions mislead, so go back to the axes
            self.basis, self.last_centre = self.basis.norm(dim=1).diag(), self.centre[:0]
        before = self.centre
        self._plan_probes(state)
        self.radius = self.radius.maximum(2 * (self.centre - before).abs())

    def _plan_probes(self, state: State) -> None:
        height, leader = state.log_prob.max(0)
        self.centre, self.height = state.position[leader].double(), height.item()
        self.queue = self.centre + self.span * torch.cat([self.basis.T, -self.basis.T])
        self.values, self.probing = self.values[:0], True

    def _plan_line(self) -> None:
        gains = (self.values - self.height).view(2, -1)
        wall = gains.isinf().any(0)
        # Beside a wall, the open side gives the slope, and only if it leads away from the wall.
        ahead, behind = torch.where(wall, 2 * gains.clamp(min=0), gains)
        slopes = (ahead - behind) / (2 * self.span)
        curvature = (ahead + behind).abs() / self.span**2
        # A probe that ran up a cliff says little about the slope here, so its better side does.
        cliff = wall | (curvature > 10 + slopes.abs() / 2)
        lopsided = torch.maximum(ahead, behind).clamp(min=0) / self.span
        slopes = torch.where(cliff, slopes.sign() * lopsided, slopes)
        gradient = torch.linalg.solve_ex(self.basis.T, slopes).result
        if not gains.isinf().all(0).any():  # or else the width is unknown
            widths = curvature.rsqrt().clamp(max=1).masked_fill(wall, 1.0)
            self.waypoint.passed(self.centre, self.height, self.basis * widths)
        self.basis = self.basis * torch.where(wall, 0.4, curvature.rsqrt().clamp(0.03, 4.0))
        if len(self.last_centre) and not cliff.any():
            self._learn(self.centre - self.last_centre, self.last_gradient - gradient)
        self.last_centre, self.last_gradient = self.centre[: 0 if cliff.any() else None], gradient
        newton = self.basis.T @ gradient
        self.steepness = newton.square().sum().item()
        # A nearly flat direction promises little, and a full step along it may end on a cliff
        # that spoils the step for all the others. So half of the trials hold such directions back.
        minor = (newton.square() < 0.05 * newton.square().max()) | (curvature < 1 / 16)
        steps = newton.new_tensor(_LENGTHS)[:, None] * newton
        steps = torch.cat([steps, torch.where(minor, steps[1:].clamp(-1.5, 1.5), steps[1:])])
        steps = steps @ self.basis.T
        allowed = steps.new_tensor(_SHARES + _SHARES[1:]) / (steps / self.radius).abs().amax(1)
        self.queue = self.centre + steps * allowed.clamp(max=1)[:, None]
        self.values, self.probing = self.values[:0], False

    def _learn(self, step: Tensor, change: Tensor) -> None:
        """The BFGS update, in the form that acts on a root of the inverse Hessian."""
        curvature = step @ change
        local = torch.linalg.solve_ex(self.basis, step).result
        along = local / (local.norm() * curvature.sqrt()) - change @ self.basis / curvature
        if along.isfinite().all() and curvature > 1e-4 * local.square().sum():
            self.basis = self.basis + step.outer(along)
