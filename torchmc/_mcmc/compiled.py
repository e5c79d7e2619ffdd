"""Faster steps: compiled to C++ on the CPU, and replayed as a graph on CUDA."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torchmc._core.state import Info, State
from torchmc._core.stateful import Stateful, keys
from torchmc._kernels.base import Kernel
from torchmc._kernels.metropolis import MetropolisHastings
from torchmc._mcmc.replay import Replay
from torchmc._mcmc.tracing import Traced, Untraceable, flatten, undisturbed
from torchmc._targets.density import Density

# A call saves a few hundred microseconds and compiling takes tens of seconds. Both grow with the
# number of operations, so a count of calls decides, and no clock can change a seeded run.
_CALLS_THAT_PAY = 100_000
# A leapfrog step on a surrogate involves no autograd, and saves about a fifth as much.
_SURROGATE_CALL = 0.2
# Tracing a step takes about as long as running it a hundred times.
_REPLAYS_THAT_PAY = 300
# Compile time grows faster than the graph, so only a short trajectory is unrolled.
_UNROLLED_CALLS = 16
_MAX_OPERATIONS = 2000
_MAX_VARIANTS = 3
_SHORT_ROW = 8

_INDUCTOR_OPTIONS = {
    # Torch's own generator is the one that checkpoints hold, and it has full precision.
    "fallback_random": True,
    # `Piece` has checked the shapes already.
    "size_asserts": False,
    "compile_threads": 1,
    # Allocating the buffers from Python would take as long as the arithmetic of a small step.
    "cpp_wrapper": True,
}
# Holds code and no data, so a model that is run again, on any data of that shape, starts at once.
_compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}


def check_mode(mode: Any) -> bool | str:
    """Return `mode` if it is a valid value of `compile`."""
    if not isinstance(mode, bool) and mode != "auto":
        raise ValueError(f"compile={mode!r} is unknown; pass 'auto', True or False.")
    return mode


class Piece:
    """A method of a kernel, compiled for each set of shapes at first sight, or left as it is."""

    def __init__(self, fn: Callable[..., Any], build: Callable[..., Traced | None]) -> None:
        self.fn, self.build = fn, build
        self.variants: dict[tuple[Any, ...], Traced | None] = {}

    def find(self, args: tuple[Any, ...]) -> tuple[Traced | None, list[Tensor]]:
        tensors: list[Tensor] = []
        parts: list[Any] = []
        flatten(args, tensors, parts)
        key = tuple(parts)
        if key not in self.variants and len(self.variants) < _MAX_VARIANTS:
            self.variants[key] = self.build(self.fn, args, tensors, key)
        return self.variants.get(key), tensors

    def __call__(self, *args: Any) -> Any:
        traced, tensors = self.find(args)
        return self.fn(*args) if traced is None else traced(tensors)


class Compiler(Stateful):
    """Steps a kernel, compiled where that is possible and pays.

    A kernel names in `_pieces` the methods that can be compiled one by one, so that the loops
    around them stay in Python. They take tensors, states and `evaluate` by position. Buffers stay
    live; Python numbers and branches are frozen. Pieces are compiled during warm-up only if the
    kernel sets `_fixed_shapes`. `_piece_calls()` tells how many run in a step, if not `_cost()`.

    Attributes:
        level: What is compiled: "none", "pieces" or the whole "step". Checkpoints hold it, since
            compiled code rounds differently.
    """

    _keys = keys("level")
    level: str
    kernel: Kernel

    def __init__(self, kernel: Kernel, density: Density, mode: bool | str) -> None:
        super().__init__()
        self.mode, self.density = check_mode(mode), density
        # The driver saves the kernel; as a submodule it would be saved twice.
        vars(self)["kernel"] = kernel
        self._on_gpu = _is_gpu(density.space.device)
        self._warned = False
        self._keep(level="none")

    @contextmanager
    def warming_up(self, steps_left: int) -> Iterator[None]:
        """Surrounds a step of warm-up. `steps_left` counts the draws too; 0 if it is unknown."""
        if self.mode is False or self._on_gpu or not self._early_pieces:
            yield
            return
        # Trajectories can be long for a while, before the kernel is tuned.
        if self.level == "none" and self._pays(steps_left * min(self._calls(), _UNROLLED_CALLS)):
            self.level = "pieces"
        with _patched(self._early_pieces if self.level != "none" else []):
            yield

    def step(self, state: State, steps_left: int) -> tuple[State, Info]:
        """Make one step after warm-up."""
        if "_step" not in vars(self):
            self._step = self._choose(state, steps_left)
        return self._step(state, self.density)

    def _choose(self, state: State, steps_left: int) -> Callable[..., tuple[State, Info]]:
        kernel, calls = self.kernel, self._calls()
        if self.mode is False or kernel.adaptation != "warmup":
            self._skip("the kernel goes on adapting after warm-up")
            return kernel.step
        if self._on_gpu:
            if self.mode is True or steps_left >= _REPLAYS_THAT_PAY:
                self.level = "step"
        elif self.mode is True or (self.level == "none" and self._pays(steps_left * self._worth())):
            self.level = "step" if calls <= _UNROLLED_CALLS else "pieces"
        if self.level == "step" and all(_pieces_of(k) is not None for k in self._kernels):
            whole = Piece(kernel.step, partial(self._build, quiet=not self._on_gpu))
            if whole.find((state, self.density))[0] is not None:
                return whole
        if self._on_gpu:
            self._skip("the kernel chooses its moves in Python")
        if self.level == "none" or self._on_gpu:
            return kernel.step
        return self._step_in_pieces

    def _step_in_pieces(self, state: State, density: Density) -> tuple[State, Info]:
        with _patched(self._pieces):
            return self.kernel.step(state, density)

    def _pays(self, calls: float) -> bool:
        return self.mode is True or calls >= _CALLS_THAT_PAY

    def _worth(self) -> float:
        """What compiling saves in a step, in calls of the target."""
        on_target = min(self._calls(), self.kernel._cost())
        return on_target + _SURROGATE_CALL * (self._calls() - on_target)

    def _calls(self) -> int:
        return getattr(self.kernel, "_piece_calls", self.kernel._cost)()

    @cached_property
    def _kernels(self) -> list[Kernel]:
        return [module for module in self.kernel.modules() if isinstance(module, Kernel)]

    @cached_property
    def _pieces(self) -> list[tuple[Kernel, str, Piece]]:
        return [
            (kernel, name, Piece(getattr(kernel, name), self._build))
            for kernel in self._kernels
            for name in _pieces_of(kernel) or ()
        ]

    @cached_property
    def _early_pieces(self) -> list[tuple[Kernel, str, Piece]]:
        return [entry for entry in self._pieces if getattr(entry[0], "_fixed_shapes", False)]

    def _build(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        tensors: list[Tensor],
        key: tuple[Any, ...],
        *,
        quiet: bool = False,
    ) -> Traced | None:
        try:
            if any(part is self.density for part in key):
                self._check_target(tensors[0])
            # Only a plain `step` runs the user's proposals, which may hide randomness in NumPy.
            twice = any(name == "step" for _, name, _ in self._pieces)
            traced = Traced(fn, args, self.kernel, self.density, twice=twice)
            if self._on_gpu:
                traced.run = Replay(traced, tensors, self.density.space.device)
            else:
                traced.run = _inductor(traced, tensors)
        except Untraceable as error:
            if not quiet:
                self._skip(str(error))
            return None
        return traced

    def _skip(self, reason: str) -> None:
        if self.mode is True and not self._warned:
            self._warned = True
            message = f"compile=True has no effect on some or all of each step: {reason}."
            warnings.warn(message, stacklevel=3)

    def _check_target(self, like: Tensor) -> None:
        """Refuse to trace a target whose randomness a graph could freeze or reshuffle."""
        density, space = self.density, self.density.space
        if density.traits.noisy or not density.traits.differentiable:
            raise Untraceable("the target is noisy, or is not written in torch")
        position = like.new_zeros(len(like), space.dim, dtype=space.dtype)
        if Traced(density, (position, position[:, 0]), self.kernel, density).draws:
            raise Untraceable("the target draws random numbers")


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _pieces_of(kernel: Kernel) -> tuple[str, ...] | None:
    """None for a user's own `step`, which may choose its moves in Python."""
    plain = type(kernel).step is MetropolisHastings.step
    return getattr(kernel, "_pieces", ("step",) if plain else None)


