"""The global random streams: seeding them for a run, saving them, and shielding them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from torchmc._core.checks import check_int

_borrowed = False


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed the global streams of torch, NumPy and `random`, and restore them on exit.

    `Distribution.sample` takes no generator, so the global stream is the only one that reaches
    every proposal. With `seed=None` the caller's torch and NumPy streams are used and advanced.
    """
    if seed is None:
        entropy = int(np.random.randint(2**63, dtype=np.int64))
        with borrowed_host_streams():
            _seed_host_streams(entropy)
            yield
        return
    seed = check_seed(seed)
    with _forked(seed, device), borrowed_host_streams():
        _seed_host_streams(seed)
        yield


@contextmanager
def aside(seed: int, device: torch.device) -> Iterator[None]:
    """As `seeded`, but inside a run too: all its streams go on as if nothing had been drawn."""
    streams = get_rng_state(device)
    try:
        with seeded(seed, device):
            yield
    finally:
        set_rng_state(streams, device)


def check_seed(seed: Any) -> int:
    """Return `seed` as an int that torch accepts."""
    if check_int("seed", seed, minimum=0) >= 2**64:
        raise ValueError(f"seed={seed!r} is too large; pass an int below 2**64.")
    return int(seed)


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Give user code a torch stream of its own, seeded by one draw from the current one.

    Whatever the code draws, and even if it calls `torch.manual_seed`, the chain goes on the same.
    """
    with _forked(int(torch.randint(2**62, (), device="cpu")), device):
        yield


@contextmanager
def borrowed_host_streams() -> Iterator[None]:
    """Restore the streams of NumPy and `random` on exit. Nested uses cost nothing."""
    global _borrowed
    if _borrowed:
        yield
        return
    states = np.random.get_state(legacy=False), random.getstate()
    _borrowed = True
    try:
        yield
    finally:
        _borrowed = False
        np.random.set_state(states[0])
        random.setstate(states[1])


def get_rng_state(device: torch.device) -> dict[str, Any]:
    """Everything that `set_rng_state` needs to go on from here."""
    return {
        "torch": [generator.get_state() for generator in generators(device)],
        "numpy": np.random.get_state(legacy=False),
        "python": random.getstate(),
    }


def set_rng_state(state: dict[str, Any], device: torch.device) -> None:
    """Restore the streams. A run that has changed its kind of device keeps the CPU's only."""
    for generator, saved in zip(generators(device), state["torch"], strict=False):
        generator.set_state(saved)
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


@contextmanager
def _forked(seed: int, device: torch.device) -> Iterator[None]:
    # torch.random.fork_rng does the same, at several times the cost of a small evaluation.
    saved = [(generator, generator.get_state()) for generator in generators(device)]
    try:
        for generator, _ in saved:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in saved:
            generator.set_state(state)


def generators(device: torch.device) -> list[torch.Generator]:
    """The CPU's default generator, and then that of `device` if it is a GPU."""
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def _seed_host_streams(seed: int) -> None:
    # All three libraries use the Mersenne Twister, so one seed would give them the same bits.
    for_numpy, for_python = np.random.SeedSequence(seed).generate_state(2).tolist()
    np.random.seed(for_numpy)
    random.seed(for_python)
