"""A model that does nothing over nearly all of its prior."""

import numpy as np
from infer.decay import infer
from scipy import special, stats
from torch.distributions import Normal

import torchmc as mc

TIMES = np.linspace(0, 1, 12)
LOGS = {"a": 2.0, "b": -2.5, "c": 1.5}


def response(p):
    """Each log rate must lie within about a decade of its value, of ten, for any signal at all."""
    offsets = np.array([p[name] - log for name, log in LOGS.items()])
    return special.expit(9 - 9 * offsets**2).prod() * (
        10 + np.sin(np.outer(TIMES, [3, 6, 9])) @ offsets
    )


def test_the_search_leaves_a_plateau_on_which_the_noise_explains_the_data():
    data = response(LOGS) + np.random.default_rng(0).normal(0, 0.02, len(TIMES))
    prior = dict.fromkeys([*LOGS, "noise"], stats.uniform(-5, 10))
    model = mc.Simulator(
        response, lambda y, p: Normal(y, 10 ** p["noise"]), prior, data=data, fast=["noise"]
    )
    rows = infer(model, seed=0, tolerance=0.1).summary()
    for name, log in LOGS.items():
        assert abs(rows[name]["mean"] - log) < 4 * rows[name]["sd"] < 0.1
