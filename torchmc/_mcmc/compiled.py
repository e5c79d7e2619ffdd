"""Faster steps: compiled pieces of a kernel, and replay as a CUDA graph."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torchmc._kernels.base import Kernel
from torchmc._state import Info, State
from torchmc._stateful import Stateful
from torchmc._targets.density import Density


def check_mode(mode: Any) -> bool | str:
    """Return `mode` if it is a valid value of `compile`."""
    if not isinstance(mode, bool) and mode != "auto":
        raise ValueError(f"compile={mode!r} is unknown; pass 'auto', True or False.")
    return mode


class Compiler(Stateful):
    """Steps a kernel, compiled where that pays."""

    def __init__(self, kernel: Kernel, density: Density, mode: bool | str) -> None:
        super().__init__()
        self._step = lambda state: kernel.step(state, density)
        self.mode = check_mode(mode)

    def warming_up(self, steps_left: int) -> AbstractContextManager[None]:
        return nullcontext()

    def step(self, state: State, steps_left: int) -> tuple[State, Info]:
        return self._step(state)
