import warnings

import pytest

import torchmc as mc


@pytest.fixture(autouse=True)
def _a_right_answer_has_no_warning():
    with warnings.catch_warnings(action="error", category=mc.SamplingWarning):
        yield
