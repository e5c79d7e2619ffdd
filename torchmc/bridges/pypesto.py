"""`infer` as a pyPESTO sampler: `pypesto.sample.sample(problem, 2000, TorchMC())`."""

import math
from typing import Any

import numpy as np
from scipy import stats

import torchmc as mc

try:
    from pypesto import McmcPtResult, NoHistory
    from pypesto.sample import Sampler
except ImportError as error:
    raise ImportError(
        'This bridge needs pyPESTO; in the source folder of torchmc, run: pip install ".[pypesto]"'
    ) from error

__all__ = ["TorchMC"]

_OF_TARGET = "executor", "archive", "timeout"
# An optimum often lies on a bound, and a start must be inside: by this share of the range.
_INSET = 1e-6


class TorchMC(Sampler):
    """Samples `exp(-objective)` within the problem's bounds, which must be finite.

    Args:
        options: A dict. `tolerance`, `exact`, `max_evaluations`, `max_seconds`, `checkpoint`,
            `resume` and `seed` are as in `infer`, and `show_progress` is its `progress`.
            `executor`, `archive` and `timeout` are as in `BlackBox`.

    Attributes:
        posterior: torchmc's result, with the measured error and the modes.
        log_evidence: If the problem has `x_priors`, the objective is taken to include them.
            Otherwise the prior is uniform within the bounds.
        log_evidence_error: Its standard error.
    """

    posterior: mc.Posterior
    log_evidence: float
    log_evidence_error: float

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        """Every option, with its default."""
        unset = "max_evaluations", "max_seconds", "checkpoint", "seed", *_OF_TARGET
        given = {"tolerance": 0.04, "exact": False, "resume": False, "show_progress": True}
        return dict.fromkeys(unset) | given

    def initialize(self, problem: Any, x0: Any = None) -> None:
        """Take the problem, and a point at which the search starts as well as in the prior."""
        low, high = np.asarray(problem.lb, dtype=float), np.asarray(problem.ub, dtype=float)
        width = high - low
        for index, size in zip(problem.x_free_indices, width, strict=True):
            if not 0 < size < math.inf:
                raise ValueError(
                    f"torchmc searches within the bounds, and those of {problem.x_names[index]!r} "
                    f"are {size} apart. Give it finite `lb` and `ub`, or fix it."
                )
        self._problem, self._log_volume, self._init = problem, np.log(width).sum(), None
        if x0 is not None:
            first = problem.get_reduced_vector(np.atleast_2d(x0)[0])
            self._init = np.clip(first, low + _INSET * width, high - _INSET * width)
        objective = problem.objective
        objective.history = NoHistory()
        self._target = mc.BlackBox(
            lambda x: -objective(x),
            [stats.uniform(*pair) for pair in zip(low, width, strict=True)],
            **{name: self.options[name] for name in _OF_TARGET},
        )

    def sample(self, n_samples: int | None, beta: float = 1.0) -> None:
        """Run to the tolerance, and keep `n_samples` draws; with None, as many as are effective."""
        if beta != 1:
            raise ValueError(f"beta={beta!r}, but torchmc samples only the posterior itself.")
        options = {name: value for name, value in self.options.items() if name not in _OF_TARGET}
        options["progress"] = options.pop("show_progress")
        self.posterior = posterior = mc.infer(self._target, init=self._init, **options)
        has_priors = self._problem.x_priors is not None
        self.log_evidence = posterior.log_evidence + float(self._log_volume) * has_priors
        self.log_evidence_error = posterior.log_evidence_error
        count = math.ceil(posterior.ess) if n_samples is None else n_samples
        self._draws = posterior.resample(count, seed=0)

    def get_samples(self) -> Any:
        """One chain of equally weighted draws, in random order and with no burn-in."""
        points, priors = np.asarray(self._draws.samples), self._problem.x_priors
        evidence = f"log evidence: {self.log_evidence:.3f} +/- {self.log_evidence_error:.3f}"
        return McmcPtResult(
            trace_x=points[None],
            trace_neglogpost=-np.asarray(self._draws.log_likelihood)[None],
            trace_neglogprior=np.array([[0.0 if priors is None else priors(x) for x in points]]),
            betas=np.ones(1),
            burn_in=0,
            effective_sample_size=min(len(points), self.posterior.ess),
            # pyPESTO's files have no other place for these.
            message="\n".join([evidence, *self.posterior.warnings]),
        )
