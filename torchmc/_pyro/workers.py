"""What a kernel can do about the processes in which Pyro runs chains."""

import multiprocessing
import os

import numpy as np
import pyro
import torch
from torch import Tensor

Params = dict[str, Tensor]


def chain_index(home: int) -> int | None:
    """This worker's chain, or None outside a worker. Pyro tells only by naming the process.

    Args:
        home: The id of the process in which the kernel was made.
    """
    name = multiprocessing.current_process().name
    return int(name) if os.getpid() != home and name.isdecimal() else None


def separate_stream(index: int) -> None:
    """Reseed a worker, which Pyro seeds so that chain 1 of seed 0 repeats chain 0 of seed 1."""
    entropy = [int(torch.randint(2**62, (), device="cpu")), index]
    pyro.set_rng_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


class GivenStarts:
    """The `initial_params` of each chain.

    Pyro sets them all on one kernel before it starts any worker, so that every worker would begin
    at the last chain's. They are rows of the same tensors, which tells them from an earlier run's.
    """

    def __init__(self) -> None:
        self._rows: list[Params] = []

    def add(self, params: Params | None) -> None:
        if not params or not self._rows or _storages(params) != _storages(self._rows[0]):
            self._rows = []
        if params:
            self._rows.append(dict(params))

    def get(self, index: int | None = None) -> Params:
        """The start of chain `index`, else the latest; empty if the user gave none."""
        if index is not None and index < len(self._rows):
            return self._rows[index]
        return self._rows[-1] if self._rows else {}


def _storages(params: Params) -> list[int]:
    return [
        v.untyped_storage().data_ptr() if torch.is_tensor(v) else id(v) for v in params.values()
    ]
