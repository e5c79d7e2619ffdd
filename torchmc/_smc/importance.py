"""Importance sampling: plain, or from a proposal that is learned and follows a gradient."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributions import Distribution
from tqdm import tqdm

from torchmc._checks import check_choice, check_int, check_memory
from torchmc._distributions import cast_distribution, tensors_of
from torchmc._kernels.constrained import conform
from torchmc._results.particles import Particles, make_result
from torchmc._results.warning import SamplingWarning, nan_warnings, rounding_warnings
from torchmc._rng import seeded
from torchmc._smc.generations import Generation, Generations
from torchmc._smc.start import prior_space
from torchmc._space import UNNAMED, Prior, Space
from torchmc._supports import support_of
from torchmc._targets.density import Density
from torchmc._targets.target import NoPriorError, Target, as_target
from torchmc._weights import log_mean_exp, pareto_k
from torchmc.surrogates import Surrogate, ValueRegression


def importance_sample(
    target: Any,
    proposal: Prior | None = None,
    *,
    num_particles: int = 4000,
    method: str = "plain",
    gradient: str | Surrogate = "learned",
    num_generations: int | None = None,
    num_steps: int = 10,
    seed: int | None = None,
    progress: bool = True,
) -> Particles:
    """Weight independent draws from `q` by `target / q`; the mean weight estimates the evidence.

    A noisy target needs nothing more, as its estimates keep the weights unbiased (IS²).

    Args:
        target: As in `sample`. It needs a proper prior only if there is no `proposal`.
        proposal: A `Distribution` over constrained values, or a dict of them; the prior by
            default. It should be wider than the target.
        num_particles: How many draws to return.
        method: "plain" draws from `proposal`. "gradient" and "hamiltonian" start from it and
            learn a better one over some generations, whose draws are not returned. The first
            shifts earlier draws along the gradient; the second follows it while cooling.
        gradient: For those two methods: "learned" from the target's values, "exact" by autograd
            at one evaluation each, or an estimator from `surrogates` to learn it with.
        num_generations: How many generations to learn from. By default, until the weights settle.
        num_steps: The leapfrog steps of "hamiltonian".
        seed: Makes the run repeatable, and leaves the caller's random state as it was.
        progress: Whether to show a progress bar.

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
    space = prior_space(target) if proposal is None else _proposal_space(target, proposal)
    size = 8 * 8 * count * (space.dim + 2)
    check_memory(f"num_particles={count:,}", size, space.device, "Use fewer particles.")
    density = Density(target, space)
    surrogate = _check_gradient(density, method, gradient, num_generations)
    parts = None if proposal is None else _proposal_parts(proposal, space)

    bar = tqdm(disable=not progress, unit=" evaluations", dynamic_ncols=True)
    with seeded(seed, space.device), torch.no_grad(), bar:
        sampler = Generations(density, bar)
        if method == "plain":
            bar.total = count
            final = sampler.first_generation(parts, count)
        else:
            size = max(min(count, 1000), 100 + 50 * space.dim)
            sampler.first_generation(parts, size)
            while not sampler.has_learned(num_generations):
                sampler.learn(surrogate, size)
            final = sampler.next_generation(method, surrogate, count, num_steps)
        uncovered = method == "plain" and parts is not None and _misses_support(parts, space)

    particles = _particles(density, final, sampler.path)
    particles.warnings.extend(_doubts(density, final, particles, uncovered))
    for message in particles.warnings:
        warnings.warn(message, SamplingWarning, stacklevel=2)
    return particles


def _proposal_space(target: Target, proposal: Any) -> Space:
    """The target's parameters; if it has no prior, they are shaped like the proposal's draws."""
    named = isinstance(proposal, Mapping)
    parts = dict(proposal) if named else {UNNAMED: proposal}
    if not all(isinstance(part, Distribution) for part in parts.values()):
        raise TypeError(f"proposal={proposal!r} is not a Distribution or a dict of them.")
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
        return ValueRegression().to(density.space.device)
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
    for name, site in space.sites.items():
        if not support_of(parts[name]).check(site.transform(site.free(position))).all():
            return True
    return False


def _particles(density: Density, final: Generation, path: list[dict[str, float]]) -> Particles:
    count = len(final.log_weights)
    result = make_result(
        density.space,
        *final,
        log_evidence=log_mean_exp(final.log_weights).item(),
        variance=max(0.0, (count / path[-1]["ess"] - 1) / (count - 1)),
        num_evaluations=density.tally.num_evaluations,
        path=path,
        pareto_k=pareto_k(final.log_weights),
    )
    return Particles({"result": result, "resume": None})


def _doubts(
    density: Density, final: Generation, particles: Particles, uncovered: bool
) -> Iterator[str]:
    yield from nan_warnings(density)
    yield from rounding_warnings(final.state.log_likelihood)
    if uncovered:
        yield (
            "The proposal has zero density at some draws from the prior. Unless the likelihood is "
            "zero there too, the result leaves that region out; widen the proposal's support."
        )
    count, ess, shape = len(final.log_weights), particles.path["ess"][-1].item(), particles.pareto_k
    # Weights that are all but equal have no tail to speak of, whatever its fitted shape.
    if (shape is not None and shape > 0.7 and ess < 0.9 * count) or ess < min(100, count / 4):
        yield (
            f"The weights cannot be trusted: their effective size is {ess:.1f} of {count:,} and "
            f"Pareto k is {shape:.2f} (it should be below 0.7). The result may be wrong by more "
            "than its stated error. Use a proposal that is closer to the target and has heavier "
            "tails, or use smc."
        )
