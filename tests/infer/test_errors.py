"""The stated error and the stated bound on unfound modes hold, also on shapes that hide mass."""

import math
import warnings

import numpy as np
import pytest
import torch
from infer.decay import PRIOR, TRUTH, Counted, black_box, infer, log_likelihood, simulate, simulator
from scipy import special, stats
from torch.distributions import Normal

import torchmc as mc


def gaussian(fn, prior, data, sd):
    return mc.Simulator(fn, lambda outputs, _: Normal(outputs, sd), prior, data=data)


def distance(draws, weights, cdf):
    order = draws.argsort()
    return np.abs(weights[order].cumsum(0).numpy() - cdf(draws[order].numpy())).max()


def assert_evidence(posterior, truth):
    assert posterior.converged
    assert abs(posterior.log_evidence - truth) < 4 * posterior.log_evidence_error < 0.15


def test_the_error_covers_a_fault_that_cannot_be_learned():
    """Calls fail at scattered points on one side, so a short check can pass by meeting none."""
    rate, tolerance, runs = 0.3, 0.1, 8

    def fn(x):
        return np.nan if x > 0 and math.sin(1e7 * x) > math.cos(math.pi * rate) else x

    def cdf(x):
        plain = stats.norm.cdf(x * 2**0.5)
        return (plain - rate * np.maximum(plain - 0.5, 0)) / (1 - rate / 2)

    missed = 0
    for seed in range(runs):
        with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
            model = gaussian(fn, stats.norm(), 0.0, 1.0)
            found = infer(model, tolerance=tolerance, unsearched=1, seed=seed)
        assert found.converged
        missed += distance(found.samples, found.weights, cdf) > found.error
    assert stats.binom.sf(missed - 1, runs, 0.05) > 0.01


def test_no_check_passes_before_it_could_have_met_a_fault_as_large_as_the_tolerance():
    posterior = infer(simulator())
    spent, errors = posterior.path["num_evaluations"], posterior.path["error"]
    # Each look comes after 40 picks or more, and the first after exactly 40.
    picks = spent - spent[0] + 40
    assert ((1 - errors) ** picks < 0.05).all()


def test_the_error_bounds_a_joint_event_that_no_marginal_shows():
    def squares(x):
        return np.sin(300 * x[..., 0]) * np.sin(300 * x[..., 1]) > 0

    target = mc.BlackBox(lambda x: 0.6 * squares(x) - x @ x / 2, [stats.norm()] * 2)
    posterior = infer(target, tolerance=0.08)
    assert posterior.converged
    found = posterior.weights.numpy() @ squares(posterior.samples.numpy())
    assert abs(found - special.expit(0.6)) < posterior.error


def test_a_ridge_is_drawn_from_wall_to_wall():
    model = gaussian(lambda x: x.sum(), [stats.uniform(0, 10)] * 2, 6.0, 0.01)
    posterior = infer(model)
    assert_evidence(posterior, math.log(0.06))
    cdf = stats.uniform(0, 6).cdf
    assert distance(posterior.samples[:, 0], posterior.weights, cdf) < posterior.error


def test_a_thin_ridge_is_followed_round_its_bends():
    model = gaussian(lambda x: x[1] - np.sin(2 * x[0]), [stats.norm()] * 2, 0.0, 0.003)
    posterior, grid = infer(model), np.linspace(-6, 6, 4001)
    masses = np.cumsum(stats.norm.pdf(grid) * stats.norm.pdf(np.sin(2 * grid))) * 0.003
    assert_evidence(posterior, math.log(masses[-1]))

    def cdf(x):
        return np.interp(x, grid, masses / masses[-1])

    assert distance(posterior.samples[:, 0], posterior.weights, cdf) < posterior.error


def test_the_aliases_of_a_period_get_their_shares():
    rng = np.random.default_rng(0)
    times = rng.choice(40, 20, replace=False) - 20 + rng.normal(0, 0.02, 20)
    data = 2.5 * np.sin(2 * np.pi * times / 4.3) + rng.normal(size=20)
    prior = stats.loguniform(0.7, 50)
    posterior = infer(gaussian(lambda t: 2.5 * np.sin(2 * np.pi * times / t), prior, data, 1.0))
    grid = np.geomspace(0.7, 50, 50_000)
    heights = stats.norm.logpdf(data, 2.5 * np.sin(2 * np.pi * times / grid[:, None])).sum(1)
    assert special.softmax(heights)[grid < 2].sum() > 0.1
    assert_evidence(posterior, special.logsumexp(heights) - math.log(len(grid)))
    short = posterior.weights[posterior.samples < 2].sum()
    assert abs(short - special.softmax(heights)[grid < 2].sum()) < posterior.error
    assert posterior.unsearched < 0.003


def test_heavy_tails_are_drawn_as_far_as_they_reach():
    posterior = infer(mc.BlackBox(lambda x: 0.0, stats.cauchy()), tolerance=0.015)
    beyond = posterior.samples.abs() > stats.cauchy.isf(0.0025)
    spread = posterior.weights[beyond].norm()
    assert abs(posterior.weights[beyond].sum() - 0.005) < 4 * spread < 0.005


