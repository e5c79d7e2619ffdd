"""Bringing a run into being: afresh, or from a checkpoint."""

from typing import Any

import torch

from torchmc._checks import check_memory
from torchmc._kernels.base import Kernel
from torchmc._mcmc.plan import Plan, Request
from torchmc._mcmc.run import Run
from torchmc._mcmc.start import start_at, start_from_prior, start_near
from torchmc._space import Space
from torchmc._state import State, map_state
from torchmc._storage.checkpoint import Checkpoint
from torchmc._storage.identity import check_same_prior, check_same_run, prior_fingerprint
from torchmc._targets.density import Density


def start_run(
    kernel: Kernel, density: Density, plan: Plan, identity: dict[str, Any], init: Any, starts: Any
) -> Run:
    """Check the start and the size of a fresh run, and only then evaluate the target."""
    space, num_chains, grad = density.space, plan.num_chains, kernel.needs_grad
    _check_size(plan, space, kernel)
    if starts is not None:
        state = start_at(density, space.read("starts", starts, num_chains), grad=grad)
    elif init is not None:
        state = start_near(density, space.read("init", init), num_chains, grad=grad)
    else:
        state = start_from_prior(
            density, num_chains, grad=grad, max_evaluations=plan.warmup_evaluations
        )
    origin = {"identity": identity, "prior": prior_fingerprint(space, state.position)}
    return Run(kernel, density, state, plan, origin)


def resume_run(
    kernel: Kernel,
    density: Density,
    request: Request,
    identity: dict[str, Any],
    checkpoint: Checkpoint,
) -> Run:
    """Rebuild the run in `checkpoint`, without evaluating the target."""
    assert checkpoint.saved is not None
    path, resume, space = checkpoint.path, checkpoint.saved["resume"], density.space
    origin, plan = resume["origin"], Plan(**resume["plan"]).extended(request)
    check_same_run(path, {**origin["identity"], **vars(plan)}, {**identity, **request.given()})
    start = map_state(lambda tensor: tensor.to(space.device), State(**resume["start"]))
    check_same_prior(path, origin["prior"], space, start.position)
    _check_size(plan, space, kernel)
    run = Run(kernel, density, start, plan, origin)
    try:
        run.restore(checkpoint.saved)
    except (KeyError, RuntimeError) as error:
        raise ValueError(
            f"The tuning in {path} does not fit this kernel. Resume with the kernel and the "
            "torchmc release that wrote it; load() opens its draws in any case."
        ) from error
    return run


def _check_size(plan: Plan, space: Space, kernel: Kernel) -> None:
    num_draws = plan.most_draws(kernel._cost())
    # Unconstrained and constrained values, the log density, and the flags.
    per_draw = (2 * space.dim + 1) * torch.finfo(space.dtype).bits // 8 + 2
    check_memory(
        f"{plan.num_chains:,} chains of {num_draws:,} draws of {space.dim:,} parameters",
        plan.num_chains * num_draws * per_draw,
        space.device,
        "Lower num_samples or num_chains; `thin` runs as long and keeps fewer draws.",
    )
