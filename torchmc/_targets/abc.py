"""Approximate Bayesian computation: a likelihood estimated by simulating data."""

import copy
import math
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from multiprocessing.pool import Pool
from typing import Any

import torch
from torch import Tensor, nn

from torchmc._core.checks import as_float_tensor, check_int, unmasked
from torchmc._core.labels import labels_of, reordered
from torchmc._evaluations.archive import Archive
from torchmc._evaluations.call import errors_mean, kind_of
from torchmc._spaces.space import Prior, Values
from torchmc._storage.files import PathLike
from torchmc._targets.blackbox import BlackBox
from torchmc._targets.costly import takes_rng
from torchmc._targets.observed import fingerprint
from torchmc._targets.target import Target


def abc_target(
    simulator: Callable[[Any], Any],
    observed: Any,
    prior: Prior | None = None,
    *,
    bandwidth: Any,
    summary: Callable[[Any], Any] | None = None,
    num_simulations: int = 10,
    in_torch: bool = False,
    executor: Executor | Pool | int | None = None,
    reject_on: tuple[type[Exception], ...] = (),
    archive: PathLike | Archive | None = None,
    timeout: float | None = None,
) -> Target:
    """The ABC posterior of a model that can only be simulated.

    Each evaluation averages `N(summary(observed); summary(simulated), bandwidth^2)` over fresh
    simulations. Chains are exact for the model in which the summaries carry that extra noise, so
    `bandwidth` is the only approximation. A simulation whose summary holds NaN counts as a miss.

    Args:
        simulator: From one point as NumPy to one data set. As in `BlackBox`, it may take `rng`.
        observed: The real data set.
        prior: A `Distribution` or a dict of them.
        bandwidth: A standard deviation, or one for each summary.
        summary: From a data set to its summary statistics. By default, the data themselves.
        num_simulations: Per evaluation. More make the estimate less noisy, and change nothing else.
        in_torch: Whether `simulator` and `summary` are written in torch, with a leading axis over
            simulations. They are then called once a step, on the prior's device.
        executor: As in `BlackBox`.
        reject_on: As in `BlackBox`; a simulation that raises one of these counts as a miss.
        archive: As in `BlackBox`.
        timeout: As in `BlackBox`, for all the simulations of one evaluation.

    Example:
        >>> def simulate(mean):
        ...     return np.random.normal(mean, 1.0, size=20)
        >>> target = abc_target(simulate, data, Normal(0.0, 5.0), summary=np.mean, bandwidth=0.1)
    """
    if not callable(simulator):
        raise TypeError(f"simulator={simulator!r} is not callable; pass a function of the values.")
    if in_torch and (executor is not None or reject_on):
        raise ValueError("executor and reject_on are for NumPy simulators; drop in_torch=True.")
    if in_torch and (archive is not None or timeout is not None):
        raise ValueError("archive and timeout are for NumPy simulators; drop in_torch=True.")
    count = check_int("num_simulations", num_simulations)
    summary = summary or _unchanged
    if in_torch:
        statistics = summary(as_float_tensor("observed", observed)[None])[0]
        similarity = _Similarity(statistics, bandwidth)
        target = Target(_TorchEstimate(simulator, summary, similarity, count), prior, noisy=True)
    else:
        similarity = _Similarity(summary(observed), bandwidth).cpu()
        fn = _Estimate(simulator, summary, similarity, count, reject_on)
        target = BlackBox(fn, prior, True, executor=executor, archive=archive, timeout=timeout)
    target._observed = fingerprint([similarity.observed])
    return target


def _copy(statistics: Any) -> Any:
    """A simulator may return one buffer from every call."""
    return statistics.detach().clone() if torch.is_tensor(statistics) else copy.deepcopy(statistics)


def _unchanged(data: Any) -> Any:
    return data


