"""Summing discrete sites out of a model."""

import functools
from collections import OrderedDict
from collections.abc import Iterable

import torch
from pyro.ops import packed
from pyro.ops.contract import contract_to_tensor
from pyro.ops.einsum.util import Tensordot
from pyro.ops.rings import LogRing
from pyro.poutine import Trace
from pyro.poutine.enum_messenger import EnumMessenger
from torch import Tensor

from torchmc._pyro.sites import Message


class Enumerate(EnumMessenger):
    """Gives each discrete site with a finite support all its values at once, on a new axis."""

    def _pyro_sample(self, msg: Message) -> None:
        if msg["value"] is None and getattr(msg["fn"], "has_enumerate_support", False):
            msg["infer"].update(enumerate="parallel", expand=False, num_samples=None)
        super()._pyro_sample(msg)

    def _pyro_post_sample(self, msg: Message) -> None:
        # Pyro wants only the shape, but reads it through `.data`, which vmap forbids.
        if isinstance(msg["value"], Tensor):
            blank = torch.empty(msg["value"].shape, device="meta")
            super()._pyro_post_sample({**msg, "value": blank})  # type: ignore[arg-type]


def sum_out(terms: Iterable[tuple[Message, Tensor]], depth: int) -> Tensor:
    """Add the log densities of sites, summing over enumerated values inside their plates.

    Args:
        depth: How many axes lie to the right of the enumerated ones.
    """
    terms, trace = list(terms), Trace()
    for site, _ in terms:
        trace.nodes[site["name"]] = site
    trace.symbolize_dims()
    factors: OrderedDict[frozenset[str], list[Tensor]] = OrderedDict()
    for site, log_prob in terms:
        frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
        symbols = site["infer"]["_dim_to_symbol"]
        undeclared = [axis for axis in range(-min(depth, log_prob.ndim), 0) if axis not in symbols]
        factor = packed.pack(log_prob.sum(undeclared, True) if undeclared else log_prob, symbols)
        plates = frozenset(trace.plate_to_symbol[frame.name] for frame in frames)
        factors.setdefault(plates, []).append(factor)
    summed = set(trace.symbol_to_dim) - set(trace.plate_to_symbol.values())
    return contract_to_tensor(factors, summed, ring=_Ring())


class _Ring(LogRing):
    """Pyro's own ring cannot run under vmap, and underflows where factors disagree strongly."""

    _backend = __name__


# opt_einsum plans the order of the sums, and calls these three names of a backend module.
def einsum(equation: str, *operands: Tensor) -> Tensor:
    """`torch.einsum` on logarithms."""
    inputs, output = equation.split("->")
    summed = sorted(set(inputs) - set(output) - {","})
    order = [*output, *summed]
    aligned = []
    for dims, operand in zip(inputs.split(","), operands, strict=True):
        operand = operand.permute([dims.index(dim) for dim in order if dim in dims])
        aligned.append(operand[tuple(slice(None) if dim in dims else None for dim in order)])
    total = functools.reduce(torch.add, aligned)
    # Pyro labels the result, so it must be a new object even if nothing is summed.
    return total.logsumexp(list(range(len(output), len(order)))) if summed else total.clone()


tensordot = Tensordot(einsum)
transpose = torch.permute
