import re
import runpy
import sys

import pytest


@pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")
def test_a_quick_demo_explains_itself_and_admits_that_it_is_too_short(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", "--quick"])
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # it is no requirement
    runpy.run_module("torchmc.demo", run_name="__main__")
    output = " ".join(capsys.readouterr().out.split())
    for phrase in ("British Medical Journal", "recovery", "too few to pass the check"):
        assert phrase in output
    for phrase in ("B. German", "lengthscale[8]", "r_hat", "[2] magnesium", "do not agree yet"):
        assert phrase in output


def test_the_epidemic_takes_few_solves_and_is_right():
    demo = runpy.run_module("torchmc.demo")
    posterior = demo["_fit_epidemic"](None, seed=0)
    assert posterior.converged and posterior.num_evaluations < 400
    # The truth of examples/benchmarks/from_the_prior.py, which is good to 0.008.
    assert abs(posterior.log_evidence + 67.48) < 4 * (posterior.log_evidence_error + 0.008)
    assert re.search(r"infected 3\.[56] others", demo["_explain_epidemic"](posterior))
