"""An MCMC run as a job for the loop: begun afresh or from a checkpoint, shown, and concluded."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from torchmc._core.checks import check_memory
from torchmc._core.state import State
from torchmc._core.threads import LargestTensor
from torchmc._kernels.base import Kernel
from torchmc._mcmc.health import diagnose
from torchmc._mcmc.plan import Plan, Request, make_plan
from torchmc._mcmc.run import Run, unpack_plan
from torchmc._mcmc.start import start_among, start_at, start_from_prior, start_near
from torchmc._results.chains import KIND, Chains
from torchmc._results.particles import Particles
from torchmc._results.posterior import Posterior
from torchmc._run import Job, Status
from torchmc._run.recheck import check_same_likelihood
from torchmc._run.records import check_same_prior, prior_fingerprint, unpack_state
from torchmc._spaces.space import Space
from torchmc._storage.checkpoint import Checkpoint
from torchmc._storage.identity import check_same_run, identify
from torchmc._targets.costly import CostlyTarget
from torchmc._targets.density import Density

_RECENT_DRAWS = 200
# About how many times larger than the positions a kernel's own tensors are.
_KERNEL_WIDTH = 32


class Sampling(Job[Chains]):
    """What `sample` was asked for, and from `start` or `restore` on, the `run` that does it."""

    kind, replays = KIND, True
    run: Run

    def __init__(
        self, kernel: Kernel, density: Density, request: Request, init: Any, starts: Any
    ) -> None:
        self.kernel, self.density, self.request = kernel, density, request
        self.init, self.starts = init, starts

    def identity(self) -> dict[str, Any]:
        return identify(self.density.space, self.kernel, noisy=self.density.traits.noisy)

    def start(self) -> None:
        """Check the start and the size of a fresh run, and only then evaluate the target."""
        density, space = self.density, self.density.space
        plan = make_plan(self.request, self.kernel, space.dim, density.target._num_workers())
        _check_size(plan, space, self.kernel)
        largest = LargestTensor()
        # A black box keeps all threads, and the workers that it forks must not inherit the watch.
        with nullcontext() if isinstance(density.target, CostlyTarget) else largest:
            state = self._first_state(plan)
        prior = prior_fingerprint(space, state.position)
        origin = "prior" if self.init is None and self.starts is None else "user"
        origin = "posterior" if isinstance(self.init, Posterior) else origin
        self.run = Run(self.kernel, density, state, plan, prior, origin)
        self.run.sampler.size = float(max(largest.size, _KERNEL_WIDTH * state.position.numel()))

    def _first_state(self, plan: Plan) -> State:
        density, count, grad = self.density, plan.num_chains, self.kernel.needs_grad
        if self.starts is not None:
            return start_at(density, density.space.read("starts", self.starts, count), grad=grad)
        if isinstance(self.init, Particles):
            return start_among(density, self.init, count, grad=grad)
        if self.init is not None:
            return start_near(density, density.space.read("init", self.init), count, grad=grad)
        return start_from_prior(density, count, grad=grad, max_evaluations=plan.warmup_evaluations)

    def restore(self, saved: Mapping[str, Any], path: Path) -> None:
        resume, space = saved["resume"], self.density.space
        plan = unpack_plan(resume["plan"]).extended(self.request)
        check_same_run(path, vars(plan), self.request.given())
        check_same_prior(path, space, resume["prior"])
        _check_size(plan, space, self.kernel)
        start = unpack_state(resume["start"], space.device)
        self.run = Run(self.kernel, self.density, start, plan, resume["prior"])
        try:
            self.run.restore(saved)
        except (KeyError, RuntimeError) as error:
            raise ValueError(
                f"The tuning in {path} does not fit this kernel. Resume with the kernel that "
                "wrote it; load() opens its draws in any case."
            ) from error
        check_same_likelihood(path, self.density, self.run.state, self.run.trace.rows())

    @property
    def finished(self) -> bool:
        return self.run.is_finished()

    def step(self) -> None:
        self.run.step()

    def status(self) -> Status:
        run, detail = self.run, ""
        place = "warm-up" if run.sampler.warming_up else "sampling"
        if run.trace.count:
            detail = f"{run.trace.recent_acceptance(_RECENT_DRAWS):.0%} accepted"
        if run.plan.max_evaluations is None:
            return Status(place, run.num_steps, run.planned_steps, "steps", detail)
        return Status(place, run.num_evaluations, run.plan.max_evaluations, "evaluations", detail)

    def mark(self) -> dict[str, Any]:
        return self.run.mark()

    def contents(self) -> dict[str, Any]:
        return {"result": self.run.header(), "rows": self.run.rows()}

    def save(self, file: Checkpoint, mark: Mapping[str, Any]) -> None:
        file.write({"result": self.run.header(), "resume": mark}, self.run.rows)

    def result(self, contents: dict[str, Any]) -> Chains:
        rows, count = contents["rows"], self.run.plan.num_samples
        # A resumed run may have more draws than were asked for. Its file keeps them all.
        if count is not None and rows["position"].shape[1] > count:
            rows = {key: value[:, :count].clone() for key, value in rows.items()}
            contents = {**contents, "rows": rows, "resume": None}
        return Chains(contents, self.kernel)

    def doubts(self, result: Chains) -> list[str]:
        return diagnose(self.run, result)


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
