"""A target that is a NumPy function."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from multiprocessing.pool import Pool
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._evaluations.archive import Archive
from torchmc._evaluations.evaluation import LOST, Evaluation
from torchmc._spaces.space import Prior, Values, by_name
from torchmc._storage.files import PathLike
from torchmc._targets.costly import CostlyTarget


class BlackBox(CostlyTarget):
    """A log likelihood that torch cannot see into: an ODE solver, a simulator, compiled code.

    The density is `prior(point) * exp(fn(point))`; without a prior, `fn` is the whole log density.
    `fn` gets float64 copies, and is never called outside the prior's support.

    Args:
        fn: From one point (a NumPy array, or a dict of them) to a float. A masked value is NaN.
            It may return a pair: that float, and a dict of derived quantities to keep with it.
        prior: A `Distribution` or a dict of them. It gives names, shapes and supports.
        noisy: Whether `exp(fn(point))` is a random, unbiased estimate of the likelihood. Each call
            then has a seed of its own. It starts the global streams of NumPy, `random` and torch,
            and a `numpy.random.Generator` that is passed to `fn` if it has a parameter `rng`.
        vectorized: Whether `fn` takes points `[N, ...]` and returns `[N]`.
        executor: Where to make the calls: a number of processes, a `concurrent.futures.Executor`
            (Dask's and mpi4py's too) or a `multiprocessing.Pool`. You own a pool that you pass,
            and its workers get `fn` and its data once per run.
        reject_on: Exception types that mean zero density. Any other ends the run.
        archive: A file, or an `Archive`, that gets each evaluation as it returns. Later runs learn
            from it, and pay for no point twice. By default evaluations are kept in memory.
        timeout: Seconds after which a call is ended and counted as lost. `fn` then runs in a
            process of its own, even with no executor. A thread can only be left behind.

    Example:
        >>> prior = {"rate": torch.distributions.Gamma(2.0, 1.0)}
        >>> target = BlackBox(lambda p: scipy.stats.poisson.logpmf(7, 3 * p["rate"]), prior)
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        prior: Prior | None = None,
        noisy: bool = False,
        vectorized: bool = False,
        executor: Executor | Pool | int | None = None,
        reject_on: type[Exception] | Iterable[type[Exception]] = (),
        *,
        archive: PathLike | Archive | None = None,
        timeout: float | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn={fn!r} is not callable; pass a function from a point to a float.")
        super().__init__(
            fn,
            prior,
            noisy=noisy,
            vectorized=vectorized,
            executor=executor,
            reject_on=reject_on,
            archive=archive,
            timeout=timeout,
        )
        if archive is not None and prior is not None:
            self._space()

    def _score(self, values: Values, evaluations: list[Evaluation]) -> Tensor:
        results = [-math.inf if e.status in LOST else e.value for e in evaluations]
        device = next(iter(by_name(values).values())).device
        return torch.from_numpy(np.array(results, dtype=np.float64)).to(device)
