"""Replaying a traced step as one CUDA graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmc._mcmc.tracing import Traced, Untraceable


class Replay:
    """Runs a traced graph with a single launch. It stands in for `Traced.run`.

    The first call runs the operations one by one, which initialises the libraries that they use.
    The second captures them. A replay advances the random stream just as they would.
    """

    def __init__(self, traced: Traced, device: torch.device) -> None:
        if any(value.ndim and value.device.type != device.type for value in traced.values):
            raise Untraceable(f"it uses tensors that are not on {device}")
        self.operations, self.num_args, self.device = traced.graph, traced.num_args, device
        self.stream: torch.cuda.Stream | None = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.failed = False

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        with torch.cuda.device(self.device):
            if self.stream is None:
                return self._warm_up(inputs)
            if self.graph is None and not self.failed:
                self._capture(inputs)
            if self.graph is None:
                return self.operations(*inputs)
            for static, given in zip(self.arguments, inputs, strict=False):
                static.copy_(given)
            self.graph.replay()
            # The next replay overwrites the outputs, and drivers keep them.
            return [output.clone() for output in self.outputs]

    def _warm_up(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self.stream = torch.cuda.Stream()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            outputs = self.operations(*inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return outputs

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        split = self.num_args
        # Buffers and constants stay where they are for the rest of the run.
        self.arguments, self.buffers = [t.clone() for t in inputs[:split]], inputs[split:]
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=self.stream):
                self.outputs = self.operations(*self.arguments, *self.buffers)
        except RuntimeError:
            # Some library routines, eigendecompositions among them, synchronise inside.
            self.failed = True
        else:
            self.graph = graph
