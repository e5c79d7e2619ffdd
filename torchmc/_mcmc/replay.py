"""Replaying a traced step as one CUDA graph."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from torchmc._core.rng import generators
from torchmc._mcmc.tracing import Traced, Untraceable, undisturbed


class Replay:
    """Runs a traced graph with a single launch. It stands in for `Traced.run`.

    A replay advances the random stream just as the operations would, one by one.

    Args:
        tensors: Arguments of the shapes to come.

    Raises:
        Untraceable: If the graph cannot be captured. The streams are then as they were.
    """

    def __init__(self, traced: Traced, tensors: list[Tensor], device: torch.device) -> None:
        if any(value.ndim and value.device.type != device.type for value in traced.values):
            raise Untraceable(f"it uses tensors that are not on {device}")
        # A host tensor of no dimensions is passed as a number, which a capture would freeze.
        if any(value.device.type != device.type for value in traced.draws):
            raise Untraceable(f"it draws random numbers that are not on {device}")
        # Buffers and constants stay where they are for the rest of the run.
        self.inputs, self.device = traced.inputs([tensor.clone() for tensor in tensors]), device
        self.num_args = traced.num_args
        try:
            with torch.cuda.device(device), undisturbed(device), _side_stream() as stream:
                # A failed capture is hard to recover from, so a rehearsal looks for the usual
                # cause. It also initialises the libraries. On copies, since the tally is written.
                copies = [tensor.clone() for tensor in self.inputs]
                with _refusing_syncs():
                    traced.graph(*copies)
                self.graph = torch.cuda.CUDAGraph()
                with _sparing(generators(device)[-1]), torch.cuda.graph(self.graph, stream=stream):
                    self.outputs = traced.graph(*self.inputs)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise Untraceable(f"it cannot be captured as a CUDA graph ({reason})") from error

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        with torch.cuda.device(self.device):
            for static, given in zip(self.inputs, inputs[: self.num_args], strict=False):
                static.copy_(given)
            self.graph.replay()
            # The next replay overwrites the outputs, and drivers keep them.
            return [output.clone() for output in self.outputs]


@contextmanager
def _side_stream() -> Iterator[torch.cuda.Stream]:
    """Also returns to the present stream after a failed capture, which torch does not."""
    present, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(present)
    with torch.cuda.stream(side):
        yield side
    present.wait_stream(side)


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _sparing(generator: torch.Generator) -> Iterator[None]:
    """A failed capture can leave the generator's state unusable; a copy then takes its place."""
    spare = generator.clone_state()
    try:
        yield
    except BaseException:
        generator.graphsafe_set_state(spare)
        raise
