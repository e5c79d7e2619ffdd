"""Importance sampling: plain, or from a proposal that is learned and follows a gradient."""

import copy
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributions import Distribution

from torchmc._core.checks import check_choice, check_int, check_memory
from torchmc._core.distributions import cast_distribution, tensors_of
from torchmc._core.weights import pareto_k
from torchmc._kernels.constrained import Unconstrained, conform
from torchmc._priors import as_proposal
from torchmc._results.particles import KIND, Particles, make_result
from torchmc._results.warning import nan_warnings, rounding_warnings
from torchmc._run import Job, Loop, Status
from torchmc._run.recheck import check_same_likelihood
from torchmc._run.records import check_same_prior, pack_tally, prior_fingerprint, restore_tally
from torchmc._smc.check import weigh
from torchmc._smc.generations import Generations
from torchmc._smc.start import prior_space
from torchmc._spaces.space import UNNAMED, Prior, Space
from torchmc._storage.files import PathLike
from torchmc._storage.identity import identify
from torchmc._storage.options import describe
from torchmc._targets.density import Density
from torchmc._targets.target import NoPriorError, Target, as_target
from torchmc.surrogates import Surrogate, ValueRegression

# Draws to a step. A model with no gradient is likely to be slow, and is saved more often.
_BATCH, _SLOW_BATCH = 2000, 250


def importance_sample(
    target: Any,
    proposal: Prior | None = None,
    *,
    num_particles: int = 4000,
    method: str = "plain",
    gradient: str | Surrogate = "learned",
    num_generations: int | None = None,
    num_steps: int = 10,
    max_seconds: float | None = None,
    seed: int | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 60.0,
    resume: bool = False,
    progress: bool = True,
) -> Particles:
    """Weight independent draws from `q` by `target / q`; the mean weight estimates the evidence.

    A noisy target needs nothing more, as its estimates keep the weights unbiased (IS²).

    Args:
        target: As in `sample`. It needs a proper prior only if there is no `proposal`.
        proposal: A distribution over constrained values, in any form that a prior takes; the
            prior by default. It should be wider than the target.
        num_particles: How many draws to return.
        method: "plain" draws from `proposal`. "gradient" and "hamiltonian" start from it and
            learn a better one over some generations, whose draws are not returned. The first
            shifts earlier draws along the gradient; the second follows it while cooling.
        gradient: For those two methods: "learned" from the target's values, "exact" by autograd
            at one evaluation each, or an estimator from `surrogates` to learn it with.
        num_generations: How many generations to learn from. By default, until the weights settle.
        num_steps: The leapfrog steps of "hamiltonian".
        max_seconds: Stop after this long, with a warning and a result that can be resumed.
        seed: Makes the run repeatable, and leaves the caller's random state as it was.
        checkpoint: A file in which the run is saved as it goes, when it fails, and at its end.
        checkpoint_every: Seconds between saves; 0 saves after every batch.
        resume: Go on from `checkpoint` if it exists, with the same result as an unbroken run.
        progress: Whether to show a progress bar.

    Returns:
        Weighted draws. After an exception the latest ones are in its attribute `particles`.

    Warns:
        SamplingWarning: If Pareto k or the effective sample size shows that the weights cannot be
            trusted.

    Example:
        >>> particles = importance_sample(target, torch.distributions.StudentT(4.0, 0.5, 1.0))
        >>> particles.log_evidence, particles.ess, particles.pareto_k
    """
    target = as_target(target)
    count = check_int("num_particles", num_particles, minimum=2)
    method = check_choice("method", method, ("plain", "gradient", "hamiltonian"))
    num_steps = check_int("num_steps", num_steps)
    if num_generations is not None:
        num_generations = check_int("num_generations", num_generations)
    proposal = None if proposal is None else as_proposal(proposal)
    space = prior_space(target) if proposal is None else _proposal_space(target, proposal)
    size = 8 * 8 * count * (space.dim + 2)
    check_memory(f"num_particles={count:,}", size, space.device, "Use fewer particles.")
    density = Density(target, space)
    surrogate = _check_gradient(density, method, gradient, num_generations)
    parts = None if proposal is None else _proposal_parts(proposal, space)
    job = Importance(density, parts, surrogate, count, method, num_generations, num_steps)
    with Loop(
        KIND,
        max_seconds=max_seconds,
        seed=seed,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        resume=resume,
        progress=progress,
    ) as loop:
        return loop.drive(job)


