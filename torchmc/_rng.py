"""Seeding that leaves the caller's random state alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchmc._checks import check_int


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed torch's global stream on the CPU and on `device`, and restore it on exit.

    `Distribution.sample` takes no generator, so the global stream is the only one that reaches
    every proposal. With `seed=None` the caller's stream is used and advanced.
    """
    if seed is None:
        yield
        return
    seed = check_int("seed", seed, minimum=0)
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
