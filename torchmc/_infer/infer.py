"""From the prior to a checked posterior, in one call."""

from contextlib import ExitStack
from typing import Any

import torch

from torchmc._core.checks import check_fraction
from torchmc._engine.model import searchable_space
from torchmc._infer.random_run import RandomRun
from torchmc._infer.run import CheckedRun
from torchmc._results.posterior import KIND, Posterior
from torchmc._run import Loop
from torchmc._storage.files import PathLike
from torchmc._targets.costly import CostlyTarget
from torchmc._targets.density import Density
from torchmc._targets.simulator import is_random
from torchmc._targets.target import as_target


def infer(
    target: Any,
    *,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    tolerance: float = 0.04,
    exact: bool = False,
    unsearched: float | None = None,
    init: Any = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 60.0,
    resume: bool = False,
    seed: int | None = None,
    progress: bool = True,
) -> Posterior:
    """Find the posterior and the evidence of `target` from its prior, in few evaluations.

    It searches for the modes, learns a surrogate of the posterior, and checks that against
    fresh evaluations. It stops when the measured error is within `tolerance`. A `Simulator` needs
    the fewest evaluations, since its outputs are learned and not its log likelihood.

    Of a `Simulator` with no likelihood it learns the law of the data. The error is then an estimate
    and no bound, and `exact`, `unsearched` and `init` do not apply.

    Args:
        target: A `Simulator`, `BlackBox`, `Target` or `PyroTarget` with a proper prior on at most
            64 continuous parameters, besides any number of a `Simulator`'s fast ones. A
            `Simulator` with a likelihood may have 2,000, or 200 in a hierarchy.
        max_evaluations: A limit on calls of the target that is never passed; by default 200,000,
            or 20,000 with no likelihood.
        max_seconds: Stop after this long, with a warning and a result that can be resumed.
        tolerance: How far a probability from the draws may be off.
        exact: Whether the draws must be weighted real evaluations. A noisy target's always are.
        unsearched: The largest share of the prior that the basin of a missed mode may have. By
            default a few percent, and less once a second optimum shows. 1 asks for no search.
        init: A point that is thought to be good. The search starts there, and in the prior too.
        checkpoint: A file in which the run is saved as it goes, when it fails, and at its end.
            Unless the target has an `archive`, one is kept beside it, so that no call is lost.
        checkpoint_every: Seconds between saves.
        resume: Go on from `checkpoint` if it exists. A larger budget, a smaller `tolerance` or
            `exact=True` extends a finished run.
        seed: Makes a run without workers repeatable, and leaves the caller's random state alone.
        progress: Whether to show a progress bar.

    Returns:
        Weighted draws, the modes, the evidence and the error. If an exception or Ctrl-C ends the
        run, the best so far is in the exception's attribute `posterior`.

    Warns:
        SamplingWarning: If the run has not converged, and for each other reason to doubt it.

    Example:
        >>> prior = {"rate": torch.distributions.Gamma(2.0, 1.0)}
        >>> target = BlackBox(lambda p: 7 * np.log(p["rate"]) - 3 * p["rate"], prior)
        >>> posterior = infer(target, seed=0)
        >>> posterior.summary(), posterior.log_evidence, posterior.error
    """
    target, tolerance = as_target(target), check_fraction("tolerance", tolerance)
    if exact not in (True, False):
        raise TypeError(f"exact={exact!r} is not True or False.")
    if unsearched not in (None, 1):
        unsearched = check_fraction("unsearched", unsearched)
    if is_random(target):
        given = {
            "exact=True": exact,
            "`unsearched`": unsearched not in (None, 1),
            "`init`": init is not None,
        }
        for option in filter(given.get, given):
            raise ValueError(
                f"{option} needs a likelihood, and this Simulator has none; leave it out."
            )
    loop = Loop(
        KIND,
        max_evaluations=max_evaluations,
        max_seconds=max_seconds,
        seed=seed,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        resume=resume,
        progress=progress,
    )
    with loop, ExitStack() as calls, torch.no_grad():
        space = searchable_space(target, "infer")
        start = None if init is None else space.read("init", init)
        if loop.file is not None and isinstance(target, CostlyTarget):
            target._default_archive(loop.file.path.with_name(loop.file.path.name + ".sqlite"))
            space = target._space()
        density = Density(target, space)
        if is_random(target):
            return loop.drive(RandomRun(density, loop.budget, calls, tolerance))
        return loop.drive(
            CheckedRun(density, loop.budget, calls, tolerance, bool(exact), unsearched, start)
        )