class Importance(Job[Particles]):
    """Draws the generations that it learns from, and then the one that it returns.

    Attributes:
        last: Whether the generation under way is the one to return.
    """

    kind, replays = KIND, True

    def __init__(
        self,
        density: Density,
        parts: Mapping[str, Distribution] | None,
        surrogate: Surrogate | None,
        count: int,
        method: str,
        num_generations: int | None,
        num_steps: int,
    ) -> None:
        self.density, self.parts, self.surrogate, self.count = density, parts, surrogate, count
        self.method, self.num_generations, self.num_steps = method, num_generations, num_steps
        self.last = method == "plain"
        self.size = count if self.last else max(min(count, 1000), 100 + 50 * density.space.dim)
        self.sampler = Generations(density, None if self.last else (parts, self.size))

    def identity(self) -> dict[str, Any]:
        return {
            "driver": "importance_sample",
            "num_particles": self.count,
            "method": self.method,
            "num_generations": self.num_generations,
            "num_steps": self.num_steps,
            **dict(describe("proposal", self.parts)),
            **dict(describe("gradient", self.surrogate)),
            **identify(self.density.space, None, noisy=self.density.traits.noisy),
        }

    @torch.no_grad()
    def start(self) -> None:
        self.sampler.first_generation(self.parts, self.size)
        self._prior = prior_fingerprint(self.density.space, self.sampler.waiting)

    @property
    def finished(self) -> bool:
        return self.last and not len(self.sampler.waiting)

    @torch.no_grad()
    def step(self) -> None:
        sampler = self.sampler
        if not sampler.drawn and self.density.target._interruptible:
            sampler.evaluate(1)  # a run can be stopped and saved only once it has a draw
        elif len(sampler.waiting):
            sampler.evaluate(_BATCH if self.density.traits.differentiable else _SLOW_BATCH)
        elif sampler.has_learned(self.num_generations):
            sampler.next_generation(self.method, self.surrogate, self.count, self.num_steps)
            self.last = True
        else:
            sampler.learn(self.surrogate, self.size)

    def status(self) -> Status:
        done = self.density.tally.num_evaluations
        left = len(self.sampler.waiting) + (0 if self.last else self.count)
        place, total = ("sampling", done + left) if self.last else ("learning", None)
        return Status(place, done, total, "evaluations", left=left)

    def mark(self) -> dict[str, Any] | None:
        if not self.sampler.drawn:
            return None
        return {
            "prior": self._prior,
            "tally": pack_tally(self.density),
            "generations": self.sampler.pack(),
            "last": self.last,
        }

    def rewind(self, mark: Mapping[str, Any]) -> None:
        self._prior, self.last = mark["prior"], mark["last"]
        restore_tally(self.density, mark["tally"])
        self.sampler.restore(mark["generations"])

    def restore(self, saved: Mapping[str, Any], path: Path) -> None:
        check_same_prior(path, self.density.space, saved["resume"]["prior"])
        self.rewind(saved["resume"])
        check_same_likelihood(path, self.density, self.sampler.drawn[-1].state)

    def contents(self) -> dict[str, Any]:
        """The latest generation. Any of them, or any part of one, is an importance sample."""
        state, log_weights = self.sampler.drawn[-1]
        evidence = weigh(log_weights).evidence
        result = make_result(
            self.density.space,
            state,
            log_weights,
            log_evidence=evidence.value,
            variance=evidence.variance,
            num_evaluations=self.density.tally.num_evaluations,
            path=self.sampler.path,
            pareto_k=pareto_k(log_weights),
        )
        unfinished = f"The run stopped early; these are the {len(log_weights):,} latest draws."
        return {"result": {**result, "warnings": [] if self.finished else [unfinished]}}

    def result(self, contents: dict[str, Any]) -> Particles:
        return Particles(contents)

    def doubts(self, result: Particles) -> Iterator[str]:
        state, log_weights = self.sampler.drawn[-1]
        yield from nan_warnings(self.density)
        yield from rounding_warnings(state.log_likelihood)
        given = self.parts if self.method == "plain" else None
        if given is not None and _misses_support(given, self.density.space):
            yield (
                "The proposal has zero density at some draws from the prior. Unless the "
                "likelihood is zero there too, the result leaves that region out; widen the "
                "proposal's support."
            )
        weighed, count, shape = weigh(log_weights), len(log_weights), result.pareto_k or 0.0
        # Weights that are all but equal have no tail to speak of, whatever its fitted shape.
        if weighed.uneven or (shape > 0.7 and weighed.size < 0.9 * count):
            yield (
                f"The weights cannot be trusted: their effective size is {weighed.size:.1f} of "
                f"{count:,} and Pareto k is {shape:.2f} (it should be below 0.7). The result may "
                "be wrong by more than its stated error. Use a proposal that is closer to the "
                "target and has heavier tails, or use smc."
            )


