"""Local optimisation from many starts at once, in few calls.

A trust-region method on a model of what calls return: linear from the model's own slopes or else
from forward differences, under the true prior and likelihood. For outputs that is Gauss-Newton. A
log likelihood also gets a BFGS Hessian. Each trial adds a quadratic term along its step, which lets
the next one follow a curved valley (the tensor model of Schnabel and Frank, 1984). A log barrier
keeps points off the walls.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchmc._core.linalg import positive_definite
from torchmc._engine.coordinates import TURN
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.model import Model
from torchmc.surrogates._emulators.outputs import unwarp, warp

# Yields points `[N, D]`, and is sent what came back.
Asking = Generator[Tensor, Evaluated, None]

# The first and the largest trust radius in prior sds: beyond, a solver may never return.
_FIRST_RADIUS, _MAX_RADIUS = 0.7, 2.0
# A difference spans this share of the posterior's width, and at most so many prior sds.
_DIFFERENCE, _MAX_DIFFERENCE = 0.1, 0.02
_TRIALS, _NEWTON_STEPS = 3, 2


class Optimum(NamedTuple):
    """Where runs have ended.

    Attributes:
        point: `[D]`.
        value: The objective there.
        precision: `[D, D]`, of the Gaussian that fits there.
        hits: How many runs have reached it.
    """

    point: Tensor
    value: float
    precision: Tensor
    hits: int

    @property
    def log_mass(self) -> float:
        """By Laplace's method, up to a constant."""
        return self.value - torch.linalg.slogdet(self.precision).logabsdet.item() / 2


