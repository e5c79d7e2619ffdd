import importlib
import os
import signal

import pytest
import torch

# Tests run in parallel processes, on tensors too small to gain from threads.
torch.set_num_threads(1)
# The workers inherit these. glibc would otherwise hand back each large tensor's pages at once.
os.environ |= {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "33554432"}
os.environ |= {"MALLOC_TRIM_THRESHOLD_": "268435456"}

# A job started in the background inherits an ignored SIGINT, and would pass that on to children.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """ArviZ 0.23 writes a stamp on its first import of a day, and workers that race for it fail."""
    importlib.import_module("arviz")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
