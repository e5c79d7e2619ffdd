"""A posterior under another prior or another noise model, from the draws that there are."""

import math
import warnings
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from torchmc import diagnostics
from torchmc._analysis.draws import (
    Draws,
    affordable_draws,
    as_seen,
    check_parameters,
    check_result,
    output_misses,
    outputs_at,
    space_of,
    spread_rows,
    take,
    with_outputs,
    wrong_outputs,
)
from torchmc._analysis.nuisance import Nuisance
from torchmc._core.rng import seeded
from torchmc._core.weights import merge_copies, systematic
from torchmc._priors import is_prior, wrap
from torchmc._results import Chains, Particles, Posterior, SamplingWarning
from torchmc._results.summary import flatten
from torchmc._spaces.space import Space, by_name
from torchmc._targets.simulator import Simulator
from torchmc._targets.target import Target

# Longer chains are thinned to this, since each draw may need a simulation's outputs.
_MAX_DRAWS = 20_000
_FEWEST_EFFECTIVE = 100
# Where the new posterior reaches past the old draws, the outermost few gain weight. Probabilities
# are then off by about half of that gain. A Pareto fit would be misled by ties among the weights.
_OUTERMOST, _MAX_GAIN = 10, 0.08
# Draws are moved by this many sd, to see whether they press on a bound that has been lifted.
_NUDGE = 0.2
# The share that then crosses a normal's bound, if 1% of its mass lies beyond.
_MAX_LEAK = 0.003
# The share of a new prior that may lie outside the old one, as it does of a bound's far tail.
_PRIOR_DRAWS, _MOST_NEW_GROUND = 4000, 0.01
# The share that may lie beyond all those draws of the old one. Twice a normal's sd puts 7% there.
_MOST_BEYOND = 0.1
# Rounding, and a surrogate's compressed outputs, move a log density by less than this.
_MISMATCH = 0.5
# Errors in the outputs that move a log likelihood by less than this hardly change the weights.
_MAX_SHAKE = 0.15