def _log_mean(log_similarity: Tensor, count: int) -> Tensor:
    """Average over the last axis. NaN is a miss, but is passed on to be reported if all are."""
    total = log_similarity.nan_to_num(-math.inf, math.inf, -math.inf).logsumexp(-1)
    return torch.where(log_similarity.isnan().all(-1), math.nan, total - math.log(count))


class _Similarity(nn.Module):
    """From summaries `[N, ...]` to their Gaussian log similarity `[N]` to the observed ones."""

    observed: Tensor
    bandwidth: Tensor

    def __init__(self, observed: Any, bandwidth: Any) -> None:
        super().__init__()
        self.labels = labels_of(observed)
        bandwidth = reordered("bandwidth", bandwidth, "the observed summaries", self.labels)
        observed = as_float_tensor("The summary of observed", observed).flatten()
        widths = as_float_tensor("bandwidth", bandwidth).to(observed).flatten()
        if not observed.isfinite().all():
            raise ValueError("The summary of observed holds NaN or infinity.")
        if len(widths) not in (1, len(observed)) or not widths.log().isfinite().all():
            raise ValueError(
                f"bandwidth={bandwidth!r} must be a positive number, or one for each of the "
                f"{len(observed)} summaries."
            )
        self.register_buffer("observed", observed)
        self.register_buffer("bandwidth", widths.expand_as(observed).clone())

    def forward(self, summaries: Tensor) -> Tensor:
        summaries = summaries.reshape(len(summaries), -1)
        if summaries.shape[1] != len(self.observed):
            raise ValueError(
                f"A simulation has {summaries.shape[1]} summaries, and the observed data have "
                f"{len(self.observed)}."
            )
        squares = ((summaries - self.observed) / self.bandwidth).square()
        return -(0.5 * (squares + math.log(2 * math.pi)) + self.bandwidth.log()).sum(1)


class _Estimate:
    """The log estimate at one point. It is a class so that process pools can pickle it."""

    def __init__(
        self, simulator: Any, summary: Any, similarity: _Similarity, count: int, reject_on: Any
    ) -> None:
        self.simulator, self.summary, self.similarity = simulator, summary, similarity
        self.count, self.reject_on = count, reject_on
        self.takes_rng = takes_rng(simulator, True)

    def __call__(self, point: Any, rng: Any) -> float:
        options = {"rng": rng} if self.takes_rng else {}
        summaries, earlier = [], sys.exception()
        for left in reversed(range(self.count)):
            try:
                statistics = self.summary(self.simulator(copy.deepcopy(point), **options))
                summaries.append(_copy(statistics))
            except self.reject_on as error:
                kind = kind_of(error, self.reject_on, earlier)
                # With no simulation at all the call has failed, which may be an outage.
                if kind != "rejected" or not (summaries or left):
                    with errors_mean(kind):
                        raise
        summaries = [self._read(statistics) for statistics in summaries]
        if len({part.numel() for part in summaries}) > 1:
            raise ValueError("Simulations differ in size; pass a `summary` of fixed size.")
        return _log_mean(self.similarity(torch.stack(summaries)), self.count).item()

    def _read(self, statistics: Any) -> Tensor:
        name, labels = "a simulation's summary", self.similarity.labels
        statistics = unmasked(reordered(name, statistics, "the observed one", labels))
        return as_float_tensor(name.capitalize(), statistics).cpu()


class _TorchEstimate(nn.Module):
    def __init__(self, simulator: Any, summary: Any, similarity: _Similarity, count: int) -> None:
        super().__init__()
        self.simulator, self.summary, self.similarity = simulator, summary, similarity
        self.count = count

    def forward(self, values: Values) -> Tensor:
        if isinstance(values, dict):
            values = {k: v.repeat_interleave(self.count, 0) for k, v in values.items()}
        else:
            values = values.repeat_interleave(self.count, 0)
        summaries = self.summary(self.simulator(values))
        log_similarity = self.similarity.to(summaries.device)(summaries)
        return _log_mean(log_similarity.view(-1, self.count), self.count)
