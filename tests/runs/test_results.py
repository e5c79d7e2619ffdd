"""Summaries, diagnostics, printing and the hand-over to ArviZ."""

import math
import pickle

import arviz
import numpy as np
import pytest
import torch
from runs.models import Counted, assert_same_chains, gaussian, run
from torch import distributions as dist

import torchmc as mc
from torchmc._results.summary import weighted_columns


@pytest.fixture(scope="module")
def chains():
    prior = {"w": dist.Normal(torch.zeros(2, 2), 1.0), "rate": dist.Gamma(2.0, 1.0)}
    target = mc.Target(prior=prior).double()
    return run(target, mc.RandomWalk(), num_chains=3, num_warmup=60, num_samples=200)


def autoregression(correlation, shape):
    draws = torch.randn(shape, dtype=torch.float64)
    for t in range(1, shape[1]):
        draws[:, t] = correlation * draws[:, t - 1] + math.sqrt(1 - correlation**2) * draws[:, t]
    return draws


def test_ess_and_mcse_of_a_known_autoregression():
    draws = autoregression(0.6, (4, 1000, 20))
    ess = mc.diagnostics.ess(draws)
    assert abs(ess.mean() - 1000) < 4 * ess.std() / math.sqrt(20) + 20  # plus the estimator's bias
    assert mc.diagnostics.mcse(draws).mean() == pytest.approx(1000**-0.5, rel=0.05)


def test_rhat_sees_location_spread_and_drift():
    draws = torch.randn(4, 500, 3)
    draws[0, :, 1] += 2
    draws[0, :, 2] *= 5
    healthy, shifted, wide = mc.diagnostics.rhat(draws)
    assert healthy < 1.01 and shifted > 1.1 and wide > 1.1
    assert mc.diagnostics.rhat(draws[:1, :499, 0]) < 1.02
    assert mc.diagnostics.rhat(draws[:1, :, 0] + torch.linspace(0, 5, 500)) > 1.1


def test_diagnostics_follow_the_form_of_their_input():
    draws = np.random.default_rng(0).normal(size=(2, 50, 3))
    draws[..., 1], draws[0, 0, 2] = 1.0, np.nan
    result = mc.diagnostics.ess({"array": draws, "list": draws[..., 0].tolist()})
    assert result["array"].isnan().tolist() == [False, True, True]
    assert result["list"] == result["array"][0]
    assert mc.diagnostics.rhat(draws[:, :3]).isnan().all()
    with pytest.raises(ValueError, match=r"\[chain, draw, \.\.\.\]"):
        mc.diagnostics.ess(draws[0, :, 0])


def test_the_summary_agrees_with_arviz(chains):
    summary = chains.summary()
    assert list(summary) == ["w[0, 0]", "w[0, 1]", "w[1, 0]", "w[1, 1]", "rate"]
    data, draws = chains.to_arviz(), chains.samples["w"][..., 0, 1].numpy()
    expected = {
        "mean": draws.mean(),
        "sd": draws.std(ddof=1),
        **{f"{level}%": np.percentile(draws, level) for level in (5, 50, 95)},
        "ess_bulk": float(arviz.ess(data)["w"][0, 1]),
        "ess_tail": float(arviz.ess(data, method="tail", prob=(0.05, 0.95))["w"][0, 1]),
        "r_hat": float(arviz.rhat(data)["w"][0, 1]),
    }
    assert summary["w[0, 1]"] == pytest.approx(expected, rel=1e-3)
    assert summary.to_pandas().loc["w[0, 1]"].to_dict() == summary["w[0, 1]"]


def test_arviz_gets_the_statistics_without_a_call_of_the_target(tmp_path):
    target = Counted()
    run(target, num_chains=8, num_warmup=4, num_samples=3).save(tmp_path / "run.pt")
    chains = mc.load(tmp_path / "run.pt")
    data = chains.to_arviz()
    assert target.calls == data["posterior"].attrs["num_evaluations"] == 64
    assert np.array_equal(data["posterior"]["a"], chains.samples["a"])
    stats = data["sample_stats"]
    assert np.array_equal(stats["lp"], chains.log_prob)
    assert np.array_equal(stats["accepted"], chains.accepted)
    assert stats["num_evaluations"].values[0].tolist() == [48, 56, 64]
    assert not stats["diverging"].values.any()


def test_names_stay_text():
    names = ["<script>alert(1)</script>", "a\nb\x1b[2J", "draw"]
    chains = run({name: dist.Normal(0.0, 1.0) for name in names}, num_warmup=0, num_samples=20)
    page = chains._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;alert(1)" in page
    for text in (repr(chains), repr(chains.summary())):
        assert "a\\nb\\x1b[2J" in text and "\x1b" not in text
    assert {"draw_", "<script>alert(1)<.script>"} < set(chains.to_arviz()["posterior"].data_vars)


def test_the_table_shows_the_digits_that_matter():
    columns = {"mean": [1e6 + 0.123, 1.234e-9, 0.0], "sd": [0.5, 2e-11, 0.0]}
    columns = {key: torch.tensor(value, dtype=torch.float64) for key, value in columns.items()}
    assert repr(mc.Summary(["far", "tiny", "fixed"], columns)).splitlines() == [
        "              mean        sd",
        "far    1000000.123     0.500",
        "tiny    1.2340e-09  2.00e-11",
        "fixed            0         0",
    ]


def test_a_long_table_is_cut_on_screen_only():
    chains = run(gaussian, mc.RandomWalk(), init=[1.0] * 500, num_warmup=0, num_samples=2)
    assert len(chains.summary()) == 500
    assert "440 more rows" in repr(chains.summary())
    assert len(repr(chains).splitlines()) < 6


def test_negative_signs_are_corrected_for(chains, tmp_path):
    chains.save(tmp_path / "run.pt")
    contents = torch.load(tmp_path / "run.pt", weights_only=True)
    rate = chains.samples["rate"]
    signs = contents["rows"]["extras/sign"] = torch.where(rate > 4, -1.0, 1.0).double()
    torch.save(contents, tmp_path / "run.pt")
    signed, expected = mc.load(tmp_path / "run.pt"), ((signs * rate).sum() / signs.sum()).item()
    assert signed.expectation()["rate"].item() == pytest.approx(expected)
    assert signed.summary()["rate"]["mean"] == pytest.approx(expected)
    assert chains.expectation(lambda v: v["rate"] > 4) == pytest.approx((1 - signs.mean()) / 2)
    with pytest.raises(ValueError, match="leading axis"):
        chains.expectation(lambda v: v["rate"].mean())


def test_weighted_quantiles():
    values, weights = torch.tensor([[3.0], [1.0], [2.0]]), torch.tensor([6.0, 1.0, 3.0])
    columns = {key: value.item() for key, value in weighted_columns(values, weights).items()}
    assert columns == pytest.approx({"mean": 2.5, "sd": 0.45**0.5, "5%": 1, "50%": 3, "95%": 3})


def test_a_result_can_come_back_from_another_process(chains):
    assert_same_chains(pickle.loads(pickle.dumps(chains)), chains)