def reweight(
    result: Chains | Particles, model: Target, to: Any, *, seed: int | None = None
) -> Particles:
    """Turn a posterior into that of another prior or noise model, with no further evaluation.

    It holds while the new posterior lies within the old one. It cannot see a mode that the old
    run had no reason to visit.

    Args:
        result: From `infer`, `sample`, `smc` or `load`.
        model: The target of that run. It must have a `prior`.
        to: The new prior; a dict need only name the parameters that change. Or a `Simulator` with
            the same `simulate`, and any prior, likelihood, data and fast parameters.
        seed: Makes the result repeatable.

    Returns:
        Weighted draws, with the new evidence if `result` has one.

    Raises:
        ValueError: If over 1% of the new prior lies outside the bounds of the old one.

    Warns:
        SamplingWarning: If few draws carry the weight, if the posterior presses on a bound of
            the old prior that the new one lifts, if the new prior reaches far into the old one's
            tails, or if the new likelihood reads outputs that a surrogate gets wrong.

    Example:
        >>> narrow = reweight(posterior, model, {"rate": LogNormal(0.0, 0.3)})
        >>> robust = reweight(posterior, model, Simulator(simulate, student, prior, data=y))
    """
    check_result(result)
    new = _new_target(model, to)
    result = with_outputs(result) if isinstance(new, Simulator) else result
    old_space, new_space = space_of(model), space_of(new)
    check_parameters(result, old_space, "the model")
    redrawn = _redrawn(model, new)
    spaces = [_without(target, names) for target, names in zip((model, new), redrawn, strict=True)]
    _check_same_parameters(*spaces)
    with seeded(seed, old_space.device), torch.no_grad():
        most = affordable_draws(result, new) if isinstance(new, Simulator) else math.inf
        _check_ground(spaces[0], spaces[1], _remedy(model))
        draws, before = _weighted(result, old_space.device, most)
        kept = {name: draws.values[name] for name in spaces[0].sites}
        values, extra = _turned(kept, *spaces), dict[str, Any]()
        log_ratio = _log_prior(spaces[1], values) - _log_prior(spaces[0], kept)
        log_likelihood = _old_log_likelihood(result, old_space, draws)
        doubts: list[str] = []
        misses = output_misses(result)
        if isinstance(new, Simulator):
            assert isinstance(model, Simulator)
            outputs, layout = outputs_at(result, model, draws)
            model, new = model._reading(layout), new._reading(layout)
            old = model._log_likelihood(outputs, as_seen(draws.values, old_space))
            doubts += _mismatch(old, log_likelihood)
            if redrawn[0]:
                old = Nuisance(model, outputs, kept, before).log_integral_at(draws.values)
            if redrawn[1]:
                fast, log_integral = Nuisance(new, outputs, values, before).draw()
                values = values | fast
            log_likelihood = new._log_likelihood(outputs, as_seen(values, new_space))
            log_ratio += (log_integral if redrawn[1] else log_likelihood) - old
            if misses is not None and misses.any():
                # Errors of either sign, since those of one sign may cancel in a likelihood.
                shaken = outputs + misses.to(outputs).nan_to_num(0, 0) * torch.randn_like(outputs)
                change = new._log_likelihood(shaken, as_seen(values, new_space)) - log_likelihood
                if change.abs().clamp(max=1).nanmean() > _MAX_SHAKE:
                    doubts.append(f"Reweighting does not hold. {wrong_outputs(misses, layout)}")
            extra = {"outputs": outputs, "codec": None, "output_shapes": [*layout.shapes.items()]}
            extra |= {"observed": new._observed, "output_labels": layout.labels}
        elif isinstance(result, Particles) and "outputs" in result._contents["result"]:
            extra = {key: result._contents["result"].get(key) for key in ("codec", "output_shapes")}
            extra |= result._taken(draws.rows)
            if real := result._contents["result"].get("real"):
                extra["real"] = _under_prior(real, old_space, new_space)
        logs = (before.log() + log_ratio).nan_to_num(-math.inf, -math.inf, -math.inf)
        if not logs.isfinite().any():
            raise ValueError(f"No draw has any density under the new model. {_remedy(model)}")
        after = logs.softmax(0)
        size, variance, gain = _quality(result, kept, before, after)
        doubts += _doubts(size, gain, _leak(spaces[0], spaces[1], kept, after), _remedy(model))
        doubts += _far_ground(spaces[0], spaces[1], _remedy(model))
        values = {name: values[name] for name in new_space.sites}
        log_prob = log_likelihood + _log_prior(new_space, values, jacobian=True)
    contents = {
        "named": new_space.named,
        "periods": new_space.periods,
        "samples": values,
        "derived": draws.derived,
        "log_weights": logs.log_softmax(0).to(new_space.dtype),
        "log_prob": log_prob.nan_to_num(-math.inf, -math.inf, -math.inf).to(new_space.dtype),
        "log_evidence": getattr(result, "log_evidence", math.nan) + logs.logsumexp(0).item(),
        "log_evidence_error": math.hypot(
            getattr(result, "log_evidence_error", math.nan), math.sqrt(variance)
        ),
        "output_misses": misses,
        "pareto_k": None,
        "num_evaluations": result.num_evaluations,
        "num_failed": result.num_failed,
        "num_lost": result.num_lost,
        **{key: result._contents["result"].get(key) for key in ("observed", "output_labels")},
        "path": {},
        "warnings": doubts + result._doubts,
    }
    for message in doubts:
        warnings.warn(message, SamplingWarning, stacklevel=2)
    return Particles({"result": contents | extra, "resume": None})


def _under_prior(real: dict[str, Any], old: Space, new: Space) -> dict[str, Any]:
    """The entries of a result's evaluated draws, reweighted from the `old` prior to the `new`."""
    was = {name: part.to(old.device) for name, part in real["samples"].items()}
    now = _turned(was, old, new)
    ratios = {
        key: _log_prior(new, now, jacobian=jacobian) - _log_prior(old, was, jacobian=jacobian)
        for key, jacobian in (("log_weights", False), ("log_prob", True))
    }
    return real | {"samples": now} | {key: real[key].to(r) + r for key, r in ratios.items()}


def _new_target(model: Any, to: Any) -> Target:
    if not isinstance(model, Target) or model.prior is None:
        raise TypeError(
            "model must be the run's Target, BlackBox or Simulator, with a `prior` apart from its "
            "likelihood; the order is reweight(result, model, to)."
        )
    if is_prior(to):
        both = isinstance(to, Mapping) and isinstance(model.prior, Mapping)
        dtype, device = model._placement()
        return Target(prior={**model.prior, **to} if both else to).to(device, dtype)
    if not (isinstance(to, Simulator) and isinstance(model, Simulator)):
        raise TypeError(
            f"to is a {type(to).__name__}; pass a prior. Another likelihood needs the outputs, so "
            "both models must then be a Simulator."
        )
    for each in model, to:
        each._require_likelihood("Reweighting to another Simulator")
    if to.fn != model.fn:
        raise ValueError(
            "The two Simulators have different `simulate` functions, so the outputs of one say "
            "nothing of the other. Give both the same object."
        )
    return to


