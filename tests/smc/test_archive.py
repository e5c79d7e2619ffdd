"""A later run learns from the evaluations of an earlier one, and stays right."""

import math

import numpy as np
import torch
from scipy import stats
from smc.problems import assert_evidence, smc
from torch import distributions as dist

import torchmc as mc

PRIOR = dist.Normal(torch.zeros(3).double(), 3.0)
CENTRES, WIDTHS = np.array([[-2.0], [3.0]]), np.array([[0.7], [0.01]])
EACH = stats.norm.logpdf(CENTRES, 0, np.hypot(3, WIDTHS))[:, 0] * 3


def two_modes(x):
    """The second is so narrow that no particle ever meets it."""
    return np.logaddexp(*stats.norm.logpdf(x[:, None], CENTRES, WIDTHS).sum(2).T)


def test_a_mode_that_only_the_archive_knows_gets_its_share():
    cold = smc(mc.BlackBox(two_modes, PRIOR, vectorized=True), max_evaluations=3000)
    assert_evidence([cold], EACH[0])
    target = mc.BlackBox(two_modes, PRIOR, vectorized=True)
    seen = np.random.default_rng(0).normal(3, 0.02, (5, 3))
    target.archive.add(seen, two_modes(seen))
    warm = smc(target, max_evaluations=3000)
    # Without the mode it is 0.37 lower. The stated error allows for other modes, still unseen.
    assert abs(warm.log_evidence - np.logaddexp(*EACH)) < min(0.15, 3 * warm.log_evidence_error)
    share = math.exp(EACH[1] - np.logaddexp(*EACH))
    assert abs((warm.samples[:, 0] > 2.5).double().mean() - share) < 4 * (share / warm.ess) ** 0.5


def test_stored_points_get_no_weight_of_their_own():
    """They all lie to one side of the posterior, and a fast parameter is missing from them."""
    prior = {"x": PRIOR, "shift": dist.Normal(0.0, 1.0)}
    runs, seen = [], np.abs(np.random.default_rng(0).normal(size=(500, 3)))
    for seed in range(3):
        target = mc.Simulator(
            lambda p: p["x"],
            lambda x, p: dist.Normal(torch.cat([x, p["shift"][None]]), 1.0),
            prior,
            data=np.zeros(4),
            fast=["shift"],
            vectorized=True,
        )
        target.archive.add({"x": seen}, outputs=seen)
        runs.append(smc(target, max_evaluations=3000, seed=seed))
    assert_evidence(runs, stats.norm.logpdf(0, 0, np.sqrt([10, 10, 10, 2])).sum())
    pooled = torch.cat([run.samples["x"] for run in runs])
    assert pooled.mean().abs() < 4 / math.sqrt(3 * sum(run.ess for run in runs))
