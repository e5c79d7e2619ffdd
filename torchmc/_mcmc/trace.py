"""What a run records: its draws, and the course of its warm-up."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmc._core.state import DERIVED, Info, State, temper
from torchmc._results.chains import EXTRAS
from torchmc._storage.journal import Rows, blank_like
from torchmc._targets.density import SIGN

# The entries of `state.extras` that are kept with each draw.
_RECORDED = (SIGN,)
_WARMUP_POINTS = 128
_WARMUP_CHAINS = 8


class Trace:
    """Preallocated storage `[chain, draw, ...]` on the device of the chains.

    Draws are copied in by the batch, since a copy for each would cost as much as a cheap step.
    """

    def __init__(self, state: State) -> None:
        self._no = torch.zeros_like(state.beta, dtype=torch.bool)
        state_bytes = sum(t.nbytes for t in (state.position, *state.extras.values()))
        self._batch_size = max(1, min(128, 2**23 // state_bytes))
        self._stored = 0
        self._pending = [(state, self._no, self._no, 0)]
        self._buffers = {key: value[:, :0] for key, value in self._stack().items()}
        self._pending = []

    @property
    def count(self) -> int:
        return self._stored + len(self._pending)

    def append(
        self, state: State, accepted: Tensor, diverged: Tensor | None, evaluations: int
    ) -> None:
        diverged = self._no if diverged is None else diverged
        self._pending.append((state, accepted, diverged, evaluations))
        if len(self._pending) >= self._batch_size:
            self._flush()

    def reserve(self, capacity: int) -> None:
        """Make room for `capacity` draws in all."""
        for key, old in self._buffers.items():
            if capacity > old.shape[1]:
                new = old.new_empty(len(old), capacity, *old.shape[2:])
                new[:, : self._stored] = old[:, : self._stored]
                self._buffers[key] = new

    def rows(self, start: int = 0) -> Rows:
        self._flush()
        return {k: v[:, start : self.count].contiguous() for k, v in self._buffers.items()}

    def recent_acceptance(self, num_draws: int) -> float:
        self._flush()
        recent = self._buffers["accepted"][:, max(0, self.count - num_draws) : self.count]
        return recent.float().mean().item()

    def restore(self, rows: Rows, count: int) -> None:
        """Take over the first `count` of some saved rows."""
        devices = {key: buffer.device for key, buffer in self._buffers.items()}
        devices |= {key: self._no.device for key in rows if key.startswith(DERIVED)}
        self._buffers = {key: rows[key][:, :count].to(device) for key, device in devices.items()}
        self._stored = count

    def _flush(self) -> None:
        if not self._pending:
            return
        if self.count > self._buffers["position"].shape[1]:
            self.reserve(self.count + self.count // 2)
        for key, value in self._stack().items():
            if key not in self._buffers:
                self._buffers[key] = blank_like(value, self._buffers["position"].shape[1])
            self._buffers[key][:, self._stored : self.count] = value
        # Last and together, so that an interrupt can neither lose nor repeat a draw.
        self._stored, self._pending = self.count, []

    def _stack(self) -> Rows:
        states, accepted, diverged, evaluations = zip(*self._pending, strict=True)
        position, log_prior, log_likelihood, beta = (
            torch.stack([getattr(state, field) for state in states], 1)
            for field in ("position", "log_prior", "log_likelihood", "beta")
        )
        extras = {
            EXTRAS + key: torch.stack([state.extras[key] for state in states], 1)
            for key in _RECORDED
            if key in states[0].extras
        }
        # A model may give a quantity at some points only, so a new one can turn up at any time.
        for key, last in states[-1].extras.items():
            if key.startswith(DERIVED):
                blank = torch.full_like(last, torch.nan)
                extras[key] = torch.stack([state.extras.get(key, blank) for state in states], 1)
        return {
            "position": position,
            "log_prob": log_prior + temper(log_likelihood, beta),
            "accepted": torch.stack(accepted, 1),
            "diverged": torch.stack(diverged, 1),
            "evaluations": torch.tensor([evaluations], device="cpu"),
            **extras,
        }


class WarmupTrace:
    """Evenly spaced points of warm-up. When there are too many, every other one is dropped."""

    def __init__(self, state: State) -> None:
        width = 3 + min(len(state.position), _WARMUP_CHAINS)
        self.points = state.position.new_zeros(0, width, dtype=torch.float64)
        self.acceptances = self.points.new_zeros(len(state.position))
        self.stride = 1

    def pack(self) -> dict[str, Any]:
        return {"stride": self.stride, "acceptances": self.acceptances, "points": self.points}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.stride, self.points = saved["stride"], saved["points"].to(self.points)
        self.acceptances.copy_(saved["acceptances"])

    def update(self, step: int, state: State, info: Info, evaluations: int) -> None:
        self.acceptances.add_(info.accepted)
        if step % self.stride:
            return
        counts = self.points.new_tensor([step, evaluations])
        point = torch.cat([counts, self.acceptances.mean()[None], state.log_prob[:_WARMUP_CHAINS]])
        self.points = torch.cat([self.points, point[None]])
        if len(self.points) == 2 * _WARMUP_POINTS:
            self.points, self.stride = self.points[1::2].clone(), 2 * self.stride

    def columns(self) -> dict[str, Tensor]:
        """Per point: `step`, `evaluations`, `acceptance` since the last, and `log_prob[chain]`."""
        step, evaluations, accepted = self.points[:, :3].T
        zero = step.new_zeros(1)
        return {
            "step": step.long(),
            "evaluations": evaluations.long(),
            "acceptance": accepted.diff(prepend=zero) / step.diff(prepend=zero),
            "log_prob": self.points[:, 3:].T.contiguous(),
        }
