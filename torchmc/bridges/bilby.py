"""`infer` as a bilby sampler: `bilby.run_sampler(likelihood, priors, sampler="torchmc")`."""

import math
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import torchmc as mc

try:
    from bilby.core.prior import JointPrior
    from bilby.core.sampler.base_sampler import NestedSampler
    from pandas import DataFrame
except ImportError as error:
    raise ImportError(
        'This bridge needs bilby; in the source folder of torchmc, run: pip install ".[bilby]"'
    ) from error

__all__ = ["TorchMC"]

_CHECKPOINT = "run.pt"


class TorchMC(NestedSampler):
    """Takes these options from `run_sampler`, besides bilby's own, such as `npool`.

    Args:
        tolerance, exact, max_evaluations, max_seconds, seed, progress: As in `infer`.
        timeout: As in `BlackBox`.
        pool: An `executor` of `BlackBox`, in place of `npool` processes.
        resume: Whether to go on from the files in `outdir/torchmc_<label>`, or to delete them.
    """

    sampler_name = "torchmc"
    sampling_seed_key = "seed"
    default_kwargs: ClassVar[dict[str, Any]] = {
        "tolerance": 0.04,
        "exact": False,
        "max_evaluations": None,
        "max_seconds": None,
        "seed": None,
        "progress": True,
        "timeout": None,
        "pool": None,
        "resume": True,
    }

    def _time_likelihood(self, n_evaluations: int = 100) -> float:
        """bilby would spend 100 calls on a figure that only its own checkpoints use."""
        return math.nan

    def _check_cached_result(self, result_class: Any = None) -> None:
        """A run that was cut short goes on, where bilby would hand back its stored result."""
        super()._check_cached_result(result_class)
        cached: Any = self.cached_result  # type: ignore[has-type]
        if cached is not None and not cached.meta_data.get("torchmc", {}).get("converged", True):
            self.cached_result = None

    def run_sampler(self) -> Any:
        """Fill and return bilby's `Result`."""
        # The result stores these options, and a pool cannot be stored.
        pool, self.kwargs["pool"] = self.kwargs["pool"], None
        options = {name: value for name, value in self.kwargs.items() if name != "pool"}
        folder = Path(self.get_expected_outputs(self.outdir, self.label)[1][0])
        folder.mkdir(parents=True, exist_ok=True)
        for path in [] if options["resume"] else folder.glob(f"{_CHECKPOINT}*"):
            path.unlink()
        if pool is None and (self.npool or 1) > 1:
            pool = self.npool
        target = mc.BlackBox(self._at, self._prior(), executor=pool, timeout=options.pop("timeout"))
        self._fill(mc.infer(target, checkpoint=folder / _CHECKPOINT, **options))
        return self.result

    def _prior(self) -> mc.UnitCube:
        names = self.search_parameter_keys
        periodic = [name for name in names if self.priors[name].boundary == "periodic"]
        # A joint prior collects its arguments from call to call, so a trial batch would upset it.
        joint = any(isinstance(self.priors[name], JointPrior) for name in names)
        return mc.UnitCube(
            self._transform if joint else self.prior_transform,
            names,
            periodic=periodic,
            vectorized=False if joint else None,
        )

    def _transform(self, unit: np.ndarray) -> np.ndarray:
        return np.hstack(self.prior_transform(unit))

    def _at(self, point: dict[str, np.ndarray]) -> float:
        value = self.log_likelihood([float(point[name]) for name in self.search_parameter_keys])
        # bilby gives the lowest float where a constraint is broken.
        return -math.inf if value == np.finfo(float).min else value

    def _fill(self, posterior: mc.Posterior) -> None:
        names, result = self.search_parameter_keys, self.result
        equal = self._table(posterior.resample(math.ceil(posterior.ess), seed=0))
        result.samples = equal[names].to_numpy()
        result.log_likelihood_evaluations = equal["log_likelihood"].to_numpy()
        result.nested_samples = self._table(posterior)
        # As with dynesty, the prior is normalised within its constraints.
        factor = self.priors.normalize_constraint_factor(tuple(names))
        result.log_evidence = posterior.log_evidence + math.log(factor)
        result.log_evidence_err = posterior.log_evidence_error
        result.num_likelihood_evaluations = posterior.num_evaluations
        facts = {name: getattr(posterior, name) for name in ("error", "converged", "exact")}
        result.meta_data["torchmc"] = facts | {"warnings": "\n".join(posterior.warnings)}

    def _table(self, posterior: Any) -> DataFrame:
        """A surrogate's draws may stray past a constraint, which costs nothing to look up."""
        points = {name: posterior.samples[name].numpy() for name in self.search_parameter_keys}
        weights = posterior.weights.numpy()
        if self.constraint_parameter_keys:
            allowed = weights * self.priors.evaluate_constraints(dict(points))
            weights = allowed / allowed.sum() if allowed.any() else weights
        columns = {"weights": weights, "log_likelihood": posterior.log_likelihood.numpy()}
        return DataFrame(points | columns)[weights > 0].reset_index(drop=True)
