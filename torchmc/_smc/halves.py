"""Moving each half of the particles with a kernel that was fitted to the other half."""

from dataclasses import dataclass, replace

import torch

from torchmc._core.state import Evaluate, Info, State, map_state
from torchmc._core.stateful import keys
from torchmc._kernels.base import Adapter, Kernel


def halves_of(state: State) -> list[State]:
    """The first and the second half of the rows."""
    return [map_state(lambda t, i=i: t.chunk(2)[i], state) for i in range(2)]


def _join(*states: State) -> State:
    return map_state(lambda *parts: torch.cat(parts), *states)


@dataclass(frozen=True)
class _JointInfo(Info):
    parts: tuple[Info, ...] = ()


class Halves(Kernel):
    """Two copies of a kernel, one for each half.

    A kernel that is built on the very points that it moves does not leave their distribution
    invariant, and the evidence can be off by several nats. Systematic resampling keeps relatives
    together, so the two halves are nearly independent.
    """

    _keys = keys("copies")

    def __init__(self, first: Kernel, second: Kernel) -> None:
        super().__init__()
        self.copies, self.pair = torch.nn.ModuleList([first, second]), (first, second)
        self.needs_grad = first.needs_grad

    def setup(self, state: State) -> None:
        for kernel, half in zip(self.pair, halves_of(state), strict=True):
            kernel.setup(half)

    def step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        pairs = zip(self.pair, halves_of(state), strict=True)
        states, infos = zip(*[kernel.step(half, evaluate) for kernel, half in pairs], strict=True)
        return _join(*states), _JointInfo(
            torch.cat([info.accepted for info in infos]),
            torch.cat([info.log_ratio for info in infos]),
            _join(*[info.proposed for info in infos]),
            parts=infos,
        )

    def _adapter(self) -> Adapter:
        return HalvesAdapter([adapter for kernel in self.pair if (adapter := kernel._adapter())])

    def _cost(self) -> int:
        return max(kernel._cost() for kernel in self.pair)


class HalvesAdapter(Adapter[Halves]):
    """Each copy learns from its own moves, and is refitted to the other copy's particles."""

    _keys = keys("copies")

    def __init__(self, adapters: list[Adapter]) -> None:
        super().__init__()
        self.copies, self.pair = torch.nn.ModuleList(adapters), adapters

    def setup(self, kernel: Halves, state: State) -> None:
        for adapter, own, half in zip(self.pair, kernel.pair, halves_of(state), strict=True):
            adapter.setup(own, half)

    def refit(self, kernel: Halves, population: State) -> None:
        others = reversed(halves_of(population))
        for adapter, own, other in zip(self.pair, kernel.pair, others, strict=True):
            adapter.refit(own, other)

    def update(self, kernel: Halves, old: State, new: State, info: Info) -> None:
        assert isinstance(info, _JointInfo)
        for i, (before, after) in enumerate(zip(halves_of(old), halves_of(new), strict=True)):
            part = replace(info.parts[i], log_ratio=info.log_ratio.chunk(2)[i])
            self.pair[i].update(kernel.pair[i], before, after, part)
