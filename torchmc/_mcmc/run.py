"""One MCMC run, step by step, in a form that can be saved between any two steps."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchmc._core.state import State
from torchmc._core.stateful import restore, save
from torchmc._kernels.base import Kernel
from torchmc._mcmc.plan import Plan
from torchmc._mcmc.sampler import Sampler
from torchmc._mcmc.trace import Trace, WarmupTrace
from torchmc._results.chains import SAMPLES
from torchmc._run.records import pack_state, pack_tally, restore_tally, unpack_state
from torchmc._spaces.space import by_name
from torchmc._storage.files import snapshot
from torchmc._storage.journal import Rows
from torchmc._targets.density import Density

# The saved keys of a `Plan`, in the order of its fields.
_PLAN_KEYS = (
    "num_chains",
    "num_warmup",
    "flexible",
    "warmup_evaluations",
    "thin",
    "num_samples",
    "max_evaluations",
    "compile",
)


def unpack_plan(saved: Mapping[str, Any]) -> Plan:
    return Plan(*[saved[key] for key in _PLAN_KEYS])


class Run:
    """A sampler, its chains and their records.

    Args:
        start: The chains' first state, on which the kernel is set up.
        prior: The prior's fingerprint, which is saved to recognise the run by.
        origin: Of the starts, as `ModeSearch` takes it.
    """

    def __init__(
        self,
        kernel: Kernel,
        density: Density,
        start: State,
        plan: Plan,
        prior: dict[str, Any],
        origin: str = "user",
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
            origin=origin,
        )
        self.trace = Trace(start)
        self.warmup = WarmupTrace(start)
        self.sampling_steps = 0
        self._reserved = False
        self._diverged: Tensor | None = None
        saved_plan = dict(zip(_PLAN_KEYS, vars(plan).values(), strict=True))
        self._fixed = {"prior": prior, "plan": saved_plan, "start": pack_state(start)}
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

    def mark(self) -> dict[str, Any]:
        """Copy everything that the next step can change, unless the target has returned +inf."""
        self.density.raise_on_infinite()
        tuning = self._frozen_tuning or snapshot(
            {"tuning": save(self.sampler), "warmup": self.warmup.pack()}
        )
        if not self.sampler.warming_up and self.kernel.adaptation == "warmup":
            self._frozen_tuning = tuning
        return {
            **self._fixed,
            **tuning,
            "tuning": tuning["tuning"] | {"frontier": save(self.sampler.frontier)},
            "state": pack_state(self.state),
            "tally": pack_tally(self.density),
            "compiler": self.sampler.compiler.level,
            "sampling_steps": self.sampling_steps,
            "diverged": self._diverged,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Go on from the file of an earlier run."""
        resume, device = saved["resume"], self.density.space.device
        restore(self.sampler, resume["tuning"])
        self.warmup.restore(resume["warmup"])
        restore_tally(self.density, resume["tally"])
        self.sampler.compiler.level = resume["compiler"]
        self.state = unpack_state(resume["state"], device)
        self.sampler.refresh(self.state)
        self.sampling_steps = resume["sampling_steps"]
        self._diverged = None if resume["diverged"] is None else resume["diverged"].to(device)
        # Draws made after the last mark are made again, the same.
        self.trace.restore(saved["rows"], self.sampling_steps // self.plan.thin)

    def rows(self, start: int = 0) -> Rows:
        """The draws from `start` on, with their constrained values."""
        rows = self.trace.rows(start)
        values = by_name(self.density.space.constrain(rows["position"]))
        return {**{SAMPLES + name: value.contiguous() for name, value in values.items()}, **rows}

    def header(self) -> dict[str, Any]:
        """The entry "result" of the run's file."""
        return {
            "named": self.density.space.named,
            "periods": self.density.space.periods,
            "num_evaluations": self.num_evaluations,
            "num_warmup": self.sampler.warmup_steps,
            "thin": self.plan.thin,
            "warnings": [],
            "warmup": self.warmup.columns(),
        }
