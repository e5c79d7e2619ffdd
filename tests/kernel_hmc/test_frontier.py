"""A tail that the surrogate proposes in the wrong place is reported, and a wall is not."""

import math

import pytest
import torch
from runs.models import run

import torchmc as mc


def ridge(x):
    return -0.5 * (x[:, 0] ** 2 + (x[:, 1] / 0.01) ** 2)


def turning(x):
    """The last 2% of the ridge turn sharply away."""
    return ridge(torch.stack([x[:, 0], x[:, 1] - (x[:, 0] - 2).relu()], 1))


def walled(x):
    return ridge(x).where(x[:, 0] < 2, -math.inf)


def on_a_straight_fit(target, **options):
    points = 2 * torch.randn(200, 2).double() * torch.tensor([1, 0.01])
    kernel = mc.KernelHMC(surrogate=mc.surrogates.ValueRegression().fit(points, ridge(points)))
    sizes = {"num_chains": 50, "num_warmup": 40, "num_samples": 60}
    return run(target, kernel, init=torch.zeros(2).double(), **sizes | options)


def test_the_end_of_a_ridge_that_is_never_entered_is_reported_after_a_resume_too(tmp_path):
    saving = {"checkpoint": tmp_path / "run.pt", "resume": True}
    chains = on_a_straight_fit(turning, **saving)
    assert chains.samples[..., 0].max() < 2.2
    assert len(chains.warnings) == 1 and "past the highest draw" in chains.warnings[0]
    torch.manual_seed(0)
    assert on_a_straight_fit(turning, num_samples=61, **saving).warnings == chains.warnings


@pytest.mark.parametrize("target", [ridge, walled])
def test_a_right_answer_is_not(target):
    assert on_a_straight_fit(target).warnings == []