def test_a_posterior_a_billionth_as_wide_as_its_prior():
    target = mc.BlackBox(stats.norm(0.37, 1e-9).logpdf, stats.uniform())
    assert_evidence(infer(target), 0.0)


def test_the_search_buys_the_bound_that_is_asked_for():
    usual, more, none = (infer(simulator(), unsearched=bound) for bound in (None, 0.005, 1))
    assert more.unsearched <= 0.005 < usual.unsearched < 0.05 < none.unsearched == 1
    assert none.num_evaluations < usual.num_evaluations < math.log(0.05) / math.log(0.995)
    assert more.num_evaluations > math.log(0.05) / math.log(0.995)
    for posterior in usual, more, none:
        TRUTH.check(posterior)


def test_starts_leave_no_wide_gap_along_a_parameter():
    fn = Counted(simulate)
    infer(simulator(fn), tolerance=0.2)
    starts = np.array(list(dict.fromkeys(fn.points))[:100])
    for law, column in zip(PRIOR.values(), starts.T, strict=True):
        # Independent draws come this close in 1 run of 30. The quantiles have an error near 0.02.
        assert stats.kstest(column, law.cdf).statistic < stats.kstwo(100).ppf(1 / 30)


def test_a_smaller_bound_extends_a_finished_run(tmp_path):
    options = {"checkpoint": tmp_path / "run", "resume": True}
    first, second = (infer(simulator(), unsearched=bound, **options) for bound in (None, 0.01))
    assert second.unsearched <= 0.01 < first.unsearched
    assert torch.equal(second.weights, first.weights)  # the check still stands


def test_right_draws_with_an_unfinished_search_say_just_that():
    with pytest.warns(mc.SamplingWarning, match=r"evaluations: the search for modes is unfinished"):
        posterior = infer(simulator(), unsearched=0.001, max_evaluations=600)
    assert not posterior.converged
    assert (posterior.unsearched, posterior.log_evidence_error) == (1, math.inf)
    assert TRUTH.distance(posterior) < posterior.error <= 0.04


def test_the_cost_does_not_follow_the_budget():
    target = mc.BlackBox(lambda t: 9 * np.cos(2 * np.pi * t / 24), mc.Periodic(0, 24))
    counts = {infer(target, max_evaluations=most).num_evaluations for most in (5000, None)}
    assert len(counts) == 1
    assert counts.pop() < 600


def test_a_check_that_is_cut_off_goes_on_where_it_stopped(tmp_path):
    options = {"exact": True, "tolerance": 0.06}
    whole = infer(black_box(), **options)
    options |= {"checkpoint": tmp_path / "run", "resume": True}
    fn = Counted(log_likelihood, raises_at=whole.num_evaluations - 200)
    with pytest.raises(OSError, match="licence"):
        infer(black_box(fn), **options)
    resumed = infer(black_box(fn), **options)
    TRUTH.check(resumed, 0.06)
    assert resumed.num_evaluations < whole.num_evaluations + 200


def test_a_rare_jump_in_a_forecast_is_withheld():
    def fn(x):
        return {"seen": x, "smooth": 2 * x, "loss": 1 + x / 10 + 100.0 * (x > 1.6)}

    model = mc.Simulator(fn, lambda y, _: Normal(y["seen"], 1.0), stats.norm(), data=0.0)
    with pytest.warns(mc.SamplingWarning, match="withheld.*'loss'"):
        outputs = mc.predict(infer(model), model, num_samples=200, seed=0).outputs
    assert outputs["loss"].isnan().all()
    torch.testing.assert_close(outputs["smooth"], 2 * outputs["seen"], atol=0.05, rtol=0)


def test_a_thin_sheet_keeps_all_its_arms():
    """Three free coordinates, and five that are waves of them. Its marginals are known."""
    rng, levels = np.random.default_rng(0), np.linspace(0.05, 0.95, 19)
    ways, turn = rng.normal(0, 0.6, (3, 5)), np.linalg.qr(rng.normal(size=(8, 8)))[0]

    def fn(x):
        free, bound = np.split(x @ turn, [3], -1)
        return bound - np.sin(free @ ways)

    posterior = infer(gaussian(fn, [stats.norm()] * 8, np.zeros(5), 0.03))
    free = rng.normal(size=(200_000, 3))
    logs = stats.norm.logpdf(np.sin(free @ ways), 0, np.hypot(1, 0.03)).sum(1)
    assert_evidence(posterior, special.logsumexp(logs) - math.log(len(free)))
    cuts = np.quantile(free, levels, 0, weights=special.softmax(logs), method="inverted_cdf").T
    below = (posterior.samples.numpy() @ turn)[:, :3, None] <= cuts
    assert np.abs(np.average(below, 0, posterior.weights.numpy()) - levels).max() < posterior.error
