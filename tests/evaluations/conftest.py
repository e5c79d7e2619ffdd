import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def decay(tmp_path_factory):
    """The compiled program."""
    path = tmp_path_factory.mktemp("with space") / "decay"
    subprocess.run(["cc", Path(__file__).with_name("decay.c"), "-o", path, "-lm"], check=True)
    return path
