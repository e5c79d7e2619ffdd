"""Independent, exact draws by rejection."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmc._core.box import CHUNK_SIZE
from torchmc._core.checks import as_float_tensor, check_int, check_memory, warn_caller
from torchmc._core.distributions import cast_distribution
from torchmc._core.rng import seeded
from torchmc._core.supports import within
from torchmc._priors import as_proposal
from torchmc._spaces.precision import coarse_priors
from torchmc._spaces.space import UNNAMED, Prior, Space, Values, by_name, sum_rows
from torchmc._targets.density import Density
from torchmc._targets.target import Target, as_target


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RejectionDraws:
    """The outcome of `rejection_sample`.

    Attributes:
        samples: `[num_samples, ...]` independent draws: a tensor, or a dict of them.
        acceptance_rate: the mean probability with which a proposal was accepted.
        log_evidence: an estimate of the log of the target's integral.
        max_log_ratio: the largest `log target - log proposal` seen. `log_bound` could be lowered
            towards it.
        num_evaluations: the calls of the target.
    """

    samples: Values
    acceptance_rate: float
    log_evidence: float
    max_log_ratio: float
    num_evaluations: int

    def __repr__(self) -> str:
        count = len(next(iter(by_name(self.samples).values())))
        return (
            f"RejectionDraws({count:,} draws from {self.num_evaluations:,} evaluations, acceptance "
            f"rate {self.acceptance_rate:.3g}, log evidence {self.log_evidence:.5g})"
        )


@torch.no_grad()
def rejection_sample(
    target: Any,
    proposal: Prior | None = None,
    *,
    log_bound: float,
    num_samples: int = 1000,
    max_evaluations: int = 10**7,
    chunk_size: int = CHUNK_SIZE,
    seed: int | None = None,
) -> RejectionDraws:
    """Draw `x ~ proposal`, and keep it with probability `target(x) / (bound * proposal(x))`.

    The draws are exact if the envelope `bound * proposal` lies above the target everywhere.

    Args:
        target: anything that `sample` takes. It need not be normalised.
        proposal: a distribution over the constrained values, in any form that a prior takes. By
            default, the target's prior.
        log_bound: at least the maximum of `log target - log proposal`. With the prior as the
            proposal, that is the maximum of the log likelihood.
        num_samples: how many draws to return.
        max_evaluations: how many proposals to try before giving up.
        chunk_size: the most proposals that exist at once.
        seed: makes the draws repeatable, and leaves the global random state alone.

    Raises:
        ValueError: if a proposal shows the envelope to be violated, which would bias the draws.
            The message gives the point, and the bound that it needs.
        RuntimeError: if `max_evaluations` did not yield enough draws.

    Example:
        >>> uniform = torch.distributions.Uniform(0.0, 1.0)
        >>> draws = rejection_sample(lambda x: x.log(), proposal=uniform, log_bound=0.0, seed=0)
        >>> draws.samples.shape
        torch.Size([1000])
    """
    num_samples = check_int("num_samples", num_samples)
    max_evaluations = check_int("max_evaluations", max_evaluations, minimum=num_samples)
    chunk_size = check_int("chunk_size", chunk_size)
    bound = as_float_tensor("log_bound", log_bound)
    if bound.numel() != 1 or not bound.isfinite():
        raise ValueError(f"log_bound={log_bound!r} is not one finite number.")
    log_bound = float(bound)
    target = as_target(target)
    space, laws = _bind(target, proposal)
    size = num_samples * space.dim * space.dtype.itemsize
    check_memory("The draws", 3 * size, space.device, "Lower num_samples.")
    density = Density(target, space, jacobian=False)
    for message in coarse_priors(space.stated):
        warn_caller(message)

    kept: list[Tensor] = []
    found = tried = 0
    mass, highest = 0.0, -math.inf
    with seeded(seed, space.device):
        while found < num_samples:
            if tried >= max_evaluations:
                raise RuntimeError(
                    f"Only {found:,} of {tried:,} proposals were accepted. The largest log ratio "
                    f"was {highest:.6g}, against log_bound={log_bound:.6g}; tighten the bound, "
                    "improve the proposal or raise max_evaluations."
                )
            # Asking for no more than should be needed spares an expensive target.
            wanted = math.ceil((num_samples - found) * (tried + 1) / (mass + 1))
            count = min(wanted, chunk_size, max_evaluations - tried)
            position, log_ratio = _propose(density, laws, count, log_bound)
            chance = (log_ratio - log_bound).clamp(max=0).exp()
            kept.append(position[torch.rand_like(chance) < chance])
            found, tried, mass = found + len(kept[-1]), tried + count, mass + float(chance.sum())
            highest = max(highest, float(log_ratio.max()))
    return RejectionDraws(
        samples=space.constrain(torch.cat(kept)[:num_samples]),
        acceptance_rate=mass / tried,
        log_evidence=log_bound + math.log(mass / tried),
        max_log_ratio=highest,
        num_evaluations=density.tally.num_evaluations,
    )


def _bind(target: Target, proposal: Prior | None) -> tuple[Space, dict[str, Any] | None]:
    """Return the target's space, and the proposal by name: None if it is the prior."""
    if proposal is None:
        space = (
            target._space() if target.prior is not None or target.log_likelihood is None else None
        )
        if space is None or not space.has_prior:
            raise ValueError("The target has no prior to propose from; pass a proposal.")
        return space, None
    proposal = as_proposal(proposal)
    own = Target(prior=proposal)._space()
    zeros = {
        name: torch.zeros(site.shape, dtype=own.dtype, device=own.device)
        for name, site in own.sites.items()
    }
    space = target._space(zeros if own.named else zeros[UNNAMED])
    shapes = [{name: list(site.shape) for name, site in s.sites.items()} for s in (own, space)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"The proposal draws {shapes[0]}, but the parameters are {shapes[1]}.")
    laws = dict(proposal) if isinstance(proposal, Mapping) else {UNNAMED: proposal}
    return space, cast_distribution(laws, space.dtype, space.device)


