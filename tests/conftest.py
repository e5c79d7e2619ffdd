import signal

import pytest
import torch

# Tests run in parallel processes, on tensors too small to gain from threads.
torch.set_num_threads(1)

# A job started in the background inherits an ignored SIGINT, and would pass that on to children.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