def _proposal_space(target: Target, proposal: Any) -> Space:
    """The target's parameters; if it has no prior, they are shaped like the proposal's draws."""
    named = isinstance(proposal, Mapping)
    parts = proposal if named else {UNNAMED: proposal}
    try:
        return prior_space(target)
    except NoPriorError:
        like = next((t for t in tensors_of(parts) if t.is_floating_point()), torch.zeros(()))
        point = {
            k: like.new_zeros(part.batch_shape + part.event_shape) for k, part in parts.items()
        }
        return target._space(point if named else point[UNNAMED])


def _proposal_parts(proposal: Prior, space: Space) -> dict[str, Distribution]:
    names = list(space.sites)
    parts = dict(proposal) if isinstance(proposal, Mapping) else {names[0]: proposal}
    if set(parts) != set(names):
        raise ValueError(f"proposal must be a dict with one distribution for each of {names}.")
    parts = cast_distribution(parts, space.dtype, space.device)
    return {k: conform(parts[k], k, site, tuple(site.shape)) for k, site in space.sites.items()}


def _check_gradient(
    density: Density, method: str, gradient: Any, num_generations: int | None
) -> Surrogate | None:
    """The surrogate to fit, or None if there is to be none."""
    if not isinstance(gradient, Surrogate):
        check_choice("gradient", gradient, ("learned", "exact"))
    if method == "plain":
        if gradient != "learned" or num_generations is not None:
            raise ValueError(
                "Plain importance sampling has no gradient and no generations; pass "
                "method='gradient' or method='hamiltonian' as well."
            )
        return None
    if discrete := [name for name, site in density.space.sites.items() if site.discrete]:
        raise ValueError(
            f"method={method!r} moves continuous parameters only, and {discrete[0]!r} is discrete. "
            "Use method='plain', or smc with Gibbs moves."
        )
    if isinstance(gradient, Surrogate):
        return copy.deepcopy(gradient).to(density.space.device)
    if gradient == "learned":
        surrogate = ValueRegression().to(density.space.device)
        return surrogate
    if density.traits.noisy or not density.traits.differentiable:
        fault = "is noisy" if density.traits.noisy else "has no gradient"
        raise ValueError(f"gradient='exact' cannot be used: this target {fault}. Use 'learned'.")
    return None


def _misses_support(parts: Mapping[str, Distribution], space: Space) -> bool:
    """Whether the proposal is zero somewhere that the prior puts mass, as far as draws show."""
    try:
        position = space.sample_prior(200)
    except NotImplementedError:
        return False
    position = position[position.isfinite().all(1)]
    proposal = Unconstrained(parts, space, len(position), batched=False)
    return bool(len(position) and (proposal.log_prob(position) == -math.inf).any())