def _redrawn(model: Target, new: Target) -> list[tuple[str, ...]]:
    """For the old and the new model, the fast parameters if they can be integrated out."""

    def separable(target: Any) -> bool:
        sites, parents = (space := space_of(target)).sites, space.parents
        if any(name in parents or name in chain(*parents.values()) for name in target._fast):
            return False
        return all(sites[k].prior is not None and not sites[k].discrete for k in target._fast)

    if isinstance(new, Simulator) and separable(model) and separable(new):
        return [model._fast, new._fast]  # type: ignore[list-item]
    return [(), ()]


def _without(target: Target, names: tuple[str, ...]) -> Space:
    space = space_of(target)
    if not names:
        return space
    priors = {name: part for name, part in target.prior.items() if name not in names}
    return space_of(Target(prior=priors).to(space.device, space.dtype))


def _check_same_parameters(old: Space, new: Space) -> None:
    found = [{name: list(site.shape) for name, site in s.sites.items()} for s in (old, new)]
    if found[0] != found[1]:
        raise ValueError(
            f"The old model has the parameters {found[0]} and the new one {found[1]}. They may "
            "differ only in the continuous `fast` parameters of a Simulator, outside any hierarchy."
        )
    for name, site in old.sites.items():
        if site.discrete != new.sites[name].discrete:
            raise ValueError(f"{name!r} is discrete under one prior, and not under the other.")


def _weighted(
    result: Chains | Particles, device: torch.device, most: float
) -> tuple[Draws, Tensor]:
    """The draws that have weight, thinned to about `most`, and their weights."""
    if isinstance(result, Chains):
        rows = spread_rows(result, int(min(_MAX_DRAWS, most))).flatten()
        weights = torch.ones_like(rows)
    else:
        rows = result.weights.nonzero()[:, 0]
        weights = result.weights[rows]
        if len(rows) > most:
            rows, weights = systematic(result.weights, int(most)).unique(return_counts=True)
    weights = weights.to(device, torch.float64)
    return take(result, rows, device), weights / weights.sum()


def _log_prior(space: Space, values: dict[str, Tensor], *, jacobian: bool = False) -> Tensor:
    """`[N]`, at constrained values that may lie outside the support."""
    position = space.unconstrain(as_seen(values, space))
    for name, site in space.sites.items():
        if site.discrete and site.prior is not None:  # a category must exist to be looked up
            inside = site.contains(values[name])
            position[~inside, site.columns] = site.prior.sample().flatten().to(position)
    again, log_prior = space.log_prior(position, jacobian=jacobian)
    # A map onto a support clamps what lies outside it, so only the way back tells.
    slack = torch.finfo(space.dtype).eps ** 0.4
    for name, value in by_name(again).items():
        given = values[name].to(value)
        gap = (value - given).abs() > slack * (given.abs() + given.double().std(0).nan_to_num())
        log_prior = log_prior.masked_fill(gap.reshape(len(gap), -1).any(1), -math.inf)
    return log_prior.double()


def _turned(values: dict[str, Tensor], old: Space, new: Space) -> dict[str, Tensor]:
    """Move angles by whole turns into the new prior's range, as from [0, 2 pi) to [-pi, pi)."""
    turned = dict(values)
    for name in old.periods.keys() & new.periods.keys():
        value = values[name]
        start, end, low, high = (x.to(value) for x in (*old.periods[name], *new.periods[name]))
        same = torch.isclose(high - low, end - start)
        turned[name] = torch.where(same, wrap(value, low, high), value)
    return turned


def _old_log_likelihood(result: Chains | Particles, space: Space, draws: Draws) -> Tensor:
    """`[N]`, as the run saw it. A chain's own positions allow for a seam that warm-up turned."""
    if isinstance(result, Chains) and space.periods:
        position = result._positions.flatten(0, 1)[draws.rows].to(space.device, space.dtype)
        log_prior = _log_prior(space, draws.values) + space.log_jacobian(position)
    else:
        log_prior = _log_prior(space, draws.values, jacobian=True)
    return draws.log_prob - log_prior


