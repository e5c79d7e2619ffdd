"""One MCMC run, step by step, in a form that can be saved between any two steps."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from torchmc._kernels.base import Kernel
from torchmc._mcmc.plan import Plan
from torchmc._mcmc.sampler import Sampler
from torchmc._mcmc.trace import Trace, WarmupTrace
from torchmc._results.chains import SAMPLES
from torchmc._rng import get_rng_state, set_rng_state
from torchmc._space import by_name
from torchmc._state import State, map_state
from torchmc._stateful import restore
from torchmc._storage.files import snapshot
from torchmc._storage.journal import Rows
from torchmc._storage.tuning_1 import from_format_1
from torchmc._targets.density import Density


class Run:
    """A sampler, its chains and their records.

    An exception can strike in the middle of a step, with tuning and random streams half advanced.
    So what is saved is never the live run, but the copy that `mark` last made of it.

    Args:
        start: The chains' first state, on which the kernel is set up.
        origin: Facts about the run that are saved with it, to recognise it by.
    """

    def __init__(
        self,
        kernel: Kernel,
        density: Density,
        start: State,
        plan: Plan,
        origin: dict[str, Any],
    ) -> None:
        self.kernel, self.density, self.plan, self.state = kernel, density, plan, start
        self.sampler = Sampler(
            kernel,
            density,
            start,
            num_warmup=plan.num_warmup,
            flexible=plan.flexible,
            warmup_evaluations=plan.warmup_evaluations,
            compile=plan.compile,
        )
        self.trace = Trace(start)
        self.warmup = WarmupTrace(start)
        self.sampling_steps = 0
        self._reserved = False
        self._diverged: Tensor | None = None
        self._fixed = {"origin": origin, "plan": asdict(plan), "start": snapshot(vars(start))}
        self._marked: dict[str, Any] = {}
        self._frozen_tuning: dict[str, Any] | None = None

    @property
    def num_evaluations(self) -> int:
        return self.density.tally.num_evaluations

    @property
    def num_steps(self) -> int:
        return self.sampler.warmup_steps + self.sampling_steps

    @property
    def planned_steps(self) -> int:
        """The length of a run that has no budget; it drops if warm-up ends early."""
        warmup = self.sampler.num_warmup if self.sampler.warming_up else self.sampler.warmup_steps
        return warmup + self.plan.thin * (self.plan.num_samples or 0)

    def is_finished(self) -> bool:
        plan = self.plan
        if plan.num_samples is not None and self.trace.count >= plan.num_samples:
            return True
        if plan.max_evaluations is None:
            return False
        to_next_draw = 1 if self.sampler.warming_up else plan.thin - self.sampling_steps % plan.thin
        needed = plan.num_chains * self.kernel._cost() * to_next_draw
        # Proposals outside the prior's support are free, so the count alone might never get there.
        spent = max(self.num_evaluations, plan.num_chains * self.num_steps // 2)
        return spent + needed > plan.max_evaluations

    def step(self) -> None:
        """Move every chain once, and record what is due."""
        warming_up = self.sampler.warming_up
        steps_left = 0 if self.plan.max_evaluations else self.planned_steps - self.num_steps
        state, info = self.sampler.step(self.state, steps_left)
        self.state = state
        if warming_up:
            self.warmup.update(self.sampler.warmup_steps, state, info, self.num_evaluations)
            return
        if not self._reserved:
            spent, made = self.num_evaluations, self.trace.count + 1
            self.trace.reserve(self.plan.most_draws(self.kernel._cost(), spent, made))
            self._reserved = True
        self.sampling_steps += 1
        if info.diverged is not None:
            earlier = False if self._diverged is None else self._diverged
            self._diverged = info.diverged | earlier
        if self.sampling_steps % self.plan.thin == 0:
            self.trace.append(state, info.accepted, self._diverged, self.num_evaluations)
            self._diverged = None

    def mark(self) -> None:
        """Copy everything that the next step can change, unless the target has returned +inf."""
        self.density.raise_on_infinite()
        tuning = self._frozen_tuning or snapshot(
            {"sampler": self.sampler.state_dict(), "warmup": self.warmup.state_dict()}
        )
        if not self.sampler.warming_up and self.kernel.adaptation == "warmup":
            self._frozen_tuning = tuning
        self._marked = {
            **self._fixed,
            **tuning,
            "state": snapshot(vars(self.state)),
            "tally": snapshot(self.density.tally.state_dict()),
            "compiler": snapshot(self.sampler.compiler.state_dict()),
            "sampling_steps": self.sampling_steps,
            "diverged": self._diverged,
            "rng": get_rng_state(self.density.space.device),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Go on from the `contents` of an earlier run."""
        resume, device = saved["resume"], self.density.space.device
        restore(self.sampler, from_format_1(resume["sampler"]))
        self.warmup.load_state_dict(resume["warmup"])
        self.density.tally.load_state_dict(resume["tally"])
        self.sampler.compiler.load_state_dict(resume["compiler"])
        self.state = map_state(lambda tensor: tensor.to(device), State(**resume["state"]))
        self.sampling_steps = resume["sampling_steps"]
        self._diverged = None if resume["diverged"] is None else resume["diverged"].to(device)
        # Draws made after the last mark are made again, the same.
        self.trace.restore(saved["rows"], self.sampling_steps // self.plan.thin)
        set_rng_state(resume["rng"], device)

    def rows(self, start: int = 0) -> Rows:
        """The draws from `start` on, with their constrained values."""
        rows = self.trace.rows(start)
        values = by_name(self.density.space.constrain(rows["position"]))
        return {**{SAMPLES + name: value.contiguous() for name, value in values.items()}, **rows}

    def header(self) -> dict[str, Any]:
        """All of the run's file but its rows."""
        result = {
            "named": self.density.space.named,
            "num_evaluations": self.num_evaluations,
            "num_warmup": self.sampler.warmup_steps,
            "thin": self.plan.thin,
            "warnings": [],
            "warmup": self.warmup.columns(),
        }
        return {"result": result, "resume": self._marked or None}

    def contents(self) -> dict[str, Any]:
        """All of the run's file, which is also what `Chains` is made from."""
        return {**self.header(), "rows": self.rows()}
