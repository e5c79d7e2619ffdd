"""What can be wrong with a finished run, and what to do about it."""

import math
from collections.abc import Iterator
from operator import itemgetter

import torch
from torch import Tensor

from torchmc import diagnostics
from torchmc._core.state import State
from torchmc._mcmc.run import Run
from torchmc._mcmc.sampler import MAX_NOISE, Sampler
from torchmc._results.chains import Chains
from torchmc._results.summary import flatten, printable
from torchmc._results.warning import nan_warnings, rounding_warnings
from torchmc._spaces.space import by_name

_MAX_RHAT = 1.05
_MIN_ESS = 100
_LONG_STAY = 50
# A stay must fill a quarter of a chain. With many chains it must fill up to half, to hold this
# share of all the draws.
_HARMFUL_STAY = 1 / 128
_FEWEST_DRAWS = 4

_GO_ON = "Run longer: a checkpointed or saved run goes on with resume=True"


def diagnose(run: Run, chains: Chains) -> list[str]:
    """One message for each fault, causes before symptoms. A healthy run has none."""
    longest_stay = int(longest_stays(chains).max()) * run.plan.thin
    return [
        *diagnose_sampler(run.sampler, run.state, longest_stay, run.trace.count * run.plan.thin),
        *_missed_modes(run.sampler, chains),
        *_divergences(chains),
        *_negative_signs(chains),
        *_shortfall(run),
        *_mixing(chains),
    ]


def diagnose_sampler(
    sampler: Sampler, state: State, longest_stay: int, num_steps: int
) -> list[str]:
    """The messages that need no draws, given the most steps in a row that a chain stood still."""
    return [
        *nan_warnings(sampler.density),
        *rounding_warnings(state.log_likelihood),
        *_noise(sampler, longest_stay),
        *sampler.kernel._warnings(),
        *(sampler.search.warnings() if sampler.kernel._keeps_modes() else ()),
        *sampler.frontier.warnings(sampler.density.space),
        *(() if sampler.seams is None else sampler.seams.warnings()),
        *_stuck(sampler, len(state.position), longest_stay, num_steps),
    ]


def longest_stays(chains: Chains) -> Tensor:
    """`[chain]`, the most draws in a row in which each chain neither accepted nor moved."""
    positions, moved = chains._positions, chains.accepted.clone()
    moved[:, 1:] |= (positions[:, 1:] != positions[:, :-1]).any(2)
    index = torch.arange(1, moved.shape[1] + 1, device=moved.device)
    stays = index - (index * moved).cummax(1).values
    return torch.nn.functional.pad(stays, (1, 0)).amax(1)


def _noise(sampler: Sampler, longest_stay: int) -> Iterator[str]:
    gauge = sampler.noise
    if gauge is not None and gauge.sd > MAX_NOISE:
        yield (
            f"The noise in the log likelihood has sd {gauge.sd:.1f}, and a lucky estimate holds a "
            f"chain in place: the longest stay was {longest_stay:,} steps. Aim for an sd near "
            f"1, which takes about {gauge.sd**2:.0f} times as many particles or importance draws."
        )


def _missed_modes(sampler: Sampler, chains: Chains) -> Iterator[str]:
    positions, space = chains._positions.flatten(0, 1), sampler.density.space
    if sampler.survey is None or len(positions) <= space.dim:
        return
    missed = sorted(sampler.survey.missed(positions, chains.log_prob.flatten()), key=itemgetter(1))
    for centre, share in missed[-1:]:
        yield (
            f"The target has separate modes, and the draws miss at least one: near "
            f"{printable(space.describe(centre.to(positions)))}, with roughly "
            f"{min(max(share, 0.01), 0.99):.0%} of the mass. Chains seldom cross between modes; "
            "use infer() or smc(), which weigh them."
        )


def _divergences(chains: Chains) -> Iterator[str]:
    if count := int(chains.diverged.sum()):
        yield (
            f"{count:,} of {chains.diverged.numel():,} draws follow a divergent trajectory, so "
            "the chains may miss a region of high curvature. Use a smaller step size or "
            "reparameterise; `chains.diverged` shows where it happened."
        )


def _shortfall(run: Run) -> Iterator[str]:
    plan, steps, draws = run.plan, run.sampler.warmup_steps, run.trace.count
    cuts = []
    if not plan.flexible and steps < plan.num_warmup:
        cuts.append(f"{steps:,} of the {plan.num_warmup:,} warm-up steps")
    if plan.num_samples is not None and draws < plan.num_samples:
        cuts.append(f"{draws:,} of the {plan.num_samples:,} draws per chain")
    if cuts and plan.max_evaluations is not None and run.is_finished():
        yield (
            f"max_evaluations={plan.max_evaluations} allowed only {' and '.join(cuts)}. Raise it, "
            "or leave the lengths to the driver."
        )