def _mismatch(computed: Tensor, stored: Tensor) -> Iterator[str]:
    gap = (computed - stored).abs().nanmedian().item()
    if not gap < _MISMATCH:
        yield (
            f"`model` gives these draws a log density that is about {gap:.2g} off the result's "
            "own, so it is not the model of that run, and the weights are wrong. The order is "
            "reweight(result, old, new)."
        )


def _quality(
    result: Chains | Particles, kept: dict[str, Tensor], before: Tensor, after: Tensor
) -> tuple[float, float, float]:
    """The new effective size, the variance added to the log evidence, and the outermost's gain."""
    points = flatten(kept, 1)[1]
    if (points == points.round()).all():  # discrete draws repeat without being copies
        points = torch.arange(len(points))[:, None]
    old, new = (merge_copies(points, w.cpu().clamp(min=1e-300))[1] for w in (before, after))
    # Distinct draws are worth less than independent ones in a chain, and from a surrogate.
    size = worth = 1 / old.square().sum().item()
    outermost = _OUTERMOST
    if isinstance(result, Chains):
        sizes = diagnostics.ess(flatten(result._unrolled(), 2)[1])
        worth = min(size, sizes.nan_to_num(math.inf).min().item())
        outermost = math.ceil(outermost * size / worth)
    elif isinstance(result, Posterior) and not result.exact:
        worth = min(size, result.error**-2)
    new_size = worth / size / new.square().sum().item()
    variance = (new - old).square().sum().item() * size / worth
    return new_size, variance, (new - old).sort().values[-outermost:].clamp(min=0).sum().item()


def _prior_draws(space: Space, remedy: str) -> dict[str, Tensor]:
    return by_name(space.constrain(space.sample_proper_prior(_PRIOR_DRAWS, remedy)))


def _check_ground(old: Space, new: Space, remedy: str) -> None:
    """Refuse a new prior that allows what the old one ruled out: a mode could lie there."""
    values = _prior_draws(new, remedy)
    was, now = (_log_prior(space, _turned(values, new, space)).isfinite() for space in (old, new))
    if (share := (now & ~was).double().mean().item()) > _MOST_NEW_GROUND:
        raise ValueError(
            f"{share:.0%} of the new prior lies outside the old one's bounds, where the run never "
            f"looked, so reweighting cannot tell what mass is there. {remedy}"
        )


def _far_ground(old: Space, new: Space, remedy: str) -> Iterator[str]:
    """A message if much of the new prior lies where the old one has no bound, but no draws."""
    try:
        was, now = (_prior_draws(space, remedy) for space in (old, new))
    except ValueError:  # an improper prior has no tails
        return
    for name, values in _turned(now, new, old).items():
        beyond = (values < was[name].amin(0)) | (values > was[name].amax(0))
        if (share := beyond.double().mean(0).max().item()) > _MOST_BEYOND:
            yield (
                f"Reweighting may not hold: {share:.0%} of the new prior of {name!r} lies so far "
                f"in the old one's tails that the draws would miss a mode there. {remedy}"
            )
            return


def _leak(old: Space, new: Space, values: dict[str, Tensor], weights: Tensor) -> float:
    """The share of nudged draws that the new prior allows and the old one does not."""
    rows, first, second = torch.multinomial(weights, 3 * 4000, replacement=True).view(3, -1)
    nudged = {}
    for name, value in values.items():
        # A difference of two draws has the posterior's shape, and stays on a simplex.
        step = _NUDGE / math.sqrt(2) * (value[first] - value[second])
        if old.sites[name].discrete:
            step = torch.randint_like(value[rows], -1, 2)
        nudged[name] = value[rows] + step
    was, now = (_log_prior(space, _turned(nudged, old, space)).isfinite() for space in (old, new))
    return (now & ~was).double().mean().item()


def _doubts(size: float, gain: float, leak: float, remedy: str) -> Iterator[str]:
    if size < _FEWEST_EFFECTIVE or gain > _MAX_GAIN:
        yield (
            "Reweighting does not hold: the new posterior reaches where the old one has few draws. "
            f"They are now worth {size:,.0f} independent ones, and the outermost few have gained "
            f"{gain:.0%} of the weight. {remedy}"
        )
    if leak > _MAX_LEAK:
        yield (
            "Reweighting does not hold: the posterior presses on a bound of the old prior that the "
            f"new one lifts, and there are no draws beyond it. {remedy}"
        )


def _remedy(model: Target) -> str:
    shared = ", giving it archive=model.archive so that it learns from the old evaluations"
    return f"Run infer on the new model{shared * hasattr(type(model), 'archive')}."