@contextmanager
def _patched(pieces: list[tuple[Kernel, str, Piece]]) -> Iterator[None]:
    """Put the pieces in place of their methods. Between steps the kernel can still be pickled."""
    try:
        for kernel, name, piece in pieces:
            vars(kernel)[name] = piece
        yield
    finally:
        for kernel, name, _ in pieces:
            vars(kernel).pop(name, None)


def _inductor(traced: Traced, tensors: list[Tensor]) -> Callable[..., Any]:
    # `torch.compile` would check its guards for longer than a small piece runs.
    from torch import _inductor

    if len(traced.graph.graph.nodes) > _MAX_OPERATIONS:
        raise Untraceable(f"it has more than {_MAX_OPERATIONS} operations")
    inputs = traced.inputs(tensors)
    key = (traced.graph.code, torch.get_num_threads(), *[_layout(tensor) for tensor in inputs])
    if key not in _compiled:
        options = _INDUCTOR_OPTIONS | _row_options(traced)
        try:
            with undisturbed(inputs[0].device), warnings.catch_warnings(action="ignore"):
                _compiled[key] = _inductor.compile(traced.graph, [*inputs], options)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise Untraceable(f"compiling failed ({reason})") from error
    return _compiled[key]


def _row_options(traced: Traced) -> dict[str, int]:
    """Loops run along rows, 16 numbers at a time with AVX-512, which short rows cannot fill."""
    largest = max(traced.values, key=Tensor.numel)
    if largest.ndim < 2 or not 1 < largest.shape[-1] <= _SHORT_ROW:
        return {}
    # Sums over a row are then written out, so that their loop can run along the chains.
    options = {"unroll_reductions_threshold": _SHORT_ROW + 1}
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        options["cpp.simdlen"] = 256
    return options


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
