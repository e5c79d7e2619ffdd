"""With a budget, find_map searches the prior for the highest mode."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Normal

import torchmc as mc
from torchmc.optimize import find_map

TIMES = np.linspace(0, 4, 20)
DATA = 3 * np.exp(-0.7 * TIMES) + 0.1 * np.random.default_rng(0).normal(size=20)


def counted(function):
    def call(p):
        call.count += 1
        return function(p)

    call.count = 0
    return call


def two_peaks(p):
    """The lower peak has five times the mass."""
    x = np.array([p["a"], p["b"]])
    return np.logaddexp(
        -0.5 * (((x + 2) / 1.2) ** 2).sum(), 1 - 0.5 * (((x - 3) / 0.33) ** 2).sum()
    )


def test_the_highest_peak_wins_and_every_call_is_counted():
    function = counted(two_peaks)
    target = mc.BlackBox(function, {"a": stats.uniform(-5, 10), "b": stats.uniform(-5, 10)})
    mode = find_map(target, max_evaluations=2000, init={"a": 2.0, "b": 2.5}, seed=0)
    assert mode.status == "converged"
    assert mode.num_evaluations == function.count <= 2000
    assert [mode.x["a"].item(), mode.x["b"].item()] == pytest.approx([3, 3], abs=0.01)
    assert mode.value.item() == pytest.approx(np.log(100) - 1, abs=1e-3)


def decay(simulate):
    prior = {
        "size": stats.loguniform(0.1, 100),
        "rate": stats.gamma(2),
        "noise": stats.halfnorm(scale=1),
    }
    return mc.Simulator(
        simulate, lambda y, p: Normal(y, p["noise"]), prior, data=DATA, fast=["noise"]
    )


def curve(p):
    return p["size"] * np.exp(-p["rate"] * TIMES)


def test_a_simulator_reaches_the_mode_of_the_stated_parameters():
    mode = find_map(decay(curve), max_evaluations=100, seed=0)
    refined = find_map(decay(curve), init=mode.x)
    assert mode.converged
    assert mode.value - refined.value < 1e-3
    assert torch.isclose(mode.x["noise"], refined.x["noise"], rtol=0.01)


def test_a_noise_scale_that_starts_far_too_large_comes_down():
    """There a full Newton step in the scale drags the other parameters off with it."""
    init = {"size": 2.455, "rate": 0.703, "noise": 1.023}
    mode = find_map(decay(curve), init=init, max_evaluations=40, seed=0)
    assert mode.value - find_map(decay(curve), init=mode.x).value < 1e-3


@pytest.mark.parametrize("budget", [1, 2, 9])
def test_a_budget_that_is_too_small_is_kept_and_reported(budget):
    simulate = counted(curve)
    mode = find_map(decay(simulate), max_evaluations=budget, seed=0)
    assert mode.status == "max_evaluations"
    assert mode.num_evaluations == simulate.count <= budget
    assert "raise max_evaluations" in repr(mode)


def test_options_of_the_other_search_are_refused():
    with pytest.raises(ValueError, match="Leave out num_starts"):
        find_map(decay(curve), max_evaluations=100, num_starts=3)


@pytest.mark.parametrize("seconds", [1, 12])
def test_a_time_limit_is_kept_and_reported(seconds, monkeypatch):
    simulate = counted(curve)
    clock = SimpleNamespace(monotonic=lambda: simulate.count)
    for module in "_run.budget", "_infer.calling", "_evaluations.calls":
        monkeypatch.setattr(f"torchmc.{module}.time", clock)
    mode = find_map(decay(simulate), max_seconds=seconds, seed=0)
    assert mode.status == "max_seconds" and not mode.converged and mode.value.isfinite()
    assert seconds <= mode.num_evaluations == simulate.count <= seconds + 1
