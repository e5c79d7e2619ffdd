import warnings
from contextlib import nullcontext

import pytest

import torchmc as mc
from torchmc._targets import density


@pytest.fixture(autouse=True)
def _short_runs():
    """The runs here are many short chains, whose R-hat says little."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mc.SamplingWarning)
        yield


@pytest.fixture
def unshielded(monkeypatch):
    """Make eager steps draw the very random numbers that traced ones do."""
    monkeypatch.setattr(density, "own_stream", lambda device: nullcontext())
