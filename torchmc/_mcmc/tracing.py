"""Recording a function of states as a plain graph of tensor operations."""

import logging
import math
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.distributions import Distribution
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from torchmc._core.rng import get_rng_state, set_rng_state
from torchmc._targets.density import Density


class Untraceable(Exception):
    """The function does something that a fixed graph cannot repeat."""


def flatten(value: Any, tensors: list[Tensor], key: list[Any]) -> None:
    """Collect the tensors in nested tuples, dicts and dataclasses, and in `key` all the rest."""
    _flatten_all((value,), tensors, key)


def _flatten_all(values: Iterable[Any], tensors: list[Tensor], key: list[Any]) -> None:
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value.contiguous())
            key += value.shape, value.dtype
        elif isinstance(value, tuple):
            _flatten_all(value, tensors, key)
        elif isinstance(value, dict):
            key.extend(value)
            _flatten_all(value.values(), tensors, key)
        elif hasattr(value, "__dataclass_fields__"):
            _flatten_all(vars(value).values(), tensors, key)
        else:
            key.append(value)


def _builder(value: Any, locate: Callable[[Tensor], int]) -> Callable[[Sequence[Tensor]], Any]:
    """A function that makes a twin of `value`, with each tensor taken from its place in a list."""
    if isinstance(value, Tensor):
        return itemgetter(locate(value))
    if isinstance(value, tuple):
        parts = [_builder(part, locate) for part in value]
        make = getattr(type(value), "_make", tuple)
        return lambda tensors: make([part(tensors) for part in parts])
    if isinstance(value, dict) or is_dataclass(value):
        items = value if isinstance(value, dict) else vars(value)
        fields = [(name, _builder(part, locate)) for name, part in items.items()]
        kind: Any = type(value)
        return lambda tensors: kind(**{name: part(tensors) for name, part in fields})
    return lambda tensors: value


