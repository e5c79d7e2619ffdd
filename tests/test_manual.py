"""The README's and the docs' code runs, and so does a quick form of every example."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_of(page)]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    environment = os.environ | {"MPLBACKEND": "Agg", "OMP_NUM_THREADS": "1"}
    environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check bars CUDA from forks
    command = [sys.executable, ROOT / "tests/preloaded.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def run(folder, *arguments):
        log = tmp_path_factory.mktemp("printed") / "std"
        print(json.dumps([folder, log, arguments], default=str), file=server.stdin, flush=True)
        assert int(server.stdout.readline()) == 0, log.with_suffix(".err").read_text()[-3000:]
        return log.with_suffix(".out").read_text()

    with subprocess.Popen(command, env=environment, **pipes) as server:
        yield run


def test_a_failure_is_seen_and_does_not_reach_the_next_program(run, tmp_path):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run(tmp_path, "-c", "import torch; torch.set_default_dtype(torch.float64); 1 / 0")
    assert run(tmp_path, "-c", "import torch; print(torch.ones(1).dtype)") == "torch.float32\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, run, tmp_path):
    code = code_of(page)
    assert run(tmp_path, "-c", code) or "print(" not in code


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.name)
def test_example_runs(script, run, tmp_path):
    assert run(tmp_path, script, "--quick") or any(tmp_path.iterdir())
