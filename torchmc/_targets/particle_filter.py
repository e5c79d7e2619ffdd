"""The likelihood of a state-space model, estimated by a bootstrap particle filter."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from torchmc._core.checks import as_float_tensor, check_int, check_memory
from torchmc._core.validity import checked_log_prob, compact, invalid_parameters, no_validation
from torchmc._core.weights import systematic
from torchmc._spaces.space import UNNAMED, Prior, Values, by_name
from torchmc._targets.observed import fingerprint
from torchmc._targets.target import Target

# Parameters are filtered in groups of about this many particles, which stay in the CPU's cache.
_GROUP_PARTICLES = 2**16
_BYTES_PER_PARTICLE = 100
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Filtered(NamedTuple):
    """C filters of N particles, after some observations.

    Attributes:
        log_likelihood: `[C]`, the estimate for the observations so far.
        states: `[C, N, ...]`, equally weighted; None before the first observation.
    """

    log_likelihood: Tensor
    states: Tensor | None


class ParticleFilter(Target):
    """A state-space model, as a noisy target for its parameters.

    The model is `x[0] ~ initial(theta)`, `x[t] ~ transition(theta, x[t-1], t)` and
    `y[t] ~ emission(theta, x[t], t)`. A bootstrap filter gives an unbiased estimate of its
    likelihood, so `sample`, `smc` and `smc2` all draw from the exact posterior.

    The three functions return `torch.distributions` objects. They see each parameter as
    `[C, 1, ...]` and the states as `[C, N, ...]`, for C parameter values and N particles, so that
    the two broadcast. Only `emission` needs a density; the others need only be sampled.

    Args:
        observations: `[T, ...]`. NaN marks a missing value.
        prior: A `Distribution` or a dict of them, over the parameters.
        initial: From `theta` to the distribution of the first state.
        transition: From `theta`, the previous states and `t` to that of the states at `t`.
        emission: From `theta`, the states and `t` to that of `observations[t]`.
        num_particles: N. Aim at a standard deviation of about 1 in the log likelihood.

    Example:
        >>> target = ParticleFilter(
        ...     [0.3, 0.1, -0.4],
        ...     {"rho": Uniform(-1.0, 1.0)},
        ...     initial=lambda theta: Normal(0.0, 1.0),
        ...     transition=lambda theta, x, t: Normal(theta["rho"] * x, 0.5),
        ...     emission=lambda theta, x, t: Normal(x, 0.3),
        ... )
    """

    _differentiable = False
    observations: Tensor

    def __init__(
        self,
        observations: Any,
        prior: Prior | None = None,
        *,
        initial: Callable[[Any], Distribution],
        transition: Callable[[Any, Tensor, int], Distribution],
        emission: Callable[[Any, Tensor, int], Distribution],
        num_particles: int = 200,
    ) -> None:
        super().__init__(None, prior, noisy=True)
        for name, fn in ("initial", initial), ("transition", transition), ("emission", emission):
            if not callable(fn):
                raise TypeError(f"{name}={fn!r} is not a function; it must return a Distribution.")
        self.initial, self.transition, self.emission = initial, transition, emission
        self.num_particles = check_int("num_particles", num_particles)
        data = as_float_tensor("observations", observations)
        if data.ndim == 0 or data.numel() == 0 or data.isinf().any():
            raise ValueError(
                f"observations has shape {list(data.shape)}; pass at least one finite value, with "
                "time along the first axis and NaN where a value is missing."
            )
        self.register_buffer("observations", data)
        self.observations = data.to(self._placement()[1])
        self._observed = fingerprint([data])
        missing = data.isnan().reshape(len(data), -1)
        self._absent, self._partial = missing.all(1).tolist(), missing.any(1).tolist()
        self._check_memory(1, self.num_particles)

    def forward(self, values: Any) -> Tensor:
        """Return one estimate `[C]` of the log likelihood for each row of `values` `[C, ...]`."""
        return self._filter(
            values, self.num_particles, range(len(self.observations))
        ).log_likelihood

    def _filter(
        self, values: Values, size: int, times: range, start: Filtered | None = None
    ) -> Filtered:
        """Take filters of `size` particles, new or from `start`, through the `times`."""
        data = self.observations
        parts = {name: value[:, None] for name, value in by_name(values).items()}
        count = len(next(iter(parts.values())))
        self._check_memory(count, size)
        start = start or Filtered(data.new_zeros(count, dtype=torch.float64), None)
        group = max(1, _GROUP_PARTICLES // size) if data.device.type == "cpu" else count
        results = []
        with no_validation():
            for rows in (slice(i, i + group) for i in range(0, count, group)):
                theta = {name: part[rows] for name, part in parts.items()}
                total, states = start.log_likelihood[rows], start.states
                states = None if states is None else states[rows]
                for t in times:
                    given = theta if isinstance(values, dict) else theta[UNNAMED]
                    states = self._propagate(given, states, t, (len(total), size))
                    if not self._absent[t]:
                        gain, states = self._observe(given, states, t)
                        total = total + gain
                results.append((total, states))
        totals, lasts = zip(*results, strict=True)
        return Filtered(torch.cat(totals), torch.cat(lasts))

    def _propagate(
        self, theta: Any, states: Tensor | None, t: int, lead: tuple[int, int]
    ) -> Tensor:
        name = "initial" if states is None else "transition"
        law = _checked(
            name, self.initial(theta) if states is None else self.transition(theta, states, t)
        )
        batch = law.batch_shape
        if batch[:2] != lead:
            # A law that does not depend on the parameters has only the axes of one state.
            shared = len(batch) < 2
            if not shared and not (batch[0] in (1, lead[0]) and batch[1] in (1, lead[1])):
                raise ValueError(
                    f"{name} returned the batch shape {list(batch)}, which does not begin with "
                    f"{list(lead)} or broadcast to it. Parameters arrive as [C, 1, ...]."
                )
            law = law.expand(torch.Size((*lead, *(batch if shared else batch[2:]))))
        new = _draw(law)
        if states is not None and new.shape != states.shape:
            raise ValueError(
                f"transition turned states of shape {list(states.shape)} into {list(new.shape)}; "
                "it must keep their shape. Parameters arrive as [C, 1, ...]."
            )
        data = self.observations
        return new.to(data.device, data.dtype if new.is_floating_point() else None)

    def _observe(self, theta: Any, states: Tensor, t: int) -> tuple[Tensor, Tensor]:
        """Weight and resample the states; return the log of the mean weight too."""
        law, seen = _checked("emission", self.emission(theta, states, t)), self.observations[t]
        count, size = states.shape[:2]
        shape = law.batch_shape + law.event_shape
        if shape[:2] != (count, size) or shape[2:].numel() != seen.numel():
            raise ValueError(
                f"emission returned a distribution of shape {list(shape)}; expected "
                f"{[count, size, *seen.shape]}: parameter values, particles, and one observation."
            )
        seen = seen.reshape(shape[2:])
        if self._partial[t] and law.event_shape:
            raise ValueError(
                f"observations[{t}] is partly missing, which a {type(law).__name__} cannot weigh. "
                "Give emission independent entries, or mark the whole row as missing."
            )
        log_weights = _log_prob(law, seen.nan_to_num(0.0) if self._partial[t] else seen)
        if self._partial[t]:
            log_weights = torch.where(seen.isnan(), 0.0, log_weights)
        if log_weights.ndim > 2:
            log_weights = log_weights.flatten(2).sum(2)
        # Any one particle may overflow; NaN in all of them is a fault, and is passed on.
        weights = log_weights.nan_to_num(-math.inf, math.inf, -math.inf)
        peak = weights.amax(1, keepdim=True)
        fault = (peak[:, 0] == -math.inf) & log_weights[:, 0].isnan()
        weights.sub_(peak.nan_to_num_(0.0, 0.0, 0.0)).exp_()
        gain = torch.where(fault, math.nan, weights.mean(1).log() + peak[:, 0])
        index = systematic(weights, size).view(count, size, *[1] * (states.ndim - 2))
        return gain, states.gather(1, index.expand_as(states))

    def _check_memory(self, count: int, size: int) -> None:
        check_memory(
            f"Running {count:,} filters of {size:,} particles",
            _BYTES_PER_PARTICLE * size + 32 * count * size,
            self.observations.device,
            "Use fewer particles.",
        )


def _draw(law: Distribution) -> Tensor:
    """One draw; NaN where a parameter is invalid, for which torch often draws all the same."""
    if type(law) is Normal and law.loc.is_floating_point():
        # float32 noise is several times quicker to draw, and far finer than a filter's error.
        noise = torch.randn(law.batch_shape, dtype=torch.float32, device=law.loc.device)
        scale = compact(law.scale)
        scale = scale.where(scale >= 0, math.nan)
        return noise.to(torch.result_type(law.loc, scale)).mul_(scale).add_(law.loc)
    # A reparameterised draw is quicker, and gives NaN where `sample` might raise.
    if not law.has_rsample:
        return law.sample()
    draw, invalid = law.rsample(), invalid_parameters(law)
    if invalid is None:
        return draw
    return draw.masked_fill(invalid[(..., *[None] * len(law.event_shape))], math.nan)


def _log_prob(law: Distribution, value: Tensor) -> Tensor:
    if type(law) is not Normal:
        return checked_log_prob(law, value)
    # The usual law gets a version that allocates two tensors instead of eight.
    score = (value - law.loc).div_(law.scale)
    return law.scale.log().to(score).addcmul_(score, score, value=0.5).add_(_HALF_LOG_2PI).neg_()


def _checked(name: str, law: Any) -> Distribution:
    if not isinstance(law, Distribution):
        raise TypeError(
            f"{name} returned a {type(law).__name__}; it must return a "
            "torch.distributions.Distribution, not a draw from one."
        )
    return law
