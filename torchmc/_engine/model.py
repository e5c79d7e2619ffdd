"""What a call returns, and what is free to compute from that: the prior and the likelihood.

The rest of the engine sees a target only through `Model`. A new kind of observation is a subclass.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from torchmc._engine.coordinates import Coordinates, fit_coordinates
from torchmc._engine.derivatives import Derivatives
from torchmc._engine.encoding import Encoding, encode_outputs, encode_values
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.hierarchy import hierarchy_of
from torchmc._engine.structure import Structure
from torchmc._engine.whitening import MOST_RANK, Whitening
from torchmc._spaces.space import UNNAMED, Space, by_name
from torchmc._targets.density import Density
from torchmc._targets.roulette import SignedTarget
from torchmc._targets.simulator import Simulator, is_random
from torchmc._targets.target import NoPriorError, Target
from torchmc.surrogates._emulators.outputs import always_positive

# A surrogate's quadratic term has half this squared in coefficients, and fits grow as their cube.
_MAX_PARAMETERS = 64
# Within a subspace a Jacobian takes one call for each parameter, and the draws hold them all.
_MAX_WIDE = 2000
# In a hierarchy, importance weights spread further with each subject.
_MAX_POOLED = 200
_PRIOR_DRAWS = 1024
# A simulation gets the best of so many draws of the fast parameters, and then of as many steps of
# each of these sizes in turn.
_FAST_TRIALS, _FAST_STEPS = 12, (1.0, 0.5, 0.3, 0.15, 0.08, 0.04)
# Frameworks stand in for -inf with numbers such as -1e30, -1e100 and -1e300.
_NO_DENSITY = -1e29
_PRIOR_REMEDY = "Give every parameter a proper prior, or use sample with `init`."


def searchable_space(target: Target, driver: str) -> Space:
    """The parameters of a target that can be searched from its prior, or a refusal."""
    if isinstance(target, SignedTarget):
        raise ValueError("A SignedTarget can be negative, and weights cannot; use sample.")
    try:
        space = target._space()
    except NoPriorError:
        raise NoPriorError(
            f"{driver} starts from the prior, and there is none. {_PRIOR_REMEDY} If the target is "
            "a Pyro model, pass PyroTarget(model)."
        ) from None
    if discrete := [name for name, site in space.sites.items() if site.discrete]:
        raise ValueError(
            f"{discrete[0]!r} is discrete, and {driver} needs continuous parameters. Sum it out, "
            "or use smc or sample with a Gibbs kernel."
        )
    if (count := space.dim - len(_fast_columns(target, space))) > _MAX_PARAMETERS:
        _require_subspace(target, space, driver, count)
    return space


def _require_subspace(target: Target, space: Space, driver: str, count: int) -> None:
    """Refuse `count` slow parameters, unless `infer` can learn them in a subspace."""
    found = f"The target has {count:,} {'' if count == space.dim else 'slow '}parameters"
    if (
        driver != "infer"
        or not isinstance(target, Simulator)
        or target.noisy
        or not target.likelihood
    ):
        raise ValueError(
            f"{found}, too many for {driver}, which takes at most {_MAX_PARAMETERS}. Use sample, "
            "or smc for the evidence. infer takes more of a Simulator with a likelihood, unless it "
            "is noisy."
        )
    if space.parents:
        if count > _MAX_POOLED:
            raise ValueError(
                f"{found}, too many for infer, which takes at most {_MAX_POOLED} in a hierarchy. "
                "Use sample, or fit the subjects in groups."
            )
        return
    if count > _MAX_WIDE:
        raise ValueError(
            f"{found}, too many for infer, which takes at most {_MAX_WIDE:,}. Describe a field by "
            "its leading Karhunen-Loeve modes, or on a coarser grid."
        )
    rest = count - len(Whitening(space, target._fast).columns) if type(space) is Space else count
    if rest > _MAX_PARAMETERS - MOST_RANK:
        raise ValueError(
            f"{found}. Past {_MAX_PARAMETERS}, infer needs all but {_MAX_PARAMETERS - MOST_RANK} "
            f"to have independent priors or a multivariate normal one, and {rest:,} have not."
        )


def _fast_columns(target: Target, space: Space) -> list[int]:
    """Those that no surrogate depends on. Of a noisy simulator the likelihood itself is learned."""
    names = target._fast if isinstance(target, Simulator) and not target.noisy else ()
    return space.columns(names)


def model_of(density: Density, coordinates: Coordinates | None = None) -> "Model":
    """By default, with coordinates fitted to draws from the prior, which must be proper."""
    space, target = density.space, density.target
    if coordinates is None:
        draws = space.sample_proper_prior(_PRIOR_DRAWS, _PRIOR_REMEDY, exact=False).double()
        coordinates = fit_coordinates(space, draws)
        if space.free_log_prior(draws[:1].to(space.dtype)) is None:  # the bounds may move
            unset = torch.zeros_like(coordinates.flat)
            coordinates = coordinates._replace(flat=unset, spans=0 * coordinates.spans)
    if is_random(target):
        return RandomModel(density, coordinates)
    has_outputs = isinstance(target, Simulator) and not density.traits.noisy
    return (OutputModel if has_outputs else ValueModel)(density, coordinates)


class Model(ABC):
    """A target in standard coordinates.

    Attributes:
        has_outputs: Whether a call gives outputs, whose likelihood is free, or else a log density.
        simulator: The target, if it is one.
        slow: `[S]`, the columns on which a call's result depends.
        fast: The other columns.
        independent: The columns that the prior makes independent of all others.
        joint: Whether the prior comes only with a call, and so is part of its result.
        hierarchy: The members of the prior's, if it has one.
        structure: What calls have shown of a simulator under such a prior.
        derivatives: Those that calls bring, if whoever makes the calls has asked for them.
    """

    has_outputs: ClassVar[bool]

    def __init__(self, density: Density, coordinates: Coordinates) -> None:
        self.density, self.space, self.coordinates = density, density.space, coordinates
        self.dim, self.noisy = self.space.dim, density.traits.noisy
        self.simulator = density.target if isinstance(density.target, Simulator) else None
        is_fast = torch.zeros_like(coordinates.periodic)
        is_fast[_fast_columns(density.target, self.space)] = True
        self.slow, self.fast = (~is_fast).nonzero()[:, 0], is_fast.nonzero()[:, 0]
        self.independent = self.space.independent_columns()
        self.joint = (
            self.space.free_log_prior(coordinates.centre[None].to(self.space.dtype)) is None
        )
        self.hierarchy = hierarchy_of(self.space, coordinates)
        self.structure: Structure | None = None
        self.derivatives: Derivatives | None = None

    @property
    def independent_slow(self) -> Tensor:
        """The slow columns that can each be drawn from the prior alone."""
        return self.slow[[column in self.independent for column in self.slow.tolist()]]

    @property
    def has_slopes(self) -> bool:
        """Whether calls come with derivatives that have been verified."""
        return self.derivatives is not None and self.derivatives.are_used

    def slopes(self, rows: Evaluated) -> Tensor:
        """`[N, S, M]`, of the results in the slow columns, at no cost; NaN where unknown."""
        directions = torch.eye(self.dim).to(rows.points)[self.slow]
        assert self.derivatives is not None
        return self.derivatives.along(rows, directions, self.coordinates, self.values)

    def adopt(self, structure: Structure) -> None:
        """From now on, the columns that `structure` has found unread are fast."""
        is_fast = structure.unread.index_fill(0, self.fast, True)
        if not is_fast.all():
            self.slow, self.fast = (~is_fast).nonzero()[:, 0], is_fast.nonzero()[:, 0]
        self.structure = structure
        if self.num_inputs > _MAX_PARAMETERS:
            raise ValueError(
                f"Some outputs depend on {self.num_inputs} parameters, and under a hierarchical "
                f"prior infer takes at most {_MAX_PARAMETERS} for each. Leave out outputs that sum "
                "over the subjects, and compute those in the likelihood; or use sample."
            )

    @property
    def blocks(self) -> Structure | None:
        """The `structure`, if it has blocks."""
        return self.structure if self.structure and self.structure.num_blocks else None

    @property
    def num_inputs(self) -> int:
        """The most columns on which one result depends."""
        return int(self.blocks.inputs(self.slow).sum(1).max()) if self.blocks else len(self.slow)

    @property
    def is_wide(self) -> bool:
        """Whether it has to be learned in a subspace."""
        return not (self.is_narrow or self.space.parents)

    @property
    def is_narrow(self) -> bool:
        """Whether one regression can take all slow columns."""
        return len(self.slow) <= _MAX_PARAMETERS

    @property
    def may_learn_values(self) -> bool:
        """Whether it could do with a log likelihood in place of each call's outputs."""
        return self.dim <= _MAX_PARAMETERS and not is_random(self.simulator)

    def learn_values(self) -> None:
        """Become a `ValueModel`, as only a first call can show that the outputs are too many."""
        self.__class__ = ValueModel
        self.slow, self.fast = torch.arange(self.dim).to(self.slow), self.fast[:0]
        if self.derivatives:
            self.derivatives.settle(False)

    @property
    @abstractmethod
    def usual_starts(self) -> int:
        """The draws from the prior that a search makes while it knows of one optimum."""

    @property
    @abstractmethod
    def least_design(self) -> int:
        """The fewest calls from which a regression learns something new about one mode."""

    @abstractmethod
    def terms(self, points: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The log prior and the log likelihood, `[N]` each, given results `outputs` `[N, M]`."""

    @abstractmethod
    def encoding(self, rows: Evaluated, weights: Tensor) -> Encoding:
        """The form in which to regress results like those of `rows`, which count by `weights`."""

    @abstractmethod
    def logged(self, outputs: Tensor) -> Tensor:
        """`[M]` bool, the results that are better linearised in their logs."""

    @abstractmethod
    def _results(self, points: Tensor, returned: Tensor) -> Tensor:
        """What the table keeps of what calls have `returned`."""

    def position(self, points: Tensor) -> Tensor:
        return self.coordinates.position(points)[0].to(self.space.dtype)

    def drawn(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The positions of draws, and the log Jacobian to those."""
        return self.coordinates.position(points)

    def values(self, points: Tensor) -> dict[str, Tensor]:
        return by_name(self.space.constrain(self.position(points)))

    def features(self, points: Tensor) -> Tensor:
        return self.coordinates.features(points, self.slow)

    def draw_prior(self, count: int) -> Tensor:
        draws = self.coordinates.points(self.space.sample_starts(count).double())
        return draws.nan_to_num(0.0, 0.0, 0.0)

    def log_prior(self, points: Tensor) -> Tensor:
        """`[N]`. If `joint`, a Student t of the prior's width stands in, to temper against."""
        position, log_jacobian = self.coordinates.position(points)
        if self.joint:
            tails = -3 * (points.square() / 5).log1p() * ~self.coordinates.periodic
            return tails.sum(1).where(log_jacobian.isfinite(), -math.inf)
        known = self.space.free_log_prior(position.to(self.space.dtype))
        assert known is not None
        return known + log_jacobian

    def log_density(self, points: Tensor, outputs: Tensor) -> Tensor:
        """`[N]`, the sum of the `terms`."""
        log_prior, log_likelihood = self.terms(points, outputs)
        return (log_prior + log_likelihood).nan_to_num(-math.inf, -math.inf, -math.inf)

    def funnel(self, points: Tensor) -> Tensor | float:
        """What to add to a log density, so that the neck of a funnel is no peak."""
        return self.hierarchy.barrier(points) if self.hierarchy else 0.0

    def log_volume(self, points: Tensor) -> Tensor:
        """`[N]`, the log Jacobian from `points` to the parameters as the user states them."""
        position, log_jacobian = self.coordinates.position(points)
        return log_jacobian + self.space.log_jacobian(position.to(self.space.dtype))

    def scored(self, points: Tensor, returned: Tensor, derived: Tensor) -> Evaluated:
        """A table from what calls `returned` `[N, M]`: outputs, or one column of values."""
        if returned.isnan().all():
            nothing = torch.full_like(points[:, 0], -math.inf)
            return Evaluated(points, nothing, returned[:, :1], derived)
        results = self._results(points, returned)
        return Evaluated(points, self.log_density(points, results), results, derived)

    def with_best_fast(self, rows: Evaluated) -> Evaluated:
        """Give each simulation fast parameters that suit it, which costs nothing."""
        if not len(self.fast) or rows.outputs.isnan().all():
            return rows
        size = max(1, 2**18 // (rows.outputs.shape[1] + self.dim))
        parts = zip(rows.points.split(size), rows.outputs.split(size), strict=True)
        points, values = zip(*(self._best_fast(*part) for part in parts), strict=True)
        log_density = torch.cat(values).where(~rows.log_density.isnan(), math.nan)
        return rows._replace(points=torch.cat(points), log_density=log_density)

    def _best_fast(self, points: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = outputs.repeat_interleave(_FAST_TRIALS + 1, 0)
        for step in None, *_FAST_STEPS:
            trials = points[:, None].repeat(1, _FAST_TRIALS + 1, 1)
            if step is None:
                trials[:, 1:, self.fast] = self.draw_prior(_FAST_TRIALS)[:, self.fast]
            else:  # each moves about one coordinate, since a noise scale seldom depends on another
                moves = step * torch.randn_like(trials[:, 1:, self.fast])
                luck = torch.rand_like(moves)
                trials[:, 1:, self.fast] += moves * (luck > 0.8 * luck.amax(2, keepdim=True))
            values = self.log_density(trials.flatten(0, 1), outputs).view(len(points), -1)
            value, which = values.max(1)
            points = trials.take_along_dim(which[:, None, None], 1)[:, 0]
        return points, value

    def points_of(self, arrays: Mapping[str, np.ndarray]) -> Tensor:
        """`[N, D]` from stored values, with fast parameters at their centre; NaN if outside."""
        count = len(next(iter(arrays.values())))
        centre = self.values(self.coordinates.points(self.coordinates.centre[None]))
        values = {name: value.expand(count, *value.shape[1:]) for name, value in centre.items()}
        values |= {name: torch.from_numpy(array).to(values[name]) for name, array in arrays.items()}
        position = self.space.unconstrain(values if self.space.named else values[UNNAMED])
        # A map onto a support clamps what lies outside it, so only the way back tells.
        inside = position.isfinite().all(1)
        for name, again in by_name(self.space.constrain(position.nan_to_num())).items():
            same = torch.isclose(again, values[name], rtol=1e-9, atol=1e-12)
            inside &= same.reshape(count, -1).all(1)
        points = self.coordinates.points(position)
        return points.where((inside & self.log_prior(points).isfinite())[:, None], math.nan)

    def _simulated(self, values: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        assert self.simulator is not None
        values = {name: part.double() for name, part in values.items()}
        return self.simulator._log_likelihood(
            outputs, values if self.space.named else values[UNNAMED]
        )


class ValueModel(Model):
    """A call gives a log likelihood, or outputs that are too noisy or too many to be learned."""

    has_outputs = False

    @property
    def usual_starts(self) -> int:
        # One number tells little of where a start leads, and one run costs hundreds of calls.
        return min(200 * self.dim, 1000)

    @property
    def least_design(self) -> int:
        return 2 * self.dim + 20 if self.has_slopes else (self.dim + 3) * (self.dim + 6) // 2 + 20

    def terms(self, points: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        log_prior = self.log_prior(points)
        return log_prior, outputs[:, 0] - log_prior if self.joint else outputs[:, 0]

    def encoding(self, rows: Evaluated, weights: Tensor) -> Encoding:
        return encode_values(rows.outputs, weights, self.dim)

    def logged(self, outputs: Tensor) -> Tensor:
        return outputs.new_zeros(1, dtype=torch.bool)

    def _results(self, points: Tensor, returned: Tensor) -> Tensor:
        if self.simulator:
            returned = self._simulated(self.values(points), returned)[:, None]
        return returned.where(returned > _NO_DENSITY, math.nan)


class OutputModel(Model):
    """A call gives a simulator's outputs, which serve for any fast parameters."""

    has_outputs = True

    @property
    def usual_starts(self) -> int:
        return 100

    @property
    def least_design(self) -> int:
        return (1 if self.has_slopes and not self.blocks else 4) * self.num_inputs + 10

    def terms(self, points: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        position, log_jacobian = self.coordinates.position(points)
        values, log_prior = self.space.log_prior(position.to(self.space.dtype))
        return log_prior + log_jacobian, self._simulated(by_name(values), outputs)

    def encoding(self, rows: Evaluated, weights: Tensor) -> Encoding:
        def log_likelihood(some: Tensor, outputs: Tensor) -> Tensor:
            return self._simulated(self.values(rows.points[some]), outputs)

        return encode_outputs(rows.outputs, weights, log_likelihood)

    def logged(self, outputs: Tensor) -> Tensor:
        return always_positive(outputs)

    def _results(self, points: Tensor, returned: Tensor) -> Tensor:
        return returned


class RandomModel(OutputModel):
    """A call gives random data, whose law is unknown. The table holds them in the data's order.

    All that is known of a run's likelihood is that it is zero if the run has failed.
    """

    simulator: Simulator

    def __init__(self, density: Density, coordinates: Coordinates) -> None:
        super().__init__(density, coordinates)
        self.layout, observed = self.simulator._observations.flattened()
        self.observed = observed.to(coordinates.centre)

    @property
    def usual_starts(self) -> int:
        return max(200, 20 * self.dim)

    @property
    def least_design(self) -> int:
        return max(100, 10 * self.dim)

    def terms(self, points: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.log_prior(points), outputs.isfinite().all(1).to(points).log()

    def _results(self, points: Tensor, returned: Tensor) -> Tensor:
        return returned[:, self.simulator._observations.order(self.simulator._stored_layout())]