@dataclass
class Runs:
    """K optimisations.

    Attributes:
        points: `[K, D]`, the best so far.
        outputs: `[K, M]`, the results there, warped.
        values: `[K]`, of the objective.
        radii: `[K]`, of the trust regions.
        slopes: `[K, S, M]`, the last Jacobians.
        given: `[K, S, M]`, the model's own at `points`; NaN where it has none.
        origins: `[K, D]`, where the `slopes` were taken; NaN before the first.
        secants: `[K, S, S]`, the curvature of a log likelihood; zero for outputs.
        precisions: `[K, D, D]`, of a Gaussian that fits each point.
        gains: `[K]`, the nats that the last iteration gained, or that its model still promised.
        ages: `[K]`, the iterations so far.
        measured: `[K]` bool, whether second differences have been taken.
    """

    points: Tensor
    outputs: Tensor
    values: Tensor
    radii: Tensor
    slopes: Tensor
    given: Tensor
    origins: Tensor
    secants: Tensor
    precisions: Tensor
    gains: Tensor
    ages: Tensor
    measured: Tensor

    def take(self, rows: Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def put(self, rows: Tensor, other: Self) -> None:
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(other, field.name)


def barrier(model: Model, points: Tensor) -> Tensor:
    """`[N]`, zero in the middle of the flat priors and `-inf` at their bounds, or in a funnel."""
    shares = (points / TURN).clamp(1e-15, 1 - 1e-15)
    walls = ((4 * shares * (1 - shares)).log() * model.coordinates.flat).sum(1)
    return walls + model.hierarchy.barrier(points) if model.hierarchy else walls


class Optimiser:
    """Maximises the log density plus `tilt`, which by default is the barrier.

    Args:
        outputs: `[N, M]`, results so far, which show those that are always positive.
        precision: A gain, in nats, that is too small to seek.
    """

    def __init__(
        self,
        model: Model,
        outputs: Tensor,
        precision: float,
        tilt: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.model, self.precision, self.tilt = model, precision, tilt or partial(barrier, model)
        self._logged = model.logged(outputs)
        # Each block of outputs may go as far as a whole model would.
        self._reach = model.blocks.num_blocks**0.5 if model.blocks else 1.0

    def begin(self, points: Tensor, rows: Evaluated, others: Runs | None = None) -> Runs:
        """Runs from `points`, whose calls are `rows`, after any `others`."""
        (count, dim), size = points.shape, len(self.model.slow)
        outputs = warp(rows.outputs, self._logged).nan_to_num(0.0, 0.0, 0.0)
        runs = Runs(
            points.clone(),
            outputs,
            self._objective(points, outputs),
            points.new_full((count,), _FIRST_RADIUS * self._reach),
            points.new_zeros(count, size, outputs.shape[1]),
            self._given(rows),
            torch.full_like(points, math.nan),
            points.new_zeros(count, size, size),
            (_DIFFERENCE / 1e-3) ** 2 * torch.eye(dim).to(points).repeat(count, 1, 1),
            points.new_full((count,), math.inf),
            points.new_zeros(count),
            points.new_zeros(count, dtype=torch.bool),
        )
        parts = [runs] if others is None else [others, runs]
        return Runs(*(torch.cat([getattr(part, f.name) for part in parts]) for f in fields(Runs)))

    def inform(self, runs: Runs, row: int, precision: Tensor) -> None:
        """Give a run the `precision` `[D, D]` that an earlier one has found at its point."""
        runs.precisions[row] = precision
        if not self.model.has_outputs:
            runs.secants[row] = precision

    def advance(self, runs: Runs) -> Asking:
        """One iteration of each of `runs`: slopes, and up to three trials."""
        yield from self._differentiate(runs)
        slow, before, outputs = self.model.slow, runs.values.clone(), runs.outputs.clone()
        directions, misses = torch.zeros_like(runs.points[:, slow]), torch.zeros_like(outputs)

        def predict(points: Tensor, rows: Tensor) -> Tensor:
            """`[k, n, M]` at `points` `[k, n, D]` of the runs `rows`."""
            steps = (points - runs.origins[rows, None])[..., slow]
            curved = (steps @ runs.secants[rows] * steps).sum(2, keepdim=True) / 2
            along = (steps @ directions[rows, :, None]).square() * misses[rows, None]
            return outputs[rows, None] + steps @ runs.slopes[rows] - curved + along

        rows = torch.arange(len(before), device=before.device)
        for trial in range(_TRIALS):
            points, hoped = self._maximise(runs, rows, predict)
            promise = hoped - runs.values[rows]
            if not trial:
                runs.gains = promise.clamp(min=0)
            worth = promise > self.precision / 4 + (runs.values - before)[rows] / 3
            rows, points, hoped = rows[worth], points[worth], hoped[worth]
            if not len(rows):
                break
            answer = yield self.model.coordinates.wrapped(points)
            found = self._warped(answer)
            values = self._objective(points, found)
            steps = (points - runs.origins[rows])[:, slow]
            lengths = steps.norm(dim=1).clamp(min=1e-100)
            misses[rows] = 0.0
            misses[rows] = (found - predict(points[:, None], rows)[:, 0]).nan_to_num(0.0, 0.0, 0.0)
            directions[rows] = steps / lengths[:, None].square()
            ratios = (values - before[rows]) / (hoped - before[rows])
            # The quadratic term may mend a first miss, if the call gave outputs.
            poor = ~(ratios > 0.1) & (
                ~values.isfinite() | (trial > 0) | (not self.model.has_outputs)
            )
            if not self.model.has_outputs:  # a cliff says only that the step was too long
                misses[rows] = misses[rows].maximum(5 * (before[rows] - hoped)[:, None])
            grown = torch.where(
                ratios > 0.6, runs.radii[rows].maximum(2 * lengths), runs.radii[rows]
            )
            radii = torch.where(poor, lengths / 3, grown)
            runs.radii[rows] = radii.clamp(1e-14, _MAX_RADIUS * self._reach)
            better = values > runs.values[rows]
            runs.points[rows[better]], runs.values[rows[better]] = points[better], values[better]
            runs.outputs[rows[better]] = found[better]
            if better.any():
                runs.given[rows[better]] = self._given(answer.take(better))
        gained, runs.ages = runs.values - before, runs.ages + 1
        runs.radii = torch.where(gained > 0, runs.radii, runs.radii / 2)
        runs.gains = torch.where(gained > 0, gained.maximum(runs.gains / 2), runs.gains / 2)

    def measure(self, runs: Runs) -> Asking:
        """The curvature of a log likelihood: BFGS knows only the ways that it went."""
        sizes, turns = torch.linalg.eigh(runs.precisions)
        axes = self._room(runs.points, turns.mT * (sizes.rsqrt() / 3)[..., None], share=0.4)
        curvature = yield from self._curvature(runs, axes)
        inverse = torch.linalg.inv_ex(axes).inverse
        measured = inverse @ curvature @ inverse.mT
        usable = measured.isfinite().flatten(1).all(1)
        runs.secants[usable] = positive_definite(measured[usable], 0.0)
        runs.origins[:], runs.gains[:], runs.radii[:] = math.nan, math.inf, _FIRST_RADIUS
        runs.measured[:] = True

    def _curvature(self, runs: Runs, axes: Tensor) -> Generator[Tensor, Evaluated, Tensor]:
        """`[K, S, S]` along `axes`, by differences of the gradient or else by second ones."""
        size, wrapped = len(self.model.slow), self.model.coordinates.wrapped
        if runs.given.isfinite().all():
            answer = yield wrapped((runs.points[:, None] + axes).flatten(0, 1))
            curvature = (runs.given.mT - self._given(answer).view_as(axes)) @ axes.mT
            return (curvature + curvature.mT) / 2
        first, second = torch.triu_indices(size, size, 1, device=runs.points.device)
        eye = torch.eye(size).to(runs.points)
        offsets = torch.cat([eye, -eye, eye[first] + eye[second]]) @ axes
        answer = yield wrapped((runs.points[:, None] + offsets).flatten(0, 1))
        rises = answer.outputs.view(len(axes), -1) - runs.outputs
        up, down, both = rises.split([size, size, len(first)], 1)
        curvature = -(up + down).diag_embed()
        mixed = up[:, first] + up[:, second] - both
        curvature[:, first, second] = curvature[:, second, first] = mixed
        return curvature

    def _given(self, rows: Evaluated) -> Tensor:
        """`[N, S, M]`, the model's own slopes of the warped results."""
        if not self.model.has_slopes:
            return rows.outputs.new_full(
                (len(rows.points), len(self.model.slow), len(self._logged)), math.nan
            )
        rates = torch.where(self._logged, 1 / rows.outputs, 1.0).nan_to_num(0.0, 0.0, 0.0)
        return (self.model.slopes(rows) * rates[:, None]).masked_fill(
            rows.failed[:, None, None], math.nan
        )

    def _warped(self, answer: Evaluated) -> Tensor:
        """NaN for a failed call. Any other has gaps only where the likelihood does not look."""
        warped = warp(answer.outputs, self._logged).nan_to_num(0.0, 0.0, 0.0)
        return warped.masked_fill(answer.failed[:, None], math.nan)

    def _objective(self, points: Tensor, outputs: Tensor) -> Tensor:
        points = self.model.coordinates.wrapped(points)
        values = self.model.log_density(points, unwarp(outputs, self._logged)) + self.tilt(points)
        return values.nan_to_num(-math.inf, -math.inf, -math.inf)

    def _room(self, points: Tensor, steps: Tensor, share: float) -> Tensor:
        """`steps` `[K, n, D]`, each shortened to `share` of the way to a wall on either side."""
        room = torch.where(self.model.coordinates.flat, points.minimum(TURN - points), math.inf)
        return steps * (share * room[:, None] / steps.abs()).amin(2, keepdim=True).clamp(max=1)

    def _differentiate(self, runs: Runs) -> Asking:
        slopes, lacking = runs.given.clone(), ~runs.given.isfinite().flatten(1).all(1)
        if lacking.any():
            slopes[lacking] = yield from self._differences(runs.take(lacking))
        if not self.model.has_outputs:
            moves = (runs.points - runs.origins)[:, self.model.slow]
            runs.secants = _bfgs(runs.secants, moves, (runs.slopes - slopes)[..., 0])
        runs.points = self.model.coordinates.wrapped(runs.points)
        runs.slopes, runs.origins = slopes.clamp(-1e100, 1e100), runs.points.clone()

    def _differences(self, runs: Runs) -> Generator[Tensor, Evaluated, Tensor]:
        """Along the posterior's axes, to suit any scale and stand clear of a solver's noise."""
        slow, (count, dim) = self.model.slow, runs.points.shape
        precisions, blocks = runs.precisions[:, slow][:, :, slow], self.model.blocks
        if blocks:  # along the columns, so that one call can move a column of every block
            sizes, turns = precisions.diagonal(0, 1, 2), torch.eye(len(slow)).to(precisions)
        else:
            sizes, turns = torch.linalg.eigh(precisions)
        lengths = (min(_DIFFERENCE, self.precision**0.5) * sizes.clamp(min=1e-3).rsqrt()).minimum(
            (runs.radii / 10).clamp(1e-12, _MAX_DIFFERENCE)[:, None]
        )
        steps = runs.points.new_zeros(count, len(slow), dim)
        steps[..., slow] = turns.mT * lengths[..., None]
        steps = self._room(runs.points, steps, share=0.9)
        rises = yield from self._rises(runs, steps)
        steps = steps[..., slow]
        rises = rises + (steps @ runs.secants * steps).sum(2, keepdim=True) / 2
        return steps.mT @ (rises / steps.square().sum(2, keepdim=True)).nan_to_num(0.0, 0.0, 0.0)

    def _rises(self, runs: Runs, steps: Tensor) -> Generator[Tensor, Evaluated, Tensor]:
        """`[K, S, M]`, what each of `steps` `[K, S, D]` does to the results."""
        model, blocks = self.model, self.model.blocks
        if blocks:
            colours = blocks.colours(model.slow)
            steps = one_hot(colours).T.to(steps) @ steps
        answer = yield model.coordinates.wrapped((runs.points[:, None] + steps).flatten(0, 1))
        rises = self._warped(answer).unflatten(0, steps.shape[:2]) - runs.outputs[:, None]
        if blocks:
            rises = rises[:, colours] * blocks.inputs(model.slow).T[:, blocks.of_outputs]
        return rises

    def _maximise(
        self, runs: Runs, rows: Tensor, predict: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Damped Newton steps on the model of `rows`. Fast parameters need no trust region."""
        model, origins, radii = self.model, runs.origins[rows], runs.radii[rows]
        points, eye = runs.points[rows], torch.eye(model.dim).to(origins)
        is_slow, flat = eye[model.slow].sum(0), model.coordinates.flat

        def objective(points: Tensor) -> Tensor:
            outputs = predict(points, rows).flatten(0, 1)
            return self._objective(points.flatten(0, 1), outputs).view(len(rows), -1)

        for _ in range(_NEWTON_STEPS + bool(len(model.fast))):
            sizes = (runs.precisions[rows].diagonal(0, 1, 2).rsqrt() / 100).clamp(1e-11, 1e-4)
            sizes = torch.where(flat & (points > TURN / 2), -sizes, sizes)
            with torch.enable_grad():
                stencil = points[:, None] + torch.cat([0 * sizes[:, None], sizes.diag_embed()], 1)
                total = objective(stencil.requires_grad_()).nan_to_num(0.0, 0.0, 0.0).sum()
            slopes = torch.autograd.grad(total, stencil)[0].nan_to_num(0.0, 0.0, 0.0)
            slopes = slopes.clamp(-1e100, 1e100)
            curvature = positive_definite(
                (slopes[:, :1] - slopes[:, 1:]) / sizes[..., None], _MAX_RADIUS**-2
            )
            runs.precisions[rows] = curvature
            # Each damping holds the slow parameters nearer to the origin than the last.
            top = (slopes[:, 0] * is_slow).norm(dim=1) / radii + 1
            dampings = (top[:, None] * torch.logspace(-7, 0.5, 12).to(top))[..., None] * is_slow
            pulls = slopes[:, :1] - dampings * (points - origins)[:, None]
            matrices = curvature[:, None] + dampings.diag_embed()
            steps = torch.linalg.solve_ex(matrices, pulls[..., None]).result[..., 0]
            if model.hierarchy:  # members must move in step with their spread
                steps = steps / steps.abs().amax(2, keepdim=True).clamp(min=1)
            steps = steps.nan_to_num(0.0).clamp(-_MAX_RADIUS, _MAX_RADIUS)
            steps = [0 * steps[:, :1], steps, 0.3 * steps, 2 * steps]
            if len(model.fast):
                steps.append(_levenberg(slopes[:, 0], curvature))
            offsets = (points - origins)[:, None] + torch.cat(steps, 1)
            shrink = (radii[:, None] / (offsets * is_slow).norm(dim=2)).clamp(max=1)[..., None]
            trials = origins[:, None] + offsets * torch.where(is_slow > 0, shrink, 1.0)
            walled = trials.clamp(points[:, None] / 10, TURN - (TURN - points[:, None]) / 10)
            trials = torch.where(flat, walled, trials)
            values, best = objective(trials).max(1)
            points = trials.take_along_dim(best[:, None, None], 1)[:, 0]
        return points, values


def _levenberg(slopes: Tensor, curvature: Tensor) -> Tensor:
    """`[K, n, D]`, ever shorter steps that are damped in all parameters, so that one must gain.

    A noise scale that is far too large has no curvature, and its full step ends down a cliff.
    """
    lengths = _MAX_RADIUS * torch.logspace(0, -2.5, 8).to(slopes)
    dampings = slopes.norm(dim=1)[:, None] / lengths
    matrices = curvature[:, None] + dampings[..., None, None] * torch.eye(len(slopes.T)).to(slopes)
    return torch.linalg.solve_ex(matrices, slopes[:, None, :, None]).result[..., 0].nan_to_num(0.0)


def _bfgs(secants: Tensor, moves: Tensor, changes: Tensor) -> Tensor:
    """Update `[K, S, S]`, with the self-scaling of Oren and Luenberger (1974)."""
    seen = (moves * changes).sum(1)[:, None, None]
    eye = torch.eye(moves.shape[1]).to(moves)
    first = ~secants.flatten(1).any(1)[:, None, None]
    known = torch.where(first, eye * seen / moves.square().sum(1)[:, None, None], secants)
    pulls = known @ moves[..., None]
    expected = moves[:, None] @ pulls
    # Far from a mode the curvature may be immense, and BFGS alone is slow to forget it.
    kept = (seen / expected).clamp(0.5, 1) * (known - pulls @ pulls.mT / expected)
    updated = kept + changes[..., None] * changes[:, None] / seen
    usable = (seen > 0) & updated.isfinite().flatten(1).all(1)[:, None, None]
    return torch.where(usable, updated, torch.where(seen < 0, secants / 2, secants))
