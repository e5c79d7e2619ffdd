import runpy
import sys

import pytest


@pytest.mark.filterwarnings("ignore:R-hat", "ignore:The effective sample size")
def test_a_quick_demo_explains_itself_and_admits_that_it_is_too_short(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", "--quick"])
    runpy.run_module("torchmc.demo", run_name="__main__")
    output = " ".join(capsys.readouterr().out.split())
    for phrase in ("B. German", "lengthscale[8]", "r_hat", "[2] magnesium", "do not agree yet"):
        assert phrase in output
