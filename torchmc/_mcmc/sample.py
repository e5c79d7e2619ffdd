"""The MCMC driver."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchmc._kernels.base import Kernel
from torchmc._mcmc.health import diagnose
from torchmc._mcmc.launch import resume_run, start_run
from torchmc._mcmc.plan import Request, make_plan
from torchmc._mcmc.progress import progress_bar
from torchmc._mcmc.run import Run
from torchmc._mcmc.sampler import bind_kernel
from torchmc._mcmc.start import first_of, stack_dicts
from torchmc._results.chains import KIND, Chains
from torchmc._results.warning import SamplingWarning
from torchmc._rng import check_seed, seeded
from torchmc._storage.checkpoint import Checkpoint, open_checkpoint
from torchmc._storage.files import PathLike
from torchmc._storage.identity import identify
from torchmc._storage.interrupts import saving_on_error
from torchmc._targets.density import Density
from torchmc._targets.target import as_target, note_batching

# Without a checkpoint, the share of time spent on staying able to go on after an exception.
_MARKING_SHARE = 0.01


def sample(
    target: Any,
    kernel: Kernel | None = None,
    *,
    init: Any = None,
    starts: Any = None,
    num_samples: int | None = None,
    num_warmup: int | None = None,
    num_chains: int | None = None,
    thin: int | None = None,
    max_evaluations: int | None = None,
    seed: int | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 60.0,
    resume: bool = False,
    progress: bool = True,
    compile: bool | str = "auto",
) -> Chains:
    """Draw from `target` by MCMC, with all chains in one tensor.

    Args:
        target: A `Target`, `BlackBox` or `PyroTarget`, a `Distribution`, or a function or module
            from values `[chain, ...]` to log densities `[chain]`.
        kernel: `KernelHMC()` by default, which needs no gradient. The run tunes a copy.
        init: One point in constrained space: a tensor, array, list or dict. Chains start near
            it. Without `init` or `starts` they start from the prior.
        starts: One point per chain, used exactly as given: `[chain, ...]`, a dict of those, or a
            list of dicts.
        num_samples: Draws to keep per chain, those of a resumed run included. By default 1000,
            or as many as `max_evaluations` allows.
        num_warmup: Steps spent on tuning, whose draws are dropped. By default the kernel decides.
        num_chains: By default the kernel decides.
        thin: Steps per kept draw; 1 by default.
        max_evaluations: A limit on calls of the target that is never passed, warm-up and the
            earlier parts of a resumed run included. Sizes that are not given are chosen to fit.
        seed: Makes the run repeatable, and leaves the caller's random state as it was.
        checkpoint: A file in which the run is saved as it goes, when it fails, and at its end.
        checkpoint_every: Seconds between saves; 0 saves after every step.
        resume: Go on from `checkpoint` if it exists, with the same draws as an unbroken run. Pass
            a larger `num_samples` or `max_evaluations` to extend a finished run.
        progress: Whether to show a progress bar.
        compile: Whether to speed up steps with `torch.compile`; "auto" does so where it pays.

    Returns:
        The draws. If an exception or Ctrl-C ends the run, those made so far are in the
        exception's attribute `chains`, which is None if the chains had not yet started.

    Warns:
        SamplingWarning: At the end, for each reason to doubt the draws.

    Example:
        >>> chains = sample(lambda x: -0.5 * x.square().sum(-1), init=[1.0, 1.0], seed=0)
        >>> print(chains.summary())
    """
    if not isinstance(kernel, Kernel | None):
        raise TypeError(
            f"kernel={kernel!r} is not a kernel; pass an instance such as KernelHMC(). A prior "
            "goes with the target, as in BlackBox(fn, prior) or Target(fn, prior)."
        )
    target = as_target(target)
    request = Request(num_samples, num_warmup, num_chains, max_evaluations, thin, compile)
    if starts is not None:
        starts = stack_dicts(starts)
        init, request = _read_starts(init, starts, request)
    space = target._space(init)
    density = Density(target, space)
    kernel = bind_kernel(kernel, density.traits)
    identity = identify(space, kernel, noisy=target.noisy)
    if seed is not None:
        identity["seed"] = check_seed(seed)
    file = open_checkpoint(checkpoint, KIND, every=checkpoint_every, resume=resume)

    if file is not None and file.saved is not None:
        # The saved streams replace the seeded ones; the caller's are to be left alone either way.
        with seeded(0, space.device):
            run = resume_run(kernel, density, request, identity, file)
            chains = _drive(run, file, progress)
    else:
        plan = make_plan(request, kernel, space.dim)
        with seeded(seed, space.device):
            try:
                run = start_run(kernel, density, plan, identity, init, starts)
            except BaseException as error:
                vars(error)["chains"] = None
                note_batching(target, error)
                raise
            chains = _drive(run, file, progress)
    for message in chains.warnings:
        warnings.warn(message, SamplingWarning, stacklevel=2)
    return chains


def _read_starts(init: Any, starts: Any, request: Request) -> tuple[Any, Request]:
    if init is not None:
        raise ValueError("Pass `init` (one point) or `starts` (one per chain), not both.")
    first, count = first_of(starts)
    if request.num_chains not in (None, count):
        raise ValueError(
            f"num_chains={request.num_chains}, but starts has {count} points; leave num_chains out."
        )
    return first, replace(request, num_chains=count)


def _drive(run: Run, file: Checkpoint | None, progress: bool) -> Chains:
    """Finish `run`. Whatever stops it, its draws and its checkpoint are kept."""

    def save(contents: Mapping[str, Any] | None = None) -> None:
        if file is not None:
            file.write(contents or run.contents())

    run.mark()
    try:
        with saving_on_error(file, save):
            _step_to_end(run, file, progress)
            contents = run.contents()
            chains = Chains(_first_draws(contents, run.plan.num_samples), run.kernel)
            chains.warnings.extend(diagnose(run, chains))
            save(contents)
    except BaseException as error:
        vars(error)["chains"] = Chains(run.contents(), run.kernel)
        error.add_note(
            f"The {run.trace.count:,} finished draws per chain are in this exception's attribute "
            "`chains` (at a prompt: sys.last_value.chains)."
        )
        raise
    return chains


def _step_to_end(run: Run, file: Checkpoint | None, progress: bool) -> None:
    next_mark = 0.0
    with progress_bar(run, enabled=progress) as advance:
        while not run.is_finished():
            if file is not None and file.is_due():
                file.write(run.header(), run.rows)
            run.step()
            now = time.perf_counter()
            if file is not None or now >= next_mark:
                run.mark()
                next_mark = now + (time.perf_counter() - now) / _MARKING_SHARE
            advance()
    run.mark()


def _first_draws(contents: dict[str, Any], count: int | None) -> dict[str, Any]:
    """Cut a resumed run that has more draws than were asked for. Its file keeps them all."""
    rows = contents["rows"]
    if count is None or rows["position"].shape[1] <= count:
        return contents
    return {**contents, "rows": {k: v[:, :count].clone() for k, v in rows.items()}, "resume": None}