class Traced:
    """`fn`, recorded on fake tensors for arguments of the shapes of `args`.

    Recording evaluates nothing and draws no random numbers. The buffers of `kernel` and of the
    tally are inputs of the graph, so tuning them never calls for a new one.

    Attributes:
        graph: From the list that `inputs` returns to the new tensors of the result.
        run: What `__call__` runs: `graph`, until it is replaced by something faster.
        num_args: How many of the inputs come from the arguments.

    Raises:
        Untraceable: If `fn` reads a tensor's value, leaves torch or draws from the global streams
            of NumPy or `random`; or, with `twice`, if two recordings differ.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kernel: nn.Module,
        density: Density,
        *,
        twice: bool = True,
    ) -> None:
        self._tally = density.tally
        modules = [*kernel.modules(), density.tally]
        self._slots: list[tuple[Any, str]] = [
            (m._buffers, name) for m in modules for name, _ in m.named_buffers(recurse=False)
        ]
        try:
            with undisturbed(density.space.device):
                before = _host_streams()
                first = self._record(fn, args)
                self.graph = self._record(fn, args) if twice else first
                drew = _host_streams() != before
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            raise Untraceable(f"it reads a tensor's value or leaves torch ({reason})") from error
        # Two recordings of a choice among a few moves may agree by chance.
        if drew:
            raise Untraceable("it changes from call to call, by NumPy's or Python's random numbers")
        twins = zip(_constants(first).values(), _constants(self.graph).values(), strict=True)
        if first.code != self.graph.code or not all(_same(*pair) for pair in twins):
            raise Untraceable("it changes from call to call")
        self._tidy_inputs()
        self.run: Callable[..., Sequence[Tensor]] = self.graph

    def inputs(self, tensors: list[Tensor]) -> list[Tensor]:
        """The graph's inputs: the flattened arguments, then the buffers, then the constants."""
        buffers = [buffers[name].contiguous() for buffers, name in self._slots]
        return tensors + buffers + self._constants

    def __call__(self, tensors: list[Tensor]) -> Any:
        result = self._build([*tensors, *self.run(*self.inputs(tensors))])
        self._tally.count(self._num_evaluations)
        return result

    def _record(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> GraphModule:
        tensors: list[Tensor] = []
        flatten(args, tensors, [])
        places = iter(range(len(tensors)))
        build_args = _builder(args, lambda _: next(places))
        real = [buffers[name] for buffers, name in self._slots]
        spent = self._tally.num_evaluations

        def flat(*inputs: Tensor) -> list[Tensor]:
            self._fill(inputs[len(tensors) :])
            known = list(inputs[: len(tensors)])

            def locate(tensor: Tensor) -> int:
                # An argument that is handed back, or a result given twice, is no further output.
                if not any(tensor is other for other in known):
                    known.append(tensor)
                return [tensor is other for other in known].index(True)

            self._build = _builder(fn(*build_args(inputs)), locate)
            return known[len(tensors) :]

        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in tensors + real]
        try:
            rewrites = {torch.ops.aten.nan_to_num.default: _nan_to_num} if real[0].is_cpu else {}
            graph = make_fx(flat, rewrites, "fake", _allow_non_fake_inputs=True)(*fakes)
        finally:
            self._fill(real)
            self._num_evaluations = self._tally.num_evaluations - spent
            self._tally.count(-self._num_evaluations)
        self.num_args = len(tensors)
        graph.graph.eliminate_dead_code(lambda node: node.is_impure() or _is_random(node))
        graph.recompile()
        return graph

    def _fill(self, tensors: Sequence[Tensor]) -> None:
        for (buffers, name), tensor in zip(self._slots, tensors, strict=True):
            buffers[name] = tensor

    def _tidy_inputs(self) -> None:
        """Drop unused buffers, and make constants inputs, so that the code says it all."""
        graph, constants = self.graph.graph, _constants(self.graph)
        self._constants = [tensor.detach() for tensor in constants.values()]
        placeholders = graph.find_nodes(op="placeholder")
        for index, node in reversed(list(enumerate(constants))):
            with graph.inserting_after(placeholders[-1]):
                given = graph.placeholder(f"constant_{index}")
            node.replace_all_uses_with(given, propagate_meta=True)
            graph.erase_node(node)
        buffers = placeholders[self.num_args :]
        self._slots = [slot for slot, node in zip(self._slots, buffers, strict=True) if node.users]
        for node in buffers:
            if not node.users:
                graph.erase_node(node)
        self.graph = GraphModule(nn.Module(), graph)

    @property
    def values(self) -> list[Tensor]:
        """The fake tensors that the graph takes and computes."""
        found = [node.meta.get("val") for node in self.graph.graph.nodes]
        return [value for value in found if isinstance(value, Tensor)]

    @property
    def draws(self) -> list[Tensor]:
        """The fake tensors that the graph fills with random numbers."""
        found = [node.meta["val"] for node in self.graph.graph.nodes if _is_random(node)]
        return [part[0] if isinstance(part, tuple | list) else part for part in found]


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Put back the random streams on exit. Meanwhile distributions do not validate arguments."""
    streams, validate = get_rng_state(device), Distribution._validate_args
    # torch logs an operation that fake tensors lack, besides raising, and each one that compiled
    # code has to call through Python. A user can act on neither.
    names = FakeTensorMode.__module__, "torch._inductor.ir"
    logs = {log: log.disabled for log in map(logging.getLogger, names)}
    for log in logs:
        log.disabled = True
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validate)
        for log, disabled in logs.items():
            log.disabled = disabled
        set_rng_state(streams, device)


def _host_streams() -> bytes:
    """Where the global streams of NumPy and `random` stand."""
    return pickle.dumps((np.random.get_state(legacy=False), random.getstate()))


def _nan_to_num(value: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    """The usual case as one comparison: compiled code tests for NaN element by element."""
    if nan is None or not nan == posinf == neginf or not value.is_floating_point():
        return NotImplemented
    return torch.where(value.abs() < math.inf, value, nan)


def _constants(graph: GraphModule) -> dict[Node, Tensor]:
    """The tensors that the function has closed over, such as data."""
    return {node: attrgetter(node.target)(graph) for node in graph.graph.find_nodes(op="get_attr")}


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _same(first: Tensor, second: Tensor) -> bool:
    if first is second or first.is_meta:
        return True
    return first.shape == second.shape and first.allclose(second, 0, 0, equal_nan=True)
