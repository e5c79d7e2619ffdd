"""Every stored file, of every format, opens whole and resumes to a right answer."""

import shutil
from pathlib import Path

import pytest
import torch
from formats.cases import CASES, SERIES, Bent, filtered
from runs.models import assert_mean
from smc.problems import autoregression_answers

import torchmc as mc
from torchmc._storage.files import VERSION

STORED = sorted(Path(__file__).parent.glob("*/*.pt"))


def label(file):
    return f"{file.parent.name}-{file.stem}"


def bent_answers():
    """The log evidence and the posterior means, on a grid."""
    ticks = torch.linspace(-8, 8, 321).double()
    a, b = torch.cartesian_prod(ticks, ticks).T
    model = Bent()
    values = model({"a": a, "b": b}) + model.prior["a"].log_prob(a) + model.prior["b"].log_prob(b)
    weights = values.softmax(0)
    return (values.logsumexp(0) + 2 * ticks.diff()[0].log()).item(), weights @ a, weights @ b


@pytest.mark.parametrize("file", STORED, ids=label)
def test_a_stored_file_opens_whole(file):
    raw, opened = torch.load(file, weights_only=True), mc.load(file)
    assert raw["version"] == int(file.parent.name)
    assert opened.num_evaluations == raw["result"]["num_evaluations"] > 0
    assert opened.warnings == raw["result"]["warnings"]
    if raw["kind"] == "posterior":
        assert (opened.error, opened.exact) == (raw["result"]["error"], raw["result"]["exact"])
        assert len(opened.modes) == len(raw["result"]["modes"])
    if raw["kind"] != "chains":
        for name in "samples", "log_weights", "log_prob", "log_evidence", "path":
            stored = raw["result"][name]
            torch.testing.assert_close(getattr(opened, name), stored, equal_nan=True)
        return
    in_journal = raw["journal"]["num_rows"]
    assert (in_journal > 0) == (file.stem == "journal")
    assert torch.equal(opened.samples["a"][:, in_journal:], raw["rows"]["samples/a"])
    density = Bent()(opened.samples) + sum(
        prior.log_prob(opened.samples[name]) for name, prior in Bent().prior.items()
    )
    torch.testing.assert_close(opened.log_prob, density)


@pytest.mark.parametrize("file", STORED, ids=label)
def test_a_stored_run_resumes_to_the_right_answer(file, tmp_path):
    for part in file.parent.glob(f"{file.name}*"):
        shutil.copy(part, tmp_path)
    case, path, old = CASES[file.stem], tmp_path / file.name, mc.load(file)
    more = {"max_evaluations": 3000} if case.stop_at is None else {}
    new = case.run(case.model(), checkpoint=path, resume=True, **more)
    assert mc.load(path).num_evaluations == new.num_evaluations > old.num_evaluations
    evidence, *means = autoregression_answers(SERIES) if case.model is filtered else bent_answers()
    if isinstance(new, mc.Chains):
        for (name, draws), mean in zip(new.samples.items(), means, strict=True):
            assert torch.equal(draws[:, : old.log_prob.shape[1]], old.samples[name])
            assert mc.diagnostics.ess(draws) > 30
            assert_mean(draws, mean)
        return
    if isinstance(new, mc.Posterior):
        assert new.converged
        assert abs(new.log_evidence - evidence) < 4 * new.log_evidence_error < 0.2
        for draws, mean in zip(new.samples.values(), means, strict=True):
            assert abs(new.weights @ draws - mean) < 2.5 * new.error * draws.std()
        return
    stages = len(old.path["ess"])
    assert torch.equal(new.path["ess"][:stages], old.path["ess"])
    assert abs(new.log_evidence - evidence) < 4 * new.log_evidence_error < 1.2
    for draws, mean in zip(new.samples.values(), means, strict=True):
        assert abs(draws.mean() - mean) < 4 * draws.std() / (new.ess / 2) ** 0.5


def test_the_present_format_is_stored():
    assert str(VERSION) in {file.parent.name for file in STORED}