def _stuck(sampler: Sampler, num_chains: int, longest_stay: int, num_steps: int) -> Iterator[str]:
    share = min(max(1 / 4, _HARMFUL_STAY * num_chains), 1 / 2)
    # Among many healthy chains, one will have a long streak of rejections by chance.
    if longest_stay >= max(_LONG_STAY + 5 * math.log(num_chains), share * num_steps):
        remedy = "Look for a spike or a jump in the target"
        if sampler.density.traits.noisy:
            remedy = "Lower the noise of the likelihood's estimate"
        yield (
            f"A chain got stuck: it did not move for {longest_stay:,} of {num_steps:,} steps. "
            f"{remedy}, or use a longer warm-up or a smaller step."
        )


def _negative_signs(chains: Chains) -> Iterator[str]:
    if chains.signs is not None and (chains.signs < 0).any():
        yield (
            f"{(chains.signs < 0).float().mean():.1%} of the draws have a negative likelihood "
            "estimate, so plain averages of `samples` are biased. Use expectation() or summary()."
        )


def _mixing(chains: Chains) -> Iterator[str]:
    num_chains, num_draws = chains.accepted.shape
    if num_chains * num_draws < _MIN_ESS:
        yield (
            f"{num_chains * num_draws} draws are too few: estimates need an effective sample size "
            f"(ESS) of at least {_MIN_ESS}. {_GO_ON}."
        )
    elif not chains.accepted.any():
        yield "No proposal was accepted. Use a longer warm-up or a smaller step."
    elif num_draws < _FEWEST_DRAWS:
        yield (
            f"With {num_draws} draw(s) in each chain, convergence cannot be checked: R-hat needs "
            f"{_FEWEST_DRAWS}. Use fewer chains. {_GO_ON}."
        )
    else:
        yield from _rhat_and_ess(chains)


def _rhat_and_ess(chains: Chains) -> Iterator[str]:
    num_chains, num_draws = chains.accepted.shape
    # Many chains, or long ones, are judged by a part of them.
    kept, stride = min(num_chains, max(64, 20_000 // num_draws)), math.ceil(num_draws / 5000)
    samples = by_name(chains._unrolled())
    labels, values = flatten({k: v[:kept, ::stride] for k, v in samples.items()}, 2)
    suspects = _suspects(values)
    if not suspects:
        return
    values = values[..., suspects]
    rhat, worst = diagnostics.rhat(values).nan_to_num(0.0, math.inf).max(0)
    if rhat > _MAX_RHAT:
        yield (
            f"R-hat is {rhat:.3g} for {printable(labels[suspects[worst]])}, above {_MAX_RHAT}: the "
            "chains have not converged to one distribution. Use a longer warm-up and more draws. "
            "If they sit in separate modes, use smc()."
        )
    ess, worst = (diagnostics.ess(values).nan_to_num(math.inf) * num_chains / kept).min(0)
    if ess < _MIN_ESS:
        yield (
            f"The effective sample size (ESS) is only {ess:.0f} for "
            f"{printable(labels[suspects[worst]])}; estimates need at least {_MIN_ESS}. {_GO_ON}."
        )


def _suspects(values: Tensor) -> list[int]:
    """The few columns of `[chain, draw, K]` that may fail, by a rough and much cheaper measure."""
    num_chains, num_draws, width = values.shape
    columns = torch.arange(0, width, math.ceil(values.numel() / 2**22), device=values.device)
    per_half = min(5, num_draws // 2)  # batches in each half of a chain
    centred = values[:, num_draws % (2 * per_half) :, columns].flatten(0, 1)
    centred = centred - centred.median(0).values
    distance = centred.abs()
    # Bounded stand-ins for the ranks of the draws and of their distances from the median.
    squashed = centred / (distance + distance.median(0).values)
    series = torch.stack([squashed, squashed.abs()]).nan_to_num(0.0)
    batches = series.unflatten(1, (2 * per_half * num_chains, -1)).mean(2)
    halves = batches.unflatten(1, (2 * num_chains, per_half)).mean(2)
    total = series.var(1)
    # Each is 1 at its threshold, and the rough measure may be out by a factor of two or so.
    of_rhat = halves.var(1) / total / (1 - _MAX_RHAT**-2)
    of_ess = batches.var(1) / total * _MIN_ESS / batches.shape[1]
    risk = torch.maximum(of_rhat, of_ess).nan_to_num(0.0).amax(0)
    risk, order = risk.topk(min(8, len(risk)))
    return columns[order[risk > 0.3]].tolist()