def _propose(
    density: Density, laws: dict[str, Any] | None, count: int, log_bound: float
) -> tuple[Tensor, Tensor]:
    """Return proposals `[count, D]` and their log ratios, or raise if one breaks the envelope."""
    space = density.space
    if laws is None:
        position = space.sample_proper_prior(count, "Pass a proposal.")
    else:
        draws = {name: law.sample((count,)) for name, law in laws.items()}
        position = space.unconstrain(draws if space.named else draws[UNNAMED])
    state = density(position, position.new_ones(count))
    density.raise_on_infinite()
    if density.tally.fault_counts[0]:
        raise ValueError(
            f"The target returned NaN at {space.describe(density.tally.fault_points[0])}; return "
            "-inf where the density is zero."
        )
    log_target, log_proposal = state.log_prob.double(), state.log_prior.double()
    if laws is not None:
        # A map onto an interval clamps what lies outside it, where the density is zero.
        for name, site in space.sites.items():
            if site.prior is not None:
                outside = ~within(site.prior, draws[name], position.shape[:1])
                log_target = log_target.masked_fill(outside, -math.inf)
        terms = [sum_rows(law.log_prob(draws[name])) for name, law in laws.items()]
        log_proposal = torch.stack(terms).double().sum(0)
    log_ratio = torch.where(log_target > -math.inf, log_target - log_proposal, -math.inf)
    # Priors and bounds are often worked out in float32.
    slack = 1e-6 + 8 * torch.finfo(space.dtype).eps * (log_target.abs() + log_proposal.abs())
    if (log_ratio > log_bound + slack).any():
        worst = log_ratio.argmax()
        raise ValueError(
            f"The envelope is violated: at {space.describe(position[worst])}, log target - log "
            f"proposal is {log_ratio[worst]:.8g}, above log_bound={log_bound:.8g}. Raise log_bound "
            "to that at least, or use a proposal with heavier tails."
        )
    return position, log_ratio
