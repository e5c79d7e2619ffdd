"""Warm-up gathers the chains, and must not hide a mode by doing so."""

import math

import pytest
import torch
from runs.models import assert_mean, run
from torch import distributions as dist

import torchmc as mc


def two_modes(share, dim=2, sds=(0.1, 0.1)):
    """Modes at -3 and 3 in every coordinate, with `share` of the mass in the second."""

    def log_likelihood(x):
        low, high = (
            dist.Normal(mean, sd).log_prob(x).sum(1) for mean, sd in zip((-3, 3), sds, strict=True)
        )
        return torch.logaddexp(low + math.log1p(-share), high + math.log(share))

    return mc.Target(log_likelihood, dist.Normal(torch.zeros(dim).double(), 3.0))


def about_modes(chains):
    return [message for message in chains.warnings if "separate modes" in message]


@pytest.mark.parametrize("starts", [None, [[-3.2, -3.0], [3.5, 2.0], [-2.0, -3.0], [3.0, 3.6]]])
def test_two_narrow_modes_are_sampled_or_named(starts):
    chains = run(two_modes(0.2), starts=starts, max_evaluations=2000, seed=0)
    if not about_modes(chains):
        assert_mean((chains.samples[..., 0] > 0).double(), 0.2)


@pytest.mark.parametrize("kernel", [mc.AdaptiveMetropolis(), mc.MALA()], ids=str)
def test_other_kernels_name_them_too(kernel):
    assert about_modes(run(two_modes(0.2, 4), kernel, num_warmup=400, num_samples=100))


def test_a_mode_of_no_mass_that_catches_a_chain_is_left_in_silence():
    starts = [[-3.0, -3.0], [-3.1, -3.0], [-2.9, -3.0], [3.0, 3.0]]
    chains = run(two_modes(1e-14), starts=starts, max_evaluations=2000)
    assert chains.warnings == []
    assert_mean(chains.samples[..., 0], -3 / (1 + 0.01 / 9))


@pytest.mark.parametrize(
    "log_likelihood",
    [
        lambda x: -0.5 * ((x[:, 1] - x[:, 0] ** 2) / 0.2).square(),
        lambda x: -2 * (x / 0.05).square().log1p().sum(1),
        lambda x: dist.Normal(0.0, (x[:, 0] / 4).exp()).log_prob(x[:, 1]),
    ],
    ids=["ridge", "heavy", "funnel"],
)
def test_one_awkward_mode_is_not_taken_for_two(log_likelihood):
    target = mc.Target(log_likelihood, dist.Normal(torch.zeros(2).double(), 3.0))
    chains = run(target, max_evaluations=2400)
    assert not any("miss at least one" in message for message in chains.warnings)
